"""Scores that come from other weights than those that are trained."""

from stoker._run.findings import Finding
from stoker._utils import trees
from stoker.doctor._causes import passes
from stoker.doctor._evidence import Evidence
from stoker.doctor._patient import TracedPatient, finding

_EXAMPLES, _MIN_FALL, _NEAR_START, _BEHIND, _CLOSED, _RECENT = 128, 0.3, 0.25, 0.5, 0.6, 0.6


def still_scores(patient: TracedPatient, evidence: Evidence) -> str | None:
    """An average of the weights may lag at first, so it has until the end to catch up."""
    start, trained = evidence.curve.start or 0, passes.recent_loss(evidence)
    if patient.valid is None or not (fall := start - trained) > _MIN_FALL * abs(start):
        return None
    for key, scores in evidence.scores.items():
        losses = [score[1] for score in scores]
        # Any other set may be from another distribution on purpose.
        if key != evidence.valid_key and not key.startswith(("ema", "swa")):
            continue
        step, latest, _, then = scores[-1]
        is_recent = evidence.is_last and step > _RECENT * evidence.step
        is_behind = is_recent and then + _BEHIND * fall < latest == min(losses)
        stays = len(losses) > 2 and len(set(losses)) == 1
        if stays or (is_behind and abs(losses[0] - start) < _NEAR_START * abs(start)):
            evidence.results["key"] = key
            return f"`{key}` has gone from {losses[0]:.3g} to {losses[-1]:.3g}"
    return None


def stale_weights(patient: TracedPatient, evidence: Evidence) -> Finding | None:
    if not passes.can_score(patient):
        return None
    key, trained = evidence.results["key"], passes.recent_loss(evidence)
    logged = evidence.scores[key][-1][1]
    if not (batches := passes.sample(patient, evidence, _EXAMPLES, valid=True)):
        return None
    own = passes.mean_loss(patient, evidence, batches)
    # A squared error's mean over a few examples is off by about this share of itself.
    luck = (2 / sum(map(trees.count_examples, batches))) ** 0.5
    if not logged - own > _CLOSED * (logged - trained) > 0 or logged - own < 3 * luck * logged:
        return None
    return finding(
        "stale-weights",
        f"`{key}` is still {logged:.3g}, but the weights that are trained score {own:.3g} on the "
        "validation data. So other weights are scored, which are still close to the initial "
        "weights.",
        "Score the model that is trained, not an earlier copy. For a moving average, choose a "
        f"decay whose memory, 1 / (1 - decay), is far below the run's {evidence.step} steps.",
    )
