"""Cross-entropy on logits."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from stoker._diagnostics.deferred import Deferred, Report, from_report
from stoker._diagnostics.diagnostic import Weight
from stoker._errors import InvalidValueError, require_count
from stoker._utils.devices import widest_float
from stoker.evaluation._evaluator import (
    Evaluator,
    Result,
    call_without_target,
    check_on_host,
    has_bad_label,
    target_of,
    tensor_of,
)

_MAX_DEFERRED_LOGITS = 4096


class Classification(Evaluator):
    """Cross-entropy for batches of `(input, target, ...)`. The model returns logits.

    Logits have the shape `(batch, categories, ...)`. Targets are class indices of shape `(batch,
    ...)`, or probabilities with the shape of the logits. The evaluator reports `loss/nll` and
    `metric/accuracy` over the targets that are not ignored. Class weights and label smoothing
    affect only the loss that is trained on, not `loss/nll`.

    Args:
        categories: The number of classes.
        class_weights: One weight per class.
        label_smoothing: The share of each target that is spread over all classes.
        ignore_index: Targets with this value do not count.
        target: The key of the target, for batches that are mappings. The other items go to the
            model as keyword arguments.
    """

    target: str | None = None

    def __init__(
        self,
        categories: int,
        *,
        class_weights: Sequence[float] | Tensor | None = None,
        label_smoothing: float = 0.0,
        ignore_index: int = -100,
        target: str | None = None,
    ) -> None:
        self.categories = require_count("categories", categories, least=2)
        if not 0 <= label_smoothing <= 1:
            raise InvalidValueError(f"label_smoothing must be from 0 to 1, not {label_smoothing}.")
        self.class_weights = None
        if class_weights is not None:
            weights = self.class_weights = torch.as_tensor(class_weights).detach()
            if weights.shape != (categories,) or not (weights >= 0).all():
                raise InvalidValueError(
                    f"class_weights must be {categories} numbers, one for each category and none "
                    f"negative, not {weights.tolist()}."
                )
        self.label_smoothing = label_smoothing
        self.ignore_index = ignore_index
        if target is not None:  # A subclass may use the name for something else.
            self.target = target

    def __call__(self, model: nn.Module, batch: Any, **kwargs: Any) -> Result:
        targets = target_of(self, batch, self.target)
        output = call_without_target(model, batch, self.target, kwargs)
        logits = tensor_of(self, output)
        self._check_shapes(logits, targets)
        soft = targets.is_floating_point()
        if not soft and targets.dtype != torch.int64:
            targets = targets.long()
        ignored = -100 if soft else self.ignore_index
        weights = self.class_weights
        if weights is not None:
            dtype = torch.float32 if torch.is_autocast_enabled(logits.device.type) else logits.dtype
            weights = weights.to(logits.device, dtype, non_blocking=logits.is_cuda)
        try:
            loss = nll = functional.cross_entropy(
                logits, targets, weights, ignore_index=ignored, label_smoothing=self.label_smoothing
            )
        except IndexError as error:
            raise _out_of_range(self, targets) from error
        if weights is not None or self.label_smoothing:
            nll = functional.cross_entropy(logits.detach(), targets, ignore_index=ignored)
        nll = nll.detach().clone()  # A caller may add to the loss in place.
        small = not soft and logits.ndim == 2 and logits.numel() <= _MAX_DEFERRED_LOGITS
        if not small or torch.compiler.is_compiling():
            classes = targets.argmax(1) if soft else targets
            report = _report(ignored, nll, logits.argmax(1).flatten(), classes.flatten())
            return loss, from_report(report), output
        kept = (nll, logits.detach().clone(), targets.clone())
        weigher = self if weights is None and type(self) is Classification else None
        return loss, Deferred(_report_on_logits(ignored), kept, weigher), output

    def weight(self, batch: Any) -> Weight:
        """Return the number of targets that count, or the sum of their class weights."""
        targets = target_of(self, batch, self.target)
        if targets.is_floating_point():
            return targets.numel() // self.categories
        if targets.dtype != torch.int64:
            targets = targets.long()
        counted = targets != self.ignore_index
        if self.class_weights is None:
            return counted.sum()
        weights = self.class_weights.to(targets.device, non_blocking=targets.is_cuda)
        each = weights[targets.clamp(0, self.categories - 1)] * counted
        return each.sum(dtype=widest_float(each))

    def metric_inputs(self, batch: Any, output: Any) -> tuple[Any, ...]:
        """Return the logits and class indices. If any are ignored, return the rest, flattened."""
        logits = tensor_of(self, output)
        targets = batch[self.target if isinstance(batch, Mapping) else 1]
        if targets.is_floating_point():
            return logits, targets.argmax(1)
        counted = targets.long() != self.ignore_index
        if counted.all():
            return logits, targets
        return logits.movedim(1, -1)[counted], targets[counted]

    def _check_shapes(self, logits: Tensor, targets: Tensor) -> None:
        shape = tuple(logits.shape)
        if len(shape) < 2 or shape[1] != self.categories:
            raise InvalidValueError(
                f"Classification has categories={self.categories}, but the model's logits have "
                f"the shape {shape}; dimension 1 must be the classes. Correct `categories` or "
                "the model's last layer."
            )
        classes = (shape[0], *shape[2:])
        if targets.shape != (shape if targets.is_floating_point() else classes):
            raise InvalidValueError(
                f"For logits of shape {shape}, targets must be integer class numbers of shape "
                f"{classes} or probabilities of shape {shape}, but they are {targets.dtype} of "
                f"shape {tuple(targets.shape)}. Convert them with .long() or .squeeze()."
            )


@check_on_host.register
def _check_on_host(evaluator: Classification, model: nn.Module, batch: Any) -> None:
    if type(evaluator).__call__ is not Classification.__call__:  # It may adapt the batch first.
        return
    targets = target_of(evaluator, batch, evaluator.target)
    if targets.is_cpu and not targets.is_floating_point():
        targets = targets.long()
        if has_bad_label(targets, evaluator.categories, evaluator.ignore_index):
            raise _out_of_range(evaluator, targets)


def _out_of_range(evaluator: Classification, targets: Tensor) -> InvalidValueError:
    used = targets[targets != evaluator.ignore_index]
    return InvalidValueError(
        f"Targets run from {int(used.min())} to {int(used.max())}, but categories="
        f"{evaluator.categories} allows 0 to {evaluator.categories - 1}. Number the classes "
        "from 0, correct `categories`, or set ignore_index."
    )


def _report(ignored: int, nll: Tensor, predicted: Tensor, classes: Tensor) -> Report:
    counted = classes != ignored
    count = counted.sum(-1)
    right = ((predicted == classes) & counted).sum(-1, dtype=widest_float(classes))
    return {("loss", "nll"): nll, ("metric", "accuracy"): right / count}, count


@functools.cache
def _report_on_logits(ignored: int) -> Callable[..., Report]:
    return lambda nll, logits, classes: _report(ignored, nll, logits.argmax(-1), classes)
