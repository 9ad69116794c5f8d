"""Losses such as Dice and IoU, which are a share only if both operands run from 0 to 1."""

from collections.abc import Iterator

from torch import Tensor

from stoker.doctor._causes.objective import reading
from stoker.doctor._causes.objective.reading import Problem, Term, before_views
from stoker.doctor._loss_graph import Node

_SQUASHES = ("sigmoid", "softmax")
_FAINT_MASK, _BRIGHT_MASK = 0.01, 100  # Between these, the top may be a weight.
_CLEARLY_MORE, _MAX_PRODUCTS = 1.5, 2


def wrong_overlap(term: Term) -> Iterator[Problem]:
    nodes = term.node.ancestry()
    ratios = [x for x in nodes if x.name == "div" and len(x.inputs) == 2]
    products = [x for x in nodes if x.name == "mul" and len(x.inputs) == len(x.constants) == 1]
    products = [x for x in products if x.constants[0].shape == x.inputs[0].shape != ()]
    for product in products[:_MAX_PRODUCTS] if ratios else ():
        ratio = next((x for x in ratios if product in x.inputs[0].ancestry()), None)
        mask = product.constants[0].detach().float()
        low, top = map(float, mask.aminmax())
        is_high = mask > top / 2
        # Resizing blurs a mask's edges, so only most of its high values need be the highest.
        if ratio and not low and top and 2 * (mask == top).sum() >= is_high.sum():
            yield from _judge(ratio, product.inputs[0], is_high, top)


def _judge(ratio: Node, odds: Node, is_high: Tensor, top: float) -> Iterator[Problem]:
    last = before_views(odds)
    if last.name in _SQUASHES and (inner := before_views(last.inputs[0])).name in _SQUASHES:
        yield Problem(
            f"The loss takes the overlap of the masks with a {last.name} of a {inner.name}, which "
            "can come near neither 0 nor 1.",
            "Apply the activation once: in the model, or in the loss.",
            inner,
        )
    # Other uses of the prediction may branch off before its views.
    shaped = before_views(odds, reading.RESHAPES)
    ideal = is_high.reshape(shaped.shape).to(shaped.filled(0))
    is_only_path = all(x is shaped or x.call for x in ratio.ancestry({shaped: None}))
    overlap = float(ratio.evaluate({shaped: ideal}).mean()) if is_only_path else None
    if last.name in _SQUASHES and (top < _FAINT_MASK or _is_too_bright(top, overlap)):
        measured = "" if overlap is None else f" The ratio is {overlap:.3g} for an ideal output."
        yield Problem(
            f"The loss takes the overlap of probabilities with masks that hold 0 and {top:.3g}, "
            f"not 0 and 1, so it no longer weighs hits against mistakes.{measured}",
            "Use masks of 0 and 1. If a mask image holds 0 and 255, divide it by 255 exactly once.",
            last,
        )
    elif reading.is_linear(last) and overlap and not is_high.all():
        below = is_high.sum() / (~is_high).sum()
        cheat = float(ratio.evaluate({shaped: ideal - below * (1 - ideal)}).median())
        if cheat > _CLEARLY_MORE * overlap > 0:
            yield Problem(
                "The loss takes the overlap of the masks with raw scores. The ratio is "
                f"{overlap:.3g} for an ideal output, but negative scores shrink its denominator, "
                f"and give {cheat:.3g}.",
                "Apply a sigmoid or a softmax to the scores first.",
                last,
            )


def _is_too_bright(top: float, overlap: float | None) -> bool:
    """A pixel's weight also enters the denominator, and then the ratio stays at most 1."""
    return top > _BRIGHT_MASK or (top > 1 and overlap is not None and overlap > 1.05)
