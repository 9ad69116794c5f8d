"""The update of SGD, Adam and AdamW by torch's fused kernels, which a flag on the device can mask.

Within the graph, the same formulas would more than double the time to compile it.
"""

import collections
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, optim
from torch.optim import Optimizer

from stoker._algorithms.optimizers import align_state
from stoker._algorithms.whole_step.errors import UncapturableError
from stoker._compat.optim import (
    fused_adam,
    fused_sgd,
    has_faulty_fused_kernel,
    has_replaced_step,
    optimizer_hooks,
)
from stoker._compat.tensors import each_in_place


def require_supported(optimizer: Any) -> None:
    name = type(optimizer).__name__
    if type(optimizer) not in (optim.SGD, optim.Adam, optim.AdamW):
        raise UncapturableError(f"the optimizer is {name}, and not torch's SGD, Adam or AdamW")
    if has_replaced_step(optimizer) or any(optimizer_hooks(optimizer)):
        raise UncapturableError(f"{name}.step has a hook or has been replaced")
    if any(group.get("differentiable") for group in optimizer.param_groups):
        raise UncapturableError(f"{name} is differentiable")
    if has_faulty_fused_kernel(optimizer):
        raise UncapturableError(f"torch's fused {name} is wrong for 16-bit weights on a CPU")


def tables_of(optimizer: Optimizer) -> Iterator[tuple[str, Any]]:
    """What a guard must watch. The groups themselves are read at each step."""
    name = type(optimizer).__name__
    for table in (optimizer.param_groups, *(group["params"] for group in optimizer.param_groups)):
        yield f"the parameters of {name}", table
    for table in (optimizer.state, *optimizer.state.values()):
        yield f"the state of {name}", table
    for table in optimizer_hooks(optimizer):
        yield f"the hooks of {name}", table


def _state_names(group: Mapping[str, Any]) -> tuple[str, ...]:
    if "betas" not in group:
        return ("momentum_buffer",) if group["momentum"] else ()
    names = ("step", "exp_avg", "exp_avg_sq")
    return (*names, "max_exp_avg_sq") if group["amsgrad"] else names


class GroupUpdate:
    """One kernel's share: the weights of one group and one type that get a gradient.

    Attributes:
        state: the optimizer's own tensors for them, by name.
    """

    def __init__(self, optimizer: Optimizer, group: dict[str, Any], weights: list[Tensor]) -> None:
        self._group, self.weights, self._names = group, weights, _state_names(group)
        self.state = {name: [optimizer.state[w][name] for w in weights] for name in self._names}
        self._attributes = own = vars(optimizer)
        self._tables = own["state"], own["param_groups"], group["params"], own.get("step")

    def is_current(self) -> bool:
        """Whether the options ask for the same state, and no table that is watched was replaced.

        `load_state_dict` replaces them.
        """
        own, (state, groups, weights, step) = self._attributes, self._tables
        return (
            own["state"] is state
            and own["param_groups"] is groups
            and self._group["params"] is weights
            and own.get("step") is step
            and _state_names(self._group) == self._names
        )

    def apply(self, gradients: list[Tensor], scale: Tensor | None, flags: Sequence[Tensor]) -> None:
        """It divides the gradients by `scale`. The flags are 1 and 0, or 0 and 1 to do nothing."""
        if "step" in self.state:
            each_in_place("add_", self.state["step"], [flags[0]] * len(self.weights))
            fused_adam(self._group, self.weights, gradients, self.state, scale, flags[1])
        else:
            fused_sgd(self._group, self.weights, gradients, self.state, scale, flags[1])


def updates_for(optimizers: list[Optimizer], reached: set[Tensor]) -> list[GroupUpdate] | None:
    """`None` if an eager step must first make some of the optimizers' state."""
    updates = []
    for optimizer in optimizers:
        align_state(optimizer)
        for group in optimizer.param_groups:
            by_type = collections.defaultdict(list)
            for weight in filter(reached.__contains__, group["params"]):
                state = optimizer.state.get(weight, {})
                if not all(isinstance(state.get(name), Tensor) for name in _state_names(group)):
                    return None
                if torch.empty_like(weight, device="meta").stride() != weight.stride():
                    raise UncapturableError("a parameter is a view whose memory is not contiguous")
                if "step" in state:  # Fused kernels count their steps on the device.
                    state["step"] = state["step"].to(weight.device, torch.float32)
                by_type[weight.dtype].append(weight)
            updates += [GroupUpdate(optimizer, group, weights) for weights in by_type.values()]
    return updates
