"""Stoker's errors, and the wording that they share."""

import difflib
import importlib
import inspect
import linecache
import math
import os
import warnings
from collections.abc import Iterable
from types import FrameType, ModuleType
from typing import Any

from stoker._text import without_credentials


class StokerError(Exception):
    """The base class of every error that Stoker raises on purpose."""


class StokerWarning(UserWarning):
    """Warns that Stoker cannot keep a guarantee for this setup, or worked around a problem."""


class ResumeError(StokerError, RuntimeError):
    """The run folder holds a run that this script cannot resume."""


class RunFolderError(StokerError, OSError):
    """A run folder is in use, damaged, not writable, or not a Stoker run."""


class NonFiniteError(StokerError, FloatingPointError):
    """An update produced NaN or inf, and Stoker undid it.

    If the algorithm makes several updates per step, the updates before the failed one are kept.

    Attributes:
        step: The number of the failed step, counted from 1.
        batch: The batch of that step.
        random_state: The state of torch's random number generators just before that step.
    """

    def __init__(self, message: str, step: int = 0, batch: Any = None, random_state: Any = None):
        super().__init__(message)
        self.step = step
        self.batch = batch
        self.random_state = random_state
        self.updater: Any = None  # The doctor replays the step through it. It is not public.

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.step, self.batch, self.random_state)


class InvalidValueError(StokerError, ValueError):
    pass


class InvalidTypeError(StokerError, TypeError):
    pass


class InvalidStateError(StokerError, RuntimeError):
    pass


class MissingAttributeError(StokerError, AttributeError):
    pass


class MissingRunError(RunFolderError, FileNotFoundError):
    pass


class MissingExtraError(StokerError, ImportError):
    pass


class MissingKeyError(StokerError, KeyError):
    def __str__(self) -> str:
        return str(self.args[0])  # KeyError would quote the whole sentence.


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence that names the nearest of `known`, or the first few if none is near."""
    names = sorted(known)
    if near := difflib.get_close_matches(str(name), names, n=3, cutoff=0.55):
        return f"Did you mean {' or '.join(map(repr, near))}?"
    if not names:
        return "There are none yet."
    return f"Known: {', '.join(map(repr, names[:12]))}{', ...' if len(names) > 12 else ''}."


def require_choice(name: str, value: Any, choices: tuple[Any, ...]) -> None:
    if value not in choices:
        listed = ", ".join(map(repr, choices))
        raise InvalidValueError(f"{name} must be one of {listed}, not {value!r}.")


def require_count(name: str, value: Any, least: int = 1) -> int:
    """`value` as an int, if it is a whole number of at least `least`."""
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < least:
        raise InvalidValueError(
            f"{name} must be a whole number of at least {least}, not {value!r}."
        )
    return int(value)


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or say which extra brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = (error.name or module).partition(".")[0]
        raise MissingExtraError(
            f"{purpose} needs the package {package!r}. Install it, or Stoker's {extra!r} extra: "
            f'pip install ".[{extra}]" in a clone of Stoker.'
        ) from error


def warn(message: str) -> None:
    """Give a `StokerWarning` that points at the user's own line."""
    inside = (os.path.dirname(__file__) + os.sep, os.path.dirname(os.__file__))
    frame: FrameType | None = inspect.currentframe()
    level = 1
    while frame is not None and frame.f_back and frame.f_code.co_filename.startswith(inside):
        frame, level = frame.f_back, level + 1
    line = linecache.getline(frame.f_code.co_filename, frame.f_lineno) if frame else ""
    if without_credentials(line) != line:  # Python prints the line that a warning points at.
        level = 2
    warnings.warn(message, StokerWarning, stacklevel=level)


def to_number(name: str, value: Any, hint: str = "") -> float:
    """A Python or NumPy number, or a tensor of one element, as a float."""
    if hasattr(value, "item") and math.prod(getattr(value, "shape", ())) == 1:
        value = value.item()
    if hasattr(value, "__float__") and not hasattr(value, "shape"):
        return float(value)
    raise InvalidTypeError(f"{name} must be a single number, not a {type(value).__name__}.{hint}")
