"""Which tensors train, in which type and group, with which gradients: no `state_dict` says so."""

import weakref
from collections.abc import Collection, Mapping
from contextlib import ExitStack, suppress
from typing import Any

from torch.optim import Optimizer

from stoker._algorithms.base import Algorithm
from stoker._algorithms.optimizers import parameters_of
from stoker._algorithms.updater import Updater
from stoker._compat.tensors import write_count
from stoker._probing.sandbox import in_sandbox
from stoker._resume.inventory import Inventory


class Trainable:
    """Saves only what training has changed, so that a change in the script takes effect."""

    def __init__(self, algorithm: Algorithm, inventory: Inventory) -> None:
        self._algorithm, self._known, self._places = algorithm, inventory.known, inventory.leaves
        self._tensors = [place.value for place in self._places]
        self._first = [tensor.requires_grad for tensor in self._tensors]
        self._inner = {
            p.path: p.value for p in inventory.stateful if isinstance(p.value, Optimizer)
        }
        self._first_groups = {name: _layout(each) for name, each in self._optimizers().items()}
        self._first_types = [tensor.dtype for tensor in self._tensors]
        self._switched: set[str] = set()
        self._regrouped: set[str] = set()

    def wrapping_optimizers(self) -> list[Optimizer]:
        """The algorithm's optimizers whose `state_dict` may be that of one within them."""
        own = self._algorithm.find_parts(Optimizer).values()
        return [each for each in own if type(each).state_dict is not Optimizer.state_dict]

    def state_dict(self) -> dict[str, Any]:
        if (now := [tensor.requires_grad for tensor in self._tensors]) != self._first:
            flags = zip(self._places, now, self._first, strict=True)
            self._switched.update(place.path for place, new, old in flags if new != old)
        groups = {}
        for name, optimizer in self._optimizers().items():
            if name in self._regrouped or _layout(optimizer) != self._first_groups.get(name):
                self._regrouped.add(name)
                paths = [
                    list(map(self._known.path_of, g["params"])) for g in optimizer.param_groups
                ]
                if not any(None in group for group in paths):
                    groups[name] = paths
        places = self._known.places
        switched = {path: places[path].value.requires_grad for path in sorted(self._switched)}
        pairs = zip(self._places, self._first_types, strict=True)
        types = {place.path: place.value.dtype for place, old in pairs if place.value.dtype != old}
        return {"requires_grad": switched, "groups": groups, "types": types}

    def note_moved(self, state: Mapping[str, Any]) -> None:
        self._switched |= state["requires_grad"].keys() & self._known.places.keys()
        self._regrouped |= state["groups"].keys()

    def switched(self) -> list[Any]:
        return [self._known.places[path].value for path in self._switched]

    def undo(self) -> None:
        """Freeze, thaw and group the tensors as at the start."""
        for tensor, flag in zip(self._tensors, self._first, strict=True):
            if tensor.requires_grad != flag:
                tensor.requires_grad_(flag)
        by_id = {id(tensor): tensor for tensor in self._tensors}
        for name, optimizer in self._optimizers().items():
            first = self._first_groups.get(name, [])
            is_known = first and all(each in by_id for group in first for each in group)
            if is_known and _layout(optimizer) != first:
                _regroup(optimizer, [[by_id[each] for each in group] for group in first])

    def load_state_dict(self, state: Mapping[str, Any], live: Collection[int]) -> None:
        self.note_moved(state)
        places, optimizers = self._known.places, self._optimizers()
        for path, flag in state["requires_grad"].items():
            if path in places and id(places[path].value) not in live:
                places[path].value.requires_grad_(flag)
        for path, dtype in state["types"].items():
            if path in places:
                places[path].value.data = places[path].value.data.to(dtype)
        for name, paths in state["groups"].items():
            if name in optimizers and all(path in places for group in paths for path in group):
                _regroup(optimizers[name], [[places[p].value for p in group] for group in paths])

    def _optimizers(self) -> dict[str, Optimizer]:
        return self._algorithm.find_parts(Optimizer) | self._inner


class PendingGradients:
    """Gradients that add up over several batches, in an algorithm that steps its own optimizers."""

    def __init__(self, algorithm: Algorithm) -> None:
        self._algorithm = algorithm
        self._applied: dict[
            int, Any
        ] = {}  # These mark each optimizer's gradients at its last step.
        self._hooks = ExitStack()

    def start(self) -> None:
        self.stop()
        for optimizer in self._optimizers().values():
            with suppress(AttributeError):  # A wrapper may not have called `Optimizer.__init__`.
                self._hooks.enter_context(optimizer.register_step_post_hook(self._note_step))

    def stop(self) -> None:
        self._hooks.close()

    def state_dict(self) -> dict[str, Any]:
        return {
            name: [parameter.grad for parameter in parameters_of(optimizer)]
            for name, optimizer in self._optimizers().items()
            if (mark := _mark(optimizer)) and mark != self._applied.get(id(optimizer))
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name, optimizer in self._optimizers().items():
            for parameter, saved in zip(
                parameters_of(optimizer), state.get(name, ()), strict=False
            ):
                parameter.grad = None if saved is None else saved.to(parameter.device)

    def _note_step(self, optimizer: Optimizer, *_: Any) -> None:
        if not in_sandbox():
            self._applied[id(optimizer)] = _mark(optimizer)

    def _optimizers(self) -> dict[str, Optimizer]:
        """An `Updater` clears its optimizer's gradients before each backward pass."""
        updaters = self._algorithm.find_parts(Updater).values()
        own = [id(optimizer) for updater in updaters for optimizer in updater.optimizers]
        return {k: x for k, x in self._algorithm.find_parts(Optimizer).items() if id(x) not in own}


class _Identity:
    """Equal only for one live tensor: the next gradient may get a freed one's `id`."""

    def __init__(self, tensor: Any) -> None:
        self.find = weakref.ref(tensor)

    def __eq__(self, other: Any) -> bool:
        return self.find() is other.find()


def _mark(optimizer: Optimizer) -> list[tuple[Any, int]]:
    """It changes when a backward pass writes to the gradients."""
    firsts = (
        next((p.grad for p in g["params"] if p.grad is not None), None)
        for g in optimizer.param_groups
    )
    return [
        (_Identity(gradient), write_count(gradient)) for gradient in firsts if gradient is not None
    ]


def _layout(optimizer: Optimizer) -> list[list[int]]:
    return [list(map(id, group["params"])) for group in optimizer.param_groups]


def _regroup(optimizer: Optimizer, groups: list[list[Any]]) -> None:
    """The groups' settings come with the optimizer's own state."""
    del optimizer.param_groups[len(groups) :]
    for group, parameters in zip(optimizer.param_groups, groups, strict=False):
        group["params"][:] = parameters
    for parameters in groups[len(optimizer.param_groups) :]:
        optimizer.add_param_group({"params": parameters})
