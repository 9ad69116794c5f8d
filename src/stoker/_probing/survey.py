"""Finding all that a step could change, and sorting it by how it can be protected."""

import collections
import types
from collections.abc import MutableMapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from stoker._compat.modules import ScriptAttributes, global_hook_tables
from stoker._probing import opaque
from stoker._probing.saved_state import ClassAttributes
from stoker._reachable.generators import is_private_generator
from stoker._reachable.kinds import ATOMS, CONTAINERS, GENERATORS, attributes_of, is_a, is_utility
from stoker._reachable.places import Place, Via, entries
from stoker._reachable.walker import WIDEST, Walker, slots_of

LONGEST_COPY = 2**17  # This is in items, of a container or of a vector.
_LONGEST_WALK = 2**13  # A longer container's items are found only as they are used.
_MOST_VALUES = 2_000_000
# These methods do not run when an object is merely used.
_LIFECYCLE = frozenset(
    {"init", "new", "post_init", "init_subclass", "class_getitem", "del", "repr", "str", "dir"}
    | {"reduce", "reduce_ex", "getstate", "setstate", "copy", "deepcopy"}
)
_ASSIGNABLE = (dict, list, collections.deque, ClassAttributes, MutableMapping)
_OFTEN_EMPTY = frozenset({dict, collections.OrderedDict, set, list})


