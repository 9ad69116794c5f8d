"""A traced pass and its update as one compiled function."""

import json
import os
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from stoker._algorithms.updater import Updater
from stoker._algorithms.whole_step import updates
from stoker._algorithms.whole_step.cuda_graph import CudaGraph
from stoker._algorithms.whole_step.tracing import Trace
from stoker._compat import compiler
from stoker._diagnostics.deferred import OnHost
from stoker._diagnostics.diagnostic import Diagnostic, Mean
from stoker._utils import rng, trees
from stoker.evaluation._evaluator import Result

_INDUCTOR_OPTIONS = {
    "fallback_random": True,  # Dropout draws what it would in an eager step.
    "deterministic": True,  # A resume must not get another kernel by timing them.
    "size_asserts": False,  # The guards have seen to that.
    "alignment_asserts": False,
} | json.loads(os.environ.get("OPTS", "{}"))


class Slot(NamedTuple):
    """A parameter that the step updates, with its place among the gradients and the groups."""

    weight: Tensor
    gradient: int
    group: int
    state: dict[str, Tensor]


def slots_of(trace: Trace, updater: Updater) -> list[Slot] | None:
    """`None` if an optimizer has yet to make the state of one."""
    positions, slots = {leaf: index for index, leaf in enumerate(trace.leaves)}, []
    groups = [(each, group) for each in updater.optimizers for group in each.param_groups]
    for index, (optimizer, group) in enumerate(groups):
        names = updates.rule_of(group).state
        for weight in filter(positions.__contains__, group["params"]):
            own = optimizer.state.get(weight, {})
            if not all(isinstance(own.get(name), Tensor) for name in names):
                return None
            if "step" in names:  # As with a fused optimizer, it is counted on the device.
                own["step"] = own["step"].to(weight.device)
            slots.append(Slot(weight, positions[weight], index, {n: own[n] for n in names}))
    return slots


