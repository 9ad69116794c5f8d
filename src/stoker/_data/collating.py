"""Checking that a user's `collate_fn` has left each example in its place in the batch.

The examples' values are looked for in the batch. Calling the function again, on another order,
would move any counter or generator that it has. Workers check every batch, so the check must run
none of the examples' code, and its time must not grow with their size.
"""

import collections
import dataclasses
import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, default_collate

from stoker._compat.loaders import fetch_batch
from stoker._utils.devices import raw_bytes

_LEAST_ORDERS = 1e6  # Values that repeat, such as labels, count if they can be ordered so often.
_MOST_VALUES = 4096  # Of a larger tensor, a grid of about so many is compared.
_MOST_FIELDS, _MOST_CHILDREN, _MOST_NODES, _MOST_COMPARISONS = 4, 32, 64, 128
_ATOMS = (str, bytes, int, float, bool)
_NUMBERS = (int, float, np.number, np.bool_)
_LEAVES = (Tensor, np.ndarray, np.generic, type, *_ATOMS)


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
    columns = [node for (node,) in _nodes([batch]) if _length(node) == len(samples)]
    pairs = itertools.product(sorted(_nodes(samples), key=_cost), columns)
    matched = []
    for parts, column in itertools.islice(pairs, _MOST_COMPARISONS):
        with suppress(TypeError, ValueError, RuntimeError, IndexError, OverflowError):
            if values := _shared_values(parts, column):
                matched.append(values)
                if _log_orders(zip(*matched, strict=True)) >= needed:
                    return True
    return False


def _shared_values(parts: Sequence[Any], column: Any) -> list[Any] | None:
    """A value for each example, if `column` holds these parts of them in order."""
    if isinstance(column, list | tuple):
        values = list(map(_identity, parts))
        return values if values == list(map(_identity, column)) else None
    _shape(parts[0])  # Most parts are no arrays, and this raises for them.
    shapes = set(map(_shape, parts))
    if is_reshaped := any(len(shape) != column.ndim - 1 for shape in shapes):
        column, shapes = _flat(column, len(parts)), {(math.prod(shape),) for shape in shapes}
    # Padding and truncation leave what all have in common, at the start or at the end.
    sizes = tuple(map(min, zip(column.shape[1:], *shapes, strict=True)))
    grid = [(n, math.ceil(n / _MOST_VALUES ** (1 / len(sizes)))) for n in sizes]
    is_whole = shapes == {sizes} and all(k == 1 for _, k in grid)
    for corner in ([slice(0, n, k) for n, k in grid], [slice(-n, None, k) for n, k in grid]):
        for count in (1, len(parts)):  # The first example alone rules out most columns.
            own, theirs = parts[:count], _stacked([column[:count, *corner]])[0]
            if not is_whole:
                own = [_cut(_flat(part) if is_reshaped else part, corner) for part in own]
            stacked = _stacked(own)
            if stacked.is_complex() != theirs.is_complex():  # Converting it would warn.
                return None
            if (values := _rows(stacked.to(theirs.dtype))) != _rows(theirs):
                break
        else:
            return values
    return None


def _nodes(roots: Sequence[Any]) -> list[Sequence[Any]]:
    """Each part that all the roots have, the outermost first."""
    nodes = [roots]
    for parts in nodes:
        if len(nodes) < _MOST_NODES and _children(parts[0]):
            nodes += zip(*map(_children, parts), strict=False)
    return nodes


def _children(node: Any) -> Sequence[Any]:
    """Only what is stored. A mapping of the user's own may load or augment when it is read."""
    if isinstance(node, _LEAVES):
        return ()
    if isinstance(node, list | tuple):
        # Such are tokens or words, which are no parts of their own.
        is_sequence = len(node) > _MOST_FIELDS and type(node[0]) is type(node[-1]) in _ATOMS
        return () if is_sequence else node[:_MOST_CHILDREN]
    if not isinstance(node, dict):
        fields = dataclasses.fields(node) if dataclasses.is_dataclass(node) else ()
        node = {x.name: getattr(node, x.name) for x in fields} or getattr(node, "__dict__", {})
    return list(itertools.islice(dict.values(node), _MOST_CHILDREN))


def _length(node: Any) -> int | None:
    if isinstance(node, Tensor | np.ndarray):
        return len(node) if node.ndim else None
    return len(node) if isinstance(node, list | tuple) else None


def _cost(parts: Sequence[Any]) -> float:
    with suppress(TypeError, RuntimeError):
        return math.prod(_shape(parts[0]))
    return 0 if isinstance(parts[0], _ATOMS) else math.inf


def _identity(value: Any) -> Any:
    return value if type(value) in _ATOMS else (id(value),)


def _shape(value: Any) -> tuple[int, ...]:
    if isinstance(value, Tensor | np.ndarray):
        return value.shape
    if isinstance(value, _NUMBERS):
        return ()
    if isinstance(value, list | tuple) and value and isinstance(value[0], _NUMBERS):
        return (len(value),)
    raise TypeError


def _flat(value: Any, *rows: int) -> Any:
    """It raises where it would have to copy."""
    if isinstance(value, Tensor):
        return value.view(*rows, -1)
    if isinstance(value, np.ndarray) and not value.flags.c_contiguous:
        raise ValueError
    return value if isinstance(value, list | tuple) else np.reshape(value, (*rows, -1))


def _cut(value: Any, corner: list[slice]) -> Any:
    return value[corner[0] if isinstance(value, list | tuple) else tuple(corner)]


def _stacked(values: Sequence[Any]) -> Tensor:
    if isinstance(values[0], Tensor):
        return torch.stack(list(values))
    return torch.from_numpy(np.array(values, order="C"))


def _rows(tensor: Tensor) -> list[bytes]:
    """Bytes, so that NaN equals itself."""
    return [row.tobytes() for row in raw_bytes(tensor).cpu().numpy().reshape(len(tensor), -1)]


def _log_orders(values: Iterable[Any]) -> float:
    """The logarithm of the number of different orders of these values."""
    counts = collections.Counter(values).values()
    return math.lgamma(sum(counts) + 1) - sum(math.lgamma(count + 1) for count in counts)
