"""Hooks on all of an algorithm's optimizers, under one handle."""

from contextlib import ExitStack
from typing import Any

from torch.optim import Optimizer

from stoker._algorithms.optimizers import gradients_of
from stoker._algorithms.updater import GradientHook
from stoker._probing.sandbox import in_sandbox


class HookHandle(ExitStack):
    """Removes its hooks on `remove()`, or at the end of a `with` block."""

    def remove(self) -> None:
        self.close()

    def add(self, hooks: list[Any], hook: Any) -> None:
        hooks.append(hook)
        self.callback(lambda: hooks.remove(hook) if hook in hooks else None)  # A fork may drop it.

    def add_to_optimizer(self, optimizer: Optimizer, hook: GradientHook) -> None:
        """For an optimizer that the user's own code steps."""

        def report(optimizer: Optimizer) -> None:
            gradients = gradients_of(optimizer)
            # A fused optimizer unscales within its step.
            if (scale := getattr(optimizer, "grad_scale", None)) is not None:
                gradients = {parameter: grad / scale for parameter, grad in gradients.items()}
            if not in_sandbox():
                hook(gradients)

        def before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
            if not has_closure(args, kwargs):
                report(optimizer)

        def after_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
            if has_closure(args, kwargs):  # The closure made the gradients during the step.
                report(optimizer)

        self.enter_context(optimizer.register_step_pre_hook(before_step))
        self.enter_context(optimizer.register_step_post_hook(after_step))


def has_closure(args: Any, kwargs: Any) -> bool:
    return any(map(callable, (*args[1:], kwargs.get("closure"))))
