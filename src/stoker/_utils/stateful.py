"""Objects with state, and the check that a load left none of it out."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Protocol

from stoker._errors import warn

# These keys of format 1 do not explain themselves.
_MEANINGS = {"_scaler": " (the loss scale of fp16)", "_tuner": " (the choice of tune=True)"}
_OPTIONAL = ("_whole_step",)  # Checkpoints move between compiled and eager runs.
_expected_removals = ContextVar[Collection[str] | None]("expected_removals", default=None)
_mismatches = ContextVar[list[str] | None]("mismatches", default=None)


class Stateful(Protocol):
    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> Any: ...


def has_state(part: Any) -> bool:
    return hasattr(part, "state_dict") and hasattr(part, "load_state_dict")


@dataclass
class Accessor:
    """A `Stateful` made of two functions."""

    state_dict: Callable[[], Any]
    load_state_dict: Callable[[Any], Any]


def save_fields(owner: Any, keys: Mapping[str, str]) -> dict[str, Any]:
    """`keys` maps each key of the checkpoint, which must never change, to its attribute."""
    return {key: getattr(owner, attribute) for key, attribute in keys.items()}


def load_fields(owner: Any, keys: Mapping[str, str], state: Mapping[str, Any]) -> None:
    warn_of_other_keys(type(owner).__name__, state, keys)
    for key in keys.keys() & state.keys():
        setattr(owner, keys[key], state[key])


def warn_of_lost_state(name: str, owner: Stateful, loaded: Any) -> None:
    """After a load, the owner's `state_dict` has the loaded keys, whichever code loaded them."""
    try:
        now = owner.state_dict()
    except Exception:  # It may need something that a later callback makes.
        return
    if isinstance(loaded, Mapping) and isinstance(now, Mapping):
        warn_of_other_keys(name, loaded, now)


@contextmanager
def expecting_changes(removed: Collection[str]) -> Iterator[None]:
    """For a load that the user has forced: new parts get no warning, nor do those `removed`."""
    token = _expected_removals.set(removed)
    try:
        yield
    finally:
        _expected_removals.reset(token)


@contextmanager
def noting_mismatches() -> Iterator[list[str]]:
    """The list gets a sentence for each owner that `warn_of_other_keys` warns of meanwhile."""
    token = _mismatches.set(noted := list[str]())
    try:
        yield noted
    finally:
        _mismatches.reset(token)


def warn_of_other_keys(owner: str, saved: Collection[Any], wanted: Collection[Any]) -> None:
    def listed(keys: Collection[Any], *known: Collection[Any]) -> str:
        unknown = (key for key in keys if not any(key in others for others in (*known, _OPTIONAL)))
        return ", ".join(f"{key!r}{_MEANINGS.get(key, '')}" for key in unknown)

    problems, removed = [], _expected_removals.get()
    if removed is None and (missing := listed(wanted, saved)):
        problems.append(f"nothing was saved for {missing}, so it starts afresh")
    if left_over := listed(saved, wanted, removed or ()):
        problems.append(f"nothing takes the saved {left_over}, so it is dropped")
    if problems:
        if (noted := _mismatches.get()) is not None:
            noted.append(f"The saved state does not match {owner}.")
        warn(
            f"The saved state does not match {owner}: {'; '.join(problems)}. If something was "
            "renamed or left out by mistake, stop now and build it as before."
        )
