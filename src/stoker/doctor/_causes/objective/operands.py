"""Whether each of PyTorch's own losses gets the kind of values that it is defined on."""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from stoker.doctor._causes.objective import reading
from stoker.doctor._causes.objective.reading import (
    RESHAPES,
    Problem,
    before_views,
    is_given,
    normalised_axes,
)
from stoker.doctor._loss_graph import Node
from stoker.doctor._measurements import BINARY_LOSSES, CLASS_LOSSES
from stoker.doctor._trace import Trace

Complaints = Iterator[tuple[str, str]]  # Each is what the loss does or gets, and the fix.
_WANT_SIGNS: tuple[str, ...] = ("cosine_embedding_loss", "hinge_embedding_loss")
_WANT_SIGNS += ("margin_ranking_loss", "soft_margin_loss")
_LOSSES = (*CLASS_LOSSES, *BINARY_LOSSES, *_WANT_SIGNS, "kl_div", "ctc_loss")
_ROUNDING, _MANY = 0.01, 0.25  # The second is a share of the examples.
_KL_FIX = "Call it as `kl_div(student.log_softmax(-1), teacher.softmax(-1))`."


def wrong_operands(trace: Trace, batch: object) -> Iterator[Problem]:
    for loss in reading.calls_of(trace, _LOSSES):
        for complaint, fix in _complaints(loss, batch, squashed=bool(trace.double_activations)):
            yield Problem(f"`{loss.name}` {complaint}.", fix, loss)


def _complaints(loss: Node, batch: object, *, squashed: bool) -> Complaints:
    scores, target = loss.argument(0, "input"), loss.argument(1, "target")
    if loss.name == "kl_div":
        yield from _divergence(loss, scores, target)
    elif loss.name in _WANT_SIGNS:
        signs = loss.constants[-1] if loss.constants else None
        is_binary = signs is not None and signs.ndim <= 2 and ((signs == 0) | (signs == 1)).all()
        if signs is not None and is_binary and (share := (signs == 0).float().mean()) > 0:
            complaint = (
                f"expects targets of -1 and 1, but {share:.0%} are 0, so those pairs are never "
                "pushed apart"
            )
            yield complaint, "Give it `2 * labels - 1`."
    elif isinstance(scores, Tensor):
        if isinstance(target, Node) and is_given(scores, batch):
            complaint = "gets the targets as its first argument, and the prediction as its second"
            yield complaint, "Swap them: the prediction comes first."
    elif loss.name == "ctc_loss":
        yield from _alignments(loss)
        yield from _log_probabilities(scores, len(scores.shape) - 1)
    elif loss.name in CLASS_LOSSES:
        yield from _classes(scores, target, batch)
        # A focal loss or a margin may use `nll_loss` only to pick each example's own score.
        if loss.name == "nll_loss" and not loss.shape and len(scores.shape) > 1 and not squashed:
            yield from _log_probabilities(scores, 1)


def _classes(scores: Node, target: object, batch: object) -> Complaints:
    if scores.shape[1:2] == (1,):
        complaint = "gets one score for each example. A softmax of one score is always 1, so the "
        fix = "Give it a score for each class, or use `BCEWithLogitsLoss` with a single score."
        if scores.shape[0] == 1 and before_views(scores).call:
            fix = f"If the other examples of the batch are the classes, use larger batches. {fix}"
        yield f"{complaint}loss is always 0 and has no gradient", fix
        return
    yield from _class_axis(scores)
    if isinstance(target, Tensor) and target.is_floating_point() and is_given(target, batch):
        if target.ndim == 1:
            complaint = "gets one score for each example, so its softmax runs over the batch"
            yield complaint, "Use `BCEWithLogitsLoss` for two classes, and `MSELoss` for values."
        elif (axes := normalised_axes(target)) and 1 not in axes:
            complaint = f"expects the classes in dimension 1, but the targets use {axes[-1]}"
            yield complaint, "Move the classes of both to dimension 1, with `movedim`."
        elif (several := (target.sum(1) > 1.5).float().mean()) > _MANY:
            complaint = (
                f"assumes one class per example, but {several:.0%} of the targets have several"
            )
            yield complaint, "For multi-label targets, use `BCEWithLogitsLoss`."


