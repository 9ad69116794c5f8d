"""Short trial runs, which are undone: can the model learn at all, and at this rate?"""

import math
import statistics
from collections.abc import Sequence
from typing import Any

import torch

from stoker._algorithms.updater import Updater
from stoker._errors import InvalidValueError
from stoker._probing.refusals import UncheckableError
from stoker._run.findings import Finding
from stoker._utils import trees
from stoker.doctor._checks.losses import supervised
from stoker.doctor._checks.schedules import highest_rate, rates_at
from stoker.doctor._forks import forked, has_rates, micro_batches, rates_for, updater_to_fork
from stoker.doctor._patient import TracedPatient, finding
from stoker.doctor._trace import Comparison
from stoker.doctor._tracing import StepTracer
from stoker.evaluation._pipeline import split_batch

_FIT_EXAMPLES, _FIT_STEPS, _FIT_RATES = 8, 100, (3e-3, 3e-2, 3e-4)
_FIT_CANDIDATE_BATCHES, _FIT_CHECK_PERIOD, _FIT_LAST_STEPS = 4, 10, 5
# A model has learned if its loss is below these shares of the shuffled loss and of chance.
_LEARNT_OF_SHUFFLED, _LEARNT_OF_CHANCE = 0.7, 0.8
_FORK_STEPS, _FORK_BATCHES, _FORK_WARM_UP_STEPS = 30, 8, 20
_LONG_FORK_STEPS, _CAUGHT_UP_SHARE = 300, 0.7  # The share is of the lower rate's gain.
_LOWER_FACTORS, _HIGHER_POWERS, _TINY_RATE = (0.1, 0.01, 0.001), range(1, 8), 1e-8
_ASSUMED_RUN_STEPS, _WARM_UP_RISE = 1600, 1.5
# These are changes of the loss, as shares of the first loss.
_FITTED_GAIN, _HEALTHY_GAIN, _NO_GAIN, _STABLE_RISE = 0.1, 0.3, 0.02, 0.1
_LOWER_RATE_GAIN, _HIGHER_RATE_GAIN = 0.15, 0.06
_TOO_HIGH_SHARE, _TOO_LOW_SHARE = 0.25, 0.06  # These are shares of the best rate's gain.


def _updater(patient: TracedPatient) -> Updater:
    updater = updater_to_fork(patient)
    if not math.isfinite(sum(patient.trace.losses)) or not patient.trace.with_gradient:
        raise UncheckableError("the first loss is NaN or inf, or has no gradient.")
    return updater


def cannot_fit(patient: TracedPatient) -> Finding | None:
    """Adam, at three rates, tries to learn a few examples by heart."""
    updater = _updater(patient)
    batch = max(patient.batches(_FIT_CANDIDATE_BATCHES), key=lambda b: _variety(patient, b))
    batch = _few_examples(patient, updater, micro_batches(patient, [batch])[0])
    trainable = [p for p in updater.parameters() if p.requires_grad]
    tries = []
    for rate in _FIT_RATES:
        with forked(patient, torch.optim.Adam(trainable, rate)) as fork:
            losses: list[float] = []
            while len(losses) < _FIT_STEPS:
                losses += [fork.update(batch, dense=True) for _ in range(_FIT_CHECK_PERIOD)]
                tracer = StepTracer(fork.guard, patient.index, backward=False)
                with tracer.attached():
                    updater.forward(trees.clone(batch))
                comparisons = supervised(tracer.trace, batch)
                judged = [found for found in comparisons if math.isfinite(found.shuffled_loss)]
                if _has_fitted(losses, judged):
                    return None
            tries.append((statistics.median(losses[-_FIT_CHECK_PERIOD:]), losses[0]))
    end, start = min(tries, key=lambda pair: (math.isnan(pair[0]), pair[0]))
    return finding(
        "cannot-fit",
        f"The model cannot overfit {trees.count_examples(batch)} examples: in {_FIT_STEPS} steps "
        f"of Adam, at the best of three learning rates, the loss went from {start:.3g} to "
        f"{end:.3g}.",
        "Check that the inputs reach the output, that the last activation can give the targets' "
        "range, and that the targets belong to the inputs.",
        "warning" if judged else "note",  # An unknown loss may have its floor there.
    )


