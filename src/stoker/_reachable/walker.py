"""The one walk through users' objects: attributes, items, and the variables that their code names.

It reads dictionaries and slots only, so no property or `__getattr__` of the user's ever runs.
"""

import argparse
import collections
import ctypes
import enum
import functools
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from torch import Tensor, nn

from stoker._compat.modules import buffer_table, child_table, parameter_table
from stoker._compat.tensors import hook_tables
from stoker._reachable.kinds import (
    ATOMS,
    CONTAINERS,
    GENERATORS,
    PARTS,
    HoldsState,
    attributes_of,
    is_a,
    is_foundation,
    is_service,
    package_of,
)
from stoker._reachable.names import names_in
from stoker._reachable.places import Place, Variables, Via, entries

WIDEST = 256  # Longer containers hold examples, unless they begin with one of `PARTS`.
_MOST_PARTS, _DEEPEST, _MOST_CALLS, _MOST_ITEMS = 20_000, 64, 6, 100_000
_STANDARD_HOLDERS = (
    *(types.SimpleNamespace, argparse.Namespace, collections.UserDict, collections.UserList),
    collections.ChainMap,
)
# Training calls these methods. Any other is followed only once some followed code has named it.
_ENTRY_POINTS = (
    *("forward", "backward", "train", "step", "zero_grad", "get_lr", "process_batch", "weight"),
    *("__call__", "__iter__", "__next__", "__getitem__", "__getitems__", "__len__", "set_epoch"),
    *("evaluate_batch", "split", "__enter__", "__exit__", "do", "dispatch", "on_row"),
    *("before_epoch", "before_batch", "after_batch", "after_epoch"),
)


