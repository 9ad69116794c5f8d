"""Watching one step from inside: every module that is called, and every torch function."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from stoker._algorithms.batch_group import batches_in
from stoker._algorithms.optimizers import parameters_of
from stoker._algorithms.updater import Updater
from stoker._compat.dispatch import without_function_modes
from stoker._compat.modules import is_loss_module
from stoker._probing.refusals import UncheckableError
from stoker._probing.state_guard import StateGuard
from stoker._probing.survey import Survey
from stoker._utils import trees
from stoker.doctor import _measurements, _trace
from stoker.doctor._loss_recorder import (
    RECURRENT,
    WEIGHT_LAYERS,
    LossRecorder,
    dropout_setting,
    operands_of,
)
from stoker.doctor._model_index import ModelIndex
from stoker.doctor._module_names import layer_of
from stoker.evaluation import Pipeline

_VIEWS: tuple[str, ...] = ("View", "Reshape", "Unsafe", "Squeeze", "Unsqueeze", "Transpose")
_VIEWS += ("TBack", "Permute", "Clone", "Slice", "Select", "IndexBack", "Expand", "ToCopy", "Alias")
_DIFFERENCES = ("sub", "__sub__", "__rsub__", "subtract")
_WANTS_LOGITS = ("cross_entropy", "binary_cross_entropy_with_logits", "log_softmax", "log_sigmoid")
_MAX_MODULE_CALLS = 3


class StepTracer(TorchFunctionMode):
    """Fills a `Trace`. It keeps no activation, so a traced step needs no more memory."""

    def __init__(self, survey: Survey, index: ModelIndex, *, backward: bool) -> None:
        super().__init__()
        self._survey = survey
        self.trace = _trace.Trace()
        self.backward = backward
        self._index = index
        self._stack: list[str] = []
        self._squashers: dict[Any, tuple[str, str | None]] = {}
        self._widened: set[torch.Size] = set()
        self._last_layer: tuple[str, int, int] | None = None  # Its name, units and their axis.

    @contextlib.contextmanager
    def attached(self) -> Iterator[None]:
        entering, leaving = _Hook(self._enter), _Hook(self._leave)
        with contextlib.ExitStack() as stack:
            for module in self._index.module_names:
                if not (isinstance(module, torch.jit.ScriptModule) or is_loss_module(module)):
                    enter = module.register_forward_pre_hook
                    stack.enter_context(enter(entering, prepend=True, with_kwargs=True))
                    stack.enter_context(module.register_forward_hook(leaving, always_call=True))
            optimized = {p for each in self._survey.optimizers for p in parameters_of(each)}
            names = self._index.parameter_names
            recorder = LossRecorder(self.trace.graph, names, optimized, self._stack)
            reporting = _Hook(lambda _, __, result: recorder.note_diagnostics(result[1]))
            for module in self._survey.modules if self.backward else ():
                if type(module) is Pipeline:
                    stack.enter_context(module.register_forward_hook(reporting))
            with self, recorder:
                yield
        self._squashers.clear()

    def note_update(self, optimizer: Optimizer) -> None:
        """Read the gradients that `optimizer` would now apply."""
        if not self.backward:
            return
        trace, names = self.trace, self._index.parameter_names
        with without_function_modes():
            leaves = (*names, *trace.unregistered)
            trace.with_gradient.update(leaf for leaf in leaves if leaf.grad is not None)
            for parameter in parameters_of(optimizer):
                if parameter.grad is not None:
                    trace.with_gradient.add(parameter)
                name = names.get(parameter)
                if name and parameter.requires_grad and not trace.gradients.get(name):
                    trace.gradients[name] = _measurements.measure_gradient(parameter)
            if None in trace.gradients.values():  # A real update is about to part the copies.
                for leaf in {*names, *trace.with_gradient} - trace.fingerprints.keys():
                    trace.fingerprints[leaf] = _measurements.fingerprint(leaf)

    def note_pending_update(self, updater: Updater) -> None:
        assert updater.pending is not None
        if not batches_in(updater.pending.batch):
            raise UncheckableError("the batch is None.")
        self.note_update(updater.optimizer)
        with without_function_modes():
            self.trace.losses.append(updater.pending.loss.item())

    def _enter(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        name, calls = self._index.module_names.get(module, ""), self.trace.module_calls
        modes = self.trace.training_modes
        modes[name] = modes.get(name, False) or module.training
        is_new = all(call.module is not module for call in calls)
        if not self._stack and self.backward and is_new and len(calls) < _MAX_MODULE_CALLS:
            with without_function_modes():
                arguments = trees.map_tensors(copied, (args, kwargs))
                calls.append(_trace.ModuleCall(name, module, arguments))
        self._stack.append(name)

    def _leave(self, *_: Any) -> None:
        del self._stack[-1:]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name == "backward" and not self.backward:
            return None
        note_result = self._note_call(name, args, kwargs)
        result = func(*args, **kwargs)
        if note_result:
            note_result(result)
        return result

    def _note_call(self, name: str, args: Any, kwargs: Any) -> Callable[[Any], None] | None:
        """Return what to call with the function's result."""
        if name in ("__get__", "__set__", "backward"):
            return None
        place = self._stack[-1] if self._stack else None
        self.trace.functions.append(_trace.FunctionCall(name, place))
        tensors = operands_of(args, kwargs)
        weighted = self._note_leaves(tensors, name, place)
        if len(tensors) > 1:
            self._note_pair(name, tensors[0], tensors[1], kwargs, place)
        if name in (*_WANTS_LOGITS, "nll_loss", "binary_cross_entropy") and tensors:
            self._note_squashing(name, tensors[0], place)
        elif name.rstrip("_") in _measurements.LIVE_RANGES and place is not None:
            self._note_activation(name.rstrip("_"), tensors[0])
        elif "dropout" in name or name == "scaled_dot_product_attention":
            self._note_dropout(name, args, kwargs, place)
        return functools.partial(self._note_result, name, tensors, place, weighted)

    def _note_leaves(self, tensors: list[Tensor], function: str, place: str | None) -> str | None:
        """Return the name of the first weight matrix among the tensors."""
        matrix, unregistered = None, self.trace.unregistered
        for tensor in tensors:
            if name := self._index.parameter_names.get(tensor):
                self.trace.used_parameters.setdefault(name, function)
                matrix = matrix or (name if tensor.ndim > 1 else None)
            elif tensor.is_leaf and tensor.requires_grad and tensor not in unregistered:
                unregistered[tensor] = place
                if not self._survey.holds(tensor):
                    self.trace.created_in_step.add(tensor)
                if isinstance(self._survey, StateGuard):  # A real step keeps its gradients.
                    self._survey.adopt(tensor)
        return matrix

    def _note_pair(
        self, name: str, first: Tensor, second: Tensor, kwargs: dict[str, Any], place: str | None
    ) -> None:
        is_loss = name in _measurements.LOSSES
        by_hand = name in _DIFFERENCES or (name in ("mul", "__mul__") and place is None)
        if not is_loss and not (by_hand and first.requires_grad != second.requires_grad):
            return
        prediction, target = (first, second) if is_loss or first.requires_grad else (second, first)
        shapes = prediction.shape, target.shape
        if name not in _measurements.CLASS_LOSSES and is_outer(*shapes):
            # Pairwise losses widen an operand on purpose. A target may be widened by mistake.
            meant = shapes[0] in self._widened or (shapes[1] in self._widened and target.ndim > 2)
            if is_loss or not (meant or prediction.ndim == target.ndim or place is not None):
                self.trace.broadcasts.append(_trace.Broadcast(name, *shapes))
        subtracts = name in _DIFFERENCES and place is None and shapes[0] == shapes[1]
        if (is_loss and prediction.requires_grad and not target.requires_grad) or subtracts:
            with torch.autocast(prediction.device.type, enabled=False):
                found = _measurements.compare(name, prediction, target, kwargs)
            self.trace.comparisons.append(found)
            if found.problem and _would_abort(found):
                raise UncheckableError("the targets are not valid, so the step cannot run.")

    def _note_squashing(self, name: str, scores: Tensor, place: str | None) -> None:
        node = _source(scores.grad_fn)
        if node not in self._squashers:
            return
        kind, where = self._squashers[node]
        found = self.trace.double_activations
        if name == "binary_cross_entropy":  # It wants one sigmoid, but not two.
            if inner := self._squashers.get(_source(node.next_functions[0][0])):
                found.append(_trace.DoubleActivation(*inner, f"a second {kind}"))
        elif kind == "softmax" or name in _measurements.LOSSES or place is None:
            found.append(_trace.DoubleActivation(kind, where, f"`{name}`"))

    def _note_activation(self, name: str, inputs: Tensor) -> None:
        if self._last_layer and inputs.ndim > 1 and inputs.numel() and inputs.is_floating_point():
            (layer, units, axis), self._last_layer = self._last_layer, None
            if inputs.shape[axis] == units:
                live, samples = _measurements.count_live(name, inputs, axis)
                depth = len(self.trace.layers)
                self.trace.activations.append(_trace.Activation(layer, name, live, samples, depth))

    def _note_dropout(self, name: str, args: Any, kwargs: Any, place: str | None) -> None:
        if "dropout" in name:
            rate, on = dropout_setting(args, kwargs)
        else:
            rate, on = kwargs.get("dropout_p", args[4] if len(args) > 4 else 0), True
        if rate:
            self.trace.dropouts.append(_trace.Dropout(place, bool(on)))

    def _note_result(
        self, name: str, inputs: list[Tensor], place: str | None, weight: str | None, result: Any
    ) -> None:
        output = result[0] if type(result) is tuple and result else result
        if not isinstance(output, Tensor):
            return
        if name in ("softmax", "sigmoid") and output.grad_fn:
            self._squashers[output.grad_fn] = (name, place)
        elif name in ("unsqueeze", "__getitem__") and place is None:
            if inputs and output.ndim > inputs[0].ndim:
                self._widened.add(output.shape)
        elif name.startswith(WEIGHT_LAYERS) and (weight or name in ("linear", *RECURRENT)):
            signal = inputs[1] if name == "addmm" else inputs[0]
            layer = layer_of(weight) if weight else place or ""
            sizes = map(_measurements.rms, (signal, output)) if self.backward else (0.0, 0.0)
            self.trace.layers.append(_trace.Layer(layer, name, *sizes))
            axis = 1 if name.startswith("conv") else -1
            self._last_layer = (layer, output.shape[axis], axis) if output.ndim > 1 else None


class _Hook:
    """A step may copy its model, hooks and all. A copy of this one does nothing."""

    def __init__(self, call: Callable[..., None] | None = None) -> None:
        self._call = call

    def __call__(self, *args: Any) -> None:
        if self._call:
            self._call(*args)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Hook, ()


def _would_abort(comparison: _trace.Comparison) -> bool:
    """On a GPU, a target out of range ends the process's use of the device."""
    return (comparison.problem or "").startswith("run from") and (
        comparison.mask is not None or comparison.function == "binary_cross_entropy"
    )


def copied(tensor: Tensor) -> Tensor:
    return tensor.detach().clone()


def _source(node: Any) -> Any:
    """The autograd node that made a value, past those that only rearrange it."""
    while node is not None and node.name().startswith(_VIEWS):
        node = node.next_functions[0][0]
    return node


def is_outer(first: torch.Size, second: torch.Size) -> bool:
    """Whether two shapes hold the same elements, yet would pair each with all the others."""
    if [n for n in first if n != 1] != [n for n in second if n != 1]:
        return False
    pairs = list(zip(reversed(first), reversed(second), strict=False))
    return all(a == b or 1 in (a, b) for a, b in pairs) and any(a != b for a, b in pairs)
