"""What optimizers and learning-rate schedulers keep under private names."""

import functools
import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from stoker._compat import require

PRIVATE_SETTINGS = ("_milestones", "_schedule_phases")


def optimizer_hooks(optimizer: Any) -> list[Any]:
    """The tables of the hooks around its step, the global ones too."""
    return [
        optimizer._optimizer_step_pre_hooks,
        optimizer._optimizer_step_post_hooks,
        require("torch.optim.optimizer:_global_optimizer_pre_hooks"),
        require("torch.optim.optimizer:_global_optimizer_post_hooks"),
    ]


def take_step(optimizer: Optimizer) -> None:
    """`step()`, without its wrapper if no hook and no profiler needs that.

    The wrapper's profiler marks take a seventh of a tiny model's step. It does not call
    `optimizer_hooks`, because every run must still step if torch renames one of those tables.
    """
    step: Any = optimizer.step
    module = sys.modules["torch.optim.optimizer"]
    if (
        getattr(step, "__code__", None) is not _wrapper_code()
        or getattr(step, "__self__", None) is not optimizer
        or getattr(optimizer, "_optimizer_step_pre_hooks", True)
        or getattr(optimizer, "_optimizer_step_post_hooks", True)
        or getattr(module, "_global_optimizer_pre_hooks", True)
        or getattr(module, "_global_optimizer_post_hooks", True)
        or getattr(torch.autograd.profiler, "_is_profiler_enabled", True)
    ):
        step()
    else:
        step.__wrapped__(optimizer)


def is_profiler_running() -> bool:
    return getattr(torch.autograd.profiler, "_is_profiler_enabled", False)


@functools.cache
def _wrapper_code() -> Any:
    return Optimizer.profile_hook_step(print).__code__


def has_replaced_step(optimizer: Optimizer) -> bool:
    """A scheduler's wrapper, which only notes the call, does not count."""
    own = vars(optimizer).get("step")
    return own is not None and not getattr(own, "_wrapped_by_lr_sched", False)


def inner_states(state: Mapping[str, Any]) -> list[Any] | None:
    """The states of the schedulers that a sequential or a chained one is made of."""
    return state.get("_schedulers")


def phases_of(sequential: Any) -> list[tuple[int, Any]]:
    """Each scheduler of a `SequentialLR`, after the step at which it takes over."""
    return list(zip([0, *sequential._milestones], sequential._schedulers, strict=True))


def closed_form(scheduler: Any) -> Callable[[], list[Any]] | None:
    """What gives the rates from `last_epoch` alone. A subclass may step otherwise, and has none."""
    is_own = "_get_closed_form_lr" in vars(type(scheduler))
    return scheduler._get_closed_form_lr if is_own else None


def has_faulty_fused_kernel(optimizer: Optimizer) -> bool:
    """On a CPU, torch 2.13's fused SGD leaves most elements of a 16-bit weight as they were."""
    weights = (weight for group in optimizer.param_groups for weight in group["params"])
    is_sgd = isinstance(optimizer, torch.optim.SGD)
    return is_sgd and any(weight.is_cpu and weight.itemsize < 4 for weight in weights)


def fused_sgd(
    group: Mapping[str, Any],
    weights: list[Tensor],
    gradients: list[Tensor],
    state: Mapping[str, list[Tensor]],
    scale: Tensor | None,
    skips: Tensor,
) -> None:
    """The kernel of `SGD(fused=True)`, without the Python that takes longer than a small step."""
    require("torch:_fused_sgd_")(
        weights,
        gradients,
        state.get("momentum_buffer", ()),
        weight_decay=float(group["weight_decay"]),
        momentum=group["momentum"],
        lr=float(group["lr"]),
        dampening=group["dampening"],
        nesterov=group["nesterov"],
        maximize=group["maximize"],
        is_first_step=False,
        grad_scale=scale,
        found_inf=skips,
    )


def fused_adam(
    group: Mapping[str, Any],
    weights: list[Tensor],
    gradients: list[Tensor],
    state: Mapping[str, list[Tensor]],
    scale: Tensor | None,
    skips: Tensor,
) -> None:
    """The same for Adam and AdamW. The caller counts the step."""
    is_decoupled = group["decoupled_weight_decay"]
    (require("torch:_fused_adamw_") if is_decoupled else require("torch:_fused_adam_"))(
        weights,
        gradients,
        state["exp_avg"],
        state["exp_avg_sq"],
        state.get("max_exp_avg_sq", ()),
        state["step"],
        lr=float(group["lr"]),
        beta1=float(group["betas"][0]),
        beta2=float(group["betas"][1]),
        weight_decay=group["weight_decay"],
        eps=group["eps"],
        amsgrad=group["amsgrad"],
        maximize=group["maximize"],
        grad_scale=scale,
        found_inf=skips,
    )
