"""Noticing that a Python value has changed since a graph froze it."""

import itertools
import operator
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor

from stoker._compat.compiler import settings_guard, tensor_guard
from stoker._compat.internals import is_hook_table
from stoker._compat.tensors import hook_slots
from stoker._probing.survey import Survey
from stoker._reachable.kinds import PARTS, is_a, is_same_value
from stoker._reachable.places import Place, Via
from stoker._reachable.walker import WIDEST
from stoker._utils.devices import is_dense

_LARGEST_ARRAY = 2**16  # This is in bytes.
_flatten = itertools.chain.from_iterable


class Guard:
    """All that a step can reach, as it was at one moment.

    `holds` runs before every step, so it compares identities, in loops that run in C.

    Args:
        more: further tables to watch, by name. What they hold is not entered.

    Attributes:
        tensors: those that were found, by their paths.
    """

    def __init__(self, survey: Survey, more: Iterable[tuple[str, Any]] = ()) -> None:
        self._survey = survey
        self.tensors = {place.value: place.path for place in survey.tensors}
        self._dense = [tensor for tensor in self.tensors if is_dense(tensor)]
        self._trained = [tensor for tensor in self._dense if tensor.requires_grad]
        self._hooks = list(_flatten(map(hook_slots, self._trained)))
        more = [*more, *(("a tensor's hooks", each) for each in self._hooks if each is not None)]
        self._names = {id(table): name for name, table in more}
        tables = {id(table): table for table in (*survey.tables, *(table for _, table in more))}
        self._tables = [(table, _live_values(table)) for table in tables.values()]
        self._before = [list(values) for _, values in self._tables]
        pairs = list(zip(self._tables, self._before, strict=True))
        self._empty = [table for (table, view), old in pairs if not old and _is_plain(table)]
        skipped = set(map(id, self._empty))
        self._views = [view for table, view in self._tables if id(table) not in skipped]
        self._values = list(_flatten(self._views))
        small = (place for place in survey.arrays if place.value.nbytes <= _LARGEST_ARRAY)
        self._arrays = [(place, place.value.tobytes()) for place in small]
        self._forms = list(map(_form, self._dense))
        self._same_tensors, self._same_settings = tensor_guard(self._dense), settings_guard()

    def holds(self) -> bool:
        """Whether nothing has changed. A number may have been replaced by an equal one."""
        now = list(_flatten(self._views))
        if len(now) != len(self._values) or not all(map(operator.is_, now, self._values)):
            if len(now) != len(self._values) or not all(map(is_same_value, now, self._values)):
                return False
            self._values = now
        return (
            not any(self._empty)
            and self._same_settings()
            and self._same_tensors(*self._dense)
            and all(map(operator.is_, _flatten(map(hook_slots, self._trained)), self._hooks))
            and not (self._arrays and any(p.value.tobytes() != old for p, old in self._arrays))
        )

    def what_changed(self) -> str | None:
        """The first value that has changed, in words. It leaves out torch's global settings."""
        for (table, view), before in zip(self._tables, self._before, strict=True):
            now = list(view)
            same = list(map(is_same_value, now, before))
            if len(now) != len(before) or not all(same):
                return self._name(table, [*same, False].index(False))
        for tensor, form in zip(self._dense, self._forms, strict=True):
            if _form(tensor) != form:
                return _quoted(self.tensors[tensor])
        changed = (place.path for place, old in self._arrays if place.value.tobytes() != old)
        return next(map(_quoted, changed), None)

    def _name(self, table: Any, index: int) -> str:
        if id(table) in self._names:
            return self._names[id(table)]
        keys = [key for key, _ in table.items()] if hasattr(table, "items") else []
        places = _flatten(self._survey.places.values())
        holders = ((place, via) for place in places for own, via in place.tables if own is table)
        own = next(iter(self._survey.places.get(id(table), ())), Place("an object", None))
        place, via = next(holders, (own, Via.ITEM))
        if is_hook_table(place.key) and place.parent:
            return f"the hooks of {_quoted(place.parent.path)}"
        if via is Via.ITEM or index >= len(keys):
            return _quoted(getattr(table, "prefix", None) or place.path)
        return _quoted(place.child(table, via, keys[index], None).path)


class _Rereading:
    """Each pass over it gives what `read()` gives then."""

    def __init__(self, read: Any) -> None:
        self._read = read

    def __iter__(self) -> Iterator[Any]:
        return iter(self._read())


def _is_plain(table: Any) -> bool:
    return type(table).__module__ in ("builtins", "collections")


def _live_values(table: Any) -> Iterable[Any]:
    """It shows later changes too. Of a long table of data, it shows only the length."""
    if is_a(table, dict):
        values: Any = dict.values(table)
    elif is_a(table, Mapping) or hasattr(type(table), "items"):
        return _Rereading(lambda: [value for _, value in table.items()])
    else:
        values = table
    if len(values) > WIDEST and not is_a(next(iter(values)), (*PARTS, dict)):
        return _Rereading(lambda: [len(values)])
    return values


def _form(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.requires_grad, tensor.dtype, tensor.device, tensor.shape, tensor.stride()


def _quoted(path: str) -> str:
    return f"`{path.removeprefix('Pipeline.')}`"
