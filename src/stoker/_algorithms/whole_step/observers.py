"""The hooks that monitors set for one step. They only read, so they are no part of a graph."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from stoker._algorithms.updater import Updater
from stoker._compat.internals import is_hook_table


class Observers:
    """Make it before the hooks are set, and call `note_hooks` afterwards."""

    def __init__(self, updater: Updater) -> None:
        modules = updater.forward.pipeline.modules()
        own = [table for m in modules for name, table in vars(m).items() if is_hook_table(name)]
        self._tables: list[Any] = [updater.gradient_hooks, *own]
        self._before = list(map(copy.copy, self._tables))

    def note_hooks(self) -> None:
        """A hook that anything sets later is not theirs."""
        pairs = zip(self._tables, self._before, strict=True)
        self._added = [
            (table, added) for table, old in pairs if (added := [x for x in table if x not in old])
        ]

    @contextmanager
    def hidden(self) -> Iterator[None]:
        whole = [(table, copy.copy(table)) for table, _ in self._added]
        for table, added in self._added:
            for each in filter(table.__contains__, added):
                table.remove(each) if isinstance(table, list) else table.pop(each)
        try:
            yield
        finally:
            for table, contents in whole:
                table.clear()
                table.extend(contents) if isinstance(table, list) else table.update(contents)
