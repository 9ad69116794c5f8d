"""Seeing that a step is not finite, and naming what is not."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from stoker._compat.tensors import is_sharded
from stoker._parallel import ranks
from stoker._utils.devices import is_dense, stack_scalars, tensor_norms
from stoker._utils.modules import plain_name
from stoker._utils.shards import local_part


def all_finite(scalars: Sequence[Tensor]) -> bool:
    """One synchronization with the device."""
    return not scalars or math.isfinite(sum(stack_scalars(scalars).tolist()))


def is_finite(tensor: Tensor) -> bool:
    return all_finite(tensor_norms([tensor.detach()]))


def is_checkable(buffer: Tensor) -> bool:
    return buffer.is_floating_point() and buffer.itemsize > 1


def forward_fault(loss: Tensor, buffers: Mapping[str, Tensor]) -> str | None:
    """What the forward pass left not finite, in words."""
    if not math.isfinite(value := loss.item()):
        return f"the loss ({value})"
    name = _first_not_finite(buffers.items())
    return name and f"the buffer {name!r}"


def backward_fault(model: nn.Module, parameters: Iterable[Tensor]) -> str:
    own = set(parameters)
    # Gradients flow backwards, so the last such parameter is nearest to the cause.
    named = [(n, p.grad) for n, p in model.named_parameters() if p in own][::-1]
    name = _first_not_finite((n, local_part(gradient)) for n, gradient in named)
    if any(map(is_sharded, own)):
        names = ranks.all_gather(name)
        name = next((n for n, _ in named if n in names), None)
    return f"the gradient of {plain_name(model, name)!r}" if name else "the gradient norm"


def _first_not_finite(named: Iterable[tuple[str, Tensor | None]]) -> str | None:
    """The first with an element that is not finite, or else the first with such a norm."""
    faulty = [(name, x) for name, x in named if x is not None and not is_finite(x)]
    broken = (name for name, x in faulty if x.is_sparse or not x.isfinite().all())
    return next(broken, faulty[0][0] if faulty else None)


def not_finite(state: Mapping[str, Any]) -> list[str]:
    """The names of the tensors that hold NaN or infinity, on this rank."""
    tensors = {
        name: value
        for name, value in zip(state, map(local_part, state.values()), strict=True)
        if is_dense(value) and (is_checkable(value) or value.is_complex()) and not value.is_meta
    }
    # A sum is the cheapest look at every element. It may overflow, so a second look decides.
    sums = [tensor.sum() for tensor in tensors.values()]
    if all_finite([total.abs() if total.is_complex() else total for total in sums]):
        return []
    return [
        name
        for (name, tensor), total in zip(tensors.items(), sums, strict=True)
        if not total.isfinite() and not tensor.isfinite().all()
    ]
