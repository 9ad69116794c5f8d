"""Whether the model's last activation can give what the loss asks for."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from stoker._run.findings import Finding
from stoker.doctor._causes.objective import reading
from stoker.doctor._causes.objective.reading import SOFTMAXES, VIEWS, Problem, before_views
from stoker.doctor._loss_graph import Node
from stoker.doctor._measurements import VALUE_LOSSES
from stoker.doctor._patient import TracedPatient, finding
from stoker.doctor._trace import Trace

_LOGIT_LOSSES = ("cross_entropy", "binary_cross_entropy_with_logits", "log_softmax")
_MEET_TARGETS = ("mul", "sub", "binary_cross_entropy", "kl_div", *VALUE_LOSSES)
_KEEP_SUMS = ("log", "add", "clamp", "clip", "clamp_min", "neg", "float", "to", "contiguous")
_FAR, _UNBOUNDED = 1e8, 1e3  # What passes the second at inputs of the first has no bound.
_NARROW_LOGITS = 2.01  # This is the width of a tanh or of a cosine.
_UNREACHED_SHARE, _UNREACHED_ERROR = 0.1, 0.05  # These are shares of the targets and variance.
_MIN_TARGETS, _MAX_HEAD_NODES = 8, 30
_REMOVE = "Remove that activation, or choose one that covers the targets, or scale them to fit it."


def output_activation(patient: TracedPatient) -> Finding | None:
    trace = patient.trace
    if not trace.double_activations:
        for search in (_logits, _values, _softmax_axes):
            for message, fix, node in search(trace):
                where = node.where or reading.layer_name(node)
                return finding("output-activation", message, fix, where=where)
    return None


def _logits(trace: Trace) -> Iterator[Problem]:
    for loss in reading.calls_of(trace, _LOGIT_LOSSES):
        scores = loss.argument(0, "input")
        if not isinstance(scores, Node) or len(scores.shape) < 1:
            continue
        last = before_views(scores)
        if "dropout" in last.name and last.is_output:
            message = (
                f"Dropout acts on the scores that reach `{loss.name}`. It zeroes the right class's "
                "score at random, so the loss cannot come near zero."
            )
            yield Problem(message, "Move the dropout before the last layer.", last)
        needs_only_width = loss.name == "cross_entropy" and not last.name.startswith("relu")
        enough = _NARROW_LOGITS if needs_only_width else math.inf
        bounds = None if last.name in SOFTMAXES else _reach(scores, enough)
        if bounds and (problem := _cramped(loss, scores, *bounds)):
            fix = (
                "Give the loss the last layer's raw output. Divide cosine similarities by a "
                "temperature, such as 0.07."
            )
            yield Problem(f"{_describe(last, loss.name, *bounds)} {problem}", fix, last)


def _cramped(loss: Node, scores: Node, low: float, high: float) -> str | None:
    is_narrow = 0 < high - low <= _NARROW_LOGITS
    if loss.name.startswith("binary"):
        if not (is_narrow or low >= 0 or high <= 0):
            return None
        least, most = torch.tensor([low, high]).sigmoid().tolist()
        return f"As logits, these give only probabilities from {least:.2f} to {most:.2f}."
    if before_views(scores).name in ("relu", "relu6"):
        return "A class whose score is cut off at 0 gets no gradient, and may never come back."
    if is_narrow and loss.name == "cross_entropy" and len(scores.shape) > 1:
        others = scores.shape[1] - 1
        floor, chance = math.log1p(others * math.exp(-_NARROW_LOGITS)), math.log1p(others)
        if others > 1:
            return (
                f"As scores of {others + 1} classes that is too narrow: the loss cannot fall below "
                f"{floor:.2g}, where guessing gives {chance:.2g}."
            )
    return None


def _values(trace: Trace) -> Iterator[Problem]:
    errors = reading.calls_of(trace, ("pow", "square", "abs", "norm"))
    differences = [x.inputs[0] for x in errors if x.inputs[0].name == "sub"]
    for loss in (*reading.calls_of(trace, ("binary_cross_entropy", *VALUE_LOSSES)), *differences):
        if len(loss.inputs) != 1 or not loss.constants:
            continue
        prediction, target = loss.inputs[0], loss.constants[0].detach()
        if prediction.shape != target.shape or target.numel() < _MIN_TARGETS:
            continue
        if not (bounds := _reach(prediction)):
            continue
        problem = _unreached(target.float(), *bounds)
        if problem and not _is_masked(trace, prediction, target, bounds):
            last = before_views(prediction)
            yield Problem(f"{_describe(last, loss.name, *bounds)} {problem}", _REMOVE, last)


def _is_masked(trace: Trace, prediction: Node, target: Tensor, bounds: tuple[float, float]) -> bool:
    """Whether the loss leaves out the targets beyond the bounds, such as a -1 for "unknown"."""
    loss = next(x for x in reading.losses_of(trace) if prediction in x.ancestry())
    ideal = target.to(prediction.filled(0))
    best, reachable = (loss.evaluate({prediction: x}) for x in (ideal, ideal.clamp(*bounds)))
    return torch.equal(best, reachable)


def _unreached(target: Tensor, low: float, high: float) -> str | None:
    missed = target - target.clamp(low, high)
    share, error = float((missed != 0).float().mean()), float(missed.square().mean())
    if not (share >= _UNREACHED_SHARE and error > _UNREACHED_ERROR * float(target.var()) > 0):
        return None
    return (
        f"The targets range from {target.min():.3g} to {target.max():.3g}, and {share:.0%} of "
        f"them are out of reach: the mean squared error cannot fall below {error:.3g}."
    )


def _reach(prediction: Node, enough: float = math.inf) -> tuple[float, float] | None:
    """Its least and most when the last layers are pushed far; `None` if over `enough` apart."""
    if before_views(prediction).call is None:
        return None
    nodes = prediction.ancestry()
    # A learned scale may widen the range, and the data may shift it for each example.
    if len(nodes) > _MAX_HEAD_NODES or any(x.of_weights for x in nodes):
        return None
    if any(c.is_floating_point() for x in nodes for c in x.constants if c.numel() > 1):
        return None
    outputs, bounds = prediction.outputs(), list[float]()
    is_mixed = len(outputs) > 1 or any(x.shape != outputs[0].shape for x in nodes)
    for sign in (_FAR, -_FAR):
        # A softmax or a normalization is extreme where one element of a row stands out.
        patterns = [{x: sign * x.noise() ** 9 for x in outputs}]
        if is_mixed:  # A pooled value or a similarity is extreme where all elements agree.
            patterns.append({x: x.filled(sign) for x in outputs})
            patterns.append({x: x.filled(sign * (-1) ** n) for n, x in enumerate(outputs)})
        for pattern in patterns:
            values = prediction.evaluate(pattern).float()
            values = values[~values.isnan()]
            bounds += map(float, values.aminmax()) if values.numel() else ()
            if bounds and max(bounds) - min(bounds) > enough:
                return None
    if not bounds or min(bounds) == max(bounds):  # A constant is a `degenerate-loss`.
        return None
    low, high = (x if abs(x) < _UNBOUNDED else x * math.inf for x in (min(bounds), max(bounds)))
    return (round(low, 6) + 0.0, high) if math.isfinite(low) or math.isfinite(high) else None


def _describe(last: Node, loss: str, low: float, high: float) -> str:
    steps = [f"`{x.name}`" for x in last.ancestry() if x.call and x.name not in VIEWS]
    return (
        f"After {', '.join(dict.fromkeys(steps[-4:]))}, what reaches `{loss}` can only range from "
        f"{low:.3g} to {high:.3g}, whatever the weights are."
    )


def _softmax_axes(trace: Trace) -> Iterator[Problem]:
    """Probabilities that sum to 1 over a dimension cannot match targets that do not."""
    if not reading.calls_of(trace, SOFTMAXES):
        return
    for meeting in reading.calls_of(trace, _MEET_TARGETS):
        softmax = before_views(meeting.inputs[0], _KEEP_SUMS)
        dim = softmax.argument(1, "dim")
        target = next((x for x in meeting.constants if x.shape == softmax.shape), None)
        if softmax.name not in SOFTMAXES or target is None or not isinstance(dim, int):
            continue
        target, dim = target.detach().float(), dim % len(softmax.shape)
        axes = reading.normalised_axes(target)
        if target.min() < 0 or dim in axes or softmax.shape[dim] == 1:
            continue
        start = f"`{softmax.name}` makes the outputs sum to 1 over dimension {dim}, but the targets"
        if axes and axes != [0]:
            fix = f"Take the softmax over the classes, with `dim={axes[-1]}`."
            yield Problem(f"{start} do so over dimension {axes[-1]}.", fix, softmax)
        elif meeting.name != "mul" and (sums := target.sum(dim)).median() > 1.5:
            fix = "For outputs that do not compete, use a sigmoid, or no activation."
            yield Problem(f"{start} sum to about {sums.median():.3g} there.", fix, softmax)
