"""Reading a run as its user sees it: the history, and what was added afterwards."""

import itertools
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import Any

from stoker._run.annotations import Annotations, changes_in, read_annotations
from stoker._run.reader import RunReader
from stoker._run.schema import SCHEMA
from stoker._run.stored import FolderReader
from stoker._run.values import Value


class _LateValues(RunReader):
    """A history of their own, so that every query of a reader works on them."""

    def __init__(self, values: dict[str, dict[int, Value]]) -> None:
        self.run_dir, self._values = None, values

    def query(self, sql: str, parameters: Sequence[Any] = ()) -> list[Any]:
        with closing(sqlite3.connect(":memory:")) as connection:
            connection.executescript(SCHEMA)
            for number, (key, points) in enumerate(self._values.items()):
                connection.execute("INSERT INTO keys VALUES (?, ?)", (number, key))
                rows = ((number, step, value) for step, value in points.items())
                connection.executemany("INSERT INTO points VALUES (?, ?, ?)", rows)
            return connection.execute(sql, parameters).fetchall()

    def status(self) -> dict[str, Any]:
        return {}


class AnnotatedReader(FolderReader):
    """Late values count as keys of the history. Nothing that resumes a run may read through it.

    With `holds_connection` it reads the annotations only once.
    """

    _known: tuple[list[str] | None, Annotations] = (None, Annotations())

    def annotations(self) -> Annotations:
        found = self._stored()
        # A key that the run has since logged itself is the history's.
        logged = super().keys() if found.values else []
        late = {key: points for key, points in found.values.items() if key not in logged}
        return Annotations(list(found.tags), found.note, late)

    def query(self, sql: str, parameters: Sequence[Any] = ()) -> list[Any]:
        may_be_late = "key = ?" in sql and self._stored().values.keys() & parameters
        if may_be_late and (late := self.annotations().values).keys() & parameters:
            return _LateValues(late).query(sql, parameters)
        return super().query(sql, parameters)

    def keys(self) -> list[str]:
        return sorted([*super().keys(), *self.annotations().values])

    def number_keys(self) -> list[str]:
        return [key for part in self._parts() for key in RunReader.number_keys(part)]

    def steps_used(self, first: int = 0) -> tuple[int, int] | None:
        ends = [step for part in self._parts() for step in RunReader.steps_used(part, first) or ()]
        return (min(ends), max(ends)) if ends else None

    def all_points(self, first: int, last: int) -> Iterator[tuple[str, int, Value]]:
        return itertools.chain(*(RunReader.all_points(part, first, last) for part in self._parts()))

    def value_types(self, first: int, last: int) -> dict[str, type]:
        types = (RunReader.value_types(part, first, last) for part in self._parts())
        return {key: kind for each in types for key, kind in each.items()}

    def _stored(self) -> Annotations:
        if self._known[0] is None or not self._holds_connection:
            self._refresh()
            if (names := changes_in(self.run_dir)) != self._known[0]:
                self._known = (names, read_annotations(self.run_dir, names))
        return self._known[1]

    def _parts(self) -> list[RunReader]:
        late = self.annotations().values
        return [self, _LateValues(late)] if late else [self]
