"""Whether anything simple can predict the targets from the inputs, whatever the model does."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from stoker.doctor._causes.roles import Roles
from stoker.doctor._sampling import tensors_of

EXAMPLES = 512
_MIN_EXAMPLES, _MIN_OUTSIDE_MAJORITY = 100, 30
_SIDE, _MAX_FEATURES, _BUCKETS, _NEIGHBOURS = 16, 1024, 509, 4
_ROWS_PER_OUTLIER = 25
_BY_CHANCE, _BEYOND_DOUBT = 2.5, 5.0  # These are standard errors.


class Predictability(NamedTuple):
    """How the best probe did on examples that it had not seen.

    Attributes:
        correlation: of its predictions with the targets.
        sigmas: how many standard errors that is above zero.
        is_continuous: the inputs are measurements. Among symbols, a rule may elude any probe.
    """

    examples: int
    correlation: float
    sigmas: float
    is_continuous: bool

    @property
    def is_absent(self) -> bool:
        return self.sigmas < _BY_CHANCE

    @property
    def is_clear(self) -> bool:
        return self.sigmas > _BEYOND_DOUBT


def predictability(roles: Roles, batches: Sequence[Any]) -> Predictability | None:
    """`None` if there are too few examples to tell, or the batches are no rows of examples."""
    columns = list(zip(*map(tensors_of, batches), strict=False))
    if len(columns) <= max(roles.input, roles.target):
        return None
    if len({tuple(map(len, column)) for column in columns}) > 1:
        return None
    y = _features(columns.pop(roles.target), summary=False)
    x = torch.cat([_features(column) for column in columns], 1)
    # A copy of an example would give its target away.
    keys = (x.double() * torch.arange(2, 2 + x.shape[1]).double().sqrt()).sum(1).tolist()
    rows = sorted({key: row for row, key in enumerate(keys)}.values())[:EXAMPLES]
    x, y = x[rows], y[rows]
    outside_majority = len(y) - int(y.unique(dim=0, return_counts=True)[1].max())
    if len(y) < _MIN_EXAMPLES or outside_majority < _MIN_OUTSIDE_MAJORITY:
        return None
    x, y = _standardised(x), _standardised(y)
    inputs = roles.inputs(batches[0])
    is_continuous = _holds_values(inputs) and len(inputs.flatten()[:4096].real.unique()) > 8
    sigmas, correlation = max(_agreement(guess, y) for guess in _held_out_guesses(x, y))
    return Predictability(len(y), correlation, sigmas, is_continuous)


def _held_out_guesses(x: Tensor, y: Tensor) -> list[Tensor]:
    """Each example's target as predicted from the others, by neighbors and ridge regression."""
    products = x @ x.T / x.shape[1]
    lengths = products.diagonal()
    distances = (lengths[:, None] + lengths - 2 * products).fill_diagonal_(math.inf)
    guesses = [y[distances.topk(_NEIGHBOURS, largest=False).indices].mean(1)]
    # The squared kernel finds products of two features, and the last features are summaries.
    for kernel in (products, products.square(), (1 + x[:, -3:] @ x[:, -3:].T / 3).square()):
        ridge = kernel.diagonal().mean().clamp(min=1e-6) * torch.eye(len(x), dtype=x.dtype)
        inverse = torch.linalg.inv(kernel + ridge)
        guesses.append(y - inverse @ y / inverse.diagonal()[:, None])
    return guesses


def _agreement(guess: Tensor, y: Tensor) -> tuple[float, float]:
    guess = guess - guess.mean(0)
    each = (guess * y).sum(1)
    # Two similar examples each predict the other, which doubles the variance.
    sigmas = each.sum() / (2 * (each - each.mean()).square().sum()).sqrt().clamp(min=1e-12)
    return float(sigmas), float(each.sum() / (guess.norm() * y.norm()).clamp(min=1e-12))


def _standardised(x: Tensor) -> Tensor:
    x = _without_outliers(x.nan_to_num(0, 0, 0))
    x = ((x - x.mean(0)) / x.std(0).clamp(min=1e-12)).clamp(-4, 4)[:, x.amax(0) > x.amin(0)]
    return x - x.mean(0)


def _without_outliers(x: Tensor) -> Tensor:
    """One value such as -9999 would set its column's scale, and flatten all the others."""
    tail = len(x) // _ROWS_PER_OUTLIER + 1
    low, high = (x.topk(tail, 0, largest=side).values[-1] for side in (False, True))
    # In a column that is nearly constant, as a rare class's is, the exceptions are all there is.
    margin = torch.where(high > low, high - low, math.inf)
    clamped = x.clamp(low - margin, high + margin)
    # If most rows stand out in some column, as soft targets do, that is the signal.
    return clamped if (clamped != x).any(1).sum() <= 2 * tail else x


def _holds_values(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.ndim > 2 or tensor.dtype == torch.uint8


def _features(column: Sequence[Tensor], *, summary: bool = True) -> Tensor:
    """One row of a fixed length for each example, also if the batches differ in shape."""
    parts = [x.detach().cpu().reshape(len(x), *x.shape[1:] or (1,)) for x in column]
    parts = [torch.cat([x.real, x.imag], -1) if x.is_complex() else x for x in parts]
    if not _holds_values(parts[0]):
        return torch.cat(list(map(_counts, parts)))
    rows, length, shape = [], 0, (1, *parts[0].shape[1:])[-2:]
    height, width = (min(n, _SIDE if parts[0].ndim > 3 else _MAX_FEATURES // _SIDE) for n in shape)
    for x in parts:
        values = x = x.float()
        if x.ndim > 2:
            planes = x.reshape(len(x), -1, *x.shape[-2:])
            x = functional.adaptive_avg_pool2d(planes, (height, width))
        length = length or min(_MAX_FEATURES, x[0].numel())
        x = functional.adaptive_avg_pool1d(x.flatten(1), length)
        if summary and parts[0][0].numel() > _SIDE:  # These stay the same wherever a pattern lies.
            values = values.flatten(1)
            sizes = values.mean(1), values.amax(1) - values.amin(1), values.diff().abs().mean(1)
            x = torch.cat([x, torch.stack(sizes, 1)], 1)
        rows.append(x)
    return torch.cat(rows)


def _counts(tokens: Tensor) -> Tensor:
    """Which symbols occur, and which at each position. Two may share a bucket."""
    tokens = tokens.long()
    placed = (tokens * 31 + 173 * torch.arange(tokens.shape[1])) % _BUCKETS + _BUCKETS
    buckets = torch.cat([tokens % _BUCKETS, placed], 1)
    return torch.zeros(len(tokens), 2 * _BUCKETS).scatter_(1, buckets, 1.0).float()
