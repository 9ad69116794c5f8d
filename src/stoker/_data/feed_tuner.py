"""Choosing how a run is fed, by timing its own steps in each way, one way after another."""

import math
from collections.abc import Generator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, IterableDataset

from stoker._data.feeding.feeder import Feeder
from stoker._data.feeding.pace import Pace, PaceMeter
from stoker._data.feeding.starting import most_workers
from stoker._data.feeding.transfers import Transfers
from stoker._data.fetching import in_memory_fetcher
from stoker._data.indexed import IndexedSource
from stoker._data.order import draws_only_at_start
from stoker._data.source import Source, samplers_of
from stoker._parallel import ranks
from stoker._text import failed, printable
from stoker._utils.stateful import has_state

_WORKERS, _PINNED, _SIDE_STREAM = "loader workers", "pinned memory", "copying on a side stream"
_BEGUN = "the run began without them, and they would change its random augmentations"

_LEAST_SPEED_UP = 1.05
_LEAST_SHARE, _LEAST_WAIT_SECONDS = 0.1, 0.001  # A worker's batch takes about so long to arrive.
_TRANSFERS_ON = ("cuda",)


class Way(NamedTuple):
    """How batches reach the step. These names are part of the checkpoint format."""

    workers: int = 0
    pins: bool = False
    copies: bool = False


class FeedOptions(NamedTuple):
    """What the trials need to know of the run.

    Attributes:
        group: how many batches a step takes.
        may_move: no code of the user's counts on getting its batch on the host.
    """

    device: torch.device
    group: int
    may_move: bool


# It yields each way that it wants timed, and is sent the result.
_Trials = Generator[Way, Pace, None]


