"""Seeing each operation that torch runs, and where autograd is."""

import functools
import inspect
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch

from stoker._compat import require

# It gets an operator, its arguments and its keyword arguments, and returns the result.
Handler = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]
COMPILER_MODULES = ("torch._dynamo.convert_frame", "torch._inductor", "triton")
# Under a `TorchFunctionMode`, torch drops an argument of each of these functions.
CHANGED_BY_FUNCTION_MODES = {
    "l1_loss": "weight",
    "chain_matmul": "out",
    "dim_order": "ambiguity_check",
}
_UNDECLARED_WRITES = ("running_mean", "running_var")  # BatchNorm's schemas do not declare these.

_eager_lock, _eager_stance, _eager_blocks = threading.Lock(), ExitStack(), list[None]()


def intercepting_operators(handler: Handler) -> AbstractContextManager[Any]:
    """Within the block, `handler` runs each operator, in forward and backward passes."""
    return _dispatch_mode()(handler)


@functools.cache
def _dispatch_mode() -> Any:
    operator = require("torch._ops:OpOverload")

    class Intercepting(require("torch.utils._python_dispatch:TorchDispatchMode")):  # type: ignore[misc]
        supports_higher_order_operators = True

        def __init__(self, handler: Handler) -> None:
            super().__init__()
            self.handler = handler

        def __torch_dispatch__(
            self, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            if not isinstance(func, operator):
                return func(*args, **(kwargs or {}))
            with without_function_modes():
                return self.handler(func, args, kwargs or {})

    return Intercepting


@contextmanager
def without_interception() -> Iterator[None]:
    """Operators run at full speed again. Use it for code that changes no older tensor."""
    with require("torch.utils._python_dispatch:_disable_current_modes")():
        yield


def without_function_modes() -> AbstractContextManager[Any]:
    return require("torch._C:DisableTorchFunction")()


def dropped_arguments(function: Any) -> dict[str, Any]:
    """Within a function mode: the argument of this call that torch has not passed on, if any."""
    name = CHANGED_BY_FUNCTION_MODES.get(getattr(function, "__name__", ""))
    frame = inspect.currentframe() if name and hasattr(function, "__code__") else None
    while frame and frame.f_code is not function.__code__:
        frame = frame.f_back
    return {name: frame.f_locals[name]} if frame and name else {}


def function_modes() -> list[Any]:
    """Those that are active, outermost first."""
    return require("torch.overrides:_get_current_function_mode_stack")()


def set_function_modes(modes: list[Any]) -> None:
    for _ in function_modes():
        require("torch.overrides:_pop_mode")()
    for mode in modes:
        require("torch.overrides:_push_mode")(mode)


def sets_default_device(mode: Any) -> bool:
    """Such a mode must stay the outermost."""
    return isinstance(mode, require("torch.utils._device:DeviceContext"))


@functools.cache
def written_arguments(operator: Any) -> list[tuple[int, str]]:
    """The position and name of each argument that the operator changes in place."""
    return [
        (index, argument.name)
        for index, argument in enumerate(operator._schema.arguments)
        if (argument.alias_info and argument.alias_info.is_write)
        or argument.name in _UNDECLARED_WRITES
    ]


def argument_named(name: str, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Its value in this call, or its default. `None` if the operator has no such argument."""
    for index, argument in enumerate(operator._schema.arguments):
        if argument.name == name:
            return args[index] if index < len(args) else kwargs.get(name, argument.default_value)
    return None


@functools.cache
def allocates_results(operator: Any) -> bool:
    return not any(result.alias_info for result in operator._schema.returns)


@contextmanager
def forcing_eager() -> Iterator[None]:
    """The stance is the whole process's, so the last of overlapping blocks puts it back."""
    with _eager_lock:
        # Without the compiler nothing is compiled, and importing it would take a second.
        if not _eager_blocks and "torch._dynamo" in sys.modules:
            _eager_stance.enter_context(torch.compiler.set_stance("force_eager"))
        _eager_blocks.append(None)
    try:
        yield
    finally:
        with _eager_lock:
            _eager_blocks.pop()
            if not _eager_blocks:
                _eager_stance.close()


def is_compiled_function(function: Any) -> bool:
    """Whether `torch.compile` made it. `torch.compiler.disable` leaves the first mark too."""
    marks = vars(function)
    return "_torchdynamo_orig_callable" in marks and not marks.get("_torchdynamo_disable")


def backward_pass_id() -> int:
    """A number for the backward pass that is running; -1 outside any."""
    return require("torch._C:_current_graph_task_id")()


def running_node() -> Any:
    """The autograd node that is running; `None` outside a backward pass."""
    return require("torch._C:_current_autograd_node")()


def node_number(node: Any = None) -> int:
    """The place of `node` in the order in which nodes were made; by default the newest one's."""
    return require("torch.autograd:_get_sequence_nr")() - 1 if node is None else node._sequence_nr()
