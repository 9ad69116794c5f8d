"""One update for each batch."""

import numbers
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from stoker._algorithms.base import Algorithm
from stoker._algorithms.batch_group import BatchGroup
from stoker._algorithms.closures import needs_closure, shared_closure_error
from stoker._algorithms.compiling import CompiledPipeline
from stoker._algorithms.forward import AUTOCAST_TYPES, ForwardPass
from stoker._algorithms.optimizers import as_list, parameters_of
from stoker._algorithms.placement import place
from stoker._algorithms.schedulers import needs_score, require_known_arguments
from stoker._algorithms.sharded_options import require_sharded_support
from stoker._algorithms.tuning.tuner import Tuner
from stoker._algorithms.updater import Updater
from stoker._algorithms.whole_step.runner import WholeStep
from stoker._diagnostics.diagnostic import Weight
from stoker._errors import (
    InvalidTypeError,
    InvalidValueError,
    require_choice,
    require_count,
    warn,
)
from stoker._probing.sandbox import in_sandbox
from stoker._utils.stateful import Accessor
from stoker.evaluation import Pipeline
from stoker.evaluation._evaluator import Result


class GradientDescent(Algorithm):
    """The usual training step: forward, backward, NaN check, gradient clipping and update.

    Args:
        pipeline: The model and its evaluator. It is moved to `device`.
        optimizer: An optimizer, or a list of optimizers that share the loss. Only the gradients of
            their parameters are zeroed, clipped, checked and reduced. A single optimizer may use a
            closure, as LBFGS does.
        scheduler: A learning-rate scheduler, or a list of them. Each steps once per applied update.
            To step once per epoch, use the `StepScheduler` extension instead.
        clip_norm: Clip the gradients to this total norm.
        accumulate: Gradient accumulation. Each step reads this many batches and makes one update.
        micro_batch_size: Run each batch in micro-batches of at most this many examples. The update
            is the same as for the whole batch. `"auto"` halves the micro-batches on each
            out-of-memory (OOM) error.
        sync_batch_norm: If true, BatchNorm layers compute their statistics across all GPUs.
        precision: `"fp32"`, or `"bf16"` or `"fp16"` for mixed precision.
        device: Where to train. `"auto"` leaves a model that is already on an accelerator there, and
            otherwise picks the best available device.
        compile: `True` runs the model through `torch.compile`. `"step"` compiles forward, backward
            and the NaN check as one graph and fuses the update, or warns why it cannot.
        tune: If true, try a fused optimizer, `channels_last`, data loader workers and, for long
            runs, compilation. Stoker keeps what is faster and gives the same results up to
            rounding.
        on_nonfinite: What to do if the loss, the gradient norm or a buffer is NaN or inf. `"raise"`
            undoes the step and raises `NonFiniteError`. `"skip"` undoes the step, counts it and
            continues. `"ignore"` does not check.

    Example:
        ```python
        pipeline = Pipeline(model, Classification(10))
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
        algorithm = GradientDescent(pipeline, optimizer, clip_norm=1.0, precision="bf16")
        ```
    """

    def __init__(
        self,
        pipeline: Pipeline,
        optimizer: Optimizer | Sequence[Optimizer],
        *,
        scheduler: Any = None,
        clip_norm: float | None = None,
        accumulate: int = 1,
        micro_batch_size: int | str | None = None,
        sync_batch_norm: bool = True,
        precision: str = "fp32",
        device: str | int | torch.device = "auto",
        compile: bool | str = False,
        tune: bool = False,
        on_nonfinite: str = "raise",
    ) -> None:
        _check_parts(pipeline, optimizer, scheduler)
        # A subclass with a step of its own may pass the argument itself.
        if type(self).process_batch is GradientDescent.process_batch:
            for each in as_list(scheduler):
                require_known_arguments(each)
                _require_no_score(each)
        require_choice("sync_batch_norm", sync_batch_norm, (False, True))
        require_choice("precision", precision, tuple(AUTOCAST_TYPES))
        require_choice("on_nonfinite", on_nonfinite, ("raise", "skip", "ignore"))
        require_choice("compile", compile, (False, True, "step"))
        require_choice("tune", tune, (False, True))
        if clip_norm is not None and not (isinstance(clip_norm, numbers.Real) and clip_norm > 0):
            raise InvalidValueError(f"clip_norm must be above 0, or None, not {clip_norm!r}.")
        accumulate, size = require_count("accumulate", accumulate), None
        if isinstance(micro_batch_size, str):
            require_choice("micro_batch_size", micro_batch_size, ("auto",))
        elif micro_batch_size is not None:
            size = require_count("micro_batch_size", micro_batch_size)
        self.pipeline = pipeline
        self.optimizer: Any = optimizer
        self.scheduler = scheduler
        self.clip_norm = clip_norm
        self.on_nonfinite = on_nonfinite
        self.device = place(pipeline, as_list(optimizer), device)
        compiled = CompiledPipeline(pipeline) if compile and compile != "step" else None
        forward = ForwardPass(pipeline, self.device, precision, size, compiled)
        self._own_updater = Updater(
            forward,
            optimizer,
            accumulate=accumulate,
            shrinks=micro_batch_size == "auto",
            sync_batch_norm=sync_batch_norm,
        )
        if forward.is_sharded:
            require_sharded_support(self._own_updater, tune=tune)
        may_compile = compile == "step" or (tune and not compile)
        self._whole_step = WholeStep(self._own_updater, bool(compile)) if may_compile else None
        self._tuner = Tuner(self._own_updater, self._whole_step) if tune else None

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        halves = vars(cls).keys() & {"compute_gradients", "apply_gradients"}
        if halves and cls.process_batch is GradientDescent.process_batch:
            warn(f"process_batch does not call {cls.__name__}.{min(halves)}. Override it too.")

    @property
    def model(self) -> nn.Module:  # type: ignore[override]
        """The pipeline's model."""
        return self.pipeline.model

    @property
    def skipped_steps(self) -> int:
        """The number of steps that made no update."""
        return self._own_updater.skipped_steps

    @skipped_steps.setter
    def skipped_steps(self, count: int) -> None:
        if "_own_updater" in vars(self):
            self._own_updater.skipped_steps = count

    def process_batch(self, batch: Any) -> Result:
        """Make one update on `batch`, and return `(loss, diagnostics, output)`."""
        updater = self._ready_updater(batch)
        if updater.is_compiled and (result := self._compiled_step(batch)):
            return result
        result = updater.compute_gradients(batch)
        updater.apply_gradients(self.weight)
        return result

    def compute_gradients(self, batch: Any) -> Result:
        """Run forward and backward on `batch`: the first half of `process_batch`.

        Afterwards each `.grad` is the unscaled gradient of the whole batch.

        Returns:
            `(loss, diagnostics, output)`.
        """
        if self._whole_step and not in_sandbox():
            self._whole_step.fall_back("your code calls compute_gradients, which is half a step")
        return self._ready_updater(batch).compute_gradients(batch)

    def apply_gradients(self) -> bool:
        """Check, clip and apply the gradients: the second half of `process_batch`.

        Returns:
            `False` if the update was skipped.
        """
        return self._configured_updater().apply_gradients(self.weight)

    def evaluate_batch(self, batch: Any) -> Result:
        """Return `(loss, diagnostics, output)` for `batch`, without training."""
        return self._own_updater.forward.evaluate(batch)

    def weight(self, batch: Any) -> Weight:
        """Return what the loss on `batch` is a mean over, according to the evaluator."""
        if type(batch) is BatchGroup:
            return self._own_updater.weigh(batch, self.pipeline.weight)
        return self.pipeline.weight(batch)

    def _compiled_step(self, batch: Any) -> Result | None:
        assert self._whole_step
        if type(self).weight is not GradientDescent.weight:
            self._whole_step.fall_back(f"{type(self).__name__} has a weight method of its own")
        return self._whole_step.run(batch)

    def _ready_updater(self, batch: Any) -> Updater:
        updater = self._configured_updater()
        if updater.accumulate > 1 and type(batch) is not BatchGroup:
            self._refuse_lost_group()
        if self._tuner:
            self._tuner.before_step(batch)
        return updater

    def _refuse_lost_group(self) -> None:
        """A new list of batches would pass for one batch, of which only a part may be read."""
        is_overridden = type(self).process_batch is not GradientDescent.process_batch
        if is_overridden and self._own_updater.name is not None and not in_sandbox():
            raise InvalidTypeError(
                f"With accumulate, {type(self).__name__}.process_batch gets the list of a step's "
                "batches, and must pass that same list on. Change its items in place, as in "
                "batches[:] = map(change, batches), or change each batch in the evaluator."
            )

    def _configured_updater(self) -> Updater:
        """Users may change these attributes at any time, or make properties of them."""
        updater = self._own_updater
        updater.configure(self.optimizer, self.scheduler, self.clip_norm, self.on_nonfinite)
        return updater

    def _attributes_by_key(self) -> dict[str, Any]:
        """The keys that are spelled out here are part of the checkpoint format."""
        attributes = {name: value for name, value in vars(self).items() if value is not self._tuner}
        skipped = Accessor(lambda: self.skipped_steps, lambda n: setattr(self, "skipped_steps", n))
        updater = self._configured_updater()
        own: dict[str, Any] = {
            "_scaler": updater.scaler,
            "_tuner": self._tuner,
            "_micro_batch_size": updater.sizer,
            "skipped_steps": skipped,
        }
        if updater.counts_for_scheduler:
            own["_scheduler_steps"] = Accessor(
                lambda: updater.scheduler_steps, lambda n: setattr(updater, "scheduler_steps", n)
            )
        return attributes | own


