"""The whole batch's gradient from its parts: micro-batches, and other processes' slices."""

import functools
from typing import TYPE_CHECKING, Any

from torch import Tensor

from stoker._basics import processes, trees
from stoker._training import finite
from stoker._training.optimizers import parameters_of
from stoker.evaluation._evaluator import Result
from stoker.evaluation._parts import cut, gather

if TYPE_CHECKING:
    from stoker._training.gradient_descent import GradientDescent


def backward_in_parts(descent: "GradientDescent", batch: Any) -> Result:
    """Add up the gradients of micro-batches and processes, each by its share of the weight."""
    pieces, weights = cut(descent.pipeline, batch, descent._runner.count_parts(batch))
    count = processes.count()
    own = [0.0] * len(weights) if descent._standing_in else weights
    total = processes.start_sum(sum(own)) if count > 1 else lambda: sum(own)
    results: list[Result] = []

    def objective(piece: Any, weight: float) -> Tensor | None:
        loss, diagnostics, output = descent._runner.forward(piece)
        if not results:
            descent.optimizer.zero_grad()
        results.append((loss.detach(), diagnostics, trees.detach(output)))
        whole = total()
        if not weight:
            return None  # its loss may be NaN, and 0 × NaN is NaN
        share: float | Tensor = weight * count / whole
        if count > 1 and descent.on_nonfinite != "ignore":
            # What is not finite here spoils the gradient, and so every process sees it.
            buffers = finite.norms(list(descent._buffers.changed().values()))
            share = share + 0 * finite.total([loss.detach(), *buffers]).detach().float()
        return descent._scaled(loss * share)

    for index, (piece, weight) in enumerate(zip(pieces, own, strict=True), 1):
        part = functools.partial(objective, piece, weight)
        if count > 1:
            descent._replicas.backward(
                parameters_of(descent.optimizer), part, last=index == len(pieces)
            )
        elif (loss := part()) is not None:
            loss.backward()
    return gather(results, weights, descent.device)
