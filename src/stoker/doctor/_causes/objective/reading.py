"""Reading the loss's graph: its terms, its predictions and its targets."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stoker._probing.refusals import UncheckableError
from stoker.doctor._loss_graph import Node
from stoker.doctor._loss_recorder import SUMS
from stoker.doctor._module_names import layer_of, listed
from stoker.doctor._sampling import tensors_of
from stoker.doctor._trace import Trace

RESHAPES: tuple[str, ...] = ("view", "reshape", "flatten", "squeeze", "unsqueeze", "contiguous")
RESHAPES += ("view_as", "reshape_as", "float", "to", "clone", "unflatten", "type_as", "double")
TRANSPOSES = ("permute", "transpose", "movedim", "moveaxis", "swapaxes", "T", "t", "mT")
VIEWS = (*RESHAPES, *TRANSPOSES, "getitem", "chunk", "split", "unbind", "gather")
SOFTMAXES = ("softmax", "log_softmax")
_MAX_NODES, _MAX_ALIKE = 600, 4


class Problem(NamedTuple):
    """What is wrong with a loss, and the node at fault."""

    message: str
    fix: str
    node: Node


class Term(NamedTuple):
    """`factor` times the mean of `node` is part of the loss. Its `value` is NaN if not known."""

    node: Node
    factor: float
    value: float

    def __str__(self) -> str:
        nodes = self.node.ancestry()
        steps = [x.name for x in nodes if x.call and x.name not in (*VIEWS, "mean", "sum")]
        named = [name for name in steps if name.endswith(("loss", "entropy", "logits", "kl_div"))]
        layers = dict.fromkeys(layer_of(x.weight) for x in nodes if x.weight)
        origin = f" of {listed(list(layers), 2)}" if layers else ""
        if named:
            return f"the `{named[-1]}`{origin}"
        made = f" with {listed(list(dict.fromkeys(steps)))}" if steps else ""
        return f"the term{origin}{made}"

    def score(self, given: dict[Node, Tensor]) -> Tensor:
        return self.factor * self.node.evaluate(given).float().mean()


def losses_of(trace: Trace) -> list[Node]:
    if trace.graph.error:
        raise UncheckableError(trace.graph.error)
    return trace.graph.losses


def is_small(loss: Node) -> bool:
    """Whether it is cheap to rerun. A loss that loops over boxes or time steps is not."""
    return len(loss.ancestry()) <= _MAX_NODES


def calls_of(trace: Trace, names: tuple[str, ...]) -> list[Node]:
    """The first few calls of these functions through which the loss trains the model."""
    nodes = (node for loss in losses_of(trace) for node in loss.ancestry())
    return [x for x in nodes if x.name in names and x.learns and x.call][:_MAX_ALIKE]


def terms_of(loss: Node) -> Iterator[Term]:
    """The loss, split at its sums of scalars, and of vectors with one value for each example."""
    waiting = [Term(loss, 1.0, loss.mean)]
    while waiting:
        node, factor, value = _unscaled(waiting.pop())
        first, second = node.argument(0), node.argument(1, "other")
        is_sum = node.name in SUMS and isinstance(first, Node) and isinstance(second, Node)
        if node.name == "stack" and len(node.shape) == 1:
            parts = [(part, factor / node.shape[0]) for part in node.inputs]
        elif is_sum and len(node.shape) < 2:
            parts = [(first, factor), (second, factor * SUMS[node.name])]
        else:
            yield Term(node, factor, value)
            continue
        waiting += [Term(part, share, share * part.mean) for part, share in reversed(parts)]


def _unscaled(term: Term) -> Term:
    """The same term, less an offset, as a multiple of the earliest node that it can be."""
    node, factor, value = term
    while len(node.inputs) == 1 and len(node.inputs[0].shape) < 2:
        (inner,), first, second = node.inputs, node.argument(0), node.argument(1, "other")
        number = number_in(second if first is inner else first)
        if inner.learns != node.learns or not inner.dtype.is_floating_point:
            break
        if node.name == "mul" and number is not None:
            factor *= number
        elif node.name == "div" and number and first is inner:
            factor /= number
        elif node.name in ("neg", "rsub", "sub") and (node.name == "neg" or number is not None):
            factor *= 1 if node.name == "sub" and first is inner else -1
        elif node.name == "sum":
            factor *= inner.shape.numel()
        elif node.name not in ("mean", *RESHAPES) and (node.name != "add" or number is None):
            break
        node = inner
    return Term(node, factor, value)


def number_in(value: Any) -> float | None:
    if isinstance(value, Tensor):
        return float(value.detach()) if value.numel() == 1 else None
    return float(value) if isinstance(value, int | float) else None


def before_views(node: Node, views: tuple[str, ...] = VIEWS) -> Node:
    while node.name in views and node.inputs:
        node = node.inputs[0]
    return node


def layer_name(node: Node) -> str | None:
    return layer_of(node.weight) if node.weight else None


def is_linear(node: Node) -> bool:
    """Whether it is a layer's output that can take any value."""
    return node.is_output and node.name.startswith(("linear", "conv", "addmm"))


def unit_axis(output: Node) -> int:
    """The dimension of a layer's output that runs over its units."""
    return 1 if output.name.startswith("conv") else len(output.shape) - 1


def constants_of(node: Node) -> list[Tensor]:
    """The tensors that it depends on and that no parameter has touched, such as the targets."""
    found = {id(x): x for each in node.ancestry() for x in each.constants if x.numel() > 1}
    return [x.detach() for x in found.values() if x.layout == torch.strided]


def is_given(target: Tensor, batch: object) -> bool:
    """Whether it is one of the batch's tensors, in any shape and type."""
    alike = (x for x in tensors_of(batch) if x.numel() == target.numel())
    flat = target.detach().flatten()
    return any(torch.equal(x.flatten().to(flat.device).float(), flat.float()) for x in alike)


def normalised_axes(probabilities: Tensor) -> list[int]:
    """The dimensions over which it sums to 1."""
    axes = [axis for axis, size in enumerate(probabilities.shape) if size > 1]
    return [x for x in axes if ((probabilities.sum(x, dtype=torch.float32) - 1).abs() < 0.02).all()]
