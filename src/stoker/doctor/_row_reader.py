"""Following the log's rows: the training loss, the rate and the validation scores."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sized
from typing import Any

from stoker._data.source import count_batches
from stoker._run.findings import Finding
from stoker._utils import trees
from stoker.doctor._checks.curves import BLOCK, Rates, Verdict, overfitting
from stoker.doctor._moving_targets import names_a_reward
from stoker.doctor._notes import DoctorNotes
from stoker.doctor._reporter import Reporter

_MAX_SCORES, _NEWEST_SCORES = 200, 4  # Beyond the limit, all but the newest are thinned out.
_SMALL_BATCH = 16


class RowReader:
    """Rows arrive whenever the loop flushes, so it never looks at the model."""

    def __init__(
        self,
        notes: DoctorNotes,
        reporter: Reporter,
        score_keys: list[str],
        need_not_fall: Callable[[], bool],
        explain_spike: Callable[[Finding], Finding],
    ) -> None:
        self._explain_spike = explain_spike
        self._notes, self._curve, self._reporter = notes, notes.curve, reporter
        self._score_keys, self._need_not_fall = score_keys, need_not_fall
        self._ends_short = False

    def expect(self, data: Any) -> None:
        """Allow for the noise that this training data's batches bring."""
        size = getattr(data, "batch_size", None)
        if type(data) in (list, tuple) and data:
            size = trees.count_examples(data[0])
        self._curve.few_examples = isinstance(size, int) and size < _SMALL_BATCH
        self._ends_short = _may_end_short(data)

    def read(self, step: int, row: dict[str, Any]) -> None:
        if step == 1:
            rate = row.get("batch/lr", 0.0)
            self._notes.rates = Rates(rate, rate, rate, rate, last_alive=1)
        if step % BLOCK == 1 or "train/loss" in row:  # Searching every row's keys would be slow.
            self._curve.need_not_fall = self._curve.need_not_fall or names_a_reward(row)
        if (loss := row.get("batch/loss")) is not None and "batch/skipped" not in row:
            if not math.isfinite(loss):
                self._reporter.report_untraced_nan(loss, step)
            # An epoch's last batch may be a few examples, and its loss anything.
            elif not (self._ends_short and "train/loss" in row):
                self._curve.block.append((step, loss))
                if len(self._curve.block) == BLOCK:
                    self._notes.rates = self._notes.rates.after(step, row.get("batch/lr", 0.0))
                    self._report(self._curve.close_block())
        if self._notes.suspects.kept:
            self._notes.suspects.drop_judged(step, self._curve)
        self.read_scores(step, row)

    def read_scores(self, step: int, row: Mapping[str, Any]) -> None:
        """A row may come twice."""
        for name in self._score_keys:
            if name in row and step not in [at for at, *_ in self._notes.scores.get(name, [])[-1:]]:
                self._read_score(name, step, row)

    def conclude(self) -> None:
        self._report(self._curve.conclude())

    def _read_score(self, name: str, step: int, row: Mapping[str, Any]) -> None:
        recent = self._curve.baseline[-BLOCK:]
        trained = row.get("train/loss", sum(recent) / len(recent) if recent else math.nan)
        if isinstance(row[name], str) or not math.isfinite(row[name] + trained):
            return
        accuracy = row.get(f"{name.removesuffix('loss')}metric/accuracy", math.nan)
        scores = self._notes.scores.setdefault(name, [])
        scores.append((step, row[name], accuracy, trained))
        if len(scores) > _MAX_SCORES:
            del scores[1:-_NEWEST_SCORES:2]
        if self._reporter.wants("overfitting"):
            self._report(overfitting(name, scores, self._curve.start or trained), step)

    def _report(self, verdict: Verdict | None, step: int = 0) -> None:
        if verdict and self._reporter.wants(verdict.found.code):
            found = self._explain_spike(verdict.found) if verdict.blames_a_batch else verdict.found
            severity = "note" if self._need_not_fall() else found.severity
            self._reporter.report([dataclasses.replace(found, severity=severity)], step)


def _may_end_short(data: Any) -> bool:
    """Whether an epoch's last batch may be less than half the size of the others."""
    if type(data) in (list, tuple):
        return bool(data) and 2 * trees.count_examples(data[-1]) < trees.count_examples(data[0])
    size = getattr(data, "batch_size", None)
    if size and count_batches(data) and isinstance(getattr(data, "dataset", None), Sized):
        return count_batches(data) != 1 and 0 < len(data.dataset) % size < size / 2
    return True
