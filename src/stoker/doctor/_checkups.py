"""The looks at the model during a run: when they are due, and what each one checks."""

import dataclasses
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from torch import Tensor

from stoker._parallel import ranks
from stoker._probing.refusals import UncheckableError
from stoker._run.findings import Finding
from stoker.doctor import _initial_weights as initial_weights
from stoker.doctor import _kept_batches as kept_batches
from stoker.doctor._catalog import UNCHECKED
from stoker.doctor._checks import periodic
from stoker.doctor._evidence import VALID_KEYS, Evidence, Occasion
from stoker.doctor._examine import folded, run_checks
from stoker.doctor._investigation import investigate
from stoker.doctor._model_index import ModelIndex
from stoker.doctor._moving_targets import need_not_fall
from stoker.doctor._notes import DoctorNotes
from stoker.doctor._patient import UNREAD, BuiltInCheck, TracedPatient
from stoker.doctor._report import Report
from stoker.doctor._reporter import Reporter
from stoker.doctor._sampling import can_peek_in_use
from stoker.doctor._subject import Run, Subject, peeked, probe
from stoker.doctor._trace import Trace
from stoker.doctor._withdrawals import disproved

_SETTLED_STEP = 4  # The steps before this one start workers and fill caches.
_CHECKUP_STEPS = (_SETTLED_STEP, 12, 50, 200, 800, 3200)  # Then at each multiple of the last.
_FIRST_TRACED_STEP, _MIN_STEPS_FOR_FINAL_TRACE = 50, 20
_TRACED = ("dead-units", "eval-mode", "not-learning")
_DECAYED_RATE = 0.3  # Below this share of the peak rate, tiny updates are expected.
_WORKER_START_SECONDS = 0.5


