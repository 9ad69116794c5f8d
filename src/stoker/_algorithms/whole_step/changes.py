"""Counting how often the values that a graph freezes change, and giving up if that is too often."""

from collections.abc import Mapping
from typing import Any

from stoker._algorithms.updater import Updater
from stoker._algorithms.whole_step import updates
from stoker._algorithms.whole_step.errors import UncapturableError
from stoker._algorithms.whole_step.guards import Guard
from stoker._probing.survey import Survey
from stoker._utils.stateful import load_fields, save_fields

_LONGEST_STREAK, _MOST_CHANGES = 5, 8
# Each key of the checkpoint, which must never change, and its attribute.
_STATE_KEYS = {"streak": "_streak", "count": "_count", "pending": "_pending"}


class Changes:
    """Values are compared only within a process: a script's paths and dates differ in the next."""

    def __init__(self, updater: Updater) -> None:
        self._updater = updater
        self._guard: Guard | None = None
        self._optimizers = updater.optimizers
        self._streak = self._count = 0  # The streak is of steps in a row that followed a change.
        self._pending: str | None = "the start"  # The next step has yet to count this change.
        self._has_stepped = False

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_guard": None}

    @property
    def has_settled(self) -> bool:
        """One change is worth a new graph, but two in a row may be the first of many."""
        return self._streak < 2

    def look(self) -> bool:
        """Before each step: whether the graphs so far are stale."""
        guard, is_same = self._guard, self._optimizers is self._updater.optimizers
        if guard and is_same and not self._pending and guard.holds():
            self._streak, self._has_stepped = 0, True
            return False
        changed = self._what_changed()
        if guard and self._has_stepped:  # A step may run with other settings than the start.
            changed = changed or "a hook, the optimizer or one of torch's settings"
        self._guard = self._pending = None
        self.start_watching()
        self._streak, self._has_stepped = self._streak + 1 if changed else 0, True
        if self._streak > _LONGEST_STREAK:
            raise UncapturableError(
                f"{changed} changes at every step, and a graph would freeze it. Keep it in one "
                "tensor, and change that in place"
            )
        if changed and self._streak == 1:
            self.count(changed)
        return True

    def count(self, changed: str) -> None:
        self._count += 1
        if self._count > _MOST_CHANGES + 1:
            raise UncapturableError(
                f"it has been traced again {_MOST_CHANGES} times, and now {changed} has changed. "
                "Make such a value a tensor, and change that in place"
            )

    def start_watching(self) -> None:
        if self._guard is None:
            self._optimizers, self._has_stepped = self._updater.optimizers, False
            tables = [pair for each in self._optimizers for pair in updates.tables_of(each)]
            survey = Survey(self._updater.forward.pipeline)
            self._guard = Guard(survey, tables)

    def stop_watching(self) -> None:
        self._guard = None

    def state_dict(self) -> dict[str, Any]:
        return save_fields(self, _STATE_KEYS) | {"pending": self._what_changed()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        load_fields(self, _STATE_KEYS, state)

    def _what_changed(self) -> str | None:
        return self._pending or (self._guard.what_changed() if self._guard else None)
