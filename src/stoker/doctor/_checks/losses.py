"""Where the prediction meets its target."""

import itertools
import re

from torch import Tensor

from stoker._run.findings import Finding
from stoker.doctor._measurements import LOSSES
from stoker.doctor._module_names import described
from stoker.doctor._patient import TracedPatient, finding
from stoker.doctor._sampling import tensors_of
from stoker.doctor._trace import Comparison, Trace

_MASKED_BATCHES = 4  # So many batches must be without a target before that counts as a fault.
_MIN_TARGETS = 8
# A first cross-entropy is high if it exceeds chance by this factor of chance, within these bounds.
_EXCESS_OF_CHANCE, _MIN_EXCESS, _MAX_EXCESS = 1.5, 3, 10
# A fresh layer's outputs are up to about 1 in size, and an error of that size soon goes.
_SQUARED_ERROR_OVER_CHANCE, _SMALL_ERROR, _SMALL_ERROR_OVER_CHANCE = 50, 1.0, 2500
_SHIFTS = ("add", "sub", "mul", "where", "setitem", "scatter", "scatter_add")
SAME_SHAPE_FIX = "Give both the same shape, for example with `prediction.reshape(target.shape)`."
_TARGET_FIX = (
    "Use class indices from 0, as `torch.long`. Give binary targets as floats from 0 to 1. Use "
    "`ignore_index` only for targets that should not count."
)


def bad_targets(patient: TracedPatient) -> Finding | None:
    trace = patient.partial_trace
    if wrong := next((found for found in trace.comparisons if found.problem), None):
        masked = "NaN" in str(wrong.problem) and not trace.error and trace.is_finite
        if masked or _is_only_an_empty_batch(patient, wrong):
            return None
        message = f"The targets that reach `{wrong.function}` {wrong.problem}."
        return finding("bad-targets", message, _TARGET_FIX, "error")
    last, text = trace.functions[-1].name if trace.functions else "", str(trace.error or "")
    about_type = last in LOSSES and re.search("(?i)type|long|float|target", text)
    if about_type or re.search("(?i)targets must be", text):
        message = f"The loss raised an error on its targets: {text}"
        return finding("bad-targets", message, _TARGET_FIX, "error")
    patient.trace  # noqa: B018 (It raises if the step failed before it came to its targets.)
    return None


def _is_only_an_empty_batch(patient: TracedPatient, wrong: Comparison) -> bool:
    """Masking a prompt may leave one batch, or one of several losses, without a target."""
    if wrong.mask is None or wrong.mask.any():
        return False
    batches = patient.batches(_MASKED_BATCHES)[1:]
    others = (patient.dry_run(batch, backward=False) for batch in batches)
    traces = itertools.chain([patient.partial_trace], others)
    return any(not comparison.problem for trace in traces for comparison in trace.comparisons)


def double_activation(patient: TracedPatient) -> Finding | None:
    if not patient.trace.double_activations:
        return None
    kind, place, consumer = patient.trace.double_activations[0]
    if "nll_loss" in consumer:
        problem, fix = "expects log-probabilities", "Use `log_softmax` in its place."
    else:
        problem = "expects raw logits, and applies its own softmax or sigmoid"
        fix = f"Remove that {kind}, and apply it only where you need probabilities."
    message = (
        f"A {kind} in {described(place)} feeds {consumer}, which {problem}. The gradients are "
        "weak, and the loss cannot come near zero."
    )
    return finding("double-activation", message, fix, "error", where=place)


def loss_broadcast(patient: TracedPatient) -> Finding | None:
    if not patient.trace.broadcasts:
        return None
    function, prediction, target = patient.trace.broadcasts[0]
    message = (
        f"`{function}` in the loss pairs a tensor of shape {tuple(prediction)} with one of shape "
        f"{tuple(target)}. They broadcast, so each prediction is compared with all targets, and "
        "the best that the model can do is to predict their mean."
    )
    return finding("loss-broadcast", message, SAME_SHAPE_FIX, "error")


def initial_loss(patient: TracedPatient) -> Finding | None:
    for comparison in supervised(patient.trace, patient.batch):
        target, classes = comparison.target, comparison.num_classes
        loss, chance = comparison.loss, comparison.chance_loss
        is_contrastive = len(target) == len(target[:classes].unique()) == classes
        excess = min(max(_MIN_EXCESS, _EXCESS_OF_CHANCE * chance), _MAX_EXCESS)
        is_high = classes and not is_contrastive and loss > chance + excess
        if is_high and not _has_margin(patient.trace):
            return finding(
                "initial-loss",
                f"The cross-entropy starts at {loss:.3g}, where a uniform guess over {classes} "
                f"classes gives {chance:.3g}. The model starts out confidently wrong.",
                "Start the last layer with smaller weights (also an embedding that is tied to it), "
                "and look for a factor on the logits.",
                where=patient.trace.layers[-1].name if patient.trace.layers else None,
            )
        is_regression = not classes and target.numel() >= _MIN_TARGETS
        factor = _SQUARED_ERROR_OVER_CHANCE if loss > _SMALL_ERROR else _SMALL_ERROR_OVER_CHANCE
        if is_regression and loss > factor * chance > 0:
            return finding(
                "initial-loss",
                f"The squared error starts at {loss:.3g}, where guessing the targets' mean "
                f"({target.float().mean():.3g}) gives {chance:.3g}. The outputs and the targets "
                "are on different scales.",
                "Standardize the targets, or initialize the last layer with small weights and "
                "with the targets' mean as its bias.",
            )
    return None


def _has_margin(trace: Trace) -> bool:
    """ArcFace and its kind lower the right class's score on purpose, so their loss starts high."""
    nodes = (node for loss in trace.graph.losses for node in loss.ancestry())
    return any(
        node.name in _SHIFTS and any(x.numel() > 1 for x in node.constants)
        for loss in nodes
        if loss.name == "cross_entropy"
        for node in loss.ancestry()
    )


def supervised(trace: Trace, batch: object) -> list[Comparison]:
    """The comparisons with classes, or with values from the batch and not from another model."""

    def is_given(target: Tensor) -> bool:
        first = target.flatten()[:_MIN_TARGETS].float().cpu()
        return any(
            (tensor.flatten()[:_MIN_TARGETS].float().cpu() == first).all()
            for tensor in tensors_of(batch)
            if tensor.numel() >= target.numel() >= _MIN_TARGETS
        )

    valid = [comparison for comparison in trace.comparisons if not comparison.problem]
    return [found for found in valid if found.num_classes or is_given(found.target)]
