"""The files under a run's `media` folder. Each is named by its content, and never changes."""

import os
import secrets
import tempfile
import threading
import weakref
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from pathlib import Path, PurePath
from typing import IO, Any

from stoker._errors import RunFolderError
from stoker._media.base import (
    MAX_FILE_BYTES,
    MEDIA_FOLDER,
    Media,
    facts_of,
    is_file_name,
    is_reference,
    name_for,
)
from stoker._run.folder import shown, sync
from stoker._run.outage import when_not_busy

_PART = ".part-"
_SPOOL_BYTES = 1 << 26
_downloads: dict[Path, Callable[[str, Path], None]] = {}


class LostMediaError(RunFolderError):
    """A file that a row names is missing or damaged."""


def fetch_with(folder: Path, download: Callable[[str, Path], None]) -> None:
    """Note that `folder` is a copy of a history, whose files are fetched when they are read."""
    _downloads[folder] = download


class MediaFiles:
    """New files wait in memory for `write`, which the history calls before each commit.

    Any thread may use it. Names are paths from the run's folder.
    """

    def __init__(self, run_dir: Path | None) -> None:
        self._run_dir = run_dir
        self._waiting: dict[str, bytes] = {}
        self._lock = threading.RLock()
        self._spool: IO[bytes] | None = None
        self._spooled: dict[str, tuple[int, int]] = {}

    def add(self, value: Media) -> None:
        if name := facts_of(value).get("file"):
            self._waiting[name] = value.to_bytes()

    def value(self, stored: Any) -> Any:
        """What a value of the history stands for."""
        if not is_reference(stored):
            return stored
        from stoker._media.references import from_reference  # It imports NumPy.

        return from_reference(stored, self.read)

    def values(self, row: Mapping[str, Any]) -> dict[str, Any]:
        return {key: self.value(stored) for key, stored in row.items()}

    def names(self) -> set[str]:
        # A file leaves the waiting ones only once it is in the folder.
        return {*self._waiting.copy(), *filter(is_file_name, self._listed())}

    def read(self, name: str) -> bytes:
        if (content := self._waiting.get(name)) is not None:
            return content
        if self._spool and name in self._spooled:
            with self._lock:
                start, size = self._spooled[name]
                self._spool.seek(start)
                return self._spool.read(size)
        if not (self._run_dir and is_file_name(name)):
            raise LostMediaError(f"The log has no media file {name!r}.")
        file, content = self._run_dir / name, b""
        if self._run_dir in _downloads and not file.exists():
            _downloads[self._run_dir](name, file)
        try:
            if file.stat().st_size <= MAX_FILE_BYTES and file.is_file():
                content = file.read_bytes()
        except OSError as error:
            raise LostMediaError(
                f"Cannot read {shown(file)}: {error.strerror}. A run's {MEDIA_FOLDER} folder must "
                "be copied with its history."
            ) from error
        if name_for(content, file.suffix) != name:
            raise LostMediaError(f"{shown(file)} is damaged. Restore it from a copy.")
        return content

    def write(self) -> None:
        """Make the waiting files durable."""
        with self._lock:
            if waiting := self._waiting.copy():
                assert self._run_dir
                _write_files(self._run_dir, waiting.items())
                for name in waiting:
                    del self._waiting[name]

    def spool(self) -> None:
        """For a log that writes to no folder: many files move from memory to a temporary one."""
        with self._lock:
            for name, content in self._waiting.copy().items():
                if self._spool is None:
                    self._spool = tempfile.SpooledTemporaryFile(_SPOOL_BYTES)  # noqa: SIM115
                    weakref.finalize(self, self._spool.close)
                if name not in self._spooled:
                    start = self._spool.seek(0, os.SEEK_END)
                    self._spooled[name] = (start, self._spool.write(content))
                del self._waiting[name]

    def copy(self, names: Iterable[str], run_dir: Path) -> list[str]:
        """Make these files durable in another run's folder. The result is those that are lost."""
        lost = []

        def contents() -> Iterable[tuple[str, bytes]]:
            for name in names:
                try:
                    yield name, self.read(name)
                except LostMediaError:
                    lost.append(name)

        _write_files(run_dir, contents())
        return lost

    def keep_only(self, used: Callable[[], Collection[str]]) -> None:
        """Delete the other files, and what a kill left half written. Users' own files stay."""
        assert self._run_dir
        folder = self._run_dir / MEDIA_FOLDER
        if folder.is_symlink():  # Other runs may share what it leads to.
            return
        with self._lock:
            own = [x for x in self._listed() if is_file_name(x) or f"/{_PART}" in x]
            for name in set(own).difference(used() if own else ()):
                with suppress(OSError):  # No row names it, and the next resume tries again.
                    (self._run_dir / name).unlink()
            if own:
                with suppress(OSError):
                    folder.rmdir()

    def _listed(self) -> list[str]:
        with suppress(FileNotFoundError, NotADirectoryError):
            if self._run_dir:
                return [f"{MEDIA_FOLDER}/{x}" for x in os.listdir(self._run_dir / MEDIA_FOLDER)]
        return []

    def __getstate__(self) -> dict[str, Any]:
        held = {name: self.read(name) for name in (*self._spooled, *self._waiting.copy())}
        return {"_run_dir": self._run_dir, "_waiting": held}

    def __setstate__(self, state: dict[str, Any]) -> None:
        MediaFiles.__init__(self, None)
        vars(self).update(state)


def _write_files(run_dir: Path, files: Iterable[tuple[str, bytes]]) -> None:
    folder, has_any = run_dir / MEDIA_FOLDER, False
    for name, content in files:
        if not (has_any or folder.is_dir()):
            folder.mkdir()
            sync(run_dir)
        has_any = True
        _write_file(folder / PurePath(name).name, content)
    if has_any:
        sync(folder)


def _write_file(file: Path, content: bytes) -> None:
    with suppress(OSError):
        if file.read_bytes() == content:
            return
    part = file.with_name(f"{_PART}{secrets.token_hex(4)}")
    try:
        part.write_bytes(content)
        sync(part)
        when_not_busy(lambda: part.replace(file))
    finally:
        part.unlink(missing_ok=True)
