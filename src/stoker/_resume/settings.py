"""The settings that a run started with: a resume compares them, and may override them."""

import copy
import functools
import re
import warnings
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, ReduceLROnPlateau, SequentialLR

from stoker._algorithms.base import Algorithm
from stoker._compat.optim import PRIVATE_SETTINGS, inner_states, phases_of
from stoker._data.source import count_batches, samplers_of
from stoker._data.stream import DataStream
from stoker._run.values import flatten, summarised, to_json, to_plain
from stoker._utils.modules import plain_name

Settings = dict[str, dict[str, Any]]  # It maps a section and a name to a JSON value.

_NOT_SETTINGS = {"params", "param_names", "fused", "foreach", "initial_lr", "last_epoch"}
_ABSENT = "absent"
# Training changes an optimizer's and a scheduler's values. For a second fit() on the same objects,
# this holds what they started with, and what they were when training left them.
_seen: "weakref.WeakKeyDictionary[Any, tuple[Any, Any]]" = weakref.WeakKeyDictionary()


def describe_settings(
    config: dict[str, Any], model: nn.Module, parts: Mapping[str, Any], stream: DataStream
) -> Settings:
    """`parts` are the optimizers and schedulers, by name."""
    shapes = {
        plain_name(model, name): None if nn.parameter.is_lazy(parameter) else list(parameter.shape)
        for name, parameter in model.named_parameters()
    }
    data = stream.data
    sizes = (getattr(part, "batch_size", None) for part in (data, *samplers_of(data)))
    dataset = getattr(data, "dataset", None)
    extent = {
        "kind": stream.source.kind,
        "batch_size": next((size for size in sizes if size is not None), None),
        "length in batches": count_batches(data),
        "length in examples": None if dataset is None else count_batches(dataset),
    }
    starting = {name: starting_values(part) for name, part in parts.items()}
    # The first release recorded no object's fields, so a change in those only warns.
    own = flatten(summarised(dict(config)))
    return to_plain({"config": own, "model": shapes, "data": extent, **starting})


def optimizers_and_schedulers(
    algorithm: Algorithm, extensions: Mapping[str, Any]
) -> dict[str, Any]:
    parts: dict[str, Any] = {**algorithm.find_parts(Optimizer), **algorithm.find_parts(LRScheduler)}
    for name, extension in extensions.items():
        if isinstance(scheduler := getattr(extension, "scheduler", None), LRScheduler):
            parts[f"{name}.scheduler"] = scheduler
    return parts


def starting_values(part: Any) -> dict[str, Any]:
    now = _values(part)
    start, left = _seen.get(part, (now, now))
    edits = {name: value for name, value in now.items() if _differ(value, left.get(name))}
    _seen[part] = (start | edits, now)
    return start | edits


@contextmanager
def tracking_settings(find_parts: Callable[[], Mapping[str, Any]]) -> Iterator[None]:
    """Around a run: what changes in the parts meanwhile is training's doing, not the user's."""
    for part in find_parts().values():
        starting_values(part)
    try:
        yield
    finally:
        for part in find_parts().values():
            if part in _seen:
                _seen[part] = (_seen[part][0], _values(part))


def _values(part: Any) -> dict[str, Any]:
    values: dict[str, Any] = {"class": type(part).__name__}
    if isinstance(part, Optimizer):
        values["groups"] = len(part.param_groups)
        for index, group in enumerate(part.param_groups):
            values |= {in_group(name, index): value for name, value in _public(group).items()}
    elif hasattr(part, "state_dict"):
        values |= _public(part.state_dict())
    return to_plain(values)


def in_group(name: str, index: int) -> str:
    return f"{name} of group {index}" if index else name


def _public(state: Mapping[str, Any]) -> dict[str, Any]:
    kept = {
        name: value
        for name, value in state.items()
        if name not in _NOT_SETTINGS and (name[:1] != "_" or name in PRIVATE_SETTINGS)
    }
    if (inner := inner_states(state)) is not None:
        kept["schedulers"] = list(map(_public, inner))
    return kept


def _differ(first: Any, second: Any) -> bool:
    return first != second and to_json(first) != to_json(second)  # NaN differs from itself.


def differences(recorded: Settings, now: Settings) -> dict[tuple[str, str], str]:
    """A sentence for each (section, name) that differs."""
    found, recorded = {}, to_plain(recorded)  # The first release recorded credentials too.
    for section in {**recorded, **now}:
        if section not in recorded or section not in now:
            change = "new" if section in now else "gone"
            found[section, "class"] = f"{section} is {change}"
            continue
        old, new = recorded[section], now[section]
        for name in {**old, **new}:
            if name in old and name in new:
                unknown = section == "model" and None in (old[name], new[name])
                if unknown or not _differ(old[name], new[name]):
                    continue
            elif section not in ("config", "model"):
                continue  # Another version of torch has other options.
            before, after = (repr(side[name]) if name in side else _ABSENT for side in (old, new))
            found[section, name] = f"{section} {name}: was {before}, is now {after}"
    return found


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


def new_seeds(old: Mapping[str, Any], new: Mapping[str, Any], in_use: int) -> list[Any]:
    """Those that differ between two flat configs. One that is only now written down is not new."""
    return [
        seed
        for name, seed in new.items()
        if is_seed(name) and (seed != old[name] if name in old else seed not in (None, in_use))
    ]


def is_seed(name: str) -> bool:
    """Whether a key of the config is such as `seed`, `data_seed` or `train.seed`."""
    return bool(re.search(r"(^|[._-])seed$", name, re.IGNORECASE))


def steps_in(state: Mapping[str, Any]) -> int:
    if "last_epoch" in state:
        return int(state["last_epoch"])
    return steps_in(inner[0]) if (inner := inner_states(state)) else 0