class Walker:
    """Finds places. It enters each value once, so its walks do not overlap.

    Args:
        code: follow functions and classes to their closures, globals and class attributes.
        tensors: enter tensors too, for their attributes and hooks.
        beside: values not to enter.

    Attributes:
        read_names: those that the code so far reads, and does not only assign.
        tested_names: those of which it asks whether they are set, as in `if self.file is None`.
    """

    def __init__(
        self, *, code: bool = True, tensors: bool = False, beside: Iterable[Any] = ()
    ) -> None:
        self._code, self._tensors = code, tensors
        self.read_names: set[str] = set()
        self.tested_names: set[str] = set()
        self._seen = {id(value): value for value in beside}
        self._items_left = _MOST_ITEMS
        self._names = set(_ENTRY_POINTS)
        # For each class and module: where it was met, and its names that no code has used yet.
        self._namespaces: dict[int, tuple[Place, Any, set[str]]] = {}
        self._globals: set[tuple[str, str]] = set()
        self._functions: list[Place] = []

    def walk(
        self, roots: Mapping[str, Any], enter: Callable[[Place], bool] = lambda _: True
    ) -> Iterator[Place]:
        """Every place that can be reached, depth first; code's variables come after all else.

        `enter` says whether to look inside a new value, just before its place is given.
        """
        self._roots = {id(root) for root in roots.values()}
        yield from self._visit([Place(name, root) for name, root in roots.items()], enter)
        for _ in range(_MOST_CALLS * 2 if self._code else 0):
            places, functions, self._functions = [], self._functions, []
            for place in functions:
                names = names_in(place.value.__code__)
                self._names |= names.used
                self.read_names |= names.read
                self.tested_names |= names.tested
                places += self._children(place)
            for place, namespace, unused in self._namespaces.values():
                if used := sorted(unused & self._names):
                    unused.difference_update(used)
                    table = _namespace_table(namespace, used)
                    owner = Place(table.prefix, namespace, via=Via.VARIABLE, parent=place)
                    owner.depth, owner.tables = place.depth, [(table, Via.VARIABLE)]
                    yield owner
                    places += self._children(owner)
            yield from self._visit(places, enter)

    def _visit(self, places: list[Place], enter: Callable[[Place], bool]) -> Iterator[Place]:
        stack = places[::-1]
        while stack:
            place = stack.pop()
            value = place.value
            is_new = type(value) not in ATOMS and id(value) not in self._seen
            # A root keeps its own name, even if an earlier root leads to it.
            is_new = is_new and (place.via is Via.ROOT or id(value) not in self._roots)
            if is_new and place.depth < _DEEPEST and enter(place):
                self._seen[id(value)] = value
                place.tables = self._tables(place)
            yield place
            if place.tables and not is_a(value, types.FunctionType):
                stack += self._children(place)[::-1]

    def _children(self, place: Place) -> list[Place]:
        own = {id(table) for table, _ in place.tables}  # A module's `vars` hold its other tables.
        return [
            place.child(table, via, key, value, position)
            for table, via in place.tables
            for position, (key, value) in enumerate(entries(table))
            if id(value) not in own
        ]

    def _tables(self, place: Place) -> list[tuple[Any, Via]]:
        value, kind = place.value, type(place.value)
        if issubclass(kind, CONTAINERS):
            tables = [(value, Via.ITEM)] if self._has_room_for(value) else []
            return tables if is_foundation(kind.__module__) else tables + self._of_object(place)
        if issubclass(kind, Tensor) and self._tensors:
            hooks = types.MappingProxyType(hook_tables(value))
            return [(attributes_of(value), Via.ATTRIBUTE), *([(hooks, Via.SLOT)] if hooks else [])]
        if issubclass(kind, (Tensor, np.ndarray, np.generic, set, frozenset, *GENERATORS)):
            return []
        if issubclass(kind, type | types.ModuleType):
            self._add_namespaces(place, value.__mro__ if issubclass(kind, type) else [value])
            return []
        if kind is types.FunctionType:
            return self._of_function(place) if self._code else []
        if kind in _WRAPPERS:
            fields = {name: getattr(value, name, None) for name in _WRAPPERS[kind]}
            return [(types.MappingProxyType(fields), Via.SLOT)] if self._code else []
        return self._of_object(place)

    def _has_room_for(self, container: Any) -> bool:
        size = next(kind for kind in CONTAINERS if is_a(container, kind)).__len__(container)
        if size > WIDEST:
            items = dict.values(container) if is_a(container, dict) else container
            return size <= _MOST_PARTS and is_a(next(iter(items)), PARTS)
        self._items_left -= size
        return self._items_left >= 0 or not size

    def _of_object(self, place: Place) -> list[tuple[Any, Via]]:
        value, kind = place.value, type(place.value)
        if number := _shared_number(value):
            return [(number, Via.SLOT)]
        package = package_of(kind.__module__)
        if package == "stoker":
            is_open = issubclass(kind, (nn.Module, HoldsState))
        elif package in sys.stdlib_module_names:
            is_open = issubclass(kind, _STANDARD_HOLDERS)
        elif str(kind.__module__).startswith("torch.distributed.fsdp"):
            is_open = issubclass(kind, nn.Module)  # FSDP's own books take seconds to read.
        else:  # The iterators of torch's loaders hold queues and workers.
            is_open = not (package in ("torch", "torchdata") and issubclass(kind, Iterator))
        if not is_open or issubclass(kind, enum.Enum) or is_service(value):
            return []
        self._add_namespaces(place, kind.__mro__)
        tables: list[tuple[Any, Via]] = []
        if issubclass(kind, nn.Module) and "training" in attributes_of(value):
            own = (parameter_table(value), buffer_table(value), child_table(value))
            tables += [(table, Via.ATTRIBUTE) for table in own]
        if hasattr(kind, "__dict__") and kind.__dictoffset__:
            tables.append((attributes_of(value), Via.ATTRIBUTE))
        if slots := slots_of(kind):  # type: ignore[arg-type]
            tables.append((Variables({name: (value, name) for name in slots}), Via.SLOT))
        return tables

    def _of_function(self, place: Place) -> list[tuple[Any, Via]]:
        function = place.value
        module, cells = str(function.__globals__.get("__name__")), function.__closure__ or ()
        if package_of(module) == "stoker":
            return []
        self._functions.append(place)
        named = zip(function.__code__.co_freevars, cells, strict=True)
        closure = {name: (cell, "cell_contents") for name, cell in named}
        tables: list[tuple[Any, Via]] = [(Variables(closure, module=module), Via.VARIABLE)]
        if not is_foundation(module):
            namespace = function.__globals__
            names = [
                x for x in names_in(function.__code__).globals if (module, x) not in self._globals
            ]
            self._globals.update((module, name) for name in names)
            used = Variables({name: (namespace, name) for name in names}, module, module)
            defaults = {"defaults": function.__defaults__, "keywords": function.__kwdefaults__}
            tables += [(used, Via.VARIABLE), (vars(function), Via.ATTRIBUTE)]
            tables.append((types.MappingProxyType(defaults), Via.SLOT))
        return tables

    def _add_namespaces(self, place: Place, namespaces: Iterable[Any]) -> None:
        for namespace in namespaces if self._code else ():
            own = vars(namespace)
            module = own.get("__module__" if is_a(namespace, type) else "__name__")
            if id(namespace) not in self._namespaces and not is_foundation(module):
                names = {name for name in own if name in _ENTRY_POINTS or name[:2] != "__"}
                self._namespaces[id(namespace)] = (place, namespace, names)


_WRAPPERS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__self__", "__func__"),
    types.BuiltinMethodType: ("__self__",),
    functools.partial: ("func", "args", "keywords"),
    type(functools.cache(len)): ("__wrapped__",),
    functools.cached_property: ("func",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset"),
}


def _namespace_table(namespace: Any, names: list[str]) -> Variables:
    if is_a(namespace, type):
        module = namespace.__module__
        cells = {name: (namespace, name) for name in names}
        return Variables(cells, f"{module}.{namespace.__qualname__}", module)
    module = vars(namespace)["__name__"]
    return Variables({name: (vars(namespace), name) for name in names}, module, module)


def _shared_number(value: Any) -> Variables | None:
    """A `multiprocessing.Value`, which is how datasets tell their workers the epoch."""
    if type(value).__module__ == "multiprocessing.sharedctypes":
        value = value.get_obj()
    is_number = is_a(value, ctypes.c_int.__mro__[1])
    return Variables({"value": (value, "value")}) if is_number else None


@functools.cache
def slots_of(kind: type) -> list[str]:
    return [
        name
        for base in kind.__mro__
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if isinstance(member, types.MemberDescriptorType)
    ]
