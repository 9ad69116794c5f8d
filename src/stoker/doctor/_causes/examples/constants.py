"""Targets that are the same for every example, so that the loss falls and nothing is learned."""

import torch
from torch import Tensor

from stoker._run.findings import Finding
from stoker.doctor._measurements import BINARY_LOSSES, IGNORE_INDEX
from stoker.doctor._patient import TracedPatient, finding
from stoker.doctor._sampling import tensors_of
from stoker.doctor._trace import Trace

_LABEL_BATCHES, _MIN_SEQUENCES, _SHOWN = 32, 128, 8
_TRACED_BATCHES, _MIN_EXAMPLES, _MIN_OUTPUTS, _MOST_OUTPUTS = 4, 32, 4, 0.8


def constant_targets(patient: TracedPatient) -> Finding | None:
    return _same_answer(patient) or _always_on(patient)


def _same_answer(patient: TracedPatient) -> Finding | None:
    """Masking or truncation has left only a marker or an end token."""
    comparisons = patient.trace.comparisons
    if len(comparisons) != 1 or comparisons[0].mask is None or len(_answers(patient.batch)) != 1:
        return None
    batches = patient.batches(_LABEL_BATCHES)
    answers = {answer for batch in batches for answer in _answers(batch)}
    rows = sum(len(labels) for labels in map(_labels, batches) if labels is not None)
    if len(answers) != 1 or rows < _MIN_SEQUENCES:
        return None
    (answer,) = answers
    if not set(comparisons[0].target[comparisons[0].mask].tolist()) <= set(answer):
        return None  # The loss has other targets than these.
    return finding(
        "bad-targets",
        f"In {rows} sequences, the labels that are not -100 are always the same: {len(answer)} in "
        f"each, starting with {list(answer[:_SHOWN])}. The loss will fall to 0, and teach nothing.",
        "Decode the labels of one batch. Look for a collator or a length limit that cuts off the "
        "answer, and for a mask that hides it and leaves only a marker or the end token.",
    )


def _labels(batch: object) -> Tensor | None:
    rows = (x for x in tensors_of(batch) if x.ndim == 2 and x.dtype == torch.int64)
    return next((x for x in rows if (x == IGNORE_INDEX).any()), None)


def _answers(batch: object) -> set[tuple[int, ...]]:
    """The distinct rows of labels, without what is ignored. Two are as good as more."""
    labels, found = _labels(batch), set()
    for row in () if labels is None else labels:
        if answer := tuple(row[row != IGNORE_INDEX].tolist()):
            found.add(answer)
        if len(found) > 1:
            break
    return found


def _always_on(patient: TracedPatient) -> Finding | None:
    """Outputs that are always 0 are left alone, as rare labels look like that."""
    if patient.index.is_adversarial or (on := _outputs_on(patient.trace)) is None:
        return None
    rows, losses = 0, patient.trace.graph.losses
    for batch in patient.batches(_TRACED_BATCHES):
        trace = patient.dry_run(batch, backward=False)
        if (also := _outputs_on(trace)) is None or also.shape != on.shape:
            return None
        on, rows = on & also, rows + len(trace.comparisons[0].target)
    if rows < _MIN_EXAMPLES or on.float().mean() < _MOST_OUTPUTS:
        return None
    if on.all() and not (losses and losses[-1].name in BINARY_LOSSES):
        return None  # The negatives may be in a term that is written by hand.
    return finding(
        "bad-targets",
        f"The targets that reach `{trace.comparisons[0].function}` hardly differ: for "
        f"{int(on.sum())} of the {len(on)} outputs they are 1 everywhere in {rows} examples. The "
        "loss will fall, and the model will predict a near constant.",
        "Check how the targets are made: the range and unit of any bins or thresholds must fit "
        "the values in the data, and a mask must not be inverted.",
    )


def _outputs_on(trace: Trace) -> Tensor | None:
    """Whether each output's target is always 1, if that holds for most."""
    if len(trace.comparisons) != 1 or trace.comparisons[0].function not in BINARY_LOSSES:
        return None  # Positives may have a loss of their own, beside one for negatives.
    target = trace.comparisons[0].target
    if target.ndim < 2 or target.shape[1] < _MIN_OUTPUTS or not target.numel():
        return None
    lowest = target.amin([dim for dim in range(target.ndim) if dim != 1])
    return on if (on := lowest == 1).float().mean() >= _MOST_OUTPUTS else None
