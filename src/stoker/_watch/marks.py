"""What a watched run notes of itself, so that it can continue when the user's own resume does."""

import base64
from collections.abc import Mapping
from typing import Any

import safetensors.torch
from torch import Tensor, nn
from torch.optim import Optimizer

from stoker._algorithms.base import Algorithm
from stoker._algorithms.optimizers import parameters_of
from stoker._checkpoint.codec import Encoder, decode
from stoker._errors import warn
from stoker._loop.early_checks import WATCH_ENTRY
from stoker._loop.extension import TrainingExtension
from stoker._run.reader import RunReader
from stoker._run.writer import RunWriter
from stoker._utils import trees
from stoker._utils.devices import is_dense

_KEPT_MARKS = 8
_SAMPLED_TENSORS, _SAMPLED_VALUES = 6, 256
_MOST_STATE_BYTES = 2**20


class Marks:
    """A mark has a step, a digest of the weights there, and the extensions' states.

    Steps are marked where the user is likely to save a checkpoint: at `flush`, and at an epoch's
    or the run's end. The history keeps the newest few.

    Attributes:
        counts_steps: whether the optimizer's own count was the run's step when last compared.
        has_checkpoint: whether `flush` has said that the user saves checkpoints.
    """

    def __init__(self, reader: RunReader, algorithm: Algorithm) -> None:
        self._reader = reader
        self._optimizers = list(algorithm.find_parts(Optimizer).values())
        stored = reader.entry(WATCH_ENTRY, {})
        self.counts_steps: bool = stored.get("counts_steps", False)
        self.has_checkpoint: bool = stored.get("has_checkpoint", False)
        self._marks: list[dict[str, Any]] = stored.get("marks", [])
        self._first_weights: str | None = stored.get("first_weights")

    def optimizer_count(self, *, wait: bool = True) -> int | None:
        """How many updates the first optimizer has made, if it counts them as Adam does."""
        states = (state for state in self._optimizers[0].state.values() if isinstance(state, dict))
        count = next((state["step"] for state in states if "step" in state), None)
        is_ready = is_dense(count) and count.numel() == 1 and (wait or count.is_cpu)  # type: ignore[union-attr]
        return int(count) if is_ready or isinstance(count, int | float) else None  # type: ignore[arg-type]

    def step_of_weights(self) -> int | None:
        """The one marked step at which the weights were as they are now, and not as at first."""
        digest = self._digest()
        steps = [mark["step"] for mark in self._marks if mark["weights"] == digest]
        return steps[0] if len(steps) == 1 and digest != self._first_weights else None

    def has_other_weights(self, step: int) -> bool:
        marks = (mark for mark in self._marks if mark["step"] == step)
        return any(mark["weights"] != self._digest() for mark in marks)

    def has_mark(self, step: int) -> bool:
        return any(mark["step"] == step for mark in self._marks)

    def rewind(self, writer: RunWriter, step: int) -> None:
        self._marks = [mark for mark in self._marks if 0 < mark["step"] <= step]
        if not self._marks:
            self._first_weights = self._digest()
        self.note_count(writer, wait=True)

    def note_count(self, writer: RunWriter, *, wait: bool) -> None:
        if (count := self.optimizer_count(wait=wait)) is not None:
            self.counts_steps = count == writer.progress.step
        entry = {"counts_steps": self.counts_steps, "first_weights": self._first_weights}
        entry |= {"has_checkpoint": self.has_checkpoint}
        writer.set_entry(WATCH_ENTRY, entry | {"marks": self._marks})

    def add(self, writer: RunWriter, extensions: Mapping[str, TrainingExtension]) -> None:
        step = writer.progress.step
        others = [mark for mark in self._marks if mark["step"] != step][1 - _KEPT_MARKS :]
        slot = min(set(range(_KEPT_MARKS)) - {mark["slot"] for mark in others})
        self._marks = [*others, {"step": step, "slot": slot, "weights": self._digest()}]
        packed = {name: state for name, each in extensions.items() if (state := _packed(each))}
        writer.set_entry(f"{WATCH_ENTRY}/{slot}", {"step": step, "states": packed})
        self.note_count(writer, wait=True)

    def restore(self, extensions: Mapping[str, TrainingExtension]) -> None:
        """Give the extensions their states at the newest mark."""
        if not self._marks:
            return
        mark = self._marks[-1]
        stored = self._reader.entry(f"{WATCH_ENTRY}/{mark['slot']}", {})
        # A kill can come between the commits of the two entries.
        states = stored["states"] if stored.get("step") == mark["step"] else {}
        for name in filter(states.__contains__, extensions):
            if isinstance(state := states[name], str):
                warn(f"{name} starts afresh, because watch could not keep its state. {state}")
            else:
                tensors = safetensors.torch.load(base64.b64decode(state["tensors"]))
                extensions[name].load_state_dict(decode(state["state"], tensors))

    def _digest(self) -> str | None:
        trained = [p for each in self._optimizers for p in parameters_of(each) if p.requires_grad]
        dense = [p for p in trained if is_dense(p) and not nn.parameter.is_lazy(p)]
        samples = [_sample(parameter) for parameter in dense[:: 1 + len(dense) // _SAMPLED_TENSORS]]
        return str(trees.fingerprint(samples)) if samples else None


def _sample(parameter: Tensor) -> Tensor:
    values = parameter.detach().reshape(-1)
    return values[:: 1 + len(values) // _SAMPLED_VALUES].cpu()


def _packed(extension: TrainingExtension) -> dict[str, Any] | str | None:
    """Its state as JSON data, or why that cannot be; `None` if it has none."""
    encoder = Encoder()
    try:
        if not (encoded := encoder.encode(extension.state_dict(), "its state")):
            return None
    except Exception as error:  # That matters only to a resume, which will say so.
        return f"{type(error).__name__}: {error}"
    if sum(tensor.nbytes for tensor in encoder.tensors.values()) > _MOST_STATE_BYTES:
        return "It is over 1 MB: save its state_dict in your own checkpoint."
    tensors = {name: t.to("cpu", copy=True).contiguous() for name, t in encoder.tensors.items()}
    return {"state": encoded, "tensors": base64.b64encode(safetensors.torch.save(tensors)).decode()}
