"""Cutting and joining tuples of tensors."""

from collections.abc import Iterable

import torch
from torch import Tensor

from stoker._errors import InvalidTypeError, InvalidValueError


def split_tensor_tuple(
    tensors: Iterable[Tensor], start: int | None, end: int | None, reduce_dim: bool = False
) -> tuple[Tensor, ...]:
    """Return `tensor[start:end]` for each tensor, as views.

    Args:
        tensors: The tensors to slice along dimension 0.
        start: The first row, or `None`.
        end: The row after the last, or `None`.
        reduce_dim: If true, drop dimension 0. The slice must then have exactly one row.
    """
    parts = []
    for index, tensor in enumerate(_as_tuple("tensors", tensors)):
        if tensor.dim() == 0:
            raise InvalidValueError(f"tensors[{index}] is a scalar: it has no dimension to slice.")
        part = tensor[start:end]
        if reduce_dim and len(part) != 1:
            raise InvalidValueError(
                f"reduce_dim=True needs a slice of one row, but [{start}:{end}] takes {len(part)} "
                f"of the {len(tensor)} rows of tensors[{index}]."
            )
        parts.append(part[0] if reduce_dim else part)
    return tuple(parts)


def combine_tensor_tuple(
    first: Iterable[Tensor], second: Iterable[Tensor], dim: int
) -> tuple[Tensor, ...]:
    """Concatenate two tuples of tensors, pair by pair.

    Args:
        first: The first tensor of each pair.
        second: The second tensor of each pair.
        dim: The dimension to concatenate along.
    """
    first, second = _as_tuple("first", first), _as_tuple("second", second)
    if len(first) != len(second):
        raise InvalidValueError(
            f"Tensors are joined in pairs, but first has {len(first)} and second {len(second)}."
        )
    joined = []
    for index, (left, right) in enumerate(zip(first, second, strict=True)):
        try:
            joined.append(torch.cat((left, right), dim))
        except torch.OutOfMemoryError:
            raise
        except (IndexError, RuntimeError) as error:
            raise InvalidValueError(
                f"Cannot join first[{index}] of shape {tuple(left.shape)} and second[{index}] of "
                f"shape {tuple(right.shape)} along dimension {dim}: {error}"
            ) from error
    return tuple(joined)


def _as_tuple(name: str, tensors: Iterable[Tensor]) -> tuple[Tensor, ...]:
    if isinstance(tensors, Tensor) or not isinstance(tensors, Iterable):
        raise InvalidTypeError(
            f"{name} must be a tuple of tensors, not a {type(tensors).__name__}. "
            "Write one tensor as (x,)."
        )
    tensors = tuple(tensors)
    for index, item in enumerate(tensors):
        if not isinstance(item, Tensor):
            raise InvalidTypeError(f"{name}[{index}] is a {type(item).__name__}, not a tensor.")
    return tensors
