"""`find_lr`: training in the sandbox while the learning rate rises."""

import itertools
import math
import numbers
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from stoker._algorithms.base import Algorithm, splitter_of
from stoker._algorithms.batch_group import BatchGroup, batches_in
from stoker._algorithms.gradient_descent import GradientDescent
from stoker._algorithms.out_of_memory import is_out_of_memory
from stoker._api.range_curve import RangeTest, has_diverged
from stoker._data.source import has_distributed_sampler
from stoker._data.stream import require_batches
from stoker._errors import InvalidTypeError, InvalidValueError, require_count, warn
from stoker._parallel import ranks
from stoker._probing.refusals import UncheckableError
from stoker._probing.shards import require_whole
from stoker._utils import trees
from stoker.doctor._forks import can_fork, forked, has_rates, rates_for, updater_to_fork
from stoker.doctor._patient import TracedPatient
from stoker.doctor._sampling import copy_loader, rewound

_FEWEST_STEPS = 20
_MOST_SKIPPED = 3  # More NaNs in a row are the rate's fault, and not the batches'.


def find_lr(
    algorithm: Algorithm,
    train: Iterable[Any],
    *,
    start: float = 1e-6,
    end: float = 10.0,
    steps: int = 120,
    local: bool = False,
) -> RangeTest:
    """Suggest a learning rate, by training briefly while the learning rate rises (a range test).

    The test stops early when the loss diverges. Afterwards the model, the optimizer and the random
    state are restored. Under `torchrun`, call it on every rank: rank 0 does the work, and all ranks
    get its result.

    Args:
        algorithm: A `GradientDescent`.
        train: The training data, as any iterable of batches.
        start: The first learning rate.
        end: The last learning rate. The values in between rise geometrically.
        steps: How many learning rates to try, one per step. It must be at least 20.
        local: If true, this rank runs the test without the other ranks.

    Returns:
        An object with `suggestion`, `rates`, `losses`, `doubt` and `plot()`.

    Example:
        ```python
        found = find_lr(algorithm, train_loader)
        print(found.suggestion)
        found.plot()
        ```
    """
    _require_rate_to_tune(algorithm)
    require_batches(train, "training data")
    steps = require_count("steps", steps, least=_FEWEST_STEPS)
    if not all(isinstance(x, numbers.Real) for x in (start, end)) or not 0 < start < end < math.inf:
        raise InvalidValueError(
            f"start and end must be learning rates with 0 < start < end, not {start!r} and {end!r}."
        )
    rates = np.geomspace(start, end, steps)
    if local:
        losses = _losses(algorithm, train, rates, 1)
    else:
        ranks.meet("find_lr")
        world_size = ranks.world_size()
        losses = ranks.run_on_main(lambda: _losses(algorithm, train, rates, world_size))
    found = RangeTest(rates[: len(losses)], np.array(losses))
    if found.doubt and (local or ranks.is_main()):
        warn(found.doubt)
    return found


def _require_rate_to_tune(algorithm: Algorithm) -> None:
    if not isinstance(algorithm, Algorithm):
        raise InvalidTypeError(
            f"find_lr takes an Algorithm first, not a {type(algorithm).__name__}. Give the model "
            "a loss and an optimizer: GradientDescent(Pipeline(model, evaluator), optimizer)."
        )
    if not can_fork(patient := TracedPatient(algorithm, None)):
        raise InvalidTypeError(
            f"find_lr needs one GradientDescent, and {type(algorithm).__name__} is not one. If it "
            "is made of several, call find_lr on each."
        )
    if not has_rates(updater := updater_to_fork(patient)):
        raise InvalidValueError(
            f"{type(updater.optimizer).__name__} chooses its own step size, so it has no learning "
            "rate to look for."
        )


def _losses(
    algorithm: Algorithm, train: Any, rates: Iterable[float], world_size: int
) -> list[float]:
    """One rank makes the update of all, so it runs their batch in as many parts."""
    patient = TracedPatient(algorithm, train)
    updater, is_cut = updater_to_fork(patient), has_distributed_sampler(train)
    group = updater.accumulate * (world_size if is_cut else 1)
    parts = 1 if is_cut else world_size
    while True:
        try:
            return _train(patient, rates, group, parts)
        except UncheckableError as error:
            raise InvalidValueError(
                "find_lr cannot run without changing your objects, so it has stopped and changed "
                f"nothing: {error}"
            ) from error
        except RuntimeError as error:
            may_shrink = updater.sizer and is_out_of_memory(error)
            if not may_shrink or parts >= trees.count_examples(patient.batch):
                raise
        parts *= 2


def _train(patient: TracedPatient, rates: Iterable[float], group: int, parts: int) -> list[float]:
    algorithm, losses = patient.algorithm, list[float]()
    require_whole([patient.model])
    # A step of the user's own takes a list of batches only if it was written for `accumulate`.
    takes_lists = type(algorithm).process_batch is GradientDescent.process_batch
    skips = updater_to_fork(patient).on_nonfinite == "skip"
    with rewound(patient.train), forked(patient, whole_batches=True) as fork:
        fork.updater.on_nonfinite = "skip" if skips else "ignore"
        shares = rates_for(fork.updater, 1.0)
        size = group if takes_lists else fork.updater.accumulate
        batches = _steps(patient, size)
        for rate in rates:
            for settings, share in zip(fork.groups, shares, strict=True):
                settings["lr"] = float(rate) * share
            for batch in itertools.islice(batches, 1 + _MOST_SKIPPED if skips else 1):
                is_cut = takes_lists and parts > 1
                loss = fork.step(_in_parts(algorithm, batch, parts) if is_cut else batch)
                if math.isfinite(loss):
                    break
            losses.append(loss)
            if has_diverged(losses):
                break
    return losses


def _steps(patient: TracedPatient, size: int) -> Iterator[Any]:
    """Each step's batch or batches, epoch after epoch. Those that weigh nothing have no loss."""
    updater, data = updater_to_fork(patient), copy_loader(patient.train, workers=False)
    while True:
        batches, is_empty = iter(data), True
        while some := list(itertools.islice(batches, size)):
            batch = BatchGroup(some) if size > 1 else some[0]
            if updater.weigh(batch, patient.algorithm.weight):
                is_empty = False
                yield batch
        if is_empty:
            raise InvalidValueError("The training data is empty: it gave no batch to learn from.")


def _in_parts(algorithm: Algorithm, batch: Any, parts: int) -> BatchGroup:
    split, whole = splitter_of(algorithm), [x for x in batches_in(batch) if x is not None]
    return BatchGroup(
        part for each in whole for part in split(each, min(parts, trees.count_examples(each)))
    )
