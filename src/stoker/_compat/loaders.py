"""The insides of torch's `DataLoader` and of torchdata's `StatefulDataLoader`."""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils.data import DataLoader

from stoker._compat import find, require

_SIGNALS = "torch.utils.data._utils.signal_handling"
_GRACE_SECONDS = 1.0


def fetch_batch(dataset: Any, collate_fn: Any, batched: bool, indices: Any) -> Any:
    """What a map-style loader makes of one item of its sampler."""
    if fetcher := find("torch.utils.data._utils.fetch:_MapDatasetFetcher"):
        return fetcher(dataset, batched, collate_fn, False).fetch(indices)
    order = {"batch_sampler": [indices]} if batched else {"sampler": [indices], "batch_size": None}
    return next(
        iter(DataLoader(dataset, collate_fn=collate_fn, generator=torch.Generator(), **order))
    )  # type: ignore[arg-type]


def pin_batch(batch: Any) -> Any:
    pin = find("torch.utils.data._utils.pin_memory:pin_memory")
    return pin(batch) if pin else batch


def iterates_as_usual(kind: type) -> bool:
    methods = ("__iter__", "_get_iterator")
    return all(getattr(kind, name, None) is getattr(DataLoader, name, None) for name in methods)


def iterator_class() -> type:
    """The base of all loaders' iterators, whose `__next__` gives each batch."""
    return require("torch.utils.data.dataloader:_BaseDataLoaderIter")


def persistent_iterator(loader: Any) -> Any:
    return getattr(loader, "_iterator", None)


def wrap_new_fetchers(wrapper: Callable[..., Any]) -> None:
    """In a worker: each pass gets its fetcher from `wrapper(create, kind, dataset, *options)`."""
    kinds = require("torch.utils.data:_DatasetKind")
    kinds.create_fetcher = functools.partial(wrapper, kinds.create_fetcher)


def has_read_to_the_end(iterator: Any) -> bool:
    return getattr(getattr(iterator, "_dataset_fetcher", None), "ended", False)


@contextmanager
def after_worker_signal_setup(action: Callable[[], None]) -> Iterator[None]:
    """Each worker that any loader forks meanwhile runs `action`, after torch sets its handlers."""
    if not (setup := getattr(module := find(_SIGNALS), "_set_worker_signal_handlers", None)):
        yield
        return

    def setup_then_act() -> None:
        setup()
        action()

    module._set_worker_signal_handlers = setup_then_act
    try:
        yield
    finally:
        module._set_worker_signal_handlers = setup


def unwatch_workers(iterator: Any) -> None:
    """While torch watches the workers, it raises wherever this process is when one is killed."""
    if getattr(iterator, "_worker_pids_set", False):
        iterator._worker_pids_set = False
        require(f"{_SIGNALS}:_remove_worker_pids")(id(iterator))


def shut_down_workers(data: Any, iterator: Any) -> bool:
    """End the iterator's workers, if it has any. Python's own exit would wait for them forever."""
    if not hasattr(iterator, "_shutdown_workers"):
        return False

    def kill() -> None:
        for worker in getattr(iterator, "_workers", ()):
            worker.kill()

    unwatch_workers(iterator)
    impatience = threading.Timer(_GRACE_SECONDS, kill)  # Their batches are not needed.
    impatience.start()
    try:
        iterator._shutdown_workers()
    finally:
        impatience.cancel()
        impatience.join()
        kill()
    if persistent_iterator(data) is iterator:
        data._iterator = None
    return True


def began_for_state_dict(loader: Any) -> bool:
    """Whether torchdata made an iterator to answer `state_dict`, and will use it next."""
    return getattr(loader, "_initial_iter_for_state_dict", False)


def last_worker(iterator: Any) -> tuple[int, bool] | None:
    """The torchdata worker that gave the last batch, and whether a snapshot was taken there."""
    if not hasattr(iterator, "_last_yielded_worker_id"):
        return None
    at_snapshot = iterator._snapshot["_snapshot_step"] == iterator._num_yielded
    return iterator._last_yielded_worker_id, at_snapshot


def steps_since_snapshot(state: Any) -> int:
    """The batches that torchdata reads again after loading `state`."""
    return state.get("_steps_since_snapshot", 0) if isinstance(state, dict) else 0


def as_unfinished(state: Any, *, catch_up: bool) -> dict[str, Any] | None:
    """A finished torchdata state, changed so that the loader does not start over after loading."""
    if not (isinstance(state, dict) and state.get("_iterator_finished")):
        return None
    reset = {"_steps_since_snapshot": 0} if steps_since_snapshot(state) and not catch_up else {}
    return state | {"_iterator_finished": False} | reset


def ended_workers(state: Any) -> list[int]:
    """Those that torchdata saw run out. It would have them read on, from whatever state is left."""
    snapshot = state.get("_snapshot", {}) if isinstance(state, dict) else {}
    return [
        worker["worker_id"]
        for worker in snapshot.get("_worker_snapshots", {}).values()
        if (worker.get("fetcher_state") or {}).get("fetcher_ended")
    ]
