"""What the validation data shows without the model: its classes, and whether it stays the same."""

import collections
from typing import Any

import torch

from stoker._run.findings import Finding
from stoker.doctor._causes import passes
from stoker.doctor._causes.roles import roles_of
from stoker.doctor._checks.data import first_validation, validation_reads
from stoker.doctor._evidence import Evidence
from stoker.doctor._patient import TracedPatient, finding
from stoker.doctor._sampling import (
    can_peek_in_use,
    draw,
    labels_of,
    reachable_indices,
    tensors_of,
)

_MIN_CHANGE = 0.05
_EXAMPLES, _ROWS, _MIN_OF_CLASS, _MIN_SCREENED = 512, 32, 10, 16
_UNSEEN_SHARE, _ABSENT_SHARE, _LONG_TAIL = 0.08, 0.35, 50


def random_validation(patient: TracedPatient) -> Finding | None:
    """Inputs that differ between two reads, while their labels stay."""
    if reachable_indices(patient.valid) is None or len(tensors_of(patient.batch)) < 2:
        return None
    if len(reads := validation_reads(patient)) < 3:
        return None
    _, first, second = reads
    pairs = zip(tensors_of(first), tensors_of(second), strict=False)
    if all(torch.equal(*pair) for pair in pairs):
        return None
    roles = roles_of(patient.batch, patient.trace)
    # Masked tokens, noise and views are drawn anew on purpose where there is no label.
    if not roles or roles.classes is None or not roles.inputs(first).is_floating_point():
        return None
    x, again = roles.inputs(first), roles.inputs(second)
    has_label = roles.classes or roles.targets(first)[0].numel() == 1
    if not has_label or not torch.equal(roles.targets(first), roles.targets(second)):
        return None
    if x.shape != again.shape or (change := float((x - again).std() / x.std())) < _MIN_CHANGE:
        return None
    moved = int((x != again).reshape(len(x), -1).any(1).sum())
    return finding(
        "random-validation",
        f"Validation is random: {moved} of {len(x)} examples that were read twice came back with "
        f"other inputs, which differ by {change:.0%} of their spread. So the same weights score "
        "differently each time, and usually worse than they should.",
        "Give validation its own transform, without random choices. The subsets from "
        "`random_split` share one dataset, and so its transform.",
    )


def bad_split(patient: TracedPatient) -> Finding | None:
    """One batch of each raises the suspicion. Sorted streams would say nothing of the rest."""
    if reachable_indices(patient.valid) is None or reachable_indices(patient.train) is None:
        return None
    if not (train := _labels([patient.batch])) or not (valid := _labels(first_validation(patient))):
        return None
    if min(train.total(), valid.total()) < _MIN_SCREENED:
        return None
    if max(_missing(train, valid, 4)[0], _missing(valid, train, 4)[0]) < _ABSENT_SHARE:
        return None
    splits = (draw(data, _EXAMPLES // _ROWS, _ROWS) for data in (patient.train, patient.valid))
    return _lopsided(patient, *splits)


def unseen_classes(patient: TracedPatient, evidence: Evidence) -> Finding | None:
    if labels_of(patient.batch) is None or not can_peek_in_use(patient.train):
        return None
    splits = (passes.sample(patient, evidence, _EXAMPLES, valid=valid) for valid in (False, True))
    return _lopsided(patient, *splits)


def _lopsided(patient: TracedPatient, *splits: list[Any]) -> Finding | None:
    train, valid = map(_labels, splits)
    for has, lacks, limit, names in (
        (valid, train, _UNSEEN_SHARE, ("validation", "training")),
        (train, valid, _ABSENT_SHARE, ("training", "validation")),
    ):
        share, classes = _missing(has, lacks, _MIN_OF_CLASS)
        # A sample of a long tail lacks many classes that the data has.
        if share < limit or (min(lacks.values()) == 1 and max(lacks.values()) > _LONG_TAIL):
            continue
        roles = roles_of(patient.batch, patient.forward_trace)
        if not roles or not roles.classes:
            return None  # Retrieval and anomaly detection hold classes out on purpose.
        if roles.classes > 2 and all(
            roles.classes not in p.shape for p in patient.model.parameters()
        ):
            return (
                None  # No weight belongs to a class, so the model can name one that it never saw.
            )
        return finding(
            "bad-split",
            f"{share:.0%} of {has.total()} {names[0]} examples have the class "
            f"{', '.join(map(str, classes[:10]))}, which none of {lacks.total()} {names[1]} "
            "examples has. Was the data split while it was sorted by class?",
            "Shuffle before you split, or split each class by itself (stratify).",
        )
    return None


def _labels(batches: list[Any]) -> collections.Counter[int]:
    found = [labels for labels in map(labels_of, batches) if labels is not None]
    return collections.Counter(label for labels in found for label in labels.tolist())


def _missing(
    has: collections.Counter[int], lacks: collections.Counter[int], least: int
) -> tuple[float, list[int]]:
    """The classes of which `lacks` has none though `least` were due, and their share of `has`."""
    scale = min(1, lacks.total() / max(1, has.total()))
    classes = sorted(c for c, count in has.items() if c not in lacks and count * scale >= least)
    return sum(has[c] for c in classes) / max(1, has.total()), classes
