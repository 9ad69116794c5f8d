"""One class that swamps the others, while the model predicts only it."""

import math
import statistics
from typing import Any

import torch
from torch import Tensor

from stoker._run.findings import Finding
from stoker.doctor._causes import passes
from stoker.doctor._causes.roles import Roles, class_numbers
from stoker.doctor._evidence import Evidence
from stoker.doctor._patient import TracedPatient, finding

_MAJORITY, _SUSPECT_MAJORITY, _MAX_CLASSES, _EXAMPLES, _MIN_TARGETS = 0.8, 0.7, 100, 1024, 128
_MIN_RARE, _RARE_RECALL, _COLLAPSED, _STILL_FALLING = 8, 0.03, 0.01, 0.08


def one_class(patient: TracedPatient, evidence: Evidence) -> str | None:
    """It waits, as many a model starts out with the majority and finds the rare classes later."""
    if not passes.is_late(evidence) or not passes.can_score(patient):
        return None
    roles = passes.roles_in(patient, evidence)
    if not roles or (roles.classes or 0) > _MAX_CLASSES:
        return None
    if _majority_share(roles, [patient.batch]) < _SUSPECT_MAJORITY:
        return None
    found = evidence.results["imbalance"] = _imbalance(patient, evidence, roles)
    return "the model predicts only one class" if found else None


def class_imbalance(patient: TracedPatient, evidence: Evidence) -> Finding | None:
    found: Finding | None = evidence.results.get("imbalance")
    return found


def _majority_share(roles: Roles, batches: list[Any]) -> float:
    found = (class_numbers(roles.targets(batch), roles.classes) for batch in batches)
    if not (
        labels := [x.flatten()[:: 1 + 2 * (x.numel() // 4096)] for x in found if x is not None]
    ):
        return 0.0
    values = torch.cat(labels)
    values = values[values >= 0]
    return int(values.unique(return_counts=True)[1].max()) / len(values) if len(values) else 0.0


def _imbalance(patient: TracedPatient, evidence: Evidence, roles: Roles) -> Finding | None:
    batches = evidence.batches(patient, 4)
    if _majority_share(roles, batches) < _SUSPECT_MAJORITY:
        return None
    batches = passes.sample(patient, evidence, _EXAMPLES)
    if not (scored := passes.class_scores(patient, evidence, roles, batches)):
        return None
    scores, labels = scored
    counts = labels.bincount(minlength=scores.shape[1])
    major, share = int(counts.argmax()), int(counts.max()) / len(labels)
    rare = labels != major
    if not rare.any() and len(labels) >= _MIN_TARGETS and roles.classes:
        return finding(
            "class-imbalance",
            f"All {len(labels)} targets that were read are the class {major}, so the model learns "
            "to predict nothing else.",
            "Check how the targets are made: `ToTensor` divides a mask by 255, and a cast to "
            "integers then leaves zeros. If the other classes are that rare, draw them more often.",
        )
    if share < _MAJORITY or rare.sum() < _MIN_RARE:
        return None
    if (scores.argmax(1) != major)[rare].float().mean() > _RARE_RECALL:
        return None
    # The mean score of each class stands for its prior, and without that all have equal odds.
    before, after = (_mean_recall(x.argmax(1), labels) for x in (scores, scores - scores.mean(0)))
    # A model of rare events may be well calibrated, and never find one likely.
    by_loss = [math.isnan(each[-1][2]) for each in evidence.scores.values()]
    is_harm = not (by_loss and all(by_loss)) or roles.is_dense(batches[0])
    has_collapsed = scores.log_softmax(1).std(0).max() < _COLLAPSED  # That has another cause.
    return finding(
        "class-imbalance",
        f"The class {major} makes up {share:.0%} of the targets, and after {evidence.step} steps "
        "the model predicts next to nothing else, so its accuracy says little. Its mean recall "
        f"over the classes is {before:.2f}, and {after:.2f} after subtracting each class's mean "
        "score.",
        "Weight the classes in the loss (`weight`, `pos_weight`), sample rare ones more often "
        "with a `WeightedRandomSampler`, or lower the threshold. Judge by recall or average "
        "precision.",
        "warning" if is_harm and _is_stuck(evidence) and not has_collapsed else "note",
    )


def _mean_recall(predicted: Tensor, labels: Tensor) -> float:
    return statistics.fmean(
        float((predicted[labels == c] == c).float().mean()) for c in labels.unique()
    )


def _is_stuck(evidence: Evidence) -> bool:
    """Validation's examples stay the same, so its scores show a slow fall that batches hide."""
    scores = evidence.scores.get(evidence.valid_key, [])
    if not (earlier := [loss for step, loss, _, _ in scores if step <= evidence.step / 2]):
        return evidence.curve.is_flat()
    return scores[-1][1] > (1 - _STILL_FALLING) * earlier[-1] and len(scores) > len(earlier)
