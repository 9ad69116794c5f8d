"""The updates of SGD, Adam and AdamW, as formulas whose settings are inputs of the graph.

torch's own steps turn a rate into a constant, and cannot be masked.
"""

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, optim
from torch.optim import Optimizer

from stoker._algorithms.whole_step.errors import UncapturableError
from stoker._compat.compiler import optimizer_hooks
from stoker._utils.denormals import without_denormals

Values = dict[str, Tensor]


class Rule(NamedTuple):
    """How one parameter group is updated: all that the graph freezes about it.

    Attributes:
        state: the names of the tensors that the optimizer keeps for each parameter.
    """

    is_adam: bool
    state: tuple[str, ...]
    maximize: bool
    nesterov: bool
    decouples_decay: bool

    @property
    def settings(self) -> tuple[str, ...]:
        own = ("eps", "beta1", "beta2") if self.is_adam else ("momentum", "dampening")
        return ("lr", "weight_decay", *own)


def require_supported(optimizer: Any) -> None:
    name = type(optimizer).__name__
    if type(optimizer) not in (optim.SGD, optim.Adam, optim.AdamW):
        raise UncapturableError(f"the optimizer is {name}, and not torch's SGD, Adam or AdamW")
    own_step = vars(optimizer).get("step")
    is_replaced = own_step and not getattr(own_step, "_wrapped_by_lr_sched", False)
    if is_replaced or any(optimizer_hooks(optimizer)):
        raise UncapturableError(f"{name}.step has a hook or has been replaced")
    if any(group.get("differentiable") for group in optimizer.param_groups):
        raise UncapturableError(f"{name} is differentiable")


def rule_of(group: Mapping[str, Any]) -> Rule:
    if is_adam := "betas" in group:
        state = ["step", "exp_avg", "exp_avg_sq", *(["max_exp_avg_sq"] * bool(group["amsgrad"]))]
    else:
        state = ["momentum_buffer"] if group["momentum"] else []
    flags = (bool(group.get(name)) for name in ("maximize", "nesterov", "decoupled_weight_decay"))
    return Rule(is_adam, tuple(state), *flags)


def tables_of(optimizer: Optimizer) -> Iterator[tuple[str, Any]]:
    """What a guard must watch. The groups themselves change with each rate."""
    name = type(optimizer).__name__
    for table in (optimizer.param_groups, *(group["params"] for group in optimizer.param_groups)):
        yield f"the parameters of {name}", table
    for table in (optimizer.state, *optimizer.state.values()):
        yield f"the state of {name}", table
    for table in optimizer_hooks(optimizer):
        yield f"the hooks of {name}", table


class Settings:
    """The groups' numbers in one tensor, which is written only when one of them has changed.

    Attributes:
        table: whether to apply the update, the clipping norm, and then each group's settings.
    """

    def __init__(self, groups: Sequence[dict[str, Any]], device: torch.device) -> None:
        self._groups, self.rules = groups, list(map(rule_of, groups))
        size = 2 + sum(len(rule.settings) for rule in self.rules)
        self._host = torch.zeros(size, dtype=torch.float64, pin_memory=device.type == "cuda")
        self._numbers, self.table = self._host.numpy(), self._host.to(device)
        self._views = [group.values() for group in groups]
        self._last: list[Any] = []

    def refresh(self, applies: bool, clip_norm: float | None) -> bool:
        """False if a group now needs another rule."""
        now = [applies, clip_norm]
        for view in self._views:
            now += view
        if len(now) == len(self._last) and all(map(operator.is_, now, self._last)):
            return True
        if list(map(rule_of, self._groups)) != self.rules:
            return False
        numbers = [applies, clip_norm or 0.0]
        for group, rule in zip(self._groups, self.rules, strict=True):
            own = (group["eps"], *group["betas"]) if rule.is_adam else _SGD_SETTINGS(group)
            numbers += (group["lr"], group["weight_decay"], *own)
        self._numbers[:] = list(map(float, numbers))
        if self.table is not self._host:
            self.table.copy_(self._host, non_blocking=True)
        # A tensor or a list may be changed in place.
        is_mutable = Tensor in map(type, numbers) or any(
            type(group.get("betas")) is list for group in self._groups
        )
        self._last = [] if is_mutable else now
        return True

    def split(self, table: Tensor) -> tuple[Tensor, Tensor, list[Values]]:
        """Within the graph: the three parts of `table`."""
        applies, clip_norm, *rest = table.unbind()
        numbers = iter(rest)
        return applies, clip_norm, [{n: next(numbers) for n in r.settings} for r in self.rules]


_SGD_SETTINGS = operator.itemgetter("momentum", "dampening")


def updated(
    rule: Rule,
    settings: Values,
    weight: Tensor,
    gradient: Tensor,
    state: Values,
    once: Callable[[Tensor], Tensor],
) -> tuple[Tensor, Values]:
    """The new weight and state. `once` keeps a scalar from being worked out for each element."""
    gradient = -gradient if rule.maximize else gradient
    rate, decay = settings["lr"], settings["weight_decay"]

    def scalar(number: Tensor) -> Tensor:
        return number.to(torch.promote_types(weight.dtype, torch.float32))

    if rule.decouples_decay:
        weight = weight * scalar(1 - rate * decay)
    else:
        gradient = gradient + scalar(decay) * weight
    if not rule.is_adam:
        if not rule.state:
            return weight - scalar(rate) * gradient, {}
        momentum, share = scalar(settings["momentum"]), scalar(1 - settings["dampening"])
        velocity = momentum * state["momentum_buffer"] + share * gradient
        direction = gradient + momentum * velocity if rule.nesterov else velocity
        return weight - scalar(rate) * direction, {"momentum_buffer": without_denormals(velocity)}
    beta1, beta2, step = settings["beta1"], settings["beta2"], state["step"] + 1
    mean = state["exp_avg"] + scalar(1 - beta1) * (gradient - state["exp_avg"])
    square = scalar(beta2) * state["exp_avg_sq"] + scalar(1 - beta2) * gradient * gradient
    new = {
        "step": step,
        "exp_avg": without_denormals(mean),
        "exp_avg_sq": without_denormals(square),
    }
    if "max_exp_avg_sq" in state:
        square = new["max_exp_avg_sq"] = torch.maximum(state["max_exp_avg_sq"], square)
    step_size = once(scalar(rate / (1 - beta1 ** step.double())))
    correction = once(scalar((1 - beta2 ** step.double()).rsqrt()))
    return weight - step_size * mean / (square.sqrt() * correction + scalar(settings["eps"])), new
