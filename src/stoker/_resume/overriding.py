"""Keeping a script's new settings when a checkpoint with the old ones is loaded."""

import copy
import functools
import warnings
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, ReduceLROnPlateau, SequentialLR

from stoker._compat.optim import inner_states, phases_of
from stoker._resume.settings import in_group


@contextmanager
def keeping_new(parts: Mapping[str, Any], changed: Collection[tuple[str, str]]) -> Iterator[None]:
    """Around the loading of a checkpoint: afterwards, the `changed` settings have their new values.

    A scheduler that they affect is run forward from its new start to where the old one was.
    """
    optimizers = {name: part for name, part in parts.items() if isinstance(part, Optimizer)}
    sections = {section for section, _ in changed}
    plateaus = {name: part for name, part in parts.items() if isinstance(part, ReduceLROnPlateau)}
    schedulers = {n: part for n, part in parts.items() if n not in optimizers and n not in plateaus}
    touched: list[Any] = [optimizers[name] for name in sections & set(optimizers)]
    touched += [getattr(schedulers[name], "optimizer", None) for name in sections & set(schedulers)]
    rerun = [part for part in schedulers.values() if getattr(part, "optimizer", 0) in touched]
    part_is_gone = bool(sections - {"config", "model", "data", *parts})
    fresh = {
        name: [
            copy.deepcopy({k: v for k, v in g.items() if k != "params"}) for g in part.param_groups
        ]
        for name, part in optimizers.items()
    }
    limits = {
        name: {n: v for n, v in vars(part).items() if (name, n) in changed}
        for name, part in plateaus.items()
    }
    saved: dict[Any, Any] = {}
    for scheduler in rerun:  # It may be of another class now, so its state is only looked at.
        scheduler.load_state_dict = functools.partial(saved.__setitem__, scheduler)
    try:
        yield
    finally:
        for scheduler in rerun:
            del scheduler.load_state_dict
    for section, optimizer in optimizers.items():
        steered = any(getattr(part, "optimizer", None) is optimizer for part in parts.values())
        restarts = any(part.optimizer is optimizer for part in rerun) or (
            part_is_gone and not steered
        )
        for index, (group, new) in enumerate(
            zip(optimizer.param_groups, fresh[section], strict=False)
        ):
            for name, value in new.items():
                if (section, in_group(name, index)) in changed or (
                    restarts and name.endswith(("lr", "_momentum"))
                ):
                    group[name] = value
    for section, scheduler in plateaus.items():
        vars(scheduler).update(limits[section])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Torch objects to a step before the optimizer's.
        for scheduler, state in saved.items():
            for _ in range(steps_in(state) - steps_in(scheduler.state_dict())):
                scheduler.step()


def apply_new_functions(parts: Mapping[str, Any]) -> None:
    """A checkpoint has the next step's rate, as the `LambdaLR` function of that time gave it."""
    for scheduler in parts.values():
        while isinstance(scheduler, SequentialLR):
            begun = [each for start, each in phases_of(scheduler) if start <= scheduler.last_epoch]
            scheduler = begun[-1]
        if isinstance(scheduler, LambdaLR):
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # Torch objects to a call outside `step`.
                rates = scheduler.get_lr()
            groups, olds = scheduler.optimizer.param_groups, scheduler.get_last_lr()
            for group, old, new in zip(groups, olds, rates, strict=False):
                if new != old and not isinstance(group["lr"], Tensor):
                    group["lr"] = new


def steps_in(state: Mapping[str, Any]) -> int:
    if "last_epoch" in state:
        return int(state["last_epoch"])
    return steps_in(inner[0]) if (inner := inner_states(state)) else 0
