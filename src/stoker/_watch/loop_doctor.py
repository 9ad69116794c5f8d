"""The doctor in a loop that the user wrote: it examines a recording of that loop's step."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping
from typing import Any

from torch.optim import Optimizer

from stoker._algorithms.hooks import HookHandle
from stoker._errors import NonFiniteError, warn
from stoker._log.history import reader_of
from stoker._parallel import ranks
from stoker._run.findings import Finding
from stoker._watch.loader_calls import LoaderCalls
from stoker._watch.loop_bugs import LoopChecks
from stoker._watch.recording.algorithm import RecordedStep
from stoker._watch.recording.learner import StepLearner
from stoker._watch.recording.linking import Recording
from stoker.doctor._catalog import UNCHECKED
from stoker.doctor._evidence import VALID_KEYS
from stoker.doctor._monitor import RunMonitor
from stoker.doctor._nonfinite import explain
from stoker.doctor._report import Report
from stoker.doctor._reporter import Wording
from stoker.doctor._subject import Run, Subject
from stoker.extensions import Doctor

# Another of the loop's losses may do what the recorded one leaves undone.
_ABOUT_ALL_LOSSES = ("no-gradient", "not-optimized", "degenerate-loss", "detached-term")
_THE_MODEL = "the model, the loss and the data"
_ROWS_AT_ONCE = 10_000
_SCORE_KEYS = frozenset(VALID_KEYS)
_UNDER_WATCH = Wording(
    f"To hide this, give `watch` `extensions=[Doctor(ignore=[{UNCHECKED!r}])]`.",
    "The loss is {loss}.",
    "To trace it, run the script under `stoker doctor`, with `--steps` past this step.",
)
_UNDER_STOKER_DOCTOR = _UNDER_WATCH._replace(
    how_to_hide="",
    nan_fix="Check this step's inputs, and each log, root or division that can meet a zero.",
)


class LoopDoctor(Doctor):
    """It takes the place of a `Doctor`, and has that one's settings.

    The first examination is made after the first backward pass, before any update. Its findings
    wait until the next steps have shown that the first one is typical.

    Attributes:
        records_all: record every step, so that any NaN can be traced. That is slow, and only
            `stoker doctor` does it.
    """

    records_all = False
    _last_row = 0
    main_process_only = True
    uses_rng = per_process_state = _logs_custom_keys = False

    @classmethod
    def like(cls, doctor: Doctor) -> "LoopDoctor":
        if isinstance(doctor, cls):
            return doctor
        own = (
            name
            for name in vars(Doctor)
            if not name.startswith("_") and callable(getattr(cls, name))
        )
        if dropped := [x for x in own if getattr(type(doctor), x) is not getattr(Doctor, x)]:
            warn(
                f"watch takes only the settings of a Doctor, and does not call "
                f"{type(doctor).__name__}'s own {', '.join(dropped)}. Move that code to a "
                "separate extension, or to a function in checks=."
            )
        made = cls()
        vars(made).update(doctor.__getstate__())
        return made

    def before_training(self) -> None:
        algorithm = self.main_loop.algorithm
        self._optimizers = list(algorithm.find_parts(Optimizer).values())
        loaders = LoaderCalls()
        self._learner = StepLearner(
            algorithm.model,
            self._optimizers,
            loaders,
            self._examine,
            functools.partial(self._safely, self._explain),
            records_all=self.records_all,
        )
        self._loop_checks = LoopChecks(algorithm.model, self._optimizers, self._report, loaders)
        self._first_report: Report | None = None
        self._score_keys: list[str] = []
        self._valid: Any = None
        self._is_resumed, self._last_row = False, 0
        self._notes.examined = True  # The monitor would examine a step that is not recorded yet.
        self._follow()
        self._hook = stack = HookHandle()
        stack.enter_context(self._loop_checks.attached())
        stack.enter_context(self._learner.attached())

    def on_resumption(self) -> None:
        """The notes may be older than the log, or missing."""
        self._is_resumed = bool(self._notes.last_checkup)
        self._notes.examined = True
        rows = reader_of(log := self.main_loop.log).finding_rows()
        standing = [found for found in log.findings if found in rows]  # A withdrawn one differs.
        self._notes.reported[:] = [(found.code, found.severity, found.step) for found in standing]
        self._safely(self._catch_up)

    def before_batch(self, batch: Any) -> None:
        learner, monitor, step = self._learner, self._monitor, self.main_loop.progress.step
        if monitor and not learner.is_learning:
            if step + 1 >= monitor.due:
                self._safely(self._meet_validation)
                self._safely(self._monitor.before_batch, learner.batch)  # type: ignore[union-attr]
            learner.want_batch(step + 2 >= self._monitor.due)  # type: ignore[union-attr]

    def after_batch(self, batch: Any) -> None:
        learner, progress = self._learner, self.main_loop.progress
        self._loop_checks.after_step(progress.step, progress.total_steps or None)
        if learner.is_learning:
            learner.end_step()
            if not learner.is_learning:
                self._safely(self._end_learning)
        if (monitor := self._monitor) and not learner.is_learning and progress.step >= monitor.due:
            self._safely(monitor.after_batch, learner.batch)

    def after_epoch(self) -> None:
        self._loop_checks.end_epoch()

    def on_row(self, step: int, row: dict[str, Any]) -> None:
        for key in row:
            if key in _SCORE_KEYS and key not in self._score_keys:
                self._score_keys.append(key)
        self._last_row = step
        super().on_row(step, row)

    def after_training(self) -> None:
        self._conclude()
        self._safely(self._meet_validation)
        if self._monitor:
            self._safely(self._monitor.conclude, self._learner.batch)

    def on_error(self, error: BaseException) -> None:
        if self._monitor and self._learner.is_learning:
            self._learner.learn_from_failure(error)
        self._conclude()

    def on_interrupt(self) -> None:
        self._conclude()

    def state_dict(self) -> dict[str, Any]:
        notes = dataclasses.replace(self._notes, kept=[])  # Batches are too large for the history.
        return notes.state_dict() | {"last_row": self._last_row}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._last_row = state["last_row"]

    def __getstate__(self) -> dict[str, Any]:
        return {k: v for k, v in super().__getstate__().items() if k in vars(Doctor())}

    def _catch_up(self) -> None:
        """Read the stored rows that the notes lack. The loop will deliver the current one."""
        reader, step = reader_of(self.main_loop.log), self.main_loop.progress.step
        assert self._monitor
        self._monitor.expect_data()
        for first in range(self._last_row + 1, step, _ROWS_AT_ONCE):
            points = reader.all_points(first, min(first + _ROWS_AT_ONCE, step) - 1)
            for at, row in itertools.groupby(sorted(points, key=_step_of), _step_of):
                self.on_row(at, {key: value for key, _, value in row})

    def _conclude(self) -> None:
        if not self._monitor:  # An earlier extension has ended the run in `before_training`.
            return
        if self._learner.is_learning:
            self._learner.finish()
            self._safely(self._end_learning)
        self._loop_checks.conclude()
        self._hook.remove()
        self._report(*self._monitor.unchecked_note(self._loop_checks.unchecked))

    def _follow(self) -> None:
        """Make a monitor for the loop as it is known now. What was seen so far is in the notes."""
        loop, learner, optimizers = self.main_loop, self._learner, self._optimizers
        shared = 1 if learner.has_several_losses else len(optimizers)
        learner.replay.parts = learner.parts
        self._notes.curve.need_not_fall |= learner.has_moving_targets
        algorithm = RecordedStep(
            loop.algorithm.model,
            learner.replay,
            optimizers[:shared],
            optimizers[shared:],
            schedulers=[x for x in self._loop_checks.schedulers if self._steps_each_step(x)],
            clip_norm=self._loop_checks.clip_norm,
            is_scaled=learner.is_scaled,
        )
        train = iter(()) if learner.loader is None else learner.loader
        subject = Subject(algorithm, train, self._valid, self._score_keys, [])
        wording = _UNDER_STOKER_DOCTOR if self.records_all else _UNDER_WATCH
        run = Run(loop.log, loop.progress, loop.flush, self._profile, loop.quiet, None, wording)
        self._monitor = RunMonitor(subject, run, self._suite, self._notes)

    def _examine(self) -> None:
        def examine() -> None:
            self._follow()
            assert self._monitor
            self._first_report = self._monitor.examine(self._learner.batch)

        if not self._is_resumed:
            self._safely(examine)

    def _end_learning(self) -> None:
        learner, report = self._learner, self._first_report or Report([])
        self._follow()
        assert self._monitor
        self._monitor.expect_data()
        if learner.has_several_losses:
            report.findings[:] = [x for x in report.findings if x.code not in _ABOUT_ALL_LOSSES]
        if obstacle := learner.replay.obstacle:
            later = f"{_THE_MODEL} after the first step"
            report.unchecked[later if self._first_report else _THE_MODEL] = obstacle
        elif self._first_report:  # Only now is it known how often the schedulers step.
            report.findings.extend(self._monitor.examine(learner.batch, ["bad-schedule"]).findings)
        self._monitor.report_examination(report, step=0)

    def _steps_each_step(self, scheduler: Any) -> bool:
        step = self.main_loop.progress.step
        return step > 2 and getattr(scheduler, "last_epoch", None) in (step - 1, step)

    def _explain(self, recording: Recording) -> None:
        """The update is still to come, so the weights are those that gave the NaN."""
        loop = self.main_loop
        if not self._notes.has_named_nan():
            step = RecordedStep(loop.algorithm.model, recording.replay, self._optimizers, [])
            error = NonFiniteError(
                "The loss or its gradient is NaN or inf.", loop.progress.step + 1, recording.batch
            )
            error.updater = step.updater
            self._report(explain(error, loop.log.run_dir, is_raised=False))

    def _meet_validation(self) -> None:
        """A loop shows its validation data only when it first validates."""
        learner = self._learner
        if self._valid is None and learner.loader is not None and not learner.replay.obstacle:
            self._valid = learner.loaders.validation_loader(learner.loader)
            if self._valid is not None:
                self._follow()
                assert self._monitor
                step = max(1, self.main_loop.progress.step)
                self._monitor.examine_validation(learner.batch, step)

    def _safely(self, work: Callable[..., None], *args: Any) -> None:
        if self._monitor:
            with ranks.local_only(), self._learner.as_recorded():
                self._monitor.safely(work, *args)

    def _report(self, *findings: Finding) -> None:
        if self._monitor:
            self._monitor.report(findings, max(1, self.main_loop.progress.step))

    def _profile(self) -> dict[str, float]:
        waited = self._learner.loaders.waited
        return {"read_data": waited, "training": self.main_loop.profile["training"] - waited}


def _step_of(point: tuple[str, int, Any]) -> int:
    return point[1]
