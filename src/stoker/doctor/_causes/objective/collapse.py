"""A loss that sets outputs against each other, and is content when they all meet in one point."""

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from stoker._run.findings import Finding
from stoker.doctor._causes import passes
from stoker.doctor._checks.losses import supervised
from stoker.doctor._evidence import FORWARD, Evidence
from stoker.doctor._patient import TracedPatient, finding

_MIN_SIZE = 4  # So many examples and dimensions are needed.
_ONE_POINT = 0.1  # This is the distance of the outputs' directions from their mean.
_SAME_LOSS = 0.05  # This is a share of the loss's fall.


def collapsed_outputs(patient: TracedPatient, evidence: Evidence) -> Finding | None:
    """A model that only guesses its targets' mean is constant too, but there the point matters."""
    start, trace = evidence.curve.start, patient.forward_trace
    if start is None or not passes.can_score(patient) or supervised(trace, patient.batch):
        return None
    spreads: list[float] = []

    def measure(rows: Tensor) -> Tensor:
        directions = nn.functional.normalize(rows.float())
        spreads.append(float((directions - directions.mean(0)).norm(dim=1).mean()))
        return rows

    def loss_with(change: Callable[[Tensor], Tensor]) -> float:
        hooks = passes.changing_outputs(patient, lambda x: change(x) if _is_rows(x) else x)
        evidence.budget.spend(FORWARD)
        with passes.scoring(patient, training=True), hooks:
            return passes.losses_on(patient, [patient.batch])[0]

    own = loss_with(measure)
    if not (spread := max(spreads, default=math.inf)) < _ONE_POINT:
        return None
    first, second = (loss_with(functools.partial(_point, seed=seed)) for seed in (0, 1))
    if not max(abs(first - own), abs(second - own)) < _SAME_LOSS * (start - own):
        return None
    return finding(
        "degenerate-loss",
        f"The outputs have collapsed: scaled to length 1, they lie {spread:.2g} from their mean. "
        f"The loss rewards that: it began at {start:.3g}, is now {own:.3g}, and is {first:.3g} if "
        "all examples get the same random output.",
        "With a triplet loss, average over all or the semi-hard negatives instead of the hardest. "
        "With a loss that only pulls views together, add negatives or a variance term, or detach "
        "one view and give the other a predictor.",
    )


def _is_rows(output: Tensor) -> bool:
    return output.is_floating_point() and output.ndim == 2 and min(output.shape) >= _MIN_SIZE


def _point(rows: Tensor, seed: int) -> Tensor:
    """Rows of the same length, which all lie at one random point."""
    point = torch.randn(rows.shape[1], generator=torch.Generator().manual_seed(seed), device="cpu")
    return (point / point.norm()).to(rows).repeat(len(rows), 1) * rows.norm(dim=1).mean()
