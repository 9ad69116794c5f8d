"""A model together with its evaluator."""

import contextvars
import functools
import numbers
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from stoker._compat.modules import is_loss_module
from stoker._diagnostics.diagnostic import Weight, as_diagnostic
from stoker._errors import InvalidTypeError, InvalidValueError
from stoker.evaluation._evaluator import Evaluator, Result, describe

# An evaluator's `weight` gets only the batch, but a model's own loss decides what that counts for.
weighed_model: contextvars.ContextVar[nn.Module | None] = contextvars.ContextVar(
    "stoker_weighed_model", default=None
)


class Pipeline(nn.Module):
    """A model together with its evaluator. Calling it returns `(loss, diagnostics, output)`.

    Args:
        model: The module to train or score.
        evaluator: An `Evaluator`, or any function `(model, batch) -> (loss, diagnostics, output)`.

    Example:
        ```python
        pipeline = Pipeline(model, Classification(categories=10))
        loss, diagnostics, logits = pipeline((images, labels))
        ```
    """

    def __init__(self, model: nn.Module, evaluator: Callable[..., Any]) -> None:
        super().__init__()
        if not isinstance(model, nn.Module):
            raise InvalidTypeError(
                f"Pipeline(model, evaluator) takes an nn.Module first, not {describe(model)}."
            )
        if isinstance(evaluator, type):
            raise InvalidTypeError(
                f"The evaluator is the class {evaluator.__name__}. Call it to make an instance."
            )
        if not callable(evaluator) or is_loss_module(evaluator):
            raise InvalidTypeError(
                f"{type(evaluator).__name__} is not an evaluator. Use one from stoker.evaluation, "
                "or a function (model, batch) -> (loss, diagnostics, output)."
            )
        self.model = model
        self.evaluator = evaluator

    def forward(self, batch: Any, **kwargs: Any) -> Result:
        """Run the evaluator on `batch`, passing it `kwargs`."""
        return checked_result(self.evaluator(self.model, batch, **kwargs), "The evaluator")

    def weight(self, batch: Any) -> Weight:
        """Return what the loss on `batch` is a mean over, according to the evaluator."""
        token = weighed_model.set(self.model)
        try:
            return ask_evaluator(self.evaluator, "weight", batch)
        finally:
            weighed_model.reset(token)


def ask_evaluator(evaluator: Any, method: str, *args: Any) -> Any:
    """Call one of `Evaluator`'s methods. A plain callable, or `None`, gets the default."""
    while isinstance(evaluator, functools.partial):
        evaluator = evaluator.func
    own = getattr(evaluator, method, None)
    return own(*args) if callable(own) else getattr(Evaluator, method)(evaluator, *args)


def split_batch(pipeline: Pipeline, batch: Any, parts: int) -> list[Any]:
    return list(ask_evaluator(pipeline.evaluator, "split", batch, parts))


def checked_result(result: Any, source: str) -> Result:
    if not isinstance(result, tuple | list) or len(result) != 3:
        raise InvalidTypeError(
            f"{source} must return (loss, diagnostics, output), but returned {describe(result)}. "
            "With nothing else to report: `return loss, {}, None`."
        )
    loss, diagnostics, output = result
    if not isinstance(loss, Tensor):
        if not isinstance(loss, numbers.Real):
            raise InvalidTypeError(f"{source} must return its loss first, not {describe(loss)}.")
        loss = torch.tensor(float(loss), dtype=torch.float64)
    if loss.ndim:
        if loss.numel() != 1:
            raise InvalidValueError(
                f"{source} returned a loss of shape {tuple(loss.shape)}. The loss must be a "
                "scalar, the batch's mean: return loss.mean()."
            )
        loss = loss.reshape(())
    return loss, as_diagnostic(diagnostics), output
