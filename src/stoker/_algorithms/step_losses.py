"""What the current step has shown of each example's loss."""

import operator
from typing import Any

from torch import Tensor

from stoker._algorithms.batch_group import batches_in
from stoker._diagnostics.deferred import Deferred, OnHost, is_unread
from stoker._diagnostics.diagnostic import PER_EXAMPLE, Diagnostic
from stoker._errors import InvalidTypeError
from stoker.evaluation import DataParallelPipeline, Pipeline
from stoker.evaluation._example_losses import ExampleLosses, Unreduced, cross_entropy, reader_for

_MAX_KEPT_BYTES = 2**18  # Larger outputs must not stay in memory during a step's backward passes.


class StepLosses:
    """It holds on to small outputs, and works nothing out until somebody asks.

    Attributes:
        pipeline: that of the algorithm's own update, if it has one.
        is_wanted: large outputs are reduced at once, and a compiled step gives its output.
        batch: the step's. If it `is_padding`, its examples are another rank's.
        checked_loss: the step's loss, if the NaN check has brought it from an accelerator.
    """

    def __init__(self, pipeline: Pipeline | None = None) -> None:
        self.pipeline, self.is_wanted = pipeline, False
        self._is_plain = type(pipeline) in (Pipeline, DataParallelPipeline)
        self.begin(None)

    def begin(self, batch: Any, is_padding: bool = False) -> None:
        self.batch, self.is_padding = batch, is_padding
        self.checked_loss: float | None = None
        self._loss: Any = None
        self._parts: Any = None
        self._bytes = 0

    def take(self, pipeline: Pipeline, batch: Any, diagnostic: Diagnostic, output: Any) -> Any:
        """After a micro-batch's forward pass: what to `offer` for it."""
        if type(diagnostic) is Deferred and diagnostic.weigher:
            return diagnostic
        is_own = pipeline is self.pipeline and self._is_plain
        if not (is_own and (reader := reader_for(pipeline.evaluator))):
            return None
        try:
            part = reader(pipeline.evaluator, batch, diagnostic, output)
        except InvalidTypeError:  # The outputs of several GPUs could not be joined.
            return None
        self._bytes += part.tensors[0].numel() * part.tensors[0].itemsize
        if self._bytes <= _MAX_KEPT_BYTES:
            return part
        return part.result() if self.is_wanted else None

    def offer(
        self, pipeline: Pipeline, batch: Any, parts: list[Any], *, force: bool = False
    ) -> None:
        """The first pass over the step's own batch counts: a closure's come at other weights."""
        is_open = pipeline is self.pipeline and (force or self._parts is None)
        if is_open and self._is_plain and (batch is self.batch or self.is_of_step(batch)):
            self._parts = parts

    def end(self, loss: Tensor, diagnostic: Diagnostic) -> None:
        self._loss = loss.detach() if loss.requires_grad else loss
        if type(diagnostic) is OnHost:
            self._loss, self._parts = diagnostic.numbers["loss"][0], None
        elif not is_unread(diagnostic):
            each = diagnostic.get("loss", {}).get(PER_EXAMPLE)
            if isinstance(each, Tensor):
                self._parts = [ExampleLosses(each)]

    def is_of_step(self, batch: Any) -> bool:
        """Whether it is the step's batch or batches, perhaps without those that are `None`."""
        own, other = ([x for x in batches_in(b) if x is not None] for b in (self.batch, batch))
        return len(own) == len(other) and all(map(operator.is_, own, other))

    def loss(self) -> float | None:
        """`None` if reading it would wait for an accelerator."""
        loss = self._loss
        if not isinstance(loss, Tensor):
            return loss
        return loss.item() if loss.is_cpu else self.checked_loss

    def deferred(self) -> Deferred | None:
        """That of a step which was one pass of a small classifier, for `from_deferred`."""
        parts = self._parts
        return parts[0] if parts and len(parts) == 1 and type(parts[0]) is Deferred else None

    def parts(self) -> list[Unreduced | ExampleLosses] | None:
        """One for each micro-batch, in their order; `None` if the step has not shown them."""
        parts = [from_deferred(x) if type(x) is Deferred else x for x in self._parts or ()]
        return parts if parts and all(parts) else None


def from_deferred(diagnostic: Deferred) -> Unreduced:
    """Only `Classification` names itself as the weigher. It has copied its logits and targets."""
    reduce = cross_entropy(diagnostic.weigher.ignore_index)
    return Unreduced(reduce, diagnostic.inputs[1:], can_wait=True)
