"""Targets that nothing predicts, and targets that the input gives away."""

import statistics
from typing import Any

import torch

from stoker._data.source import count_batches
from stoker._run.findings import Finding
from stoker.doctor._causes import passes
from stoker.doctor._causes.examples.predictability import EXAMPLES, Predictability, predictability
from stoker.doctor._causes.roles import Roles, changed, roles_of
from stoker.doctor._checks.curves import BLOCK
from stoker.doctor._evidence import FORWARD, Evidence
from stoker.doctor._patient import TracedPatient, finding
from stoker.doctor._sampling import tensors_of

_PAIRING_FIX = (
    "Keep each input with its own target: look for lists or folders that are sorted, shuffled, "
    "filtered or split apart, and for a collate function that reorders only one of the two."
)
_PROBE_STEPS, _SCREENED, _SCORED_BATCHES = 4.0, 128, 4
_FIRST_EPOCH_FALL, _MIN_EPOCHS, _TELLS_APART, _MIN_STEPS = 0.15, 3, 0.1, 50
_MANY, _FAINT_COST, _FAINT_SIGMAS = 4096, 75.0, 2.0  # The cost is that of 32 batches.
_WEAK = 0.33  # This is a correlation, or one as a share of the other split's.
_MIN_ROWS, _MIN_COLUMNS, _MAX_COLUMNS, _CONFIRMING_BATCHES, _COPY = 8, 3, 512, 8, 1 - 1e-6


def unexplained_targets(patient: TracedPatient, evidence: Evidence) -> str | None:
    """A falling loss proves nothing if the model may know the examples, or the mean mask."""
    if not passes.is_settled(evidence) or patient.index.is_adversarial:
        return None
    if len(tensors := tensors_of(patient.batch)) < 2:
        return None
    is_dense = sum(x.ndim > 2 for x in tensors) > 1
    if not (is_dense or _is_blind(patient, evidence) or _may_know_by_heart(patient, evidence)):
        return None
    if not (roles := passes.roles_in(patient, evidence)):
        return None
    for examples in (_SCREENED, EXAMPLES):
        found = predictability(roles, passes.sample(patient, evidence, examples, least=_SCREENED))
        if found and not found.is_absent and found.correlation > _WEAK:
            return None
    if not found or not ((found.is_absent and found.is_continuous) or _is_blind(patient, evidence)):
        return None
    return "a simple probe can hardly predict the targets from the inputs"


def _is_blind(patient: TracedPatient, evidence: Evidence) -> bool:
    """Whether the latest step's loss would have been about the same with other targets."""
    known = [one for one in patient.forward_trace.comparisons if one.shuffled_loss > 0]
    is_blind = all(one.loss > (1 - _TELLS_APART) * one.shuffled_loss for one in known)
    return bool(known) and is_blind and evidence.step >= _MIN_STEPS


