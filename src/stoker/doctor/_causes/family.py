"""What a family of causes adds to the doctor."""

from dataclasses import dataclass, field

from stoker.doctor._evidence import Experiment, Symptom
from stoker.doctor._patient import BuiltInCheck

STALL = ("not-learning", "cannot-fit", "lr-too-low")
UPSET = ("loss-spike", "diverging", "lr-too-high", "dead-units", *STALL)


@dataclass(frozen=True)
class Family:
    """A check or an experiment is listed under the codes that it may give, joined by ", ".

    Attributes:
        codes: each new code, with the codes that it explains.
        checks: these are made before the first step.
        symptoms: by a name that checkpoints keep.
        experiments: by the name of the symptom that starts them, which may be another family's.
    """

    codes: dict[str, tuple[str, ...]] = field(default_factory=dict)
    checks: dict[str, BuiltInCheck] = field(default_factory=dict)
    symptoms: dict[str, Symptom] = field(default_factory=dict)
    experiments: dict[str, dict[str, Experiment]] = field(default_factory=dict)
