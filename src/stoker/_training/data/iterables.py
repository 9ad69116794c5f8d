"""Data that can only be iterated: it resumes through its own state, or by replay."""

import sys
import time
from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader

from stoker._basics import processes, randomness, trees
from stoker._history.errors import ResumeError, warn
from stoker._training.data.generators import private_generators
from stoker._training.data.journal import Journal
from stoker._training.data.source import END, Source, has_state, set_epoch
from stoker._training.data.workers import shielded_iter, shut_down


class _IteratedSource(Source):
    def __init__(self, data: Any) -> None:
        self._data = data
        self._ready_made = type(data) in (list, tuple)
        self.generators = [] if self._ready_made else private_generators(data)
        self._iterator: Iterator[Any] = iter(())

    def _iterate(self, epoch: int) -> None:
        if not getattr(self._data, "persistent_workers", False):
            self.stop_workers()
        set_epoch(self._data, epoch)
        self._iterator = shielded_iter(self._data)

    def stop_workers(self) -> bool:
        if stopped := shut_down(self._data, self._iterator):
            self._iterator = iter(())
        return stopped


class ReplayedSource(_IteratedSource):
    """Resumes by reading the epoch again from its start, under the random state that it had."""

    def __init__(self, data: Any) -> None:
        super().__init__(data)
        self._start: dict[str, Any] | None = None
        self._journal: Journal | None = None
        self._last: Any = None
        self._position = 0

    def begin(self, epoch: int) -> None:
        self._start = randomness.capture(self.generators)
        self._open(epoch, None)

    def next(self) -> Any:
        if self._journal:
            batch = self._journal.next(self._iterator, self._position)
        else:
            batch = next(self._iterator, END)
        self._position += 1
        self._last = None if batch is END else batch
        return batch

    def state(self) -> dict[str, Any]:
        return {
            "start": self._start,
            "journal": self._journal.entries if self._journal else {},
            "last_batch": trees.fingerprint(self._last),
        }

    def resume(self, state: dict[str, Any], epoch: int, position: int | None) -> None:
        if position is None:
            return
        with randomness.preserved(self.generators):
            self._start = state["start"]
            randomness.restore(state["start"], self.generators)
            self._open(epoch, state["journal"])
            self._replay(position)
        if position and trees.fingerprint(self._last) != state["last_batch"]:
            warn(
                f"Replaying the data gave another batch {position} than before the run stopped, so "
                "it is not resumed exactly. Seed the data, or give it state_dict and load_state_dict."
            )

    def _open(self, epoch: int, journal: dict[int, Any] | None) -> None:
        self._iterate(epoch)
        self._position = 0
        if self.resumable and not self._ready_made:
            self._journal = Journal(randomness.capture(), journal)

    def _replay(self, batches: int) -> None:
        shown = time.monotonic()
        for done in range(batches):
            journal, iterator = self._journal, self._iterator
            self._last = journal.replay(iterator, done) if journal else next(iterator, END)
            if self._last is END:
                raise ResumeError(
                    f"The run stopped {batches} batches into its epoch, but the data now ends "
                    f"after {done}. Pass the same data, made afresh if it is a generator."
                )
            if self.shows_progress and processes.is_main() and not self._ready_made:
                if done + 1 == batches or time.monotonic() - shown > 5:
                    shown = time.monotonic()
                    print(f"Replaying the data: {done + 1} of {batches} batches", file=sys.stderr)
        self._position = batches
        if self._journal:
            self._journal.end_replay()


def state_owner(data: Any) -> Any:
    """What keeps the data's position, if anything does. Workers' copies of a dataset are hidden."""
    if has_state(data):
        return data
    if isinstance(data, DataLoader) and not data.num_workers and has_state(data.dataset):
        return data.dataset
    return None


class StatefulSource(_IteratedSource):
    """Data that saves its own position, such as torchdata's `StatefulDataLoader`."""

    def __init__(self, data: Any) -> None:
        super().__init__(data)
        self._owner = state_owner(data)
        self._epoch: int | None = None
        self._may_be_spent = False

    def begin(self, epoch: int) -> None:
        self._epoch = epoch
        self._iterate(epoch)

    def next(self) -> Any:
        batch = next(self._iterator, END)
        if batch is END and self._may_be_spent and self._epoch is not None:
            self._iterate(self._epoch)  # the loaded state was the end of the epoch before
            batch = next(self._iterator, END)
        self._may_be_spent = False
        return batch

    def state(self) -> dict[str, Any]:
        # Asking a loader that has not begun would make it begin, and draw random numbers.
        return {} if self._epoch is None else {"own": self._owner.state_dict()}

    def resume(self, state: dict[str, Any], epoch: int, position: int | None) -> None:
        if "own" not in state:
            return
        own, self._epoch = state["own"], epoch
        # torchdata would start twice, and draw twice, from a finished state: let it finish again.
        finished = position is None and isinstance(own, dict) and own.get("_iterator_finished")
        with randomness.preserved(self.generators if position is None else ()):
            set_epoch(self._data, epoch)
            self._owner.load_state_dict(own | {"_iterator_finished": False} if finished else own)
            if position is not None or finished:
                self._iterate(epoch)
            if finished:
                next(self._iterator, END)
        self._may_be_spent = position is None and not finished
        if position and getattr(self._data, "num_workers", 0):
            warn(
                "The loader resumes from its own state_dict, which does not hold its workers' "
                "random state: random augmentation in this epoch differs from an unbroken run's. "
                "A plain DataLoader over a map-style dataset resumes exactly."
            )
