"""The forms of a run's batches, and which of them repay a graph of their own."""

import zlib
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from stoker._algorithms.whole_step.errors import UncapturableError
from stoker._algorithms.whole_step.texts import is_texts
from stoker._reachable.kinds import ATOMS
from stoker._utils import trees
from stoker._utils.devices import is_dense

_MOST_FORMS, _LEAST_BATCHES, _LEAST_SHARE = 8, 16, 0.1


def flatten(batch: Any) -> tuple[Any, list[Tensor]]:
    """All that a graph freezes about a batch, and the batch's tensors."""
    kind = type(batch)
    if kind is tuple or kind is list or kind is dict:
        items = list(batch.values() if kind is dict else batch)
        try:
            sizes = [(x.shape, x.dtype, x.stride()) for x in items if type(x) is Tensor]
        except RuntimeError:  # Some sparse and nested tensors have no strides, or no shape.
            sizes = []
        if len(sizes) == len(items):
            return (tuple(batch) if kind is dict else kind, *sizes), items
    tensors: list[Tensor] = []
    return _form_of(batch, tensors), tensors


def _form_of(node: Any, tensors: list[Tensor]) -> Any:
    """A container's own `repr` may leave out any of this."""
    if is_dense(node):
        tensors.append(node)
        return node.shape, node.dtype, node.stride()
    if type(node) in ATOMS:
        return repr(node)
    if is_texts(node):
        return type(node).__name__, len(node)
    if (children := trees.children_of(node)) is None:
        raise UncapturableError(
            f"its batch holds a {type(node).__name__} that is not a plain tensor"
        )
    keys = tuple(node) if isinstance(node, Mapping) else ()
    return type(node).__name__, keys, *[_form_of(child, tensors) for child in children]


class BatchForms:
    """The first form is compiled, and another only once it has proved common.

    An epoch's short last batch so runs eagerly, which is quicker than compiling for it. The counts
    are in each checkpoint, so that a resumed run takes the same steps eagerly.
    """

    def __init__(self) -> None:
        self._counts: dict[str, int] = {}
        self._common: list[str] = []

    def is_common(self, form: Any, steps: int) -> bool:
        """Count a batch of this form. `steps` have been taken before it."""
        key = f"{zlib.crc32(repr(form).encode()):08x}"
        if key not in self._common:
            count = self._counts[key] = self._counts.get(key, 0) + 1
            if len(self._counts) > _MOST_FORMS:
                raise UncapturableError(
                    f"the batches differ in more than {_MOST_FORMS} ways, in their shapes or in "
                    "values that are not tensors. Pad them to one shape, and make the values "
                    "tensors"
                )
            if not self._common or count >= max(_LEAST_BATCHES, _LEAST_SHARE * steps):
                self._common.append(key)
        return key in self._common

    def state_dict(self) -> dict[str, Any]:
        return {"counts": dict(self._counts), "common": list(self._common)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._counts, self._common = dict(state["counts"]), list(state["common"])
