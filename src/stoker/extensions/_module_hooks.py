"""Which modules can be given hooks without a change to what they compute, and their names."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from stoker._algorithms.base import Algorithm, compiled_pipelines
from stoker._compat.modules import is_compiled
from stoker._utils.modules import plain_name, unwrap


def layer_names(model: nn.Module) -> dict[nn.Module, str]:
    """Wrappers and plain containers are left out."""
    return {
        module: plain_name(model, name) or "model"
        for name, module in model.named_modules()
        if unwrap(module) is module
        and not isinstance(module, nn.Sequential | torch.jit.ScriptModule)
        and "parametrizations" not in name.split(".")
    }


def opaque_modules(algorithm: Algorithm) -> dict[nn.Module, nn.Module]:
    """Each module that must not get hooks, with the eager one that it stands for."""
    opaque: dict[nn.Module, nn.Module] = dict(compiled_pipelines(algorithm))
    inside = {part for eager in opaque.values() for part in eager.modules()}
    return opaque | {module: module for module in _opaque(algorithm.model) if module not in inside}


def _opaque(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost modules that would compute in another way with hooks inside them."""
    has_fast_path = isinstance(module, nn.TransformerEncoderLayer) and not module.training
    if is_compiled(module) or has_fast_path:
        yield module
    else:
        for child in module.children():
            yield from _opaque(child)


class Unsaved:
    """A hook that does not stop `torch.save(model)`, which a watched loop may call at any time."""

    def __init__(self, hook: Callable[..., None]) -> None:
        self._hook = hook

    def __call__(self, *args: Any) -> None:
        self._hook(*args)

    def __reduce__(self) -> tuple[Any, ...]:
        # This builtin takes any arguments and does nothing, so the copy does not need Stoker.
        return getattr, (0, "__init__")
