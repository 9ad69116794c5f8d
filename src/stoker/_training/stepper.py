"""Handing one batch to the algorithm, and its results to the recorder."""

from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from stoker._diagnostics.diagnostic import checked_weight
from stoker._training.algorithm import Algorithm
from stoker._training.gradient_descent import GradientDescent
from stoker._training.recorder import SKIPPED, Recorder
from stoker.evaluation._pipeline import checked_result


class Stepper:
    def __init__(self, algorithm: Algorithm, recorder: Recorder, status: dict[str, Any]) -> None:
        self._algorithm, self._recorder, self._status = algorithm, recorder, status
        self._source = f"{type(algorithm).__name__}.process_batch"
        self._descents = list(algorithm._find(GradientDescent).values())
        self.skipped = False  # whether the last batch gave no update
        optimizers = algorithm._find(Optimizer)
        self._rates = dict(zip(["lr"], optimizers.values(), strict=False))
        if len(optimizers) > 1:
            self._rates |= {f"lr/{n.removesuffix('.optimizer')}": o for n, o in optimizers.items()}

    def step(self, batch: Any, number: int, standing_in: bool) -> None:
        facts = {}
        for key, optimizer in self._rates.items():
            rate = optimizer.param_groups[0].get("lr")
            if rate is not None:
                facts[key] = (
                    rate.detach().clone().reshape(()) if isinstance(rate, Tensor) else float(rate)
                )
        skipped = 0
        for descent in self._descents:
            descent._step, descent._standing_in = number, standing_in
            skipped -= descent.skipped_steps
        loss, diagnostic, _ = checked_result(self._algorithm.process_batch(batch), self._source)
        for descent in self._descents:
            skipped += descent.skipped_steps
        self.skipped = skipped > 0
        if skipped:
            facts[SKIPPED] = 1
            self._status["skipped_steps"] += 1
        if not standing_in:
            weight = checked_weight(self._algorithm.weight(batch))
            self._recorder.add(number, loss, diagnostic, weight, facts)
