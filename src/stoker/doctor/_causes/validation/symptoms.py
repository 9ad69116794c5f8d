"""Signs in the validation scores."""

from stoker.doctor._causes import passes
from stoker.doctor._evidence import Evidence
from stoker.doctor._patient import TracedPatient

_EXAMPLES = 64
_MIN_FALL, _GAP_OF_FALL, _GAP_OF_LOSS, _FAR_BELOW = 0.1, 0.2, 0.25, 0.2


def latest_score(patient: TracedPatient, evidence: Evidence) -> tuple[float, float] | None:
    """The newest validation loss, and the training loss at that time."""
    scores, recent = evidence.scores.get(evidence.valid_key), passes.recent_loss(evidence)
    if scores and scores[-1][0] == evidence.step:
        return scores[-1][1], min(scores[-1][3], recent)  # An epoch's mean lags behind its end.
    # The last row may still be open, and in a run of one epoch it holds the only score.
    is_unscored = evidence.occasion == "end" and passes.can_score(patient)
    if is_unscored and (batches := passes.sample(patient, evidence, _EXAMPLES, valid=True)):
        return passes.mean_loss(patient, evidence, batches), recent
    return (scores[-1][1], scores[-1][3]) if scores else None


def is_below_zero(
    patient: TracedPatient, evidence: Evidence, trained: float, evaluated: float
) -> bool:
    """A loss on classes cannot be negative. A bonus beside it can, but is alike in both modes."""
    curve = evidence.curve
    if not evaluated < 0 <= min(trained, curve.best):
        return False
    is_far = trained - evaluated > max(trained, _GAP_OF_FALL * abs(curve.start or 0))
    return is_far and any(one.num_classes for one in patient.forward_trace.comparisons)


def validation_gap(patient: TracedPatient, evidence: Evidence) -> str | None:
    """A model that merely overfits has once done well, so only the best score counts."""
    scores, start = evidence.scores.get(evidence.valid_key, []), evidence.curve.start
    if start is None or patient.valid is None or patient.index.is_adversarial:
        return None
    if not (score := latest_score(patient, evidence)):
        return None
    latest, trained = score
    best = min([latest, *(loss for _, loss, _, _ in scores)])
    fall, gap = start - trained, best - trained
    is_behind = fall > _MIN_FALL * abs(start) and gap > _GAP_OF_FALL * fall
    is_worse = gap > _GAP_OF_LOSS * abs(trained) and (is_behind or gap > abs(start))
    is_better = evidence.is_last and 0 <= latest < _FAR_BELOW * trained and trained > start / 10
    if not (is_worse or is_better or is_below_zero(patient, evidence, trained, latest)):
        return None
    evidence.results[passes.VALIDATION_IS_WORSE] = is_worse
    return f"the validation loss is at best {best:.3g}, and the training loss {trained:.3g}"
