"""Map-style loaders. Stoker walks their sampler itself, to skip and shard without loading."""

import contextlib
import copy
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from stoker._compat.loaders import iterates_as_usual
from stoker._data.collating import has_own_collate
from stoker._data.feeding.feeder import Feeder
from stoker._data.feeding.transfers import Transfers
from stoker._data.fetching import fetcher
from stoker._data.order import IndexBuffer, draws_only_at_start
from stoker._data.rng_replay import RngReplayLog
from stoker._data.sharding import BatchShard
from stoker._data.source import END, ReadOptions, Source, samplers_of, set_epoch
from stoker._data.workers import SeededBatches, Task, Workers, worker_options
from stoker._errors import warn
from stoker._parallel import ranks
from stoker._reachable.generators import private_generators, reaches_generator
from stoker._utils import rng, trees
from stoker._utils.stateful import has_state


def is_indexed(data: Any) -> bool:
    if not isinstance(data, DataLoader) or isinstance(data.dataset, IterableDataset):
        return False
    kind = type(data)
    if kind.__module__.startswith("torchdata.") and kind.__name__ == "StatefulDataLoader":
        # Its state lacks the workers' random state, and adds nothing unless the dataset has one.
        return data.num_workers > 0 and not has_state(data.dataset)
    return iterates_as_usual(kind)


def has_exact_length(data: Any) -> bool:
    """Only lists and torch's own samplers can be trusted to give their stated length."""
    if is_indexed(data):
        return all(map(draws_only_at_start, samplers_of(data)))
    return type(data) in (list, tuple)


