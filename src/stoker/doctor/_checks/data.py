"""The data's scale and order."""

import collections
import dataclasses
import itertools
import math
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from stoker._run.findings import Finding
from stoker._utils import trees
from stoker.doctor._measurements import rms
from stoker.doctor._patient import TracedPatient, finding
from stoker.doctor._sampling import (
    can_peek_in_use,
    is_fixed,
    is_shuffled,
    labels_of,
    peek,
    pick,
    reachable_indices,
    reading,
    tensors_of,
)

_LARGE_RMS, _TINY_RMS = 30.0, 3e-3
_SPARSE_PEAK = 10 * _TINY_RMS  # An input with a value above this is sparse, not small.
_NORM_WITHIN_CALLS = 6  # A normalization this soon after the first layer repairs the scale.
_LABEL_BATCHES, _SORTED_RUN_LENGTH = 32, 3
_MIN_EXPECTED_CHANGES, _MAX_SHARE_OF_CHANGES = 12, 0.35
# Batches are grouped if they hold about one class, or a small part of many.
_ONE_CLASS, _FEW_CLASSES, _CLASSES_PER_SEEN = 1.3, 2.5, 6
_SCREENING_ROWS, _CONFIRMING_ROWS, _CONFIRMING_BATCHES = 32, 64, 8
_MAX_ROWS, _MAX_FEATURES, _READ_TWICE = 256, 8192, 6
_STD_RATIO, _MEAN_SHIFT_IN_STDS, _MISMATCH_SIGMAS = 2.2, 0.9, 6
_PILED_SHARE, _BEYOND_SHARE, _BEYOND_IN_STDS, _MIN_CLIPPED_FEATURES = 0.1, 0.15, 0.25, 16
_SEAM_ROWS, _SEAM_SHARE = 4, 0.4
_validation_reads: weakref.WeakKeyDictionary[TracedPatient, list[Any]] = weakref.WeakKeyDictionary()


def bad_inputs(patient: TracedPatient) -> Finding | None:
    trace = patient.partial_trace
    given = trace.module_calls[0].arguments if trace.module_calls else patient.batch
    floats = [x for x in tensors_of(given) if x.is_floating_point()]
    if trace.error or not trace.is_finite:
        for x in floats:
            bad = ~x.isfinite()
            is_mask = not x[~bad].any() and (x[bad] < 0).all()
            if bad.any() and not is_mask:
                rows = bad.reshape(len(x), -1).any(1).nonzero()[:, 0].tolist()
                return finding(
                    "bad-inputs",
                    f"{int(bad.sum())} values in an input of shape {tuple(x.shape)} are NaN or "
                    f"infinite, in {len(rows)} examples; the first is example {rows[0]}.",
                    "Fill in missing values, and look for a division by a zero standard deviation "
                    "or a logarithm of zero in the preprocessing.",
                    "error",
                )
    trace = patient.trace
    if not trace.layers or not floats:
        return None
    layer, sizes = trace.layers[0], [rms(x) for x in floats]
    large = layer.input_rms > _LARGE_RMS and max(sizes) > _LARGE_RMS
    if not large and not (0 < layer.input_rms < _TINY_RMS and min(sizes) < _TINY_RMS):
        return None
    x = floats[sizes.index(max(sizes) if large else min(sizes))]
    if not large and x.abs().max() > _SPARSE_PEAK:
        return None
    names = [function.name for function in trace.functions]
    after = names[names.index(layer.function) + 1 :][:_NORM_WITHIN_CALLS]
    return finding(
        "bad-inputs",
        f"The inputs range from {x.min():.3g} to {x.max():.3g}, and reach `{layer.name}` with an "
        f"RMS of {layer.input_rms:.3g}. Layers are initialized for inputs with an RMS of about 1.",
        "Standardize each feature. Divide images by 255 exactly once.",
        "note" if large and any(name.endswith("_norm") for name in after) else "warning",
    )


def unshuffled_data(patient: TracedPatient) -> Finding | None:
    if is_shuffled(patient.train) or not looks_sorted(patient.batch):
        return None
    batches = peek(patient.train, _LABEL_BATCHES, in_use=patient.data_in_use)
    return sorted_labels([x.tolist() for x in map(labels_of, batches) if x is not None])


