"""What takes the place of an object during a probe, if the object could not be restored."""

import contextvars
import copy
import functools
import io
import operator
import pickle
import types
from collections.abc import Callable
from contextlib import ExitStack
from multiprocessing import sharedctypes
from typing import Any

import numpy as np

from stoker._probing.refusals import ProbeThread, Refusal
from stoker._reachable.kinds import is_a, package_of

CACHED_FUNCTION = type(functools.cache(len))
LARGEST_COPY = 2**26  # This is in bytes.
_READERS = ("keys", "index", "count", "shape", "dtype")
Operation = Callable[..., Any]


class StandIn:
    """Passes each use on: the probe's to `use(operation, *args)`, others' to the real object."""

    __slots__ = ("__weakref__", "_parts")

    def __init__(self, real: Any, thread: ProbeThread, use: Callable[..., Any]) -> None:
        object.__setattr__(self, "_parts", (real, thread, use))


def _forwarding(operation: Operation) -> Operation:
    def method(self: StandIn, *args: Any, **kwargs: Any) -> Any:
        real, thread, use = object.__getattribute__(self, "_parts")
        if operation is getattr and args == ("__class__",):  # So `isinstance` is no use of it.
            return type(real)
        if thread.is_current():
            return use(operation, *args, **kwargs)
        return operation(real, *args, **kwargs)

    return method


def _bind(target: Any, instance: Any, owner: Any = None) -> Any:
    bind = getattr(type(target), "__get__", None)
    return bind(target, instance, owner) if bind else target


def _reflected(operation: Operation) -> Operation:
    return lambda target, other: operation(other, target)


_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or")
_OPERATORS = ("getitem", "setitem", "delitem", "contains", "call", "index", "neg", "eq", "ne")
_OPERATORS += ("lt", "le", "gt", "ge", *_ARITHMETIC, *(f"i{name}" for name in _ARITHMETIC))  # type: ignore[assignment]
_BUILTINS = (setattr, delattr, len, iter, next, reversed, bool, int, float, str, repr, format, hash)
_OPERATIONS: dict[str, Any] = {
    **{name: getattr(operator, f"__{name}__") for name in _OPERATORS},
    **{f"r{name}": _reflected(getattr(operator, f"__{name}__")) for name in _ARITHMETIC},
    **{function.__name__: function for function in _BUILTINS},
    "getattribute": getattr,
    "get": _bind,
    "enter": lambda target: target.__enter__(),
    "exit": lambda target, *error: target.__exit__(*error),
}
for _name, _operation in _OPERATIONS.items():
    setattr(StandIn, f"__{_name}__", _forwarding(_operation))


def cheap_copy(value: Any) -> Any:
    """A copy that shares no state with it, if that takes next to no time. Else `None`."""
    kind = type(value)
    if kind is CACHED_FUNCTION:  # It starts empty, because its entries cannot be read.
        return functools.lru_cache(**value.cache_parameters())(value.__wrapped__)
    if kind in (staticmethod, classmethod) and type(value.__func__) is CACHED_FUNCTION:
        return kind(cheap_copy(value.__func__))
    if kind is contextvars.ContextVar:
        try:
            return contextvars.ContextVar(value.name, default=value.get())  # noqa: B039
        except LookupError:
            return contextvars.ContextVar(value.name)
    if is_a(value, sharedctypes.SynchronizedBase):
        shared = value.get_obj()
        return sharedctypes.synchronized(type(shared).from_buffer_copy(shared), value.get_lock())
    if package_of(kind.__module__) == "pandas" and hasattr(kind, "iloc"):
        return copy.copy(value)
    return None


def noting_use(stand_in: StandIn, note: Callable[[], None]) -> StandIn:
    real, thread, use = object.__getattribute__(stand_in, "_parts")

    def noted(*args: Any, **kwargs: Any) -> Any:
        note()
        return use(*args, **kwargs)

    return StandIn(real, thread, noted)


