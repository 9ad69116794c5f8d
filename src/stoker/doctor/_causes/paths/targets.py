"""How the targets line up with the inputs: in plain sight, shifted twice, or padding."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from stoker._run.findings import Finding
from stoker.doctor import _reruns as reruns
from stoker.doctor._causes.paths.sequences import real_positions, sequences_of
from stoker.doctor._loss_recorder import WEIGHT_LAYERS
from stoker.doctor._measurements import IGNORE_INDEX
from stoker.doctor._patient import TracedPatient, finding
from stoker.doctor._sampling import tensors_of

_WRONG_OFFSETS: tuple[int, ...] = (0, -1, 2)
_MIN_TARGETS, _MIN_CLASSES, _SURE_MATCH, _FAIR_MATCH, _PADDING_SHARE = 8, 5, 0.9, 0.6, 0.1


def token_targets(patient: TracedPatient) -> Iterator[Finding]:
    """A suspicion comes from the trace. The logits' gradient then shows what is really learned."""
    trace = patient.trace
    if "embedding" not in trace.used_parameters.values() or not _is_suspect(patient):
        return
    reader = _TargetReader()
    reruns.step_under(patient, reader, backward=True)
    is_judged = False
    for tokens in reversed(reader.tokens):  # A decoder's come last.
        if (targets := reader.targets_like(tokens)) is None:
            continue
        if reruns.batch_axis(tokens, reruns.batch_size(patient)):
            tokens, targets = tokens.T, targets.T
        if (tokens == tokens[:1]).all():
            continue  # These are positions.
        if not is_judged and (found := _counted_padding(patient, tokens, targets)):
            yield found
        is_judged = True
        if _match(tokens, targets, 1) > _FAIR_MATCH:
            return
        for offset in _WRONG_OFFSETS:
            if (share := _match(tokens, targets, offset)) > _SURE_MATCH:
                if offset or _can_copy(patient, tokens, targets):
                    yield _misaligned(offset, share)
                return


def _is_suspect(patient: TracedPatient) -> bool:
    trace, size = patient.trace, reruns.batch_size(patient)
    given = [x for x in tensors_of([call.arguments for call in trace.module_calls]) if x.ndim == 2]
    inputs = [x for x in given if not x.is_floating_point() and x.dtype != torch.bool]
    classified = [one for one in trace.comparisons if one.mask is not None]
    if not classified:  # The loss may be written by hand.
        functions = dict(trace.functions)
        return "ctc_loss" not in functions and bool({"log_softmax", "logsumexp"} & functions.keys())
    named = {id(x): key for call in trace.module_calls for key, x in call.arguments[1].items()}
    for one in classified:
        assert one.mask is not None
        if one.target.numel() < 3 * size or one.target.numel() % size:
            continue
        for tokens in inputs:
            axis = reruns.batch_axis(tokens, size)
            targets = one.target.long().masked_fill(~one.mask, IGNORE_INDEX)
            targets = targets.reshape(-1, size).T if axis else targets.reshape(size, -1)
            rows, offsets = tokens.movedim(axis, 0), _WRONG_OFFSETS
            if "mask" in named.get(id(tokens), "") or len(rows) != size:
                continue
            if named.get(id(tokens)) == "labels":
                # An encoder-decoder makes its own input from them, one position later.
                offsets = (1,) if _declared(patient, "is_encoder_decoder") == {True} else ()
            if _counted_padding(patient, rows, targets):
                return True
            if any(_match(rows, targets, offset) > _SURE_MATCH for offset in offsets):
                return True
    return False


def _declared(patient: TracedPatient, *fields: str) -> set[Any]:
    """The values of these fields in the outermost config that a module has."""
    configs = (getattr(module, "config", None) for module in patient.index.module_names)
    config = next((one for one in configs if one is not None), None)
    return {x for field in fields if isinstance(x := getattr(config, field, None), int)}


def _match(tokens: Tensor, targets: Tensor, offset: int) -> float:
    """The share of targets that equal the token so many positions on."""
    tokens, targets = tokens[:, max(offset, 0) :], targets[:, max(-offset, 0) :]
    length = min(tokens.shape[1], targets.shape[1])
    tokens, targets = tokens[:, :length], targets[:, :length]
    is_equal, wanted = (
        (tokens == targets)[targets != IGNORE_INDEX],
        targets[targets != IGNORE_INDEX],
    )
    if len(wanted) < _MIN_TARGETS:
        return 0.0
    # Runs of the commonest target, such as padding, would match at any offset.
    is_equal = is_equal[wanted != wanted.mode().values]
    return float(is_equal.float().mean()) if len(is_equal) >= _MIN_TARGETS else 0.0


