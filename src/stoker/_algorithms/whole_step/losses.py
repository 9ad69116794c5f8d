"""The gradient of cross-entropy, in a form for which Inductor makes a quick kernel."""

from typing import Any

import torch
from torch import Tensor, fx

from stoker._compat.compiler import realized

_MEAN = 1  # This is torch's number for reduction="mean".
_MOST_CLASSES = 2**24  # Up to here, float32 holds each whole number.


class FloatLabels(fx.Interpreter):
    """Compares labels with classes as floats. On a CPU, doing so in int64 takes twice as long."""

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target is torch.ops.aten.nll_loss_backward.default:
            scores = args[1]
            if scores.is_cpu and scores.ndim == 2 and scores.shape[1] <= _MOST_CLASSES:
                return _nll_gradient(*args)
        return super().call_function(target, args, kwargs)


def _nll_gradient(
    gradient: Tensor,
    scores: Tensor,
    labels: Tensor,
    class_weights: Tensor | None,
    reduction: int,
    ignored: int,
    total_weight: Tensor,
) -> Tensor:
    counts = labels != ignored
    each = -gradient / total_weight if reduction == _MEAN else -gradient
    if class_weights is not None:
        each = each * class_weights[torch.where(counts, labels, 0)]
    classes = torch.arange(scores.shape[1], dtype=torch.int32).float()
    each, labels = realized(torch.where(counts, each, 0)), realized(labels.float())
    return torch.where(realized(classes) == labels[:, None], each[:, None], 0)
