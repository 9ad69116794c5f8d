"""Checks that are made now and then during the run."""

import math
import statistics
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from stoker._algorithms.optimizers import parameters_of
from stoker._parallel.mesh import differing_copies
from stoker._run.findings import Finding
from stoker._utils import trees
from stoker.doctor._checks import gradient_flow, leakage
from stoker.doctor._checks.curves import LossCurve
from stoker.doctor._checks.losses import supervised
from stoker.doctor._initial_weights import sampled
from stoker.doctor._model_index import ModelIndex
from stoker.doctor._module_names import listed
from stoker.doctor._patient import TracedPatient, finding
from stoker.doctor._sampling import peek
from stoker.doctor._trace import Trace

_STALL_STEPS = 200
_STALLED_FALL, _IDLE_FALL = 0.1, 0.02  # These are shares of the first loss.
_TRAIN_BATCHES, _VALID_BATCHES = 4, 12
# The loss as a share of the loss by chance, or of the loss with shuffled targets.
_LEARNT, _NEAR_CHANCE, _AT_CHANCE = 0.5, 0.9, 0.995
_NEAR_SHUFFLED, _NEAR_SHUFFLED_UNTRAINED = 0.97, 0.8  # An untrained model may be right by luck.
_LUCK_SIGMAS, _MIN_LUCK, _MAX_LUCK = 2.5, 0.004, 0.03  # The bounds are shares of the loss.
_MIN_UPDATES, _LOST_SHARE = 100, 0.85
_MIN_TIMED_STEPS, _MIN_WAIT_SECONDS, _MIN_WAIT_PER_STEP, _WAIT_OVER_TRAINING = 8, 0.3, 0.008, 2


def dead_units(patient: TracedPatient) -> Finding | None:
    return gradient_flow.dead_units(patient, patient.forward_trace)


def eval_mode(patient: TracedPatient) -> Finding | None:
    found = leakage.left_in_eval(patient, patient.forward_trace, "")
    return found if found and found.severity != "note" else None


def has_learnt(trace: Trace, batch: Any) -> bool:
    given = supervised(trace, batch)
    return any(one.loss < _LEARNT * min(one.shuffled_loss, one.chance_loss) for one in given)


def not_learning(patient: TracedPatient, curve: LossCurve, step: int) -> Finding | None:
    """A flat curve may be a converged one. So ask: does the loss mind if targets are swapped?"""
    if not curve.means or curve.start is None:
        return None
    level, flat = curve.level, curve.is_flat()
    stalled = step >= _STALL_STEPS and level > curve.start - _STALLED_FALL * abs(curve.start)
    if not (flat or stalled):
        return None
    if has_learnt(patient.forward_trace, patient.batch):
        return None
    fix = (
        "Check that the targets belong to the inputs and that the inputs reach the output, then "
        "try other learning rates. `examine(..., thorough=True)` tries that for you."
    )
    course = f"In {step} steps the loss has gone from {curve.start:.3g} to {level:.3g}"
    if not (score := _score(patient, patient.batches(_TRAIN_BATCHES))):
        idle = flat and level > curve.start - _IDLE_FALL * abs(curve.start)
        return finding("not-learning", f"{course}.", fix, "note") if idle else None
    loss, shuffled, chance, noise = score
    share = _NEAR_SHUFFLED_UNTRAINED if loss > chance else _NEAR_SHUFFLED
    data, guessing = "training", flat and loss > share * shuffled
    if stalled and not guessing and loss > _NEAR_CHANCE * chance:  # It may be learning by heart.
        if patient.valid is not None:
            batches = peek(patient.valid, _VALID_BATCHES, rows=trees.count_examples(patient.batch))
            data, (loss, shuffled, chance, noise) = "validation", _score(patient, batches) or score
        luck = max(_MIN_LUCK * loss, min(_MAX_LUCK * loss, _LUCK_SIGMAS * noise))
        guessing = loss > _AT_CHANCE * chance and shuffled - loss < luck
    if not guessing:
        return None
    return finding(
        "not-learning",
        f"{course}, and the model does no better than guessing: on {data} data it scores "
        f"{loss:.3g} with the right targets and {shuffled:.3g} with shuffled targets.",
        fix,
    )