def _class_axis(scores: Node) -> Complaints:
    """Number the last layer's units, and see in which order they arrive."""
    output = before_views(scores, (*RESHAPES, *reading.TRANSPOSES))
    if not reading.is_linear(output) or min(len(output.shape), len(scores.shape)) < 2:
        return
    axis, classes = reading.unit_axis(output), scores.shape[1]
    is_flattened = len(scores.shape) == 2 and before_views(scores, RESHAPES) is output
    if output.shape[axis] != classes or (is_flattened and axis == len(output.shape) - 1):
        return
    units = torch.arange(classes, dtype=torch.float32, device=output.device)
    numbered = output.filled(0)
    numbered.movedim(axis, -1).copy_(units)
    if not (scores.evaluate({output: numbered}).movedim(1, -1) == units).all():
        yield (
            f"takes dimension 1 of {tuple(scores.shape)} for the classes, but that is not where "
            f"the {classes} scores in dimension {axis} of the last layer's {tuple(output.shape)} "
            "arrive, so it compares scores of different positions",
            "Move the classes with `permute` or `movedim`; `view` and `reshape` keep the order.",
        )


def _log_probabilities(scores: Node, axis: int) -> Complaints:
    last = before_views(scores)
    if not _is_seen(scores) or (last is scores and _is_log_softmax(last, axis)):
        return
    values = scores.evaluate({})
    axes, fix = normalised_axes(values.exp()), f"Give it `log_softmax(dim={axis})` of the scores."
    if axes and axis not in axes:
        yield f"expects the classes in dimension {axis}, but the softmax runs over {axes[0]}", fix
    elif not axes and (values > _ROUNDING).any():
        kind = "probabilities" if values.min() >= 0 and values.max() <= 1 else "raw scores"
        yield f"expects log-probabilities and gets {kind}, so the loss can fall below zero", fix


def _is_log_softmax(node: Node, axis: int) -> bool:
    return node.name == "log_softmax" and node.argument(1, "dim") in (axis, axis - len(node.shape))


def _is_seen(operand: object) -> bool:
    """Whether all that limits its values is known, as it is not after TorchScript or a cache."""
    if not isinstance(operand, Node):
        return isinstance(operand, Tensor)
    return all(map(reading.is_linear, operand.outputs()))


def _divergence(loss: Node, *operands: Node | Tensor) -> Complaints:
    if not all(map(_is_seen, operands)):
        return
    scores, target = (x.evaluate({}) if isinstance(x, Node) else x.detach() for x in operands)
    is_log = loss.argument(5, "log_target", False)
    if (scores > _ROUNDING).any():
        yield "expects log-probabilities as its first argument, and gets positive values", _KL_FIX
    elif (target > _ROUNDING).any() if is_log else (target < 0).any():
        wanted, sign = (
            ("log-probabilities", "positive") if is_log else ("probabilities", "negative")
        )
        yield f"expects {wanted} as its second argument, and gets {sign} values", _KL_FIX
    elif scores.ndim > 1 and scores.shape == target.shape:
        own, others = map(normalised_axes, (scores.exp(), target.exp() if is_log else target))
        if own and others and not set(own) & set(others):
            complaint = f"gets arguments that sum to 1 over dimensions {own[0]} and {others[0]}"
            yield f"{complaint}, and not both over the classes", _KL_FIX


def _alignments(loss: Node) -> Complaints:
    targets, frames, lengths = (loss.argument(position) for position in (1, 2, 3))
    if not isinstance(targets, Tensor) or any(isinstance(x, Node) for x in (frames, lengths)):
        return
    frames, lengths = (torch.as_tensor(x).flatten().tolist() for x in (frames, lengths))
    if targets.ndim > 1:
        rows = [row[:length] for row, length in zip(targets.tolist(), lengths, strict=True)]
    else:
        rows = [row.tolist() for row in targets[: sum(lengths)].split(lengths)]
    # A blank must part two equal labels.
    needed = [len(row) + sum(a == b for a, b in itertools.pairwise(row)) for row in rows]
    short = sum(have < need for have, need in zip(frames, needed, strict=True))
    blank = loss.argument(4, "blank", 0)
    if short > _MANY * len(rows):
        yield (
            f"has too few frames for {short} of {len(rows)} examples (up to {max(frames)}, for "
            f"labels that need up to {max(needed)}). Their loss is infinite, and `zero_infinity` "
            "only hides that: they give no gradient",
            "Downsample less in time, and check `input_lengths`.",
        )
    elif any(blank in row for row in rows):
        complaint = f"uses class {blank} as its blank, but that class is also among the labels"
        yield (
            complaint,
            "Reserve a class for the blank, and do not count padding in the target lengths.",
        )
