"""One `watch` of a script's models and optimizers."""

from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from stoker._watch.parts import UsersStep, parameter_ids
from stoker._watch.run import watch


class _Dropped(BaseException):
    """It ends a run as an interruption, which makes no last checkup."""


class Watched:
    """It is open from its construction on.

    Attributes:
        model: the one that findings name their layers in.
        is_guess: it began before any update had shown what is trained.
    """

    def __init__(self, model: Any, models: list[nn.Module], optimizers: list[Optimizer]) -> None:
        self.model = UsersStep(model, optimizers).model
        self.steps, self.is_guess = 0, True
        self._models, self._optimizers = models, optimizers
        self.parts = [*models, *optimizers]
        # Lightning's check before training may be what begins it.
        with torch.inference_mode(False):
            self.run = watch(self.model, optimizers, quiet=True).__enter__()

    def step(self, loss: float | None) -> None:
        self.steps += 1
        self.run.step(loss)

    def close(self, error: BaseException | None, *, concludes: bool) -> None:
        with torch.inference_mode(False):
            self.run.__exit__(None, error if concludes else _Dropped(), None)

    def holds(self, models: list[nn.Module], optimizers: list[Optimizer]) -> bool:
        same_optimizers = parameter_ids(optimizers) == parameter_ids(self._optimizers)
        return same_optimizers and set(map(id, models)) == set(map(id, self._models))

    def is_covered_by(self, stepped: list[Optimizer]) -> bool:
        held = parameter_ids(stepped)
        is_new = held.isdisjoint(parameter_ids(self._optimizers))
        return is_new or all(not held.isdisjoint(parameter_ids([one])) for one in self._optimizers)

    def is_apart_from(self, stepped: list[Optimizer]) -> bool:
        """Whether the script has moved on to train something else."""
        return parameter_ids(stepped).isdisjoint(map(id, self.model.parameters()))
