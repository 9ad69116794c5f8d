"""Seeing which places have changed since a run began."""

import copy
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from stoker._compat.tensors import write_count
from stoker._reachable.digests import ARRAYS, BYTES, digest
from stoker._reachable.generators import is_private_generator
from stoker._reachable.kinds import RESOURCES, attributes_of, is_a, is_same_value, is_table
from stoker._reachable.places import Place, Via, entries
from stoker._utils.devices import is_dense

ABSENT: Any = object()
MUTABLE = (dict, list, deque, set)
_LONGEST_COPY, _MOST_FIELDS = 2**21, 256
_SMALL_BYTES, _COPIED_BYTES = 2**20, 2**26


class Change(NamedTuple):
    """A place that holds another value than at first, or whose value has changed `in_place`.

    Attributes:
        first: what it held at first. For a change in place that is a copy, or `ABSENT`.
    """

    place: Place
    value: Any
    first: Any
    in_place: bool

    @property
    def name(self) -> str:
        """Both kinds of change can happen to one place."""
        return self.place.path + ("[:]" if self.in_place else "")


@dataclass(slots=True)
class _Watched:
    """A mutable value. `first` is a shallow copy of it, if that is cheap."""

    place: Place
    whole: int
    first: Any = ABSENT
    mark: Any = None
    form: Any = None

    def measure(self) -> Any:
        value = self.place.value
        if is_a(value, MUTABLE) and self.first is not ABSENT and self.place.tables:
            return None  # Its items are watched by themselves.
        checksum = digest(value, whole=self.whole, objects=is_a(value, Iterator))
        return (checksum, write_count(value)) if is_a(value, Tensor) else checksum

    def has_changed(self) -> bool:
        value, first = self.place.value, self.first
        if self.place.tables and is_a(value, dict) and _is_record(first):
            # Each field is watched by itself, so that the script's edit of another one holds.
            return not _is_record(value) or list(value)[: len(first)] != list(first)
        if is_a(value, MUTABLE) and first is not ABSENT and not _holds(value, first):
            return True
        return _form(value) != self.form or self.measure() != self.mark


class Baseline:
    """Remembers places as they are now. What has changed once counts as changed from then on.

    Attributes:
        moved: the names of those changes, in the order in which they were seen.
    """

    def __init__(self, *, keeps_arrays: bool = False) -> None:
        self.moved: dict[str, None] = {}
        self._room = _COPIED_BYTES if keeps_arrays else 0
        self._tables: list[tuple[Place, Any, Via, dict[Any, Any], list[int]]] = []
        self._bindings: dict[str, Place] = {}
        self._watched: dict[str, _Watched] = {}
        self._filled: list[_Watched] = []
        # A model has a dozen empty dicts for each module, and one call of `any` sees them all.
        self._empty: list[Any] = []
        self._empty_names: list[str] = []

    def watch_tables(self, owner: Place) -> None:
        for table, via in owner.tables:
            if _is_record(table) if via is Via.ITEM else hasattr(table, "__setitem__"):
                first = dict(entries(table))
                self._tables.append((owner, table, via, first, list(map(id, first.values()))))

    def watch_contents(self, place: Place, *, whole: int = _SMALL_BYTES) -> None:
        """Of an array with more than `whole` bytes, only a sample is compared."""
        value, watched = place.value, _Watched(place, whole, form=_form(place.value))
        if is_a(value, MUTABLE):
            if len(value) <= _LONGEST_COPY:
                watched.first = _shallow_copy(value)
        elif is_a(value, ARRAYS):
            is_copyable = is_dense(value) or type(value) is np.ndarray
            if is_copyable and value.nbytes <= min(_SMALL_BYTES, self._room):
                self._room -= value.nbytes
                watched.first = value.detach().clone() if is_a(value, Tensor) else value.copy()
        elif is_private_generator(value):
            watched.first = copy.deepcopy(value)
        elif not (is_a(value, BYTES) or is_table(value) or _is_opaque_iterator(value)):
            return
        self._watched[name := f"{place.path}[:]"] = watched
        if is_a(value, MUTABLE) and not len(value):
            self._empty.append(value)
            self._empty_names.append(name)
        else:
            watched.mark = watched.measure()
            self._filled.append(watched)

    def note_moved(self, place: Place, *, in_place: bool) -> None:
        """It changed before this process took the run over."""
        if not in_place:
            self._bindings.setdefault(place.path, place)
            self.moved[place.path] = None
        elif (name := f"{place.path}[:]") in self._watched:
            self.moved[name] = None

    def was_converted(self, place: Place) -> bool:
        """Whether a tensor has gone to another type or device, as `module.to` does in place."""
        return _form(place.value) != self._watched[f"{place.path}[:]"].form

    def first_contents(self, place: Place) -> Any:
        watched = self._watched.get(f"{place.path}[:]")
        return ABSENT if watched is None else watched.first

    def changes(self) -> list[Change]:
        for owner, table, via, first, ids in self._tables:
            values = table.values()
            if len(values) != len(ids) or (ids and list(map(id, values)) != ids):
                self._find_rebound(owner, table, via, first)
        if any(self._empty):
            pairs = zip(self._empty_names, self._empty, strict=True)
            self.moved |= {name: None for name, value in pairs if value}
        for watched in self._filled:
            if (name := f"{watched.place.path}[:]") not in self.moved and watched.has_changed():
                self.moved[name] = None
        return [self._change(name) for name in self.moved]

    def _change(self, name: str) -> Change:
        if place := self._bindings.get(name):
            return Change(place, value_at(place), place.value, False)
        watched = self._watched[name]
        return Change(watched.place, watched.place.value, watched.first, True)

    def _find_rebound(self, owner: Place, table: Any, via: Via, first: dict[Any, Any]) -> None:
        now = dict(entries(table))
        for key in first | now:
            old, new = first.get(key, ABSENT), now.get(key, ABSENT)
            if type(key) is str and not is_same_value(old, new):
                self.note_moved(owner.child(table, via, key, old), in_place=False)


def value_at(place: Place) -> Any:
    """What the place holds now."""
    if place.table is None or (place.via is Via.ITEM and not is_a(place.table, dict)):
        return place.value
    return place.table[place.key] if place.key in place.table else ABSENT  # noqa: SIM401


def _is_opaque_iterator(value: Any) -> bool:
    """The position of any other iterator lies in its attributes, which the walk has entered."""
    is_open = bool(attributes_of(value)) and not type(value).__module__.startswith("torch")
    return is_a(value, Iterator) and not is_a(value, RESOURCES) and not is_open


def _is_record(value: Any) -> bool:
    is_small = is_a(value, dict) and 0 < dict.__len__(value) <= _MOST_FIELDS
    return is_small and all(type(key) is str and key.isidentifier() for key in dict.keys(value))


def _form(value: Any) -> Any:
    return (value.dtype, value.device) if is_a(value, Tensor) else None


def _shallow_copy(value: Any) -> Any:
    if is_a(value, dict):
        return dict(dict.items(value))
    return set(value) if is_a(value, set) else list(value)


def _holds(value: Any, first: Any) -> bool:
    """Python compares items by identity first, so this is quick while nothing has changed."""
    if len(value) != len(first):
        return False
    try:
        if is_a(value, dict):
            return dict.__eq__(first, value) and (len(first) > 2**12 or list(first) == list(value))
        return first == (value if type(value) in (list, set) else type(first)(value))
    except Exception:  # Two arrays were compared, so they are not the same one.
        return False
