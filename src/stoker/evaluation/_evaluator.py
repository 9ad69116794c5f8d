"""The base class of evaluators, and the forms of batch that the built-in ones take."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from stoker._diagnostics.diagnostic import Diagnostic, Weight
from stoker._errors import InvalidTypeError
from stoker._reachable.kinds import HoldsState
from stoker._utils import trees
from stoker.evaluation._calling import call_for_loss, without

Result = tuple[Tensor, Diagnostic, Any]


@HoldsState.register
class Evaluator(ABC):
    """The base class of evaluators, which compute a model's loss on a batch.

    Any callable `(model, batch, **kwargs) -> (loss, diagnostics, output)` works as an evaluator.
    Subclass `Evaluator` if the loss is not a mean over examples, or if the batch has an unusual
    form.

    Example:
        ```python
        def evaluator(model, batch):
            inputs, targets = batch
            output = model(inputs)
            return F.l1_loss(output, targets), {"metric": {"bias": output - targets}}, output
        ```
    """

    @abstractmethod
    def __call__(self, model: nn.Module, batch: Any, **kwargs: Any) -> tuple[Tensor, Any, Any]:
        """Run `model` on `batch`, and return the mean loss, the diagnostics and the output."""

    def weight(self, batch: Any) -> Weight:
        """Return what the loss on `batch` is a mean over: by default, the number of examples."""
        return trees.count_examples(batch)

    def split(self, batch: Any, parts: int) -> list[Any]:
        """Split `batch` into at most `parts` micro-batches: by default, evenly on dimension 0."""
        return trees.split(batch, parts)

    def metric_inputs(self, batch: Any, output: Any) -> tuple[Any, ...]:
        """Return the arguments for a torchmetrics `update`.

        By default they are the model's `output`, and the second item of `batch`.
        """
        if not isinstance(batch, tuple | list) or len(batch) < 2:
            raise InvalidTypeError(
                "metrics= needs to know the target, and this batch is not (input, target, ...). "
                "Subclass Evaluator and override metric_inputs(batch, output)."
            )
        return output, batch[1]


def target_of(evaluator: Evaluator, batch: Any, key: str | None) -> Tensor:
    """A tuple's second item, or a mapping's item `key`."""
    if isinstance(batch, tuple | list) and len(batch) >= 2 and isinstance(batch[1], Tensor):
        return batch[1]
    name, hint = type(evaluator).__name__, "Change the loader's collate_fn"
    if isinstance(batch, Mapping):
        if isinstance(target := batch.get(key) if isinstance(key, str) else None, Tensor):
            return target
        hint = f"Its keys are {list(batch)}. Name the target tensor's with target=..."
        if isinstance(key, str):
            raise InvalidTypeError(f"{name} found no tensor {key!r} in the batch. {hint}")
    raise InvalidTypeError(
        f"{name} takes batches of (input, target tensor, ...), not {describe(batch)}. {hint}, or "
        "adapt the batch in a subclass: in its __call__ and its weight."
    )


def call_without_target(model: nn.Module, batch: Any, key: Any, kwargs: dict[str, Any]) -> Any:
    if isinstance(batch, tuple | list):
        return model(batch[0], **kwargs)
    return call_for_loss(model, without(batch, key), **kwargs)


@functools.singledispatch
def check_on_host(evaluator: Any, model: nn.Module, batch: Any) -> None:
    """Before the move: on an accelerator, a bad label is an assertion that names no cause."""


def has_bad_label(labels: Tensor, classes: int, ignored: int) -> bool:
    return bool((((labels < 0) | (labels >= classes)) & (labels != ignored)).any())


def input_alone(evaluator: Evaluator, batch: Any) -> Tensor:
    inputs = batch[0] if isinstance(batch, tuple | list) and batch else batch
    if isinstance(inputs, Tensor):
        return inputs
    raise InvalidTypeError(
        f"{type(evaluator).__name__} takes a tensor or (tensor, ...) as its batch, not "
        f"{describe(batch)}. Change the loader's collate_fn, or write an evaluator for this form."
    )


def tensor_of(evaluator: Evaluator, output: Any) -> Tensor:
    """The model's output, which is a tensor or has one as `.logits`."""
    tensor = output if isinstance(output, Tensor) else getattr(output, "logits", None)
    if isinstance(tensor, Tensor):
        return tensor
    raise InvalidTypeError(
        f"{type(evaluator).__name__} needs the model to return one tensor, not {describe(output)}. "
        "Return just that from forward, or write an evaluator for this model."
    )


def describe(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"a tensor of shape {tuple(value.shape)}"
    if isinstance(value, tuple | list):
        return f"a {type(value).__name__} of {len(value)}"
    return "None" if value is None else f"a {type(value).__name__}"
