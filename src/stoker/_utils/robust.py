"""Statistics that a few outliers do not move."""

from collections.abc import Sequence
from statistics import median

_SIGMA_PER_MAD = 1.48  # This holds for normal noise.


def median_and_sigma(values: Sequence[float]) -> tuple[float, float]:
    """The standard deviation is estimated from the median absolute deviation."""
    usual = median(values)
    return usual, _SIGMA_PER_MAD * median([abs(value - usual) for value in values])