def looks_sorted(batch: Any) -> bool:
    """Whether the labels change from one example to the next less often than is likely."""
    if (labels := labels_of(batch)) is None:
        return False
    return _SORTED_RUN_LENGTH * int((labels[1:] != labels[:-1]).sum()) <= len(labels)


def sorted_labels(batches: Sequence[list[int]]) -> Finding | None:
    labels = list(itertools.chain(*batches))
    counts = collections.Counter(labels)
    chance_of_same = sum((n / len(labels)) ** 2 for n in counts.values())
    expected = (len(labels) - 1) * (1 - chance_of_same)
    changes = sum(a != b for a, b in itertools.pairwise(labels))
    # Samplers for metric learning group labels within a batch, yet mix them among batches.
    each = sum(len(set(batch)) for batch in batches) / max(1, len(batches))
    grouped = each <= max(_ONE_CLASS, len(counts) / _CLASSES_PER_SEEN) and each < _FEW_CLASSES
    ordered = sorted(labels) in (labels, labels[::-1])
    is_rare = expected >= _MIN_EXPECTED_CHANGES and changes <= _MAX_SHARE_OF_CHANGES * expected
    if len(batches) < 2 or not is_rare or not (grouped or ordered):
        return None
    return finding(
        "unshuffled-data",
        f"The training data is sorted by label: a batch holds {each:.1f} of {len(counts)} "
        f"classes, and the label changes {changes} times in {len(labels)} examples, where "
        f"shuffled data would give about {expected:.0f}. The model will forget each class as it "
        "learns the next.",
        "Pass `shuffle=True` to the DataLoader, or shuffle the data beforehand.",
    )


def preprocessing_mismatch(patient: TracedPatient) -> Finding | None:
    if patient.valid is None or not (inputs := _inputs([patient.batch])):
        return None
    # One batch of each raises the suspicion; batches from all over the data must confirm it.
    first = inputs, _inputs(first_validation(patient))
    if not (_differ(*first) or _clipped(*first)):
        return None
    train = _inputs(patient.batches(_CONFIRMING_BATCHES))
    valid = _inputs(peek(patient.valid, _CONFIRMING_BATCHES, rows=_CONFIRMING_ROWS))
    found = _scaled(patient, train, valid) or _clipped(train, valid)
    sampled = (
        ("training", patient.train, patient.data_in_use or len(train) == _CONFIRMING_BATCHES),
        ("validation", patient.valid, len(valid) == _CONFIRMING_BATCHES),
    )
    in_order = " and ".join(
        name
        for name, data, is_partial in sampled
        if is_partial and not can_peek_in_use(data) and not is_shuffled(data)
    )
    if not found or not in_order:
        return found
    caveat = (
        f"Only one short stretch of the {in_order} data was read, so if that data is sorted, its "
        "order may be the cause."
    )
    return dataclasses.replace(found, message=f"{found.message} {caveat}")


def _scaled(patient: TracedPatient, train: list[Tensor], valid: list[Tensor]) -> Finding | None:
    if not (moments := _differ(train, valid)):
        return None
    (train_mean, train_std), (valid_mean, valid_std) = moments
    message = (
        f"Training inputs have a mean of {train_mean:.3g} and a standard deviation of "
        f"{train_std:.3g}, but validation inputs have {valid_mean:.3g} and {valid_std:.3g}."
    )
    if _drifts(patient, train, valid):
        message += " Validation starts where training ends, so the data itself drifts."
        fix = (
            "If the model does badly on validation, predict differences instead of absolute values."
        )
        return finding("preprocessing-mismatch", message, fix, "note")
    fix = "Scale and normalize both in the same way, with the training data's statistics."
    return finding("preprocessing-mismatch", message, fix)


