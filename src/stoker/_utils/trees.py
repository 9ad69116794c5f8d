"""Batches and outputs as trees: tuples, lists, mappings and dataclasses with tensors in them."""

import copy
import dataclasses
import hashlib
import itertools
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence, Sized
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from stoker._errors import InvalidValueError
from stoker._utils.devices import dtype_on

_PLAIN = (str, bytes, int, float, type(None))


def children_of(node: Any) -> list[Any] | None:
    """What a container holds; `None` for a leaf."""
    if isinstance(node, tuple | list):
        return None if isinstance(node, PackedSequence | torch.Size) else list(node)
    if isinstance(node, Mapping):
        return list(node.values())
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        return [getattr(node, field.name, None) for field in dataclasses.fields(node)]
    return None


def rebuild(node: Any, children: list[Any]) -> Any:
    """A container like `node` that holds `children`."""
    if isinstance(node, tuple | list):
        return type(node)(*children) if hasattr(node, "_fields") else type(node)(children)
    if isinstance(node, MutableMapping):
        copied = copy.copy(node)
        for key, child in zip(list(node), children, strict=True):
            copied[key] = child
        return copied
    if isinstance(node, Mapping):
        return type(node)(dict(zip(node, children, strict=True)))  # type: ignore[call-arg]
    copied = copy.copy(node)
    for field, child in zip(dataclasses.fields(node), children, strict=True):
        object.__setattr__(copied, field.name, child)  # This also works if it is frozen.
    return copied


def leaves(tree: Any) -> Iterator[Any]:
    children = None if isinstance(tree, Tensor) else children_of(tree)
    if children is None:
        yield tree
    else:
        for child in children:
            yield from leaves(child)


def map_tensors(function: Callable[[Tensor], Any], tree: Any) -> Any:
    if isinstance(tree, Tensor):
        return function(tree)
    children = children_of(tree)
    if children is None:
        return tree
    return rebuild(tree, [map_tensors(function, child) for child in children])


def detach(tree: Any) -> Any:
    return map_tensors(Tensor.detach, tree)


def move(tree: Any, device: torch.device) -> Any:
    """`tree` with its tensors on `device`. Types and other values stay."""
    if isinstance(tree, Tensor):
        if tree.device == device:
            return tree
        # A non-blocking copy to the host could be read before it has arrived.
        return tree.to(device, dtype_on(device, tree.dtype), non_blocking=device.type == "cuda")
    if type(tree) is tuple or type(tree) is list:
        return type(tree)([move(child, device) for child in tree])
    if callable(to := getattr(tree, "to", None)) and not _is_plain_mapping(tree, to):
        copied = copy.copy(tree)  # Some types move in place.
        moved = copied.to(device)
        return copied if moved is None else moved
    children = children_of(tree)
    return tree if children is None else rebuild(tree, [move(child, device) for child in children])


def _is_plain_mapping(tree: Any, to: Any) -> bool:
    """Hugging Face's batches only move their values, but wait for each copy."""
    return isinstance(tree, Mapping) and str(getattr(to, "__module__", "")).startswith(
        "transformers."
    )


def count_examples(batch: Any) -> int:
    """The length of the batch's first tensor or array; 1 if nothing in it has a length."""
    if type(batch) in (tuple, list) and batch and type(batch[0]) is Tensor and batch[0].ndim:
        return batch[0].shape[0]
    if type(batch) in (tuple, list) and batch and type(batch[0]) in (tuple, list):
        # Tensors that differ in length are no batches, but one example's each, as in detection.
        lengths = {len(leaf) for leaf in leaves(batch) if isinstance(leaf, Tensor) and leaf.ndim}
        sized = [part for part in batch if isinstance(part, Sized)]
        sizes = {len(part) for part in sized if getattr(part, "ndim", 1) != 0}
        if len(lengths) > 1 and len(sizes) == 1 and len(batch) > 1:
            return len(batch[0])
    texts = 0
    for leaf in leaves(batch):
        if isinstance(leaf, Tensor | np.ndarray):
            if leaf.ndim:
                return len(leaf)
        elif isinstance(leaf, PackedSequence):
            return int(leaf.batch_sizes[0])
        elif isinstance(leaf, _PLAIN):
            if isinstance(leaf, str):
                texts += 1
        elif hasattr(leaf, "num_graphs"):
            return int(leaf.num_graphs)
        elif hasattr(leaf, "to"):
            for value in getattr(leaf, "__dict__", {}).values():
                if isinstance(value, Tensor) and value.ndim:
                    return len(value)
    return texts or 1


