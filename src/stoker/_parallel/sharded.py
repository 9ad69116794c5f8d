"""A model of which each rank holds shards: FSDP2, tensor parallelism, or both."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from stoker._compat.fsdp import is_fsdp, own_class, reduce_unused_parameters, units_of
from stoker._compat.modules import is_batch_norm
from stoker._compat.tensors import is_sharded
from stoker._errors import InvalidStateError, InvalidValueError
from stoker._parallel import batch_norm, lockstep, mesh, passes, ranks
from stoker._parallel.base import Parallelism
from stoker._parallel.gathered import OUTSIDE_ITS_MODULE, GatheredWeights
from stoker._utils import rng, trees
from stoker._utils.devices import device_of, stack_scalars, tensor_norms
from stoker._utils.modules import parameters_and_buffers
from stoker._utils.shards import local_part, reshard


class Pass(NamedTuple):
    """One micro-batch of a step.

    Attributes:
        share: what its loss is multiplied by.
        weight: its own weight, or `None` if it is a stand-in.
    """

    batch: Any
    share: float
    weight: float | None


class Sharded(Parallelism):
    """PyTorch gathers the weights and reduces the gradients. This weighs and aligns the passes.

    Ranks that work on the same slice of the data, as in tensor parallelism, are called peers.
    """

    def __init__(self, modules: Sequence[nn.Module], sync_batch_norm: bool = True) -> None:
        mesh.require_all_ranks()
        reshard(modules)
        self._modules, self._sync_batch_norm = modules, sync_batch_norm
        group = mesh.data_ranks(modules)
        self.data_rank, self.data_size = group.index(dist.get_rank()), len(group)
        self._leads_peers, self._has_peers = 0 in group, len(group) < dist.get_world_size()
        units = [unit for module in modules for unit in units_of(module)]
        self._gathered = GatheredWeights(units, has_slices=self.data_size > 1)
        parts = dict.fromkeys(part for module in modules for part in module.modules())
        self._batch_norms = list(filter(is_batch_norm, parts))
        self._fsdp_modules: list[Any] = list(filter(is_fsdp, parts))
        self._device = device_of(modules[0])
        self._trainable: list[Tensor] = []
        self._order = passes.BlockOrder(self._fsdp_modules)
        self._weight = self._total = 0.0
        self._has_stand_ins = self._has_compared_peers = False
        self._reduces_unused = False

    def prepare(self, modules: Sequence[nn.Module]) -> None:
        tensors = parameters_and_buffers(modules)
        ranks.broadcast_from_main([x for x in tensors if not x.is_meta])
        named = {n: x for m in modules for n, x in m.named_parameters() if is_sharded(x)}
        if found := mesh.differing_copies(named):
            raise InvalidStateError(
                f"The ranks {found[0]} and {found[1]} should hold the same values of "
                f"{found[2][0]!r}, and do not. Seed all ranks alike before you build the model."
            )
        for module in modules:
            passes.guard(module)
        for module in self._fsdp_modules:  # The user's attributes must not pass for torch's.
            type(module).__module__ = own_class(module).__module__
        if self._sync_batch_norm and self.data_size > 1:
            batch_norm.warn_of_local_statistics(self._batch_norms, self._device)
        self.share_random_state()

    def share_random_state(self) -> None:
        if self._has_peers:
            own = (self.data_rank, rng.capture(), str(self._device))
            _, state, device = next(x for x in ranks.all_gather(own) if x[0] == self.data_rank)
            rng.restore(state | ({str(self._device): state[device]} if device in state else {}))

    @contextmanager
    def inference(self, modules: Iterable[nn.Module]) -> Iterator[None]:
        try:
            with self._order.watched():
                yield
        finally:
            reshard(self._modules)

    def aligned(self, batches: Iterable[Any]) -> Iterator[tuple[Any, bool]]:
        for batch, is_own in lockstep.in_lockstep(batches):
            self._compare_peers(batch)
            yield batch, is_own and self._leads_peers
            self._order.end_pass()

    def begin_step(
        self, pipeline: nn.Module, parameters: list[Tensor], forward: Callable[[], object]
    ) -> None:
        mesh.require_all_ranks()
        self._trainable = [parameter for parameter in parameters if parameter.requires_grad]
        self._gathered.begin_step()
        if not self._reduces_unused:
            # Ranks may use different experts, and must still send FSDP2's messages in one form.
            for module in self._fsdp_modules:
                reduce_unused_parameters(module)
            self._reduces_unused = True

    def schedule(self, batches: list[Any], weights: list[float], is_padding: bool) -> list[Pass]:
        """This rank's passes: as many as any other's, or none if the whole batch weighs nothing.

        A micro-batch of weight zero is left out, because its gradients may be NaN.
        """
        own = [pair for pair in zip(batches, weights, strict=True) if pair[1]]
        self._weight = 0.0 if is_padding else sum(weights)
        by_slice = [0.0] * self.data_size
        by_slice[self.data_rank] = self._weight
        most, fewest, lender, padded, *by_slice = ranks.all_reduce_max(
            [len(own), -len(own), ranks.rank() if own else -1, is_padding, *by_slice]
        )
        self._total, self._has_stand_ins = sum(by_slice), bool(most + fewest or padded)
        if not self._total:
            return []
        stand_in = own[0][0] if own else None
        if not fewest:
            lent = lockstep.borrow(stand_in, lender=int(lender))
            stand_in = stand_in if own else lent
        self._compare_peers(stand_in)
        # FSDP2 divides the sum of the gradients by the number of slices.
        scale = 0.0 if is_padding else self.data_size / self._total
        counted = [Pass(batch, weight * scale, weight) for batch, weight in own]
        return counted + [Pass(stand_in, 0.0, None)] * (int(most) - len(own))

    @contextmanager
    def normalising(self) -> Iterator[None]:
        """Around the passes of `schedule`. Stand-ins would spoil the batch's statistics."""
        norms = [
            norm
            for norm in self._batch_norms
            if norm.training and batch_norm.can_synchronise(norm, self._device)
            if self._sync_batch_norm or isinstance(norm, nn.SyncBatchNorm)
        ]
        together = not self._has_stand_ins
        with batch_norm.synchronised(norms, together=together), self._order.watched():
            yield
        for module in self._fsdp_modules:  # No backward pass has reached a frozen teacher.
            module.reshard()

    def backward(self, loss: Tensor, *, last: bool) -> None:
        if is_sharded(loss):
            advice = OUTSIDE_ITS_MODULE if self.data_size > 1 else "Return loss.full_tensor()."
            raise InvalidValueError(f"The loss is a DTensor. {advice}")
        self._order.end_pass()
        self._gathered.before_backward()
        loss.backward()

    def reduce_gradients(self, loss: Tensor, others: Sequence[Tensor], check: bool) -> list[Tensor]:
        """One small all-reduce tells all ranks of a bad value, and of who used which parameter."""
        fault = loss if self._weight else loss.new_full((), 0 if self._total else math.nan)
        trainable = self._trainable
        used = self._gathered.used_among(trainable)
        flags = torch.tensor([0, *used], dtype=torch.float32, device="cpu")
        message = flags.to(self._device, non_blocking=True)
        message[0] = 0 * stack_scalars([fault, *others]).sum()
        dist.all_reduce(message)
        if not all(used):
            self._settle_unused(dict(zip(trainable, message[1:].tolist(), strict=True)))
        for parameter in trainable:
            if parameter.grad is not None:
                parameter.grad = _reduced(parameter, parameter.grad)
        return [message[0]]

    def mean_loss(self, loss: Tensor) -> Tensor:
        raise InvalidValueError(
            "An optimizer that calls a closure cannot train a sharded model. Use another, such as "
            "AdamW."
        )

    def gradient_norms(self, gradients: Sequence[Tensor]) -> Sequence[Tensor]:
        """The one norm of them all. Every rank gets the same bits."""
        if not gradients:
            return ()
        norms = stack_scalars(tensor_norms(list(map(local_part, gradients)))).double()
        holders = torch.tensor(list(map(mesh.count_holders, gradients)), device="cpu")
        total = (norms.square() / holders.to(norms.device, non_blocking=True)).sum()
        dist.all_reduce(total)
        return [total.sqrt()]

    def end_step(self, changed_buffers: Callable[[], Iterable[Tensor]]) -> None:
        ranks.broadcast_from_main(list(changed_buffers()))

    def _settle_unused(self, users: dict[Tensor, float]) -> None:
        """A parameter that no rank has used gets no gradient, and so no decay, as on one rank."""
        self._gathered.require_reduced(users)
        for parameter, count in users.items():
            if not count:
                parameter.grad = None
            elif parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)

    def _compare_peers(self, batch: Any) -> None:
        if self._has_peers and not self._has_compared_peers:
            self._has_compared_peers = True
            seen = set(ranks.all_gather((self.data_rank, trees.fingerprint(batch))))
            if len(seen) > self.data_size:
                raise InvalidValueError(
                    "Tensor-parallel ranks work on one slice of the batch together, but they "
                    "received different data. Let Stoker split the batches, or split the data by "
                    "the rank along the mesh's data dimension."
                )


def _reduced(parameter: Any, gradient: Any) -> Tensor:
    """What FSDP2 does not manage is reduced here."""
    if not is_sharded(parameter):
        gradient = gradient.to_dense().contiguous()
        dist.all_reduce(gradient)
        return gradient.div_(dist.get_world_size())
    if gradient.placements == parameter.placements:
        return gradient
    return gradient.redistribute(placements=parameter.placements)
