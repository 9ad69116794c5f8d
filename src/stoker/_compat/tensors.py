"""Operations on many tensors at once, and tensors' hidden parts."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from stoker._compat import find

_HOOK_TABLES = ("_backward_hooks", "_post_accumulate_grad_hooks")
hook_slots = operator.attrgetter(*_HOOK_TABLES)  # Each is `None` until it has had a hook.


def hook_tables(tensor: Tensor) -> dict[str, Any]:
    """Both of the tensor's tables by name, or nothing if it has no hook."""
    if not any(tables := hook_slots(tensor)):
        return {}
    return {name: table or {} for name, table in zip(_HOOK_TABLES, tables, strict=True)}


def each_norm(tensors: list[Tensor]) -> Sequence[Tensor]:
    if fast := find("torch:_foreach_norm"):
        return fast(tensors)
    return [torch.linalg.vector_norm(tensor) for tensor in tensors]


def each_in_place(method: str, tensors: list[Tensor], other: Any, *args: Any) -> None:
    """`tensor.<method>(other, *args)` for each tensor. A list has an `other` for each."""
    if fast := find(f"torch:_foreach_{method}"):
        fast(tensors, other, *args)
        return
    for index, tensor in enumerate(tensors):
        getattr(tensor, method)(other[index] if isinstance(other, list) else other, *args)


def write_count(tensor: Tensor) -> int:
    """A number that changes when an operation declares a write to the tensor."""
    return -1 if tensor.is_inference() else tensor._version


def base_of(tensor: Tensor) -> Tensor | None:
    """The tensor that it is a view of."""
    return tensor._base


def sparse_parts(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """The indices and values as they are stored. The public methods would sum duplicates first."""
    return tensor._indices(), tensor._values()


def stored_values(tensor: Tensor) -> Tensor:
    return sparse_parts(tensor)[1] if tensor.is_sparse else tensor


def is_sharded(value: Any) -> bool:
    """It goes by the name, because importing `DTensor` takes a second."""
    return type(value).__name__ == "DTensor"


def stored_shard(tensor: Any) -> Tensor:
    """`to_local` would give a new object for a parameter each time."""
    return tensor._local_tensor


def is_flat_shard(tensor: Tensor) -> bool:
    """Whether the first FSDP has made it."""
    return hasattr(tensor, "_fsdp_flattened")


def is_view(tensor: Tensor) -> bool:
    return tensor._base is not None


def broadcast_tensors(tensors: list[Tensor]) -> None:
    """Overwrite them with rank 0's, in few messages of bounded size."""
    if coalesced := find("torch.distributed:_broadcast_coalesced"):
        coalesced(dist.group.WORLD, tensors, 2**27, 0)
        return
    for tensor in tensors:
        dist.broadcast(message := tensor.contiguous(), 0)
        tensor.copy_(message)


def mps_generator() -> torch.Generator | None:
    """torch makes this object on demand, and a draw on the device does not ask for it."""
    getter = find("torch.mps:_get_default_mps_generator")
    return getter() if getter and torch.backends.mps.is_available() else None
