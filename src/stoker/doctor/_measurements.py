"""What is measured at a loss or an activation, while its operands still exist."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from stoker._compat.dispatch import without_interception
from stoker._utils.devices import is_dense
from stoker.doctor._trace import Comparison, Gradient

IGNORE_INDEX = -100
CLASS_LOSSES = ("cross_entropy", "nll_loss")
BINARY_LOSSES = ("binary_cross_entropy", "binary_cross_entropy_with_logits")
VALUE_LOSSES = ("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss")
LOSSES = (*CLASS_LOSSES, *BINARY_LOSSES, *VALUE_LOSSES)
# For each activation, the inputs beyond which it passes next to no gradient.
LIVE_RANGES = {
    "relu": (0.0, math.inf),
    "relu6": (0.0, 6.0),
    "gelu": (-5.0, math.inf),
    "silu": (-9.0, math.inf),
    "sigmoid": (-5.3, 5.3),
    "tanh": (-2.65, 2.65),
}
_MAX_ELEMENTS, _MIN_ROWS = 2**20, 16  # Of a larger tensor, only a sample is measured.
_MIN_PROBABILITY, _MAX_PROBABILITY = -0.001, 1.001  # A soft target may have rounding errors.
_SAME_ROW_TOLERANCE = 1e-4  # This is relative to the gradient's largest value.


@without_interception()
def compare(
    function: str, prediction: Tensor, target: Tensor, options: dict[str, Any]
) -> Comparison:
    found = Comparison(function, target.detach())
    prediction, target = prediction.detach(), target.detach()
    if not target.numel() or not prediction.ndim:
        return found
    if function in CLASS_LOSSES and prediction.ndim > 1:
        _read_classes(found, prediction, target, options.get("ignore_index", IGNORE_INDEX))
    elif prediction.shape == target.shape and function not in CLASS_LOSSES:
        rows = max(2, _MAX_ELEMENTS // target[0].numel())
        prediction, target = prediction[:rows].float(), target[:rows].float()
        if function in BINARY_LOSSES and options.get("reduction") == "none" and (target == 0).any():
            counted = (target != -1) & (target != IGNORE_INDEX)  # The user masks these afterwards.
            if not counted.all():
                prediction, target = prediction[counted], target[counted]
        _read_values(found, prediction, target)
    return found


def _read_classes(found: Comparison, scores: Tensor, target: Tensor, ignored: int) -> None:
    classes = found.num_classes = scores.shape[1]
    scores = scores.movedim(1, -1)
    if target.is_floating_point():
        if target.ndim != scores.ndim:
            found.problem = f"are {target.dtype}, but class numbers must be integers"
            return
        found.problem = _outside(target, 0, _MAX_PROBABILITY)
        target = target.movedim(1, -1).reshape(-1, classes)
        rows = torch.arange(len(target), device=target.device)
    else:
        found.mask = target != ignored
        target, rows = target.flatten(), found.mask.flatten().nonzero()[:, 0]
        if not len(rows):
            found.problem = f"all equal {ignored}, the value that is ignored"
            return
        found.problem = _outside(target[rows], 0, classes - 1)
    if found.problem or scores.numel() != len(target) * classes:
        return
    rows = rows[:: math.ceil(len(rows) / max(_MIN_ROWS, _MAX_ELEMENTS // classes))]
    if scores.ndim > 2:
        scores = scores[torch.unravel_index(rows, scores.shape[:-1])]
    else:
        scores = scores[rows]
    target = target[rows] if target.is_floating_point() else target[rows].long()
    _score(found, functional.cross_entropy, scores.float(), target)
    found.chance_loss = math.log(classes)


def _read_values(found: Comparison, prediction: Tensor, target: Tensor) -> None:
    if found.function in BINARY_LOSSES:
        found.num_classes, found.chance_loss = 2, math.log(2)
        found.problem = _outside(target, _MIN_PROBABILITY, _MAX_PROBABILITY)
        logits = prediction if found.function.endswith("logits") else prediction.logit(1e-7)
        _score(found, functional.binary_cross_entropy_with_logits, logits, target)
    else:
        found.chance_loss = target.var(correction=0).item()
        _score(found, functional.mse_loss, prediction, target)
    if not math.isfinite(target.sum().item()):
        found.problem = f"hold {int((~target.isfinite()).sum())} values that are NaN or infinite"


def _score(found: Comparison, loss: Any, prediction: Tensor, target: Tensor) -> None:
    found.loss = loss(prediction, target).item()
    shifts = {max(1, len(target) * share // 7) for share in (1, 3, 5)}
    others = [other for n in shifts if not torch.equal(other := target.roll(n, 0), target)]
    if others:
        found.shuffled_loss = sum(loss(prediction, other).item() for other in others) / len(others)


def _outside(target: Tensor, least: float, most: float) -> str | None:
    low, high = (value.item() for value in target.aminmax())
    if low < least or high > most:
        return f"run from {low:g} to {high:g}, but must be from 0 to {int(most)}"
    return None


@without_interception()
def measure_gradient(parameter: Tensor) -> Gradient | None:
    if (gradient := parameter.grad) is None:
        return None
    weight, rows = parameter.detach(), None
    is_matrix = weight.ndim > 1 and len(weight) > 1 and not gradient.is_sparse
    if is_matrix and torch.equal(weight[0], weight[1]) and torch.equal(weight[1:], weight[:-1]):
        flat = gradient.flatten(1)
        apart = (flat[1:] - flat[:-1]).abs().amax(1) > _SAME_ROW_TOLERANCE * flat.abs().max()
        rows = 1 + int(apart.sum())
    return Gradient(rms(gradient), rms(weight), rows)


@without_interception()
def count_live(activation: str, inputs: Tensor, axis: int) -> tuple[Tensor, int]:
    inputs = inputs.detach()[: max(1, _MAX_ELEMENTS // inputs[0].numel())]
    low, high = LIVE_RANGES[activation]
    live = inputs > low if high == math.inf else (inputs > low) & (inputs < high)
    others = [dim for dim in range(inputs.ndim) if dim != axis % inputs.ndim]
    return live.sum(others, dtype=torch.int32), inputs.numel() // inputs.shape[axis]


@without_interception()
def fingerprint(weight: Tensor) -> tuple[Any, ...]:
    """It is equal for two copies of one weight."""
    if nn.parameter.is_lazy(weight) or not is_dense(weight):
        return (id(weight),)
    return weight.shape, weight.detach().sum().item(), rms(weight.detach().float())


@without_interception()
def rms(tensor: Tensor) -> float:
    """The root mean square, without a copy of the tensor."""
    count = max(1, tensor.numel())
    values = tensor.coalesce().values() if tensor.is_sparse else tensor.detach()
    if values.dtype == torch.float16:  # Its squares overflow.
        values = values.float()
    return torch.linalg.vector_norm(values).item() / math.sqrt(count)
