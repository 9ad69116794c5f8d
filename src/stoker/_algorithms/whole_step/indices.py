"""Keeping a graph's indices in range. With threads, Inductor's own check ends the process."""

from typing import Any

import torch
from torch import Tensor, fx

from stoker._compat.compiler import realized

_ALONG_DIM = frozenset(
    {"gather", "index_select", "scatter", "scatter_add", "scatter_reduce"}
    | {"index_add", "index_copy", "index_fill"}
)


class CheckedIndices(fx.Interpreter):
    """Runs a graph with 0 in place of each bad index, and without its assertions.

    Attributes:
        checks: for each tensor of indices and each assertion, whether all was good.
    """

    def __init__(self, graph: fx.GraphModule) -> None:
        super().__init__(graph)
        self.checks: list[Tensor] = []

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        name, args = getattr(target, "__name__", "").partition(".")[0].rstrip("_"), list(args)
        if name == "_assert_async":
            return self.checks.append(args[0].bool().reshape(()))
        if name == "binary_cross_entropy":  # Inductor would leave out this check.
            self.checks += [((x >= 0) & (x <= 1)).all() for x in args[:2]]
        elif name in _ALONG_DIM and args[0].ndim:
            args[2] = self._checked(args[2], 0, args[0].shape[args[1]])
        elif name == "embedding":
            args[1] = self._checked(args[1], 0, len(args[0]))
        elif name == "embedding_dense_backward":
            args[1] = self._checked(args[1], 0, args[2])
        elif name.startswith("nll_loss"):
            at = 2 if name.endswith("backward") else 1
            classes = args[at - 1].shape[min(1, args[at - 1].ndim - 1)]
            args[at] = self._checked(args[at], 0, classes, ignored=args[at + 3])
        elif name in ("index", "index_put") and all(map(_holds_positions, args[1])):
            args[1] = [
                index if index is None else self._checked(index, -size, size)
                for index, size in zip(args[1], args[0].shape, strict=False)
            ]
        return super().call_function(target, tuple(args), kwargs)

    def _checked(self, index: Tensor, low: int, high: int, ignored: int | None = None) -> Tensor:
        is_good = (index >= low) & (index < high)
        if ignored is not None:
            is_good = is_good | (index == ignored)
        self.checks.append(is_good.all())
        # Otherwise the check would be repeated for each element that the index selects.
        return realized(torch.where(is_good, index, 0))


def _holds_positions(index: Tensor | None) -> bool:
    return index is None or index.dtype in (torch.int32, torch.int64)
