"""Changes to the validation data that bring its score back to training's."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from stoker._run.findings import Finding
from stoker.doctor._causes import passes
from stoker.doctor._causes.roles import Roles, changed
from stoker.doctor._evidence import Evidence
from stoker.doctor._patient import TracedPatient, finding
from stoker.doctor._sampling import tensors_of

_MEASURED, _SCORED, _SCORED_BATCHES, _MIN_EXAMPLES = 256, 128, 6, 32
_CLOSED, _MIN_GAIN = 0.6, 0.3
_STD_RATIO, _MEAN_SHIFT = 1.4, 0.5
_RELABELLED, _MAX_CLASSES, _MIN_LIFT, _MIN_MOVED, _PURITY = 512, 1000, 0.08, 4, 0.5
Repair = tuple[str, Callable[[Tensor], Tensor]]


def preprocessing_mismatch(patient: TracedPatient, evidence: Evidence) -> Finding | None:
    if not passes.can_score(patient) or not (
        roles := passes.roles_in(patient, evidence) or _alone(patient)
    ):
        return None
    train, valid = (passes.sample(patient, evidence, _MEASURED, valid=v) for v in (False, True))
    scored = passes.sample(patient, evidence, _SCORED, valid=True)[:_SCORED_BATCHES]
    if not scored:
        return None
    goal = passes.mean_loss(patient, evidence, train[:_SCORED_BATCHES])
    before = passes.mean_loss(patient, evidence, scored)
    if not before - goal > _MIN_GAIN * abs(before):
        return None
    tried = []
    for what, place in {"targets": roles.target, "inputs": roles.input}.items():
        if what == "targets" and (roles.classes or roles.target == roles.input):
            continue
        seen, held = (_joined(batches, place) for batches in (train, valid))
        if seen is None or held is None or seen.shape[1:] != held.shape[1:]:
            continue
        for change, repair in _repairs(seen, held, moves=what == "inputs"):
            batches = [changed(batch, place, repair) for batch in scored]
            tried.append((passes.mean_loss(patient, evidence, batches), f"{what} {change}"))
    good = [(loss, change) for loss, change in tried if before - loss > _CLOSED * (before - goal)]
    if not good:
        return None
    # The simplest change comes first, and wins unless another does clearly better.
    least = min(good)[0]
    loss, change = next(one for one in good if one[0] <= least + (before - least) / 10)
    return finding(
        "preprocessing-mismatch",
        f"The validation loss is {before:.3g}, against {goal:.3g} on training data. It falls to "
        f"{loss:.3g} with the validation {change}.",
        "Prepare both splits with the same code: the same loader of images, the same order of "
        "channels and columns, and a scaler that was fitted on the training data alone.",
    )


def _alone(patient: TracedPatient) -> Roles | None:
    """Without a target, the largest tensor is both."""
    sizes = [x.numel() for x in tensors_of(patient.batch)]
    return Roles(place := sizes.index(max(sizes)), place, None) if sizes else None


def _joined(batches: list[Any], place: int) -> Tensor | None:
    parts = [tensors_of(batch)[place].detach() for batch in batches]
    if not parts[0].is_floating_point() or len({x.shape[1:] for x in parts}) > 1:
        return None
    joined = torch.cat(parts).float().cpu()
    return joined if len(joined) >= _MIN_EXAMPLES else None


def _repairs(seen: Tensor, held: Tensor, *, moves: bool) -> Iterator[Repair]:
    """Only such changes of scale are tried as the statistics call for."""
    axis = 1 if seen.ndim == 4 and seen.shape[-1] > 4 else seen.ndim - 1
    everywhere = list(range(seen.ndim))
    each = [dim for dim in everywhere if dim != axis]
    for dims, how in ((everywhere, "as a whole"), (each, "for each channel or column")):
        if not dims:
            continue
        std, mean = torch.std_mean(seen, dims, keepdim=True)
        own_std, own_mean = torch.std_mean(held, dims, keepdim=True)
        varies = (std > 0) & (own_std > 0)
        ratio = (std / own_std).where(varies, 1)
        is_off = ratio.log().abs() > math.log(_STD_RATIO)
        is_off |= (mean - own_mean).abs() > _MEAN_SHIFT * std
        if (is_off & varies).any():
            scale = functools.partial(_affine, ratio, mean - ratio * own_mean)
            yield f"rescaled to the training data's mean and standard deviation, {how}", scale
    if not moves:
        return
    skews = [float(((x - x.mean()) / x.std()).pow(3).mean()) for x in (seen, held)]
    if skews[0] * skews[1] < -0.05:
        ratio = -seen.std() / held.std()
        yield "inverted", functools.partial(_affine, ratio, seen.mean() - ratio * held.mean())
    if seen.ndim > 1 and seen.shape[axis] > 1:
        yield (
            "with channels or columns reversed, as RGB is to BGR",
            lambda x: x.flip(axis),
        )
    if seen.ndim in (2, 3) and 1 < seen.shape[-1] <= _MEASURED:
        order = _matching_columns(*(x.reshape(-1, x.shape[-1]) for x in (seen, held)))
        if order != sorted(order):
            yield f"with their columns in the order {order[:12]}", lambda x: x[..., order]
    if seen.ndim == 4 and axis == 1:
        yield "upside down", lambda x: x.flip(-2)
        yield "mirrored", lambda x: x.flip(-1)
        if seen.shape[-1] == seen.shape[-2]:
            yield "transposed", lambda x: x.mT
        if seen.shape[1] > 1:
            yield (
                "permuted from (height, width, channels), where they were reshaped",
                lambda x: x.reshape(len(x), *x.shape[2:], -1).movedim(-1, 1),
            )


def _affine(scale: Tensor, shift: Tensor, x: Tensor) -> Tensor:
    return x.cpu() * scale + shift


def _matching_columns(seen: Tensor, held: Tensor) -> list[int]:
    """For each training column, the validation column whose values are spread most alike."""
    levels = torch.linspace(0.05, 0.95, 10, dtype=seen.dtype)
    first, second = (x[:4096].quantile(levels, 0).T for x in (seen, held))
    distances = torch.cdist(first, second)
    # A column stays where it is unless another fits far better.
    distances.diagonal().div_(3)
    return _assignment(-distances)


def _assignment(scores: Tensor) -> list[int]:
    """A column for each row and none twice, taking the highest scores first."""
    chosen: dict[int, int] = {}
    scores = scores.double() + 1e-9 * torch.eye(len(scores))
    for _ in range(len(scores)):
        row, column = divmod(int(scores.argmax()), len(scores))
        chosen[row] = column
        scores[row], scores[:, column] = -math.inf, -math.inf
    return [chosen[row] for row in range(len(scores))]


def label_mismatch(patient: TracedPatient, evidence: Evidence) -> Finding | None:
    """Renumber the validation classes by the confusion matrix of one half, and score the other."""
    roles = passes.roles_in(patient, evidence)
    if not roles or not passes.can_score(patient) or (roles.classes or 0) > _MAX_CLASSES:
        return None
    valid = passes.sample(patient, evidence, _RELABELLED, valid=True)
    if not valid or not (held := passes.class_scores(patient, evidence, roles, valid)):
        return None
    before, after, moves = _relabelled(*held)
    if after - before < _MIN_LIFT or not moves:
        return None
    # A model that confuses these classes in training too is merely bad.
    seen = passes.class_scores(
        patient, evidence, roles, passes.sample(patient, evidence, _MEASURED)
    )
    if not seen:
        return None
    trained, relabelled, _ = _relabelled(*seen)
    if relabelled - trained > (after - before) / 3 or after - before < (trained - before) / 3:
        return None
    shown = ", ".join(f"{label} to {other}" for label, other in list(moves.items())[:6])
    return finding(
        "label-mismatch",
        "The validation data uses different class indices than the training data. Renumbering "
        f"{len(moves)} of them ({shown}) lifts the accuracy from {before:.2f} to {after:.2f}; it "
        f"is {trained:.2f} on training data.",
        "Build one mapping from names to numbers, and use it for both splits. `ImageFolder` "
        "numbers the folders that it finds, so a missing one shifts all after it.",
    )


def _relabelled(scores: Tensor, labels: Tensor) -> tuple[float, float, dict[int, int]]:
    """The accuracy, that after renumbering, and the classes that clearly move."""
    predicted, classes = scores.argmax(1), scores.shape[1]

    def confusion(rows: slice) -> Tensor:
        pairs = labels[rows] * classes + predicted[rows]
        return pairs.bincount(minlength=classes**2).view(classes, classes)

    halves = slice(0, None, 2), slice(1, None, 2)
    right = sum(
        int((torch.tensor(_assignment(confusion(fit)))[labels[test]] == predicted[test]).sum())
        for fit, test in (halves, halves[::-1])
    )
    counts = confusion(slice(None))
    sizes = counts.sum(1).tolist()
    moves = {
        label: other
        for label, other in enumerate(_assignment(counts))
        if label != other and counts[label, other] >= max(_MIN_MOVED, _PURITY * sizes[label])
    }
    return float((predicted == labels).float().mean()), right / len(labels), moves