def copying_on_use(
    real: Any, name: str, thread: ProbeThread, is_shared: Callable[[Any], bool]
) -> StandIn:
    """Its first use makes a copy, which has the objects that `is_shared` in common with `real`."""

    @functools.cache
    def own_copy() -> Any:
        try:
            return _deep_copy(real, is_shared)
        except Exception:
            raise Refusal(f"it uses {name}, which cannot be copied or restored.") from None

    return StandIn(real, thread, lambda use, *args, **kwargs: use(own_copy(), *args, **kwargs))


def guarding_on_use(
    real: Any, thread: ProbeThread, guard_item: Callable[[Any], None], guard_all: Callable[[], None]
) -> StandIn:
    """For a long container. Reading an item guards only that; any other use guards them all."""
    adds_keys = hasattr(type(real), "__missing__")

    def read(operation: Operation, *args: Any) -> Any:
        guard_item(item := operation(*args))
        return item

    def use(operation: Operation, *args: Any, **kwargs: Any) -> Any:
        name = args[0] if operation is getattr else None
        if operation is iter:
            return (read(lambda x: x, item) for item in real)
        if name == "get":
            return functools.partial(read, real.get)
        # A `defaultdict` writes as it looks up a new key.
        if operation is operator.getitem and not (adds_keys and args[0] not in real):
            return read(operation, real, *args)
        is_harmless = name is not None and (name in _READERS or not hasattr(real, name))
        if not is_harmless and operation not in (len, bool, operator.contains):
            guard_all()
        return operation(real, *args, **kwargs)

    return StandIn(real, thread, use)


def releasing(lock: Any, thread: ProbeThread, cleanup: ExitStack) -> StandIn:
    """A refusal may come between `acquire` and `release`, so `cleanup` frees what is still held."""
    held = 0

    def acquire(*args: Any, **kwargs: Any) -> bool:
        nonlocal held
        if (is_acquired := lock.acquire(*args, **kwargs)) and thread.is_current():
            held += 1
        return is_acquired

    def release() -> None:
        nonlocal held
        lock.release()
        held -= 1

    def release_all() -> None:
        while held > 0:
            release()

    def use(operation: Operation, *args: Any, **kwargs: Any) -> Any:
        if operation is getattr and args[0] in ("acquire", "release"):
            return acquire if args[0] == "acquire" else release
        return operation(lock, *args, **kwargs)

    cleanup.callback(release_all)
    return StandIn(lock, thread, use)


def read_only_view(array: Any, thread: ProbeThread) -> Any:
    """Other threads, such as one that fills a replay buffer, still write to the array's items."""
    view: Any = array.view(_ReadOnlyView)
    view.flags.writeable, view.shared = False, (array, thread)
    return view


class _ReadOnlyView(np.ndarray):
    shared: Any = None  # Arrays that are derived from the view have this class too.

    def __getitem__(self, index: Any) -> Any:
        return self._target()[index]

    def __setitem__(self, index: Any, value: Any) -> None:
        self._target()[index] = value

    def _target(self) -> Any:
        is_for_other = self.shared and not self.shared[1].is_current()
        return self.shared[0] if is_for_other else self.view(np.ndarray)


class _BoundedBuffer(io.BytesIO):
    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > LARGEST_COPY:
            raise OverflowError
        return super().write(data)


def _deep_copy(value: Any, is_shared: Callable[[Any], bool]) -> Any:
    """Unlike `copy.deepcopy`, it has a limit, and fails on a closure instead of sharing it."""
    shared: list[Any] = []

    class Writer(pickle.Pickler):
        def persistent_id(self, part: Any) -> int | None:
            if part is value or not is_shared(part):
                return None
            shared.append(part)
            return len(shared) - 1

    class Reader(pickle.Unpickler):
        def persistent_load(self, index: int) -> Any:
            return shared[index]

    if is_a(value, types.FunctionType):  # Pickle would give the function itself back.
        raise TypeError
    buffer = _BoundedBuffer()
    Writer(buffer, pickle.HIGHEST_PROTOCOL).dump(value)
    buffer.seek(0)
    return Reader(buffer).load()
