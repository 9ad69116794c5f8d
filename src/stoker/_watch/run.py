"""`watch`: the log, the monitors and the doctor, for a loop that the user wrote."""

import os
from collections.abc import Iterable, Mapping
from typing import Any, Self

from stoker._errors import (
    InvalidStateError,
    InvalidTypeError,
    InvalidValueError,
    require_count,
    warn,
)
from stoker._loop.dispatcher import checked_extensions
from stoker._parallel import ranks
from stoker._resume.policy import choose_folder
from stoker._run.values import storable, to_config
from stoker._utils.shards import has_shards
from stoker._watch.history import WatchedHistory
from stoker._watch.loop import WatchedLoop
from stoker._watch.loop_doctor import LoopDoctor
from stoker._watch.parts import UsersStep
from stoker.extensions import (
    Checkpoint,
    Doctor,
    EarlyStopping,
    GradientMonitor,
    Schedule,
    StepScheduler,
    TrainingExtension,
    Validation,
    WeightMonitor,
)

# Each extension that needs Stoker's own loop, with the reason and the fix.
_REFUSED: dict[type, str] = {
    Checkpoint: "watch does not know your loop's state. Save your own checkpoints, and pass "
    "start_step= when you resume from one",
    Validation: "watch does not know how your loop runs the model. Validate in your loop, and "
    "call run.record({'valid/loss': ...})",
    Schedule: "it would change training, which watch never does. Set the value in your loop",
    StepScheduler: "it would change training, which watch never does. Step the scheduler in your "
    "loop",
}


def watch(
    model: Any,
    optimizer: Any,
    run_dir: str | os.PathLike[str] | None = None,
    *,
    config: Any = None,
    doctor: bool = True,
    extensions: Iterable[TrainingExtension] = (),
    steps: int | None = None,
    start_step: int | None = None,
    quiet: bool = False,
) -> "WatchedRun":
    """Log and diagnose a training loop that you wrote yourself.

    Wrap the loop in `with stoker.watch(...) as run:`, and call `run.step(loss)` after each step.
    You get the same history, viewer, monitors and doctor as with `fit`. Watching changes neither
    the weights nor the random state.

    Args:
        model: The model to watch: an `nn.Module`, or a list or dict of modules.
        optimizer: The model's optimizer, or a list or dict of optimizers.
        run_dir: The folder to write the run's history to. With `None`, the log stays in memory.
        config: Your hyperparameters, as a dict, a dataclass or an `argparse.Namespace`. They are
            stored with the run.
        doctor: Pass `False` to leave out the `Doctor`.
        extensions: Monitors, trackers such as `TensorBoard`, a `Doctor` with your own settings,
            or your own extensions. Those that need Stoker's loop, such as `Checkpoint` and
            `Validation`, raise a `ValueError`.
        steps: The planned number of `run.step` calls in the whole run. The doctor uses it to
            check the learning rate schedule. It does not stop your loop.
        start_step: When you resume from your own checkpoint, the number of `run.step` calls
            before that checkpoint. Later rows, epochs and findings in `run_dir` are dropped.
        quiet: If `True`, the doctor prints its warnings and errors, but not its notes.

    Returns:
        The run, to be used in a `with` statement.

    Example:
        ```python
        with stoker.watch(model, optimizer, "runs/a") as run:
            for epoch in range(10):
                for inputs, targets in loader:
                    loss = criterion(model(inputs), targets)
                    optimizer.zero_grad()
                    loss.backward()
                    optimizer.step()
                    run.step(loss)
                run.record({"valid/loss": validate(model)})
                run.end_epoch()
        ```
    """
    algorithm = UsersStep(model, optimizer)
    listed = _extensions(extensions, doctor, is_sharded=has_shards([algorithm.model]))
    folder, address = (None, None) if run_dir is None else choose_folder(run_dir, "auto")
    history = WatchedHistory(folder, address, to_config(config), algorithm)
    return WatchedRun(
        WatchedLoop(algorithm, listed, history, quiet),
        None if steps is None else require_count("steps", steps, least=0),
        None if start_step is None else require_count("start_step", start_step, least=0),
    )


