"""Which values need no protection, and which have state that their attributes do not show."""

import contextvars
import enum
import functools
import logging
import queue
import struct
import sys
import threading
import types
import weakref
from collections.abc import Iterator
from multiprocessing.context import BaseContext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from stoker._compat.tensors import hook_slots
from stoker._probing.stand_ins import CACHED_FUNCTION, StandIn
from stoker._reachable.kinds import (
    ATOMS,
    CONTAINERS,
    PARTS,
    UTILITIES,
    HoldsState,
    attributes_of,
    is_a,
    package_of,
)
from stoker._reachable.places import Place, Via
from stoker._reachable.walker import slots_of

_CONSTANT_TYPES = (
    *(enum.Enum, logging.Logger, logging.LoggerAdapter, range, slice, type(...), np.generic),
    *(np.dtype, np.ufunc, type(NotImplemented)),
    *(types.CodeType, types.GenericAlias, types.UnionType, frozenset, BaseContext, StandIn),
)
# The objects of these packages are values, or descriptions of code.
_CONSTANT_PACKAGES = frozenset(
    {"_abc", "dataclasses", "datetime", "decimal", "fractions", "inspect", "operator", "pathlib"}
    | {"re", "regex", "typing", "typing_extensions", "uuid", "tokenizers", "pyarrow"}
)
# The walker follows these to the functions and objects that they wrap.
_CODE = (
    *(type, types.ModuleType, types.FunctionType, types.MethodType, types.BuiltinMethodType),
    *(functools.partial, functools.cached_property, staticmethod, classmethod, property),
)
_TRANSPARENT = (set, types.SimpleNamespace, weakref.ref, threading.local)
_BACKGROUND_WORK = (threading.Thread, queue.Queue, queue.SimpleQueue)
_LOCK_MODULES = ("_thread", "multiprocessing.synchronize")
_POINTER = struct.calcsize("P")


def is_constant(value: Any) -> bool:
    """Whether a step cannot change it, or it is the machinery of torch or Stoker."""
    kind: Any = type(value)
    if kind is object or is_a(value, _CONSTANT_TYPES) or value is sys.stdout or value is sys.stderr:
        return True
    if is_a(value, (Tensor, torch.Generator, *PARTS, HoldsState, *CONTAINERS, *_CODE)):
        return False
    module = str(kind.__module__)
    # Lightning keeps the process's signal handlers, which lead to all of a notebook or test runner.
    if package_of(module) == "stoker" or module.endswith(".connectors.signal_connector"):
        return True
    if is_a(value, (Iterator, CACHED_FUNCTION)) or hasattr(kind, "close"):
        return False
    if hasattr(kind, "__get__") and _has_native_fields(kind):  # It is a function or a field in C.
        return True
    if package_of(module) == "torch":
        return module.startswith(("torch._", "torch.fx")) or _has_native_fields(kind)
    return package_of(module) in _CONSTANT_PACKAGES


def is_lock(value: Any) -> bool:
    kind = type(value)
    return kind.__module__ in _LOCK_MODULES and kind.__name__ in ("lock", "Lock", "RLock")


def is_opaque(value: Any) -> bool:
    """Whether putting back its attributes and items would not put it back."""
    kind: Any = type(value)
    package = package_of(kind.__module__)
    if is_a(value, (*CONTAINERS, *_CODE, *ATOMS, *_TRANSPARENT)):
        return False
    if package in ("pandas", "multiprocessing") or (
        package in ("torch", "torchdata") and is_a(value, Iterator)
    ):
        return True
    # Another thread may be changing it, and that must not be undone.
    parts = () if is_a(value, (*PARTS, HoldsState)) else attributes_of(value).values()
    return _has_native_fields(kind) or any(is_a(x, _BACKGROUND_WORK) for x in (value, *parts))


def is_variable_of_utility(place: Place) -> bool:
    return place.via is Via.VARIABLE and package_of(place.table.prefix) in UTILITIES


def is_code(value: Any) -> bool:
    return is_a(value, _CODE)


def hidden_parts(value: Any) -> dict[str, Any]:
    """What it leads to in ways that the walker does not follow, by the ends of their paths."""
    if is_a(value, Tensor):
        parts = {".__dict__": attributes_of(value), ".hooks": [*filter(None, hook_slots(value))]}
        return {name: part for name, part in parts.items() if part}
    if is_a(value, weakref.ref):
        return {"()": weakref.ref.__call__(value)}
    if is_a(value, threading.local):
        return {".__dict__": value.__dict__}
    if is_a(value, contextvars.ContextVar):
        return {".get()": value.get(None)}
    if is_a(value, CACHED_FUNCTION):
        return {".__wrapped__": value.__wrapped__}
    if is_a(value, nn.Module) and "training" not in attributes_of(value):  # It is scripted.
        return {f".{name}": part for name, part in _direct_parts(value)}
    return {}


def _direct_parts(module: nn.Module) -> Iterator[tuple[str, Any]]:
    if is_a(module, torch.jit.ScriptModule):
        yield from module.named_children()
        yield from module.named_parameters(recurse=False)
        yield from module.named_buffers(recurse=False)


@functools.lru_cache(maxsize=4096)
def _has_native_fields(kind: Any) -> bool:
    """Whether its instances are larger than their slots explain, as those of a C type are."""
    pointers = len(slots_of(kind)) + (kind.__dictoffset__ > 0) + (kind.__weakrefoffset__ > 0)
    return kind.__basicsize__ > object.__basicsize__ + _POINTER * pointers
