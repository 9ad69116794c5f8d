"""What goes into a step beside its batch, and what comes out."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from stoker._algorithms.step_losses import StepLosses
from stoker._diagnostics.diagnostic import Diagnostic, Weight


@dataclass
class StepContext:
    """What an update knows of the step that it is part of. The defaults hold outside a run.

    A user's `process_batch` lies between the loop and the updates, and takes only the batch. So
    all updates of a run share one context, which is changed before each step.

    Attributes:
        step: its number, counted from 1; 0 if it has none.
        is_padding: this rank has no example of its own, so its batch must have zero weight.
        is_starting: the run has not reached its first step, and may yet load a checkpoint.
        drops_output: nothing will read the model's output.
        steps_left: how many steps the run had ahead of it at its first, if that is known.
        rate_scale: it multiplies each learning rate in this step's updates.
        applied: the names of the updates that this step has applied so far.
        losses: the passes leave there what they show of each example's loss.
    """

    step: int = 0
    is_padding: bool = False
    is_starting: bool = False
    drops_output: bool = False
    steps_left: int | None = None
    quiet: bool = False
    rate_scale: float = 1.0
    applied: list[str] = field(default_factory=list)
    losses: StepLosses = field(default_factory=StepLosses)

    def __str__(self) -> str:
        return f"Step {self.step}" if self.step else "This step"


class StepResult(NamedTuple):
    """One step's values.

    Attributes:
        weight: `None` if it is the count of the deferred diagnostic.
        scalars: such as the learning rate. They are logged, but not averaged.
    """

    loss: Tensor
    diagnostic: Diagnostic
    weight: Weight | None
    scalars: dict[str, Any]
    skipped: bool
