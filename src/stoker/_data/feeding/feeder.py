"""Loading a batch here or in workers, with the same result, for a loader that has no workers."""

import itertools
import logging
import multiprocessing
import pickle
import time
from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.utils.data import DataLoader

from stoker._compat.loaders import unwatch_workers
from stoker._data.collating import has_own_collate
from stoker._data.feeding.starting import start_method, why_not_spawned
from stoker._data.feeding.transfers import Transfers
from stoker._data.feeding.watch import DatasetWatch
from stoker._data.fetching import fetcher
from stoker._data.workers import SeededBatches, Task, Workers
from stoker._probing.refusals import ProbeThread, Refusal
from stoker._probing.side_effects import blocking_side_effects, replaced
from stoker._reachable.digests import digest
from stoker._text import failed, printable
from stoker._utils import rng, trees

_BATCHES_BETWEEN_CHECKS = 64  # For each worker, so that checking costs the same share of the time.
_PATIENCE_SECONDS, _PATIENCE_IN_LOADS = 60, 100


class _Refused:
    """What a worker sends in place of a batch that it should not have made."""

    def __init__(self, reason: str) -> None:
        self.reason = reason


class _CheckedBatches(SeededBatches):
    """Runs in the workers, and sees what the batches that the main process loads do not show."""

    def __init__(self, loader: DataLoader[Any], watch: DatasetWatch | None) -> None:
        super().__init__(loader, has_own_collate(loader))
        self._collate_fn, self._watch = loader.collate_fn, watch

    def __getitem__(self, task: Any) -> Any:
        _, seed, indices = task
        thread, handle = ProbeThread(), logging.Logger.handle
        rng.reseed(seed)
        try:
            with (
                blocking_side_effects(thread, lambda _: None, reads=True),
                replaced(logging.Logger, "handle", thread, lambda _, *args: handle(*args)),
            ):
                batch = self.fetch(indices)
            self._watch = self._watch or DatasetWatch(self.dataset, self._collate_fn)
            reason = self._watch.change() or _why_unsendable(batch)
        except Refusal as refusal:
            reason = f"as the dataset reads, {str(refusal).partition(', which')[0]}"
        except Exception as error:
            reason = failed(error)
        return _Refused(reason) if reason else batch


class Feeder:
    """Each batch follows from its task's seed, so it can be loaded here whenever workers fail.

    Attributes:
        obstacle: why the dataset is not fit for workers, once that has been noticed.
    """

    def __init__(self, loader: DataLoader[Any], transfers: Transfers) -> None:
        self._loader, self._transfers = loader, transfers
        self._fetch = fetcher(loader, checks=has_own_collate(loader))
        self.obstacle: str | None = None
        self._count = self._taken = 0
        self._watch: DatasetWatch | None = None
        self._workers: Workers | None = None
        self._loaded: Iterator[Any] | None = None
        self._load_seconds = 0.0

    def use(self, workers: int) -> None:
        if workers != self._count:
            self._stop_workers()
        self._count = workers

    def begin_epoch(self) -> None:
        self._loaded = None
        self._fetch = fetcher(self._loader, checks=has_own_collate(self._loader))

    def next(self, tasks: Iterator[Task]) -> Any:
        """The batch of the first task. The others are those of the rest of the epoch."""
        if self._count and self._watch and not self.inspect():
            return self._from_workers(tasks)
        batch = self._load(next(tasks))
        if self._count:  # The first batch after a resume has set up whatever is lazy.
            self.inspect()
        return batch

    def inspect(self) -> str | None:
        """The obstacle, if there is one. Changes count from the first call on."""
        if not self.obstacle:
            try:
                self._watch = self._watch or DatasetWatch(
                    self._loader.dataset, self._loader.collate_fn
                )
                reason = self._watch.obstacle or self._watch.change()
            except Exception as error:  # Users' objects can do anything when they are looked at.
                reason = f"the dataset cannot be checked ({type(error).__name__})"
            if reason:
                self._give_up(reason)
        return self.obstacle

    def close(self) -> None:
        """End the workers, and the watch: the script may change the dataset between two runs."""
        self._stop_workers()
        self._watch = None

    def _load(self, task: Task) -> Any:
        _, seed, indices = task
        started = time.perf_counter()
        with rng.preserved(seed=seed):
            batch = self._fetch(indices)
        self._load_seconds = time.perf_counter() - started
        return batch

    def _from_workers(self, tasks: Iterator[Task]) -> Any:
        task = next(tasks)
        try:
            self._loaded = self._loaded or self._start(task, tasks)
            batch = next(self._loaded)
        except Exception as error:
            batch = _Refused(failed(error))
        if isinstance(batch, _Refused):
            self._give_up(batch.reason)
            return self._load(task)  # If the fault is the dataset's, this raises its error.
        self._taken += 1
        if self._is_due_for_check():
            own = self._load(task)
            if _summary(own) != _summary(batch):
                self._give_up("a worker's batch differs from the one that this process loads")
                return own
        # Each tensor in shared memory holds a file open, and an extension may keep many batches.
        return trees.map_tensors(lambda t: t.clone() if t.is_cpu and t.is_shared() else t, batch)

    def _is_due_for_check(self) -> bool:
        """Each new worker's first batch is, and so is one of each worker's now and then."""
        return self._taken <= self._count or (
            self._taken % (_BATCHES_BETWEEN_CHECKS * self._count + 1) == 0
        )

    def _start(self, first: Task, rest: Iterator[Task]) -> Iterator[Any]:
        if self._workers is None:
            forks = start_method() == "fork"
            batches = _CheckedBatches(self._loader, self._watch if forks else None)
            if not forks and (reason := why_not_spawned(batches)):
                return iter([_Refused(reason)])
            options = {
                "num_workers": self._count,
                "multiprocessing_context": multiprocessing.get_context(start_method()),
                # A new fork is cheap, and has even the changes that the watch is too coarse for.
                "persistent_workers": not forks,
                "pin_memory": self._loader.pin_memory,
                "timeout": _PATIENCE_SECONDS + _PATIENCE_IN_LOADS * self._load_seconds,
            }
            self._workers, self._taken = Workers(batches, options), 0
        loaded = self._workers.start(itertools.chain([first], rest), first[1])
        unwatch_workers(loaded)  # A worker's death must not raise in the middle of a step.
        return self._transfers.ahead(loaded)

    def _give_up(self, reason: str) -> None:
        self.obstacle, self._watch = printable(reason), None
        self.use(0)

    def _stop_workers(self) -> None:
        if self._workers:
            self._workers.stop()
        self._workers = self._loaded = None


def _why_unsendable(batch: Any) -> str | None:
    """A worker would drop such a batch, and the main process would wait for it in vain."""
    for leaf in trees.leaves(batch):
        if not isinstance(leaf, Tensor):
            pickle.dumps(leaf)
        elif not leaf.is_cpu or leaf.requires_grad:
            return "its batches hold tensors that are on a device, or that require gradients"
    return None


def _summary(batch: Any) -> tuple[str, int]:
    """The first reads every element, and the second sees shapes and objects of any class."""
    return trees.fingerprint(batch), digest(list(trees.leaves(batch)), objects=True)