def even_slices(length: int, parts: int) -> list[slice]:
    """At most `parts` slices, none empty, whose lengths differ by at most one."""
    parts = max(1, min(parts, length))
    size, longer = divmod(length, parts)
    bounds = [index * size + min(index, longer) for index in range(parts + 1)]
    return [slice(start, end) for start, end in itertools.pairwise(bounds)]


def split(batch: Any, parts: int) -> list[Any]:
    """Cut every tensor evenly along dimension 0. Scalars go to each part."""
    length = count_examples(batch)

    def take(node: Any, part: slice) -> Any:
        if isinstance(node, _PLAIN) or getattr(node, "ndim", None) == 0:
            return node
        children = children_of(node)
        if isinstance(node, Tensor | np.ndarray):
            if len(node) == length:
                return node[part]
            problem = f"one tensor has {length} rows and another {len(node)}"
        elif children is None:
            problem = f"it holds a {type(node).__name__}"
        elif (
            type(node) in (tuple, list)
            and len(node) == length
            and all(isinstance(leaf, _PLAIN) for leaf in leaves(node))
        ):
            return node[part]  # It holds a name or an id for each example.
        else:
            return rebuild(node, [take(child, part) for child in children])
        raise InvalidValueError(
            f"This batch cannot be split along dimension 0: {problem}. Subclass Evaluator and "
            "override split(batch, parts)."
        )

    return [take(batch, part) for part in even_slices(length, parts)]


def concatenate(parts: Sequence[Any], counts: Sequence[int] = ()) -> Any:
    """Join trees of one form along their examples. What cannot be joined becomes a list.

    `counts`, the examples in each part, tell which dimension or list runs over them.
    """
    if all(isinstance(part, Tensor) for part in parts):
        return _join_tensors(parts, counts)
    if all(part is None for part in parts):
        return None
    families = [children_of(part) for part in parts]
    if any(children is None for children in families):
        return list(parts)
    if all(type(part) is list for part in parts) and _lists_examples(parts, counts):
        return [item for part in parts for item in part]
    if len({len(children or ()) for children in families}) > 1:
        return list(parts)
    columns = zip(*families, strict=True)
    return rebuild(parts[0], [concatenate(column, counts) for column in columns])


def _join_tensors(parts: Sequence[Tensor], counts: Sequence[int]) -> Any:
    parts = [torch.atleast_1d(part) for part in parts]

    def runs_over_examples(dim: int) -> bool:
        return [part.shape[dim : dim + 1] for part in parts] == [(n,) for n in counts]

    # An LSTM's state has its examples second.
    dim = 1 if runs_over_examples(1) and not runs_over_examples(0) else 0
    if len({part.shape[:dim] + part.shape[dim + 1 :] for part in parts}) == 1:
        return torch.cat(parts, dim)
    return [example for part in parts for example in part.unbind(dim)]


def _lists_examples(parts: Sequence[list[Any]], counts: Sequence[int]) -> bool:
    if all(isinstance(leaf, _PLAIN) for leaf in leaves(list(parts))):
        return True
    return list(map(len, parts)) == list(counts) and not all(
        isinstance(item, Tensor) and item.shape[:1] == (len(part),)
        for part in parts
        for item in part
    )


def fingerprint(tree: Any) -> str:
    """A digest of the tree's tensors, arrays, numbers and text."""
    digest = hashlib.blake2b(digest_size=12)
    for leaf in leaves(tree):
        if isinstance(leaf, Tensor) and leaf.layout == torch.strided:
            flat = torch.empty(leaf.numel(), dtype=leaf.dtype, device="cpu")
            flat.copy_(leaf.detach().reshape(-1))
            digest.update(flat.view(torch.uint8).numpy().tobytes())
        elif isinstance(leaf, np.ndarray | np.generic) and leaf.dtype != object:
            digest.update(leaf.tobytes())
        elif isinstance(leaf, _PLAIN):
            digest.update(repr(leaf).encode())
    return digest.hexdigest()


def clone(batch: Any) -> Any:
    """A copy that a step may change as it likes."""
    copied = map_tensors(lambda t: t.detach().clone().requires_grad_(t.requires_grad), batch)
    known = (Tensor, *_PLAIN)
    return copied if all(isinstance(x, known) for x in leaves(copied)) else copy.deepcopy(copied)
