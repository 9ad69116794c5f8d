"""Optimizers with `train()` and `eval()`, which train at one point and are evaluated at another.

Their `eval()` followed by `train()` gives the weights back only up to rounding, so the training
point is always restored from a copy.
"""

import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from stoker._algorithms.optimizers import parameters_of
from stoker._reachable.digests import digest
from stoker._utils.devices import is_dense, view_identity
from stoker._utils.modules import plain_state_dict

# For each optimizer that a run has left in eval mode: a checksum of the weights that it was left
# with, and its training point.
_left: "weakref.WeakKeyDictionary[Any, tuple[int, list[Tensor]]]" = weakref.WeakKeyDictionary()


def schedule_free(parts: Iterable[Any]) -> list[Any]:
    """Those of the parts that are such optimizers. A wrapper need not be an `Optimizer`."""
    return [
        part
        for part in parts
        if not isinstance(part, nn.Module) and hasattr(part, "param_groups")
        if callable(getattr(part, "train", None)) and callable(getattr(part, "eval", None))
    ]


@contextmanager
def at_evaluation_point(optimizers: Sequence[Any]) -> Iterator[None]:
    """Eval mode; afterwards each optimizer has its own mode and the very same weights again."""
    points = [(optimizer, _to_eval_mode(optimizer)) for optimizer in optimizers]
    try:
        yield
    finally:
        for optimizer, point in reversed(points):
            if point is not None:
                _to_train_mode(optimizer, point)


def exported_state(model: nn.Module, optimizers: Sequence[Any]) -> dict[str, Any]:
    """The model's state at the evaluation point."""
    with at_evaluation_point(optimizers):
        moved = {view_identity(p): _on_host(p) for each in optimizers for p in _weights(each)}
        state = plain_state_dict(model)
        return {k: moved.get(view_identity(x), x) if is_dense(x) else x for k, x in state.items()}


def begin_training(optimizers: Sequence[Any]) -> None:
    """Continue from the last run's training point, unless the weights have been changed since."""
    for optimizer in optimizers:
        checksum, point = _left.pop(optimizer, (None, []))
        _to_train_mode(optimizer, point if checksum == _checksum(optimizer) else [])


def end_training(optimizers: Sequence[Any]) -> None:
    for optimizer in optimizers:
        if (point := _to_eval_mode(optimizer)) is not None:
            _left[optimizer] = (_checksum(optimizer), point)


def _to_eval_mode(optimizer: Any) -> list[Tensor] | None:
    """The result is the training point, or `None` if the optimizer was in eval mode already."""
    weights, flags = _weights(optimizer), _flags(optimizer)
    point = list(map(_on_host, weights))
    optimizer.eval()
    same = flags == _flags(optimizer) and all(map(torch.equal, map(_on_host, weights), point))
    return None if same else point


def _to_train_mode(optimizer: Any, point: list[Tensor]) -> None:
    optimizer.train()
    for weight, values in zip(_weights(optimizer), point, strict=False):
        weight.detach().copy_(values)


def _weights(optimizer: Any) -> list[Tensor]:
    """One that has never had an update is the same at both points, unless its state is hidden."""
    state = getattr(optimizer, "state", {})
    return [
        p for p in parameters_of(optimizer) if is_dense(p) and (p.requires_grad or state.get(p))
    ]


def _flags(optimizer: Any) -> list[bool]:
    tables = (vars(optimizer), *optimizer.param_groups)
    return [value for table in tables for value in table.values() if isinstance(value, bool)]


def _on_host(weight: Tensor) -> Tensor:
    return weight.detach().to("cpu", copy=True)


def _checksum(optimizer: Any) -> int:
    return hash(tuple(digest(weight) for weight in _weights(optimizer)))
