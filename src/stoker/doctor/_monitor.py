"""Following a run: the first examination, then the rows, the checkups and any failed step."""

import itertools
import math
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from torch import nn

from stoker._algorithms.batch_group import batches_in
from stoker._errors import NonFiniteError
from stoker._log.history import reader_of
from stoker._parallel import ranks
from stoker._probing.refusals import NOT_SAFE
from stoker._run.findings import SEVERITIES
from stoker.doctor._checks import data
from stoker.doctor._checks.curves import BLOCK
from stoker.doctor._checkups import Checkups
from stoker.doctor._examine import CheckSuite
from stoker.doctor._model_index import ModelIndex
from stoker.doctor._notes import DoctorNotes
from stoker.doctor._patient import UNREAD, TracedPatient
from stoker.doctor._real_step import RealStepTracer, real_step_tracer
from stoker.doctor._report import Report
from stoker.doctor._reporter import Reporter
from stoker.doctor._row_reader import RowReader
from stoker.doctor._sampling import labels_of
from stoker.doctor._subject import Run, Subject, peeked, probe
from stoker.doctor._trace import Trace

_MAX_REPLAYS = 3
_MAX_LABEL_BATCHES, _LABELS_PER_BATCH, _LABEL_CHECK_PERIOD = 512, 32, 8


class _Flush:
    """Reads all earlier rows, so that the order of findings does not depend on timing.

    A method of the monitor would put it in a cycle with its parts, which would keep the model.
    """

    def __init__(self, flush: Callable[[], None]) -> None:
        self._flush = flush
        self.error: Exception | None = None

    def __call__(self) -> None:
        try:
            self._flush()
        except Exception as error:
            self.error = error
            raise


