"""The loss that a model works out itself."""

import weakref
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from stoker._diagnostics.diagnostic import PER_EXAMPLE, Diagnostic, Weight
from stoker._errors import InvalidStateError, InvalidTypeError, require_choice, warn
from stoker._parallel import ranks
from stoker._parallel.lockstep import borrow
from stoker._probing.sandbox import Sandbox
from stoker._utils import rng, trees
from stoker._utils.devices import device_of
from stoker._utils.modules import evaluating, has_lazy_tensors, unwrap
from stoker._utils.shards import has_shards, reshard
from stoker.evaluation._averaging import measure_averaging
from stoker.evaluation._calling import base_model, call_for_loss
from stoker.evaluation._evaluator import Evaluator, Result, describe, tensor_of
from stoker.evaluation._pipeline import Pipeline, weighed_model

# These are facts about models, and no state of a run, so they stay out of the evaluator.
_measured: weakref.WeakKeyDictionary[nn.Module, dict[Any, str]] = weakref.WeakKeyDictionary()
_last_models: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
_HOW_TO_SAY = "Say which with ModelLoss(over='next_tokens'), over='tokens' or over='examples'."
# The sharded models whose loss the ranks have set out to measure, and whether they are at it now.
_together: weakref.WeakKeyDictionary[nn.Module, bool] = weakref.WeakKeyDictionary()


class ModelLoss(Evaluator):
    """The loss that the model computes itself, as Hugging Face models do.

    The loss is `model(**batch).loss`, or `model(*batch)` for a tuple. The model may also return the
    loss alone, a tuple with one scalar in it, or a mapping. If a mapping has no entry `loss`, its
    scalars are added up. Named scalars are reported as `loss/<name>`. An entry `per_example` holds
    each example's loss, which `ExampleMonitor` reads.

    Args:
        target: The key of the labels in the batch. In a tuple, the labels come second.
        over: What the loss is a mean over: `"next_tokens"` (the labels after the first position),
            `"tokens"` or `"examples"`. `"auto"` finds out with six forward passes over one example.
        ignore_index: The label value that the model leaves out of its loss.
    """

    def __init__(
        self, *, target: str = "labels", over: str = "auto", ignore_index: int = -100
    ) -> None:
        require_choice("over", over, ("auto", "next_tokens", "tokens", "examples"))
        self.target, self.over, self.ignore_index = target, over, ignore_index

    def __call__(self, model: nn.Module, batch: Any, **kwargs: Any) -> Result:
        _last_models[self] = weakref.ref(model)
        output = _run(model, batch, **kwargs)
        loss, named = _losses(output)
        if isinstance(output, Mapping) and isinstance(output.get(PER_EXAMPLE), Tensor):
            named[PER_EXAMPLE] = output[PER_EXAMPLE]
        return loss, Diagnostic({"loss": named} if named else {}), output

    def weight(self, batch: Any) -> Weight:
        """Return the number of labels that count, or of examples if they are no class indices."""
        if self.over == "examples":
            return trees.count_examples(batch)
        if isinstance(batch, Mapping) and isinstance(batch.get("shift_labels"), Tensor):
            return (batch["shift_labels"] != self.ignore_index).sum()
        labels = self._labels(batch)
        if labels is None and self.over != "auto":
            raise self._no_labels(batch)
        if labels is None or not labels.ndim or labels.is_floating_point():
            return trees.count_examples(batch)
        counted = labels.long() != self.ignore_index
        over = self._averaging(batch, labels) if labels.ndim > 1 else "tokens"
        if over == "examples":
            return trees.count_examples(batch)
        return (counted[..., 1:] if over == "next_tokens" else counted).sum()

    def metric_inputs(self, batch: Any, output: Any) -> tuple[Any, ...]:
        """Return the logits and the labels that they predict."""
        if (labels := self._labels(batch)) is None:
            raise self._no_labels(batch)
        logits = output.get("logits", output) if isinstance(output, Mapping) else output
        logits = tensor_of(self, logits)
        has_tokens = labels.ndim > 1 and not labels.is_floating_point()
        if has_tokens and self._averaging(batch, labels) == "next_tokens":
            # Prompt tuning and images put more positions before the labels' own.
            return logits[:, -labels.shape[1] : -1], labels[:, 1:]
        return logits, labels

    def _labels(self, batch: Any) -> Tensor | None:
        labels = _as_dict(batch).get(self.target if isinstance(batch, Mapping) else 1)
        return labels if isinstance(labels, Tensor) else None

    def _no_labels(self, batch: Any) -> InvalidTypeError:
        found = f"the keys {list(batch)}" if isinstance(batch, Mapping) else describe(batch)
        return InvalidTypeError(
            f"ModelLoss needs a tensor of labels under {self.target!r}, but got {found}. Name "
            "their key with ModelLoss(target=...)."
        )

    def _averaging(self, batch: Any, labels: Tensor) -> str:
        if self.over != "auto":
            return self.over
        model = weighed_model.get() or (_last_models[self]() if self in _last_models else None)
        if model is None:
            raise InvalidStateError(
                "What a loss is the mean over depends on the model. Call pipeline.weight(batch). "
                + _HOW_TO_SAY
            )
        model, key = unwrap(model), (self.target, self.ignore_index)
        known = _measured.setdefault(model, {})
        if key not in known and (over := self._measure(model, batch, labels)):
            known[key] = over
        return known.get(key, "tokens")

    def _measure(self, model: nn.Module, batch: Any, labels: Tensor) -> str | None:
        """`None` if this batch cannot tell."""
        counted, device = labels.long() != self.ignore_index, device_of(model)
        if not counted.any() or has_lazy_tensors(model):
            return None
        is_mapping, is_sharded = isinstance(batch, Mapping), has_shards([model])
        if is_sharded and not _together.get(model):
            return None

        def loss_of(items: dict[Any, Any]) -> Tensor:
            changed = trees.move(items if is_mapping else tuple(items.values()), device)
            aside = rng.preserved(seed=0) if is_sharded else Sandbox(model).run(seed=0)
            with aside, evaluating([model]):
                return _losses(_run(model, changed))[0]

        # On an accelerator, a label that the model cannot take would end the process.
        is_transformers = hasattr(base_model(model), "loss_type")
        problem = f"no label is {self.ignore_index}, so it is not known that the model takes that"
        if device.type == "cpu" or is_transformers or not counted.all():
            try:
                target = self.target if is_mapping else 1
                over = measure_averaging(loss_of, _as_dict(batch), target, self.ignore_index)
                if over != "sum":
                    return over
                problem = "it is a sum, so micro-batches and ranks will shrink it. Make it a mean"
            except Exception as error:
                problem = f"with labels of {self.ignore_index} it raised {error!r}"
        warn(
            f"ModelLoss cannot tell what the loss of {type(model).__name__} is the mean over: "
            f"{problem}. Batches count by their tokens. {_HOW_TO_SAY}"
        )
        return "tokens"