class Checkups:
    """All ranks call it in step. `flush` reads all finished rows."""

    def __init__(
        self,
        subject: Subject,
        run: Run,
        notes: DoctorNotes,
        reporter: Reporter,
        flush: Callable[[], None],
    ) -> None:
        self._subject, self._run, self._progress = subject, run, run.progress
        self._notes, self._reporter, self._flush = notes, reporter, flush
        self._wants = reporter.wants
        self._is_stream = not can_peek_in_use(subject.train)
        self._weight_sample: dict[Tensor, Tensor] = {}
        self._timed: tuple[int, float, float] | None = None
        if not (run.progress.step or notes.initial):
            notes.initial = initial_weights.moments(self._index())

    def next_due(self) -> int:
        """The next step before or after which it has work."""
        upcoming = self._upcoming()
        if self._is_stream and self._probes_at(upcoming):
            return max(self._progress.step + 1, upcoming - kept_batches.KEPT_STEPS + 1)
        return upcoming

    def before_batch(self, batch: Any) -> bool:
        """Whether the step should be traced."""
        done, upcoming = self._progress.step, self._upcoming()
        if self._is_after_score():
            self._look(batch, None, {}, "score")
        is_near = upcoming - done <= kept_batches.KEPT_STEPS and self._probes_at(upcoming)
        if self._is_stream and is_near and ranks.is_main():
            kept_batches.keep(self._notes.kept, batch)
        if done + 1 == _next_checkup(done) > _SETTLED_STEP and self._wants("lost-updates"):
            self._weight_sample = periodic.sample_narrow_weights(self._index())
        return done + 1 == upcoming and self._probes_at(upcoming) and any(map(self._wants, _TRACED))

    def after_batch(self, batch: Any, observed: Trace | None) -> None:
        step = self._progress.step
        if step == _next_checkup(step - 1):
            self._checkup(batch, observed, ending=False)
        elif step == self._last_step():
            self._checkup(batch, observed, ending=True)

    def conclude(self, last_batch: Any) -> None:
        step = self._progress.step
        if step > max(self._notes.last_checkup, _SETTLED_STEP):
            self._checkup(self._batch_at_end(last_batch), None, ending=True)
        if step >= _MIN_STEPS_FOR_FINAL_TRACE and self._subject.score_keys:
            batch = None  # The patient then peeks, but only if it is asked for a batch.
            if self._is_stream:
                batch = (self._notes.kept or [self._batch_at_end(last_batch)])[-1]
            self._look(batch, None, {}, "end", is_last=True)
        self._notes.kept = []

    def need_not_fall(self) -> bool:
        return need_not_fall(self._subject.algorithm, self._subject.train, self._notes.curve)

    def _not_learning(self, patient: TracedPatient) -> Finding | None:
        found = periodic.not_learning(patient, self._notes.curve, self._progress.step)
        return (
            dataclasses.replace(found, severity="note") if found and self.need_not_fall() else found
        )

    def _checkup(self, batch: Any, observed: Trace | None, *, ending: bool) -> None:
        step, sample, self._weight_sample = self._progress.step, self._weight_sample, {}
        self._notes.last_checkup = step
        checks: dict[str, BuiltInCheck] = {}
        if starved := self._starvation():
            checks["data-starved"] = lambda _: starved
        probes = step >= (_MIN_STEPS_FOR_FINAL_TRACE if ending else _FIRST_TRACED_STEP)
        if sample or probes:
            self._flush()
        rates = self._notes.rates
        warming = rates.is_warming_up
        if sample and not warming and rates.latest >= _DECAYED_RATE * rates.peak:
            checks["lost-updates"] = lambda p: periodic.lost_updates(p.index, sample)
        if probes:
            checks["dead-units"] = periodic.dead_units
            if not ending:
                checks["eval-mode"] = periodic.eval_mode
            if not warming and not self._index().is_adversarial:
                checks["not-learning"] = self._not_learning
        if ranks.world_size() > 1 and self._wants("replica-drift"):
            drift = periodic.replica_drift(self._index())
            checks = {"replica-drift": lambda _: drift} | checks
        is_last = ending or step == self._last_step()
        self._look(batch, observed, checks, "checkup" if probes else None, is_last=is_last)
        if not is_last:
            self._notes.kept = []

    def _look(
        self,
        batch: Any,
        observed: Trace | None,
        checks: dict[str, BuiltInCheck],
        occasion: Occasion | None,
        *,
        is_last: bool = False,
    ) -> None:
        """Make the checks, and on an occasion the experiments that a symptom calls for."""
        step, notes = self._progress.step, self._notes
        checks = {code: check for code, check in checks.items() if self._wants(code)}
        if not (checks or occasion or ranks.world_size() > 1):
            return
        if occasion:
            self._flush()
        reasons: dict[str, str] = {}

        def work(patient: TracedPatient) -> Report:
            report = run_checks(checks, patient)
            if not occasion:
                return report
            evidence = self._evidence(occasion, is_last)
            with suppress(UncheckableError):  # What cannot be checked again stands.
                reasons.update(disproved(patient, evidence, notes.reported, notes.blamed))
            tried = investigate(patient, evidence, notes, self._wants, self._reporter.say)
            findings = report.findings + tried.findings
            unchecked = report.unchecked | tried.unchecked
            return Report(folded(findings) if tried.findings else findings, unchecked)

        def on_main() -> tuple[Report, dict[str, str], list[str], list[str]]:
            report = probe(self._subject, self._progress, batch, observed, work)
            return report, reasons, notes.investigated, notes.blamed

        report, withdrawn, notes.investigated, notes.blamed = ranks.run_on_main(on_main)
        self._reporter.withdraw(withdrawn, step)
        if report.findings or (report.unchecked and self._wants(UNCHECKED)):
            self._flush()
            unchecked = {code: why for code, why in report.unchecked.items() if self._wants(code)}
            note = self._reporter.unchecked_note(unchecked)
            self._reporter.report([*report.findings, *note], step)

    def _evidence(self, occasion: Occasion, is_last: bool) -> Evidence:
        notes = self._notes
        known = {*self._subject.score_keys, *notes.scores}
        return Evidence(
            occasion,
            self._progress.step,
            is_last,
            notes.curve,
            notes.scores,
            next((key for key in VALID_KEYS if key in known), VALID_KEYS[0]),
            notes.rates,
            notes.initial,
            notes.kept,
            self.need_not_fall,
        )

    def _is_after_score(self) -> bool:
        """After 1, 2, 4, ... epochs. A stream waits for a checkup, which has batches kept."""
        epochs = self._progress.epochs_done
        if epochs < max(1, 2 * self._notes.scored_epochs) or not self._subject.score_keys:
            return False
        self._notes.scored_epochs = epochs
        return self._progress.step >= _FIRST_TRACED_STEP and not self._is_stream

    def _batch_at_end(self, last_batch: Any) -> Any:
        """A resumed run has no last batch, and must see the same."""
        choices = (peeked(self._subject, self._progress), last_batch, None)
        return next(choice for choice in choices if choice is not UNREAD)

    def _upcoming(self) -> int:
        done, last = self._progress.step, self._last_step()
        return min(_next_checkup(done), last) if last > done else _next_checkup(done)

    def _probes_at(self, step: int) -> bool:
        return step >= _FIRST_TRACED_STEP or step == self._last_step()

    def _last_step(self) -> int:
        """The step that will get the final checkup; 0 if that is not known beforehand."""
        total = self._progress.total_steps or 0
        return total if total >= _MIN_STEPS_FOR_FINAL_TRACE else 0

    def _starvation(self) -> Finding | None:
        profile, step = self._run.profile(), self._progress.step
        # Starting the workers for an epoch is no sign that they are too few.
        starts = self._progress.epochs_done if getattr(self._subject.train, "num_workers", 0) else 0
        now = (step, profile["read_data"] - _WORKER_START_SECONDS * starts, profile["training"])
        self._timed = since = self._timed or now
        return periodic.data_starved(step - since[0], now[1] - since[1], now[2] - since[2])

    def _index(self) -> ModelIndex:
        return ModelIndex(self._subject.algorithm)


def _next_checkup(step: int) -> int:
    period = _CHECKUP_STEPS[-1]
    return min(due for due in (*_CHECKUP_STEPS, (step // period + 1) * period) if due > step)
