"""Modules' modes, and their state under plain names, whatever wraps them."""

import itertools
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from stoker._compat import COMPILED_CHILD
from stoker._compat.modules import child_table, copy_versions, is_compile_wrapper
from stoker._utils.shards import laid_out_like


@contextmanager
def evaluating(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Eval mode and no gradients; afterwards each submodule has its own mode again."""
    roots = list(modules)
    modes = [(module, module.training) for root in roots for module in root.modules()]
    try:
        for root in roots:
            root.eval()
        with torch.no_grad():
            yield
    finally:
        # Parents come first. `train` is called because some modules do more in it than set a flag.
        for module, mode in modes:
            if module.training != mode:
                module.train(mode)
        for module, mode in modes:
            module.training = mode


def _wrapped_child(module: nn.Module) -> str | None:
    if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return "module"
    return COMPILED_CHILD if is_compile_wrapper(module) else None


def unwrap(module: nn.Module) -> nn.Module:
    while child := _wrapped_child(module):
        module = module.get_submodule(child)
    return module


def plain_name(root: nn.Module, name: str) -> str:
    """A dotted name within `root`, without the parts that compile and DDP wrappers add."""
    module: nn.Module | None = root
    kept = []
    for part in name.split("."):
        if module is None or part != _wrapped_child(module):
            kept.append(part)
        children = {} if module is None else child_table(module)
        module = children[part] if part in children else None  # noqa: SIM401
    return ".".join(kept)


def module_types(root: nn.Module) -> dict[str, str]:
    """The class of each submodule, by its plain name."""
    named = root.named_modules()
    return {plain_name(root, name): type(unwrap(module)).__name__ for name, module in named}


def plain_state_dict(module: nn.Module) -> dict[str, Any]:
    return {plain_name(module, name): value for name, value in module.state_dict().items()}


def load_plain_state_dict(module: nn.Module, state: Mapping[str, Any]) -> None:
    own = module.state_dict()
    wrapped_names = {plain_name(module, name): name for name in own}
    wrapped = OrderedDict((wrapped_names.get(name, name), value) for name, value in state.items())
    for name in filter(wrapped.__contains__, own):
        wrapped[name] = laid_out_like(wrapped[name], own[name])
    copy_versions(own, wrapped)
    module.load_state_dict(wrapped)


def fewest_examples(modules: Iterable[nn.Module]) -> int:
    """How small a slice of a batch may be: `BatchNorm1d` cannot train on one example."""
    norms = (nn.BatchNorm1d, nn.LazyBatchNorm1d)
    has_norm = any(isinstance(part, norms) for module in modules for part in module.modules())
    return 2 if has_norm else 1


def parameters_and_buffers(modules: Iterable[nn.Module]) -> list[Tensor]:
    own = (itertools.chain(module.parameters(), module.buffers()) for module in modules)
    return list(dict.fromkeys(itertools.chain.from_iterable(own)))


def has_lazy_tensors(module: nn.Module) -> bool:
    return any(map(nn.parameter.is_lazy, parameters_and_buffers([module])))
