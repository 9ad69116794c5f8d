"""Deciding when to save."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

from stoker._algorithms.base import schedule_free_of
from stoker._algorithms.schedule_free import at_evaluation_point
from stoker._checkpoint.cost import SaveOptions
from stoker._checkpoint.store import CheckpointStore
from stoker._checkpoint.weights import HELD_BEST
from stoker._errors import InvalidTypeError, InvalidValueError, require_count
from stoker._log.log import Log
from stoker._loop.controls import controls_of
from stoker._loop.main_loop import MainLoop
from stoker._loop.triggers import Condition, SimpleExtension, conditions_of
from stoker._parallel import ranks
from stoker._run.reader import LAST_STEP
from stoker._utils.modules import plain_state_dict
from stoker.extensions._best_weights import modules_by_extension, on_host
from stoker.extensions._scores import Best
from stoker.extensions._spacing import Spacing
from stoker.extensions._validation import scored_models

_AFTER_A_SCORE = ("after_batch", "after_epoch", "after_training")
_UNSAFE = ("before_batch", "on_row", "on_error")


class Checkpoint(SimpleExtension):
    """Saves checkpoints to the run's `run_dir`.

    By default it saves after each epoch, every ten minutes, on an interrupt and at the end. Your
    own triggers replace the first two. To turn off the last two, pass `on_interrupt=False` or
    `after_training=False`.

    With the default triggers and a `keep`, epochs after the first hundred are saved at most once
    per second. If a best score falls between two saves, its weights are stored in the following
    checkpoints.

    Args:
        keep: How many of the newest checkpoints to keep. `None` keeps all.
        best: A key of the log, such as `"valid/loss"`. Each new best score is saved, and the best
            checkpoint is kept too.
        mode: `"min"` if a lower score is better, or `"max"`. It is required unless `best` is a loss
            or an ELBO.
        keep_every: Also save at each multiple of this many steps, and never delete those
            checkpoints. A fork or a replay then repeats fewer steps than this number.
        background: If true, training waits only for a copy to host memory, and a thread writes the
            files.
        trainable_only: If true, frozen parameters are stored only as checksums. Your script must
            then build or load them again.
        **triggers: When to fire, as described under `SimpleExtension`.

    Example:
        ```python
        saving = Checkpoint(keep=2, best="valid/metric/accuracy", mode="max")
        fit(algorithm, train, valid, epochs=9, run_dir="runs/a", extensions=[saving])
        ```
    """

    stage = "save"
    default_triggers: ClassVar[dict[str, Any]] = {
        "after_epoch": True,
        "every_n_seconds": 600,
        "on_interrupt": True,
        "after_training": True,
    }
    _closing_triggers = ("on_interrupt", "after_training")
    uses_rng = per_process_state = _logs_custom_keys = False
    _resets_state = True

    _held_best: dict[str, Any] | None = None
    keep_every: int | None = None

    def __init__(
        self,
        keep: int | None = 3,
        best: str | None = None,
        mode: str | None = None,
        *,
        keep_every: int | None = None,
        background: bool = False,
        trainable_only: bool = False,
        **triggers: Any,
    ) -> None:
        self._options = SaveOptions(background, trainable_only)
        for option, value in self._options._asdict().items():
            if not isinstance(value, bool):
                raise InvalidTypeError(f"{option} must be True or False, not {value!r}.")
        self.keep = None if keep is None else require_count("keep", keep)
        self.keep_every = None if keep_every is None else require_count("keep_every", keep_every)
        self._best = None if best is None else Best(best, mode)
        super().__init__(**triggers)

    def set_conditions(self, **triggers: Any) -> Self:
        super().set_conditions(**triggers)
        self._spacing = None if any(triggers.values()) else Spacing()
        if self.keep_every:
            self.add_condition("after_batch", self._is_kept_step)
        return self.add_condition(_AFTER_A_SCORE, self._has_new_best) if self._best else self

    def _on_attach(self) -> None:
        super()._on_attach()
        controls_of(self.main_loop).persistence.configure(self._options)

    def before_training(self) -> None:
        loop = self.main_loop
        if loop.log.run_dir is None:
            raise InvalidValueError("Checkpoint needs a folder to save into: pass run_dir=...")
        if sum(isinstance(other, Checkpoint) for other in loop.extensions) > 1:
            raise InvalidValueError(
                "Two Checkpoints would delete each other's files. Give one all the triggers."
            )
        if unsafe := [c.callback for c in conditions_of(self) if c.callback in _UNSAFE]:
            raise InvalidValueError(
                f"A checkpoint cannot be taken in {unsafe[0]}, where a step may be half done. "
                "Use after_batch or every_n_batches."
            )
        ranks.run_on_main(CheckpointStore(loop.log.run_dir).require_renames)
        every = self.keep_every
        controls_of(loop).persistence.rewinder.keep(
            self.name, range(0, LAST_STEP, every) if every else ()
        )

    def before_epoch(self) -> None:
        if self._best and self.main_loop.progress.epochs_done:
            self._best.require_plausible(self.main_loop, self.name)

    def do(self, which_callback: str, *args: Any) -> None:
        progress, described = self.main_loop.progress, self._describe_best()
        if described.get("step") == progress.step:
            self._held_best = None
        if self._spacing:
            self._spacing.note(progress)
        # This checks that a save is possible now. A subclass of the loop may have a helper of its
        # own under this name.
        MainLoop.save_checkpoint(self.main_loop, self.keep)
        persistence = controls_of(self.main_loop).persistence
        persistence.request_save(self.keep, described)
        persistence.save()

    def state_dict(self) -> dict[str, Any]:
        held = {HELD_BEST: self._held_best} if self._held_best else {}
        return {"best": self._best and self._best.state_dict(), **held}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._held_best = None
        if self._best and state["best"] and self._best.load_state_dict(state["best"]):
            self._held_best = state.get(HELD_BEST)

    def after_last_checkpoint(self) -> None:
        if self._best:
            self._best.require_plausible(self.main_loop, self.name, finished=True)

    def _is_kept_step(self, log: Log) -> bool:
        return bool(self.keep_every) and not log.status["iterations_done"] % (self.keep_every or 1)

    def _has_new_best(self, log: Log) -> bool:
        best, loop = self._best, self.main_loop
        if not (best and (score := best.take(loop)) is not None and best.offer(score, loop)):
            return False
        if not self._is_too_soon():
            return True
        # Copying the weights takes a small part of the time that capturing the whole run does.
        modules = {"model": loop.algorithm.model, **modules_by_extension(loop.extensions)}
        with at_evaluation_point(schedule_free_of(loop.algorithm)):
            weights = {name: on_host(plain_state_dict(module)) for name, module in modules.items()}
        self._held_best = {"best": self._describe_best(), "weights": weights}
        return False

    def _condition_holds(self, condition: Condition) -> bool:
        is_spaced = condition.trigger == "after_epoch" and self._is_too_soon()
        return not is_spaced and super()._condition_holds(condition)

    def _is_too_soon(self) -> bool:
        spacing = self._spacing if self.keep else None
        return bool(spacing and spacing.is_too_soon(self.main_loop.progress))

    def _describe_best(self) -> dict[str, Any]:
        best, extensions = self._best, self.main_loop.extensions
        if not best or best.step is None:
            return {}
        described = {"key": best.key, "mode": best.mode, "value": best.value, "step": best.step}
        for model in scored_models(extensions, best.key):
            for name, module in modules_by_extension(extensions).items():
                if module is model:
                    described["source"] = name
        return described