def _may_know_by_heart(patient: TracedPatient, evidence: Evidence) -> bool:
    """In the first epoch each example is new, so there the training loss is a held-out loss."""
    curve, epoch = evidence.curve, count_batches(patient.train) or evidence.step
    if evidence.step < _MIN_EPOCHS * epoch or curve.start is None:
        return False
    if (blocks := epoch // (BLOCK * curve.span)) < 2:
        return True
    level = curve.means[min(blocks, len(curve.means)) - 1]
    guesses = [one.chance_loss for one in patient.forward_trace.comparisons if one.num_classes]
    start = min([curve.start, *guesses])
    return level > start - _FIRST_EPOCH_FALL * abs(start)


def unrelated_targets(patient: TracedPatient, evidence: Evidence) -> Finding | None:
    if patient.index.is_adversarial or not (roles := passes.roles_in(patient, evidence)):
        return None
    train = passes.sample(patient, evidence, EXAMPLES, least=_SCREENED)
    evidence.budget.spend(_PROBE_STEPS)
    if not (seen := predictability(roles, train)):
        return None
    is_weak = seen.is_absent or seen.correlation < _WEAK
    if not is_weak and not evidence.results.get(passes.VALIDATION_IS_WORSE):
        return None
    valid = passes.sample(patient, evidence, EXAMPLES, valid=True, least=_SCREENED)
    evidence.budget.spend(_PROBE_STEPS)
    held = predictability(roles, valid) if valid else None
    if held and held.is_clear and seen.correlation < _WEAK * held.correlation:
        # Some targets may be right, as when a missing file shifts all the labels after it.
        if all(_tells_apart(patient, evidence, roles, batches) for batches in (train, valid)):
            return None
        if roles.classes is None and not _is_used(patient, evidence, roles, train[0]):
            return None
        return _unrelated("training", seen, f", against {held.correlation:.2f} in validation")
    if not seen.is_absent:
        # A smaller sample has less power, so training's is cut to its size.
        is_lost = held and held.is_absent and held.correlation < seen.correlation / 4
        seen = predictability(roles, train[: len(valid)]) if is_lost else None
        if not (held and seen and seen.is_clear) or _tells_apart(patient, evidence, roles, valid):
            return None
        return _unrelated("validation", held, f", against {seen.correlation:.2f} in training")
    if held and not held.is_absent:
        return None
    # The model may have found what the probes cannot, or the loss may not use this tensor at all.
    epochs = evidence.step / (count_batches(patient.train) or evidence.step)
    fresh = valid or (train if epochs < _MIN_EPOCHS or roles.is_dense(train[0]) else [])
    if fresh and _tells_apart(patient, evidence, roles, fresh):
        return None
    if roles.classes is None and not _is_used(patient, evidence, roles, train[0]):
        return None
    if not seen.is_continuous and not evidence.results.get(passes.VALIDATION_IS_WORSE):
        return None
    if valid and _has_faint_skill(patient, evidence, roles):
        return None
    detail = ". Nor does the model do better on new examples" if fresh else ""
    if passes.recent_loss(evidence) < (evidence.curve.start or 0) / 2 and epochs >= _MIN_EPOCHS:
        detail += ". The loss can still fall, because a model can memorize examples"
    return _unrelated("training", seen, detail)


def _unrelated(split: str, found: Predictability, detail: str) -> Finding:
    verdict = "no better than" if found.is_absent else "little better than"
    return finding(
        "unrelated-targets",
        f"The {split} targets do not seem to belong to their inputs. On {found.examples} examples, "
        f"linear, quadratic and nearest-neighbor probes do {verdict} chance: their held-out "
        f"predictions correlate with the targets by at most {found.correlation:.2f}{detail}.",
        f"{_PAIRING_FIX} If they match, look for a transform that destroys the input.",
    )


def _with_other_targets(roles: Roles, batches: list[Any]) -> list[Any]:
    return [changed(batch, roles.target, lambda y: y.roll(1, 0)) for batch in batches]


def _tells_apart(
    patient: TracedPatient, evidence: Evidence, roles: Roles, batches: list[Any]
) -> bool:
    """Whether the model's loss is clearly higher with other examples' targets."""
    if not passes.can_score(patient):
        return False
    gap, noise, other = _gap(patient, evidence, roles, batches[:_SCORED_BATCHES])
    return gap > max(_TELLS_APART * abs(other), 3 * noise)


def _has_faint_skill(patient: TracedPatient, evidence: Evidence, roles: Roles) -> bool:
    """A signal that is too weak for the probes may show in the loss on more examples."""
    if not passes.can_score(patient) or evidence.budget.left < _FAINT_COST:
        return False
    if len(batches := passes.sample(patient, evidence, _MANY, valid=True)) <= _SCORED_BATCHES:
        return False
    gap, noise, _ = _gap(patient, evidence, roles, batches)
    return gap > _FAINT_SIGMAS * noise


def _gap(
    patient: TracedPatient, evidence: Evidence, roles: Roles, batches: list[Any]
) -> tuple[float, float, float]:
    """What other examples' targets add to the loss, its standard error, and the loss with them."""
    evidence.budget.spend(2 * len(batches))
    with passes.scoring(patient):
        own = passes.losses_on(patient, batches)
        other = passes.losses_on(patient, _with_other_targets(roles, batches))
    gaps = [wrong - right for right, wrong in zip(own, other, strict=True)]
    noise = statistics.stdev(gaps) / len(gaps) ** 0.5 if len(gaps) > 1 else 0
    return statistics.fmean(gaps), noise, statistics.fmean(other)


def _is_used(patient: TracedPatient, evidence: Evidence, roles: Roles, batch: Any) -> bool:
    if not passes.can_score(patient):
        return False
    pair = [batch], _with_other_targets(roles, [batch])
    if roles.inputs(batch).shape == roles.targets(batch).shape:
        # If it changes the model's output it is a second input, as of a preferred and a rejected.
        evidence.budget.spend(2 * FORWARD)
        if passes.outputs_differ(patient, *pair):
            return False
    return len({passes.mean_loss(patient, evidence, batches) for batches in pair}) > 1


def target_leak(patient: TracedPatient) -> Finding | None:
    """A column of the input that is the target, up to its scale."""
    tensors = tensors_of(patient.batch)
    if not any(x.ndim in (2, 3) and _MIN_COLUMNS <= x[0].numel() <= _MAX_COLUMNS for x in tensors):
        return None
    roles = roles_of(patient.batch, patient.partial_trace) if len(tensors) > 1 else None
    if not roles or roles.classes is None or _copied_column(roles, [patient.batch]) is None:
        return None
    batches = patient.batches(_CONFIRMING_BATCHES)
    rows = sum(len(roles.inputs(batch)) for batch in batches)
    if rows < 4 * _MIN_ROWS or (column := _copied_column(roles, batches)) is None:
        return None
    place = torch.unravel_index(torch.tensor(column), roles.inputs(patient.batch).shape[1:])
    return finding(
        "target-leak",
        f"The input holds the target: in all of {rows} examples, `input[:, "
        f"{', '.join(str(int(i)) for i in place)}]` is the target, up to its scale. The scores "
        "will look excellent, and the model useless where that value is not known.",
        "Drop the target's column from the features. For a time series, end the input window "
        "before the value to be predicted.",
    )


def _copied_column(roles: Roles, batches: list[Any]) -> int | None:
    x, y = roles.inputs(batches[0]), roles.targets(batches[0])
    if not x.is_floating_point() or y.numel() != len(x) or x[0].numel() > _MAX_COLUMNS:
        return None
    batches = [batch for batch in batches if roles.inputs(batch).shape[1:] == x.shape[1:]]
    x = torch.cat([roles.inputs(batch).flatten(1) for batch in batches]).cpu().double()
    y = torch.cat([roles.targets(batch).flatten() for batch in batches]).cpu().double()
    if len(y) < _MIN_ROWS or x.shape[1] < _MIN_COLUMNS:
        return None
    x, y = x - x.mean(0), y - y.mean()
    best, column = ((y @ x).square() / (x.square().sum(0) * (y @ y))).nan_to_num(0, 0, 0).max(0)
    return int(column) if best > _COPY else None