def _check_parts(pipeline: Any, optimizer: Any, scheduler: Any) -> None:
    if not isinstance(pipeline, Pipeline):
        raise InvalidTypeError(
            "GradientDescent's first argument must be a Pipeline, not a "
            f"{type(pipeline).__name__}. Give the model its loss: GradientDescent(Pipeline(model, "
            "Classification(10)), optimizer)."
        )
    optimizers = as_list(optimizer)
    for each in optimizers or [optimizer]:
        if not hasattr(each, "param_groups"):
            raise InvalidTypeError(
                "GradientDescent takes an optimizer second, or a list of them, such as "
                f"torch.optim.Adam(model.parameters()), not a {type(each).__name__}."
            )
        if optimizers[1:] and needs_closure(each):
            raise shared_closure_error(each)
    _require_disjoint(pipeline, optimizers)
    for each in as_list(scheduler):
        if isinstance(each, torch.optim.lr_scheduler.ReduceLROnPlateau):
            _require_no_score(each)
        if not hasattr(each, "step"):
            raise InvalidTypeError(
                f"scheduler must be a torch learning-rate scheduler, not a {type(each).__name__}."
            )
        # A wrapper such as SAM shares its groups with the optimizer within it.
        steered = getattr(each, "optimizer", optimizers[0])
        groups = getattr(steered, "param_groups", None)
        if not any(steered is own or groups is own.param_groups for own in optimizers):
            raise InvalidValueError(
                "The scheduler belongs to another optimizer. Build it on this one."
            )


def _require_disjoint(pipeline: Pipeline, optimizers: list[Optimizer]) -> None:
    seen: set[torch.Tensor] = set()
    for own in map(set, map(parameters_of, optimizers)):
        if shared := seen & own:
            names = (repr(name) for name, p in pipeline.model.named_parameters() if p in shared)
            raise InvalidValueError(
                f"Two of the optimizers hold {next(names, 'the same parameter')}, so each step "
                "would update it twice. Give each parameter to one optimizer."
            )
        seen |= own


def _require_no_score(scheduler: Any) -> None:
    if needs_score(scheduler):
        raise InvalidTypeError(
            f"{type(scheduler).__name__} needs a score, but scheduler= is stepped at every update, "
            "without one. Pass extensions=[StepScheduler(scheduler, key='valid/loss')] instead."
        )
