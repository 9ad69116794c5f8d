"""Telling a loss that should fall from one that need not, as in reinforcement learning."""

import re
from collections.abc import Iterable
from typing import Any

from stoker._algorithms.base import Algorithm
from stoker._probing.survey import Survey
from stoker.doctor._checks.curves import LossCurve
from stoker.doctor._model_index import ModelIndex

_REWARD = re.compile(r"(?i)(^|[/_ ])(return|reward)s?($|[/_ ])")


def names_a_reward(keys: Iterable[str]) -> bool:
    return any(map(_REWARD.search, keys))


def need_not_fall(algorithm: Algorithm, train: Any, curve: LossCurve) -> bool:
    """It searches the data for the model, so ask only when the loss has done badly."""
    index = ModelIndex(algorithm)
    # A policy gradient's loss is a weighted sum about zero, which shrinks as the policy improves.
    is_surrogate = bool(curve.means) and abs(curve.level) < -curve.best
    if index.is_adversarial or curve.need_not_fall or is_surrogate:
        return True
    if type(train) in (list, tuple):
        return False
    return any(module in index.module_names for module in Survey(train, examples=True).modules)
