"""Loader workers that outlive the signal which stops a run, and that seed each batch."""

import dataclasses
import signal
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset
from torch.utils.data._utils import worker as worker_module

from stoker._basics import randomness
from stoker._training.data.fetching import plain_fetcher


@dataclasses.dataclass
class _ShieldedStart:
    """A `worker_init_fn`. A signal to the process group must not kill workers in mid-step."""

    users_own: Callable[[int], None] | None

    def __call__(self, worker_id: int) -> None:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: None)  # unlike SIG_IGN, not inherited by programs
        info: Any = worker_module.get_worker_info()
        if isinstance(info.dataset, _SeededBatches):
            object.__setattr__(info, "dataset", info.dataset.dataset)
        if self.users_own:
            self.users_own(worker_id)


def shielded_iter(data: Any) -> Iterator[Any]:
    if not isinstance(data, DataLoader) or not data.num_workers:
        return iter(data)
    users_own = data.worker_init_fn
    data.worker_init_fn = _ShieldedStart(users_own)
    try:
        return iter(data)
    finally:
        data.worker_init_fn = users_own


def shut_down(data: Any, iterator: Any) -> bool:
    """End the iterator's workers, if it has any. Python's own exit would wait for them forever."""
    if not hasattr(iterator, "_shutdown_workers"):
        return False
    try:
        iterator._shutdown_workers()
    finally:
        for worker in getattr(iterator, "_workers", ()):
            if worker.is_alive():
                worker.kill()
    if getattr(data, "_iterator", None) is iterator:
        data._iterator = None
    return True


class _SeededBatches(Dataset[Any]):
    """Makes each batch from its own seed, so that it does not matter which worker gets it."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self.dataset = loader.dataset
        self._fetcher = plain_fetcher(loader)
        self._epoch: int | None = None

    def __getitem__(self, task: Any) -> Any:
        epoch, seed, indices = task
        if epoch != self._epoch and hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(epoch)  # a persistent worker has its own copy
        self._epoch = epoch
        randomness.reseed(seed)
        return self._fetcher.fetch(indices)


class _Tasks:
    current: Iterable[Any] = ()

    def __iter__(self) -> Iterator[Any]:
        yield from self.current


def _unchanged(batch: Any) -> Any:
    return batch


class Workers:
    """The user's loader's workers, fed with `(epoch, seed, indices)`."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._tasks = _Tasks()
        self._iterator: Any = None
        self._loader = DataLoader(
            _SeededBatches(loader),
            batch_size=None,
            sampler=self._tasks,
            collate_fn=_unchanged,
            generator=torch.Generator(),
            num_workers=loader.num_workers,
            pin_memory=loader.pin_memory,
            timeout=loader.timeout,
            worker_init_fn=loader.worker_init_fn,
            multiprocessing_context=loader.multiprocessing_context,
            prefetch_factor=loader.prefetch_factor,
            persistent_workers=loader.persistent_workers,
        )

    def start(self, tasks: Iterable[Any], seed: int) -> Iterator[Any]:
        if not self._loader.persistent_workers:
            self.stop()
        self._tasks.current = tasks
        self._loader.generator.manual_seed(seed)
        self._iterator = shielded_iter(self._loader)
        return self._iterator

    def stop(self) -> None:
        shut_down(self._loader, self._iterator)
        self._iterator = None
