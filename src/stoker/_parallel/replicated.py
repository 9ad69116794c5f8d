"""A whole copy of the model on each rank."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from stoker._compat.modules import is_batch_norm
from stoker._errors import InvalidValueError
from stoker._parallel import batch_norm, ranks
from stoker._parallel.base import Parallelism, bypassing, ddp_wrappers
from stoker._parallel.ddp_reduction import Reduction
from stoker._utils.devices import device_of, stack_scalars
from stoker._utils.modules import evaluating, fewest_examples, parameters_and_buffers


class Replicated(Parallelism):
    """Data parallelism. An instance reduces the gradients of one update's parameters.

    Args:
        sync_batch_norm: treat plain BatchNorm on GPUs as `SyncBatchNorm`.
        may_retry: a rank may give up amid its passes, so no other may wait for it within them.
    """

    _reduction: Reduction

    def __init__(self, sync_batch_norm: bool = True, may_retry: bool = False) -> None:
        self._sync_batch_norm, self._may_retry = sync_batch_norm, may_retry
        self.data_rank, self.data_size = ranks.rank(), ranks.world_size()
        self._layout: list[Any] = []
        self._wrappers: list[nn.Module] = []
        self._batch_norms: list[nn.Module] = []
        self._synchronised: list[nn.Module] = []
        self._weight = 0.0

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy has other parameters, so it builds its own reduction.
        return Replicated, (self._sync_batch_norm, self._may_retry)

    def prepare(self, modules: Sequence[nn.Module]) -> None:
        super().prepare(modules)
        if modules:
            ranks.broadcast_from_main(parameters_and_buffers(modules))
        if modules and self._sync_batch_norm:
            parts = (part for module in modules for part in module.modules())
            batch_norm.warn_of_local_statistics(parts, device_of(modules[0]))

    def inference(self, modules: Iterable[nn.Module]) -> AbstractContextManager[None]:
        wrappers = ddp_wrappers(modules)
        ranks.broadcast_from_main([buffer for wrapper in wrappers for buffer in wrapper.buffers()])
        return bypassing(wrappers)

    def begin_step(
        self, pipeline: nn.Module, parameters: list[Tensor], forward: Callable[[], object]
    ) -> None:
        trainable = [parameter for parameter in parameters if parameter.requires_grad]
        if not trainable:
            raise InvalidValueError(
                "This step cannot run: none of the optimizer's parameters is trainable. "
                "Unfreeze some."
            )
        if any(map(is_lazy, trainable)):
            _materialise(pipeline, trainable, forward)
        layout = [dist.group.WORLD, *((id(p), p.dtype, p.device, p.stride()) for p in trainable)]
        if layout != self._layout or self._reduction.under_way:
            self._rebuild(pipeline, trainable)
            self._layout = layout
        self._synchronised = [
            norm
            for norm in self._batch_norms
            if norm.training and batch_norm.can_synchronise(norm, device_of(pipeline))
            if self._sync_batch_norm or isinstance(norm, nn.SyncBatchNorm)
        ]
        if self._synchronised and self._may_retry:
            raise InvalidValueError(
                "micro_batch_size='auto' does not work with synchronized BatchNorm: if one rank "
                "ran out of memory, the others would wait for it for ever. Give a number, or use "
                "plain BatchNorm and sync_batch_norm=False."
            )

    def count_micro_batches(self, wanted: int, examples: int) -> int:
        """A synchronized BatchNorm needs all ranks to run as many passes."""
        if not self._synchronised:
            return wanted
        most = examples // fewest_examples(self._synchronised)
        return max(wanted, min(most, int(ranks.all_reduce_max([wanted])[0])))

    @contextmanager
    def accumulating(self, weights: list[float]) -> Iterator[float]:
        # Gradients cross between ranks in a synchronized layer, so they need one scale there.
        common_unit = _unit_in_lockstep(weights) if self._synchronised else None
        unit, self._weight = common_unit or sum(weights), sum(weights)
        self._reduction.begin(sum(weights), unit)
        together = common_unit is not None
        with (
            bypassing(self._wrappers),
            batch_norm.synchronised(self._synchronised, together=together),
        ):
            yield unit

    def backward(self, loss: Tensor, *, last: bool) -> None:
        self._reduction.backward(loss, last=last and not self._may_retry)

    def reduce_gradients(self, loss: Tensor, others: Sequence[Tensor], check: bool) -> list[Tensor]:
        """A bad value on any rank turns the gradients of all into NaN."""
        fault = loss if self._weight else loss.new_zeros(())
        if others:
            fault = stack_scalars([fault, *others]).sum()
        self._reduction.finish(fault if check else None)
        return []

    def mean_loss(self, loss: Tensor) -> Tensor:
        """Every rank gets the same bits, so that a line search takes the same turns on all."""
        pairs = [pair for pair in ranks.all_gather((loss.item(), self._weight)) if pair[1]]
        total = sum(weight for _, weight in pairs)
        return loss.new_tensor(sum(value * weight / total for value, weight in pairs))

    def end_step(self, changed_buffers: Callable[[], Iterable[Tensor]]) -> None:
        ranks.broadcast_from_main(list(changed_buffers()))

    def _rebuild(self, pipeline: nn.Module, trainable: list[Tensor]) -> None:
        if self._layout:
            self._reduction.close()
        ranks.broadcast_from_main(trainable)  # A layer added mid-run has its own random weights.
        parts = list(pipeline.modules())
        self._wrappers = ddp_wrappers([pipeline])
        self._batch_norms = list(filter(is_batch_norm, parts))
        tables = (part for part in parts if isinstance(part, nn.Embedding | nn.EmbeddingBag))
        self._reduction = Reduction(trainable, {table.weight for table in tables if table.sparse})


def _unit_in_lockstep(weights: list[float]) -> float | None:
    """The largest weight of any rank, if all will run as many passes, forward and back."""
    own = [len(weights), -len(weights), not all(weights), sum(weights)]
    most, fewest, idle, heaviest = ranks.all_reduce_max(own)
    return heaviest if most == -fewest and not idle else None


def _materialise(
    pipeline: nn.Module, trainable: list[Tensor], forward: Callable[[], object]
) -> None:
    """Lazy modules draw their weights in their first forward pass, on each rank other ones."""
    with evaluating([pipeline]):
        forward()
    if any(map(is_lazy, trainable)):
        raise InvalidValueError(
            "A lazy module was not reached by a forward pass in eval mode, so the processes cannot "
            "share its weights. Run the model once before training, or give the layer its sizes."
        )
    ranks.broadcast_from_main(parameters_and_buffers([pipeline]))
