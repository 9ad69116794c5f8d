"""Checking that a user's `collate_fn` has left each example in its place in the batch.

The examples' values are looked for in the batch. Calling the function again, on another order,
would move any counter or generator that it has.
"""

import collections
import functools
import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, default_collate

from stoker._compat.loaders import fetch_batch
from stoker._utils import trees
from stoker._utils.devices import raw_bytes

_LEAST_ORDERS = 1e6  # Values that repeat, such as labels, count if they can be ordered so often.
_DEPTH, _MOST_VALUES = 4, 4096  # Of a larger tensor, a grid of about so many is compared.
_ATOMS = (str, bytes, int, float, bool)


def has_own_collate(loader: DataLoader[Any]) -> bool:
    return loader.batch_sampler is not None and loader.collate_fn is not default_collate


def fetch_checked(dataset: Any, collate_fn: Any, lazily: bool, indices: Any) -> tuple[Any, Any]:
    """The batch, and its `confirmed_places`; `lazily`, a function that gives those."""
    samples = None

    def collate(given: Any) -> Any:
        nonlocal samples
        samples = list(given) if isinstance(given, list | tuple) else None  # It may sort them.
        return collate_fn(given)

    batch = fetch_batch(dataset, collate, True, indices)
    check = functools.partial(confirmed_places, samples, batch, indices)
    return batch, check if lazily else check()


def confirmed_places(samples: list[Any] | None, batch: Any, indices: Any) -> range | list[int]:
    """For each row of the batch, its place in `indices`. It is empty if that cannot be shown.

    Examples that are `None` must have been left out.
    """
    with suppress(Exception):  # Users' objects can do anything when they are looked at.
        if samples is not None and len(samples) == len(indices):
            places = [place for place, sample in enumerate(samples) if sample is not None]
            keys = indices.tolist() if hasattr(indices, "tolist") else list(indices)
            names = [keys[place] for place in places]
            if _is_in_order([samples[place] for place in places], batch, _log_orders(names)):
                return places if len(places) < len(samples) else range(len(samples))
    return []


def _is_in_order(samples: list[Any], batch: Any, all_orders: float) -> bool:
    """Whether the parts that the batch holds in order tell the examples apart well enough."""
    needed = min(all_orders, math.log(_LEAST_ORDERS)) - 1e-9
    if needed < 0:
        return True
    columns = [node for node in _nodes(batch) if _length(node) == len(samples)]
    matched: list[list[Any]] = []
    for parts in sorted(zip(*map(_nodes, samples), strict=False), key=_cost):
        for column in columns:
            with suppress(TypeError, ValueError, RuntimeError, IndexError, OverflowError):
                matched += _shared_values(parts, column)
            if _log_orders(zip(*matched, strict=True)) >= needed:
                return True
    return False


def _shared_values(parts: tuple[Any, ...], column: Any) -> Iterator[list[Any]]:
    """A value for each example, if `column` holds these parts of them in order."""
    if isinstance(column, list | tuple):
        if (values := list(map(_identity, parts))) == list(map(_identity, column)):
            yield values
        return
    column = _as_tensor(column).detach()
    if type(parts[0]) in _ATOMS:
        own = torch.tensor(parts, dtype=column.dtype)
        if (values := _rows(own)) == _rows(column):
            yield values
        return
    tensors = list(map(_as_tensor, parts))
    if tensors[0].ndim != column.ndim - 1:
        column, tensors = column.reshape(len(parts), -1), [x.reshape(-1) for x in tensors]
    # Padding and truncation leave what all have in common, at the start or at the end.
    sizes = list(map(min, zip(column.shape[1:], *(x.shape for x in tensors), strict=True)))
    grid = [(n, math.ceil(n / _MOST_VALUES ** (1 / len(sizes)))) for n in sizes]
    for corner in ([slice(0, n, k) for n, k in grid], [slice(-n, None, k) for n, k in grid]):
        own = torch.stack([x[tuple(corner)] for x in tensors]).to(column.dtype)
        if (values := _rows(own)) == _rows(column[:, *corner]):
            yield values
            return


def _nodes(node: Any, depth: int = _DEPTH) -> Iterator[Any]:
    yield node
    if depth and not isinstance(node, (Tensor, np.ndarray, *_ATOMS)):
        children = trees.children_of(node)
        if children is None:
            children = list(getattr(node, "__dict__", {}).values())
        elif type(node) is list and children and type(children[0]) is int is type(children[-1]):
            return  # These are one sequence's tokens, and no parts of their own.
        for child in children:
            yield from _nodes(child, depth - 1)


def _length(node: Any) -> int | None:
    if isinstance(node, Tensor | np.ndarray):
        return len(node) if node.ndim else None
    return len(node) if isinstance(node, list | tuple) else None


def _cost(parts: tuple[Any, ...]) -> float:
    if isinstance(parts[0], Tensor | np.ndarray):
        return math.prod(parts[0].shape)
    return 0 if type(parts[0]) in _ATOMS else math.inf


def _identity(value: Any) -> Any:
    return value if type(value) in _ATOMS else (id(value),)


def _as_tensor(value: Any) -> Tensor:
    if isinstance(value, Tensor):
        return value
    if isinstance(value, list | tuple) and value and type(value[0]) not in _ATOMS:
        raise TypeError
    return torch.from_numpy(np.array(value))


def _rows(tensor: Tensor) -> list[bytes]:
    """Bytes, so that NaN equals itself."""
    return [row.tobytes() for row in raw_bytes(tensor).cpu().numpy().reshape(len(tensor), -1)]


def _log_orders(values: Iterable[Any]) -> float:
    """The logarithm of the number of different orders of these values."""
    counts = collections.Counter(values).values()
    return math.lgamma(sum(counts) + 1) - sum(math.lgamma(count + 1) for count in counts)
