"""The values of containers, tensors, arrays and generators at one moment, and restoring them."""

import collections
import operator
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from stoker._probing.refusals import Refusal
from stoker._reachable.generators import adapted
from stoker._reachable.kinds import is_a
from stoker._utils import rng
from stoker._utils.devices import storage_address, view_identity

_BASES = (collections.OrderedDict, dict, list, collections.deque, set)


class SavedState:
    """It starts with the global random generators."""

    def __init__(self) -> None:
        self._random = rng.capture()
        self._tables: dict[int, tuple[Any, Any, Any]] = {}
        self._leaves: dict[int, tuple[Tensor, Tensor, Tensor | None, bool]] = {}
        self._copies: dict[Any, tuple[Tensor, Tensor]] = {}
        self._arrays: list[tuple[Any, Any]] = []
        self._generators: list[tuple[Any, Any]] = []

    def add_table(self, table: Any) -> None:
        """Note which objects a container or a namespace holds. A subclass's methods never run."""
        if id(table) not in self._tables:
            base = next((base for base in _BASES if is_a(table, base)), type(table))
            self._tables[id(table)] = (table, base, _contents(table, base))

    def add_generator(self, generator: Any) -> None:
        self._generators.append((adapted(generator), adapted(generator).get_state()))

    def add_array(self, array: Any) -> None:
        plain = np.ndarray.view(array, np.ndarray)
        self._arrays.append((plain, plain.copy()))

    def add_leaf(self, leaf: Tensor) -> None:
        """Note its memory, its gradient and whether it is trainable, but not its values."""
        if id(leaf) not in self._leaves and _is_guardable(leaf):
            self._leaves[id(leaf)] = (leaf, leaf.data, leaf.grad, leaf.requires_grad)

    def has_leaf(self, leaf: Tensor) -> bool:
        return id(leaf) in self._leaves

    def add_values(self, tensor: Tensor, device: torch.device | None = None) -> None:
        if _is_guardable(tensor) and not self.has_values(tensor):
            alias = tensor.data
            self._copies[view_identity(alias)] = (alias, alias.to(device, copy=True))

    def has_values(self, tensor: Tensor) -> bool:
        return view_identity(tensor) in self._copies

    def restore(self, *, gradients: bool = True) -> None:
        """Where two records overlap, the earlier one wins."""
        for table, base, contents in reversed(self._tables.values()):
            if contents or base not in _BASES or base.__len__(table):
                _refill(table, base, contents)
        for array, values in reversed(self._arrays):
            if array.tobytes() != values.tobytes():  # It may be mapped to a file.
                array[...] = values
        for alias, values in reversed(self._copies.values()):
            if not torch.equal(alias.to(values.device), values):
                alias.copy_(values)
        for leaf, alias, gradient, trainable in self._leaves.values():
            if storage_address(leaf) != storage_address(alias):
                leaf.data = alias
            leaf.requires_grad_(trainable).grad = gradient if gradients else None
        for generator, state in self._generators:
            generator.set_state(state)
        rng.restore(self._random)


class ClassAttributes:
    """A table of all that a class holds, whenever it was added."""

    def __init__(self, kind: type) -> None:
        self._kind, self.prefix = kind, f"{kind.__module__}.{kind.__qualname__}"

    def items(self) -> Any:
        return vars(self._kind).items()

    def __getitem__(self, name: str) -> Any:
        return vars(self._kind)[name]

    def __setitem__(self, name: str, value: Any) -> None:
        type.__setattr__(self._kind, name, value)

    def __delitem__(self, name: str) -> None:
        type.__delattr__(self._kind, name)


@contextmanager
def read_only(array: Any, path: str) -> Iterator[None]:
    try:
        _make_writeable(array)  # NumPy refuses this for some memory, such as a tensor's.
    except ValueError:
        raise Refusal(f"it may write to `{path}`, a large array.") from None
    array.flags.writeable = False
    try:
        yield
    finally:
        _make_writeable(array)


def _make_writeable(array: Any) -> None:
    """A view can become writeable only while its base is, and that may still be protected."""
    base: Any = array.base
    is_locked = isinstance(base, np.ndarray) and not base.flags.writeable
    if is_locked:
        base.flags.writeable = True
    array.flags.writeable = True
    if is_locked:
        base.flags.writeable = False


def _contents(table: Any, base: Any) -> Any:
    return dict(base.items(table)) if hasattr(base, "items") else list(base.__iter__(table))


def _refill(table: Any, base: Any, contents: Any) -> None:
    now = _contents(table, base)
    has_same_keys = len(now) == len(contents) and all(map(operator.is_, now, contents))
    if not isinstance(contents, dict):
        if not has_same_keys:
            base.clear(table)
            (base.update if base is set else base.extend)(table, contents)
        return
    if has_same_keys and all(map(operator.is_, now.values(), contents.values())):
        return
    for key in now.keys() - contents.keys():
        base.__delitem__(table, key)
    kept = [id(key) for key in now if key in contents]  # Tensors as keys cannot be compared.
    if is_a(table, dict) and kept != list(map(id, contents)):
        base.clear(table)  # The order is state too.
        now = {}
    for key, value in contents.items():
        if now.get(key, now) is not value:
            base.__setitem__(table, key, value)


def _is_guardable(tensor: Tensor) -> bool:
    return (
        not is_lazy(tensor)
        and bool(storage_address(tensor))
        and not tensor.is_nested
        and not tensor.is_inference()
    )
