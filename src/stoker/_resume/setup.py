"""What a script has built: the options, the model's structure, the evaluator and the data.

A resume compares these too, but only warns of a change. Those in `settings.py` refuse.
"""

import argparse
import functools
import inspect
import os
import re
import sys
import time
import types
from collections.abc import Collection, Iterator, Mapping
from pathlib import PurePath
from typing import Any

import torch
from torch import nn

from stoker._algorithms.base import Algorithm
from stoker._algorithms.updater import Updater
from stoker._compat.fsdp import own_class
from stoker._data.indexed import is_indexed
from stoker._data.source import samplers_of
from stoker._parallel import ranks
from stoker._reachable.baseline import value_at
from stoker._reachable.digests import ARRAYS, digest, name_of, sample
from stoker._reachable.kinds import ATOMS, CONTAINERS, attributes_of, is_a, is_table, is_users
from stoker._reachable.places import Place, Via
from stoker._resume.inventory import Inventory, RunObjects, is_bookkeeping
from stoker._resume.reasons import TIME_NAME
from stoker._run.environment import processor_name
from stoker._run.values import flatten
from stoker._text import without_credentials
from stoker._utils.devices import device_of
from stoker._utils.modules import plain_name, unwrap
from stoker._utils.shards import layout_of

Setup = dict[str, str]
# Texts that start so are checksums, which mean nothing to a reader.
_VALUES, _CODE = "values:", f"code {sys.version_info.major}.{sys.version_info.minor}:"
_MOST_SAMPLED = 2000
_SCRATCH_NAME = re.compile("cache|buf|scratch", re.IGNORECASE)
_WORD = re.compile(r"[A-Za-z][A-Za-z_-]{0,23}\d{0,2}")  # Other texts are paths, ids and dates.


def describe_machine(model: nn.Module) -> dict[str, Any]:
    """All that may change the rounding of a step."""
    device = device_of(model)
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    layouts = sorted(set(map(layout_of, model.parameters())) - {""})
    return {
        **({"sharding": "; ".join(layouts)} if layouts else {}),
        "processes": ranks.world_size(),
        "threads": torch.get_num_threads(),
        "hardware": processor_name() if name == "cpu" else name,
        "torch": str(torch.__version__),
    }


def describe_setup(objects: RunObjects, inventory: Inventory, config: Mapping[str, Any]) -> Setup:
    values = {f"config {name}": value for name, value in flatten(config).items()}
    values |= {"the number of threads": torch.get_num_threads()}
    values |= {"the number of processes": ranks.world_size(), **_options(objects)}
    setup = {name: repr(value) for name, value in values.items()}
    sampled = 0
    for place in inventory.known.places.values():
        region = inventory.region(place.parent or place)
        if region.in_library or region.is_saved or region.stream or is_bookkeeping(place):
            continue
        is_data = (
            inventory.region(place).is_data if type(place.value) not in ATOMS else region.is_data
        )
        if not is_data and region.root not in ("model", "evaluator", "algorithm"):
            continue
        if (
            is_a(place.value, ARRAYS)
            or is_table(place.value)
            or (is_data and is_a(place.value, CONTAINERS))
        ):
            is_wanted = id(place.value) not in inventory.saved and not _is_scratch(place)
            if is_wanted and (sampled := sampled + 1) <= _MOST_SAMPLED:
                setup[place.path] = f"{_VALUES}{_digest_of_data(place)}"
        elif _is_option(place):
            setup.update(_describe_data_part(place) if is_data else _describe_part(place))
    return {without_credentials(name): without_credentials(x) for name, x in setup.items()}


def describe_fixed(algorithm: Algorithm) -> dict[str, int]:
    """Checksums of the buffers and the frozen parameters, which a checkpoint overwrites."""
    found: dict[int, tuple[str, int]] = {}
    modules = algorithm.find_parts(nn.Module) | {"model": algorithm.model}
    for path, module in reversed(modules.items()):
        for name, tensor in (*module.named_buffers(), *module.named_parameters()):
            is_fixed = type(tensor) in (torch.Tensor, nn.Parameter) and not tensor.requires_grad
            if is_fixed and id(tensor) not in found:
                found[id(tensor)] = (f"{path}.{plain_name(module, name)}", digest(tensor))
    return dict(found.values())


def overwritten(old: Setup, new: Setup, inventory: Inventory) -> dict[str, tuple[Any, Any]]:
    """After a load: the script's value, and the present one, where it has undone a change."""
    return {
        path: (place.value, value_at(place))
        for path, place in inventory.known.places.items()
        if path in old and path in new and place.key != "training"
        if old[path] != new[path] and type(place.value) in (*ATOMS, tuple)
        if repr(place.value) == new[path] != repr(value_at(place))
    }


def setup_changes(old: Setup, new: Setup, moved: Collection[str], same_machine: bool) -> list[str]:
    """A sentence for each difference. What training has changed, `moved`, is no setting."""
    explained = {name.removesuffix("[:]") for name in moved}
    changes = []
    for name in old | new:
        before, now = old.get(name, "absent"), new.get(name, "absent")
        before = without_credentials(before)  # The first release recorded them.
        if before == now or not explained.isdisjoint(_prefixes(name)):
            continue
        if name not in old or name not in new:
            if not (old | new)[name].startswith("a "):  # Only a module's coming or going is sure.
                continue
        elif _VALUES in (before[: len(_VALUES)], now[: len(_VALUES)]):
            if same_machine or "data" in name:
                changes.append(f"{name} holds other values")
            continue
        elif before.startswith("code "):
            if now.startswith(before.partition(":")[0]):
                changes.append(f"{name} has changed")
            continue
        changes.append(f"{name}: was {before}, is now {now}")
        explained.add(name)
    return changes


