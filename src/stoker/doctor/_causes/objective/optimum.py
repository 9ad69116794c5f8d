"""What a loss rewards: its value for an ideal output, for wrong ones, and far from both."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from stoker.doctor._causes.objective import overlaps, reading
from stoker.doctor._causes.objective.reading import SOFTMAXES, Problem, Term, is_given
from stoker.doctor._loss_graph import Node
from stoker.doctor._measurements import BINARY_LOSSES, CLASS_LOSSES, LOSSES, VALUE_LOSSES

_SQUASHES = ("sigmoid", "log_sigmoid", *SOFTMAXES, *CLASS_LOSSES, *BINARY_LOSSES)
_DISTANCES = ("sub", "cosine_similarity", *VALUE_LOSSES)
_SURE = 8.0  # This is the logit of a confident answer.
_NEAR, _FAR, _FASTER_THAN_LINEAR = 4.0, 16.0, 10.0
_MAX_TERMS, _MAX_OUTPUTS, _MIN_TARGETS = 4, 3, 4
_CLEARLY = 0.05


class _Answer(NamedTuple):
    """The value that a node has in an ideal model, and in one that is wrong.

    Attributes:
        kind: a `"score"` is only multiplied with its target, so its ideal is a guess.
    """

    node: Node
    right: Tensor
    wrong: Tensor
    target: Tensor
    kind: Literal["logit", "score", "value"]


def wrong_optimum(loss: Node, terms: list[Term], batch: object) -> Iterator[Problem]:
    own = [x for x in terms if x.node.name not in LOSSES or x.factor < 0]
    own = [x for x in own if not x.node.of_weights]
    for term in own[:_MAX_TERMS]:
        yield from overlaps.wrong_overlap(term)
        # A head that is pushed from its targets, beside another that is not, is an adversary.
        outputs = set(term.node.outputs())
        if not any(x.node.outputs() and outputs.isdisjoint(x.node.outputs()) for x in terms):
            yield from _against_targets(loss, term, batch)
    if own:
        yield from _bottomless(loss, own)


def _against_targets(loss: Node, term: Term, batch: object) -> Iterator[Problem]:
    if not (answer := _answer(term.node, batch)):
        return
    node, right, wrong, target, kind = answer
    constants = reading.constants_of(loss)
    if not all(_follows_from(x, answer, batch) for x in constants):
        return  # With weights such as a policy's advantages, the targets may be what to avoid.

    def score(values: Tensor) -> float:
        return float(loss.evaluate({node: values}))

    ideal, other = score(right), score(wrong)
    if kind != "score" and ideal > other + _CLEARLY * abs(other) + 1e-6:
        yield Problem(
            f"The loss rewards wrong answers: through {term}, it is {ideal:.3g} for outputs that "
            f"match the targets, and {other:.3g} for outputs that do not.",
            "Check its sign. To be a loss, a likelihood, overlap or similarity must be negated.",
            node,
        )
    elif kind != "value":
        yes = score(torch.full_like(right, _SURE))
        if yes <= ideal < other - _CLEARLY * abs(other):
            yield Problem(
                f"The loss is {yes:.3g} when every output is positive and {ideal:.3g} for the "
                "right answer, so nothing penalizes false positives.",
                "Add the term for the negative targets, or normalize with `log_softmax`. A hinge "
                "loss expects labels of -1 and 1.",
                node,
            )
    else:
        shift = _NEAR * float(target.float().std())
        up, down = score(right + shift), score(right - shift)
        side = "high" if up < down else "low"
        if min(up, down) < ideal - _CLEARLY * abs(up - down):
            yield Problem(
                f"The loss is {ideal:.3g} for outputs that equal the targets, but "
                f"{min(up, down):.3g} for outputs that are {shift:.3g} too {side}.",
                "Take the square or the absolute value of each error before the mean.",
                node,
            )


def _answer(term: Node, batch: object) -> _Answer | None:
    """The term's prediction is the input of its first squash, or what it sets against a target."""
    nodes = term.ancestry()
    targets = [x for x in reading.constants_of(term) if x.numel() >= _MIN_TARGETS]
    if len(term.outputs()) != 1 or not targets:
        return None
    if {x.name for x in nodes if x.inputs and x.inputs[0].name == "gather"} == {"rsub"}:
        return None  # An unlikelihood's targets are the classes to avoid.
    for node in nodes:
        is_product = node.name == "mul" and any(x.numel() > 1 for x in node.constants)
        is_margin = is_product and reading.before_views(node.inputs[0]).is_output
        if (node.name in _SQUASHES or is_margin) and len(node.inputs) == 1:
            scores = node.inputs[0]
            if node.name in ("binary_cross_entropy", "nll_loss"):
                return None  # Its input is no logit.
            # `-x`, `1 - x` and `y * x` say the opposite of `x`, or hold the answer already.
            if reading.before_views(scores).name in ("neg", "rsub", "mul", "sub"):
                return None
            found = (_class_answer(node, scores, target, batch) for target in targets)
            answer = next(filter(None, found), None)
        elif node.name in _DISTANCES and len(node.inputs) == len(node.constants) == 1:
            scores, target = node.inputs[0], node.constants[0].detach()
            if target.shape != scores.shape or len(target) < 2 or not is_given(target, batch):
                continue
            right = target.to(scores.filled(0))
            answer = _Answer(scores, right, right.roll(1, 0), target, "value")
        else:
            continue
        is_only_path = answer and all(x is scores or x.call for x in term.ancestry({scores: None}))
        return answer if is_only_path else None
    return None


