"""The calls of a loop as events, and the patches and hooks that see them."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer, lr_scheduler
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils.data import DataLoader

from stoker._compat.loops import REPLICATE, norm_clippers, unhook_replica
from stoker._compat.modules import before_each_call
from stoker._watch.loader_calls import LoaderCalls
from stoker._watch.patches import LoopThread, intercepting

_STEPPING_SCHEDULERS = (
    lr_scheduler.LRScheduler,
    lr_scheduler.SequentialLR,
    lr_scheduler.ChainedScheduler,
    lr_scheduler.CosineAnnealingWarmRestarts,
)


class Listener:
    """Has a method for each event. The first three come from `rare_calls`."""

    def on_pass(self, loader: DataLoader[Any], iterator: Any) -> None: ...

    def on_eval(self, module: nn.Module) -> None: ...

    def on_scheduler_step(self, scheduler: Any) -> None: ...

    def on_batch(self, iterator: Any, batch: Any) -> None: ...

    def on_exhausted(self, iterator: Any) -> None: ...

    def before_backward(self, loss: Tensor | None) -> None:
        """`loss` is as it was before a `GradScaler` scaled it; `None` unless it is one number."""

    def after_backward(self) -> None: ...

    def before_clip(self, parameters: list[Tensor], max_norm: float | None) -> None:
        """`max_norm` is `None` for clipping by value."""

    def on_scale(self, scaler: GradScaler) -> None: ...

    def before_unscale(self) -> None: ...

    def before_scaler_step(self, scaler: GradScaler, optimizer: Optimizer) -> None: ...

    def before_update(self, optimizer: Optimizer) -> None:
        """A closure's backward passes come between this and `after_update`."""

    def after_update(self, optimizer: Optimizer) -> None: ...


class Calls:
    """Turns the calls into `tell(event, *arguments)`, where `event` names a `Listener`'s method."""

    def __init__(self, tell: Callable[..., None], loaders: LoaderCalls | None = None) -> None:
        self._tell, self._loaders = tell, loaders or LoaderCalls()
        self._running: set[str] = set()
        self._scaled: tuple[Tensor, Tensor] | None = None

    @contextmanager
    def rare_calls(self) -> Iterator[None]:
        """Those that an ordinary step does not make."""
        with (
            self._loaders.passes(self._tell),
            intercepting(nn.Module, "eval", self._eval),
            intercepting(lr_scheduler.ReduceLROnPlateau, "step", self._scheduler_step),
        ):
            yield

    @contextmanager
    def step_calls(self) -> Iterator[None]:
        patches: list[tuple[Any, str, Callable[..., Any]]] = [
            (torch.autograd, "backward", self._backward),
            (nn.utils, "clip_grad_value_", self._clip_value),
            (GradScaler, "scale", self._scale),
            (GradScaler, "unscale_", self._unscale),
            (GradScaler, "step", self._scaler_step),
            *((owner, name, self._clip_norm) for owner, name in norm_clippers()),
            *((kind, "step", self._scheduler_step) for kind in _STEPPING_SCHEDULERS),
        ]
        with ExitStack() as stack:
            stack.enter_context(self._loaders.batches(self._tell))
            for patch in patches:
                stack.enter_context(intercepting(*patch))
            stack.enter_context(register_optimizer_step_pre_hook(self._hook("before_update")))
            stack.enter_context(register_optimizer_step_post_hook(self._hook("after_update")))
            stack.callback(setattr, self, "_scaled", None)
            yield

    def _hook(self, event: str) -> Callable[..., None]:
        thread = LoopThread()

        def hook(optimizer: Optimizer, *_: Any) -> None:
            if thread.is_current():
                self._tell(event, optimizer)

        return hook

    def _as_outermost(self, kind: str, call: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._running.add(kind)
        try:
            return call(*args, **kwargs)
        finally:
            self._running.discard(kind)

    def _eval(self, original: Any, module: nn.Module) -> Any:
        self._tell("on_eval", module)
        return original(module)

    def _scheduler_step(self, original: Any, scheduler: Any, *args: Any, **kwargs: Any) -> Any:
        if "scheduler" in self._running:
            return original(scheduler, *args, **kwargs)
        result = self._as_outermost("scheduler", original, scheduler, *args, **kwargs)
        self._tell("on_scheduler_step", scheduler)
        return result

    def _backward(
        self, original: Any, tensors: Any, grad_tensors: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        if "backward" in self._running:  # Activation checkpointing calls it again.
            return original(tensors, grad_tensors, *args, **kwargs)
        is_loss = isinstance(tensors, Tensor) and tensors.numel() == 1 and grad_tensors is None
        loss = tensors if is_loss else None
        if self._scaled and self._scaled[0] is tensors:
            loss = self._scaled[1] if is_loss else None
        self._scaled = None
        self._tell("before_backward", loss)
        self._as_outermost("backward", original, tensors, grad_tensors, *args, **kwargs)
        self._tell("after_backward")

    def _clip_norm(
        self, original: Any, parameters: Any, max_norm: Any, *args: Any, **kwargs: Any
    ) -> Any:
        parameters = _as_list(parameters)
        self._tell("before_clip", parameters, max_norm)
        return original(parameters, max_norm, *args, **kwargs)

    def _clip_value(self, original: Any, parameters: Any, *args: Any, **kwargs: Any) -> Any:
        parameters = _as_list(parameters)
        self._tell("before_clip", parameters, None)
        return original(parameters, *args, **kwargs)

    def _scale(self, original: Any, scaler: GradScaler, outputs: Any) -> Any:
        scaled = original(scaler, outputs)
        if scaler.is_enabled():
            self._scaled = (scaled, outputs)
            self._tell("on_scale", scaler)
        return scaled

    def _unscale(self, original: Any, scaler: GradScaler, optimizer: Optimizer) -> None:
        self._tell("before_unscale")
        original(scaler, optimizer)

    def _scaler_step(
        self, original: Any, scaler: GradScaler, optimizer: Optimizer, *args: Any, **kwargs: Any
    ) -> Any:
        if scaler.is_enabled():
            self._tell("before_scaler_step", scaler, optimizer)
        return original(scaler, optimizer, *args, **kwargs)


@contextmanager
def before_forward(module: nn.Module, action: Callable[[Any, Any], None]) -> Iterator[None]:
    """Unlike a hook it is not pickled, copied or compiled, and it leaves fast paths on."""

    def replicate(original: Any, source: nn.Module) -> nn.Module:
        replica = original(source)
        if source is module:
            unhook_replica(replica)
        return replica

    with before_each_call(module, action), intercepting(nn.Module, REPLICATE, replicate):
        yield


def _as_list(parameters: Any) -> list[Tensor]:
    return [parameters] if isinstance(parameters, Tensor) else list(parameters)