class Survey:
    """What can be reached from `roots`. It continues where the walker stops, and copies nothing.

    Args:
        examples: the roots are data, so long containers are not read.

    Attributes:
        modules: all that were found.
        optimizers: all that were found, also in closures.
        functions: all Python functions that were found.
        tables: the containers and namespaces, whose entries can be restored.
        places: every place of each value, by its id.
        swapped: by its id, each value that needs a stand-in, and the place that is the reason.
        obstacle: why no probe can run at all, if that is so.
    """

    def __init__(self, *roots: Any, examples: bool = False) -> None:
        self.modules: list[nn.Module] = []
        self.optimizers: list[Optimizer] = []
        self.functions: list[types.FunctionType] = []
        self.tables: list[Any] = []
        self.tensors: list[Place] = []
        self.arrays: list[Place] = []
        self.generators: list[Any] = []
        self.locks: list[Any] = []
        self.places: dict[int, list[Place]] = collections.defaultdict(list)
        self.swapped: dict[int, tuple[Any, Place]] = {}
        self.obstacle: str | None = None
        self._longest_walk = WIDEST if examples else _LONGEST_WALK
        self._walker = Walker()
        self._unvisited = [Place(type(root).__name__, root) for root in roots]
        self._seen: dict[int, Any] = {}
        self._classes: set[int] = set()
        self._entering = Place("", None)
        self.extend(*(Place("global hooks", hooks) for hooks in global_hook_tables()))

    def holds(self, value: Any) -> bool:
        return id(value) in self._seen

    def extend(self, *places: Place) -> None:
        self._unvisited += places
        try:
            while self._walk_once() or self._unvisited:
                if len(self._seen) > _MOST_VALUES:
                    raise OverflowError("it leads to too many objects")
        except Exception as error:
            path = self._entering.path
            self.obstacle = f"the search for its state failed near `{path}`: {error!r}."
        self._swap_holders()

    def open_container(self, place: Place, longest_walk: int = LONGEST_COPY) -> bool:
        """Leave its items for the next `extend`. False if they are too many."""
        value = place.value
        if len(value) > LONGEST_COPY:
            return False
        items = dict.values(value) if is_a(value, dict) else value
        if not (is_a(value, set) or ATOMS.issuperset(map(type, items))):
            if len(value) > longest_walk:
                return False
            pairs = entries(list(value) if is_a(value, np.ndarray) else value)
            self._unvisited += [place.child(value, Via.ITEM, *pair) for pair in pairs]
        if is_a(value, np.ndarray):
            self.arrays.append(place)
        elif not is_a(value, tuple):
            self.tables.append(value)
        return True

    def _walk_once(self) -> bool:
        roots: dict[str, Place] = {}
        for place in self._unvisited:
            roots[f"{place.path}#{len(roots)}" if place.path in roots else place.path] = place
        self._unvisited, found = [], False
        values = {path: place.value for path, place in roots.items()}
        for place in self._walker.walk(values, self._should_enter):
            found = True
            if place.via is Via.ROOT:
                given = roots[place.path]
                place.table, place.key, place.parent = given.table, given.key, given.parent
            if type(place.value) not in ATOMS:
                self._note(place)
        return found

    def _should_enter(self, place: Place) -> bool:
        value = place.value
        if id(value) in self._seen or opaque.is_variable_of_utility(place):
            return False
        self._seen[id(value)] = value
        if type(value) in _OFTEN_EMPTY and not value:  # So are most of a module's attributes.
            self.tables.append(value)
            return False
        if opaque.is_lock(value):
            self.locks.append(value)
            return False
        if opaque.is_constant(value):
            return False
        for suffix, part in opaque.hidden_parts(value).items():
            self._unvisited.append(Place(place.path + suffix, part, parent=place))
        if is_a(value, Tensor):
            self.tensors.append(place)
        elif is_a(value, np.ndarray):
            if value.dtype == object and value.ndim == 1:
                self._add_container(place)
            else:
                self.arrays.append(place)
        elif is_a(value, GENERATORS):
            self.generators += [value] if is_private_generator(value) else []
        elif opaque.is_opaque(value):
            self.swapped[id(value)] = (value, place)
        else:
            self._entering = place
        return place is self._entering

    def _note(self, place: Place) -> None:
        if place.tables:
            self.tables += [table for table, _ in place.tables if is_a(table, _ASSIGNABLE)]
        elif opaque.is_variable_of_utility(place):
            return
        elif id(place.value) not in self._seen:  # It lies too deep for the walker.
            self._unvisited.append(place)
        self.places[id(place.value)].append(place)
        if place is self._entering:
            self._add_contents(place)

    def _add_contents(self, place: Place) -> None:
        value = place.value
        if is_a(value, (*CONTAINERS, set)):
            if all(table is not value for table, _ in place.tables):
                self._add_container(place)
            self._add_classes(place, type(value))
        elif is_a(value, types.FunctionType):
            self.functions.append(value)
        elif is_a(value, type):
            self._add_classes(place, value)
        elif not opaque.is_code(value):
            self._add_classes(place, type(value))
            self._add_object(place)

    def _add_container(self, place: Place) -> None:
        if not self.open_container(place, self._longest_walk):
            self.swapped[id(place.value)] = (place.value, place)

    def _add_object(self, place: Place) -> None:
        value = place.value
        kind: Any = type(value)
        if is_a(value, nn.Module):
            self.modules.append(value)
        elif is_a(value, Optimizer):
            self.optimizers.append(value)
        if is_a(value, torch.jit.ScriptModule):
            self.tables.append(ScriptAttributes(value))
        if place.tables:
            return
        # The walker stays out of Python's own classes, and of objects that hold a lock or a file.
        if slots_of(kind):
            self.swapped[id(value)] = (value, place)
        elif kind.__dictoffset__:
            self.tables.append(table := attributes_of(value))
            self._unvisited += [place.child(table, Via.ATTRIBUTE, *pair) for pair in entries(table)]
            self._unvisited.append(Place(f"type({place.path})", kind))

    def _add_classes(self, place: Place, kind: type) -> None:
        """All of a class's attributes are state, and its operators are code that may run."""
        for base in kind.__mro__:
            if id(base) in self._classes or is_utility(base.__module__):
                continue
            self._classes.add(id(base))
            self.tables.append(table := ClassAttributes(base))
            self._unvisited += [
                place.child(table, Via.VARIABLE, name, member)
                for name, member in table.items()
                if name[:2] == "__" and name[2:-2] not in _LIFECYCLE
                if type(member) is types.FunctionType
            ]

    def _swap_holders(self) -> None:
        """Where a stand-in cannot be assigned, as in a tuple, its holder gets one instead."""
        waiting = list(self.swapped)
        while waiting:
            for place in self.places[swapped := waiting.pop()]:
                if is_assignable(place):
                    continue
                if place.parent is None:
                    self.obstacle = f"it may use `{place.path}`, which cannot be restored."
                elif id(holder := place.parent.value) not in self.swapped:
                    self.swapped[id(holder)] = (holder, self.swapped[swapped][1])
                    waiting.append(id(holder))


def is_assignable(place: Place) -> bool:
    return is_a(place.table, _ASSIGNABLE)