class WatchedRun:
    """The run that `watch` returns. Use it in a single `with` block.

    Attributes:
        log: The run's `Log`, like the one that `fit` returns. You can read it after the block.
    """

    def __init__(self, loop: WatchedLoop, steps: int | None, start_step: int | None) -> None:
        self.log, self._status = loop.log, loop.status
        self._unopened: WatchedLoop | None = loop
        self._loop: WatchedLoop | None = None
        self._plan = (steps, start_step)
        self._keys: set[str] = set()
        self._asks_for_stops = self._has_warned = False
        self._is_stop_unseen = False  # A step has followed a request that nothing has read.

    def __enter__(self) -> Self:
        loop, self._unopened = self._unopened, None
        if loop is None:
            raise InvalidStateError("This run has been entered before. Call watch again.")
        loop.open(*self._plan)
        self._loop = loop
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        loop, self._loop = self._open_loop("__exit__"), None
        is_orderly = isinstance(error, SystemExit) and not error.code
        try:
            if self._is_stop_unseen:
                if not self._has_warned:
                    self._warn_of_stop()
                self._status["stop_reason"] = None  # It is not why the run ended.
        finally:
            loop.close(None if is_orderly else error)

    def step(self, loss: Any, values: Mapping[str, Any] | None = None) -> None:
        """Count one training step, and log its loss and metrics.

        This call does not wait for the GPU, and does not keep the autograd graph.

        Args:
            loss: The step's loss, as a number or a tensor with one element. It is logged as
                `batch/loss`. Pass `None` if the step had no loss.
            values: Other numbers or one-element tensors, such as `{"metric/accuracy": accuracy}`.
                Each is logged as `batch/<key>`.
        """
        loop = self._loop or self._open_loop("step")
        numbers = {} if loss is None else {"loss": loss}
        if values is not None:
            if type(values) is not dict or not self._keys.issuperset(values):
                self._check_keys(values)
            numbers.update(values)
        if self._status["stop_reason"]:
            self._is_stop_unseen = True
            if not (self._asks_for_stops or self._has_warned):  # It may ask once an epoch.
                self._warn_of_stop()
        loop.step(numbers)

    def record(self, values: Mapping[str, Any]) -> None:
        """Log values that do not belong to a training batch, such as validation scores.

        Args:
            values: Numbers, strings or `stoker.media` objects, such as `{"valid/loss": 0.3}`.
                They are logged at the current step, under exactly these keys.
        """
        _require_mapping("record", values)
        self._open_loop("record").record(values)

    def end_epoch(self) -> None:
        """End an epoch, and log the means of its steps' values as `train/<key>`.

        If there has been no step since the last call, nothing is logged.
        """
        self._open_loop("end_epoch").end_epoch()

    def flush(self) -> None:
        """Write the history to disk now. Call it whenever you save your own checkpoint.

        If the process is then killed, the history is complete up to that checkpoint. When you
        resume, `watch` also recognizes the checkpoint's step from the weights.
        """
        self._open_loop("flush").commit()

    @property
    def should_stop(self) -> bool:
        """Whether an extension on this rank, such as `EarlyStopping`, has asked to stop training.

        `watch` cannot end your loop, so add `if run.should_stop: break` to it.
        """
        self._asks_for_stops, self._is_stop_unseen = True, False
        return bool(self._status["stop_reason"])

    def _warn_of_stop(self) -> None:
        self._has_warned = True
        fix = "Add `if run.should_stop: break`"
        if ranks.world_size() > 1:
            fix += ", after sharing that value between the ranks"
        warn(
            f"An extension has asked for a stop ({self._status['stop_reason']}), but watch cannot "
            f"end your loop, and training continues. {fix}."
        )

    def _check_keys(self, values: Any) -> None:
        _require_mapping("step", values)
        for key in values:
            if not isinstance(key, str) or not key or storable(key) != key:
                raise InvalidTypeError(f"A key is a name such as 'metric/accuracy', not {key!r}.")
            if key == "loss":
                raise InvalidValueError(
                    "The loss is run.step's first argument. Name a part of it, as in 'loss/kl'."
                )
        self._keys.update(values)

    def _open_loop(self, method: str) -> WatchedLoop:
        if self._loop is None:
            when = "not begun" if self._unopened else "ended"
            raise InvalidStateError(
                f"run.{method} works only inside `with stoker.watch(...) as run:`, and this block "
                f"has {when}."
            )
        return self._loop


def _require_mapping(method: str, values: Any) -> None:
    if not isinstance(values, Mapping):
        raise InvalidTypeError(
            f"run.{method} takes values by key, as in {{'metric/accuracy': 0.9}}, not a "
            f"{type(values).__name__}."
        )


def _extensions(
    given: Iterable[TrainingExtension], doctor: Any, *, is_sharded: bool
) -> list[TrainingExtension]:
    if isinstance(doctor, Doctor):
        raise InvalidTypeError("doctor is True or False. Pass your Doctor in extensions=[...].")
    listed = checked_extensions(given)
    for extension in listed:
        reason = next((why for kind, why in _REFUSED.items() if isinstance(extension, kind)), None)
        if isinstance(extension, EarlyStopping) and extension.restore_best:
            reason = "restore_best would change the weights, which watch never does. Leave it out"
        if is_sharded and isinstance(extension, WeightMonitor | GradientMonitor):
            reason = "on a sharded model it needs all ranks, and watch runs it on one. Leave it out"
        if reason:
            raise InvalidValueError(
                f"{extension.name} does not work under watch: {reason}; or train with fit()."
            )
    if doctor and not any(isinstance(each, Doctor) for each in listed):
        listed.append(Doctor())
    return [LoopDoctor.like(each) if isinstance(each, Doctor) else each for each in listed]
