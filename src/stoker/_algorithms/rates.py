"""Scaling learning rates for the optimizer's step alone, so that no scheduler sees it."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch.optim import Optimizer


def scale_rates(optimizers: Iterable[Any], factor: float) -> list[tuple[dict[str, Any], Any]]:
    """The result has each group with its earlier rate."""
    groups = {id(group): group for each in optimizers for group in each.param_groups}.values()
    rates = [(group, group["lr"]) for group in groups if group.get("lr") is not None]
    for group, rate in rates:
        group["lr"] = rate * factor
    return rates


@contextmanager
def scaled_rates(optimizers: Iterable[Any], factor: float) -> Iterator[None]:
    rates = scale_rates(optimizers, factor)
    try:
        yield
    finally:
        for group, rate in rates:
            group["lr"] = rate


@contextmanager
def scaled_in_steps(optimizers: Iterable[Optimizer], factor: float) -> Iterator[None]:
    """For optimizers that the user's own code steps. A subclass may run the hooks twice."""

    def before_step(optimizer: Optimizer, *_: Any) -> None:
        scaling.close()
        scaling.enter_context(scaled_rates([optimizer], factor))

    with ExitStack() as hooks, ExitStack() as scaling:
        for optimizer in optimizers:
            hooks.enter_context(optimizer.register_step_pre_hook(before_step))
            hooks.enter_context(optimizer.register_step_post_hook(lambda *_: scaling.close()))
        yield