def _prefixes(path: str) -> Iterator[str]:
    yield from (path[: match.start()] for match in re.finditer(r"[.\[]|$", path))


def _options(objects: RunObjects) -> dict[str, Any]:
    options: dict[str, Any] = {}
    for path, updater in objects.algorithm.find_parts(Updater).items():
        prefix, forward = "".join(path.rpartition(".")[:2]), updater.forward
        options[f"{prefix}precision"] = forward.precision
        options[f"{prefix}micro_batch_size"] = "auto" if updater.sizer else forward.micro_batch_size
        options[f"{prefix}accumulate"] = updater.accumulate
        options[f"{prefix}sync_batch_norm"] = updater.sync_batch_norm
    for name, extension in objects.extensions.items():
        if extension.leads_stage:  # These change what the others measure, as `EMA` does.
            own = attributes_of(extension).items()
            options |= {
                f"{name}.{k}": x for k, x in own if k[:1] != "_" and type(x) in (int, float)
            }
    if isinstance(data := objects.stream.data, torch.utils.data.DataLoader):
        samplers = [name_of(sampler) for sampler in samplers_of(data)]
        options["the loader's shuffle or sampler"] = samplers[-1]
        workers = data.num_workers
        options["the loader's use of workers"] = bool(workers) if is_indexed(data) else workers
    return options


def _is_scratch(place: Place) -> bool:
    return bool(_SCRATCH_NAME.search(str(place.key)))


def _digest_of_data(place: Place) -> int:
    def without_folders(value: Any) -> Any:  # A job may find the same files in another folder.
        if is_a(value, PurePath) or type(value) is str:
            return os.path.basename(value)
        return list(map(without_folders, value[:8])) if type(value) in (list, tuple) else value

    if is_a(value := place.value, ARRAYS) or is_table(value):
        return digest(value)
    items = sample(value, 32)
    if place.tables:  # Each of the other items has a place of its own.
        items = [item for item in items if type(item) in ATOMS] if is_a(value, list | tuple) else []
    return digest(list(map(without_folders, items)))


def _is_option(place: Place) -> bool:
    """Whether it is reached through attributes alone, and not through code or a set of flags."""
    while parent := place.parent:
        is_keyword = is_a(parent.value, functools.partial) or parent.key == "keywords"
        is_flags = is_a(parent.value, (dict, argparse.Namespace, types.SimpleNamespace))
        is_code = place.via is Via.VARIABLE or is_a(parent.value, types.FunctionType)
        if is_code or (is_flags and not is_keyword) or str(place.key)[:1] == "_":
            return False
        if str(parent.key) in ("config", "cfg", "args", "opt", "hparams", "generation_config"):
            return False
        place = parent
    return True


def _describe_part(place: Place) -> Setup:
    value = place.value
    if type(value) in ATOMS or (type(value) is tuple and set(map(type, value)) <= {int, float}):
        is_own = place.parent is None or type(place.parent.value) is not tuple
        return {place.path: repr(value)} if is_own and _is_repeatable(value) else {}
    is_function = is_a(value, (types.FunctionType, types.BuiltinFunctionType, types.MethodType))
    if not (is_function or is_a(value, nn.Module) or place.via is Via.ROOT):
        return {}
    value = unwrap(value) if is_a(value, nn.Module) else value
    # Training itself turns a lazy layer into a plain one.
    name = name_of(own_class(value) if is_a(value, nn.Module) else value)
    name = name.removeprefix("Lazy").removeprefix("Parametrized")
    described = {place.path: f"a {name}" if is_a(value, nn.Module) else name}
    owners = (getattr(type(value), x, None) for x in ("forward", "process_batch", "__call__"))
    function = value if is_function else next(filter(None, owners), None)
    if is_a(function, types.FunctionType) and is_users(function.__module__):  # type: ignore[union-attr]
        code = inspect.unwrap(function).__code__  # type: ignore[arg-type]
        described[f"{place.path}.{code.co_name}()"] = f"{_CODE}{_digest_of_code(code)}"
    return described


def _describe_data_part(place: Place) -> Setup:
    """Most of a dataset's other attributes say where and how fast it is read."""
    value, key = place.value, str(place.key)
    is_setting = (type(value) is float and not TIME_NAME.search(key)) or key in (
        "seed",
        "shuffle",
        "drop_last",
        "replacement",
    )
    is_loaders = place.parent and is_a(place.parent.value, torch.utils.data.DataLoader)
    if is_setting and type(value) in ATOMS and (not is_loaders or key == "drop_last"):
        return {place.path: repr(value)} if _is_repeatable(value) else {}
    return {place.path: name_of(value)} if key in ("dataset", "collate_fn", "transform") else {}


def _is_repeatable(value: Any) -> bool:
    """Whether the same script gives it the same value at each start."""
    if type(value) is float:
        return all(
            abs(value - now) > 3600 or value < 100 for now in (time.time(), time.monotonic())
        )
    if type(value) is int:
        return value != os.getpid() and abs(value - time.time()) > 3600 and value < 2**40
    return bool(_WORD.fullmatch(value)) if type(value) is str else type(value) is not bytes


@functools.lru_cache(maxsize=1024)
def _digest_of_code(code: types.CodeType) -> int:
    """Comments, messages and the code's place in its file do not count."""
    numbers = [x for x in code.co_consts if type(x) in (int, float)]
    inner = [_digest_of_code(x) for x in code.co_consts if isinstance(x, types.CodeType)]
    return digest(repr((code.co_names, numbers, inner)))
