"""Each example's loss, from the output of a pass that has run anyway."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from stoker._diagnostics.diagnostic import Diagnostic
from stoker.evaluation._classification import Classification
from stoker.evaluation._evaluator import input_alone, target_of, tensor_of
from stoker.evaluation._language import LanguageModeling
from stoker.evaluation._regression import Reconstruction, Regression
from stoker.evaluation._variational import VariationalInference


class ExampleLosses(NamedTuple):
    """A value for each example, on the device. The loss is NaN if none of its targets count."""

    losses: Tensor
    labels: Tensor | None = None
    predicted: Tensor | None = None


class Unreduced(NamedTuple):
    """Tensors with a row for each example, and the function that gives their losses.

    Attributes:
        can_wait: nothing else refers to the tensors, and the result for a row is the same bits
            when the rows of many steps are joined.
    """

    reduce: Callable[..., ExampleLosses]
    tensors: tuple[Tensor, ...]
    can_wait: bool = False

    def result(self) -> ExampleLosses:
        device = self.tensors[0].device
        with torch.no_grad():
            return self.reduce(*(x.to(device, non_blocking=x.is_cpu) for x in self.tensors))


def _classification(evaluator: Classification, batch: Any, _: Any, output: Any) -> Unreduced:
    tensors = (tensor_of(evaluator, output).detach(), target_of(evaluator, batch, evaluator.target))
    return Unreduced(cross_entropy(evaluator.ignore_index), tensors)


def _language(evaluator: LanguageModeling, batch: Any, _: Any, output: Any) -> Unreduced:
    return Unreduced(_next_tokens, (tensor_of(evaluator, output).detach(), batch["labels"]))


def _regression(evaluator: Regression, batch: Any, _: Any, output: Any) -> Unreduced:
    tensors = (tensor_of(evaluator, output).detach(), target_of(evaluator, batch, evaluator.target))
    return Unreduced(_squared_error, tensors)


def _reconstruction(evaluator: Reconstruction, batch: Any, _: Any, output: Any) -> Unreduced:
    tensors = (tensor_of(evaluator, output).detach(), input_alone(evaluator, batch))
    return Unreduced(_squared_error, tensors)


def _variational(_: Any, batch: Any, diagnostic: Diagnostic, output: Any) -> Unreduced:
    return Unreduced(lambda elbo: ExampleLosses(-elbo), (diagnostic["loss"]["elbo"],))


# These go by the method, because a subclass with a `__call__` of its own may have another loss.
_READERS: dict[Any, Callable[..., Unreduced]] = {
    Classification.__call__: _classification,
    LanguageModeling.__call__: _language,
    Regression.__call__: _regression,
    Reconstruction.__call__: _reconstruction,
    VariationalInference.__call__: _variational,
}


def reader_for(evaluator: Any) -> Callable[..., Unreduced] | None:
    """For a built-in evaluator, a function of itself, a batch, its diagnostics and the output."""
    return _READERS.get(type(evaluator).__call__)


@functools.cache
def cross_entropy(ignored: int) -> Callable[[Tensor, Tensor], ExampleLosses]:
    def reduce(logits: Tensor, targets: Tensor) -> ExampleLosses:
        if targets.is_floating_point():
            each = functional.cross_entropy(_wide(logits), targets, reduction="none")
            targets, counted = targets.argmax(1), torch.ones_like(each)
        else:
            targets, counted = targets.long(), targets.long() != ignored
            each = functional.cross_entropy(
                _wide(logits), targets, ignore_index=ignored, reduction="none"
            )
        if each.ndim == 1:
            return ExampleLosses(each / counted, targets, logits.argmax(1))
        return ExampleLosses(each.flatten(1).sum(1) / counted.flatten(1).sum(1))

    return reduce


def _next_tokens(logits: Tensor, labels: Tensor) -> ExampleLosses:
    """A row at a time, because a second softmax of all the logits may not fit in memory."""
    pairs = zip(logits[:, :-1], labels[:, 1:].long(), strict=True)
    return ExampleLosses(torch.stack([functional.cross_entropy(_wide(x), y) for x, y in pairs]))


def _squared_error(prediction: Tensor, targets: Tensor) -> ExampleLosses:
    errors = _wide(prediction).reshape(targets.shape) - targets
    return ExampleLosses(errors.square().reshape(len(errors), -1).mean(1))


def _wide(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.itemsize < 4 else tensor
