"""`fit` and `make_loop`: a main loop with the usual extensions."""

import functools
import os
from collections.abc import Iterable
from typing import Any

from torch.utils.data import DataLoader

from stoker._algorithms.base import Algorithm
from stoker._algorithms.gradient_descent import GradientDescent
from stoker._errors import InvalidTypeError, InvalidValueError, require_count, warn
from stoker._forking.fork import ForkedLoop
from stoker._log.log import Log
from stoker._loop.dispatcher import checked_extensions
from stoker._loop.main_loop import MainLoop
from stoker.extensions import (
    Checkpoint,
    Doctor,
    Printing,
    ProgressBar,
    Timing,
    TrainingExtension,
    Validation,
)
from stoker.extensions._windows import TrainingWindow


def make_loop(
    algorithm: Algorithm,
    train: Iterable[Any],
    valid: Iterable[Any] | None = None,
    *,
    validate_every: int | None = None,
    extensions: Iterable[TrainingExtension] = (),
    progress: bool = True,
    doctor: bool = True,
    run_dir: str | os.PathLike[str] | None = None,
    config: Any = None,
    resume: str = "auto",
    fork: tuple[str | os.PathLike[str], int] | None = None,
    shard: str | bool = "auto",
) -> MainLoop:
    """Build the `MainLoop` that `fit` runs, without running it.

    The loop has the extensions `Validation`, `Timing`, `ProgressBar`, `Printing` and `Doctor`. With
    a `run_dir` it also has a `Checkpoint`, which keeps the checkpoint with the best `valid/loss` as
    well as the newest ones.

    Args:
        algorithm: What to train, such as a `GradientDescent`.
        train: The training data, as any iterable of batches.
        valid: The validation data. It is scored after each epoch and at the end.
        validate_every: Validate every this many steps instead of once per epoch, and log the
            `train/*` means at the same steps. It also applies to your own `Validation`s that have
            no trigger.
        extensions: More extensions (callbacks). An extension with the name of a default replaces
            that default.
        progress: If false, only warnings are printed.
        doctor: If false, the `Doctor` is left out.
        run_dir: The folder for the history and the checkpoints, or an address such as
            `s3://bucket/run`. Without it, the log is kept in memory and nothing is saved.
        config: Your hyperparameters, as a dict, a dataclass or an `argparse.Namespace`. They are
            recorded with the run.
        resume: What to do if `run_dir` already holds a run. `"auto"` resumes it if the settings are
            the same, and `"override"` resumes it even if they differ. `"never"` raises
            `ResumeError`. `"new"` starts a run under the next free name, such as `runs/a-2`, which
            you can read from `log.run_dir`.
        fork: Another run's folder and a step, such as `("runs/a", 1200)`. The new run starts from
            that run's history and state at that step, and continues with this script's settings.
            Once `run_dir` holds the fork, the same call resumes it.
        shard: How to split the data across ranks. `"auto"` gives each rank a slice of every batch.
            `False` says that each rank already reads its own data. `True` says that a stream is the
            same on all ranks, so that its batches can be sliced.

    Example:
        ```python
        loop = make_loop(algorithm, train_loader, valid_loader, run_dir="runs/digits")
        loop.run(epochs=10)
        log = loop.run(epochs=20)  # Ten more.
        ```
    """
    own = checked_extensions(extensions)
    if isinstance(valid, int):
        raise InvalidValueError(f"The third argument is validation data. Write epochs={valid}.")
    _require_one_set(valid, algorithm)
    steps = None if validate_every is None else require_count("validate_every", validate_every)
    every: dict[str, Any] = {"every_n_batches": steps} if steps else {}
    defaults: list[TrainingExtension] = [TrainingWindow(steps, own)] if steps else []
    if valid is not None:
        defaults.append(Validation(valid, **every))
    defaults.append(Timing(**Timing.default_triggers, **every))
    if doctor:
        defaults.append(Doctor())
    if progress:
        defaults += [ProgressBar(), Printing(**Printing.default_triggers, **every)]
    if run_dir is not None:
        scored = any(
            isinstance(each, Validation) and each.name == "valid" for each in defaults + own
        )
        defaults.append(Checkpoint(best="valid/loss" if scored else None))
    kept = [default for default in defaults if not any(_replaces(each, default) for each in own)]
    # Within a stage, the user's extensions see the defaults' measurements, and are saved by them.
    first = [each for each in kept if each.stage == "measure"]
    last = [each for each in kept if each.stage != "measure"]
    kind: Any = MainLoop if fork is None else functools.partial(ForkedLoop, fork=fork)
    return kind(
        algorithm,
        train,
        first + own + last,
        run_dir=run_dir,
        config=config,
        resume=resume,
        shard=shard,
        quiet=not progress,
    )


