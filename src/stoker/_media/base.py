"""What all media values share, and the reference that stands for one in a history.

A reference is JSON text, so a history with media needs no new table, and whatever copies or
rewinds rows does the same for them. The command line imports this file, so it imports no NumPy.
"""

# ruff: noqa: SLF001

import functools
import hashlib
import json
import re
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, TypeGuard

from stoker._errors import InvalidTypeError, InvalidValueError

if TYPE_CHECKING:
    from numpy.typing import NDArray

MEDIA_FOLDER = "media"
PREFIX = '{"$media":'
MAX_FILE_BYTES = 1 << 27  # The largest image is smaller, even as noise.
_MAX_CAPTION = 10_000
_FILE_NAME = re.compile(rf"{MEDIA_FOLDER}/[0-9a-f]{{32}}\.(?:png|wav|json)")


class Media:
    """A value that never changes. One from a history reads its file when it is first used."""

    _suffix: ClassVar[str | None] = None  # Without one, the reference holds the whole value.
    _read: Callable[[], bytes] | None = None

    def __init__(self, caption: str, facts: dict[str, Any], **parts: Any) -> None:
        """`facts` go into the reference, and `parts` into the file."""
        if not isinstance(caption, str):
            raise InvalidTypeError(f"A caption must be a string, not a {type(caption).__name__}.")
        if len(caption) > _MAX_CAPTION:
            raise InvalidValueError(
                f"A caption has at most {_MAX_CAPTION:,} characters, not {len(caption):,}. Log a "
                "long text under a key of its own."
            )
        self._facts = {"$media": type(self)._kind(), "caption": caption, **facts}
        self._parts = parts

    @property
    def caption(self) -> str:
        """The text that is shown with the value."""
        return self._facts["caption"]

    @property
    def data(self) -> "NDArray[Any]":
        """The values, as a read-only NumPy array."""
        array = self._parts["data"].view()
        array.flags.writeable = False
        return array

    def to_bytes(self) -> bytes:
        """Return the file's contents: PNG for an image, WAV for audio, and JSON for the others."""
        return self._content

    @classmethod
    def _kind(cls) -> str:
        return cls.__mro__[cls.__mro__.index(Media) - 1].__name__.lower()

    def _encode(self) -> bytes:
        raise NotImplementedError

    def _decode(self) -> dict[str, Any]:
        raise NotImplementedError

    @functools.cached_property
    def _parts(self) -> dict[str, Any]:
        return self._decode()

    @functools.cached_property
    def _content(self) -> bytes:
        return self._read() if self._read else self._encode()

    @functools.cached_property
    def _reference(self) -> str:
        if self._suffix and "file" not in self._facts:
            self._facts["file"] = name_for(self._content, self._suffix)
        return json.dumps(self._facts, separators=(",", ":"))

    def __conform__(self, protocol: Any) -> str:
        """sqlite3 asks for this, so rows of numbers are not searched for media."""
        return self._reference

    def __eq__(self, other: object) -> bool:
        return self._reference == other._reference if isinstance(other, Media) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._reference)

    def __getstate__(self) -> dict[str, Any]:
        return {"_facts": self._facts, "_content": self._content}

    def __repr__(self) -> str:
        caption = f" {self.caption!r:.60}" if self.caption else ""
        return f"<{describe(self._facts)}{caption}>"


def describe(facts: Mapping[str, Any]) -> str:
    """Such as `Image 28x28`."""
    if facts["$media"] == "audio":
        size = f"{facts['shape'][0] / facts['sample_rate']:.3g} s"
    elif facts["$media"] == "histogram":
        size = f"of {sum(facts['counts']):,} values"
    else:
        size = "x".join(map(str, facts["shape"][:2]))
    return f"{facts['$media'].title()} {size}"


def name_for(content: bytes, suffix: str) -> str:
    """A file's path in its run folder."""
    return f"{MEDIA_FOLDER}/{hashlib.sha256(content).hexdigest()[:32]}{suffix}"


def is_file_name(name: Any) -> bool:
    return isinstance(name, str) and bool(_FILE_NAME.fullmatch(name))


def file_named_in(reference: str) -> str | None:
    """The name comes last, so the end of a reference will do."""
    name = reference.removesuffix('"}').rpartition(',"file":"')[2]
    return name if is_file_name(name) else None


def is_reference(value: Any) -> TypeGuard[str]:
    return isinstance(value, str) and value.startswith(PREFIX)


def facts_of(value: Media) -> dict[str, Any]:
    """`$media`, which is the kind, `caption`, and for most kinds `shape` and `file`."""
    return json.loads(value._reference)


def with_references(row: Mapping[str, Any]) -> dict[str, Any]:
    """A row as a history or a checkpoint holds it."""
    return {key: x._reference if isinstance(x, Media) else x for key, x in row.items()}


def restore(kind: type[Media], facts: dict[str, Any], read: Callable[[str], bytes]) -> Media:
    value = kind.__new__(kind)
    value._facts = facts
    if kind._suffix:
        if not (is_file_name(facts["file"]) and facts["file"].endswith(kind._suffix)):
            raise ValueError(f"{facts['file']!r:.80} is not the name of a media file")
        value._read = functools.partial(read, facts["file"])
    return value
