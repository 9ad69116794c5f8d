"""What FSDP2 keeps to itself: each module's mesh, options and gathered parameters."""

import copy
import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from stoker._compat import require

_HOOK_TABLES = (
    *("_forward_pre_hooks", "_forward_pre_hooks_with_kwargs", "_forward_hooks"),
    *("_state_dict_pre_hooks", "_load_state_dict_pre_hooks", "_load_state_dict_post_hooks"),
)


class Unit(NamedTuple):
    """Parameters that FSDP2 gathers and reduces together.

    Attributes:
        modules: what `fully_shard` was called on.
        mesh: the ranks that share out the data.
        precision: its `MixedPrecisionPolicy`.
        divisor: what the sum of the gradients is divided by, if not by the size of `mesh`.
        gathered: gives what stands for each parameter in a pass, or `None` before the first.
        update_dtypes: FSDP2 takes the gradients' dtype from what is trainable in its first pass.
    """

    modules: list[nn.Module]
    mesh: Any
    precision: Any
    divisor: float | None
    parameters: list[Tensor]
    gathered: Callable[[], list[Tensor | None]]
    update_dtypes: Callable[[], None]


def is_fsdp(module: nn.Module) -> bool:
    """It imports nothing, because that takes a second."""
    return isinstance(module, getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ()))


def units_of(root: nn.Module) -> list[Unit]:
    """Those that have parameters, each after the units within it."""
    groups = {id(group): group for module in _inside_out(root) for group in _groups(module)}
    return list(map(_unit, groups.values()))


def _inside_out(module: nn.Module) -> Iterator[Any]:
    for child in module.children():
        yield from _inside_out(child)
    if is_fsdp(module):
        yield module


def _groups(module: Any) -> list[Any]:
    state = module._get_fsdp_state()
    if hasattr(state, "_fsdp_param_groups"):
        return state._fsdp_param_groups
    return [state._fsdp_param_group] if state._fsdp_param_group else []


def _unit(group: Any) -> Unit:
    slots = group.fsdp_params
    return Unit(
        list(group.modules),
        group.mesh_info.mesh,
        group.modules[0]._get_fsdp_state()._mp_policy,
        group.gradient_divide_factor,
        [slot.sharded_param for slot in slots],
        lambda: [getattr(slot, "_unsharded_param", None) for slot in slots],
        group._init_mp_dtypes,
    )


def reduce_unused_parameters(module: Any) -> None:
    """Have a parameter that this rank has not used take part in the reduction, with zeros."""
    if hasattr(module, "set_reduce_scatter_unused_params"):
        module.set_reduce_scatter_unused_params(True, recurse=False)
        return
    for group in _groups(module):  # Torch 2.11 has no such switch.
        group.post_backward = functools.partial(_reduce_with_zeros, group)


def _reduce_with_zeros(group: Any, *_: Any) -> None:
    for slot in group.fsdp_params if group.reduce_grads else ():
        gathered = getattr(slot, "_unsharded_param", None)
        if gathered is None or not gathered.requires_grad:
            continue
        if gathered.grad is None and slot.unsharded_accumulated_grad is None:
            gathered.grad = torch.zeros_like(gathered)
    type(group).post_backward(group)


def own_class(module: nn.Module) -> type:
    """FSDP2 gives a module a new class, whose last base is the one that it had."""
    return type(module).__bases__[-1] if is_fsdp(module) else type(module)


def copy_without_fsdp(root: nn.Module, memo: dict[int, Any]) -> nn.Module:
    """A deep copy, which FSDP2 forbids, without its classes, hooks and state."""
    prefix = require("torch.distributed._composable.contract:STATE_KEY").partition("_state_key")[0]
    with ExitStack() as undo:
        for module in root.modules():
            own = vars(module)
            undo.callback(own.update, dict(own))
            undo.callback(setattr, module, "__class__", type(module))
            module.__class__ = own_class(module)
            for key in [key for key in own if key.startswith(prefix)]:
                del own[key]
            theirs = {
                key for name in _HOOK_TABLES for key, hook in own[name].items() if _is_fsdps(hook)
            }
            for name in _HOOK_TABLES:
                own[name] = type(own[name])((k, x) for k, x in own[name].items() if k not in theirs)
        return copy.deepcopy(root, memo)


def _is_fsdps(hook: Any) -> bool:
    return str(getattr(getattr(hook, "hook", hook), "__module__", "")).startswith(
        "torch.distributed.fsdp"
    )
