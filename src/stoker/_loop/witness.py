"""Telling whether a callback that has failed had changed the run's state by then."""

import collections
import itertools
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from stoker._algorithms.base import Algorithm
from stoker._compat.tensors import is_sharded, write_count
from stoker._data.stream import DataStream
from stoker._reachable.kinds import CONTAINERS, is_a
from stoker._reachable.places import Place
from stoker._reachable.walker import Walker
from stoker._utils.devices import is_dense, storage_address
from stoker._utils.shards import local_part
from stoker._utils.stateful import has_state
from stoker.evaluation import Pipeline

_ATOMS = {type(None), bool, int, float, str}
_COPIED = (list, dict, set, collections.deque)
_LONGEST_COPY, _WIDEST, _DEPTH = 1024, 32, 3
_REUSES = 256
_ABSENT: Any = object()


class _Parts:
    """What is looked at. Finding it is slow, so a callback that runs at each step reuses it."""

    def __init__(self, algorithm: Algorithm, extension: Any) -> None:
        parts = list(algorithm.find_parts(object).values())
        roots = [x for x in (*parts, *vars(extension).values()) if isinstance(x, nn.Module)]
        owners: list[Any] = [module for root in roots for module in root.modules()]
        owners += [part.evaluator for part in parts if isinstance(part, Pipeline)]
        unique = {id(owner): owner for owner in owners}.values()
        self.namespaces = [vars(owner) for owner in unique if hasattr(owner, "__dict__")]
        places = _places_in(extension.main_loop.data)
        self.namespaces += [t for place in places for t, _ in place.tables if type(t) is dict]
        self.data = [place.value for place in places if type(place.value) in (list, Tensor)]
        self.optimizers = [part for part in parts if isinstance(part, Optimizer)]
        self.others = [x for x in parts if not isinstance(x, nn.Module | Optimizer)]
        held = (itertools.chain(root.parameters(), root.buffers()) for root in roots)
        tensors = list(dict.fromkeys(itertools.chain(*held)))
        self.tensors = list(filter(is_dense, map(local_part, tensors)))
        self.counted = [*self.tensors, *filter(is_sharded, tensors)]
        self.addresses = [(id(tensor), storage_address(tensor)) for tensor in self.tensors]
        # A write through `.data` leaves the write count alone, so one element is watched too.
        samples = collections.defaultdict(list)
        for tensor in self.tensors:
            if tensor.numel() and not (tensor.is_meta or tensor.is_quantized):
                middle = tensor.detach()[(*(size // 2 for size in tensor.shape), None)]
                samples[tensor.device, tensor.dtype].append(middle)
        self.samples = list(samples.values())

    def settings(self) -> Any:
        groups = [group for optimizer in self.optimizers for group in optimizer.param_groups]
        return [[_outline(value, 0) for value in group.values()] for group in groups]


def _places_in(data: Any) -> list[Place]:
    """A curriculum changes these, and a checkpoint holds them. Examples are left out."""

    def is_small(place: Place) -> bool:
        return not is_a(place.value, CONTAINERS) or len(place.value) <= _WIDEST

    roots = {} if type(data) in (list, tuple) else {"data": data}
    return list(Walker(code=False).walk(roots, is_small))


class _Reading(NamedTuple):
    """It is compared only after a failure, so that taking it waits for no GPU."""

    writes: list[tuple[int, bool]]
    samples: list[Tensor]
    settings: Any
    status: dict[str, Any]
    own: Any
    data: Any


class Testimony:
    """The state just before one callback of one extension."""

    def __init__(self, parts: _Parts, extension: Any, status: dict[str, Any]) -> None:
        self._extension, self._parts, self._status = extension, parts, status
        self._own = {name: _shallow_copy(value) for name, value in vars(extension).items()}
        self._attributes = list(map(dict.copy, parts.namespaces))
        self._before = self._read()
        self._rebound: list[tuple[dict[str, Any], str, Any]] = []

    def find_damage(self, algorithm: Algorithm) -> str | None:
        """What has changed since and cannot be rolled back, if anything."""
        before, now = self._before, self._read()
        same_tensors = _Parts(algorithm, self._extension).addresses == self._parts.addresses
        same_samples = all(map(_same_bits, before.samples, now.samples))
        if not (same_tensors and same_samples and before.writes == now.writes):
            return "the weights"
        if before.settings != now.settings:
            return "an optimizer or a scheduler"
        if not _same_items(before.status, now.status):
            return "log.status"
        if before.own != now.own:
            return "its own state"
        if before.data != now.data:
            return "the training data"
        namespaces = [*self._parts.namespaces, vars(self._extension)]
        self._rebound = [
            (new, name, old.get(name, _ABSENT))
            for old, new in zip([*self._attributes, self._own], namespaces, strict=True)
            for name in old.keys() | new.keys()
            if not _same_items(old.get(name, _ABSENT), new.get(name, _ABSENT))
        ]
        return None

    @contextmanager
    def rolled_back(self) -> Iterator[None]:
        """Meanwhile the attributes that `find_damage` found changed are as they were."""
        with ExitStack() as undo:
            for namespace, name, old in self._rebound:
                if name != "training":  # A model that was left in eval mode is fixed for good.
                    undo.callback(_assign, namespace, name, namespace.get(name, _ABSENT))
                _assign(namespace, name, old)
            yield

    def _read(self) -> _Reading:
        parts = self._parts
        return _Reading(
            [(write_count(tensor), tensor.requires_grad) for tensor in parts.counted],
            [torch.cat(group) for group in parts.samples],
            (parts.settings(), [_outline(part, 1) for part in parts.others]),
            dict(self._status),
            [_outline(value, _DEPTH) for value in self._own.values()],
            [_outline(value, 1) for value in parts.data],
        )


class Witness:
    """Takes a `Testimony` before callbacks, for one call of `run()`."""

    def __init__(self, algorithm: Algorithm, status: dict[str, Any]) -> None:
        self._algorithm, self._status = algorithm, status
        self._found: dict[int, tuple[_Parts, int]] = {}

    def look(self, extension: Any) -> Testimony:
        step = self._status["iterations_done"]
        parts, used_at = self._found.get(id(extension), (None, step))
        # Parts that are out of date can only make a whole state look damaged.
        if parts is None or step > used_at + 1 or not step % _REUSES:
            parts = _Parts(self._algorithm, extension)
        if step:  # The first step may make tensors, or change their layout.
            self._found[id(extension)] = (parts, step)
        return Testimony(parts, extension, self._status)


def _outline(value: Any, depth: int) -> Any:
    """Something that is equal for as long as the value has not visibly changed."""
    if type(value) in _ATOMS:
        return value
    if isinstance(value, Tensor):
        return id(value), write_count(value) if is_dense(value) else None
    if isinstance(value, np.ndarray):
        return value.flat[:: 1 + value.size // _LONGEST_COPY].tobytes()
    if isinstance(value, (*_COPIED, tuple)):
        if not depth or len(value) > _WIDEST:
            return len(value)
        items = value.values() if isinstance(value, dict) else value
        return [_outline(item, depth - 1) for item in items]
    # Loggers and clients change as they fail, but no checkpoint holds them.
    is_state = depth and (has_state(value) or callable(getattr(type(value), "step", None)))
    # Data is left out: a pass over it starts afresh.
    if is_state and not isinstance(value, nn.Module | Iterable | DataStream):
        return [_outline(item, depth - 1) for item in getattr(value, "__dict__", {}).values()]
    return None


def _same_bits(first: Tensor, second: Tensor) -> bool:
    return torch.equal(first.view(torch.uint8), second.view(torch.uint8))


def _same_items(old: Any, new: Any) -> bool:
    if old is new:
        return True
    if type(old) is not type(new) or type(old) not in _COPIED or len(old) != len(new):
        return False
    if isinstance(old, dict):
        return all(new.get(key, _ABSENT) is value for key, value in old.items())
    return all(first is second for first, second in zip(old, new, strict=True))


def _shallow_copy(value: Any) -> Any:
    return value.copy() if type(value) in _COPIED and len(value) <= _LONGEST_COPY else value


def _assign(namespace: dict[str, Any], name: str, value: Any) -> None:
    if value is _ABSENT:
        namespace.pop(name, None)
    else:
        namespace[name] = value
