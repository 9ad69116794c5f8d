"""A run's state as named objects, and its way into a snapshot and back.

docs/run-folder.md describes the entries for users.
"""

import functools
import operator
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor, nn

from stoker._checkpoint.codec import Destination, Encoder, is_storable
from stoker._checkpoint.store import FROZEN, MODEL_PREFIX, SHARDS, Snapshot
from stoker._compat.tensors import is_sharded
from stoker._parallel import ranks
from stoker._utils.devices import devices_of
from stoker._utils.modules import load_plain_state_dict, parameters_and_buffers, plain_state_dict
from stoker._utils.shards import has_shards, one_of_each_layout, reshard
from stoker._utils.stateful import Stateful, warn_of_other_keys

_RANKS = "processes"
_TRAINING_POINT = "model_in_training"
_OWN_KEYS = ("model", _TRAINING_POINT, _RANKS, FROZEN, SHARDS)


class Entry(NamedTuple):
    """One named part of a run's state.

    Attributes:
        name: its key in the checkpoint. A shared and a per-rank entry may have the same name, if
            both hold dicts. They are then loaded together, by the first one's owner.
        per_rank: each rank saves its own. Otherwise the main rank's stands for all.
        modules: the dotted keys in its state that hold a module's state.
        label: what errors call it, if not by its name.
    """

    name: str
    owner: Stateful
    per_rank: bool = False
    modules: Collection[str] = ()
    label: str = ""


class RunState:
    """All that a resume needs. The model is also saved as a plain file of weights.

    Args:
        export: gives the model's state for that file, if that is not the state it trains in.
        others: the algorithm's modules, which may be sharded too.
    """

    def __init__(
        self,
        model: nn.Module,
        entries: Iterable[Entry],
        export: Callable[[], dict[str, Any]] | None = None,
        others: Iterable[nn.Module] = (),
    ) -> None:
        self._modules = [model, *others]
        self.is_sharded = ranks.has_group() and has_shards(self._modules)
        self.model, self._export = model, export
        self._entries = list(entries)

    def capture(self) -> Snapshot | None:
        """All ranks call it; the main one gets the snapshot, and with a sharded model all do."""
        own, whole, shards = self._capture_own()
        everyone = ranks.all_gather((own, whole))
        return self._snapshot(everyone, shards) if ranks.is_main() or self.is_sharded else None

    def copy(self) -> Snapshot:
        """This rank's state as a copy that training leaves alone. Only this rank can load it."""
        own, whole, shards = self._capture_own()
        return copy_of(self._snapshot([(own, whole)] * ranks.world_size(), shards))

    def can_capture(self) -> bool:
        """Whether no rank would fail in `capture` and leave the others waiting. All call it."""
        try:
            works = ranks.world_size() == 1 or bool(self._capture_own())
        except Exception:
            works = False
        return all(ranks.all_gather(works))

    def _capture_own(self) -> tuple[dict[str, Any], dict[str, Tensor], dict[str, Tensor]]:
        encoder = Encoder()
        own = self._encode(encoder, per_rank=True)
        shards = {key: t for key, t in encoder.tensors.items() if is_sharded(t)}
        return (
            own,
            {key: t.cpu() for key, t in encoder.tensors.items() if key not in shards},
            shards,
        )

    def _snapshot(self, everyone: list[Any], shards: dict[str, Tensor]) -> Snapshot:
        encoder, model = Encoder(), self._export() if self._export else plain_state_dict(self.model)
        weights = {key: t for key, t in model.items() if isinstance(t, Tensor) and is_storable(t)}
        for key, tensor in weights.items():
            encoder.refer_to(MODEL_PREFIX + key, tensor)
        state = {"model": encoder.encode(model, "model"), **self._encode(encoder, per_rank=False)}
        if self._export:
            state[_TRAINING_POINT] = encoder.encode(plain_state_dict(self.model), _TRAINING_POINT)
        state[_RANKS] = [own for own, _ in everyone]
        others = {key: tensor for _, tensors in everyone for key, tensor in tensors.items()}
        return Snapshot(state, weights, encoder.tensors | others | shards)

    def load_model(self, saved: Snapshot) -> None:
        to = self._destination([""])
        weights = saved.state.get(_TRAINING_POINT, saved.state["model"])
        load_plain_state_dict(self.model, saved.decode(weights, to))

    def load(self, saved: Snapshot, names: Collection[str] | None = None) -> None:
        """Load some entries or all, in their order. A rank that is new gets the main one's."""
        everyone, rank = states_by_rank(saved), ranks.rank()
        places = (saved.state, everyone[rank if rank < len(everyone) else 0])
        entries: dict[str, Entry] = {}
        for entry in self._entries:
            entries.setdefault(entry.name, entry)
        for name in entries if names is None else names:
            nodes = [place[name] for place in places if name in place]
            to = self._destination(entries[name].modules)
            parts = [saved.decode(node, to) for node in nodes]
            if parts:
                entries[name].owner.load_state_dict(functools.reduce(operator.or_, parts))
        if names is None and ranks.is_main():
            found = {name: None for place in places for name in place if name not in _OWN_KEYS}
            warn_of_other_keys("this run", found, entries)

    def _destination(self, modules: Collection[str]) -> Destination:
        if not self.is_sharded:
            return Destination(devices_of(self.model), modules)
        reshard(self._modules)
        shards = one_of_each_layout(parameters_and_buffers(self._modules))
        return Destination(devices_of(self.model), modules, shards)

    def _encode(self, encoder: Encoder, *, per_rank: bool) -> dict[str, Any]:
        prefix = f"process {ranks.rank()}." if per_rank else ""
        return {
            entry.name: encoder.encode(
                entry.owner.state_dict(), prefix + (entry.label or entry.name)
            )
            for entry in self._entries
            if entry.per_rank == per_rank
        }


def copy_of(snapshot: Snapshot) -> Snapshot:
    """Shards stay on their device, and other tensors go to the host."""

    def copied(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        return {
            name: x.detach().clone() if is_sharded(x) else x.detach().to("cpu", copy=True)
            for name, x in tensors.items()
        }

    return replace(snapshot, weights=copied(snapshot.weights), tensors=copied(snapshot.tensors))


def states_by_rank(saved: Snapshot) -> list[dict[str, Any]]:
    return saved.state[_RANKS]
