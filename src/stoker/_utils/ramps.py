"""Factors between 0 and 1 that change during training."""

import math

from stoker._errors import InvalidValueError, to_number


def sigmoid_rampup(current: float, rampup_length: float) -> float:
    """Return a factor that rises to 1: exp(-5 (1 - t)²).

    Here t is `current / rampup_length`, clipped to [0, 1]. The formula is from Laine and Aila,
    "Temporal Ensembling for Semi-Supervised Learning", arXiv 1610.02242.

    Args:
        current: The current step or epoch.
        rampup_length: The length of the ramp, in the same unit. For length 0, the result is 1.
    """
    return math.exp(-5 * (1 - _progress(current, rampup_length, "rampup_length")) ** 2)


def linear_rampup(current: float, rampup_length: float) -> float:
    """Return a factor that rises from 0 to 1: `current / rampup_length`, clipped to [0, 1].

    Args:
        current: The current step or epoch.
        rampup_length: The length of the ramp, in the same unit. For length 0, the result is 1.
    """
    return _progress(current, rampup_length, "rampup_length")


def cosine_rampdown(current: float, rampdown_length: float) -> float:
    """Return a factor that falls from 1 to 0: (1 + cos πt) / 2.

    Here t is `current / rampdown_length`, clipped to [0, 1].

    Args:
        current: The current step or epoch.
        rampdown_length: The length of the ramp, in the same unit. For length 0, the result is 0.
    """
    return (1 + math.cos(math.pi * _progress(current, rampdown_length, "rampdown_length"))) / 2


def _progress(current: float, length: float, name: str) -> float:
    done, total = to_number("current", current), to_number(name, length)
    if not 0 <= total < math.inf:
        raise InvalidValueError(f"{name} must be finite and at least 0, not {length!r}.")
    if math.isnan(done):
        raise InvalidValueError("current must be a step or an epoch, not NaN.")
    return min(max(0.0, done / total), 1.0) if total else 1.0
