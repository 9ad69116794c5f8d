"""Turning what users hand over into values that the history can hold."""

import argparse
import dataclasses
import enum
import json
import math
import numbers
import os
import re
from collections.abc import Mapping, Sequence, Set
from contextlib import suppress
from typing import Any

from stoker._errors import InvalidTypeError, InvalidValueError
from stoker._media.base import PREFIX
from stoker._text import without_credentials

Value = float | int | str
VALUE_TYPES = (int, float, str)  # Each can stand for the values of those before it.

_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")
_STRING_OR_NOT_FINITE = re.compile(r'"(?:[^"\\]|\\.)*"|NaN|Infinity')
_DEEPEST_FIELDS, _LONGEST_FIELD = 3, 64
_NOT_FINITE = {"NaN": "null", "Infinity": "1e999"}


def storable(text: str) -> str:
    """Lone surrogates, as in undecodable file names, are not UTF-8."""
    return text.encode("utf-8", "backslashreplace").decode()


def to_value(key: str, value: Any) -> Value:
    """One number or string for the log."""
    if type(value) is float:
        return value
    if isinstance(value, str):
        if value.startswith(PREFIX):
            raise InvalidValueError(
                f"The text for {key!r} begins with {PREFIX}, which marks a media value in the "
                "history. Put a space before it."
            )
        return storable(value)
    shape = getattr(value, "shape", None)
    if shape is not None and math.prod(shape) == 1:
        value = value.item()
    if isinstance(value, numbers.Integral):
        return int(value) if abs(int(value)) < 2**63 else float(value)
    if isinstance(value, numbers.Real):
        return float(value)
    what = f"an array of shape {tuple(shape)}" if shape else f"a {type(value).__name__}"
    raise InvalidTypeError(
        f"The log holds numbers and strings, but {key!r} was given {what}. "
        "Log a summary such as its mean, or wrap it in one of stoker.media's Image, Audio, "
        "Histogram, Matrix and Table."
    )


class Fields(dict[str, Any]):
    """A plain object's public attributes. `summary` is what its `str` says."""

    summary = ""


def to_plain(value: Any, *, depth: int = 0) -> Any:
    """`value` as JSON data that is the same each time the script runs.

    Objects whose `str` says nothing of them become `Fields`, to a depth of `depth` objects.
    """
    if isinstance(value, enum.Enum):
        return f"{type(value).__name__}.{value.name}"
    # An attribute dict answers every name, or raises a KeyError for it.
    if not isinstance(value, Mapping | type) and hasattr(value, "tolist"):
        value = value.tolist()
    if value is None or isinstance(value, bool | int | float):
        return value
    if isinstance(value, str | os.PathLike):
        return without_credentials(value if isinstance(value, str) else os.fsdecode(value))
    if depth and _is_pydantic_model(value):
        fields = Fields(to_plain(dict(value), depth=depth))
        fields.summary = _describe(value)
        return fields
    if isinstance(value, argparse.Namespace) or type(value).__name__ == "SimpleNamespace":
        value = vars(value)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {without_credentials(str(k)): to_plain(x, depth=depth) for k, x in value.items()}
    if isinstance(value, Set):
        return sorted(map(to_plain, value), key=repr)
    if isinstance(value, Sequence) and not isinstance(value, bytes | range):
        return [to_plain(item, depth=depth) for item in value]
    summary = getattr(value, "__qualname__", None) or _describe(value)
    if not (depth and summary.endswith(" object>") and (own := getattr(value, "__dict__", None))):
        return summary
    public = {name: x for name, x in own.items() if name[:1] != "_" and _is_setting(x)}
    fields = Fields(to_plain(public, depth=depth - 1))
    fields.summary = summary
    return fields or summary


def _describe(value: Any) -> str:
    return without_credentials(_ADDRESS.sub("", str(value)))


def _is_pydantic_model(value: Any) -> bool:
    bases = ((cls.__module__.partition(".")[0], cls.__name__) for cls in type(value).__mro__)
    return ("pydantic", "BaseModel") in bases


def _is_setting(value: Any) -> bool:
    if isinstance(value, Mapping | list | tuple):
        return len(value) <= _LONGEST_FIELD
    return not isinstance(shape := getattr(value, "shape", ()), tuple) or (
        math.prod(shape) <= _LONGEST_FIELD
    )


def summarised(plain: Any) -> Any:
    """With each `Fields` as its summary."""
    if isinstance(plain, dict):
        is_object = isinstance(plain, Fields)
        return plain.summary if is_object else {k: summarised(x) for k, x in plain.items()}  # type: ignore[attr-defined]
    return list(map(summarised, plain)) if isinstance(plain, list) else plain


def to_json(plain: Any, indent: int | None = None) -> str:
    """JSON that any parser takes: NaN is `null`, as in SQLite, and infinity is `1e999`."""
    with suppress(ValueError):  # The pattern takes time and memory for each character of a string.
        return json.dumps(plain, indent=indent, allow_nan=False)
    text = json.dumps(plain, indent=indent)
    return _STRING_OR_NOT_FINITE.sub(lambda match: _NOT_FINITE.get(match[0], match[0]), text)


def to_config(config: Any) -> dict[str, Any]:
    plain = {} if config is None else to_plain(config, depth=_DEEPEST_FIELDS)
    if not isinstance(plain, dict):
        raise InvalidTypeError(
            "config must be a dict, a dataclass instance or an argparse.Namespace, "
            f"not a {type(config).__name__}. A pydantic model will do too."
        )
    return dict(plain)


def flatten(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested dicts as one, with dotted names."""
    flat: dict[str, Any] = {}
    for name, value in settings.items():
        if isinstance(value, Mapping) and value:
            flat.update(flatten(value, f"{prefix}{name}."))
        else:
            flat[f"{prefix}{name}"] = value
    return flat
