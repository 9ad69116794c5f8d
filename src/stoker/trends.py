"""Functions that tell which way a series of scores is going. This module does not import torch.

Each `is_*` function compares the best of the last `patience` values with the value just before
them. NaN counts as the worst score: the largest for `is_min_*`, and the smallest for `is_max_*`.
"""

import math
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from stoker._errors import (
    InvalidTypeError,
    InvalidValueError,
    MissingAttributeError,
    MissingKeyError,
    require_count,
    suggest,
    to_number,
)
from stoker._run.reader import Series

__all__ = [
    "is_max_down",
    "is_max_still",
    "is_max_up",
    "is_min_down",
    "is_min_still",
    "is_min_up",
    "rel_diff",
]

_Key = str | int | Callable[[Any], Any] | None


def is_min_up(values: Iterable[Any], patience: int, key: _Key = None) -> bool:
    """Return whether the minimum of the last `patience` values is above the one before them.

    Args:
        values: The scores, oldest first: numbers, records, or what `log.series` returns.
        patience: How many of the last values to look at.
        key: Picks the score from each value. It is a field's name, an index or a function.

    Raises:
        ValueError: There are not more than `patience` values.
    """
    return _direction(min, values, patience, key) > 0


def is_min_down(values: Iterable[Any], patience: int, key: _Key = None) -> bool:
    """Return whether the minimum of the last `patience` values is below the one before them.

    Args:
        values: The scores, oldest first: numbers, records, or what `log.series` returns.
        patience: How many of the last values to look at.
        key: Picks the score from each value. It is a field's name, an index or a function.

    Raises:
        ValueError: There are not more than `patience` values.
    """
    return _direction(min, values, patience, key) < 0


def is_min_still(values: Iterable[Any], patience: int, key: _Key = None) -> bool:
    """Return whether the minimum of the last `patience` values equals the one before them.

    Args:
        values: The scores, oldest first: numbers, records, or what `log.series` returns.
        patience: How many of the last values to look at.
        key: Picks the score from each value. It is a field's name, an index or a function.

    Raises:
        ValueError: There are not more than `patience` values.
    """
    return _direction(min, values, patience, key) == 0


def is_max_up(values: Iterable[Any], patience: int, key: _Key = None) -> bool:
    """Return whether the maximum of the last `patience` values is above the one before them.

    Args:
        values: The scores, oldest first: numbers, records, or what `log.series` returns.
        patience: How many of the last values to look at.
        key: Picks the score from each value. It is a field's name, an index or a function.

    Raises:
        ValueError: There are not more than `patience` values.
    """
    return _direction(max, values, patience, key) > 0


def is_max_down(values: Iterable[Any], patience: int, key: _Key = None) -> bool:
    """Return whether the maximum of the last `patience` values is below the one before them.

    Args:
        values: The scores, oldest first: numbers, records, or what `log.series` returns.
        patience: How many of the last values to look at.
        key: Picks the score from each value. It is a field's name, an index or a function.

    Raises:
        ValueError: There are not more than `patience` values.
    """
    return _direction(max, values, patience, key) < 0


def is_max_still(values: Iterable[Any], patience: int, key: _Key = None) -> bool:
    """Return whether the maximum of the last `patience` values equals the one before them.

    Args:
        values: The scores, oldest first: numbers, records, or what `log.series` returns.
        patience: How many of the last values to look at.
        key: Picks the score from each value. It is a field's name, an index or a function.

    Raises:
        ValueError: There are not more than `patience` values.
    """
    return _direction(max, values, patience, key) == 0


def rel_diff(initial: float, final: float) -> float:
    """Return `(final - initial) / max(final, initial)`, or 0 if that maximum is 0."""
    initial, final = to_number("initial", initial), to_number("final", final)
    if math.isnan(initial) or math.isnan(final):
        return math.nan
    largest = max(final, initial)
    return (final - initial) / largest if largest else 0.0


def _direction(best: Callable[..., float], values: Iterable[Any], patience: int, key: _Key) -> int:
    """1, 0 or -1: how the best of the last values compares with the one before them."""
    patience = require_count("patience", patience)
    if not isinstance(values, Iterable):
        raise InvalidTypeError(f"values must be a list of scores, not a {type(values).__name__}.")
    items = deque(values.values if isinstance(values, Series) else values, maxlen=patience + 1)
    if len(items) <= patience:
        raise InvalidValueError(
            f"A patience of {patience} needs at least {patience + 1} values, "
            f"but there are {len(items)}. Wait for more, or lower the patience."
        )
    hint = " To pick a field of records, pass key=." if key is None else ""
    scores = [to_number("Each value", _pick(item, key), hint) for item in items]
    worst = math.inf if best is min else -math.inf
    before, *recent = (worst if math.isnan(score) else score for score in scores)
    return (best(recent) > before) - (best(recent) < before)


def _pick(item: Any, key: _Key) -> Any:
    if key is None:
        return item
    if callable(key):
        return key(item)
    if isinstance(item, Mapping) and key not in item:
        raise MissingKeyError(f"A value has no key {key!r}. {suggest(str(key), map(str, item))}")
    if isinstance(item, Mapping) or not isinstance(key, str):
        return item[key]
    if not hasattr(item, key):
        public = (name for name in dir(item) if not name.startswith("_"))
        raise MissingAttributeError(
            f"A {type(item).__name__} has no field {key!r}. {suggest(key, public)}"
        )
    return getattr(item, key)