def _few_examples(patient: TracedPatient, updater: Updater, batch: Any) -> Any:
    """All of the batch if it cannot be cut, as one graph with its edges cannot."""
    parts = math.ceil(trees.count_examples(batch) / _FIT_EXAMPLES)
    try:
        few = split_batch(updater.forward.pipeline, batch, parts)[0]
    except InvalidValueError:
        return batch
    return batch if patient.dry_run(few, backward=False).error else few


def _variety(patient: TracedPatient, batch: Any) -> int:
    comparisons = patient.dry_run(batch, backward=False).comparisons
    return sum(len(found.target[:_FIT_EXAMPLES].unique()) > 1 for found in comparisons)


def _beats_shuffled(comparison: Comparison) -> bool:
    return comparison.loss < _LEARNT_OF_SHUFFLED * comparison.shuffled_loss


def _has_fitted(losses: list[float], judged: Sequence[Comparison]) -> bool:
    """A loss may have a floor, so it is enough to do far better than with the wrong targets."""
    if judged:
        return any(
            _beats_shuffled(found) and found.loss < _LEARNT_OF_CHANCE * found.chance_loss
            for found in judged
        )
    return statistics.median(losses[-_FIT_LAST_STEPS:]) <= losses[0] - _FITTED_GAIN * abs(losses[0])


def learning_rate(patient: TracedPatient) -> Finding | None:
    """Forks of the run, at its own rate and at powers of ten from it."""
    updater = _updater(patient)
    if not has_rates(updater):
        return None
    batches = micro_batches(patient, patient.batches(_FORK_BATCHES))
    now = peak = highest_rate(updater.optimizer)
    for scheduler in updater.schedulers:
        length = patient.steps or _ASSUMED_RUN_STEPS
        points = [int(1.5**power) for power in range(30) if 1.5**power < length]
        peak = max(peak, *rates_at(scheduler, [0, *points]))
    warms_up = peak > _WARM_UP_RISE * now

    def fork(rate: float, steps: int = _FORK_STEPS) -> float:
        """The mean loss on the batches, after training on them."""
        with forked(patient) as copy:
            warm_up = _FORK_WARM_UP_STEPS if warms_up else 1
            is_finite = copy.train(batches, range(steps), rates_for(updater, rate), warm_up)
            return statistics.fmean(copy.losses(batches)) if is_finite else math.inf

    start, own = fork(0, steps=0), fork(peak)
    gain, scale = start - own, abs(start)
    if gain > _HEALTHY_GAIN * scale:
        return None
    lower = {peak * factor: fork(peak * factor) for factor in _LOWER_FACTORS if peak}
    rate, best = min(lower.items(), key=lambda pair: pair[1], default=(0, start))
    blown = own > start + scale and best < start + _STABLE_RISE * scale
    evidence = f"in {_FORK_STEPS} steps at {peak:.2g} the loss goes from {start:.3g} to {own:.3g}"
    best_gain = start - best
    if blown or (best_gain > _LOWER_RATE_GAIN * scale and gain < _TOO_HIGH_SHARE * best_gain):
        # A loss may rise at first and then fall far, so a lower rate must also win a longer race.
        if math.isfinite(own):
            late, rival = fork(peak, _LONG_FORK_STEPS), fork(rate, _LONG_FORK_STEPS)
            if start - late > _CAUGHT_UP_SHARE * max(0, start - rival):
                return None
        message = f"The learning rate is too high: {evidence}, and at {rate:.2g} to {best:.3g}."
        fix = f"Try {rate:.2g}, or add a warm-up and `clip_norm`."
        return finding("lr-too-high", message, fix, "note" if warms_up and not blown else "warning")
    # A model that starts out knowing something is rightly trained gently.
    comparisons = supervised(patient.trace, patient.batch)
    if gain > _NO_GAIN * scale or any(map(_beats_shuffled, comparisons)):
        return None
    rates = [(peak or _TINY_RATE) * 10**power for power in _HIGHER_POWERS]
    higher = {rate: fork(rate) for rate in rates}
    rate, best = min(higher.items(), key=lambda pair: pair[1])
    best_gain, tenfold_gain = start - best, start - higher[rates[0]]
    if best_gain > _HIGHER_RATE_GAIN * scale and tenfold_gain < _TOO_LOW_SHARE * best_gain:
        message = f"The learning rate is far too low: {evidence}, and at {rate:.2g} to {best:.3g}."
        return finding("lr-too-low", message, f"Try {rate:.2g}.")
    return None