class RunMonitor:
    """Follows one call of `run()`. All ranks run it in step; only the main one probes and prints.

    Attributes:
        due: the next step before and after which there is work.
        report: it records and prints findings, unless they are ignored, repeated or explained.
        unchecked_note: it makes the note on checks that could not be made, if there are any.
    """

    def __init__(self, subject: Subject, run: Run, suite: CheckSuite, notes: DoctorNotes) -> None:
        self._subject, self._run, self._suite = subject, run, suite
        self._progress, self._notes = run.progress, notes
        self._flush = _Flush(run.flush)
        reporter = Reporter(run.log, notes, suite.ignored, run.quiet, run.wording)
        self.report, self.unchecked_note = reporter.report, reporter.unchecked_note
        self._checkups = Checkups(subject, run, notes, reporter, self._flush)
        self._wants = reporter.wants
        self._rows = RowReader(
            notes,
            reporter,
            subject.score_keys,
            self._checkups.need_not_fall,
            lambda found: notes.suspects.explain(found, run.log) if run.examples else found,
        )
        self.due = 0
        self._observed: Trace | None = None
        self._postponed: dict[str, str] = {}  # These checks wait for a real step, with the reason.

    def safely(self, work: Callable[..., None], *args: Any) -> None:
        """Log the doctor's own exceptions. Re-raise one that came from its flush of the rows."""
        try:
            work(*args)
        except Exception as error:
            if error is self._flush.error:
                raise
            reason = f"watching it failed with {type(error).__name__}: {error}"
            self.report(self.unchecked_note({"the run": reason}), self._progress.step)

    def expect_data(self) -> None:
        self._rows.expect(self._subject.train)

    def before_training(self) -> None:
        self.expect_data()
        # Scanning the data is safe only while no epoch is under way.
        scans = self._suite.thorough and not (self._progress.step or self._notes.examined)
        scans = scans and not self._is_lazy()
        if scans and ranks.run_on_main(lambda: peeked(self._subject, self._progress) is not UNREAD):
            self._examine(UNREAD)

    def before_batch(self, batch: Any) -> None:
        done, notes = self._progress.step, self._notes
        is_first = done <= 1 and not (notes.examined or self._postponed)
        if is_first and (done or not self._is_lazy()):
            self._examine(batch)
        for each in batches_in(batch):
            if notes.labels is not None and each is not None:
                self._follow_labels(notes.labels, each)
        self.due = self._checkups.next_due() if notes.labels is None and done else done + 1
        is_traced = self._checkups.before_batch(batch)
        if (is_traced or self._postponed) and self._run.around_next_step and ranks.is_main():
            # A finding on this rank alone would part the ranks. A dry run takes the trace's place.
            with suppress(Exception):
                algorithm = self._subject.algorithm
                if tracer := real_step_tracer(algorithm, backward=bool(self._postponed)):
                    self._run.around_next_step(self._observing(tracer, batch))

    def after_batch(self, batch: Any) -> None:
        if self._postponed:
            self._finish_examination(batch, self._progress.step)
        observed, self._observed = self._observed, None
        if observed and self._progress.step_was_skipped and not observed.losses:
            observed = None  # The algorithm did not get the batch.
        self._checkups.after_batch(batch, observed)

    def follow_loss(self) -> None:
        """After every step: keep its batch, if it may turn out to be a spike."""
        examples, suspects, step = self._run.examples, self._notes.suspects, self._progress.step
        loss = examples.losses.loss() if examples else None
        if examples and loss is not None and math.isfinite(loss) and suspects.note(step, loss):
            # A finding on this rank alone would part the ranks.
            with suppress(Exception):
                if self._wants("loss-spike") and examples.has_any():
                    suspects.keep(step, loss, examples, saves=bool(self._run.log.run_dir))
        if not step % BLOCK:
            suspects.renew_limit()

    def conclude(self, last_batch: Any) -> None:
        self._flush()
        # The last row is delivered only after this, and its score is needed now.
        self._rows.read_scores(self._progress.step, self._run.log.current_row)
        self._checkups.conclude(last_batch)
        self._rows.conclude()

    def read_row(self, step: int, row: dict[str, Any]) -> None:
        self._rows.read(step, row)

    def explain(self, error: NonFiniteError) -> None:
        """Replay a failed step, and report where its NaN came from."""
        from stoker.doctor._nonfinite import explain

        raises = error.updater.on_nonfinite == "raise"
        if self._notes.replays >= _MAX_REPLAYS and not raises:
            return
        self._notes.replays += 1
        self._flush()
        if raises:
            self._rows.conclude()
        try:
            log = self._run.log
            folder = None if reader_of(log).has_lost_folder() else log.run_dir
            own = [explain(error, folder, self._run.examples)]
        except Exception as failure:
            own = self.unchecked_note(
                {"the step with NaN or inf": f"its replay failed with {failure!r}"}
            )
        of_all_ranks = itertools.chain(*ranks.all_gather(own))
        found = min(of_all_ranks, key=lambda finding: SEVERITIES.index(finding.severity))
        if raises and found.code not in self._suite.ignored:
            error.args = (f"{error}\n\n{found.code}: {found.message}\nFix: {found.fix}",)
            self._run.log.add_finding(found)
        else:
            self.report([found])

    def _examine(self, batch: Any) -> None:
        self._notes.examined = True
        report = self.examine(batch)
        if self.report_examination(report, self._progress.step, postpones=True):
            self._postponed, self._notes.examined = report.unchecked, False

    def examine(self, batch: Any, only: Container[str] | None = None) -> Report:
        """Make the checks that belong before the first step, and report nothing yet."""
        return self._probe(batch, lambda patient: self._suite.run(patient, only))

    def examine_validation(self, batch: Any, step: int) -> None:
        """Make those of the first checks that need the validation data, which has come late."""
        report = self._probe(batch, self._suite.run_on_validation)
        self.report([*report.findings, *self.unchecked_note(report.unchecked)], step)

    def report_examination(self, report: Report, step: int, *, postpones: bool = False) -> bool:
        """With `postpones`, the result is whether some checks must wait for a real step."""
        if "unshuffled-data" in report.unchecked and ranks.world_size() == 1:
            del report.unchecked["unshuffled-data"]  # The real batches will tell.
            self._notes.labels = []
        if not self._progress.total_steps:
            report.unchecked.pop("bad-schedule", None)  # An endless run outlasts any schedule.
        # A run that resumes before the postponed checks is examined again.
        earlier = {code for code, _, _ in self._notes.reported}
        self.report([x for x in report.findings if x.code not in earlier], step)
        if postpones and any(why.startswith(NOT_SAFE) for why in report.unchecked.values()):
            return True
        self.report(self.unchecked_note(report.unchecked), step)
        return False

    def _finish_examination(self, batch: Any, step: int) -> None:
        """Where a dry run was not safe, the first real step's trace takes its place."""
        postponed, self._postponed, self._notes.examined = self._postponed, {}, True
        unsafe = {name for name, reason in postponed.items() if reason.startswith(NOT_SAFE)}
        report = self.examine(batch, only=unsafe)
        unchecked = {name: why for name, why in postponed.items() if name not in unsafe}
        self.report([*report.findings, *self.unchecked_note(unchecked | report.unchecked)], step)

    @contextmanager
    def _observing(self, tracer: RealStepTracer, batch: Any) -> Iterator[None]:
        self._observed = tracer.trace
        try:
            with tracer.around(batch):
                yield
        except Exception:
            if self._postponed and ranks.world_size() == 1:  # Other ranks would never join in.
                self.safely(self._finish_examination, batch, self._progress.step + 1)
            raise

    def _probe(self, batch: Any, work: Callable[[TracedPatient], Report]) -> Report:
        observed, self._observed = self._observed, None
        subject, progress = self._subject, self._progress
        return ranks.run_on_main(lambda: probe(subject, progress, batch, observed, work))

    def _follow_labels(self, labels: list[list[int]], batch: Any) -> None:
        own, found = labels_of(batch), None
        if own is not None:
            labels.append(own[:: 1 + len(own) // _LABELS_PER_BATCH].tolist())
            found = None if len(labels) % _LABEL_CHECK_PERIOD else data.sorted_labels(labels)
        if found:
            self._flush()
            self.report([found], self._progress.step)
        if found or own is None or len(labels) >= _MAX_LABEL_BATCHES:
            self._notes.labels = None

    def _is_lazy(self) -> bool:
        return any(map(nn.parameter.is_lazy, ModelIndex(self._subject.algorithm).parameter_names))
