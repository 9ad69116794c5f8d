"""The forward and backward passes of one step, over its batches and their micro-batches."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from stoker._algorithms.batch_group import BatchGroup, batches_in, first_batch
from stoker._algorithms.forward import ForwardPass
from stoker._algorithms.optimizers import clear_gradients
from stoker._algorithms.step import StepContext
from stoker._diagnostics.diagnostic import Diagnostic
from stoker._errors import InvalidValueError
from stoker._parallel.base import Parallelism
from stoker._parallel.choosing import SINGLE
from stoker._parallel.sharded import Sharded
from stoker._utils import trees
from stoker.evaluation._evaluator import Result
from stoker.evaluation._model_loss import measure_together
from stoker.evaluation._parts import cut, gather


class Probe(NamedTuple):
    """How an update differs while a probe runs it.

    Attributes:
        loss_scale: takes the place of fp16's scaler, which has state.
        share: the weight of this batch within a larger one, which multiplies its gradients.
        dry_run: nothing is applied, and a loss without a gradient is no error.
        first_micro_batch: the rest of each batch is left out.
    """

    loss_scale: float = 1.0
    share: float = 1.0
    dry_run: bool = False
    first_micro_batch: bool = False


@dataclass(slots=True)
class BackwardPass:
    """What an `Updater` lends to one step's passes."""

    forward: ForwardPass
    optimizers: list[Optimizer]
    scaler: torch.amp.GradScaler | None
    parallelism: Parallelism
    context: StepContext
    probe: Probe | None
    _taken: list[Any] = field(init=False)

    def run(self, batch: Any) -> Result:
        """Leave this rank's gradients in `.grad`. The result is detached."""
        self._taken = []
        result = self._run(batch)
        self.context.losses.offer(self.forward.pipeline, batch, self._taken)
        return result

    def _run(self, batch: Any) -> Result:
        if self.probe and self.probe.first_micro_batch and batches_in(batch):
            return self._whole(self.forward.first_micro_batch(batch))
        is_one = self.parallelism is SINGLE and type(batch) is not BatchGroup
        if is_one and self.forward.count_micro_batches(batch) == 1:
            return self._whole(batch)
        return self._in_parts(batch)

    def _forward(self, batch: Any, *, counts: bool = True) -> Result:
        loss, diagnostics, output = self.forward(batch)
        if counts:
            taken = self.context.losses.take(self.forward.pipeline, batch, diagnostics, output)
            self._taken.append(taken)
        return loss, diagnostics, None if self.context.drops_output else trees.detach(output)

    def _whole(self, batch: Any) -> Result:
        loss, diagnostics, output = self._forward(batch)
        # An evaluator may run backward passes of its own, as adversarial training does.
        clear_gradients(self.optimizers, plainly=self.probe is not None)
        # An evaluator may answer a batch of weight zero with a constant.
        if loss.requires_grad or self.probe or self.forward.pipeline.weight(batch):
            self._backward(loss, 1.0, last=True)
        elif self.scaler:
            self.scaler.scale(loss)
        return loss.detach(), diagnostics, output

    def _in_parts(self, batch: Any) -> Result:
        """Add up the gradients of micro-batches, each by its share of the weight."""
        forward, count = self.forward, self.forward.count_micro_batches(batch)
        if forward.is_sharded:
            measure_together(forward.pipeline, first_batch(batch))
        if forward.micro_batch_size:
            count = self.parallelism.count_micro_batches(count, trees.count_examples(batch))
        if type(batch) is BatchGroup:
            pieces, weights = forward.micro_batches(batch)
        else:
            pieces, weights = cut(forward.pipeline, batch, count)
        if isinstance(self.parallelism, Sharded):
            return self._in_lockstep(self.parallelism, pieces, weights)
        counted = [0.0] * len(weights) if self.context.is_padding else weights
        results: list[Result] = []
        with self.parallelism.accumulating(counted) as unit:
            for piece, weight in zip(pieces, counted, strict=True):
                loss, diagnostics, output = self._forward(piece)
                if not results:
                    clear_gradients(self.optimizers, plainly=self.probe is not None)
                results.append((loss.detach(), diagnostics, output))
                if weight:  # Otherwise the loss may be NaN, and 0 × NaN is NaN.
                    self._backward(loss, weight / unit, last=len(results) == len(pieces))
                del loss  # Without a backward pass, it would keep the graph.
        if not pieces:
            results = [self._without_batch()]
        if self.scaler and not any(counted):
            self.scaler.scale(results[0][0])  # A scaler sets itself up in its first call.
        return gather(results, pieces, weights, forward.device)

    def _in_lockstep(self, parallelism: Sharded, pieces: list[Any], weights: list[float]) -> Result:
        """Every rank runs as many passes, forward and back, because each one gathers weights."""
        passes = parallelism.schedule(pieces, weights, self.context.is_padding)
        results, pieces, weights = [], [], []
        with parallelism.normalising():
            for index, (piece, share, weight) in enumerate(passes):
                loss, diagnostics, output = self._forward(piece, counts=weight is not None)
                if not index:
                    clear_gradients(self.optimizers)
                if weight is not None:
                    results.append((loss.detach(), diagnostics, output))
                    pieces.append(piece)
                    weights.append(weight)
                self._backward(loss, share, last=index + 1 == len(passes))
        if not passes:
            return self._without_batch()
        return gather(results, pieces, weights, self.forward.device) if results else self._nothing()

    def _without_batch(self) -> Result:
        clear_gradients(self.optimizers, plainly=True)
        return self._nothing()

    def _nothing(self) -> Result:
        return torch.full((), math.nan, device=self.forward.device), Diagnostic(), None

    def _backward(self, loss: Tensor, share: float, *, last: bool) -> None:
        if self.probe:
            share *= self.probe.share * self.probe.loss_scale
            if self.probe.dry_run and not loss.requires_grad:
                return
        if not loss.requires_grad:
            raise InvalidValueError(
                f"{self.context}: the loss does not depend on any trainable parameter. "
                "Look for .detach(), .item(), argmax, torch.no_grad() or a wholly frozen model."
            )
        if share != 1:
            loss = loss * share
        self.parallelism.backward(self.scaler.scale(loss) if self.scaler else loss, last=last)
