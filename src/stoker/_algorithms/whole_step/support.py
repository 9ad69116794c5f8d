"""The set-ups whose step is more than one pass and one update."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from stoker._algorithms.updater import Updater
from stoker._algorithms.whole_step import updates
from stoker._algorithms.whole_step.errors import UncapturableError
from stoker._compat.compiler import missing_compiler
from stoker._parallel import ranks
from stoker._utils.devices import devices_of
from stoker.evaluation import DataParallelPipeline


def require_supported(updater: Updater) -> None:
    forward = updater.forward
    refusals: dict[str, Callable[[], Any]] = {
        "the run has several ranks": lambda: ranks.world_size() > 1 or forward.is_sharded,
        "the model is on several devices": lambda: (
            isinstance(forward.pipeline, DataParallelPipeline)
            or len(devices_of(forward.pipeline)) > 1
        ),
        "accumulate makes a step of several batches": lambda: updater.accumulate > 1,
        "micro_batch_size makes a step of several passes": lambda: (
            forward.micro_batch_size or updater.sizer
        ),
        "precision='fp16' needs a gradient scaler. 'bf16' does not": lambda: updater.scaler,
        f"the device is {forward.device.type}": lambda: forward.device.type not in ("cpu", "cuda"),
    }
    for reason, applies in refusals.items():
        if applies():
            raise UncapturableError(reason)
    for optimizer in updater.optimizers:
        updates.require_supported(optimizer)


def require_compilable(updater: Updater, tensors: list[Tensor]) -> None:
    """The rest, for a batch of these tensors. Looking for the compiler takes seconds of imports."""
    require_supported(updater)
    if updater.forward.device.type == "cpu" and missing_compiler():
        raise UncapturableError("no C++ compiler was found. Install g++, or name another in CXX")
    if any(tensor.requires_grad for tensor in tensors):
        raise UncapturableError("a tensor of the batch requires a gradient")
