"""A traced pass with its finite check as one compiled function, and the update that follows it."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from stoker._algorithms.updater import Updater
from stoker._algorithms.whole_step.cuda_graph import CudaGraph
from stoker._algorithms.whole_step.indices import CheckedIndices
from stoker._algorithms.whole_step.layouts import GreyscaleLast, repays_transposing, with_strides_of
from stoker._algorithms.whole_step.losses import FloatLabels
from stoker._algorithms.whole_step.tracing import Trace
from stoker._algorithms.whole_step.updates import GroupUpdate
from stoker._compat import compiler
from stoker._diagnostics.deferred import OnHost
from stoker._diagnostics.diagnostic import Diagnostic, Mean
from stoker._text import in_one_line
from stoker._utils import rng, trees
from stoker.evaluation._evaluator import Result

_INDUCTOR_OPTIONS = {
    "fallback_random": True,  # Dropout draws what it would in an eager step.
    "deterministic": True,  # A resume must not get other kernels by timing them.
    "size_asserts": False,  # The guards have seen to that.
    "alignment_asserts": False,
}
# The graph's outputs. The gradients come next, and then what the trace has kept.
_LOSS, _NUMBERS, _SOUND, _UNSOUND, _SCALE, _GRADIENTS = range(6)


class _Rewriting(GreyscaleLast, CheckedIndices, FloatLabels):
    """Runs a trace with all these changes."""


class Program:
    """Unless a step is sound, it changes no tensor.

    A sound step is finite, has some weight, fails no assertion, and has its indices in range.

    Attributes:
        written: the tensors that the forward pass changes in place, such as BatchNorm's.
        failure: the error that the graph has raised, if any.
        gradient_norm: that of the last sound step, before clipping.
    """

    def __init__(
        self, trace: Trace, updates: list[GroupUpdate], updater: Updater, batch: list[Tensor]
    ) -> None:
        self.trace, self._parameters = trace, updater.parameters()
        self.written = [trace.tensors[index] for index in trace.written]
        places = {leaf: _GRADIENTS + index for index, leaf in enumerate(trace.leaves)}
        self._updates = [(each, [places[weight] for weight in each.weights]) for each in updates]
        self._owned = [(weight, places.pop(weight)) for each in updates for weight in each.weights]
        self._foreign = list(places.items())
        self._changed = self.written + [weight for weight, _ in self._owned]
        # Masks and observers hold infinities on purpose.
        self._checked = [t for t in self.written if t.is_floating_point() and t.isfinite().all()]
        self.failure: str | None = None
        self.gradient_norm = 0.0
        self._clip_norm: float | None = None
        self._limit = torch.ones((), dtype=torch.float32, device=updater.forward.device)
        self._inputs = [*trace.tensors, self._limit]
        examples = [tensor.detach() for tensor in (*self._inputs, *batch)]
        with torch.no_grad():
            graph = compiler.trace(self._checked_pass, examples)
        options = _INDUCTOR_OPTIONS | {"layout_optimization": repays_transposing(graph)}
        self._call = compiler.compile_graph(graph, examples, options)
        with self.taking_back(), compiler.raw_operators():
            self._call = _with_own_gradients(self._call, self._outputs(batch), len(trace.leaves))
            if all(tensor.is_cuda for tensor in examples):
                self._call = CudaGraph(self._call, self._inputs, batch)

    def is_current(self) -> bool:
        return all([update.is_current() for update, _ in self._updates])  # noqa: C419

    @contextmanager
    def taking_back(self) -> Iterator[None]:
        """A pass within it, eager or compiled, leaves no trace in any tensor."""
        copies = [tensor.detach().clone() for tensor in self.written]
        gradients = [(leaf, leaf.grad) for leaf, _ in self._foreign]
        for leaf, _ in gradients:
            leaf.grad = None
        try:
            with rng.preserved():
                yield
        finally:
            for tensor, copy in zip(self.written, copies, strict=True):
                tensor.detach().copy_(copy)
            for leaf, gradient in gradients:
                leaf.grad = gradient

    def run_pass(self, batch: list[Tensor]) -> tuple[float, dict[Tensor, Tensor]] | None:
        """The loss and the gradients of the optimizers' parameters; `None` unless it is sound."""
        with compiler.raw_operators():
            outputs = self._outputs(batch)
        if not (outputs and outputs[_SOUND]):
            return None
        return outputs[_LOSS].item(), {weight: outputs[place] for weight, place in self._owned}

    def step(self, batch: list[Tensor], clip_norm: float | None) -> Result | None:
        """Leave all as an eager step would. With `None`, all is as it was before."""
        random_state = rng.torch_state() if self.trace.draws else None
        for parameter in self._parameters:
            parameter.grad = None  # The pass needs the room.
        if clip_norm is not None and clip_norm != self._clip_norm:
            self._clip_norm = clip_norm
            self._limit.fill_(clip_norm)
        with compiler.raw_operators():
            outputs = self._outputs(batch)
            for update, places in self._updates if outputs else ():
                scale = None if clip_norm is None else outputs[_SCALE]
                update.apply([outputs[place] for place in places], scale, outputs[_SOUND:_SCALE])
        # This is the one wait for the device, after all its work has been queued.
        if not (outputs and (numbers := outputs[_NUMBERS].tolist()).pop()):
            rng.restore(random_state or {})
            return None
        self.gradient_norm = numbers.pop()
        compiler.note_writes(self._changed)
        for weight, place in self._owned:
            weight.grad = outputs[place]
        for leaf, place in self._foreign:
            leaf.grad = outputs[place].clone() if leaf.grad is None else leaf.grad + outputs[place]
        if self.trace.kept is not None:
            return self._full_result(outputs)
        pairs = iter(numbers)
        means = dict(zip(self.trace.keys, zip(pairs, pairs, strict=False), strict=False))
        return outputs[_LOSS], OnHost(means), None

    def _outputs(self, batch: list[Tensor]) -> Sequence[Tensor]:
        """Empty after an error, which an eager pass explains better."""
        try:
            return self._call(self._inputs + batch)
        except (RuntimeError, IndexError) as error:
            self.failure = in_one_line(error)
            return ()

    def _full_result(self, outputs: Sequence[Tensor]) -> Result:
        """It is made of copies, because a CUDA graph's next run overwrites its outputs."""
        rest, diagnostic = iter(outputs[_GRADIENTS + len(self.trace.leaves) :]), Diagnostic()
        values, output = trees.map_tensors(lambda _: next(rest).clone(), self.trace.kept)
        for (group, name), leaf in values.items():
            diagnostic.setdefault(group)[name] = Mean(*leaf) if isinstance(leaf, tuple) else leaf
        return outputs[_LOSS].clone(), diagnostic, output

    def _checked_pass(self, *tensors: Tensor) -> list[Tensor]:
        trace, count = self.trace, len(self.trace.tensors)
        old = dict(zip(trace.tensors, tensors, strict=False))
        new = old | {tensor: old[tensor].clone() for tensor in self.written}
        indices = _Rewriting(trace.graph)
        loss, *rest = indices.run(*new.values(), *tensors[count + 1 :])
        numbers, rest = rest[: 2 * len(trace.keys)], rest[2 * len(trace.keys) :]
        # Each output needs memory of its own, and a fused kernel needs its parameter's strides.
        gradients = list(map(with_strides_of, trace.leaves, rest))
        kept = [tensor.clone() for tensor in rest[len(gradients) :]]
        norm = _sum_of_squares([gradients[place - _GRADIENTS] for _, place in self._owned], loss)
        total = loss + norm + _sum_of_squares([new[tensor] for tensor in self._checked], loss)
        is_sound = functools.reduce(
            torch.logical_and, indices.checks, total.isfinite() & (numbers[1] > 0)
        )
        scale = ((norm.sqrt() + 1e-6) / tensors[count]).clamp(min=1.0).float()
        for tensor in self.written:
            old[tensor].copy_(torch.where(is_sound, new[tensor], old[tensor]))
        return [
            loss,
            _vector([*numbers, norm.sqrt(), is_sound]),
            is_sound.float(),
            (~is_sound).float(),
            scale,
            *gradients,
            *kept,
        ]


def _with_own_gradients(
    call: compiler.Compiled, outputs: Sequence[Tensor], count: int
) -> compiler.Compiled:
    """Clipping divides each gradient in place, but an LSTM's kernel gives one for two biases."""
    addresses = [tensor.data_ptr() for tensor in outputs[: _GRADIENTS + count]]
    firsts = {address: place for place, address in reversed(list(enumerate(addresses)))}
    shared = {place for place, address in enumerate(addresses) if firsts[address] != place}
    if not shared:
        return call
    return lambda inputs: [x.clone() if n in shared else x for n, x in enumerate(call(inputs))]


def _sum_of_squares(tensors: list[Tensor], loss: Tensor) -> Tensor:
    wide = (tensor.to(torch.promote_types(tensor.dtype, torch.float32)) for tensor in tensors)
    return sum((tensor.square().sum() for tensor in wide), loss.new_zeros((), dtype=torch.float32))


def _vector(scalars: list[Tensor]) -> Tensor:
    """For `stack`, Inductor would make a view of each element at each step."""
    places = torch.arange(len(scalars), device=scalars[0].device)
    vector = scalars[0].double()
    for place, scalar in enumerate(scalars[1:], 1):
        vector = torch.where(places == place, scalar.double(), vector)
    return vector
