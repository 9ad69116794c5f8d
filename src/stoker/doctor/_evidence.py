"""What a symptom's detector and its experiments are given, beside the patient."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

from stoker._probing.refusals import UncheckableError
from stoker._run.findings import Finding
from stoker.doctor._checks.curves import LossCurve, Rates, Score
from stoker.doctor._initial_weights import Moments
from stoker.doctor._kept_batches import size_of
from stoker.doctor._patient import TracedPatient

# What things cost, in real steps. They allow for the sandbox, which slows a small model most.
FORWARD, BACKWARD, DRY_RUN, READ = 1.0, 2.5, 5.0, 0.3
BUDGET = 280.0  # The promise is 300. The rest is for setting sandboxes up.
_MAX_BYTES, _MIN_BATCHES = 2**29, 6  # A fork needs some batches to train on, and some to score.

# The names that scripts give their validation loss. Of several, the earliest here is the main one.
VALID_KEYS = tuple(
    f"{name}{separator}loss"
    for name in ("valid", "val", "validation", "eval", "dev", "test")
    for separator in "/_"
)

Occasion = Literal["checkup", "score", "end"]


class OverBudgetError(UncheckableError):
    """An experiment would take more steps than its symptom has left."""


@dataclass
class Budget:
    """The steps' time that one symptom's experiments have left. It is counted, never timed."""

    left: float = BUDGET

    def spend(self, steps: float) -> None:
        """Call it before the work, as in `budget.spend(len(batches) * FORWARD)`."""
        if steps > self.left:
            raise OverBudgetError("earlier experiments used up the doctor's time budget.")
        self.left -= steps


@dataclass
class Evidence:
    """What the run has shown so far, also if it was resumed. Change only `budget` and `results`.

    Attributes:
        occasion: a checkup (step 50, 200, 800, ... and the planned last step), the start of an
            epoch after a validation score, or the end, after the last score.
        is_last: the run ends at this step.
        scores: for each validation key, the step, its loss, its accuracy or NaN, and the
            training loss.
        valid_key: the key in `scores` that belongs to the patient's validation data.
        kept: the latest real batches, if the training data cannot be read on the side.
        budget: what this symptom's experiments may still spend.
        results: what they have measured, for those that come after them.
        initial: the mean and standard deviation of each trainable parameter before the first step.
        need_not_fall: whether the loss is no objective or its targets move, as with a policy's.
    """

    occasion: Occasion
    step: int
    is_last: bool
    curve: LossCurve
    scores: dict[str, list[Score]]
    valid_key: str
    rates: Rates
    initial: Moments
    kept: list[Any]
    need_not_fall: Callable[[], bool]
    budget: Budget = field(default_factory=Budget)
    results: dict[str, Any] = field(default_factory=dict)
    _read: tuple[int, list[Any]] = (0, [])

    def batches(self, patient: TracedPatient, count: int) -> list[Any]:
        """Up to `count` real training batches, and at least one. Clone them before a pass."""
        if self.kept:
            return self.kept[-count:]
        count = min(count, max(_MIN_BATCHES, _MAX_BYTES // max(1, size_of(patient.batch))))
        if count > self._read[0]:
            self.budget.spend(count * READ)
            self._read = (count, patient.batches(count))
        batches = self._read[1]
        return batches[:: max(1, len(batches) // count)][:count]


# It says what it saw, as a clause: "the loss has stayed near 2.3 for 200 steps".
Detector = Callable[[TracedPatient, Evidence], str | None]
Experiment = Callable[[TracedPatient, Evidence], Iterable[Finding] | Finding | None]


@dataclass(frozen=True)
class Symptom:
    """A sign of trouble, which starts experiments.

    Attributes:
        detect: it runs on healthy runs too, so it reads the evidence and next to never the model.
        occasions: when to call `detect`.
        recurs: if it goes away and comes back, that is a new event, and has a second budget.
    """

    detect: Detector
    occasions: tuple[Occasion, ...] = ("checkup", "score", "end")
    recurs: bool = False
