"""Keeping one optimizer's parameters equal on all processes, through DistributedDataParallel."""

import contextlib
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from stoker._basics import processes
from stoker._history.errors import InvalidTypeError, warn

_BatchNorm = nn.modules.batchnorm._BatchNorm


def prepare(modules: Sequence[nn.Module]) -> None:
    """Give every process the main one's weights, and synchronise BatchNorm where that can be."""
    tensors = {id(t): t for module in modules for t in (*module.parameters(), *module.buffers())}
    if any(type(tensor).__name__ == "DTensor" for tensor in tensors.values()):
        raise InvalidTypeError(
            "The model has sharded (DTensor) parameters, as FSDP and tensor parallelism make. "
            "Stoker keeps a whole copy of the model on each process: pass the unsharded model."
        )
    if processes.count() == 1:
        return
    processes.copy_from_main(list(tensors.values()))
    parts = [part for module in modules for part in module.modules()]
    if not any(isinstance(p, _BatchNorm) and not isinstance(p, nn.SyncBatchNorm) for p in parts):
        return
    if any(tensor.is_cuda for tensor in tensors.values()):
        for module in modules:
            nn.SyncBatchNorm.convert_sync_batchnorm(module)
    elif processes.is_main():
        warn(
            "BatchNorm cannot be synchronised on CPUs: each process normalises its own slice of "
            "the batch, so results depend on the number of processes. GroupNorm and LayerNorm do not."
        )


class _Holder(nn.Module):
    """Shows DDP only one optimizer's parameters, so that two optimizers can share modules."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        super().__init__()
        self.held = nn.ParameterList(parameters)

    def forward(self, objective: Callable[[], Tensor]) -> Tensor:
        return objective()


class Replicas:
    """Averages the gradients of `parameters` over the processes, once for each update."""

    def __init__(self) -> None:
        self._parameters: list[Tensor] = []
        self._ddp: DistributedDataParallel | None = None

    def backward(
        self, parameters: list[Tensor], objective: Callable[[], Tensor | None], *, last: bool
    ) -> None:
        """Add the gradient of `objective()`, which is `None` where it has nothing to add."""
        trainable = [parameter for parameter in parameters if parameter.requires_grad]
        if self._ddp is None or list(map(id, trainable)) != list(map(id, self._parameters)):
            self._parameters = trainable
            self._ddp = DistributedDataParallel(
                _Holder(trainable), find_unused_parameters=True, init_sync=False
            )

        def connected() -> Tensor:
            loss = objective()
            return trainable[0].reshape(-1)[:0].sum() if loss is None else loss

        with contextlib.nullcontext() if last else self._ddp.no_sync():
            torch.autograd.backward(self._ddp(connected))
