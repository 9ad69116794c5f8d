"""Following one key of the log: each new score exactly once, and the best so far."""

import difflib
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from stoker._errors import (
    InvalidTypeError,
    InvalidValueError,
    MissingKeyError,
    require_choice,
    suggest,
    warn,
)
from stoker._loop.extension import CALLBACKS, TrainingExtension, declared, is_watched
from stoker._parallel import ranks
from stoker._utils.stateful import load_fields, save_fields
from stoker.extensions._validation import Validation, has_scored

if TYPE_CHECKING:
    from stoker._loop.main_loop import MainLoop

_WRITTEN_ON_OCCASION: tuple[str, ...] = (
    "batch",
    "train",
    "time",
    "weights",
    "grads",
    "updates",
    "activations",
)
_WRITTEN_ON_OCCASION += ("system",)
_MISSPELT_SIMILARITY = 0.75
_BEST_KEYS = {name: name for name in ("key", "mode", "seen_step", "value", "step", "since")}


class Scores:
    """The values of one key, as they arrive. For the key `None`, none ever does."""

    def __init__(self, key: Any) -> None:
        if not isinstance(key, str | None):
            raise InvalidTypeError(
                f"key must be a key of the log, such as 'valid/loss', not {key!r}."
            )
        self.key: Any = key
        self.seen_step: int | None = None
        self._warned = False

    def take(self, loop: "MainLoop") -> float | None:
        """The current row's score, unless it has been taken already."""
        step, row = loop.progress.step, loop.log.current_row
        if step == self.seen_step or self.key not in row:
            return None
        if not isinstance(score := row[self.key], int | float):
            what = "text" if isinstance(score, str) else repr(score)
            raise InvalidTypeError(f"{self.key!r} holds {what}, so it cannot be used as a score.")
        self.seen_step = step
        return score

    def require_plausible(self, loop: "MainLoop", owner: str, *, finished: bool = False) -> None:
        """Raise as soon as it is clear that the key is misspelled. A rare key is only warned of."""
        if self.key is None or self.seen_step is not None:
            return
        if not loop.progress.step or not ranks.is_main():
            return
        prefix = self.key.partition("/")[0]
        sources = [other for other in loop.extensions if isinstance(other, Validation)]
        pending = [source.name for source in sources if not has_scored(source)]
        keys = loop.log.keys()
        if self.key in keys or (prefix in pending and not finished):
            return
        misspelt = any(self._resembles(key) for key in keys)
        if is_watched(loop) and not (misspelt or finished):
            return  # The user's loop may record it at any time.
        hint = suggest(self.key, keys)
        message = f"{owner} follows {self.key!r}, which is not in the log. {hint}"
        # Only an extension of the user's, a monitor or a rare diagnostic could still write it.
        may_come = pending or prefix in _WRITTEN_ON_OCCASION
        may_come = may_come or any(
            declared(extension, "_logs_custom_keys", "do", "dispatch", *CALLBACKS)
            for extension in loop.extensions
        )
        if misspelt or finished or not may_come:
            raise MissingKeyError(message)
        if not pending and not self._warned:
            self._warned = True
            warn(message)

    def _resembles(self, key: str) -> bool:
        own, other = self.key.split("/"), key.split("/")
        without_group = (own[0], own[-1]) == (other[0], other[-1]) or own == other[1:]
        # Only the parts that differ count, or all keys of one group would look alike.
        mine = "/".join(part for part in own if part not in other)
        theirs = "/".join(part for part in other if part not in own)
        similarity = difflib.SequenceMatcher(None, mine, theirs).ratio()
        return without_group or similarity >= _MISSPELT_SIMILARITY


class Best(Scores):
    """The best score so far. One that is not finite never wins.

    Attributes:
        since: how many scores have come after the best.
    """

    def __init__(self, key: str, mode: str | None, min_delta: float = 0) -> None:
        super().__init__(key)
        self.mode = mode or _default_mode(key)
        require_choice("mode", self.mode, ("min", "max"))
        if not min_delta >= 0:
            raise InvalidValueError(f"min_delta must be zero or more, not {min_delta!r}.")
        self.min_delta = min_delta
        self.value: float | None = None
        self.step: int | None = None
        self.since = 0

    def offer(self, score: float, loop: "MainLoop") -> bool:
        """Whether `score` is the new best."""
        sign = 1 if self.mode == "max" else -1
        better = self.value is None or sign * (score - self.value) > self.min_delta
        if not (math.isfinite(score) and better):
            self.since += 1
            return False
        status, epoch = loop.log.status, loop.progress.epoch
        self.value, self.step, self.since = score, loop.progress.step, 0
        known = status.get("best_scores", {}).get(self.key)  # Its min_delta may be finer.
        if known is None or known["mode"] != self.mode or sign * (score - known["value"]) > 0:
            entry = {"value": score, "step": self.step, "epoch": epoch, "mode": self.mode}
            status["best_scores"] = status.get("best_scores", {}) | {self.key: entry}
        return True

    def state_dict(self) -> dict[str, Any]:
        return save_fields(self, _BEST_KEYS)

    def load_state_dict(self, state: Mapping[str, Any]) -> bool:
        """False if the state is that of another key or mode, whose best means nothing here."""
        if same := (state["key"], state["mode"]) == (self.key, self.mode):
            load_fields(self, _BEST_KEYS, state)
        return same


def _default_mode(key: str) -> str:
    words = str(key).replace("_", "/").split("/")
    if words[-1] == "elbo":
        return "max"
    if "loss" in words:
        return "min"
    raise InvalidValueError(
        f"Stoker cannot tell whether a higher or a lower {key!r} is better. "
        "Pass mode='max' or mode='min'."
    )


class Decider(TrainingExtension, ABC):
    """Acts on each new score while the model still has the weights that earned it.

    It looks again before the next step, for a score that a later extension in the list wrote.
    """

    uses_rng = _logs_custom_keys = False

    _scores: Scores

    @abstractmethod
    def _decide(self, score: float) -> None: ...

    def _look(self, *_: Any) -> None:
        if (score := self._scores.take(self.main_loop)) is not None:
            self._decide(score)

    def before_epoch(self) -> None:
        self._look()
        self._scores.require_plausible(self.main_loop, self.name)

    def after_last_checkpoint(self) -> None:
        self._look()
        self._scores.require_plausible(self.main_loop, self.name, finished=True)

    def after_batch(self, batch: Any) -> None:
        self._look()
        if self._scores.seen_step is None and "train/loss" in self.main_loop.log.current_row:
            self._scores.require_plausible(self.main_loop, self.name)  # A stream has no epochs.

    before_batch = after_epoch = after_training = _look  # type: ignore[assignment]