def _drifts(patient: TracedPatient, train: list[Tensor], valid: list[Tensor]) -> bool:
    """Whether the splits are far closer where they meet than elsewhere, as a series' parts are."""
    seam = []
    for data, rows in (
        (patient.train, slice(-_SEAM_ROWS, None)),
        (patient.valid, slice(_SEAM_ROWS)),
    ):
        if (indices := reachable_indices(data)) is None:
            return False
        with reading(data) as read:
            seam += _inputs([trees.clone(read(indices[rows]))])
    if len(seam) < 2 or len({x.shape[1] for x in (*seam, *train, *valid)}) > 1:
        return False
    usual = torch.cdist(torch.cat(train), torch.cat(valid)).mean()
    return bool(torch.cdist(seam[0], seam[1]).mean() < _SEAM_SHARE * usual)


def first_validation(patient: TracedPatient) -> list[Any]:
    """One small validation batch, if there is any."""
    return validation_reads(patient)[:1]


def validation_reads(patient: TracedPatient) -> list[Any]:
    """A small batch, then a few examples twice if they may vary. All checks share one sandbox."""
    if patient in _validation_reads:
        return _validation_reads[patient]
    data = patient.valid
    if (indices := reachable_indices(data)) is None or not len(indices):
        reads = peek(data, 1)
    else:
        picks = pick(indices, min(_SCREENING_ROWS, data.batch_sampler.batch_size))
        again = [] if is_fixed(data) else [picks[:_READ_TWICE]] * 2
        with reading(data) as read:
            reads = [trees.clone(read(each)) for each in (picks, *again)]
    return _validation_reads.setdefault(patient, reads)


def _clipped(train: list[Tensor], valid: list[Tensor]) -> Finding | None:
    """Whether training's values pile up at a bound that many of validation's lie well beyond."""
    if not train or not valid or train[0].shape[1] < _MIN_CLIPPED_FEATURES:
        return None
    seen, other = (torch.cat([x.flatten() for x in rows]) for rows in (train, valid))
    (low, high), (least, most) = (map(float, x.aminmax()) for x in (seen, other))
    for bound, furthest, sign in ((low, least, -1), (high, most, 1)):
        if sign * (furthest - bound) <= 0:
            continue
        piled = float((seen == bound).float().mean())
        beyond = float((sign * (other - bound) > _BEYOND_IN_STDS * other.std()).float().mean())
        if piled > _PILED_SHARE and beyond > _BEYOND_SHARE:
            return finding(
                "preprocessing-mismatch",
                f"Training inputs are clipped at {bound:.3g}, where {piled:.0%} of their values "
                f"lie, but {beyond:.0%} of validation's values lie well beyond that, as far as "
                f"{furthest:.3g}.",
                "Normalize both splits in the same way, as the last transform: a clamp or a "
                "color jitter after normalization clips the values.",
            )
    return None


def _inputs(batches: Sequence[Any]) -> list[Tensor]:
    """Each batch's largest tensor, if it holds floats, as one row for each example."""
    largest = [max(found, key=Tensor.numel) for b in batches if (found := tensors_of(b))]
    rows = [x.detach().reshape(len(x), -1)[:_MAX_ROWS] for x in largest if x.is_floating_point()]
    return [x[:, :: 1 + 2 * (x.shape[1] // _MAX_FEATURES)].float().cpu() for x in rows]


def _differ(*sets: list[Tensor]) -> list[tuple[float, float]] | None:
    """Each set's mean and standard deviation, if they are apart by much, and beyond chance."""
    moments, examples = [], []
    for rows in sets:
        if not rows:
            return None
        means = torch.cat([x.mean(1) for x in rows])
        squares = torch.cat([x.square().mean(1) for x in rows])
        mean = means.mean().item()
        moments.append((mean, math.sqrt(max(squares.mean().item() - mean**2, 1e-30))))
        examples.append(torch.stack([means, (squares + 1e-30).log()]))
    (first_mean, first_std), (second_mean, second_std) = moments
    scaled = max(first_std / second_std, second_std / first_std) > _STD_RATIO
    std = math.sqrt(first_std * second_std)
    if not (scaled or abs(first_mean - second_mean) > _MEAN_SHIFT_IN_STDS * std):
        return None
    noise = sum(x.var(1) / x.shape[1] for x in examples) ** 0.5
    gap = (examples[0].mean(1) - examples[1].mean(1)).abs()
    return moments if (gap > _MISMATCH_SIGMAS * noise).any() else None
