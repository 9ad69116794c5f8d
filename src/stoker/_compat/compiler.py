"""Tracing a function without Dynamo, compiling the graph with Inductor, and torch's own guards."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from stoker._compat import find, require

Compiled = Callable[[list[Tensor]], Sequence[Tensor]]  # It empties the list that it is given.


def trace(function: Callable[..., Any], inputs: Sequence[Tensor]) -> GraphModule:
    """The operators that a call runs, on tensors without values. Others become its attributes."""
    make_fx = require("torch.fx.experimental.proxy_tensor:make_fx")
    with _as_compiling(), _trusting_masks(), torch.autograd.set_multithreading_enabled(False):
        return make_fx(function, tracing_mode="fake", _allow_non_fake_inputs=True)(*inputs)


def _as_compiling() -> AbstractContextManager[None]:
    """Libraries then leave out their shortcuts that depend on a tensor's values."""
    return (find("torch.compiler:_compile_session_context") or _with_compiling_flag)()


@contextmanager
def _with_compiling_flag() -> Iterator[None]:
    """For torch 2.11, which has only this flag. Torch 2.16 has only the context."""
    before, torch.compiler._is_compiling_flag = torch.compiler._is_compiling_flag, True
    try:
        yield
    finally:
        torch.compiler._is_compiling_flag = before


@contextmanager
def _trusting_masks() -> Iterator[None]:
    """torch's transformers read a mask to see if it is causal. Applying it gives the same."""
    module: Any = torch.nn.modules.transformer
    before = module._detect_is_causal_mask
    module._detect_is_causal_mask = lambda mask, is_causal=None, size=None: is_causal is True
    try:
        yield
    finally:
        module._detect_is_causal_mask = before


def assert_in_graph(condition: Tensor) -> None:
    require("torch:_assert_async")(condition)


def reads_values(error: BaseException) -> bool:
    """Whether tracing failed because Python code needed a tensor's values."""
    names = {kind.__name__ for kind in type(error).__mro__}
    return bool(names & {"DataDependentOutputException", "GuardOnDataDependentSymNode"})


def compile_graph(graph: GraphModule, inputs: list[Tensor], options: dict[str, Any]) -> Compiled:
    """Inductor's own function, without the wrappers that take as long as a tiny model's step.

    It checks nothing, and must run within `raw_operators`.
    """
    inner, made = require("torch._inductor.compile_fx:compile_fx_inner"), []

    def keep(lowered: GraphModule, examples: Any, **keywords: Any) -> Any:
        made.append((len(examples), inner(lowered, examples, **keywords)))
        return made[-1][1]

    known = require("torch._inductor:list_options")()
    patches = {name: value for name, value in options.items() if name in known}
    # Inductor uses its cache of graphs only in a context that has a shape environment.
    shapes = require("torch.fx.experimental.symbolic_shapes:ShapeEnv")()
    fakes = require("torch._subclasses:FakeTensorMode")(
        allow_non_fake_inputs=True, shape_env=shapes, static_shapes=True
    )
    with (
        torch.no_grad(),
        require("torch._guards:tracing")(require("torch._guards:TracingContext")(fakes)),
        require("torch._functorch.config:patch")(enable_autograd_cache=False),
    ):
        compile_fx = require("torch._inductor.compile_fx:compile_fx")
        compile_fx(graph, inputs, inner_compile=keep, config_patches=patches, ignore_shape_env=True)
    ((count, compiled),) = made
    if count != len(inputs):
        raise ValueError("some of its tensors share memory")
    function, device = compiled.current_callable, inputs[0].device.type
    is_casting = torch.is_autocast_enabled(device)  # The graph has its casts already.
    return torch.autocast(device, enabled=False)(function) if is_casting else function


def raw_operators() -> AbstractContextManager[Any]:
    """Operators within it skip autograd. It is entered without the Python of `no_grad`."""
    return require("torch._C:_AutoDispatchBelowAutograd")()


def missing_compiler() -> bool:
    """Whether Inductor lacks the C++ compiler that its kernels for the CPU need."""
    try:
        require("torch._inductor.cpp_builder:get_cpp_compiler")()
    except (RuntimeError, OSError):
        return True
    return False


def tensor_guard(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """Given them again, it says if each has the same type, device, layout and `requires_grad`."""
    guards = require("torch._C._dynamo.guards:TensorGuards")
    return guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def settings_guard() -> Callable[[], bool]:
    """It says if grad mode, autocast, the number of threads and the like are as they are now."""
    return require("torch._C._dynamo.guards:GlobalStateGuard")().check


def note_writes(tensors: Sequence[Tensor]) -> None:
    """Raise their write counts, as an operation in place does."""
    torch._C._increment_version(tensors)


def realized(tensor: Tensor) -> Tensor:
    """Within a graph: Inductor stores it, and does not work it out again wherever it is used."""
    return require("torch._inductor.inductor_prims:force_stride_order")(tensor, tensor.stride())
