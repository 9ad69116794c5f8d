"""Objects that have trained in a folder before in this process, as in a notebook."""

import weakref
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from stoker._errors import warn
from stoker._parallel import ranks
from stoker._reachable.digests import digest, sample

_SAMPLED_PARAMETERS = 64


class _Ending(NamedTuple):
    folder: Path
    step: int
    weights: list[int]
    owners: "weakref.WeakValueDictionary[int, Any]"


_endings: "weakref.WeakKeyDictionary[nn.Module, _Ending]" = weakref.WeakKeyDictionary()
_replays: "weakref.WeakKeyDictionary[nn.Module, int]" = weakref.WeakKeyDictionary()


def note_replay(model: nn.Module) -> None:
    """The model is about to leave the step at which its last run has ended."""
    _replays[model] = count_replays(model) + 1
    _endings.pop(model, None)


def has_run(model: nn.Module) -> bool:
    return model in _endings or model in _replays


def count_replays(model: nn.Module) -> int:
    return _replays.get(model, 0)


def note_ending(model: nn.Module, folder: Path, step: int, owners: Iterable[Any]) -> None:
    """The model, and the `owners` of hidden state, are at that step of the folder's run."""
    alive: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
    for owner in owners:
        with suppress(TypeError):  # Some objects allow no weak reference.
            alive[id(owner)] = owner
    _endings[model] = _Ending(folder, step, _checksums(model), alive)


def take_ending(model: nn.Module, folder: Path, step: int | None) -> Collection[int]:
    """Before the checkpoint of `step` is loaded: the ids of the objects that are there already."""
    ending = _endings.get(model)
    if ending is None or ending.folder != folder:
        return ()
    del _endings[model]  # If this run fails, nothing is known of where the objects are.
    if step is None:
        return ()
    if ending.weights == _checksums(model):
        return set(ending.owners) if ending.step == step else ()
    if ranks.is_main():
        warn(
            f"The model has changed since it last trained in {folder}, and is now restored to that "
            f"run's step {step}. To train from the model's current weights, pass resume='new' or "
            "another run_dir."
        )
    return ()


def _checksums(model: nn.Module) -> list[int]:
    return [digest(p, whole=0) for p in sample(list(model.parameters()), _SAMPLED_PARAMETERS)]
