"""Running a model once more, eagerly and on this process alone, so that it leaves no trace."""

import functools
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack

from stoker._basics import processes, randomness, trees
from stoker._history.errors import InvalidStateError

_UNDECLARED = ("running_mean", "running_var")  # BatchNorm's kernels write to them all the same


@contextmanager
def rehearsing(root: nn.Module) -> Iterator[None]:
    """Afterwards, tensors, generators and the attributes of `root`'s modules are as they were."""
    with ExitStack() as stack:
        stack.enter_context(randomness.preserved())
        stack.enter_context(processes.alone())
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        # A real step could pick up casts of the weights that were cached without their gradients.
        stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.set_autocast_cache_enabled(False)
        for module in root.modules():
            _lend_attributes(module, stack)
            if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
                vars(module)["forward"] = module.module
            elif isinstance(module, nn.SyncBatchNorm):
                plain = nn.modules.batchnorm._BatchNorm.forward
                vars(module)["forward"] = functools.partial(plain, module)
        evaluator = getattr(root, "evaluator", None)
        if hasattr(evaluator, "__dict__"):
            _lend_attributes(evaluator, stack)
        for tensor in filter(is_dense, (*root.parameters(), *root.buffers())):
            stack.callback(_point_back, tensor, tensor.data)
        journal = _Journal(stack.enter_context(ExitStack()))
        with journal:
            yield


def is_rehearsing() -> bool:
    return any(isinstance(mode, _Journal) for mode in _get_current_dispatch_mode_stack())


def is_dense(value: Any) -> bool:
    """Whether it is a tensor with ordinary storage."""
    return (
        type(value) in (Tensor, nn.Parameter)
        and value.layout == torch.strided
        and not value.is_nested
    )


def written_by(operation: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    """The tensors that an operation changes in place."""
    targets = [
        args[index] if index < len(args) else kwargs.get(argument.name)
        for index, argument in enumerate(operation._schema.arguments)
        if (argument.alias_info and argument.alias_info.is_write) or argument.name in _UNDECLARED
    ]
    return list(filter(is_dense, trees.leaves(targets)))


def _lend_attributes(owner: Any, stack: ExitStack) -> None:
    attributes = vars(owner)
    stack.callback(attributes.update, dict(attributes))
    stack.callback(attributes.clear)
    attributes.update({k: v.copy() for k, v in attributes.items() if type(v) in (list, dict)})


def _point_back(tensor: Tensor, data: Tensor) -> None:
    """Undo `tensor.data = ...`, which is no operation that the journal could see."""
    if (tensor.data_ptr(), tensor.shape) != (data.data_ptr(), data.shape):
        tensor.data = data


class _Journal(TorchDispatchMode):
    """Notes how to undo each write to an older tensor, and each draw from a private generator."""

    supports_higher_order_operators = True

    def __init__(self, undo: ExitStack) -> None:
        super().__init__()
        self._undo = undo
        self._new: weakref.WeakSet[Any] = weakref.WeakSet()

    def __torch_dispatch__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if not isinstance(func, torch._ops.OpOverload):
            return func(*args, **kwargs)
        if "c10d" in func.namespace:
            raise InvalidStateError(f"it calls {func}, which one process cannot repeat alone")
        for generator in (*args, *kwargs.values()):
            if isinstance(generator, torch.Generator):
                self._undo.callback(generator.set_state, generator.get_state())
        for tensor in written_by(func, args, kwargs):
            if tensor.untyped_storage() not in self._new:
                self._undo.callback(tensor.data.copy_, tensor.detach().clone())
        result = func(*args, **kwargs)
        if not any(returned.alias_info for returned in func._schema.returns):
            self._new.update(t.untyped_storage() for t in trees.leaves(result) if is_dense(t))
        return result