def _can_copy(patient: TracedPatient, tokens: Tensor, targets: Tensor) -> bool:
    """An autoencoder is also given its targets, but reads them all before it gives any back."""
    counted = targets != IGNORE_INDEX
    if (counted[:, 1:] & ~counted[:, :-1]).sum() > len(tokens):
        return True  # Scattered targets are those of a masked language model.
    call = patient.trace.module_calls[0]
    found = sequences_of(patient, call)
    if not found or not torch.equal(found.rows, tokens):
        return True  # They are a decoder's input.
    later = found.real & (found.real.cumsum(1) > 1)
    given = (call.arguments, found.arguments_changed_at(later))
    first, second = (found.by_position(reruns.outputs(patient, call, x)[0][1]) for x in given)
    if first is None or second is None:
        return False
    return not reruns.differ(first[found.real & ~later], second[found.real & ~later])


def _misaligned(offset: int, share: float) -> Finding:
    if offset == 2:
        return finding(
            "double-shift",
            f"The targets are shifted twice: {share:.0%} of them are the input two positions on, "
            "so the model learns the token after the next, and generation will skip tokens.",
            "Shift once. Hugging Face's causal models and `LanguageModeling` shift the labels "
            "themselves, and an encoder-decoder shifts them to make its decoder's input.",
            "error",
        )
    return finding(
        "target-leak",
        f"The model is given what it should predict: {share:.0%} of the targets are its input at "
        f"{'the position before' if offset else 'the same position'}. It only has to copy them, "
        "so the loss will look excellent, and generation will fail.",
        "Give a decoder `tokens[:, :-1]`, and compare its output with `tokens[:, 1:]`. For a "
        "masked language model, replace the chosen inputs, and keep a copy as the labels.",
        "error",
    )


def _counted_padding(patient: TracedPatient, tokens: Tensor, targets: Tensor) -> Finding | None:
    counted = targets != IGNORE_INDEX
    if not counted[:, -2:].any() and not counted[:, :2].all():
        return None
    real = real_positions(tokens) if abs(tokens.shape[1] - targets.shape[1]) <= 1 else None
    if real is not None:
        length = min(tokens.shape[1], targets.shape[1])
        pads = targets[:, :length][~real[:, :length] & counted[:, :length]]
    elif (real := real_positions(targets)) is not None and real[:, 0].all():
        # A sorted sequence also ends in a run, so the value has to be a likely one.
        embeddings = (m for m in patient.index.module_names if isinstance(m, nn.Embedding))
        known = {0, *(m.padding_idx for m in embeddings)}
        known |= _declared(patient, "pad_token_id", "eos_token_id")
        pads = targets[~real & counted]
        if not len(pads) or int(pads[0]) not in known or len(targets.unique()) < _MIN_CLASSES:
            return None
    else:
        return None
    total = int(counted.sum())
    # Each row's first pad may be its end token.
    if len(pads) - len(targets) < _PADDING_SHARE * total:
        return None
    if (pads == (value := int(pads.mode().values))).float().mean() < _SURE_MATCH:
        return None
    return finding(
        "padding-in-loss",
        f"Padding counts in the loss: {len(pads)} of this batch's {total} targets are pads, with "
        f"the value {value}. They are easy, so the loss and the accuracy look better than they "
        "are, and the real targets get less of the gradient.",
        "Set the targets to -100 at padded positions, or give the loss `ignore_index`. Keep each "
        "sequence's end token.",
    )


class _TargetReader(TorchFunctionMode):
    """Notes the ids that are embedded, and the class that each of the last logits is pulled to."""

    def __init__(self) -> None:
        super().__init__()
        self.tokens: list[Tensor] = []
        self._layers = 0
        self._targets: Tensor | None = None

    def targets_like(self, tokens: Tensor) -> Tensor | None:
        if (targets := self._targets) is None or targets.numel() != tokens.numel():
            return None
        is_transposed = tokens.shape != targets.shape == tokens.shape[::-1]
        return targets.T if is_transposed else targets.reshape(tokens.shape)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), getattr(func, "__name__", "")
        if name == "embedding" and args[0].ndim == 2:
            self.tokens.append(args[0].clone())
        elif name.startswith(WEIGHT_LAYERS) and isinstance(result, Tensor) and result.requires_grad:
            self._layers = number = self._layers + 1
            axis = 1 if name.startswith("conv") else -1
            result.register_hook(lambda gradient: self._read(number, gradient, axis))
        return result

    def _read(self, number: int, gradient: Tensor | None, axis: int) -> None:
        """Under a softmax, only the target's logit has a negative gradient."""
        if number == self._layers and gradient is not None and gradient.shape[axis] > 1:
            least, targets = gradient.min(axis)
            self._targets = targets.masked_fill(least >= 0, IGNORE_INDEX)
