"""Scoring held-out data during the run."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar

from torch import nn

from stoker._algorithms.base import Algorithm, schedule_free_of, splitter_of
from stoker._algorithms.schedule_free import at_evaluation_point
from stoker._data.stream import DataStream, require_batches
from stoker._errors import InvalidValueError, warn
from stoker._loop.extension import TrainingExtension
from stoker._loop.triggers import Condition, SimpleExtension, conditions_of
from stoker._probing.refusals import UncheckableError
from stoker._scoring.scorer import (
    checked_metrics,
    parallelism_of,
    score,
    scorer_for,
    scoring_stream,
)
from stoker.doctor._sampling import peek
from stoker.extensions._windows import TrainingWindow


class Validation(SimpleExtension):
    """Scores held-out data during training.

    It logs `<name>/loss`, `<name>/<group>/<value>` for each diagnostic, and
    `<name>/metric/<metric>`. By default it runs after each epoch. It also scores the final weights,
    unless you pass `after_training=False`. It never runs twice at the same step.

    Args:
        data: Any iterable of batches that can be read more than once.
        name: The prefix of its keys. Give each dataset its own name.
        metrics: A dict of torchmetrics by name, or a `MetricCollection`.
        model: Another model to score, such as `EMA.module`.
        evaluator: Another evaluator to score with.
        **triggers: When to fire, as described under `SimpleExtension`.

    Example:
        ```python
        fit(algorithm, train, valid, epochs=9, extensions=[Validation(test_loader, "test")])
        ```
    """

    stage = "measure"
    default_triggers: ClassVar[dict[str, Any]] = {"after_epoch": True, "after_training": True}
    _closing_triggers = ("after_training",)
    per_process_state = _logs_custom_keys = False
    _resets_state = True

    def __init__(
        self,
        data: Iterable[Any],
        name: str = "valid",
        *,
        metrics: Any = None,
        model: nn.Module | None = None,
        evaluator: Callable[..., Any] | None = None,
        **triggers: Any,
    ) -> None:
        require_batches(data, "validation data")
        if not isinstance(name, str) or name in ("", "batch", "train", "time"):
            raise InvalidValueError(
                f"A Validation's name is the prefix of its keys, and {name!r} is not free for "
                "that. Choose another, such as 'valid' or 'train_eval'."
            )
        super().__init__(name=name, **triggers)
        self.data = data
        self._metrics = checked_metrics(metrics)
        self._model, self._evaluator = model, evaluator
        self._stream: DataStream | None = None
        self._scored_step: int | None = None
        self._borrowed: list[Condition] | None = None

    def _on_attach(self) -> None:
        """Without triggers of its own, it follows `validate_every`, in that loop only."""
        super()._on_attach()
        if conditions_of(self) == self._borrowed:
            self.set_conditions()
        self._borrowed = None
        triggers = {condition.trigger: condition.number for condition in conditions_of(self)}
        windows = [
            other for other in self.main_loop.extensions if isinstance(other, TrainingWindow)
        ]
        for window in windows:
            if self in window.followers and triggers == self.default_triggers:
                self._borrowed = conditions_of(self.set_conditions(every_n_batches=window.steps))

    def before_training(self) -> None:
        loop = self.main_loop
        names = [other.name for other in loop.extensions if isinstance(other, Validation)]
        if names.count(self.name) > 1:
            raise InvalidValueError(
                f"Two Validations are named {self.name!r}, so one would overwrite the other's "
                "scores. Name each: Validation(test_loader, name='test')."
            )
        scorer = scorer_for(loop.algorithm, self._model, self._evaluator)
        if type(scorer).evaluate_batch is Algorithm.evaluate_batch:
            scorer.evaluate_batch(None)  # This raises now, and not after a whole epoch.

    def before_epoch(self) -> None:
        if not self.main_loop.progress.step and self._scored_step is None:
            self._try_reading()

    def _try_reading(self) -> None:
        """It only warns, because the data may be written while the first epoch runs."""
        try:
            peek(self.data, 1)
        except UncheckableError:
            pass
        except Exception as error:
            # Data may fail here for want of its workers, or of training's call of set_epoch.
            dataset = getattr(self.data, "dataset", self.data)
            needs_more = getattr(self.data, "num_workers", 0) or hasattr(dataset, "set_epoch")
            if isinstance(error, OSError) or not needs_more:
                warn(
                    f"The validation data {self.name!r} cannot be read. Unless that changes, the "
                    f"run will fail when it is first scored: {type(error).__name__}: {error}"
                )

    def do(self, which_callback: str, *args: Any) -> None:
        loop = self.main_loop
        step = loop.progress.step
        if step == self._scored_step:
            return
        if not step and any(map(nn.parameter.is_lazy, loop.algorithm.model.parameters())):
            warn(
                f"{self.name} runs before the first step, so it initializes the model's lazy "
                "layers, from other random numbers than training would. Run one batch first."
            )
        scorer = scorer_for(loop.algorithm, self._model, self._evaluator)
        if self._stream is None:
            split = splitter_of(loop.algorithm)
            self._stream = scoring_stream(self.data, loop.shard, split, parallelism_of(scorer))
        # The algorithm's own `evaluating` does this, but another scorer may share its weights.
        optimizers = [] if scorer is loop.algorithm else schedule_free_of(loop.algorithm)
        with at_evaluation_point(optimizers):
            scores = score(scorer, self._stream, self._metrics)
        for key, value in scores.items():
            loop.log.current_row[f"{self.name}/{key}"] = value
        self._scored_step = step

    def state_dict(self) -> dict[str, Any]:
        return {"scored_step": self._scored_step}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._scored_step = state["scored_step"]

    def close(self) -> None:
        if self._stream:
            self._stream.close()
        self._stream = None


def has_scored(validation: Validation) -> bool:
    return Validation.state_dict(validation)["scored_step"] is not None


def scored_models(extensions: Iterable[TrainingExtension], key: str) -> list[nn.Module]:
    """The models that earn the score `key` in the trained one's place, as an EMA does."""
    validations = (each for each in extensions if isinstance(each, Validation))
    models = (each._model for each in validations if key.startswith(f"{each.name}/"))  # noqa: SLF001
    return [model for model in models if model is not None]
