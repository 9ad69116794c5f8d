"""The update: forward, backward, the finite check, clipping and the optimizer's step."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from stoker._algorithms import closures
from stoker._algorithms.backward import BackwardPass, Probe
from stoker._algorithms.batch_group import BatchGroup, MissingBatches, batches_in
from stoker._algorithms.buffer_rollback import BufferRollback
from stoker._algorithms.forward import ForwardPass
from stoker._algorithms.nonfinite import backward_fault, forward_fault
from stoker._algorithms.optimizers import (
    JointOptimizer,
    as_list,
    clear_gradients,
    clip_gradients,
    gradients_of,
    has_stock_zero_grad,
    parameters_of,
)
from stoker._algorithms.out_of_memory import MicroBatchSizer
from stoker._algorithms.placement import modules_of
from stoker._algorithms.rates import scaled_rates
from stoker._algorithms.schedule_free import schedule_free
from stoker._algorithms.schedulers import needs_count, step_scheduler
from stoker._algorithms.step import StepContext
from stoker._compat.optim import take_step
from stoker._diagnostics.diagnostic import Weight, checked_weight
from stoker._errors import InvalidStateError, InvalidTypeError, NonFiniteError, warn
from stoker._parallel import ranks
from stoker._parallel.base import Parallelism
from stoker._parallel.choosing import SINGLE, choose_parallelism
from stoker._probing.sandbox import in_sandbox
from stoker._reachable.kinds import HoldsState
from stoker._utils import rng
from stoker._utils.devices import stack_scalars, tensor_norms
from stoker._utils.shards import local_part
from stoker.evaluation._evaluator import Result

# It gets each parameter's gradient: the whole batch's, unscaled and not yet clipped.
GradientHook = Callable[[dict[Tensor, Tensor]], None]
NonFiniteHook = Callable[[NonFiniteError], None]


class PendingUpdate(NamedTuple):
    """Gradients that are not applied yet.

    Attributes:
        to_check: more scalars that must be finite.
        must_weigh: the batch may have zero weight without a loss that shows it.
        marks: they tell if the gradients are edited, where a closure may compute them again.
    """

    batch: Any
    loss: Tensor
    random_state: Any
    to_check: list[Tensor]
    parallelism: Parallelism
    must_weigh: bool
    marks: Any


@HoldsState.register
class Updater:
    """The update on one loss, in two halves: `compute_gradients`, then `apply_gradients`.

    Attributes:
        optimizer: the one of `optimizers`, or a view of them all that has `param_groups`.
        accumulate: how many loader batches the loop puts into each step.
        sizer: it is there if micro-batches shrink when memory runs out.
        scheduler_steps: how many updates have been counted for schedulers that must be told.
        last_weight: the weight of the last update's batch, if the update had to work it out.
        gradient_norm: the last that the NaN check has seen, before clipping.
        name: its algorithm's place within the run's: `""` if it is that one; `None` outside a run.
        step_hooks: called just before the optimizers' steps.
        is_compiled: whole steps run as one compiled graph, in which no Python code runs.
    """

    def __init__(
        self,
        forward: ForwardPass,
        optimizer: Any,
        *,
        accumulate: int = 1,
        shrinks: bool = False,
        sync_batch_norm: bool = True,
    ) -> None:
        self.forward, self.accumulate, self.sync_batch_norm = forward, accumulate, sync_batch_norm
        self.sizer = MicroBatchSizer(forward) if shrinks else None
        self._probe: Probe | None = None
        self._use_optimizer(optimizer)
        self._use_scheduler(None)
        self.clip_norm: float | None = None
        self.on_nonfinite = "raise"
        self.scheduler_steps = 0
        self.last_weight: Weight | None = None
        self.gradient_norm: float | None = None
        is_fp16 = forward.precision == "fp16"
        self.scaler = torch.amp.GradScaler(forward.device.type) if is_fp16 else None
        self.skipped_steps = 0
        self.is_compiled = False
        self.context = StepContext()
        self.name: str | None = None
        self.pending: PendingUpdate | None = None
        self.gradient_hooks: list[GradientHook] = []
        self.nonfinite_hooks: list[NonFiniteHook] = []
        self.step_hooks: list[Callable[[], None]] = []
        self._buffers = BufferRollback(forward.pipeline)
        self._missing = MissingBatches(can_try=not forward.is_sharded)
        self._distributed = SINGLE

    def __getstate__(self) -> dict[str, Any]:
        """A copy takes no part in the run, whose extensions own these hooks."""
        outside = {"context": StepContext(), "name": None}
        return vars(self) | outside | {"gradient_hooks": [], "nonfinite_hooks": []}

    def configure(
        self, optimizer: Any, scheduler: Any, clip_norm: float | None, on_nonfinite: str
    ) -> None:
        """`optimizer` and `scheduler` are each one or a list."""
        if self._probe is None:
            # A list may have been changed in place.
            if optimizer is not self.optimizer and as_list(optimizer) != self.optimizers:
                self._use_optimizer(optimizer)
            if scheduler is not self.scheduler or (
                type(scheduler) is list and as_list(scheduler) != self.schedulers
            ):
                self._use_scheduler(scheduler)
            self.clip_norm, self.on_nonfinite = clip_norm, on_nonfinite

    def parameters(self) -> list[Tensor]:
        return parameters_of(self.optimizer)

    def weigh(self, batch: Any, weigh: Callable[[Any], Weight]) -> Weight:
        """The weight of a step's batch or batches, by `weigh` for each one."""
        if batch is None or type(batch) is BatchGroup:
            return sum(checked_weight(weigh(each)) for each in batches_in(self._present(batch)))
        return checked_weight(weigh(batch))

    def compute_gradients(self, batch: Any) -> Result:
        """Replace the parameters' gradients with the whole batch's. The result is detached."""
        for optimizer in self._schedule_free:
            optimizer.train()
        if batch is None or type(batch) is BatchGroup:
            batch = self._present(batch)
        if type(batch) is BatchGroup and not batch:
            self._missing.note_skipped()
        else:
            self._missing.streak = 0
        result = self._evaluate(batch, is_repeat=False)
        for hook in tuple(self.gradient_hooks):  # A hook may remove itself.
            if self._probe or not in_sandbox():
                hook(gradients_of(self.optimizer))
        return result

    def apply_gradients(self, weigh: Callable[[Any], Weight] | None = None) -> bool:
        """Check, clip and step. False if the update was skipped.

        A batch of weight zero is skipped without an error. By default, the pipeline weighs it.
        """
        pending, self.pending, self.last_weight = self.pending, None, None
        if pending is None:
            raise InvalidStateError(
                "There is nothing to apply: call compute_gradients(batch) first."
            )
        if self._probe and self._probe.dry_run:
            return False
        weigh = weigh or self.forward.pipeline.weight
        is_edited = bool(pending.marks) and pending.marks != closures.write_marks(self.optimizer)
        if (pending.must_weigh and self._is_weightless(pending, weigh)) or not self._check(pending):
            self._undo(pending, weigh)
            return False
        for hook in self.step_hooks:
            hook()
        if self.context.rate_scale != 1:
            with scaled_rates(self.optimizers, self.context.rate_scale):
                if not self._step(pending, weigh, is_edited):
                    return False
        elif not self._step(pending, weigh, is_edited):
            return False
        if self.scaler:
            self.scaler.update()
        pending.parallelism.end_step(self._buffers.written_in_model)
        self.count_update()
        return True

    def count_update(self) -> None:
        """After an applied update: step the schedulers."""
        if self.counts_for_scheduler:
            self.scheduler_steps += 1
        for scheduler, is_told in self._scheduling:
            if is_told:
                step_scheduler(scheduler, self.scheduler_steps)
            else:
                scheduler.step()
        if self.name:
            self.context.applied.append(self.name)

    def take_back(self) -> None:
        """Drop the gradients, and undo what the forward pass did to the buffers."""
        self.pending = None
        self._buffers.undo()
        for optimizer in self.optimizers:
            optimizer.zero_grad()

    @contextmanager
    def probing(
        self, forward: ForwardPass, probe: Probe | None = None, optimizer: Any = None
    ) -> Iterator[None]:
        """For a sandbox: the update runs through `forward`, without checks, schedule or hooks."""
        own = dict(vars(self))
        if optimizer is not None and optimizer is not self.optimizer:
            self._use_optimizer(optimizer)
        self._use_scheduler(None)
        self._probe, self.on_nonfinite, self.context = probe or Probe(), "ignore", StepContext()
        self.forward, self.scaler, self.sizer, self.pending = forward, None, None, None
        self.gradient_hooks, self.nonfinite_hooks, self.step_hooks = [], [], []
        try:
            yield
        finally:
            vars(self).update(own)

    def _use_optimizer(self, optimizer: Any) -> None:
        self.optimizers: list[Optimizer] = as_list(optimizer)
        members = self.optimizers
        self.optimizer: Any = JointOptimizer(members) if members[1:] else members[0]
        self._schedule_free = schedule_free(members)
        self._plainly_cleared = list(filter(has_stock_zero_grad, members))
        # It is `None` until the first step has shown it.
        self.uses_closure: bool | None = (
            len(members) == 1 and closures.needs_closure(members[0])
        ) or None

    def _use_scheduler(self, scheduler: Any) -> None:
        self.scheduler, self.schedulers = scheduler, as_list(scheduler)
        self._scheduling = [(each, needs_count(each)) for each in self.schedulers]
        self.counts_for_scheduler = any(is_told for _, is_told in self._scheduling)

    def _present(self, batch: Any) -> Any:
        return self._missing.without(batch, self.forward.eager(), self.forward.pipeline)

    def _parallelism(self) -> Parallelism:
        """A script may join a process group at any time, and some of its steps run alone."""
        if ranks.world_size() == 1 and not self.forward.is_sharded:
            return SINGLE
        if self._distributed is SINGLE:
            modules = modules_of(self.forward.pipeline)
            self._distributed = choose_parallelism(modules, self.sync_batch_norm, bool(self.sizer))
        return self._distributed

    def _evaluate(self, batch: Any, *, is_repeat: bool) -> Result:
        """Compute the gradients, and leave them pending. A closure repeats this within a step."""
        if (self.pending or is_repeat) and self.scaler:
            self.scaler.update(self.scaler.get_scale())  # It unscales once between its updates.
        self.pending = None
        forward, probe = self.forward, self._probe
        checks, parallelism = self.on_nonfinite != "ignore", self._parallelism()
        random_state = rng.torch_state() if checks else None
        clear_gradients(self._plainly_cleared, plainly=True)  # The forward pass needs the room.
        if parallelism is not SINGLE:
            parallelism.begin_step(
                forward.pipeline,
                self.parameters(),
                lambda: forward(forward.first_micro_batch(batch)),
            )
        if (checks or self.sizer or parallelism is not SINGLE) and not is_repeat:
            self._buffers.remember()
        passes = BackwardPass(
            forward, self.optimizers, self.scaler, parallelism, self.context, probe
        )
        if self.sizer:
            result = self.sizer.run(batch, passes.run, self.take_back, self.context.quiet)
        else:
            result = passes.run(batch)
        buffers = self._buffers.changed() if checks and not self.context.is_padding else None
        norms = tensor_norms(list(buffers.values())) if buffers else ()
        to_check = parallelism.reduce_gradients(result[0], norms, checks)
        if self.scaler:
            self.scaler.unscale_(self.optimizer)
        elif probe and probe.loss_scale != 1:
            for gradient in gradients_of(self.optimizer).values():
                gradient.div_(probe.loss_scale)
        # A built-in evaluator's loss is NaN at zero weight, and so are the ranks' mean gradients.
        weigher = getattr(result[1], "weigher", None)
        is_built_in = weigher is not None and weigher is forward.pipeline.evaluator
        must_weigh = parallelism is SINGLE and not (probe or is_built_in)
        marks = None if self.uses_closure is False else closures.write_marks(self.optimizer)
        self.pending = PendingUpdate(
            batch, result[0], random_state, to_check, parallelism, must_weigh, marks
        )
        return result

    def _is_weightless(self, pending: PendingUpdate, weigh: Callable[[Any], Weight]) -> bool:
        """A weight on the device joins the finite check, so that it costs no wait of its own."""
        try:
            weight = self.last_weight = self.weigh(pending.batch, weigh)
        except InvalidTypeError:  # Within another algorithm, an evaluator need not weigh its batch.
            return False
        if isinstance(weight, Tensor) and weight.device.type == self.forward.device.type:
            pending.to_check.append(weight.reciprocal())
            return False
        return not weight

    def _check(self, pending: PendingUpdate) -> bool:
        """Clip the gradients, unless the step is not finite."""
        checks = self.on_nonfinite != "ignore" or self.scaler is not None
        if checks or self.clip_norm is not None:
            gradients = [
                grad for p in parameters_of(self.optimizer) if (grad := p.grad) is not None
            ]
            norms = pending.parallelism.gradient_norms(gradients)
            if checks and not self._is_finite(norms, pending):
                return False
            if self.clip_norm is not None and norms:
                if self.forward.is_sharded:
                    gradients = list(map(local_part, gradients))
                clip_gradients(gradients, norms, self.clip_norm)
        return True

    def _is_finite(self, norms: Sequence[Tensor], pending: PendingUpdate) -> bool:
        """The norm and the loss come from an accelerator with the check, so they cost no wait."""
        scalars, loss = [*norms, *pending.to_check], pending.loss
        if loss.is_cpu or not scalars:
            values = stack_scalars(scalars).tolist() if scalars else []
        else:
            *values, own = stack_scalars([*scalars, loss]).tolist()
            if self.name == "" and self.context.losses.checked_loss is None:
                self.context.losses.checked_loss = own
        self.gradient_norm = math.hypot(*values[: len(norms)])
        return math.isfinite(sum(values))

    def _step(
        self, pending: PendingUpdate, weigh: Callable[[Any], Weight], is_edited: bool
    ) -> bool:
        if self.uses_closure is not False:
            return self._step_with_care(pending, weigh, is_edited)
        for optimizer in self.optimizers:
            take_step(optimizer)
        return True

    def _step_with_care(
        self, pending: PendingUpdate, weigh: Callable[[Any], Weight], is_edited: bool
    ) -> bool:
        """The step of an optimizer that calls a closure, or may turn out to. False if undone."""
        if self.uses_closure is None:
            for optimizer in self.optimizers:
                self.uses_closure = not closures.try_plain_step(optimizer)
                if self.uses_closure and optimizer is not self.optimizer:
                    self.uses_closure = None
                    raise closures.shared_closure_error(optimizer)
            if not self.uses_closure:
                return True

        def evaluate() -> None:
            nonlocal pending
            self._evaluate(pending.batch, is_repeat=True)
            assert self.pending is not None
            pending, self.pending = self.pending, None
            if not self._check(pending):
                raise closures.BadEvaluation

        def loss() -> Tensor:
            return pending.parallelism.mean_loss(pending.loss)

        if is_edited:
            warn(
                f"The gradients were changed before the step, but {type(self.optimizer).__name__} "
                "computes them again within it, without that change. Make the change in a hook "
                "of each parameter, with register_hook, which runs in every backward pass."
            )
        if closures.step_with_closure(self.optimizer, loss, evaluate):
            return True
        self._undo(pending, weigh)
        return False

    def _undo(self, pending: PendingUpdate, weigh: Callable[[Any], Weight]) -> None:
        """All ranks come here together, because a bad value on one spoils all their gradients."""
        pipeline, scaler = self.forward.pipeline, self.scaler
        weight = 0.0 if self.context.is_padding else float(self.weigh(pending.batch, weigh))
        own_fault = forward_fault(pending.loss, self._buffers.changed()) if weight else None
        weights, faults = zip(*ranks.all_gather((weight, own_fault)), strict=True)
        fault = next(filter(None, faults), None)
        # An fp16 scaler finds its scale by overflowing; at a scale below 1 that is no excuse.
        is_calibrating = scaler and not fault and scaler.get_scale() >= 1
        if scaler:
            scaler.update(scaler.get_scale() if fault or not any(weights) else None)
        fault = fault or backward_fault(pipeline.model, self.parameters())
        self.take_back()
        if any(weights) and not is_calibrating and self.on_nonfinite != "ignore":
            message = (
                f"{self.context}: {fault} is NaN or inf. {self._what_was_undone()} Check the data "
                "and the learning rate, or pass on_nonfinite='skip' to skip such steps."
            )
            error = NonFiniteError(message, self.context.step, pending.batch, pending.random_state)
            error.updater = self
            for hook in tuple(self.nonfinite_hooks):
                hook(error)
            if self.on_nonfinite == "raise":
                raise error
        self.skipped_steps += 1

    def _what_was_undone(self) -> str:
        if self.name is None:
            return "This optimizer's update was undone."
        if not self.name:
            return "The step was undone."
        earlier = ", ".join(f"`{name}`" for name in dict.fromkeys(self.context.applied))
        example = f", such as the update of {earlier}" if earlier else ""
        return f"Only the update of `{self.name}` was undone; what came before it stays{example}."
