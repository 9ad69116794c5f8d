"""What a loss's autograd graph tells: how it was reduced, and whether it is kept."""

import gc
import weakref
from typing import Any

from torch import Tensor

from stoker._compat.loops import takes_mean
from stoker._watch.loop_bugs.base import Check, Loop

_KEPT = 6  # A loop may hold the last loss or two, but not those of so many updates.
_SCALING = ("MulBackward", "DivBackward")
_SAME_SIZE = ("AddBackward", "SubBackward", "NegBackward")


def is_plain_mean(loss: Tensor) -> bool:
    """Whether it is a mean, or has one as a term, with no factor in front."""
    nodes = [loss.grad_fn] if loss.grad_fn else []
    for node in nodes:
        if takes_mean(node):
            return True
        if node.name().startswith(_SAME_SIZE) and len(nodes) < 32:
            nodes += _inputs_of(node)
    return False


def _inputs_of(node: Any) -> list[Any]:
    return [inner for inner, _ in node.next_functions if inner is not None]


class Marker:
    """It lives as long as the autograd node that it is put on."""


class KeptGraphs(Check):
    """`total += loss` keeps the loss's node but not its tensor, so the node is what is marked."""

    codes = ("kept-graphs",)

    def __init__(self, loop: Loop) -> None:
        super().__init__(loop)
        self._markers: list[weakref.ref[Marker]] = []
        self._marked_update = -1
        self._is_settled = False

    def before_backward(self, loss: Tensor | None) -> None:
        if self._is_settled or loss is None or self._marked_update == self.loop.updates:
            return
        self._marked_update = self.loop.updates
        if self._count_kept() >= _KEPT:
            self._is_settled = True
            gc.collect()  # Graphs that only wait for the collector are not the loop's doing.
            if (kept := self._count_kept()) >= _KEPT:
                self.report(
                    "kept-graphs",
                    f"The losses of {kept} earlier updates are still held with their autograd "
                    "graphs, so memory grows at every step.",
                    "Add up or store `loss.item()` or `loss.detach()`, not `loss`. Detach a "
                    "recurrent state before you carry it over to the next batch.",
                    self.loop.site,
                )
        node: Any = loss.grad_fn
        while node and node.name().startswith(_SCALING) and len(inner := _inputs_of(node)) == 1:
            node = inner[0]
        if node and node.next_functions:
            self._markers.append(weakref.ref(node.metadata.setdefault("stoker", Marker())))

    def _count_kept(self) -> int:
        self._markers = [marker for marker in self._markers if marker()]
        return len({id(marker()) for marker in self._markers})