class IndexedSource(Source):
    """With `batch_shard`, all ranks follow the main rank's order, and each loads its slice.

    Attributes:
        feeder: under tuning, it loads in place of a loader that has no workers.
        transfers: under tuning, the batches of the loader's own workers go through it.
    """

    kind = "indexed"

    def __init__(
        self, loader: DataLoader[Any], batch_shard: BatchShard | None, options: ReadOptions
    ) -> None:
        super().__init__(options)
        self._loader, self._shard = loader, batch_shard
        self._samplers = list(samplers_of(loader))
        self._stateful_samplers = list(filter(has_state, self._samplers))
        self._stateful_parts = list[Any](filter(has_state, (loader.dataset, loader.collate_fn)))
        self.saved_parts = self._stateful_samplers + self._stateful_parts
        self._order_generators = private_generators(
            loader.generator, *self._samplers, beside=loader.dataset
        )
        self._example_generators = private_generators(loader.dataset, loader.collate_fn)
        self.generators = self._order_generators + self._example_generators
        self.slices = loader.batch_sampler is not None or isinstance(loader.sampler, BatchSampler)
        self._checks = options.training and has_own_collate(loader)
        self._workers: Workers | None = None
        if loader.num_workers:
            self._workers = Workers(SeededBatches(loader, self._checks), worker_options(loader))
        self.feeder: Feeder | None = None
        self.transfers: Transfers | None = None
        self._start: dict[str, Any] | None = None  # The epoch's order follows from this.
        self._rng_log: RngReplayLog | None = None
        self._index_buffer: IndexBuffer | None = None
        self._loaded: Iterator[Any] | None = None
        self._last_indices: Any = None
        self._begun = False
        self._seed = self._epoch = self._position = 0

    def begin(self, epoch: int) -> None:
        def start() -> dict[str, Any]:
            random = rng.capture(self._order_generators)
            return {"random": random, "samplers": self._sampler_states(), "seed": self._seed}

        starts_workers = self._workers and self.options.resumable and not self._begun
        if starts_workers and reaches_generator(self._loader.dataset, self._loader.collate_fn):
            warn(
                "The dataset or collate_fn has a random generator of its own, whose state in the "
                "loader's workers cannot be saved: a resumed run will draw other numbers. Draw "
                "from the global generators, which Stoker seeds for each batch."
            )
        if self.options.training:
            set_epoch(self._loader, epoch)
        self._start = ranks.run_on_main(start) if self._shard else start()
        follows = self._shard and not ranks.is_main()
        # A rank that works on the main one's slice continues from the same random state.
        has_own_slice = self._shard and self._shard.parallelism.data_rank
        with rng.preserved() if has_own_slice else contextlib.nullcontext():
            if follows:
                self._go_to_start(self._start)
            self._open(epoch, None)

    def next(self) -> Any:
        indices, self.drawn = self._next_indices(), None
        if self._workers and self._loaded is None:
            loaded = self._workers.start(self._tasks(self._position), self._seed)
            self._loaded = self.transfers.ahead(loaded) if self.transfers else loaded
        if indices is END:
            if self._loaded is not None:
                next(self._loaded, None)  # This lets the workers wind down.
            self._start = None
            return END
        self._position += 1
        self._last_indices = indices
        shard = self._shard.take(indices) if self._shard and self.slices else indices
        if self.feeder:
            batch = self.feeder.next(self._tasks(self._position - 1))
        else:
            batch = self._fetch(shard) if self._loaded is None else next(self._loaded)
        batch, places = batch if self._checks else (batch, None)
        self.drawn = (shard, places)
        return batch

    def state(self) -> dict[str, Any]:
        return {
            "start": self._start,
            "journal": self._rng_log.entries if self._rng_log and self._start else {},
            "last_indices": trees.fingerprint(self._last_indices),
            "seed": self._seed,
            "samplers": self._sampler_states(),
            "makers": [part.state_dict() for part in self._stateful_parts],
        }

    def resume(self, state: dict[str, Any], epoch: int, position: int | None) -> None:
        # The index buffer has read ahead of the checkpoint, so only a replay restores the order.
        replayed = position is not None and self._reads_ahead()
        with rng.preserved(self._example_generators if replayed else self.generators):
            if position is None:
                self._load_samplers(state["samplers"])
                self._seed = state["seed"]
            else:
                set_epoch(self._loader, epoch)
                self._start = state["start"]
                self._go_to_start(state["start"])
                self._open(epoch, state["journal"])
                self._skip(position, state["last_indices"])
        for part, saved in zip(self._stateful_parts, state["makers"], strict=False):
            part.load_state_dict(saved)

    def stop_workers(self) -> bool:
        if self._workers:
            self._workers.stop()
        if self.feeder:
            self.feeder.close()
        self._loaded = None  # The index buffer stays, and new workers continue from it.
        return False

    def _open(self, epoch: int, rng_entries: dict[int, Any] | None) -> None:
        """Draw as `iter(loader)` does: the sampler's iterator, then the workers' seed."""
        loader = self._loader
        self._epoch, self._position, self._loaded, self._begun = epoch, 0, None, True
        self._indices = iter(self._samplers[0])
        if epoch == 0 or not loader.persistent_workers:
            self._seed = int(torch.empty((), dtype=torch.int64).random_(generator=loader.generator))
        if self.feeder:
            self._checks = has_own_collate(loader)
            self.feeder.begin_epoch()
        elif not self._workers:
            self._checks = self.options.training and has_own_collate(loader)
            self._fetch = fetcher(loader, checks=self._checks, lazily=True)
        self._index_buffer = self._rng_log = None
        if self._reads_ahead():
            self._index_buffer = IndexBuffer(self._indices, rng.derive_seed(self._seed, epoch))
        elif self.options.resumable and not all(map(draws_only_at_start, self._samplers)):
            self._rng_log = RngReplayLog(rng.capture(), rng_entries)

    def _reads_ahead(self) -> bool:
        return bool(self._workers or self._shard or self.feeder)

    def _next_indices(self) -> Any:
        if self._index_buffer:
            return self._index_buffer[self._position]
        if self._rng_log:
            return self._rng_log.next(self._indices, self._position)
        return next(self._indices, END)

    def _tasks(self, first: int) -> Iterator[Task]:
        buffer, epoch = self._index_buffer, self._epoch
        assert buffer is not None
        rank = self._shard.parallelism.data_rank if self._shard else ranks.rank()
        for position in itertools.count(first):
            if (indices := buffer[position]) is END:
                return
            shard = self._shard.slice_of(indices)[0] if self._shard and self.slices else indices
            yield epoch, rng.derive_seed(self._seed, epoch, position, rank), shard

    def _skip(self, position: int, expected: str) -> None:
        for self._position in range(position):
            if self._rng_log:
                self._last_indices = self._rng_log.replay(self._indices, self._position)
            else:
                self._last_indices = self._next_indices()
        if self._rng_log:
            self._rng_log.end_replay()
        self._position = position
        if position and trees.fingerprint(self._last_indices) != expected:
            self.faults.append(
                "The sampler gave another order than before the run stopped. Seed the sampler, or "
                "give it state_dict and load_state_dict."
            )

    def _go_to_start(self, start: dict[str, Any]) -> None:
        rng.restore(start["random"], self._order_generators)
        self._load_samplers(start["samplers"])
        self._seed = start["seed"]

    def _sampler_states(self) -> list[Any]:
        return [copy.deepcopy(sampler.state_dict()) for sampler in self._stateful_samplers]

    def _load_samplers(self, states: list[Any]) -> None:
        for sampler, state in zip(self._stateful_samplers, states, strict=False):
            sampler.load_state_dict(copy.deepcopy(state))
