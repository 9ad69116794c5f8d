"""Giving a script's objects the settings that a run has recorded, and their own again."""

import ast
import copy
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import BatchSampler, DataLoader

from stoker._algorithms.base import Algorithm
from stoker._algorithms.step_runner import optimizers_by_rate_key
from stoker._algorithms.updater import Updater
from stoker._data.source import samplers_of
from stoker._reachable.kinds import ATOMS, is_a
from stoker._resume.inventory import Inventory, RunObjects
from stoker._resume.settings import Settings, in_group
from stoker._resume.setup import Setup

_UNKNOWN: Any = object()


def adopt_setup(objects: RunObjects, setup: Setup, undo: ExitStack) -> None:
    """Set each plain attribute and option, such as `clip_norm` or dropout's `p`, as recorded."""
    places = Inventory(objects).known.places
    # A scheduler's come with its state. Set here, they would be taken for the script's own edits.
    slots = {
        path: (place.table, place.key)
        for path, place in places.items()
        if path in setup and not (place.parent and is_a(place.parent.value, LRScheduler))
    }
    for path, updater in objects.algorithm.find_parts(Updater).items():
        prefix, forward = "".join(path.rpartition(".")[:2]), vars(updater.forward)
        slots[f"{prefix}accumulate"] = (vars(updater), "accumulate")
        if "fp16" not in (forward["precision"], _parsed(setup.get(f"{prefix}precision"))):
            slots[f"{prefix}precision"] = (forward, "precision")  # fp16 needs a scaler too.
        if not updater.sizer and setup.get(f"{prefix}micro_batch_size") != "'auto'":
            slots[f"{prefix}micro_batch_size"] = (forward, "micro_batch_size")
    for name, extension in objects.extensions.items():
        slots |= {f"{name}.{key}": (vars(extension), key) for key in vars(extension)}
    for path, (table, key) in slots.items():
        is_plain = type(table) is dict and type(table.get(key, _UNKNOWN)) in (*ATOMS, tuple)
        if is_plain and (value := _parsed(setup.get(path))) is not _UNKNOWN:
            _set(table, key, value, undo)


def adopt_loading(data: Any, settings: Settings, setup: Setup, undo: ExitStack) -> None:
    """Set a `DataLoader`'s batch size, and the number of threads, as recorded."""
    size = settings.get("data", {}).get("batch_size")
    if isinstance(data, DataLoader) and type(size) is int:
        for part in (data, *(each for each in samplers_of(data) if type(each) is BatchSampler)):
            if getattr(part, "batch_size", None):
                _set(vars(part), "batch_size", size, undo)
    threads = _parsed(setup.get("the number of threads"))
    if type(threads) is int and threads != torch.get_num_threads():
        undo.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(threads)


def adopt_starting_values(parts: Mapping[str, Any], settings: Settings) -> None:
    """Where no checkpoint brings them: the optimizers' and the schedulers' own numbers."""
    for section, part in parts.items():
        recorded = settings.get(section, {})
        if recorded.get("class") != type(part).__name__:
            continue
        tables = part.param_groups if isinstance(part, Optimizer) else [vars(part)]
        for index, table in enumerate(tables):
            for name, own in table.items():
                value = recorded.get(in_group(name, index), own)
                if _is_numbers(own) and _is_numbers(value):
                    table[name] = tuple(value) if type(own) is tuple else value


def adopt_rates(algorithm: Algorithm, row: Mapping[str, float]) -> bool:
    """Give a step the rates that it had, as the schedule that made them may be gone.

    Only the first group's is recorded. The others keep their proportion to it. The result says
    whether any was another.
    """
    has_moved = False
    for key, optimizer in optimizers_by_rate_key(algorithm).items():
        groups, rate = optimizer.param_groups, row.get(f"batch/{key}")
        if rate is None or groups[0].get("lr") is None or float(groups[0]["lr"]) == rate:
            continue
        has_moved = True
        bases = [float(group.get("initial_lr", group["lr"])) for group in groups]
        for group, base in zip(groups, bases, strict=True):
            own = rate if base == bases[0] or not bases[0] else rate / bases[0] * base
            group["lr"] = group["lr"].fill_(own) if isinstance(group["lr"], Tensor) else own
    return has_moved


@contextmanager
def keeping_script_values(parts: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Afterwards the optimizers' groups and the schedulers are as before. It gives those states."""
    groups = [
        (group, copy.deepcopy({name: x for name, x in group.items() if name != "params"}))
        for part in parts.values()
        if isinstance(part, Optimizer)
        for group in part.param_groups
    ]
    states = {
        name: copy.deepcopy(part.state_dict())
        for name, part in parts.items()
        if not isinstance(part, Optimizer)
    }
    try:
        yield states
    finally:
        for name, state in states.items():
            parts[name].load_state_dict(state)
        for group, values in groups:
            for name in group.keys() - values.keys() - {"params"}:
                del group[name]
            group.update(values)


def _parsed(text: str | None) -> Any:
    with suppress(ValueError, SyntaxError):
        return ast.literal_eval(text or "")
    return _UNKNOWN


def _is_numbers(value: Any) -> bool:
    items = value if type(value) in (list, tuple) else [value]
    return all(type(item) in (int, float, bool) for item in items)


def _set(table: dict[str, Any], key: str, value: Any, undo: ExitStack) -> None:
    if table[key] != value:
        undo.callback(table.__setitem__, key, table[key])
        table[key] = value
