"""Which tensors of a batch are its inputs and its target."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stoker._utils import trees
from stoker.doctor._sampling import LABEL_KEYS, tensors_of
from stoker.doctor._trace import Trace

_COMPARED_VALUES, _MIN_COMPARED_VALUES = 4096, 8


class Roles(NamedTuple):
    """Places in `tensors_of(batch)`.

    Attributes:
        input: the main input.
        classes: how many the loss tells apart; 0 for values. It is `None` if no known loss got the
            target, which is then a guess from the batch's layout.
    """

    input: int
    target: int
    classes: int | None

    def inputs(self, batch: Any) -> Tensor:
        return tensors_of(batch)[self.input].detach()

    def targets(self, batch: Any) -> Tensor:
        return tensors_of(batch)[self.target].detach()

    def is_dense(self, batch: Any) -> bool:
        """Whether the input is an image, and the target has a value for each place in it."""
        x, y = self.inputs(batch), self.targets(batch)
        return x.ndim == 4 and y.ndim in (3, 4) and x.shape[-2:] == y.shape[-2:]


def roles_of(batch: Any, trace: Trace) -> Roles | None:
    """`None` if the batch holds no target beside its input, as for an autoencoder."""
    tensors = tensors_of(batch)
    compared = (
        (place, comparison.num_classes)
        for comparison in trace.comparisons
        for place in reversed(range(len(tensors)))
        if _begins_with(tensors[place], comparison.target)
    )
    target, classes = next(compared, None) or (_usual_target(batch, tensors), None)
    others = [place for place in range(len(tensors)) if place != target]
    if target is None or not others:
        return None
    main = max(others, key=lambda place: _prominence(tensors[place]))
    if not classes and tensors[main].ndim == 1 < tensors[target].ndim:
        return None  # The target is the input, and the label beside it is at most a condition.
    return Roles(main, target, classes) if len(tensors[main]) == len(tensors[target]) else None


def changed(batch: Any, place: int, change: Callable[[Tensor], Tensor]) -> Any:
    """The batch with `change` applied to one of its tensors."""
    old = tensors_of(batch)[place]
    return trees.map_tensors(lambda x: change(x).to(x).contiguous() if x is old else x, batch)


def class_numbers(targets: Tensor, classes: int | None) -> Tensor | None:
    """One class for each example or pixel, if that is what the targets are."""
    if classes == 0:
        return None
    if not targets.is_floating_point():
        return targets.long()
    if not ((targets == 0) | (targets == 1)).all():
        return None
    if targets.ndim == 1 or targets.shape[1] == 1 or targets.ndim == 3:
        return targets.long()
    return targets.argmax(1) if (targets.sum(1) == 1).all() else None


def _begins_with(given: Tensor, compared: Tensor) -> bool:
    """A loss may have seen only the first micro-batch."""
    count = compared.numel()
    is_part = _MIN_COMPARED_VALUES <= count < given.numel() and not count % given[0].numel()
    if count != given.numel() and not (is_part and given.squeeze().ndim == compared.squeeze().ndim):
        return False
    step = 1 + count // _COMPARED_VALUES
    return torch.equal(
        *(x.detach().flatten()[:count:step].cpu().float() for x in (given, compared))
    )


def _usual_target(batch: Any, tensors: list[Tensor]) -> int | None:
    if isinstance(batch, Mapping):
        named = [batch[key] for key in (*LABEL_KEYS, "mask", "masks") if key in batch][:1]
        return next((i for i, x in enumerate(tensors) if any(x is y for y in named)), None)
    return 1 if len(tensors) == 2 else None


def _prominence(tensor: Tensor) -> tuple[int, bool]:
    """An attention mask is as large as the tokens, but holds only 0 and 1."""
    is_measured = tensor.is_floating_point() or tensor.is_complex()
    return tensor.numel(), is_measured or bool(tensor.max() > 1)