def _require_one_set(valid: Any, algorithm: Algorithm) -> None:
    items = valid.values() if isinstance(valid, dict) else valid
    if isinstance(valid, list | tuple | dict) and any(isinstance(x, DataLoader) for x in items):
        message = (
            "valid is one iterable of batches, but this holds loaders. Give each further set a "
            "Validation of its own: fit(algorithm, train, first, "
            "extensions=[Validation(second, name='second')])."
        )
        if type(algorithm) is GradientDescent or isinstance(valid, dict):
            raise InvalidTypeError(message)
        warn(message)  # Another algorithm may take a task's loader as its batch.


def _replaces(own: TrainingExtension, default: TrainingExtension) -> bool:
    only_one = not isinstance(default, Validation | Timing)
    return own.name == default.name or (only_one and isinstance(own, type(default)))


def fit(
    algorithm: Algorithm,
    train: Iterable[Any],
    valid: Iterable[Any] | None = None,
    *,
    epochs: int | None = None,
    steps: int | None = None,
    validate_every: int | None = None,
    extensions: Iterable[TrainingExtension] = (),
    progress: bool = True,
    doctor: bool = True,
    run_dir: str | os.PathLike[str] | None = None,
    config: Any = None,
    resume: str = "auto",
    fork: tuple[str | os.PathLike[str], int] | None = None,
    shard: str | bool = "auto",
) -> Log:
    """Train a model, with validation, checkpoints and the doctor.

    This is short for `make_loop(...).run(epochs, steps)`. Training ends at the first limit that it
    reaches. The limits are totals, so running the same script again resumes the run.

    Args:
        algorithm: What to train, such as a `GradientDescent`.
        train: The training data, as any iterable of batches.
        valid: The validation data. It is scored after each epoch and at the end.
        epochs: The total number of epochs, or `None` for no such limit.
        steps: The total number of steps (optimizer updates), or `None` for no such limit.
        validate_every: Validate every this many steps instead of once per epoch, and log the
            `train/*` means at the same steps. It also applies to your own `Validation`s that have
            no trigger.
        extensions: More extensions (callbacks). An extension with the name of a default replaces
            that default.
        progress: If false, only warnings are printed.
        doctor: If false, the `Doctor` is left out.
        run_dir: The folder for the history and the checkpoints, or an address such as
            `s3://bucket/run`. Without it, the log is kept in memory and nothing is saved.
        config: Your hyperparameters, as a dict, a dataclass or an `argparse.Namespace`. They are
            recorded with the run.
        resume: What to do if `run_dir` already holds a run. `"auto"` resumes it if the settings are
            the same, and `"override"` resumes it even if they differ. `"never"` raises
            `ResumeError`. `"new"` starts a run under the next free name, such as `runs/a-2`, which
            you can read from `log.run_dir`.
        fork: Another run's folder and a step, such as `("runs/a", 1200)`. The new run starts from
            that run's history and state at that step, and continues with this script's settings.
            Once `run_dir` holds the fork, the same call resumes it.
        shard: How to split the data across ranks. `"auto"` gives each rank a slice of every batch.
            `False` says that each rank already reads its own data. `True` says that a stream is the
            same on all ranks, so that its batches can be sliced.

    Returns:
        The run's `Log`.

    Example:
        ```python
        log = fit(algorithm, train_loader, valid_loader, epochs=20, run_dir="runs/digits")
        log.last("valid/metric/accuracy")
        ```
    """
    loop = make_loop(
        algorithm,
        train,
        valid,
        validate_every=validate_every,
        extensions=extensions,
        progress=progress,
        doctor=doctor,
        run_dir=run_dir,
        config=config,
        resume=resume,
        fork=fork,
        shard=shard,
    )
    return loop.run(epochs, steps)
