"""Noting which call gave each tensor, while the user's code runs."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from stoker._compat.dispatch import (
    dropped_arguments,
    function_modes,
    set_function_modes,
    sets_default_device,
    without_function_modes,
)
from stoker._compat.tensors import base_of, write_count
from stoker._utils import rng, trees
from stoker._utils.modules import unwrap
from stoker._watch.patches import LoopThread, intercepting
from stoker._watch.recording.operations import (
    Call,
    Fetch,
    Input,
    Operation,
    Origin,
    first_of,
    given_by,
    name_of,
    tensors_in,
)

PLACEHOLDER = torch.empty(0)
_DRAWS = re.compile("rand|dropout|normal|bernoulli|multinomial|uniform|gumbel|poisson|exponential_")
_ACCESSORS = {"__get__": getattr, "__set__": setattr}  # A sandbox cannot copy a descriptor.
_LARGEST_COPY = 64 * 2**20  # This is in bytes. A larger tensor is no batch, and is only pointed to.
# So many bytes may be held since a backward pass: when a batch comes, and at any call.
_MOST_HELD_AT_FETCH, _MOST_HELD = 128 * 2**20, 512 * 2**20
_OPERATION_BYTES = 2**15  # Most of that is a module call's random state.


class CallRecorder(TorchFunctionMode):
    """It changes no result. A failure of its own ends the recording, and never the user's step.

    Args:
        on_backward: it is called after each backward pass, with the loss and where that came from.
        trained: the optimizers' tensors, which need not be parameters.

    Attributes:
        error: its own failure, if any.
        failed: the latest call that raised, after the id of its error.
        is_scaled: a `GradScaler` has scaled a loss.
    """

    def __init__(
        self, on_backward: Callable[[Any, Origin | None], None], trained: Iterable[Tensor]
    ) -> None:
        super().__init__()
        self._on_backward, self._trained = on_backward, set(map(id, trained))
        self._origins, self._unscaled = WeakIdKeyDictionary(), WeakIdKeyDictionary()
        self._thread, self._is_paused = LoopThread(), False
        accelerator = torch.accelerator.current_accelerator()
        self._device_types = ["cpu", *([accelerator.type] if accelerator else [])]
        self.error: Exception | None = None
        self.failed: tuple[int, Operation] | None = None
        self.is_scaled = False
        self._held = 0

    @contextmanager
    def recording(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.callback(self._origins.clear)
            stack.enter_context(intercepting(nn.Module, "__call__", self._call_module))
            stack.enter_context(intercepting(torch.autograd, "backward", self._backward))
            stack.enter_context(intercepting(torch.amp.GradScaler, "scale", self._scale))
            # The user's own modes may begin and end at any time, so this one lies beneath them.
            set_function_modes(sorted([self, *function_modes()], key=self._depth))
            stack.callback(
                lambda: set_function_modes([x for x in function_modes() if x is not self])
            )
            yield

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Without a function mode, fast paths and compiled code run as they usually do."""
        was_paused, self._is_paused = self._is_paused, True
        if is_innermost := function_modes()[-1:] == [self]:
            self.__exit__(None, None, None)
        try:
            yield
        finally:
            if is_innermost:
                self.__enter__()
            self._is_paused = was_paused

    def note_fetch(self, loader: Any, batch: Any) -> None:
        with self._quietly():
            self._hold_at_most(_MOST_HELD_AT_FETCH)
            fetch = Fetch(loader, trees.map_tensors(self._copied, batch))
            for index, tensor in enumerate(tensors_in(batch)):
                self._origins[tensor] = Origin(fetch, index)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling():
            return func(*args, **(kwargs or {}))
        kwargs = dropped_arguments(func) | (kwargs or {})
        if self._is_paused or name_of(func) == "backward" or not self._thread.is_current():
            return func(*args, **kwargs)
        if accessor := _ACCESSORS.get(name_of(func)):
            tensor, *value = args
            by_name = (tensor, func.__self__.__name__, *value)
            return self._run(accessor, lambda *_: func(*args), by_name, {})
        return self._run(func, func, args, kwargs)

    def _depth(self, mode: Any) -> int:
        return 0 if sets_default_device(mode) else 1 if mode is self else 2

    def _call_module(self, original: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        inner = unwrap(module)
        # Under DDP, Lightning swaps its step in as `forward` for this one call.
        if self._is_paused or ("forward" in vars(inner) and hasattr(inner, "training_step")):
            return original(module, *args, **kwargs)
        with self.paused():
            return self._run(module, lambda *a, **k: original(module, *a, **k), args, kwargs)

    def _scale(self, original: Any, scaler: Any, outputs: Any) -> Any:
        with self.paused():
            scaled = original(scaler, outputs)
        if isinstance(outputs, Tensor) and scaled is not outputs and outputs in self._origins:
            self._origins[scaled], self.is_scaled = self._origins[outputs], True
            self._unscaled[scaled] = outputs.detach()
        return scaled

    def _backward(self, original: Any, tensors: Any, *args: Any, **kwargs: Any) -> Any:
        if self._is_paused:
            return original(tensors, *args, **kwargs)
        with self.paused():
            original(tensors, *args, **kwargs)
            loss, *others = trees.leaves(tensors)
            is_one = isinstance(loss, Tensor) and not others
            origin = self._origins.get(loss) if is_one else None
            # What the model computed before is a constant to the next step, as its weights move.
            for tensor, (source, _) in list(self._origins.items()):
                is_spent = isinstance(source, Operation) and source.uses_module
                if is_spent and not tensor.requires_grad:
                    del self._origins[tensor]
            self._held = 0
            self._on_backward(self._unscaled.pop(loss, loss) if is_one else None, origin)
        return None

    def _run(self, function: Any, run: Any, args: Any, kwargs: Any) -> Any:
        operation, tensors = None, list[Tensor]()
        with self._quietly():
            if not self.error:
                self._hold_at_most(_MOST_HELD)
                operation, tensors = self._describe(function, args, kwargs)
            written = write_count(tensors[0]) if tensors else 0
        try:
            result = run(*args, **kwargs)
        except Exception as error:
            self.failed = (id(error), operation) if operation else None
            raise
        if operation:
            with self._quietly():
                self._note_results(operation, given_by(function, args, result))
                if tensors and write_count(tensors[0]) != written:
                    self._note_write(tensors[0])
        return result

    def _describe(self, function: Any, args: Any, kwargs: Any) -> tuple[Operation, list[Tensor]]:
        self._held += _OPERATION_BYTES
        tensors: list[Tensor] = []
        arguments = trees.map_tensors(lambda x: tensors.append(x) or PLACEHOLDER, (args, kwargs))  # type: ignore[func-returns-value]
        is_module, name = isinstance(function, nn.Module), name_of(function)
        starts_graph = torch.is_grad_enabled() and (
            is_module
            or name in ("requires_grad_", "setattr")
            or any(tensor.requires_grad for tensor in tensors)
        )
        inputs = [self._as_input(tensor, keeps_value=starts_graph) for tensor in tensors]
        sources = [each.origin.source for each in inputs if each.origin]
        earlier = [source for source in sources if isinstance(source, Operation)]
        fetches = frozenset(source for source in sources if isinstance(source, Fetch))
        on = filter(torch.is_autocast_enabled, self._device_types)
        call = Call(
            function,
            arguments,
            torch.is_grad_enabled(),
            {kind: torch.get_autocast_dtype(kind) for kind in on},
            rng.capture() if is_module else rng.torch_state() if _DRAWS.search(name) else None,
        )
        uses_module = is_module or any(each.uses_module for each in earlier)
        fetches = fetches.union(*(each.fetches for each in earlier))
        return Operation(call, inputs, fetches, uses_module), tensors

    def _as_input(self, tensor: Tensor, *, keeps_value: bool) -> Input:
        origin, has_graph = self._origins.get(tensor), tensor.grad_fn is not None
        if isinstance(tensor, nn.Parameter) or id(tensor) in self._trained:
            return Input(None, tensor, False)
        # A custom autograd function gives its result a graph after the recorded calls made it.
        if has_graph and origin and isinstance(origin.source, Operation):
            origin = origin if origin.source.had_graph[origin.index] else None
        if keeps_value and not tensor.requires_grad:
            return Input(origin, self._copied(tensor), False)
        return Input(origin, None if origin or has_graph else tensor, has_graph)

    def _note_results(self, operation: Operation, given: list[Tensor]) -> None:
        operation.had_graph = [tensor.grad_fn is not None for tensor in given]
        if len(given) == 1 and not given[0].ndim and not given[0].requires_grad:
            operation.scalar = given[0].clone()
        for index, tensor in enumerate(given):
            self._origins[tensor] = Origin(operation, index)

    def _note_write(self, view: Tensor) -> None:
        if (base := base_of(view)) is not None and base in self._origins:
            operation, _ = self._describe(first_of, (base, view), {})
            # If the write gave the base its graph, `_describe` took that for a custom function's.
            operation.inputs[0] = operation.inputs[0]._replace(origin=self._origins[base])
            self._note_results(operation, [base])

    @contextmanager
    def _quietly(self) -> Iterator[None]:
        try:
            with without_function_modes():
                yield
        except Exception as error:
            self.error = self.error or error.with_traceback(None)

    def _copied(self, tensor: Tensor) -> Tensor:
        size = tensor.numel() * tensor.itemsize
        self._held += size
        return tensor.detach().clone() if size <= _LARGEST_COPY else tensor

    def _hold_at_most(self, limit: int) -> None:
        """A running total, or a list of predictions, would hold each batch of a validation."""
        if self._held > limit:
            self._held = 0
            for tensor in [each for each in self._origins if not each.requires_grad]:
                del self._origins[tensor]