def _score(
    patient: TracedPatient, batches: Sequence[Any]
) -> tuple[float, float, float, float] | None:
    """The mean loss, shuffled loss and chance loss, and the first two's gap's standard error."""
    rows = []
    for batch in batches:
        trace = patient.dry_run(batch, backward=False)
        given = supervised(trace, batch)
        for found in given or trace.comparisons:
            if math.isfinite(found.shuffled_loss):
                chance = found.chance_loss if given else found.shuffled_loss
                rows.append((found.loss, found.shuffled_loss, chance))
    if not rows:
        return None
    loss, shuffled, chance = map(statistics.fmean, zip(*rows, strict=True))
    noise = statistics.pstdev([row[1] - row[0] for row in rows]) / math.sqrt(len(rows))
    return loss, shuffled, chance, noise


def sample_narrow_weights(index: ModelIndex) -> dict[Tensor, Tensor]:
    """Some values of each 16-bit weight matrix that one of PyTorch's own optimizers updates."""
    return {
        parameter: sampled(parameter).clone()
        for optimizer in index.optimizers
        if type(optimizer).__module__.startswith("torch.")  # Others may keep the rounding error.
        for parameter in parameters_of(optimizer)
        if parameter.requires_grad and parameter.itemsize < 4 and parameter.ndim > 1
    }


def lost_updates(index: ModelIndex, before: dict[Tensor, Tensor]) -> Finding | None:
    rated = {p for o in index.optimizers for g in o.param_groups if g["lr"] for p in g["params"]}
    due_in, lost_in = {}, {}
    for parameter, old in before.items():
        if parameter in rated and parameter.grad is not None and not parameter.grad.is_sparse:
            has_gradient = sampled(parameter.grad) != 0
            due_in[parameter] = int(has_gradient.sum())
            lost_in[parameter] = int((has_gradient & (sampled(parameter) == old)).sum())
    due, lost = sum(due_in.values()), sum(lost_in.values())
    if due < _MIN_UPDATES or lost < _LOST_SHARE * due:
        return None
    worst = max(due_in, key=lambda parameter: lost_in[parameter] / (due_in[parameter] + 1))
    return finding(
        "lost-updates",
        f"{lost / due:.0%} of the {str(worst.dtype).removeprefix('torch.')} weights that had a "
        "gradient did not move in this step: their updates are too small for 16 bits, and are "
        "rounded away.",
        "Keep the weights in float32, and pass `precision='bf16'` to `GradientDescent`.",
        where=index.parameter_names.get(worst),
    )


def data_starved(steps: int, waiting: float, training: float) -> Finding | None:
    """From the seconds spent in so many steps. A tiny model outruns any loader, at no real cost."""
    limit = max(_MIN_WAIT_SECONDS, _MIN_WAIT_PER_STEP * steps, _WAIT_OVER_TRAINING * training)
    if steps < _MIN_TIMED_STEPS or waiting < limit:
        return None
    return finding(
        "data-starved",
        f"Each step waits {1000 * waiting / steps:.0f} ms for its batch, and then trains for "
        f"{1000 * training / steps:.1f} ms. That wait is "
        f"{waiting / (waiting + training):.0%} of the time.",
        "Raise the DataLoader's `num_workers`, or decode and transform the data once, beforehand.",
    )


def replica_drift(index: ModelIndex) -> Finding | None:
    """All ranks call this together."""
    named = index.parameter_names.items()
    found = differing_copies({n: p for p, n in named if not torch.nn.parameter.is_lazy(p)})
    if not found:
        return None
    first, rank, names = found
    return finding(
        "replica-drift",
        f"Rank {rank} has different values of {listed(names)} than rank {first}, so the ranks no "
        "longer train the same model.",
        "Change weights and learning rates in the same way on every rank: look for code that "
        "depends on the rank, on random numbers, or on `main_process_only`.",
        "error",
        where=names[0],
    )
