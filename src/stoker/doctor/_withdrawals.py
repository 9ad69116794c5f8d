"""Taking back a warning that the run has since disproved."""

import math
from collections.abc import Callable, Container, Iterable

from stoker.doctor._causes.family import STALL
from stoker.doctor._causes.optimization.symptoms import LEARNT, share_of_blind_loss
from stoker.doctor._checks import periodic
from stoker.doctor._evidence import Evidence
from stoker.doctor._patient import TracedPatient

# It gets the step of the finding, and gives the reason to withdraw it, as a clause.
Disproof = Callable[[TracedPatient, Evidence, int], str | None]

# To have learned, the loss must lose these shares of the first loss, and of that at the finding.
_FALL_FROM_START, _FALL_SINCE = 0.5, 0.3
_RECOVERED_FALL, _RECOVERED_SHARE_OF_BEST_FALL = 0.1, 0.7
_VALIDATION_FALL = 0.25


def disproved(
    patient: TracedPatient,
    evidence: Evidence,
    standing: Iterable[tuple[str, str, int]],
    blamed: Container[str],
) -> dict[str, str]:
    """The reason for each code to withdraw. `blamed` are those given for a loss that did badly."""
    reasons = {}
    for code, severity, step in standing:
        disproof = _DISPROOFS.get(code, _has_generalised if code in blamed else None)
        if not disproof or severity == "error" or step >= evidence.step:
            continue
        if evidence.curve.start is not None and (reason := disproof(patient, evidence, step)):
            reasons[code] = reason
    return reasons


def _is_below(loss: float, reference: float, share: float) -> bool:
    return loss < reference - share * abs(reference)


def _has_learnt(patient: TracedPatient, evidence: Evidence, step: int) -> str | None:
    """A fall to the targets' mean does not count, so the model must also use its input."""
    curve = evidence.curve
    assert curve.start is not None
    then, now = curve.level_at(step), curve.level
    has_fallen = _is_below(now, curve.start, _FALL_FROM_START) and _is_below(now, then, _FALL_SINCE)
    if not has_fallen or share_of_blind_loss(patient) > LEARNT:
        return None
    return f"the run has learned after all, and its loss has fallen from {then:.3g} to {now:.3g}"


def _has_generalised(patient: TracedPatient, evidence: Evidence, step: int) -> str | None:
    """A model can learn wrong targets by heart, so the validation loss must have fallen too."""
    latest = [scores[-1][1] for scores in evidence.scores.values()]
    start = evidence.curve.start or 0.0
    if latest and not _is_below(min(latest), start, _VALIDATION_FALL):
        return None
    return _has_learnt(patient, evidence, step)


def _has_recovered(patient: TracedPatient, evidence: Evidence, step: int) -> str | None:
    curve = evidence.curve
    assert curve.start is not None
    enough = curve.start - _RECOVERED_SHARE_OF_BEST_FALL * (curve.start - curve.best)
    if (
        curve.risen
        or curve.level > enough
        or not _is_below(curve.level, curve.start, _RECOVERED_FALL)
    ):
        return None
    return f"the loss has come down again, to {curve.level:.3g}"


def _have_revived(patient: TracedPatient, evidence: Evidence, step: int) -> str | None:
    curve, trace = evidence.curve, patient.forward_trace
    is_sound = trace.activations and not trace.error and math.isfinite(sum(trace.losses))
    if not (is_sound and _is_below(curve.level, curve.start or 0.0, _FALL_SINCE)):
        return None
    return None if periodic.dead_units(patient) else "enough of the units pass a gradient again"


def _has_new_best(patient: TracedPatient, evidence: Evidence, step: int) -> str | None:
    """The finding does not say which validation set it was about, so all must have one."""
    bests = {
        name: min(scores, key=lambda score: score[1]) for name, scores in evidence.scores.items()
    }
    if not bests or any(at <= step for at, *_ in bests.values()):
        return None
    name, (at, loss, _, _) = next(iter(bests.items()))
    return f"`{name}` came to a new best of {loss:.3g} at step {at}"


_DISPROOFS: dict[str, Disproof] = {
    **dict.fromkeys((*STALL, "lr-too-high", "vanishing-gradients"), _has_learnt),
    "not-learning": _has_generalised,
    "diverging": _has_recovered,
    "dead-units": _have_revived,
    "overfitting": _has_new_best,
}
