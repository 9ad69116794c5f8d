"""Bringing each step's values to the log, many steps at a time, and their means over the epoch."""

import collections
import itertools
import math
import threading
from collections.abc import Iterator
from typing import Any

from stoker._algorithms.step import StepResult
from stoker._algorithms.step_runner import SKIPPED
from stoker._diagnostics.deferred import Deferred, OnHost, is_unread, work_out
from stoker._diagnostics.diagnostic import INFO, leaves_of, mean_of, media_of, weight_of
from stoker._parallel import ranks
from stoker._run.writer import Row, RunWriter
from stoker._utils.devices import to_floats

_FLUSH_SECONDS = 0.5
_FLUSH_STEPS = 500

# One step's values by key, each with its weight in the epoch's mean.
_Values = dict[str, tuple[Any, Any]]


# A step whose numbers may still be on the device: its number, its values, a deferred diagnostic
# that has more of them, and its scalars.
_Waiting = tuple[int, _Values, Deferred | None, dict[str, Any]]


class Recorder:
    """Values wait as tensors, because asking a GPU for one makes the host wait for the GPU.

    Means are added up from the same floats in the same order however the steps are grouped, so
    they do not depend on when a transfer happens.

    Attributes:
        sums: for each key, the weighted sum of its values since the last reset, and their weight.
        delivered: the last step whose row `flush` has given out.
    """

    def __init__(self, writer: RunWriter) -> None:
        self._writer, self._progress = writer, writer.progress
        self._waiting: collections.deque[_Waiting] = collections.deque()
        self.sums: dict[str, tuple[float, float]] = {}
        self.delivered = -1
        self.reset(distributed=False)
        writer.collect = self._collect

    def reset(self, *, distributed: bool) -> None:
        """Before a run: drop what a failed one left waiting."""
        self._distributed, self._thread = distributed, threading.get_ident()
        self._waiting.clear()
        self._flushed_at: tuple[int, float] | None = None

    def add(self, step: int, result: StepResult) -> None:
        loss, diagnostic, weight, scalars, _ = result
        if type(diagnostic) is OnHost:
            return self._waiting.append((step, diagnostic.numbers, None, scalars))
        # Without a weight the loss is a built-in evaluator's, which nothing else can change.
        values: _Values = {"loss": (loss if weight is None else loss.detach().clone(), weight)}
        deferred: Any = diagnostic if is_unread(diagnostic) else None
        if deferred is None and weight is not None:
            for group, name, leaf in leaves_of(diagnostic):
                values[f"{group}/{name}"] = (mean_of(leaf), weight_of(group, leaf, weight))
            for (group, name), value in media_of(diagnostic).items():
                self._writer.log(step, {f"batch/{group}/{name}": value})
        self._waiting.append((step, values, deferred, scalars))

    def add_skipped(self, step: int) -> None:
        """A step whose batch the algorithm did not get, so that it has no loss."""
        self._waiting.append((step, {}, None, {SKIPPED: 1}))

    def is_flush_due(self) -> bool:
        step, seconds = self._progress.step, self._progress.seconds
        self._flushed_at = self._flushed_at or (step, seconds)
        steps = step - self._flushed_at[0]
        return steps > 0 and (
            steps >= _FLUSH_STEPS or seconds - self._flushed_at[1] >= _FLUSH_SECONDS
        )

    def next_flush(self) -> tuple[int, float]:
        """The step and the running time at which a flush that is made now has its successor."""
        return self._progress.step + _FLUSH_STEPS, self._progress.elapsed() + _FLUSH_SECONDS

    def flush(self, *, final: bool = False, through: float = math.inf) -> Iterator[tuple[int, Row]]:
        """Write the rows so far, and give each finished one once; with `final`, all of them.

        Rows after `through` stay open, for values that have yet to arrive.
        """
        self._merge()
        with self._writer.lock:
            rows, step = self._writer.flush(), self._progress.step
            while rows and rows[-1][0] > through:
                late, row = rows.pop()
                self._writer.row(late).update(row)
        self._flushed_at = (step, self._progress.seconds)
        if final:
            rows.append((step, dict(self._writer.row(step))))
        for step, row in rows:
            if step > self.delivered:
                self.delivered = step
                if row:
                    yield step, row

    def means(self) -> dict[str, float]:
        """As of the last transfer."""
        return {f"train/{key}": total / weight for key, (total, weight) in list(self.sums.items())}

    def write_means(self, *, reset: bool) -> None:
        """Put the `train/*` means into the current row."""
        self._merge()
        self._writer.log(self._progress.step, self.means())
        if reset:
            self.sums = {}

    def _collect(self) -> bool:
        """Fill in the waiting rows. Ranks cannot merge theirs here, as only one may be asking.

        Only training's own thread reads from an accelerator: on MPS, two abort the process.
        """
        with self._writer.lock:
            waiting = list(self._waiting)
            if threading.get_ident() != self._thread and not all(map(_is_on_host, waiting)):
                return False
            if self._distributed:
                for step, values in _on_host(waiting[-1:]):
                    own = {f"batch/{key}": value for key, (value, _) in values.items()}
                    self._writer.row(step).update(own)
            elif waiting:
                self.enter(_on_host(self._take(len(waiting))))
        return True

    def _merge(self) -> None:
        """`_collect`, on all ranks together."""
        if not self._distributed:
            self._collect()
            return
        by_step = collections.defaultdict(list)
        own = _on_host(self._take(len(self._waiting)))
        for step, values in itertools.chain(*ranks.all_gather(own)):
            by_step[step].append(values)
        with self._writer.lock:
            self.enter([(step, merged(by_step[step])) for step in sorted(by_step)])

    def _take(self, count: int) -> list[_Waiting]:
        """Item by item, because training may add one while the writer's thread is here."""
        return [self._waiting.popleft() for _ in range(count)]

    def enter(self, steps: list[tuple[int, _Values]]) -> None:
        """Put numbers that are on the host into the rows and the means. Hold the writer's lock."""
        sums = self.sums
        for step, values in steps:
            row = self._writer.row(step)
            undone = SKIPPED in values and not math.isfinite(values.get("loss", (0,))[0])
            for key, (value, weight) in values.items():
                row[f"batch/{key}"] = value
                if weight and not undone:
                    total, counted = sums.get(key, (0.0, 0.0))
                    sums[key] = (total + value * weight, counted + weight)


