"""The memory layouts within a graph that Inductor does not choose well by itself."""

from typing import Any, cast

import torch
from torch import Tensor, fx

# For each operator, the position of its weight.
_CONVOLUTIONS: dict[Any, int] = {
    torch.ops.aten.convolution.default: 1,
    torch.ops.aten.convolution_backward.default: 2,
}


class GreyscaleLast(fx.Interpreter):
    """Runs the convolutions of one input channel in `channels_last`, as Inductor runs the others.

    Their weights fit both layouts, so Inductor leaves them be, and a CPU takes four times as long.
    """

    def run_node(self, node: fx.Node) -> Any:
        if (at := _CONVOLUTIONS.get(node.target)) is None:
            return super().run_node(node)
        args, kwargs = self.fetch_args_kwargs_from_env(node)
        weight = args[at]
        if not (weight.ndim == 4 and weight.shape[1] == 1 and weight.is_contiguous()):
            return super().run_node(node)
        last = weight.as_strided(weight.shape, (weight.stride(0), 1, weight.shape[3], 1))
        found = self.call_function(node.target, (*args[:at], last, *args[at + 1 :]), kwargs)
        traced = node.meta["val"]
        if isinstance(found, Tensor):
            return with_strides_of(traced, found)
        return [
            x if x is None else with_strides_of(old, x)
            for old, x in zip(traced, found, strict=True)
        ]


def repays_transposing(graph: fx.GraphModule) -> bool:
    """Whether `channels_last` is worth copying each convolution's weight and gradient in each step.

    With small batches, a ResNet's weights are larger than its activations.
    """
    weights = outputs = 0
    for node in graph.graph.find_nodes(
        op="call_function", target=torch.ops.aten.convolution.default
    ):
        weight = cast(fx.Node, node.args[1]).meta["val"]
        weights += weight.numel() if weight.ndim > 1 and weight.stride(1) != 1 else 0
        outputs += node.meta["val"].numel()
    return outputs >= 2 * weights


def with_strides_of(model: Tensor, tensor: Tensor) -> Tensor:
    """A copy with the strides of `model`. Inductor drops it where nothing needs them."""
    return tensor.new_empty_strided(model.shape, model.stride()).copy_(tensor)