def _class_answer(squash: Node, scores: Node, target: Tensor, batch: object) -> _Answer | None:
    axis = 1 if squash.name in CLASS_LOSSES else squash.argument(1, "dim")
    axis = axis % len(scores.shape) if isinstance(axis, int) else len(scores.shape) - 1
    if target.min() == target.max() or not scores.shape:
        return None
    if target.numel() == scores.shape.numel():
        if not ((target == 0) | (target == 1)).all():
            return None
        is_one_hot = target.shape == scores.shape and reading.normalised_axes(target)
        if not is_given(target, batch) and not (
            is_one_hot and is_given(target.float().argmax(is_one_hot[-1]), batch)
        ):
            return None
        right = (2 * _SURE * target.reshape(scores.shape).float() - _SURE).to(scores.filled(0))
    else:
        classes = scores.shape[axis]
        if target.is_floating_point() or target.numel() * classes != scores.shape.numel():
            return None
        if not 0 <= target.min() <= target.max() < classes or not is_given(target, batch):
            return None
        places = target.long().reshape(*scores.shape[:axis], 1, *scores.shape[axis + 1 :])
        right = scores.filled(-_SURE).scatter_(axis, places, _SURE)
    return _Answer(scores, right, -right, target, "score" if squash.name == "mul" else "logit")


def _follows_from(constant: Tensor, answer: _Answer, batch: object) -> bool:
    """Whether it brings no facts about the examples but those that the target holds."""
    target, right = answer.target, answer.right
    if len(constant) not in (len(right), right.numel(), target.numel()):
        return True
    for known in (target, right):
        if constant.numel() == known.numel():
            keys, values = known.flatten().float(), constant.flatten().float().to(known.device)
            if torch.equal(keys, values):
                return True
            order = keys.argsort()
            is_new = (keys[order].diff() == 0) & (values[order].diff() != 0)
            if not is_new.any() and not is_given(constant, batch):
                return True
    # A mask's sum over each image is computed before it meets the outputs.
    return target.ndim > 2 and not is_given(constant, batch)


def _bottomless(loss: Node, terms: list[Term]) -> Iterator[Problem]:
    """A critic's score or a log-density may fall in step with an output. A square must not."""
    if any(map(_is_weighted, loss.ancestry())):
        return
    outputs = dict.fromkeys(x for term in terms for x in term.node.outputs() if x.learns)
    for output in list(filter(reading.is_linear, outputs))[:_MAX_OUTPUTS]:
        noise = output.noise()
        if not (far := float(loss.evaluate({output: _FAR * noise}))) < 0:
            continue
        near, start = (float(loss.evaluate({output: size * noise})) for size in (_NEAR, 0))
        if far - start < _FASTER_THAN_LINEAR * (near - start) < 0:
            yield Problem(
                f"The loss has no lower bound: it is {start:.3g} where the outputs of "
                f"`{reading.layer_name(output)}` are 0, {near:.3g} where they are about "
                f"{_NEAR:.0f}, and {far:.3g} at {_FAR:.0f}. Training will only inflate them.",
                "Check the sign of each term. A Gaussian's KL term is "
                "`-0.5 * (1 + log_var - mean**2 - log_var.exp())`, and is added to the loss.",
                output,
            )


def _is_weighted(node: Node) -> bool:
    """Whether examples count with weights of their own, which may be rewards or costs."""
    if node.name != "mul" or not node.learns:
        return False
    weights = (x for x in node.constants if x.numel() > 1)
    return any(not x.learns for x in node.inputs) or any(
        ((x != 0) & (x != 1)).any() for x in weights
    )
