"""A reported score that cannot tell good outputs from bad ones."""

import torch

from stoker._run.findings import Finding
from stoker.doctor._causes.objective import reading
from stoker.doctor._causes.objective.reading import RESHAPES, SOFTMAXES, before_views
from stoker.doctor._checks.losses import SAME_SHAPE_FIX
from stoker.doctor._loss_graph import Node
from stoker.doctor._patient import TracedPatient, finding
from stoker.doctor._tracing import is_outer

_SQUASHES = ("sigmoid", "tanh", "relu", *SOFTMAXES)
_COPIES = (*RESHAPES, "detach", "data", "cpu")
_THRESHOLDS = ("gt", "ge", "lt", "le", "greater", "round", "long", "int", "bool", "byte", "floor")
_SURE = 10.0  # In 32 bits, the sigmoid of this logit is not yet 0 or 1.


def broken_metric(patient: TracedPatient) -> Finding | None:
    graph = patient.trace.graph
    reported = {node: f"`{key}`" for key, node in graph.metrics.items() if "loss/" not in key}
    for metric in (*reported, *graph.numbers):
        for node in metric.ancestry() if not metric.learns else ():
            problem = _undecided(node) or _never_equal(node) or _rounded_down(node)
            # A share of outputs beyond a bound is a monitor. A score also reads the targets.
            if problem and (reading.constants_of(metric) or _rounded_down(node)):
                name = reported.get(metric, "a number that the step computes")
                message = f"{name} does not measure the model: {problem[0]}."
                return finding("broken-metric", message, problem[1])
    return None


def _undecided(node: Node) -> tuple[str, str] | None:
    """A prediction that is the same, whatever the last layer gives."""
    if not node.inputs or not node.inputs[0].dtype.is_floating_point or node.shape.numel() < 2:
        return None
    scores = node.inputs[0]
    if node.name in ("argmax", "max") and node.dtype == torch.int64:
        if scores.shape.numel() != node.shape.numel():
            return None
        fix = "With a single score for each example, predict with a threshold: `logits > 0`."
        return f"`{node.name}` runs over a dimension of size 1, so it always returns class 0", fix
    squash = before_views(scores, _COPIES)
    if node.name not in _THRESHOLDS or squash.name not in _SQUASHES or len(node.inputs) > 1:
        return None
    if reading.constants_of(node) or not (outputs := node.outputs()):
        return None
    answers = node.evaluate({x: _SURE * x.noise().sign() for x in outputs})
    others = node.evaluate({x: -_SURE * x.noise().sign() for x in outputs})
    if not (answers == answers.flatten()[0]).all() or not torch.equal(answers, others):
        return None
    bound = reading.number_in(node.argument(1, "other"))
    cut = f"`{node.name}`" if bound is None else f"`{node.name}` at {bound:g}"
    return (
        f"{cut} after `{squash.name}` gives {answers.flatten()[0].item()} for every element, both "
        "for very high and for very low outputs",
        "Threshold probabilities at 0.5, or logits at 0, and apply the activation only once.",
    )


def _never_equal(node: Node) -> tuple[str, str] | None:
    if node.name != "eq" or len(node.inputs) != 1 or not node.constants:
        return None
    prediction, target = node.inputs[0], node.constants[0]
    if is_outer(prediction.shape, target.shape) and prediction.name not in ("unsqueeze", "getitem"):
        return (
            f"`==` pairs predictions of shape {tuple(prediction.shape)} with targets of shape "
            f"{tuple(target.shape)}, so each prediction is compared with all targets",
            SAME_SHAPE_FIX,
        )
    last = before_views(prediction, _COPIES)
    is_raw = last.name in ("sigmoid", *SOFTMAXES) or reading.is_linear(last)
    if is_raw and target.numel() > 1:
        return (
            f"it tests the output of `{last.name}` for equality with the targets, and a "
            "continuous output is almost never exactly equal",
            "Turn the outputs into classes first, with `argmax` or a threshold.",
        )
    return None


def _rounded_down(node: Node) -> tuple[str, str] | None:
    if node.name not in ("floordiv", "floor_divide") or len(node.inputs) != 1:
        return None
    count, total = node.inputs[0], reading.number_in(node.argument(1, "other"))
    if count.name != "sum" or count.shape or not count.inputs:
        return None
    if before_views(count.inputs[0], (*_COPIES, "long", "int")).dtype != torch.bool:
        return None
    if total != count.inputs[0].shape.numel():
        return None
    message = f"`//` divides a count by all {total:g} examples, so it is 0 unless all are right"
    return message, "Divide with `/`, or take `.float().mean()`."
