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
    """A `MainLoop` with `Validation`, `Timing`, `ProgressBar`, `Printing` and `Doctor`.

    With a `run_dir` it also has a `Checkpoint`, which keeps the best `valid/loss` too.

    Args:
        validate_every: validate every so many steps instead of each epoch, and log the `train/*`
            means there. It also serves your own `Validation`s that were given no trigger.
        extensions: more extensions. One with a default's name replaces that default.
        progress: `False` prints nothing but warnings.
        doctor: `False` leaves out the `Doctor`.
        fork: another run's folder and a step. The run starts with that one's history and state
            there, and goes on with this script's settings. Once `run_dir` holds it, it resumes.

    The other arguments are `MainLoop`'s.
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
    """Train until the run has done `epochs` or `steps` in all: `make_loop(...).run(...)`.

    Example:
        log = fit(algorithm, train_loader, valid_loader, epochs=20, run_dir="runs/digits")
        log.last("valid/metric/accuracy")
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
