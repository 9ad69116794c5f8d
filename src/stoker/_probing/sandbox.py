"""The one way to run a model on the side: for the doctor, tuning, NaN replays and monitors."""

import contextvars
import functools
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from stoker._compat.dispatch import (
    allocates_results,
    forcing_eager,
    intercepting_operators,
    without_function_modes,
    without_interception,
    written_arguments,
)
from stoker._parallel import ranks
from stoker._parallel.base import bypassing
from stoker._probing.refusals import Refusal
from stoker._probing.shards import require_whole
from stoker._probing.side_effects import replaced
from stoker._probing.state_guard import StateGuard
from stoker._utils import rng, trees
from stoker._utils.devices import is_dense, storage_address, view_identity

_WRAPPERS = (DistributedDataParallel, nn.DataParallel)
_active = contextvars.ContextVar("stoker_sandbox", default=False)


def in_sandbox() -> bool:
    return _active.get()


class Sandbox:
    """Runs blocks on this rank alone. Each starts from the state that `roots` have now.

    Attributes:
        guard: what was found from the roots. `options` are its arguments.
    """

    def __init__(self, *roots: Any, **options: bool) -> None:
        self.guard = StateGuard(*roots, **options)

    @contextmanager
    def run(self, *, seed: int | None = None, timed: bool = False) -> Iterator[None]:
        """A block that starts without gradients, and whose effects are undone.

        It raises `UncheckableError` in place of an effect that could not be undone.

        Args:
            timed: run at full speed, compiled code too. Writes are then not seen coming, so all
                tensors but the parameters are copied first, and those are the caller's to keep.
        """
        require_whole(self.guard.modules)
        with ExitStack() as stack:
            stack.callback(_active.reset, _active.set(True))
            stack.enter_context(ranks.local_only())
            # A refusal may skip the line that would have turned gradients on again.
            stack.callback(torch.set_grad_enabled, torch.is_grad_enabled())
            thread = stack.enter_context(self.guard.protecting())
            modules = self.guard.modules
            stack.enter_context(bypassing(m for m in modules if isinstance(m, _WRAPPERS)))
            for module in modules:
                if isinstance(module, nn.SyncBatchNorm):  # The guard takes this away again.
                    vars(module)["forward"] = functools.partial(nn.BatchNorm1d.forward, module)  # type: ignore[arg-type]
            if seed is not None:
                rng.reseed(seed)
            if timed:
                self.guard.copy_all_but_parameters()
            else:
                stack.enter_context(forcing_eager())
                # A real step could pick up casts of the weights that were cached without gradients.
                stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
                torch.set_autocast_cache_enabled(False)
                recorder = WriteRecorder(stack.enter_context(ExitStack()), self.guard)
                stack.enter_context(replaced(Tensor, "numpy", thread, recorder.share))
                stack.enter_context(intercepting_operators(recorder.run))
            yield


class WriteRecorder:
    """Records how to undo each write to an older tensor, and each draw from a given generator."""

    def __init__(self, undo: ExitStack, guard: StateGuard) -> None:
        self._undo, self._guard = undo, guard
        self._new: weakref.WeakSet[Any] = weakref.WeakSet()
        self._saved: set[Any] = set()

    def run(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if "c10d" in operator.namespace:
            raise Refusal(f"it talks to other processes ({operator}).")
        for value in (*args, *kwargs.values()):
            if type(value) is torch.Generator:
                self._undo.callback(value.set_state, value.get_state())
        for tensor in written_by(operator, args, kwargs):
            self._save(tensor)
        result = operator(*args, **kwargs)
        if allocates_results(operator):
            # Some operators give back an argument's memory without declaring that.
            self._new.update(_storages(result) - _storages([args, kwargs]))
        return result

    def share(self, numpy: Any, tensor: Tensor, **options: Any) -> Any:
        """NumPy's writes to a tensor's memory cannot be seen coming."""
        with without_interception(), without_function_modes():
            self._save(tensor)
        return numpy(tensor, **options)

    def _save(self, tensor: Tensor) -> None:
        if not _has_storage(tensor):
            if self._guard.holds(tensor):
                raise Refusal("it writes to a sparse or wrapped tensor, which cannot be restored.")
            return
        if tensor.untyped_storage() in self._new:
            return
        # The tensor itself is part of the key, because a write such as `resize_` changes its shape.
        if (key := (id(tensor), view_identity(tensor))) in self._saved:
            return
        self._saved.add(key)
        self._undo.callback(_point_back, tensor, alias := tensor.data)
        values = view_identity(tensor)
        if values not in self._saved and not self._guard.saved.has_values(tensor):
            self._saved.add(values)
            self._undo.callback(_put_back, alias, alias.clone())


def _has_storage(value: Any) -> bool:
    """An empty tensor has no address yet, but may be resized."""
    if not isinstance(value, Tensor) or value.layout != torch.strided or value.is_nested:
        return False
    return bool(storage_address(value)) or (is_dense(value) and not value.numel())


def _storages(tree: Any) -> set[Any]:
    return {leaf.untyped_storage() for leaf in trees.leaves(tree) if _has_storage(leaf)}


def _put_back(alias: Tensor, values: Tensor) -> None:
    with torch.inference_mode(alias.is_inference()):
        alias.copy_(values)


def _point_back(tensor: Tensor, alias: Tensor) -> None:
    if view_identity(tensor) != view_identity(alias):
        tensor.data = alias


def written_by(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    """The tensors that a call of an operator changes in place."""
    return [
        leaf
        for index, name in written_arguments(operator)
        for leaf in trees.leaves(args[index] if index < len(args) else kwargs.get(name))
        if isinstance(leaf, Tensor)
    ]
