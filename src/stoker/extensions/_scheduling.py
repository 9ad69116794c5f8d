"""Changing settings during the run."""

from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

from stoker._algorithms import schedulers
from stoker._algorithms.gradient_descent import GradientDescent
from stoker._algorithms.optimizers import as_list
from stoker._errors import InvalidTypeError, InvalidValueError, MissingAttributeError, suggest
from stoker._loop.extension import TrainingExtension
from stoker._loop.triggers import SimpleExtension
from stoker._utils.stateful import has_state
from stoker.extensions._scores import Decider, Scores


class Schedule(TrainingExtension):
    """Sets a hyperparameter before each batch, as a function of the step.

    Args:
        target: An object, or a dict such as an optimizer's parameter group.
        attribute: The name of the attribute, or the key, to set. It must already exist.
        function: Maps the number of steps done so far to the new value.
        name: The extension's name, by default that of its class.

    Example:
        ```python
        Schedule(evaluator, "beta", lambda step: linear_rampup(step, 1000))
        ```
    """

    stage = "measure"
    leads_stage = True
    uses_rng = _logs_custom_keys = False

    def __init__(
        self,
        target: Any,
        attribute: str,
        function: Callable[[int], Any],
        *,
        name: str | None = None,
    ) -> None:
        super().__init__(name)
        is_dict = isinstance(target, MutableMapping)
        if not (attribute in target if is_dict else hasattr(target, attribute)):
            known = [key for key in map(str, target if is_dict else dir(target)) if key[:1] != "_"]
            raise MissingAttributeError(
                f"The {type(target).__name__} has no {attribute!r} to schedule, and setting a new "
                f"one would do nothing. {suggest(attribute, known)}"
            )
        if not callable(function):
            raise InvalidTypeError(
                "function must be a callable from the number of steps done to a value, not "
                f"{function!r}."
            )
        self._target, self._attribute, self._function = target, attribute, function
        self._batches_done = 0  # The step whose value the target has.

    def before_training(self) -> None:
        # The last step's value, which a validation before the next step would have seen.
        self._set(max(0, self.main_loop.progress.step - 1))

    def on_resumption(self) -> None:
        if self._batches_done >= self.main_loop.progress.step:  # The run has been rolled back.
            self.before_training()

    def before_batch(self, batch: Any) -> None:
        self._set(self.main_loop.progress.step)

    def _set(self, batches_done: int) -> None:
        with self._isolate_rng("before_batch"):
            value, self._batches_done = self._function(batches_done), batches_done
        if isinstance(self._target, MutableMapping):
            self._target[self._attribute] = value
        else:
            setattr(self._target, self._attribute, value)


class StepScheduler(Decider, SimpleExtension):
    """Steps a learning-rate scheduler after each epoch, or on other triggers.

    If the scheduler's `step` needs a count, as timm's does, it gets the number of epochs done. On a
    per-batch trigger it gets the number of updates instead.

    Args:
        scheduler: The learning-rate scheduler.
        key: A key of the log, such as `"valid/loss"`. The scheduler then steps once per new value
            of that key, and `ReduceLROnPlateau` is given the value.
        **triggers: When to fire, as described under `SimpleExtension`. Do not combine them with
            `key`.
    """

    per_process_state = _logs_custom_keys = False

    def __init__(self, scheduler: Any, key: str | None = None, **triggers: Any) -> None:
        if not hasattr(scheduler, "step") or hasattr(scheduler, "param_groups"):
            raise InvalidTypeError(
                f"StepScheduler takes a learning-rate scheduler, not a {type(scheduler).__name__}."
            )
        if schedulers.needs_score(scheduler) and key is None:
            raise InvalidValueError(
                f"{type(scheduler).__name__} needs a score: "
                "StepScheduler(scheduler, key='valid/loss')."
            )
        schedulers.require_known_arguments(scheduler)
        has_trigger = any(value for name, value in triggers.items() if name != "name")
        if key is not None and has_trigger:
            raise InvalidValueError(
                "With key=, the scheduler steps at each new score. Leave out the other triggers."
            )
        if key is None and not has_trigger:
            triggers = {"after_epoch": True} | triggers
        SimpleExtension.__init__(self, **triggers)
        self.scheduler = scheduler
        self._scores = Scores(key)

    def before_training(self) -> None:
        descents = self.main_loop.algorithm.find_parts(GradientDescent).values()
        if any(each is self.scheduler for d in descents for each in as_list(d.scheduler)):
            raise InvalidValueError(
                "This scheduler is also GradientDescent's, which steps it at every update. Give it "
                "to one of the two."
            )

    def do(self, which_callback: str, *args: Any) -> None:
        self._step(by_batch=which_callback.endswith("_batch"))

    def state_dict(self) -> dict[str, Any]:
        own = self.scheduler.state_dict() if has_state(self.scheduler) else None
        return {"scheduler": own, "seen_step": self._scores.seen_step}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state["scheduler"] is not None:
            self.scheduler.load_state_dict(state["scheduler"])
        self._scores.seen_step = state["seen_step"]

    def _on_attach(self) -> None:
        self._scores.seen_step = None  # The scheduler is the user's, and stays as it is.

    def _decide(self, score: float) -> None:
        self._step(by_batch=False, score=score)

    def _step(self, *, by_batch: bool, score: float | None = None) -> None:
        progress = self.main_loop.progress
        count = progress.epochs_done
        if by_batch or schedulers.counts_updates(self.scheduler):
            count = progress.step - progress.status["skipped_steps"]
        schedulers.step_scheduler(self.scheduler, count, score)
