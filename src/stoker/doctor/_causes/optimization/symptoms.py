"""Signs in the training loss."""

import math
import statistics

from torch import Tensor

from stoker._probing.refusals import UncheckableError
from stoker.doctor._causes.optimization import frozen
from stoker.doctor._causes.passes import changing_outputs
from stoker.doctor._checks.curves import LossCurve
from stoker.doctor._checks.losses import supervised
from stoker.doctor._dry_run import trace_step
from stoker.doctor._evidence import Evidence
from stoker.doctor._module_names import listed
from stoker.doctor._patient import TracedPatient

_STALL_STEPS = 80
_LITTLE_FALL = 0.25  # This is a share of the first loss.
_SLOW_FALL = 0.1  # The second half of the run took less than this share off the loss.
# The loss as a share of the loss with each output set against another example's target.
LEARNT, BLIND = 0.5, 0.8
_RISE, _BLOW_UP = 0.25, 2.0  # These are heights above the first loss, as multiples of it.
_HIGH_BLOCKS = 2
_FAR_FALLEN, _OVERSHOOT = 0.15, 0.05  # These are shares of the first loss.
_LARGE_RATE = 0.4  # This is a share of the weights' standard deviation.


def stalled(patient: TracedPatient, evidence: Evidence) -> str | None:
    """The loss has fallen little, or the model does about as well without its input."""
    curve, step = evidence.curve, evidence.step
    is_early = step < _STALL_STEPS or (evidence.rates.is_warming_up and not evidence.is_last)
    if is_early or curve.start is None or patient.index.is_adversarial:
        return None
    level, is_slow = curve.level, _is_slow(curve)
    fell_little = level >= curve.start - _LITTLE_FALL * abs(curve.start)
    if not (fell_little or is_slow):
        return None
    share = share_of_blind_loss(patient)
    course = f"the loss has gone from {curve.start:.3g} to {level:.3g} in {step} steps"
    if share > BLIND:
        return f"{course}, which is little better than ignoring the input"
    if math.isnan(share):  # Nothing tells a converged run from a stuck one.
        return course if fell_little or level > _SLOW_FALL * abs(curve.start) else None
    return course if fell_little and share > LEARNT else None


def diverging(patient: TracedPatient, evidence: Evidence) -> str | None:
    """The loss has climbed, or it blew up and has hardly come below its start since."""
    curve = evidence.curve
    if curve.start is None or patient.index.is_adversarial:
        return None
    start, level, scale = curve.start, curve.level, abs(curve.start)
    if len(curve.risen) >= _HIGH_BLOCKS:
        return f"the loss has climbed from {min(start, curve.best):.3g} to {curve.risen[-1][1]:.3g}"
    high = max(start + _RISE * scale, curve.best + curve.best_spread)
    if min(curve.means[-_HIGH_BLOCKS:]) > high:
        return f"the loss has climbed from {start:.3g} to {level:.3g}"
    blew_up = curve.means[0] > level + _BLOW_UP * abs(level) and curve.first < curve.means[0]
    if (blew_up or max(curve.means) > start + _BLOW_UP * scale) and level > curve.first / 2 > 0:
        top = max(curve.means)
        return f"the loss rose from {curve.first:.3g} to {top:.3g}, and is still at {level:.3g}"
    return None


def large_steps(patient: TracedPatient, evidence: Evidence) -> str | None:
    """A rate that is too high may still let the loss fall some of the way."""
    curve = evidence.curve
    if (
        evidence.step < _STALL_STEPS
        or not curve.means
        or not curve.level > _FAR_FALLEN * curve.first > 0
    ):
        return None
    if patient.index.is_adversarial or not _is_slow(curve):
        return None
    if _has_overshot(curve) and curve.level > curve.first / 2:
        rise = f"from {curve.first:.3g} to {max(curve.means):.3g}"
        return f"the loss overshot, {rise}, and has levelled off at {curve.level:.3g}"
    groups = [group for each in patient.index.optimizers for group in each.param_groups]
    # Adam and its kin move each weight by about the rate, whatever its gradient.
    if evidence.initial and any("eps" in group for group in groups):
        names = [name for p, name in patient.index.parameter_names.items() if p.ndim > 1]
        sizes = [size for name in names if (size := evidence.initial.get(name, (0, 0))[1])]
        if sizes and evidence.rates.peak > _LARGE_RATE * statistics.median(sizes):
            return (
                f"the learning rate of {evidence.rates.peak:.2g} is about as large as the initial "
                "weights"
            )
    return None


def _has_overshot(curve: LossCurve) -> bool:
    """Whether the loss rose above its first value, by more than the batches' noise."""
    noise = statistics.pstdev(curve.baseline) if curve.baseline else 0.0
    return max(curve.means, default=0) > curve.first + max(_OVERSHOOT * abs(curve.first), 2 * noise)


def frozen_at_random(patient: TracedPatient, evidence: Evidence) -> str | None:
    """The loss still falls behind frozen random layers, but not as far as it could."""
    curve = evidence.curve
    if evidence.step < _STALL_STEPS or not curve.start or curve.level < _FAR_FALLEN * curve.start:
        return None
    layers = frozen.never_trained(patient, frozen.frozen_weights(patient))
    return f"the frozen weights of {listed(layers)} look random" if layers else None


def _is_slow(curve: LossCurve) -> bool:
    half = len(curve.means) // 2
    middle = statistics.fmean(curve.means[max(0, half - 1) : half + 2])
    return middle - curve.level < _SLOW_FALL * abs(middle) or curve.is_flat()


def share_of_blind_loss(patient: TracedPatient) -> float:
    """The loss over the loss with outputs and targets mismatched; NaN if that cannot be told."""
    try:
        trace = patient.forward_trace
        given = [one for one in supervised(trace, patient.batch) if one.shuffled_loss > 0]
        if given:
            return min(one.loss / min(one.shuffled_loss, 2 * one.chance_loss) for one in given)
        own, blind = sum(trace.losses), _loss_with_rolled_outputs(patient)
        return 1 - (blind - own) / max(abs(blind), abs(own))
    except (UncheckableError, ZeroDivisionError):
        return math.nan


def _loss_with_rolled_outputs(patient: TracedPatient) -> float:
    """Each output of the model goes to another example, whatever the loss then does with it."""
    rolled = 0

    def roll(tensor: Tensor) -> Tensor:
        nonlocal rolled
        if not (tensor.is_floating_point() and tensor.ndim and len(tensor) > 1):
            return tensor
        rolled += 1  # Two views of the same examples must not move together.
        return tensor.roll(1 + (rolled - 1) % (len(tensor) - 1), 0)

    with patient.sandbox() as guard, changing_outputs(patient, roll):
        batch = patient.part_that_fits(patient.batch)
        trace = trace_step(patient.algorithm, patient.index, guard, batch, backward=False)
    return sum(trace.losses) if rolled and trace.losses and not trace.error else math.nan
