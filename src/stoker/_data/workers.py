"""Loader workers that outlive the signal which stops a run, and that seed each batch."""

import dataclasses
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, get_worker_info

from stoker._compat.fork_server import separate_fork_server
from stoker._compat.loaders import shut_down_workers
from stoker._data.fetching import plain_fetcher
from stoker._data.source import set_dataset_epoch
from stoker._utils import rng
from stoker._utils.output import guard_output

Task = tuple[int, int, Any]  # These are a batch's epoch, its seed and its indices.

ALWAYS_CAUGHT = (signal.SIGINT, signal.SIGTERM)
# A closed terminal, and schedulers' notices that time is running out. Windows has none of them.
_NOTICES = ("SIGHUP", "SIGUSR1", "SIGUSR2", "SIGXCPU")
STOP_SIGNALS = (*ALWAYS_CAUGHT, *(getattr(signal, n) for n in _NOTICES if hasattr(signal, n)))


def worker_options(loader: DataLoader[Any]) -> dict[str, Any]:
    """The arguments that give another loader the same kind of workers."""
    starting = ["num_workers", "persistent_workers", "multiprocessing_context", "worker_init_fn"]
    loading = ["pin_memory", "prefetch_factor", "timeout"]
    return {name: getattr(loader, name) for name in starting + loading}


@dataclasses.dataclass
class _ShieldedStart:
    """A `worker_init_fn`. A signal to the process group must not kill workers in mid-step."""

    steps: list[Callable[[int], None]]
    start_method: str

    def __call__(self, worker_id: int) -> None:
        for number in STOP_SIGNALS:
            # A forked worker has its parent's handlers, which may be the user's own.
            if number in ALWAYS_CAUGHT or self.start_method != "fork":
                signal.signal(number, lambda *_: None)  # Subprocesses would inherit SIG_IGN.
        if hasattr(signal, "pthread_sigmask"):
            signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        if self.start_method == "forkserver":
            threading.Thread(target=_exit_with_trainer, daemon=True).start()
        guard_output()
        info: Any = get_worker_info()
        if isinstance(info.dataset, SeededBatches):
            object.__setattr__(info, "dataset", info.dataset.dataset)
        for step in self.steps:
            step(worker_id)


def _exit_with_trainer() -> None:
    """Torch watches the parent process, but that is the server, which waits for its children."""
    if trainer := multiprocessing.parent_process():
        trainer.join()
        os._exit(0)


def shielded_iter(data: Any, prepare: Callable[[int], None] | None = None) -> Iterator[Any]:
    """`iter(data)`. Each new worker runs `prepare`, after the user's `worker_init_fn`."""
    if not isinstance(data, DataLoader) or not data.num_workers:
        return iter(data)
    user_init = data.worker_init_fn
    method = (data.multiprocessing_context or multiprocessing).get_start_method()
    steps = [step for step in (user_init, prepare) if step]
    data.worker_init_fn = _ShieldedStart(steps, method)
    try:
        with _through_shielded_server() if method == "forkserver" else _signals_held(method):
            return iter(data)
    finally:
        data.worker_init_fn = user_init


@contextmanager
def _through_shielded_server() -> Iterator[None]:
    """The server keeps its signals blocked, and so survives. The user's own children must not."""
    with separate_fork_server() as start_server:
        with _signals_held("forkserver"):
            start_server()
        yield  # The server may take long to import the script, and Ctrl-C must work meanwhile.


@contextmanager
def _signals_held(method: str) -> Iterator[None]:
    """Workers start with the signals blocked: a spawned one takes seconds to get ready."""
    if not hasattr(signal, "pthread_sigmask"):
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        if method != "fork":
            from multiprocessing import resource_tracker

            resource_tracker.ensure_running()  # It inherits the block, and lifts a part of it here.
            signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


class SeededBatches(Dataset[Any]):
    """Makes each batch from its own seed, so that it does not matter which worker gets it."""

    def __init__(self, loader: DataLoader[Any], checks: bool) -> None:
        self.dataset = loader.dataset
        self.fetch = plain_fetcher(loader, checks=checks)
        self._epoch: int | None = None

    def __getitem__(self, task: Any) -> Any:
        epoch, seed, indices = task
        if epoch != self._epoch:
            set_dataset_epoch(self.dataset, epoch)
        self._epoch = epoch
        rng.reseed(seed)
        return self.fetch(indices)


class _Tasks:
    current: Iterable[Any] = ()

    def __iter__(self) -> Iterator[Any]:
        yield from self.current


def _unchanged(batch: Any) -> Any:
    return batch


class Workers:
    """Workers that make `batches` from tasks. `options` are arguments of a `DataLoader`."""

    def __init__(self, batches: SeededBatches, options: dict[str, Any]) -> None:
        self._tasks = _Tasks()
        self._iterator: Any = None
        options = options | {"collate_fn": _unchanged, "sampler": self._tasks}
        self._loader = DataLoader(batches, batch_size=None, generator=torch.Generator(), **options)

    def start(self, tasks: Iterable[Task], seed: int) -> Iterator[Any]:
        if not self._loader.persistent_workers:
            self.stop()
        self._tasks.current = tasks
        self._loader.generator.manual_seed(seed)
        self._iterator = shielded_iter(self._loader)
        return self._iterator

    def stop(self) -> None:
        shut_down_workers(self._loader, self._iterator)
        self._iterator = None
