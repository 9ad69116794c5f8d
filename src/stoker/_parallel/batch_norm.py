"""BatchNorm across ranks."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import nn

from stoker._compat.modules import is_batch_norm
from stoker._errors import warn
from stoker._parallel import ranks

_PLAIN = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)  # A subclass may do more in forward.


class _LocalBatchNorm(nn.SyncBatchNorm):
    forward = nn.BatchNorm1d.forward


def can_synchronise(module: nn.Module, device: torch.device) -> bool:
    return type(module) is nn.SyncBatchNorm or (type(module) in _PLAIN and device.type == "cuda")


def warn_of_local_statistics(modules: Iterable[nn.Module], device: torch.device) -> None:
    for module in modules:
        if not (is_batch_norm(module) and module.training and ranks.is_main()):
            continue
        becomes = getattr(module, "cls_to_become", None)  # A lazy layer has it.
        synchronised = can_synchronise(module, device) or (becomes and device.type == "cuda")
        if not (synchronised or isinstance(module, nn.SyncBatchNorm)):
            what = type(module).__name__ if device.type == "cuda" else "BatchNorm on CPUs"
            return warn(
                f"{what} cannot be synchronized: each process normalizes its own slice of the "
                "batch, so results depend on the number of processes. With GroupNorm or LayerNorm "
                "they do not."
            )


@contextmanager
def synchronised(norms: Iterable[nn.Module], *, together: bool) -> Iterator[None]:
    """For one step, the layers take their statistics from all ranks, or from this one.

    Only their class changes, so hooks and references hold, and the model stays the user's own.
    """
    classes = [(norm, type(norm)) for norm in norms]
    try:
        for norm, own in classes:
            if together:
                vars(norm).setdefault("process_group", None)
                norm.__class__ = nn.SyncBatchNorm
            elif own is nn.SyncBatchNorm:
                norm.__class__ = _LocalBatchNorm
        yield
    finally:
        for norm, own in classes:
            norm.__class__ = own
