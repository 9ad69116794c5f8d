"""The options of an update that do not work on a sharded model, or that undo its saving."""

import torch

from stoker._algorithms.closures import needs_closure
from stoker._algorithms.placement import modules_of
from stoker._algorithms.schedule_free import schedule_free
from stoker._algorithms.updater import Updater
from stoker._compat.fsdp import units_of
from stoker._compat.tensors import is_sharded
from stoker._errors import InvalidValueError, warn
from stoker._parallel import ranks
from stoker._utils.modules import parameters_and_buffers

_LARGE_BYTES = 2**27


def require_sharded_support(updater: Updater, *, tune: bool) -> None:
    forward, optimizers = updater.forward, updater.optimizers
    refusals = {
        "tune=True": (tune, "its trial steps run on one rank. Leave it out."),
        "micro_batch_size='auto'": (
            updater.sizer,
            "if one rank ran out of memory, the others would wait for it. Give a number.",
        ),
        "precision='fp16'": (updater.scaler, "its loss scale is for whole gradients. Use 'bf16'."),
        "An optimizer that calls a closure": (
            any(map(needs_closure, optimizers)),
            "it needs all the weights in one place. Use another, such as AdamW.",
        ),
        "A schedule-free optimizer": (
            schedule_free(optimizers),
            "Stoker cannot keep both its points exactly. Use a scheduler, and EMA for an average.",
        ),
    }
    for option, (is_used, reason) in refusals.items():
        if is_used:
            raise InvalidValueError(f"{option} does not work on a sharded model: {reason}")
    _require_own_parameters(updater)
    _update_mixed_groups_singly(updater)
    if forward.precision == "bf16":
        _warn_of_kept_casts(updater)


def _require_own_parameters(updater: Updater) -> None:
    own = parameters_and_buffers(modules_of(updater.forward.pipeline))
    known, shapes = set(own), {tensor.shape for tensor in own if is_sharded(tensor)}
    held = updater.parameters()
    if not any(map(is_sharded, held)) and any(p not in known and p.shape in shapes for p in held):
        raise InvalidValueError(
            "The optimizer holds whole parameters that the sharded model no longer has, so "
            "nothing would train. Build the optimizer after you shard the model."
        )


def _update_mixed_groups_singly(updater: Updater) -> None:
    """A kernel for many tensors, which is the default on a GPU, cannot mix shards with others."""
    for group in (group for each in updater.optimizers for group in each.param_groups):
        kinds = {is_sharded(p) for p in group["params"] if p.ndim and p.requires_grad}
        if len(kinds) < 2:
            continue
        if group.get("foreach") or group.get("fused"):
            raise InvalidValueError(
                "With foreach=True or fused=True, one parameter group cannot hold both sharded and "
                "whole parameters. Give the whole ones a group of their own."
            )
        if "foreach" in group:
            group["foreach"] = False


def _warn_of_kept_casts(updater: Updater) -> None:
    """Autograd keeps what autocast has made of each gathered weight, and FSDP2 cannot free it."""
    units = [unit for unit in units_of(updater.forward.pipeline) if not unit.precision.param_dtype]
    size = sum(2 * p.numel() for unit in units for p in unit.parameters if p.dtype == torch.float32)
    if size > _LARGE_BYTES and ranks.is_main():
        warn(
            f"Each rank will hold a bfloat16 copy of the whole model ({size / 1e6:,.0f} MB) in "
            "every step. Pass precision='bf16' to shard_model too, or give fully_shard a "
            "MixedPrecisionPolicy."
        )
