"""Modules' own tables, their private base classes, and the path that a call takes."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from stoker._compat import COMPILED_CHILD, find


def child_table(module: nn.Module) -> dict[str, Any]:
    """The live table of submodules. A scripted module's tables have no `get`."""
    return module._modules


def parameter_table(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def buffer_table(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def global_hook_tables() -> list[Any]:
    """The tables for hooks on all modules or on all optimizers."""
    tables = (
        find("torch.nn.modules.module:_global_forward_pre_hooks"),
        find("torch.nn.modules.module:_global_forward_hooks"),
        find("torch.nn.modules.module:_global_backward_pre_hooks"),
        find("torch.nn.modules.module:_global_backward_hooks"),
        find("torch.optim.optimizer:_global_optimizer_pre_hooks"),
        find("torch.optim.optimizer:_global_optimizer_post_hooks"),
    )
    return [table for table in tables if table is not None]


class ScriptAttributes:
    """A table of a scripted module's attributes, which live in C++. Lists are read as copies."""

    def __init__(self, module: Any) -> None:
        self._module = module._c
        self._names = [*module._concrete_type.get_attributes()]

    def items(self) -> list[tuple[str, Any]]:
        return [(name, self._module.getattr(name)) for name in self._names]

    def __setitem__(self, name: str, value: Any) -> None:
        self._module.setattr(name, value)


def is_persistent_buffer(module: nn.Module, name: str) -> bool:
    return name not in module._non_persistent_buffers_set


def copy_versions(source: Mapping[str, Any], target: Any) -> None:
    """Give one state dict the other's module versions, without which modules assume old layouts."""
    target._metadata = getattr(source, "_metadata", None)


def is_batch_norm(module: Any) -> bool:
    public = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
    return isinstance(module, find("torch.nn.modules.batchnorm:_BatchNorm") or public)


def is_convolution(module: Any) -> bool:
    public = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose2d, nn.ConvTranspose3d)
    return isinstance(module, find("torch.nn.modules.conv:_ConvNd") or public)


def is_loss_module(module: Any) -> bool:
    if base := find("torch.nn.modules.loss:_Loss"):
        return isinstance(module, base)
    return type(module).__module__ == "torch.nn.modules.loss"


def library_initialiser(model: nn.Module) -> Callable[[nn.Module], None] | None:
    """What a Hugging Face model computes one module's weights and buffers with."""
    return getattr(model, "_init_weights", None)


def is_compile_wrapper(module: nn.Module) -> bool:
    return COMPILED_CHILD in module._modules


def is_compiled(module: nn.Module) -> bool:
    """Whether `torch.compile` made it, or its own `compile` method was called."""
    call = module._compiled_call_impl
    return is_compile_wrapper(module) or getattr(call, "is_compiled", call is not None)


def call_uncompiled(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return module._call_impl(*args, **kwargs)


@contextmanager
def before_each_call(module: nn.Module, action: Callable[[Any, Any], None]) -> Iterator[None]:
    """Unlike a hook, `action(args, kwargs)` is not seen by compiled code or by a fast path."""
    compiled = module._compiled_call_impl
    real = compiled or module._call_impl

    def call(*args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            action(args, kwargs)
        return real(*args, **kwargs)

    vars(call)["is_compiled"] = getattr(compiled, "is_compiled", compiled is not None)
    vars(module)["_compiled_call_impl"] = call
    try:
        yield
    finally:
        if compiled is None:
            del vars(module)["_compiled_call_impl"]
        else:
            vars(module)["_compiled_call_impl"] = compiled
