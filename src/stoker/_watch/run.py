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
    "start_step= when you go on from one",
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
    """Record and examine a training loop of your own. It changes no weight and no random state.

    Args:
        model: a module, or a list or dict of them.
        optimizer: an optimizer, or a list or dict of them.
        run_dir: the folder for the history. Without one, the log is in memory.
        config: your settings, as a dict, dataclass or `argparse.Namespace`; they are recorded.
        doctor: `False` leaves out the `Doctor`.
        extensions: monitors, `TensorBoard`, a `Doctor` with your settings, or your own.
        steps: the planned number of `run.step` calls in the whole run. It stops nothing.
        start_step: after your own resume, the number of `run.step` calls before your checkpoint.
            The folder's later rows, epochs and findings are dropped.
        quiet: the doctor prints nothing but warnings.

    Example:
        with stoker.watch(model, optimizer, "runs/a") as run:
            for batch in loader:
                ...
                run.step(loss, {"metric/accuracy": accuracy})
            run.record({"valid/loss": validate()})
            run.end_epoch()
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
    """Use it in one `with` block.

    Attributes:
        log: the run's record, as `fit` returns it.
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
        """Count a step, and log `batch/loss` and `batch/<key>` for each of `values`.

        Each is a number or a tensor of one element; `loss` is `None` if the step had none. It
        does not wait for a GPU, and keeps no graph.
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
        """Log numbers, texts or media at the current step, under the keys as given."""
        _require_mapping("record", values)
        self._open_loop("record").record(values)

    def end_epoch(self) -> None:
        """Log the `train/*` means over the steps since the last call, if there were any."""
        self._open_loop("end_epoch").end_epoch()

    def flush(self) -> None:
        """Have the history on the disk now. Call it when you save a checkpoint of your own.

        A kill then leaves no gap before that step, and a resume finds the step by the weights.
        """
        self._open_loop("flush").commit()

    @property
    def should_stop(self) -> bool:
        """Whether an extension on this rank, such as `EarlyStopping`, has asked for a stop."""
        self._asks_for_stops, self._is_stop_unseen = True, False
        return bool(self._status["stop_reason"])

    def _warn_of_stop(self) -> None:
        self._has_warned = True
        fix = "Add `if run.should_stop: break`"
        if ranks.world_size() > 1:
            fix += ", after sharing that value between the ranks"
        warn(
            f"An extension has asked for a stop ({self._status['stop_reason']}), but watch cannot "
            f"end your loop, and training goes on. {fix}."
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
