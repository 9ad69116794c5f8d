"""A callback that brings `stoker.watch` to Hugging Face's `Trainer`."""

import atexit
import dataclasses
import inspect
import numbers
import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from stoker._compat.trainer import phases_of
from stoker._errors import InvalidStateError, MissingExtraError
from stoker._watch.patches import intercepting
from stoker.integrations._callback import WatchingCallback, as_scores

try:
    from transformers import Trainer, TrainerCallback
except ImportError as missing:
    raise MissingExtraError(
        "Stoker's callback for Trainer needs the package 'transformers', with 'accelerate': "
        "pip install transformers accelerate."
    ) from missing

__all__ = ["StokerCallback"]

_TIMES = ("_runtime", "_per_second", "_preparation_time")


class StokerCallback(WatchingCallback, TrainerCallback):  # type: ignore[misc]
    """A Hugging Face callback that logs and diagnoses `trainer.train` with `stoker.watch`.

    It records each step's loss, whatever the `Trainer` logs, and the doctor's findings.

    Args:
        run_dir: The folder to write the run's history to. With `None`, the log stays in memory.
        config: Your hyperparameters, to be stored with the run. By default, these are
            the `TrainingArguments` that differ from their defaults.
        doctor: Pass `False` to leave out the `Doctor`.
        extensions: Monitors, trackers, or a `Doctor` with your own settings, as for `stoker.watch`.
        quiet: If `True`, the doctor prints its warnings and errors, but not its notes.

    Attributes:
        run: The latest training run, as `stoker.watch` returns it. Its `log` holds the history and
            the findings. It is `None` until training starts.

    Example:
        ```python
        from stoker.integrations.transformers import StokerCallback

        trainer = Trainer(model, args, train_dataset=dataset, callbacks=[StokerCallback("runs/a")])
        trainer.train()
        ```
    """

    _release: ExitStack | None = None
    _loss: Tensor | None = None
    _depth = 0

    def on_train_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        self._abandon()
        trainer = _calling_trainer()
        plan = {"steps": state.max_steps, "start_step": state.global_step}
        self._enter(parts["model"], parts["optimizer"], _changed_arguments(args), **plan)
        # A callback is told neither a step's loss, nor of an exception.
        release = self._release = ExitStack()
        self._loss, self._accelerator = None, trainer.accelerator
        release.enter_context(intercepting(trainer, "training_step", self._add_loss))
        for name in ("training_step", "get_batch_samples", "evaluate", *phases_of(trainer)):
            release.enter_context(intercepting(trainer, name, self._guarded))
        release.enter_context(intercepting(trainer.callback_handler, "call_event", self._guarded))
        atexit.register(self._abandon)
        release.callback(atexit.unregister, self._abandon)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        loss, self._loss = self._loss, None
        if self._open:
            self._open.step(loss)
            self._stop_if_asked(control)

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        if self._open:
            self._open.record(_by_stoker_keys(logs or {}))

    def on_evaluate(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._stop_if_asked(control)

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._open:
            self._open.flush()

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        # `max_steps` also ends an epoch, halfway.
        if self._open and not (control.should_training_stop and (state.epoch or 0) % 1):
            self._open.end_epoch()
            self._stop_if_asked(control)

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._leave()

    def _leave(self, error: BaseException | None = None) -> None:
        release, self._release = self._release, None
        if release:
            release.close()
        self._accelerator = None
        super()._leave(error)

    def _abandon(self) -> None:
        """Training has ended where no guard saw it."""
        unknown = InvalidStateError("Trainer.train ended without calling on_train_end.")
        self._leave(getattr(sys, "last_value", unknown))

    def _add_loss(self, training_step: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Any:
        """Each micro-batch's loss is scaled so that their sum is the update's."""
        loss = training_step(*args, **kwargs)
        self._loss = loss.detach() if self._loss is None else self._loss + loss.detach()
        return loss

    def _guarded(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._depth += 1
        try:
            return method(*args, **kwargs)
        except BaseException as error:
            if self._depth == 1:  # Further in, the caller may yet catch it.
                self._leave(error)
            raise
        finally:
            self._depth -= 1

    def _stop_if_asked(self, control: Any) -> None:
        def on_any_rank(own: bool) -> bool:
            vote = torch.tensor(float(own), device=self._accelerator.device)
            return bool(self._accelerator.reduce(vote, "sum"))

        if self._should_stop(on_any_rank):
            control.should_training_stop = True


def _calling_trainer() -> Any:
    frame = inspect.currentframe()
    while frame:
        if isinstance(trainer := frame.f_locals.get("self"), Trainer):
            return trainer
        frame = frame.f_back
    raise InvalidStateError("StokerCallback works only within a transformers.Trainer.")


def _changed_arguments(args: Any) -> dict[str, Any]:
    """There are over a hundred. `to_dict` hides access tokens."""
    defaults = {field.name: field.default for field in dataclasses.fields(args)}
    values = args.to_dict().items()
    return {name: x for name, x in values if getattr(args, name, x) != defaults.get(name)}


def _by_stoker_keys(logs: dict[str, Any]) -> dict[str, Any]:
    values = {name: x for name, x in logs.items() if _is_storable(x)}
    scores = [name for name in values if name.startswith("eval_") and not name.endswith(_TIMES)]
    row = as_scores({name: values.pop(name) for name in scores}, "valid/")
    if "loss" in values:
        row["train/loss"] = values.pop("loss")
    return row | {f"trainer/{name}": value for name, value in values.items()}


def _is_storable(value: Any) -> bool:
    """A metric such as a table of scores by class stays in `state.log_history` alone."""
    return isinstance(value, numbers.Real | str) or getattr(value, "shape", None) == ()
