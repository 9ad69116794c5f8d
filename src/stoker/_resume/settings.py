"""The settings that a run started with, which a resume compares with the script's."""

import re
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from stoker._algorithms.base import Algorithm
from stoker._compat.optim import PRIVATE_SETTINGS, inner_states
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