def measure_together(pipeline: Pipeline, batch: Any) -> None:
    """One rank cannot run a sharded model, so all measure its loss on one batch. All call this."""
    evaluator = pipeline.evaluator
    if not isinstance(evaluator, ModelLoss) or (model := unwrap(pipeline.model)) in _together:
        return
    counts = batch is not None and bool(pipeline.weight(batch))
    if (lender := ranks.all_reduce_max([ranks.rank() if counts else -1])[0]) >= 0:
        _together[model] = True
        try:
            pipeline.weight(borrow(batch, lender=int(lender)))
        finally:
            _together[model] = False
            reshard([model])


def _as_dict(batch: Any) -> dict[Any, Any]:
    if isinstance(batch, Mapping):
        return dict(batch)
    return dict(enumerate(batch)) if isinstance(batch, tuple | list) else {}


def _run(model: nn.Module, batch: Any, **kwargs: Any) -> Any:
    if isinstance(batch, Mapping):
        return call_for_loss(model, batch, **kwargs)
    return model(*(batch if isinstance(batch, tuple | list) else [batch]), **kwargs)


def _is_scalar(value: Any) -> bool:
    return isinstance(value, Tensor) and not value.ndim and value.is_floating_point()


def _losses(output: Any) -> tuple[Tensor, dict[str, Tensor]]:
    """The loss to train on, and the named ones."""
    own = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    if isinstance(own, Mapping):
        return _losses(own)
    items = output.items() if isinstance(output, Mapping) else ()
    # A caller may add to the loss in place, and it may be one of these.
    named = {name: x.clone() for name, x in items if name != "loss" and _is_scalar(x)}
    if isinstance(own, Tensor):
        return own, named
    if named and not hasattr(output, "loss"):  # An empty `.loss` means that there were no labels.
        for name, value in items:
            has_tensor = any(isinstance(leaf, Tensor) for leaf in trees.leaves(value))
            if "loss" in str(name).lower() and has_tensor and name not in named:
                raise InvalidTypeError(
                    f"ModelLoss adds up the model's scalars, and would leave out {name!r}, which "
                    f"is {describe(value)}. Make it a scalar, or return the total as 'loss'."
                )
        return sum(named.values()), named  # type: ignore[return-value]
    scalars = list(filter(_is_scalar, output if isinstance(output, tuple | list) else [output]))
    if len(scalars) == 1:
        return scalars[0], {}
    found = f"the keys {list(output)}" if isinstance(output, Mapping) else describe(output)
    raise InvalidTypeError(
        f"ModelLoss needs a scalar loss or a mapping of them, but the model returned {found}. Most "
        "models give a loss only if the batch has 'labels'. For one that gives logits alone, use "
        "Classification or LanguageModeling."
    )
