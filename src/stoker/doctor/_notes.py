"""What the doctor keeps in a checkpoint."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from stoker._parallel import ranks
from stoker._utils.stateful import load_fields, save_fields
from stoker.doctor._checks.curves import LossCurve, Rates, Score
from stoker.doctor._initial_weights import Moments
from stoker.doctor._spikes import Suspects

# Each key of the checkpoint, which must never change, and its attribute.
_NOTES_KEYS = {"said": "reported", "examined": "examined", "visited": "last_checkup"}
_NOTES_KEYS |= {name: name for name in ("replays", "rates", "scores", "labels")}
_ADDED_KEYS = {name: name for name in ("investigated", "scored_epochs", "kept")}
_ADDED_KEYS |= {name: name for name in ("blamed", "initial")}
_CURVE_KEYS = {name: name for name in ("block", "few_examples", "start", "baseline", "highest")}
_CURVE_KEYS |= {name: name for name in ("spike", "best", "best_spread", "risen")}
_CURVE_KEYS |= {name: name for name in ("means", "span", "unmerged")}
_ADDED_CURVE_KEYS = {"first": "first", "has_reward": "need_not_fall"}


@dataclass
class DoctorNotes:
    """All that a resumed run needs to come to the same findings.

    Attributes:
        reported: each finding's code, severity and step, unless it was withdrawn.
        labels: each batch's, while it follows a stream whose first batch looked sorted.
        investigated: the symptoms that have had their experiments, and those that then went away.
        blamed: the codes that experiments gave for a loss that stalled or climbed.
        initial: the mean and standard deviation of each trainable parameter at the start.
        scored_epochs: how many epochs were done when the scores were last searched for symptoms.
        kept: a stream's batches in the last few steps before a checkup.
        suspects: the steps that may turn out to be spikes. A checkpoint has the main rank's.
    """

    reported: list[tuple[str, str, int]] = field(default_factory=list)
    examined: bool = False
    last_checkup: int = 0
    replays: int = 0
    rates: Rates = field(default_factory=Rates)
    scores: dict[str, list[Score]] = field(default_factory=dict)
    labels: list[list[int]] | None = None
    investigated: list[str] = field(default_factory=list)
    blamed: list[str] = field(default_factory=list)
    initial: Moments = field(default_factory=dict)
    scored_epochs: int = 0
    kept: list[Any] = field(default_factory=list)
    curve: LossCurve = field(default_factory=LossCurve)
    suspects: Suspects = field(default_factory=Suspects)

    def has_named_nan(self) -> bool:
        return any(code.startswith("nonfinite") for code, _, _ in self.reported)

    def state_dict(self) -> dict[str, Any]:
        notes = save_fields(self, _NOTES_KEYS | _ADDED_KEYS)
        notes |= {"rates": self.rates[:-1], "rate_alive": self.rates.last_alive}
        curve = save_fields(self.curve, _CURVE_KEYS | _ADDED_CURVE_KEYS)
        # The files' bytes are never changed, and may be large.
        suspects = {key: copy.copy(value) for key, value in vars(self.suspects).items()}
        return {
            "notes": copy.deepcopy(notes) | {"suspects": suspects},
            "curve": copy.deepcopy(curve),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        fresh = save_fields(DoctorNotes(), _ADDED_KEYS)  # Older checkpoints lack these.
        notes = fresh | state["notes"]
        saved = notes.pop("suspects", {})
        last_alive = notes.pop("rate_alive", Rates().last_alive)
        load_fields(self, _NOTES_KEYS | _ADDED_KEYS, notes)
        self.rates = Rates(*self.rates)._replace(last_alive=last_alive)
        fresh = save_fields(LossCurve(), _ADDED_CURVE_KEYS)
        load_fields(self.curve, _CURVE_KEYS | _ADDED_CURVE_KEYS, fresh | state["curve"])
        self.suspects = Suspects(**{key: copy.copy(value) for key, value in saved.items()})
        if not ranks.is_main():
            self.suspects.kept = {}
