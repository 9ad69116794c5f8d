"""A callback that brings `stoker.watch` to Lightning's `Trainer`."""

import importlib
import importlib.util
import math
import re
import sys
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from stoker._errors import MissingExtraError
from stoker.integrations._callback import WatchingCallback, as_scores

__all__ = ["StokerCallback"]

_PACKAGES = {"lightning": "lightning.pytorch", "pytorch_lightning": "pytorch_lightning"}
_LOADER_SUFFIX = re.compile(r"(.*?)(?:/dataloader_idx_(\d+))?", re.DOTALL)


def _libraries() -> list[Any]:
    """Lightning comes under two names, and each accepts only its own class of callback."""
    names = [name for name in _PACKAGES if sys.modules.get(name)]
    names = names or [name for name in _PACKAGES if importlib.util.find_spec(name)]
    if not names:
        raise MissingExtraError(
            "Stoker's callback for Lightning needs the package 'lightning': pip install lightning."
        )
    return [importlib.import_module(_PACKAGES[name]) for name in names]


_LIBRARIES = _libraries()
_Callback: Any = type("Callback", tuple(library.Callback for library in _LIBRARIES), {})
_FINDERS = tuple(
    finder
    for library in _LIBRARIES
    for finder in (library.callbacks.LearningRateFinder, library.callbacks.BatchSizeFinder)
)


class StokerCallback(WatchingCallback, _Callback):  # type: ignore[misc]
    """A Lightning callback that logs and diagnoses `trainer.fit` with `stoker.watch`.

    It records the loss, whatever the module passes to `self.log`, and the doctor's findings.

    Args:
        run_dir: The folder to write the run's history to. With `None`, the log stays in memory.
        config: Your hyperparameters, to be stored with the run. By default, these are
            the module's `hparams`.
        doctor: Pass `False` to leave out the `Doctor`.
        extensions: Monitors, trackers, or a `Doctor` with your own settings, as for `stoker.watch`.
        quiet: If `True`, the doctor prints its warnings and errors, but not its notes.

    Attributes:
        run: The latest training run, as `stoker.watch` returns it. Its `log` holds the history and
            the findings. It is `None` until training starts.

    Example:
        ```python
        from stoker.integrations.lightning import StokerCallback

        trainer = Trainer(max_epochs=10, callbacks=[StokerCallback("runs/a")])
        trainer.fit(module, train_loader, valid_loader)
        ```
    """

    _steps = 0  # `global_step` is not this count: it counts each of several optimizers.
    _loaded_steps: int | None = None
    _global_step = 0
    _epoch_has_ended = False

    def state_dict(self) -> dict[str, Any]:
        return {"steps": self._steps}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._loaded_steps = state_dict["steps"]

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._loaded_steps = None

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        # `load_state_dict` follows, if the checkpoint was saved with this callback.
        self._loaded_steps = checkpoint.get("global_step")

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if self._open:
            self._open.flush()

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        # The loader has not been started yet. But a finder will still replace the optimizers, and
        # some strategies load their checkpoint only after this.
        has_finder = any(isinstance(callback, _FINDERS) for callback in trainer.callbacks)
        if not (has_finder or trainer.strategy.restore_checkpoint_after_setup):
            self._begin(trainer, pl_module)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if not self._open:
            self._begin(trainer, pl_module)
        assert self._open
        self._global_step, self._epoch_has_ended = trainer.global_step, False
        self._losses: list[Tensor] = []
        self._logged = trainer.logged_metrics
        self._note_logged()
        # Asked earlier, Lightning would start the loader ahead of its time.
        planned = trainer.estimated_stepping_batches
        counts_batches = pl_module.automatic_optimization or trainer.max_steps == -1
        if counts_batches and 0 < planned < math.inf:
            self._open.log.status["limit_steps"] = int(planned)

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        self._record_epoch(trainer)

    def on_train_batch_start(self, trainer: Any, pl_module: Any, *_: Any) -> None:
        self._note_logged()

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, *_: Any) -> None:
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        if isinstance(loss, Tensor):
            # Automatic optimization has divided it by the number of batches in an update.
            divisor = trainer.accumulate_grad_batches
            self._losses.append(loss.detach() * divisor if divisor > 1 else loss.detach())
        if not self._open or trainer.global_step == self._global_step:
            return
        losses, self._losses, self._global_step = self._losses, [], trainer.global_step
        logged = self._newly_logged(trainer).items()
        scores = as_scores({name.removesuffix("_step"): value for name, value in logged})
        loss = scores.pop("loss", None)
        if losses:
            loss = losses[0] if len(losses) == 1 else sum(losses) / len(losses)
        self._steps += 1
        self._open.step(loss, scores)
        self._stop_if_asked(trainer)

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        if self._open and not trainer.sanity_checking:
            self._note_logged()

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if not self._open or trainer.sanity_checking:
            return
        by_set: dict[str, dict[str, Any]] = {}
        for key, value in self._newly_logged(trainer).items():
            name, loader = _LOADER_SUFFIX.fullmatch(key).groups()  # type: ignore[union-attr]
            if not name.endswith("_step"):  # That is the last batch's alone.
                prefix = f"valid_{loader}/" if int(loader or 0) else "valid/"
                by_set.setdefault(prefix, {})[name.removesuffix("_epoch")] = value
        for prefix, metrics in by_set.items():
            self._open.record(as_scores(metrics, prefix))
        self._stop_if_asked(trainer)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self._note_logged()
        self._epoch_has_ended = True
        if self._open and trainer.is_last_batch:  # `max_steps` also ends an epoch, halfway.
            self._open.end_epoch()
            self._stop_if_asked(trainer)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._record_epoch(trainer)
        self._leave()

    def on_fit_end(self, trainer: Any, pl_module: Any) -> None:
        self._leave()  # With nothing left to train, `on_train_end` is not called.

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        # Lightning raises a `SystemExit` after SIGTERM.
        self._leave(KeyboardInterrupt() if trainer.received_sigterm else exception)

    def _begin(self, trainer: Any, pl_module: Any) -> None:
        if self._loaded_steps is not None:
            self._steps = self._loaded_steps
        elif not trainer.global_step:
            self._steps = 0
        # Lightning turns its own loggers off for a trial, too.
        folder = {"run_dir": None} if trainer.fast_dev_run else {}
        settings = dict(pl_module.hparams)
        self._enter(pl_module, trainer.optimizers, settings, start_step=self._steps, **folder)

    def _note_logged(self) -> None:
        """Lightning keeps each name's last value for ever, so new ones are told by identity."""
        self._noted = dict(self._logged)

    def _newly_logged(self, trainer: Any) -> dict[str, Any]:
        self._logged = trainer.logged_metrics
        return {name: x for name, x in self._logged.items() if x is not self._noted.get(name)}

    def _record_epoch(self, trainer: Any) -> None:
        """It comes late, because the module's `on_train_epoch_end` follows the callbacks'."""
        has_ended, self._epoch_has_ended = self._epoch_has_ended, False
        if self._open and has_ended:
            logged = self._newly_logged(trainer).items()
            self._open.record(as_scores({n.removesuffix("_epoch"): x for n, x in logged}, "train/"))
            self._stop_if_asked(trainer)

    def _stop_if_asked(self, trainer: Any) -> None:
        if self._should_stop(lambda own: trainer.strategy.reduce_boolean_decision(own, all=False)):
            trainer.should_stop = True
