"""Next-token prediction."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from stoker._diagnostics.deferred import Deferred, Report, from_report
from stoker._diagnostics.diagnostic import Weight
from stoker._errors import InvalidTypeError, InvalidValueError, warn
from stoker.evaluation._calling import base_model, call_for_loss, without
from stoker.evaluation._evaluator import (
    Evaluator,
    Result,
    check_on_host,
    describe,
    has_bad_label,
    tensor_of,
)

_IGNORED = -100


class LanguageModeling(Evaluator):
    """Next-token cross-entropy, for causal language models.

    A batch is a mapping with `input_ids` and `labels`, both of shape `(batch, length)`. Do not
    shift the labels, and mark those to ignore with -100. Other items go to the model as keyword
    arguments. The model returns logits, or an object with `.logits`.

    The evaluator reports `loss/nll` per target token. The `aux_loss` of a mixture-of-experts model
    is added to the loss, as the model itself would add it.
    """

    def __call__(self, model: nn.Module, batch: Any, **kwargs: Any) -> Result:
        # The labels are padded, because cutting off the last logits would copy all the others.
        targets = functional.pad(_targets(batch).long(), (0, 1), value=_IGNORED).flatten()
        _require_causal(base := base_model(model), batch)
        output = call_for_loss(model, without(batch, "labels"), **kwargs)
        logits = tensor_of(self, output)
        if logits.shape[:-1] != batch["labels"].shape:
            raise InvalidValueError(
                f"The logits have the shape {tuple(logits.shape)}, but labels of shape "
                f"{tuple(batch['labels'].shape)} need (batch, length, vocabulary). Leave the "
                "labels unshifted: they are usually a copy of input_ids."
            )
        scores = logits.flatten(0, 1)
        if scores.itemsize < 4:
            scores = scores.float()
        try:
            loss = functional.cross_entropy(scores, targets)
        except IndexError as error:
            raise _out_of_range(logits.shape[-1], error) from error
        kept = (loss.detach().clone(), targets)
        if not isinstance(balancing := _field(output, "aux_loss"), Tensor):
            return loss, Deferred(_report, kept), output
        diagnostic = from_report(_report(*kept)) | {"loss": {"aux_loss": balancing}}
        return loss + _balancing_weight(base) * balancing.to(loss.device), diagnostic, output

    def weight(self, batch: Any) -> Weight:
        """Return the number of target tokens."""
        return (_targets(batch) != _IGNORED).sum()

    def metric_inputs(self, batch: Any, output: Any) -> tuple[Any, ...]:
        """Return the logits and the tokens they predict, for `Perplexity(ignore_index=-100)`."""
        return tensor_of(self, output)[:, :-1], _targets(batch)


@check_on_host.register
def _check_on_host(evaluator: LanguageModeling, model: nn.Module, batch: Any) -> None:
    if type(evaluator).__call__ is not LanguageModeling.__call__:  # It may adapt the batch first.
        return
    # Only the logits say how many tokens another kind of model has.
    head = getattr(base_model(model), "get_output_embeddings", lambda: None)()
    tokens, targets = getattr(head, "out_features", None), _targets(batch)
    if tokens and targets.is_cpu and has_bad_label(targets.long(), tokens, _IGNORED):
        raise _out_of_range(tokens, f"They run from {targets.min()} to {targets.max()}.")


def _report(nll: Tensor, targets: Tensor) -> Report:
    return {("loss", "nll"): nll}, (targets != _IGNORED).sum(-1)


def _targets(batch: Any) -> Tensor:
    if not isinstance(batch, Mapping) or "input_ids" not in batch or "labels" not in batch:
        found = f"the keys {list(batch)}" if isinstance(batch, Mapping) else describe(batch)
        raise InvalidTypeError(
            f"LanguageModeling takes a mapping with 'input_ids' and 'labels', not {found}. "
            "The labels are usually a copy of input_ids, with -100 for padding."
        )
    return batch["labels"][..., 1:]


def _field(owner: Any, name: str) -> Any:
    """An attribute dict may raise a KeyError for a name that it lacks."""
    return owner.get(name) if isinstance(owner, Mapping) else getattr(owner, name, None)


def _require_causal(model: nn.Module, batch: Any) -> None:
    """Any other model would be trained to copy a token that it has been shown."""
    name, config = type(model).__name__, getattr(model, "config", None)
    if _field(config, "is_encoder_decoder") is True:
        fed, labels = batch.get("decoder_input_ids"), batch["labels"]
        is_aligned = fed is not None and fed.shape == labels.shape
        if is_aligned and ((fed == labels) | (labels == _IGNORED)).all():
            return
    elif not name.endswith("ForMaskedLM") or _field(config, "is_decoder"):
        return
    raise InvalidValueError(
        f"LanguageModeling shifts the labels by one, as a causal model needs, but {name} predicts "
        "each label at its own position. Use evaluation.ModelLoss() instead."
    )


def _balancing_weight(model: nn.Module) -> float:
    """A mixture of experts adds its router's loss only when it is given the labels."""
    config = getattr(model, "config", None)
    for owner in (model, config, _field(config, "text_config")):
        if (weight := _field(owner, "router_aux_loss_coef")) is not None:
            return weight
    warn(
        f"{type(model).__name__} gives an aux_loss, which LanguageModeling leaves out of the loss. "
        "To train on the model's own loss, use evaluation.ModelLoss()."
    )
    return 0.0


def _out_of_range(tokens: int, detail: object) -> InvalidValueError:
    return InvalidValueError(
        f"A label is outside the model's {tokens} tokens ({detail}) Mark padding with -100, and "
        "check that the tokenizer is the model's."
    )
