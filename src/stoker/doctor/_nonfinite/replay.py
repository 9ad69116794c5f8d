"""Running a failed step again, and finding the examples that make it fail."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from stoker._algorithms.backward import Probe
from stoker._algorithms.nonfinite import all_finite
from stoker._algorithms.optimizers import gradients_of
from stoker._algorithms.updater import Updater
from stoker._compat.dispatch import intercepting_operators
from stoker._compat.tensors import stored_values
from stoker._probing.sandbox import Sandbox
from stoker._utils import rng, trees
from stoker._utils.devices import is_dense, tensor_norms
from stoker._utils.modules import plain_name
from stoker.doctor._nonfinite.places import Place, Places
from stoker.doctor._nonfinite.tracing import Kind, NanTracer, Origin, is_bad
from stoker.doctor._saved_batches import named_parts
from stoker.evaluation._parts import cut

_MAX_TRIALS = 48


@dataclass
class Fault:
    """What was not finite in the end, and where that began.

    Attributes:
        name: the buffer or parameter that the symptom is in.
        origin: `None` if no operation's result shows it.
        examples: the positions in the batch of those that cause it, out of `size`.
        complete: whether all examples were looked at.
    """

    symptom: Literal["loss", "buffer", "gradient", "norm"]
    origin: Origin | None
    name: str | None = None
    examples: list[int] = dataclasses.field(default_factory=list)
    size: int = 0
    complete: bool = True

    def signature(self) -> tuple[Any, ...]:
        return (self.origin.name, self.origin.place) if self.origin else (self.symptom, self.name)


def investigate(updater: Updater, batch: Any, random_state: Any) -> Fault | None:
    """The first fault of the step, whose micro-batches are replayed in their order."""
    if updater.context.is_padding:
        return None
    replay = _Replay(updater, random_state)
    pieces, weights = updater.forward.eager().micro_batches(batch)
    faults = replay.faults(pieces, weights)
    first = next(filter(None, faults), None)
    if first is None:
        return None
    examples, offset = [], 0
    for piece, fault in zip(pieces, faults, strict=True):
        if fault and fault.signature() == first.signature():
            examples += [offset + index for index in replay.culprits(piece, fault)]
        offset += trees.count_examples(piece)
    return dataclasses.replace(first, examples=examples, size=offset, complete=replay.complete)


class _Replay:
    """Runs micro-batches again in a sandbox, from the failed step's random state."""

    def __init__(self, updater: Updater, random_state: Any) -> None:
        self._updater, self._random_state = updater, random_state or {}
        self._forward = updater.forward.eager().unsplit()
        self._pipeline, self._model = self._forward.pipeline, self._forward.pipeline.model
        self._places = Places(self._model)
        self._scale = updater.scaler.get_scale() if updater.scaler else 1.0
        self._trials = 0
        self.complete = True

    def faults(self, pieces: list[Any], weights: list[float]) -> list[Fault | None]:
        with Sandbox(self._pipeline, *self._updater.parameters()).run(), torch.enable_grad():
            rng.restore(self._random_state)
            return [
                self._fault_of(piece, weight and weight / sum(weights))
                for piece, weight in zip(pieces, weights, strict=True)
            ]

    def culprits(self, piece: Any, fault: Fault) -> list[int]:
        """Read off the tensor where its layout is plain, and else found by halving the batch."""
        size, origin = trees.count_examples(piece), fault.origin
        if origin and origin.is_mask:
            return self._search(piece, fault)
        if origin and origin.kind not in ("operation", "batch"):
            return []
        by_row = origin is not None and origin.shape[:1] == (size,)
        if origin and by_row and (origin.kind == "batch" or size not in origin.shape[1:]):
            return origin.rows
        return self._search(piece, fault) or (origin.rows if origin and by_row else [])

    def _search(self, piece: Any, fault: Fault) -> list[int]:
        if trees.count_examples(piece) == 1:
            return [0]
        found: list[int] = []
        try:
            halves, weights = cut(self._pipeline, piece, 2)
            offset = 0
            if len(halves) < 2:
                return []
            for half, weight in zip(halves, weights, strict=True):
                if self._trials >= _MAX_TRIALS:
                    self.complete = False
                    break
                self._trials += 1
                again = self.faults([half], [weight])[0]
                if again and again.signature() == fault.signature():
                    found += [offset + index for index in self._search(half, fault)]
                offset += trees.count_examples(half)
        except Exception:  # Not every batch can be split, nor every model run on one example.
            self.complete = False
        return found

    def _fault_of(self, piece: Any, share: float) -> Fault | None:
        # Copies have storage of their own, by which the tracer tells them apart.
        piece = trees.map_tensors(Tensor.clone, trees.move(piece, self._forward.device))
        sound = {name for name, buffer in self._named("buffers") if not is_bad(buffer)}
        tracer = NanTracer(self._places, self._given(piece))
        if not share:  # The step leaves out a part of weight zero, whose loss may be NaN.
            self._forward(piece)
            return None
        probe = Probe(self._scale, share, dry_run=True)
        with self._updater.probing(self._forward, probe), intercepting_operators(tracer.run):
            loss = self._updater.compute_gradients(piece)[0]
        if is_bad(loss):
            return Fault("loss", tracer.origin_of(loss, Place()))
        for name, buffer in self._named("buffers"):
            if name in sound and is_bad(buffer):
                origin = tracer.origin_of(buffer, Place())
                is_traced = origin.kind in ("operation", "batch")
                return Fault("buffer", origin if is_traced else None, name)
        return self._backward_fault(tracer)

    def _backward_fault(self, tracer: NanTracer) -> Fault | None:
        names = {parameter: name for name, parameter in self._named("parameters")}
        gradients = gradients_of(self._updater.optimizer).items()
        named = [(names.get(parameter), stored_values(grad)) for parameter, grad in gradients]
        bad = [(tracer.origin_of(x, Place()), name) for name, x in named[::-1] if is_bad(x)]
        if bad:
            origin, name = min(bad, key=lambda pair: pair[0].order)
            return Fault("gradient", origin, name)
        norms = tensor_norms([gradient for _, gradient in named])
        if not all_finite(norms):
            peaks = [
                gradient.abs().max().item() if gradient.numel() else 0 for _, gradient in named
            ]
            return Fault("norm", None, named[peaks.index(max(peaks))][0])
        return None

    def _given(self, piece: Any) -> Iterator[tuple[Kind, str, Any]]:
        for name, part in named_parts(piece):
            yield "batch", name, part
        for name, parameter in self._named("parameters"):
            yield "parameter", name, parameter
        for name, buffer in self._named("buffers"):
            yield "buffer", name, buffer

    def _named(self, what: str) -> list[tuple[str, Tensor]]:
        named = getattr(self._model, f"named_{what}")()
        return [(plain_name(self._model, name), x) for name, x in named if is_dense(x)]
