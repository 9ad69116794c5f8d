"""Whether the batches use the special tokens and the mask as the model's config says."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from stoker._run.findings import Finding
from stoker.doctor._causes.conventions.models import LibraryModel, library_model
from stoker.doctor._causes.paths.sequences import real_positions
from stoker.doctor._measurements import IGNORE_INDEX
from stoker.doctor._patient import TracedPatient, finding
from stoker.doctor._sampling import tensors_of

_BATCHES, _MIN_SEQUENCES, _MIN_EMPTY, _EMPTY_SHARE = 8, 8, 3, 0.05
_SPECIAL = ("pad_token_id", "bos_token_id", "eos_token_id")


def end_token(patient: TracedPatient) -> Finding | None:
    """`generate` stops at the end token, which the model gives only if it has been a target."""
    model = library_model(patient)
    if not model or not model.can_generate:
        return None
    classes = getattr(model.output_layer, "out_features", 0)
    stated = (model.for_generation("eos_token_id"), model.setting("eos_token_id"))
    ids = {n for x in stated for n in (x if isinstance(x, list | tuple) else [x]) if n is not None}
    if not (ends := sorted(n for n in ids if n < classes)):
        return None

    def has_end(tokens: Tensor) -> Tensor:
        return torch.isin(tokens, torch.tensor(ends, device=tokens.device))

    def targets_in(trace: Any) -> list[Tensor]:
        found = [one for one in trace.comparisons if one.num_classes == classes]
        return [one.target[one.mask] for one in found if one.mask is not None]

    first = targets_in(patient.trace)
    if not first or any(has_end(targets).any() for targets in first):
        return None
    rows = ragged = hidden = 0
    for batch in patient.batches(_BATCHES):
        labels = _entry(batch, "labels")
        inputs = _entry(batch, "input_ids")
        if labels is None and inputs is None:
            inputs = next((x for x in tensors_of(batch) if _is_tokens(x)), None)
        if (tokens := inputs if labels is None else labels) is None:
            return None
        if labels is not None and has_end(labels[:, 1:]).any():
            return None
        if labels is None and has_end(tokens[:, 1:]).any():  # The evaluator makes the targets.
            trace = patient.dry_run(batch, backward=False)
            if any(has_end(targets).any() for targets in targets_in(trace)):
                return None
        # A text that is shorter than its row was not cut, so it should show its end.
        is_short = tokens[:, -1] == IGNORE_INDEX
        if model.setting("is_encoder_decoder"):
            inputs = None  # They are the source.
        if (real := real_positions(tokens if inputs is None else inputs)) is not None:
            is_short = is_short | ~real.all(1)
        elif is_short.all() and len((tokens == IGNORE_INDEX).sum(1).unique()) == 1:
            is_short = ~is_short  # Labels that were shifted beforehand end like this.
        rows, ragged = rows + len(tokens), ragged + int(is_short.sum())
        if inputs is not None:
            hidden += int(has_end(inputs[:, 1:]).any(1).sum())
    if rows < _MIN_SEQUENCES or not (ragged or hidden):
        return None  # Packed text may well have no end.
    token = " or ".join(map(str, ends))
    message = f"The end token ({token}) is never a target in {rows} sequences, "
    if hidden:
        message += f"though {hidden} inputs contain it: it is masked out of the loss like padding."
        fix = (
            "The pad token is probably the end token. Give padding an id of its own, or set the "
            "labels to -100 by `attention_mask` and not by id. Each text must end with the token."
        )
    else:
        message += f"though {ragged} of them are padded, so they were not truncated."
        fix = (
            "Append `eos_token_id` to each target text: many tokenizers do not. If another token "
            "ends the texts, name it in `generation_config.eos_token_id`."
        )
    message += " The model will not learn to stop."
    return finding("no-end-token", message, fix, "note" if _has_stock_ids(model) else "warning")


def _has_stock_ids(model: LibraryModel) -> bool:
    """Whether a small vocabulary kept the special ids of the class, which then mean nothing."""
    config = model.module.config
    stock = type(config)
    is_small = 2 * (model.setting("vocab_size") or 0) < (getattr(stock, "vocab_size", None) or 0)
    return is_small and all(getattr(config, x, None) == getattr(stock, x, None) for x in _SPECIAL)


def _is_tokens(x: Any) -> bool:
    return isinstance(x, Tensor) and x.ndim == 2 and x.shape[1] > 1 and not x.is_floating_point()


def _entry(batch: Any, key: str) -> Tensor | None:
    value = batch.get(key) if isinstance(batch, Mapping) else None
    return value if _is_tokens(value) else None


def _argument(patient: TracedPatient, key: str) -> Tensor | None:
    """What the model was given under this name, or else what the batch holds."""
    sources = [*(call.arguments[1] for call in patient.trace.module_calls[:1]), patient.batch]
    return next((x for source in sources if (x := _entry(source, key)) is not None), None)


def sequences_without_targets(patient: TracedPatient) -> Finding | None:
    """Masking the prompts may mask whole sequences, which then teach nothing."""
    labels, model = _entry(patient.batch, "labels"), library_model(patient)
    if (
        labels is None
        or not model
        or not model.can_generate
        or (labels[:, 1] != IGNORE_INDEX).all()
    ):
        return None
    found = (_entry(batch, "labels") for batch in patient.batches(_BATCHES))
    is_empty = torch.cat([(x == IGNORE_INDEX).all(1) for x in found if x is not None])
    empty, total = int(is_empty.sum()), len(is_empty)
    if empty < max(_MIN_EMPTY, _EMPTY_SHARE * total) or empty == total:
        return None  # A loss without any target is reported where it is computed.
    return finding(
        "bad-targets",
        f"In {empty} of {total} sequences all labels are -100, so they teach nothing.",
        "Check how the answer is found: its tokens, or its marker's, may differ in context, and "
        "truncation may cut it off. Count the prompt's tokens instead of searching for them.",
    )


def start_token(patient: TracedPatient) -> Iterator[Finding]:
    model = library_model(patient)
    if not model or _has_stock_ids(model):
        return
    ids, start = _argument(patient, "input_ids"), model.setting("bos_token_id")
    is_special = start not in (None, model.setting("pad_token_id"), model.setting("eos_token_id"))
    if ids is not None and is_special and (ids[:, :2] == start).all():
        yield finding(
            "wrong-start-token",
            f"All {len(ids)} sequences of the batch begin with the start token ({start}) twice, "
            "but a prompt at inference time will have it only once.",
            "A chat template adds it already. Tokenize its text with `add_special_tokens=False`.",
        )
    if not model.setting("is_encoder_decoder"):
        return
    used = model.setting("decoder_start_token_id")
    wanted = model.for_generation("decoder_start_token_id")
    if (fed := _argument(patient, "decoder_input_ids")) is not None:
        used = int(fed[0, 0]) if (fed[:, 0] == fed[0, 0]).all() else None
    labels = _argument(patient, "labels")
    if not isinstance(wanted, int) or used is None:
        return
    # Multilingual models start from a language's token, which ends their labels.
    is_language = fed is not None and labels is not None and (labels == used).any()
    if used != wanted and (not is_language or used == model.setting("eos_token_id")):
        yield finding(
            "wrong-start-token",
            f"In training the decoder starts from token {used}, but `generate` will start it from "
            f"{wanted}, which the decoder has never seen in that position.",
            "Set the same `decoder_start_token_id` in `config` and `generation_config`. Pass only "
            "`labels`, and the model makes the decoder's input from them.",
        )
    elif fed is None and labels is not None and (labels[:, 0] == used).all():
        yield finding(
            "wrong-start-token",
            f"The labels begin with the decoder's start token ({used}), and the model puts another "
            "before them. Pretrained weights have not seen it twice.",
            "Cut it off: `labels[:, 1:]`.",
            "note",
        )
