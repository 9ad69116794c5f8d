"""Keeping a probe from files, the network, other programs, logs and first imports."""

import builtins
import functools
import importlib.util
import inspect
import io
import logging
import os
import shutil
import socket
import sqlite3
import subprocess
import sys
import threading
import traceback
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import torch

from stoker._compat.dispatch import COMPILER_MODULES
from stoker._probing.refusals import ProbeThread, Refusal
from stoker._reachable.kinds import is_foundation, is_utility, package_of

# What these write is caches and pipes of their own, and stopping them halfway would break them.
_MACHINERY: tuple[str, ...] = ("importlib._bootstrap", "_frozen_importlib", *COMPILER_MODULES)
_MACHINERY += ("multiprocessing.", "tempfile", "weakref")
_WRITING_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
# For each replacement whose probe is over: what its owner had under that name, if anything.
_ended: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


@contextmanager
def replaced(
    owner: Any, name: str, thread: ProbeThread, instead: Callable[..., Any]
) -> Iterator[None]:
    """The probe's calls of `owner.name(...)` become `instead(original, ...)`."""
    original, own = getattr(owner, name), vars(owner).get(name)

    @functools.wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        if thread.is_current():
            return instead(original, *args, **kwargs)
        return original(*args, **kwargs)

    setattr(owner, name, call)
    try:
        yield
    finally:
        # Probes in several threads end in any order, and the last one clears up for all.
        _ended[call] = own
        while (top := vars(owner).get(name)) in _ended:
            if (below := _ended[top]) is None:
                with suppress(AttributeError):
                    delattr(owner, name)
            else:
                setattr(owner, name, below)


@contextmanager
def blocking_side_effects(
    thread: ProbeThread, guard_module: Callable[[str], None], *, reads: bool
) -> Iterator[None]:
    """Within the block, each such effect of the probe's thread raises a `Refusal`.

    Args:
        guard_module: gets the name of each Python module that a function imports as it runs.
        reads: the block reads data, which may come from a server, a database or a program.
    """
    with ExitStack() as stack:
        for owner, name, describe in _WRITES + (_THREADS if reads else _CONTACTS):
            stack.enter_context(replaced(owner, name, thread, functools.partial(_call, describe)))
        stack.enter_context(replaced(logging.Logger, "handle", thread, lambda *_, **__: None))
        importing = functools.partial(_import, guard_module)
        stack.enter_context(replaced(builtins, "__import__", thread, importing))
        yield


def _call(describe: Callable[..., Any], original: Any, /, *args: Any, **kwargs: Any) -> Any:
    if (effect := describe(*args, **kwargs)) and _is_the_steps_doing():
        raise Refusal(f"it {effect}, which cannot be undone.")
    return original(*args, **kwargs)


def _import(
    guard_module: Callable[[str], None],
    original: Any,
    name: str,
    globals: Any = None,
    locals: Any = None,
    fromlist: Any = (),
    level: int = 0,
) -> Any:
    """A first import would stay, while what it adds to other modules' registries is undone."""
    if globals and not is_utility(globals.get("__name__")) and _is_the_steps_doing():
        full = importlib.util.resolve_name("." * level + name, globals.get("__package__"))
        top = package_of(full)
        if not is_utility(full) and (top in sys.modules or importlib.util.find_spec(top)):
            if full not in sys.modules:
                raise Refusal(f"it imports `{full}` for the first time, which cannot be undone.")
            guard_module(full)
    return original(name, globals, locals, fromlist, level)


def _is_the_steps_doing() -> bool:
    """Only the frames since Stoker last called out count: the script may be under import."""
    modules = []
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        module = str(frame.f_globals.get("__name__"))
        if package_of(module) == "stoker" and not module.startswith(__package__):
            break
        modules.append(module)
    is_machinery = any(module.startswith(_MACHINERY) for module in modules)
    return not is_machinery and not all(map(is_foundation, modules))


def _describe_open(file: Any, mode: str = "r", *_: Any, **__: Any) -> str | None:
    return f"writes to {str(file)!r}" if set(mode) & set("wax+") and file != os.devnull else None


def _describe_os_open(path: Any, flags: int, *_: Any, **__: Any) -> str | None:
    return _describe_open(path, "w" if flags & _WRITING_FLAGS else "r")


def _describe_save(obj: Any, f: Any, *_: Any, **__: Any) -> str | None:
    return _describe_open(f, "w" if isinstance(f, str | os.PathLike) else "r")


def _describe_mkdir(path: Any, *_: Any, **__: Any) -> str | None:
    """A cache whose folder exists is often taken to be filled."""
    return None if os.path.exists(path) else f"makes the folder {str(path)!r}"


def _describe_thread(_: threading.Thread) -> str | None:
    """A prefetcher would read on after the probe. Pools, loaders and progress bars only wait."""
    frames = traceback.walk_stack(inspect.currentframe())
    modules = (str(frame.f_globals.get("__name__")) for frame, _ in frames)
    starter = next(module for module in modules if module != __name__)
    return None if is_utility(starter) else "starts a thread"


def _always(effect: str) -> Callable[..., str]:
    return lambda *_, **__: effect


_WRITES: list[tuple[Any, str, Callable[..., Any]]] = [
    (builtins, "open", _describe_open),
    (io, "open", _describe_open),
    (os, "open", _describe_os_open),
    (torch, "save", _describe_save),
    *((os, name, _always("moves a file")) for name in ("rename", "replace")),
    *((os, name, _always("deletes a file")) for name in ("remove", "unlink")),
    # From Python 3.12, `rmtree` fails in any thread if `os.rmdir` is replaced while it runs.
    (shutil, "rmtree", _always("deletes a folder")),
    (Path, "rmdir", _always("deletes a folder")),
    *((os, name, _always("links a file")) for name in ("link", "symlink")),
    (os, "mkdir", _describe_mkdir),
    (os, "chdir", _always("changes the working directory")),
]
_THREADS = [(threading.Thread, "start", _describe_thread)]
_CONTACTS: list[tuple[Any, str, Callable[..., Any]]] = [
    *((socket.socket, name, _always("uses the network")) for name in ("connect", "sendto")),
    *((socket.socket, name, _always("uses the network")) for name in ("send", "sendall")),
    (sqlite3, "connect", _always("opens a database")),
    (subprocess.Popen, "__init__", _always("starts a program")),
    (os, "system", _always("starts a program")),
]