def _is_on_host(waiting: _Waiting) -> bool:
    """A deferred diagnostic is where its loss is."""
    _, values, _, scalars = waiting
    numbers = itertools.chain(*values.values(), scalars.values())
    return all(getattr(number, "is_cpu", True) for number in numbers)


def _on_host(waiting: list[_Waiting]) -> list[tuple[int, _Values]]:
    numbers: list[Any] = []
    for _, values, _, scalars in waiting:
        numbers += itertools.chain(*values.values(), scalars.values())
    floats = iter(to_floats(numbers))
    reports = iter(work_out([deferred for _, _, deferred, _ in waiting if deferred is not None]))
    steps = []
    for step, values, deferred, scalars in waiting:
        own = {key: (next(floats), next(floats)) for key in values}
        if deferred is not None:
            keys, (*means, count) = next(reports)
            if own["loss"][1] is None:
                own["loss"] = (own["loss"][0], count)
            own |= {key: (mean, count) for key, mean in zip(keys, means, strict=True)}
        steps.append((step, own | {key: (next(floats), 0) for key in scalars}))
    return steps


def merged(reports: list[_Values]) -> _Values:
    """One step's values from all ranks as one."""
    merged: _Values = {}
    for key in dict.fromkeys(itertools.chain(*reports)):
        pairs = [report[key] for report in reports if key in report]
        weight = sum(weight for _, weight in pairs)
        value = sum(v * w for v, w in pairs if w) / weight if weight else pairs[0][0]
        once = key.startswith(f"{INFO}/") and all(w == 1 for _, w in pairs)
        merged[key] = (value, 1 if once else weight)
    return merged
