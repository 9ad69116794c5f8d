"""What the monitor is told of a run, and probing that run."""

import math
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from stoker._algorithms.base import Algorithm
from stoker._log.log import Log
from stoker._loop.step_examples import StepExamples
from stoker._probing.shards import without_shards
from stoker._run.progress import Progress
from stoker.doctor._patient import UNREAD, TracedPatient
from stoker.doctor._report import Report
from stoker.doctor._reporter import Wording
from stoker.doctor._sampling import peek
from stoker.doctor._trace import Trace


class Subject(NamedTuple):
    """What is trained, and on which data.

    Attributes:
        score_keys: the keys of the validation losses.
        epoch_schedulers: those that are stepped once an epoch, outside the algorithm.
    """

    algorithm: Algorithm
    train: Any
    valid: Any
    score_keys: list[str]
    epoch_schedulers: list[Any]


class Run(NamedTuple):
    """What the monitor needs of whatever loop it follows.

    Attributes:
        flush: passes all finished rows to `read_row`.
        profile: gives the seconds spent so far on `read_data` and on `training`.
        around_next_step: enters a context manager around the next step, if the loop allows that.
        wording: the texts that depend on who wrote the loop.
        examples: the current step's, if it is Stoker that reads the data.
    """

    log: Log
    progress: Progress
    flush: Callable[[], None]
    profile: Callable[[], Mapping[str, Any]]
    quiet: bool
    around_next_step: Callable[[AbstractContextManager[Any]], None] | None
    wording: Wording = Wording()
    examples: StepExamples | None = None


def probe(
    subject: Subject,
    progress: Progress,
    batch: Any,
    observed: Trace | None,
    work: Callable[[TracedPatient], Report],
) -> Report:
    """Do the work on the run as it is now. It never raises, as other ranks may be waiting."""
    try:
        algorithm, train, valid, _, schedulers = subject
        steps = progress.total_steps or None
        epochs = progress.status.get("limit_epochs")
        if steps and (batches := progress.batches_per_epoch):
            epochs = math.ceil(steps / batches)
        stepped = [(scheduler, epochs) for scheduler in schedulers if epochs]
        patient = TracedPatient(
            algorithm, train, valid, steps, batch, schedulers=stepped, observed=observed
        )
        with without_shards(patient.model):
            return work(patient)
    except Exception as error:
        return Report([], {"the run": f"it failed with {type(error).__name__}: {error}"})


def peeked(subject: Subject, progress: Progress) -> Any:
    """A batch, if the data gives one without any effect on the run."""
    try:
        return peek(subject.train, 1, in_use=progress.step > 0)[0]
    except Exception:
        return UNREAD