class FeedTuner:
    """No way changes a batch, so neither the clock nor a kill among the trials changes a weight.

    Attributes:
        chosen: the best way so far.
    """

    def __init__(self, data: Any, source: Source, options: FeedOptions) -> None:
        self._data, self._source, self._options = data, source, options
        self._own_workers = data.num_workers if isinstance(data, DataLoader) else 0
        self._transfers = Transfers(options.device)
        self._feeder: Feeder | None = None
        self._obstacle = _why_no_workers(data, source)
        self.chosen = Way()
        self._seeded = False  # Whether this run's batches have had a seed each, from its start.
        self._trials: _Trials | None = None
        self._meter: PaceMeter | None = None

    def before_batch(self) -> None:
        if self._meter:
            self._meter.ask()

    def after_batch(self) -> None:
        """All ranks call it, for the same batches."""
        if meter := self._meter:
            was_warm = meter.is_warm
            meter.give()
            if self._feeder and meter.is_warm and not was_warm:
                self._feeder.inspect()  # From here on, the batches show what reading changes.
            if meter.is_done:
                self._go_on(meter.pace())
        elif self.chosen != Way():
            self._drop_what_has_failed()

    def close(self) -> None:
        self._transfers.close()
        self._trials = None  # They refer to this object, and so would keep the data alive.

    def state_dict(self) -> dict[str, Any]:
        chosen = None if self._meter else self.chosen._asdict()
        return {"seeded": self._seeded, "chosen": chosen, "device": self._options.device.type}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Trials that were cut short, or made for another kind of device, begin again."""
        is_valid = state.get("chosen") and state["device"] == self._options.device.type
        way = Way(**state["chosen"]) if is_valid else Way()
        source, self._seeded = self._source, state.get("seeded", False)
        if isinstance(source, IndexedSource):
            if self._feeder:
                self._feeder.close()
            is_fed = self._seeded and not self._obstacle
            self._feeder = Feeder(self._data, self._transfers) if is_fed else None
            source.feeder, source.transfers = self._feeder, self._transfers
        self._trials = None if is_valid else self._all_trials()
        self.chosen = Way(
            min(way.workers, most_workers()) if self._feeder else 0,
            way.pins,
            way.copies and self._options.may_move,
        )
        self._go_on(None)

    def _go_on(self, pace: Any) -> None:
        trial = None
        if self._trials:
            with suppress(StopIteration):
                trial = self._trials.send(pace)
        way = self.chosen if trial is None else trial
        if self._feeder:
            self._feeder.use(way.workers)
        self._transfers.pins, self._transfers.copies = way.pins, way.copies
        if trial is None:
            self._trials = self._meter = None
        else:
            self._meter = PaceMeter(trial.workers, self._options.group)

    def _all_trials(self) -> _Trials:
        self._best = yield Way()
        yield from self._try_workers()
        has_workers = bool(self.chosen.workers or self._own_workers)
        can_transfer = has_workers and isinstance(self._source, IndexedSource)
        if all(ranks.all_gather(can_transfer and self._options.device.type in _TRANSFERS_ON)):
            yield from self._try_transfers()

    def _try_workers(self) -> _Trials:
        usual = self._best
        waits = f"the run waits for data {usual.wait / usual.total:.0%} of its time"
        if not _is_starved(usual):
            return self._say(_WORKERS, f"{waits}, {usual.wait * 1000:.1f} ms a batch")
        own = self._feeder.inspect() if self._feeder else self._obstacle or _BEGUN
        reason, most = ranks.first_of_all(own), min(ranks.all_gather(most_workers()))
        needed = math.ceil(usual.wait / max(usual.total - usual.wait, usual.wait / most))
        count, tried = min(needed, most), usual
        while self._feeder and not reason:
            tried = yield Way(count)
            reason = ranks.first_of_all(self._feeder.obstacle)
            if reason or not self._keep_if_faster(Way(count), tried):
                break
            if count == most or not _is_starved(tried):
                break
            count = min(2 * count, most)
        if reason:
            self.chosen, self._best = Way(), usual
            self._say(_WORKERS, f"{waits}, but {reason}")
        elif count := self.chosen.workers:
            name = "1 loader worker" if count == 1 else f"{count} {_WORKERS}"
            self._say(name, _gain(usual, self._best), is_chosen=True)
        else:
            self._say(_WORKERS, _gain(usual, tried))
        return None

    def _try_transfers(self) -> _Trials:
        pinned = self.chosen._replace(pins=True)
        ways = {_PINNED: pinned, _SIDE_STREAM: pinned._replace(copies=True)}
        if any(ranks.all_gather(self._data.pin_memory)):
            del ways[_PINNED]
        for name, way in ways.items():
            if way.copies and not all(ranks.all_gather(self._options.may_move)):
                self._say(name, "an extension or the algorithm may expect its batch on the host")
                continue
            before, tried = self._best, (yield way)
            error = self._transfers.failure
            reason = ranks.first_of_all(failed(error) if error else None)
            is_kept = not reason and self._keep_if_faster(way, tried)
            self._say(name, reason or _gain(before, tried), is_kept)

    def _keep_if_faster(self, way: Way, pace: Pace) -> bool:
        if is_faster := self._best.total / pace.total >= _LEAST_SPEED_UP:
            self.chosen, self._best = way, pace
        return is_faster

    def _drop_what_has_failed(self) -> None:
        """This rank need not ask the others, as its batches stay the same."""
        with ranks.local_only():
            if self.chosen.workers and self._feeder and self._feeder.obstacle:
                self.chosen = Way()
                self._say(_WORKERS, f"from here on, since {self._feeder.obstacle}")
            elif self.chosen.pins and self._transfers.failure:
                self.chosen = Way(self.chosen.workers)
                self._say(_PINNED, f"from here on, since {failed(self._transfers.failure)}")

    def _say(self, name: str, verdict: str, is_chosen: bool = False) -> None:
        if ranks.is_main() and not self._source.options.quiet:
            print(f"Tuning {'chose' if is_chosen else 'left out'} {name}: {verdict}.")


def _why_no_workers(data: Any, source: Source) -> str | None:
    """What can be told without reading. The clock has no part in it, so a resume finds the same."""
    if not isinstance(data, DataLoader):
        return f"each worker would repeat the whole {printable(type(data).__name__)}"
    if data.num_workers:
        return f"the loader's own num_workers={data.num_workers} stands"
    if isinstance(data.dataset, IterableDataset):
        return "each worker would repeat the whole IterableDataset"
    if not isinstance(source, IndexedSource):
        return f"a {printable(type(data).__name__)} reads in a way of its own"
    if in_memory_fetcher(data):
        return "the examples are in memory already"
    if has_state(data.dataset) or has_state(data.collate_fn):
        return "the dataset or collate_fn has a state_dict, which would miss what workers do"
    for sampler in samplers_of(data):
        if not draws_only_at_start(sampler):
            name = printable(type(sampler).__name__)
            return f"workers would read its {name} ahead, which may change the order"
    return None


def _is_starved(pace: Pace) -> bool:
    return pace.wait >= max(_LEAST_SHARE * pace.total, _LEAST_WAIT_SECONDS)


def _gain(before: Pace, after: Pace) -> str:
    return f"{before.total / after.total:.2f} times as fast for each step"