class Program:
    """One call is one step. Unless all is finite, it changes no tensor.

    Attributes:
        written: the tensors that the forward pass changes in place, such as BatchNorm's.
    """

    def __init__(
        self, trace: Trace, slots: list[Slot], updater: Updater, batch: list[Tensor]
    ) -> None:
        self.trace, self.slots, device = trace, slots, updater.forward.device
        self.clips = updater.clip_norm is not None
        self.settings = updates.Settings(updater.optimizer.param_groups, device)
        self.written = [trace.tensors[index] for index in trace.written]
        own = [tensor for slot in slots for tensor in (slot.weight, *slot.state.values())]
        self._changed = list(dict.fromkeys([*self.written, *own]))
        self._inputs = [*dict.fromkeys([*trace.tensors, *own]), self.settings.table]
        # Masks and observers hold infinities on purpose.
        self._checked = [t for t in self.written if t.is_floating_point() and t.isfinite().all()]
        trained = {slot.weight for slot in slots}
        self._owned = [(slot.weight, 2 + slot.gradient) for slot in slots]
        self._foreign = [(x, 2 + i) for i, x in enumerate(trace.leaves) if x not in trained]
        self._parameters = updater.parameters()
        examples = [tensor.detach() for tensor in (*self._inputs, *batch)]
        with torch.no_grad():
            graph = compiler.trace(self._step, examples)
        self._call = compiler.compile_graph(graph, examples, _INDUCTOR_OPTIONS)
        if device.type == "cuda" and all(tensor.is_cuda for tensor in examples):
            self._call = CudaGraph(self._call, self._inputs, batch)

    def call(self, batch: list[Tensor]) -> tuple[list[float], Sequence[Tensor]] | None:
        """The step's numbers and all its outputs; `None` if it is not finite, or has no weight."""
        for parameter in self._parameters:
            parameter.grad = None  # The pass needs the room.
        if compiler.is_profiling():
            with torch.profiler.record_function("stoker.compiled_step"):
                outputs = self._call(self._inputs + batch)
        else:
            outputs = self._call(self._inputs + batch)
        numbers = outputs[1].tolist()  # This is the one wait for the device, after all its work.
        return (numbers, outputs) if numbers.pop() else None

    def step(self, batch: list[Tensor]) -> Result | None:
        """Leave all as an eager step would. With `None`, all is as it was before."""
        random_state = rng.torch_state() if self.trace.draws else {}
        if (done := self.call(batch)) is None:
            rng.restore(random_state)
            return None
        numbers, outputs = done
        compiler.note_writes(self._changed)
        for weight, index in self._owned:
            weight.grad = outputs[index]
        for leaf, index in self._foreign:
            leaf.grad = outputs[index].clone() if leaf.grad is None else leaf.grad + outputs[index]
        if self.trace.kept is None:
            pairs = iter(numbers)
            means = dict(zip(self.trace.keys, zip(pairs, pairs, strict=False), strict=False))
            return outputs[0], OnHost(means), None
        rest, diagnostic = iter(outputs[2 + len(self.trace.leaves) :]), Diagnostic()
        # A CUDA graph's next run would overwrite them.
        values, output = trees.map_tensors(lambda _: next(rest).clone(), self.trace.kept)
        for (group, name), leaf in values.items():
            diagnostic.setdefault(group)[name] = Mean(*leaf) if isinstance(leaf, tuple) else leaf
        return outputs[0].clone(), diagnostic, output

    def _step(self, *tensors: Tensor) -> list[Tensor]:
        trace, count = self.trace, len(self._inputs)
        old = dict(zip(self._inputs, tensors, strict=False))
        new = old | {tensor: old[tensor].clone() for tensor in self.written}
        loss, numbers, *rest = trace.graph(*map(new.get, trace.tensors), *tensors[count:])
        for index, leaf in enumerate(trace.leaves):
            rest[index] = _laid_out_like(leaf, rest[index])
        applies, clip_norm, settings = self.settings.split(tensors[count - 1])
        norm = _sum_of_squares([rest[slot.gradient] for slot in self.slots], loss).sqrt()
        total = loss + norm + _sum_of_squares([new[tensor] for tensor in self._checked], loss)
        is_sound = _once(total.isfinite() & (numbers[1] > 0))
        is_applied = _once(is_sound & (applies > 0))
        factor = _once((clip_norm.float() / (norm + 1e-6)).clamp(max=1.0))
        for slot in self.slots:
            if self.clips:
                rest[slot.gradient] = rest[slot.gradient] * factor
            new[slot.weight], state = updates.updated(
                self.settings.rules[slot.group],
                settings[slot.group],
                new[slot.weight],
                rest[slot.gradient],
                {name: old[tensor] for name, tensor in slot.state.items()},
                _once,
            )
            new |= {tensor: state[name] for name, tensor in slot.state.items()}
        # The outputs may be views of what is about to be written.
        kept = [tensor.clone() for tensor in rest[len(trace.leaves) :]]
        for tensor in self._changed:
            old[tensor].copy_(torch.where(is_applied, new[tensor], old[tensor]))
        numbers = torch.cat([numbers, is_sound.double().view(1)])
        return [loss, numbers, *rest[: len(trace.leaves)], *kept]


def _sum_of_squares(tensors: list[Tensor], loss: Tensor) -> Tensor:
    wide = (tensor.to(torch.promote_types(tensor.dtype, torch.float32)) for tensor in tensors)
    return sum((tensor.square().sum() for tensor in wide), loss.new_zeros((), dtype=torch.float32))


def _laid_out_like(leaf: Tensor, gradient: Tensor) -> Tensor:
    """Autograd gives `.grad` its parameter's strides, on which fused optimizers count."""
    if gradient.stride() == leaf.stride() or not leaf.numel():
        return gradient
    return gradient.new_empty_strided(leaf.shape, leaf.stride()).copy_(gradient)


def _once(scalar: Tensor) -> Tensor:
    return compiler.realized(scalar)
