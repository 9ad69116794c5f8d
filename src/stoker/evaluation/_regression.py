"""Squared error, against a target or against the input itself."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from stoker._diagnostics.diagnostic import Diagnostic, Mean
from stoker._errors import InvalidValueError
from stoker.evaluation._evaluator import (
    Evaluator,
    Result,
    call_without_target,
    input_alone,
    target_of,
    tensor_of,
)


def _matched(target: Tensor, prediction: Tensor) -> Tensor:
    """`target` in the prediction's shape, as broadcasting (B,1) with (B,) would give (B,B)."""
    if target.shape != prediction.shape:
        if target.squeeze().shape != prediction.squeeze().shape:
            raise InvalidValueError(
                f"The model's output has the shape {tuple(prediction.shape)}, but its target has "
                f"{tuple(target.shape)}. Reshape the output to match."
            )
        target = target.reshape(prediction.shape)
    if target.is_floating_point() and target.itemsize <= 4:
        return target
    return target.to(prediction.dtype if prediction.itemsize >= 4 else target.float().dtype)


class Regression(Evaluator):
    """Mean squared error for batches of `(input, target, ...)`.

    The evaluator reports `loss/mse` and `metric/mae`.

    Args:
        target: The key of the target, for batches that are mappings. The other items go to the
            model as keyword arguments.
    """

    target: str | None = None

    def __init__(self, *, target: str | None = None) -> None:
        super().__init__()
        if target is not None:  # A subclass may use the name for something else.
            self.target = target

    def __call__(self, model: nn.Module, batch: Any, **kwargs: Any) -> Result:
        targets = target_of(self, batch, self.target)
        output = call_without_target(model, batch, self.target, kwargs)
        prediction, count = tensor_of(self, output), len(targets)
        targets = _matched(targets, prediction)
        loss = functional.mse_loss(prediction, targets)
        error = functional.l1_loss(prediction.detach(), targets)
        mse, mae = Mean(loss.detach().clone(), count), Mean(error, count)
        return loss, Diagnostic({"loss": {"mse": mse}, "metric": {"mae": mae}}), output

    def metric_inputs(self, batch: Any, output: Any) -> tuple[Any, ...]:
        """Return the prediction, in the shape of the target, and the target."""
        targets = batch[self.target if isinstance(batch, Mapping) else 1]
        return tensor_of(self, output).reshape(targets.shape), targets


class Reconstruction(Evaluator):
    """Mean squared error between an autoencoder's output and its clean input.

    Batches are `input` or `(input, ...)`. The evaluator reports `loss/mse`.

    Args:
        corrupt: A function that makes the model's input from the clean input, for a denoising
            autoencoder. It is applied in both training and validation.
    """

    def __init__(self, corrupt: Callable[[Tensor], Tensor] | None = None) -> None:
        self.corrupt = corrupt

    def __call__(self, model: nn.Module, batch: Any, **kwargs: Any) -> Result:
        clean = input_alone(self, batch)
        # The clone keeps the target clean if `corrupt` works in place.
        output = model(clean if self.corrupt is None else self.corrupt(clean.clone()), **kwargs)
        prediction = tensor_of(self, output)
        loss = functional.mse_loss(prediction, _matched(clean, prediction))
        return loss, Diagnostic({"loss": {"mse": Mean(loss.detach().clone(), len(clean))}}), output

    def metric_inputs(self, batch: Any, output: Any) -> tuple[Any, ...]:
        """Return the reconstruction and the clean input."""
        return tensor_of(self, output), input_alone(self, batch)
