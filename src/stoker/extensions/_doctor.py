"""The doctor as an extension."""

import functools
from collections.abc import Iterable, Mapping
from typing import Any, TypeGuard

from stoker._algorithms.hooks import HookHandle
from stoker._loop.controls import controls_of
from stoker._loop.extension import TrainingExtension
from stoker._loop.triggers import conditions_of
from stoker.doctor._examine import CheckSuite
from stoker.doctor._monitor import RunMonitor
from stoker.doctor._notes import DoctorNotes
from stoker.doctor._patient import UNREAD, Check
from stoker.doctor._subject import Run, Subject
from stoker.extensions._scheduling import StepScheduler
from stoker.extensions._validation import Validation


class Doctor(TrainingExtension):
    """Examines the run before its first step, and watches it during training.

    Findings are printed, and recorded in `log.findings`. They never stop or change the run.

    Args:
        thorough: If true, also scan the data and run a few hundred trial steps before training.
        ignore: The codes of findings not to report.
        checks: Your own checks. Each is a function that takes a `Patient` and yields `Finding`s.
        name: The extension's name, by default that of its class.

    Example:
        ```python
        fit(algorithm, train, valid, epochs=9, extensions=[Doctor(ignore=["overfitting"])])
        ```
    """

    uses_rng = per_process_state = _logs_custom_keys = False

    def __init__(
        self,
        thorough: bool = False,
        ignore: Iterable[str] = (),
        *,
        checks: Iterable[Check] = (),
        name: str | None = None,
    ) -> None:
        super().__init__(name)
        self._suite = CheckSuite(thorough, ignore, checks)
        self._notes = DoctorNotes()
        self._monitor: RunMonitor | None = None
        self._hook = HookHandle()
        self._last_batch: Any = UNREAD

    def _on_attach(self) -> None:
        self._notes = DoctorNotes()

    def before_training(self) -> None:
        loop = self.main_loop
        validations = [other for other in loop.extensions if isinstance(other, Validation)]
        # Another set may be the training data again, or from another distribution on purpose.
        valid = next((other.data for other in validations if other.name == "valid"), None)
        score_keys = [f"{validation.name}/loss" for validation in validations]
        schedulers = [other.scheduler for other in loop.extensions if _steps_each_epoch(other)]
        subject = Subject(loop.algorithm, loop.data, valid, score_keys, schedulers)
        run = Run(
            loop.log,
            loop.progress,
            loop.flush,
            lambda: loop.profile,
            loop.quiet,
            loop.around_next_step,
            examples=controls_of(loop).examples,
        )
        monitor = self._monitor = RunMonitor(subject, run, self._suite, self._notes)
        explain = functools.partial(monitor.safely, monitor.explain)
        self._hook = loop.algorithm.register_nonfinite_hook(explain)
        monitor.safely(monitor.before_training)

    def before_epoch(self) -> None:
        if self._monitor:
            self._monitor.due = 0  # A stream's first epoch may have told the run's length.

    def on_resumption(self) -> None:
        if self._monitor:
            self._monitor.due = 0  # The run may have gone back to an earlier step.

    def before_batch(self, batch: Any) -> None:
        self._last_batch = batch
        if (monitor := self._monitor) and self.main_loop.progress.step + 1 >= monitor.due:
            monitor.safely(monitor.before_batch, batch)

    def after_batch(self, batch: Any) -> None:
        if monitor := self._monitor:
            monitor.follow_loss()
            if self.main_loop.progress.step >= monitor.due:
                monitor.safely(monitor.after_batch, batch)

    def on_row(self, step: int, row: dict[str, Any]) -> None:
        if monitor := self._monitor:
            monitor.safely(monitor.read_row, step, row)

    def after_training(self) -> None:
        if monitor := self._monitor:
            monitor.safely(monitor.conclude, self._last_batch)

    def close(self) -> None:
        self._hook.remove()
        self._monitor, self._last_batch = None, UNREAD

    def state_dict(self) -> dict[str, Any]:
        return self._notes.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._notes.load_state_dict(state)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_monitor": None, "_hook": HookHandle()}


def _steps_each_epoch(extension: TrainingExtension) -> TypeGuard[StepScheduler]:
    if not isinstance(extension, StepScheduler) or len(conditions_of(extension)) != 1:
        return False
    (when,) = conditions_of(extension)
    return when.callback == "after_epoch" and when.number in (None, 1) and when.predicate is None
