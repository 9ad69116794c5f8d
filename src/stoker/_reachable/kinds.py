"""What kind of thing a value is, and whose code it comes from."""

import collections
import functools
import io
import logging
import mmap
import queue
import random
import socket
import sqlite3
import sys
import threading
import types
from abc import ABC
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset, Sampler

ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})
CONTAINERS = (dict, list, tuple, collections.deque)
GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
RESOURCES = (
    *(io.IOBase, mmap.mmap, socket.socket, sqlite3.Connection, logging.Logger, queue.Queue),
    *(threading.Thread, threading.Event, type(threading.Lock()), type(threading.RLock())),
)
PARTS = (nn.Module, nn.Parameter, Optimizer, Dataset, Sampler, DataLoader)
# Like the foundations, these keep no user's state in their globals and classes. Following their
# code would take seconds.
UTILITIES = frozenset(
    {"PIL", "cv2", "dill", "fsspec", "h5py", "huggingface_hub", "matplotlib", "narwhals"}
    | {"multiprocess", "packaging", "pandas", "pyarrow", "scipy", "sympy", "tqdm"}
    | {"IPython", "_pytest", "hypothesis", "ipykernel", "pluggy", "pytest", "rich"}
)
_FOUNDATIONS = frozenset({"stoker", "torch", "numpy", *sys.stdlib_module_names})


class HoldsState(ABC):  # noqa: B024
    """Of Stoker's own objects, the walk enters only modules and the classes registered here."""


def is_a(value: Any, kinds: Any) -> bool:
    """`isinstance` would ask a proxy for its `__class__`, and so wake it."""
    return issubclass(type(value), kinds)


def is_same_value(old: Any, new: Any) -> bool:
    """Only atoms are compared with `==`, because a user's `__eq__` may do anything."""
    return old is new or (type(old) is type(new) and type(old) in ATOMS and old == new)


def package_of(module_name: Any) -> str:
    return module_name.partition(".")[0] if isinstance(module_name, str) else "builtins"


@functools.cache
def is_foundation(module_name: Any) -> bool:
    """Whether it is part of Python, NumPy, torch or Stoker, whose code holds no user's state."""
    return package_of(module_name) in _FOUNDATIONS


@functools.cache
def is_users(module_name: Any) -> bool:
    """Whether a Python module is neither a foundation's nor that of an installed package."""
    path = str(getattr(sys.modules.get(module_name), "__dict__", {}).get("__file__"))
    installed = "site-packages" in path or "dist-packages" in path
    return module_name == "__main__" or not (installed or is_foundation(module_name))


def is_utility(module_name: Any) -> bool:
    """Whether it is a foundation, or a library whose globals and caches are its own affair."""
    return is_foundation(module_name) or package_of(module_name) in UTILITIES


def is_table(value: Any) -> bool:
    """Whether it is a pandas frame or series."""
    return package_of(type(value).__module__) == "pandas" and hasattr(type(value), "iloc")


def is_stokers(value: Any) -> bool:
    """Whether it is a function or an object that Stoker uses inside, such as one of its hooks."""
    while is_a(value, functools.partial | types.MethodType):
        value = value.func if is_a(value, functools.partial) else value.__func__
    module = value.__module__ if is_a(value, types.FunctionType) else type(value).__module__
    return package_of(module) == "stoker" and not module.startswith("stoker.evaluation")


def is_service(value: Any) -> bool:
    """Whether it is a file, a thread or the like, or a library's client around one.

    Its attributes describe the world outside, which restoring them would not change.
    """

    def holds_resource(node: Any, depth: int) -> bool:
        inside = attributes_of(node).values() if depth and type(node) not in ATOMS else ()
        return is_a(node, RESOURCES) or any(holds_resource(x, depth - 1) for x in list(inside))

    if is_a(value, (*PARTS, HoldsState)):
        return False
    return holds_resource(value, 0 if is_users(type(value).__module__) else 3)


def attributes_of(value: Any) -> dict[str, Any]:
    with suppress(AttributeError, TypeError):
        if isinstance(own := object.__getattribute__(value, "__dict__"), dict):
            return own
    return {}
