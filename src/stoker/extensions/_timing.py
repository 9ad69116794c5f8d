"""Logging where the time goes."""

from collections.abc import Mapping
from typing import Any, ClassVar

from stoker._loop.triggers import SimpleExtension

_PARTS = {"train": "training", "read_data": "read_data"}


class Timing(SimpleExtension):
    """Logs where the time goes, in seconds, under `time/`.

    The keys are `time/initialization` and, for both `train` and `read_data`, `time/<part>_total`,
    `time/<part>_per_batch` and `time/<part>_per_epoch`. The last two are means since the extension
    last fired.

    Args:
        prefix: Goes before each name, as in `time/<prefix>_train_total`.
        **triggers: When to fire, as described under `SimpleExtension`.
    """

    stage = "measure"
    default_triggers: ClassVar[dict[str, Any]] = {
        "before_first_epoch": True,
        "after_epoch": True,
        "after_training": True,
    }
    per_process_state = _logs_custom_keys = False
    _resets_state = True

    def __init__(self, prefix: str = "", **triggers: Any) -> None:
        super().__init__(**triggers)
        self.prefix = prefix
        # For batches and for epochs: how many were done, and the totals, when it last fired.
        self._marks: dict[str, list[float]] = {}
        self._initialization: float | None = None

    def do(self, which_callback: str, *args: Any) -> None:
        loop = self.main_loop
        totals = [loop.profile[part] for part in _PARTS.values()]
        values = {f"{name}_total": total for name, total in zip(_PARTS, totals, strict=True)}
        if self._initialization != loop.profile["initialization"]:
            self._initialization = values["initialization"] = loop.profile["initialization"]
        counts = {"batch": loop.log.status["iterations_done"]}
        if not loop.log.status["batches_in_epoch"]:
            counts["epoch"] = loop.log.status["epochs_done"]
        for unit, count in counts.items():
            before, *spent = self._marks.get(unit, [0, 0.0, 0.0])
            if count > before:
                for name, total, earlier in zip(_PARTS, totals, spent, strict=True):
                    values[f"{name}_per_{unit}"] = max(0.0, total - earlier) / (count - before)
                self._marks[unit] = [count, *totals]
        prefix = f"{self.prefix}_" if self.prefix[-1:].isalnum() else self.prefix
        loop.log.current_row.update({f"time/{prefix}{name}": v for name, v in values.items()})

    def state_dict(self) -> dict[str, Any]:
        return {"marks": self._marks}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._marks = dict(state["marks"])
