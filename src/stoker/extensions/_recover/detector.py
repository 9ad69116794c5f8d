"""Seeing a blow-up. It depends on the steps' values alone, and not on when they arrive."""

import math
from dataclasses import dataclass, field
from statistics import median
from typing import NamedTuple

from stoker._utils.robust import median_and_sigma

_BLOCK, _LEVEL_STEPS, _RECENT_STEPS = 10, 20, 50
_START_STEPS = 3
# A jump is so many times the recent losses' height above their median.
_JUMP, _LEAST_HEIGHT, _LEAST_HEIGHT_OF_START = 5, 0.1, 0.02
_NORM_OVER_RECENT, _NORM_OVER_HIGHEST = 10, 2
_HUGE = 10  # At the run's end, so many times the least jump leaves no doubt.
_PATIENCE = 50  # A jump has so many steps to come back.
_BACK_SIGMAS, _BACK_SHARE, _BACK_SHARE_OF_START = 4, 0.1, 0.02
_CULPRIT_OVER_LEVEL = 3
_UNSEEN_CULPRITS = 5  # A ruined model may not show that the next batches are bad too.
_UNDONE, _UNDONE_WITHIN = 10, 20
# A climb gives back this share of the fall so far, and ends at this multiple of the best level.
_CLIMB_SHARE, _CLIMB_OVER_BEST, _CLIMB_SIGMAS, _CLIMB_BLOCKS = 0.85, 1.5, 3, 3
# Less is needed if the rate is at a new height, and the gradient has grown with it.
_UNSTABLE_SHARE, _UNSTABLE_OVER_BEST, _UNSTABLE_RATE, _UNSTABLE_NORM = 0.2, 1.1, 1.2, 3
# Some losses rise before they have fallen, as a VQ-VAE's does.
_EARLY_STEPS, _EARLY_FALL, _EARLY_OVER_BEST = 100, 0.2, 10


class Reading(NamedTuple):
    """One step. `norm` is the gradient's, and it and `rate` are 0 if they are not known."""

    step: int
    loss: float
    norm: float = 0.0
    rate: float = 0.0
    is_undone: bool = False


class BlowUp(NamedTuple):
    """It began at the step `onset`, and was certain at the step `last`.

    Attributes:
        culprits: the first and the last step whose batch may be to blame, unless it was a climb.
    """

    onset: int
    last: int
    culprits: list[int]
    nonfinite: bool
    cause: str


@dataclass
class Detector:
    """It knows three kinds: a jump that stays up, a slow climb, and steps that are not finite.

    Its fields are the checkpoint's keys.

    Attributes:
        may_climb: the loss need not fall, as a GAN's, so that only the other kinds count.
        losses, norms: those of the recent calm steps. `calm_steps` counts all such steps.
        usual, sigma: the recent losses' median and noise.
        jump: the step, loss and norm of each step since a jump that has not come back yet.
        best: the lowest level so far. `best_sigma`, `best_norm` and `best_rate` are of that time.
        left_best: the last step at which the level was near that.
        climb_norm: the highest norm since then.
        high_blocks: for how many blocks in a row the level has been that of a climb.
    """

    may_climb: bool = False
    step: int = 0
    calm_steps: int = 0
    start: float = 0.0
    losses: list[float] = field(default_factory=list)
    norms: list[float] = field(default_factory=list)
    highest_norm: float = 0.0
    rate: float = 0.0
    highest_rate: float = 0.0
    usual: float = 0.0
    sigma: float = 0.0
    loss_limit: float = math.inf
    norm_limit: float = math.inf
    jump: list[tuple[int, float, float]] = field(default_factory=list)
    undone: list[int] = field(default_factory=list)
    best: float = math.inf
    best_sigma: float = 0.0
    best_norm: float = 0.0
    best_rate: float = 0.0
    left_best: int = 0
    climb_norm: float = 0.0
    high_blocks: int = 0

    def read(self, reading: Reading) -> BlowUp | None:
        self.step, loss, norm, self.rate, is_undone = reading
        self.highest_rate = max(self.highest_rate, self.rate)
        if is_undone or not math.isfinite(loss):
            return self._read_nonfinite(loss, is_undone)
        # A loss that only drifts over the limit is a climb.
        is_sudden = loss > self.loss_limit and 2 * (loss - self.losses[-1]) > loss - self.usual
        if self.jump or is_sudden or norm > self.norm_limit:
            self.jump.append((self.step, loss, norm))
            return self._follow_jump()
        self.losses.append(loss)
        self.norms.append(norm)
        self.calm_steps += 1
        if self.calm_steps < _BLOCK or not self.calm_steps % _BLOCK:
            self._renew_limits()
            if self.calm_steps >= _LEVEL_STEPS:
                return self._follow_level()
        return None

    def conclude(self) -> BlowUp | None:
        """At the run's end, where a blow-up has had no time to come back."""
        if not self.jump:
            level = median(self.losses[-_BLOCK:] or [0])
            return self._climb(level) if self.high_blocks and self._has_climbed(level) else None
        # A few hard examples can make a few high losses, but hardly such a gradient too.
        is_sure = len(self.jump) > _BLOCK or any(n > self.norm_limit for *_, n in self.jump)
        is_huge = self.jump[0][1] - self.usual > _HUGE * (self.loss_limit - self.usual)
        return self.doubt() if is_sure or is_huge else None

    def doubt(self) -> BlowUp | None:
        """A jump that has not been seen to come back."""
        later = self.jump[1:][-_BLOCK:]
        is_back = later and not self._is_high(later[len(later) // 2 :])
        return self._jump() if self.jump and not is_back else None

    def _read_nonfinite(self, loss: float, is_undone: bool) -> BlowUp | None:
        step = self.step
        self.undone = [n for n in self.undone if n > step - _UNDONE_WITHIN] + [step]
        if is_undone and len(self.undone) < _UNDONE:
            return None
        if is_undone:
            onset = self.undone[0]
            cause = f"{_UNDONE} of the steps {onset} to {step} produced NaN or inf."
        else:  # The update before may have been the one that ruined the weights.
            onset = step - 1
            cause = f"The loss was {loss} at step {step}, and nothing undid that step."
        if self.jump and self.jump[0][0] <= onset:
            onset, cause = self.jump[0][0], f"{self._describe_jump()}. {cause}"
        return BlowUp(onset, step, [onset, step], True, cause)

    def _renew_limits(self) -> None:
        losses, norms = self.losses, self.norms
        del losses[:-_RECENT_STEPS], norms[:-_RECENT_STEPS]
        if self.calm_steps <= _START_STEPS:
            self.start = median(losses)
        self.highest_norm = max(self.highest_norm, *norms[-_BLOCK:])
        usual, self.sigma = median_and_sigma(losses[-_LEVEL_STEPS:])
        self.usual = usual
        # The first few losses say little of the noise.
        least = abs(usual) * (2 if self.calm_steps < _BLOCK else _LEAST_HEIGHT)
        height = max(max(losses) - usual, least, _LEAST_HEIGHT_OF_START * abs(self.start))
        self.loss_limit = usual + _JUMP * height if height else math.inf
        norm_limit = max(_NORM_OVER_RECENT * max(norms), _NORM_OVER_HIGHEST * self.highest_norm)
        self.norm_limit = norm_limit or math.inf

    def _follow_jump(self) -> BlowUp | None:
        if len(self.jump) <= _BLOCK:
            return None
        if self._is_high(latest := self.jump[-_BLOCK:]):
            return self._jump() if len(self.jump) >= _PATIENCE else None
        # It has come back, but the latest steps may hold the next one's beginning.
        while latest and latest[0][1] <= self.loss_limit and latest[0][2] <= self.norm_limit:
            del latest[0]
        self.jump = latest
        return None

    def _is_high(self, steps: list[tuple[int, float, float]]) -> bool:
        level, norm = median([x for _, x, _ in steps]), median([x for *_, x in steps])
        margin = max(
            _BACK_SIGMAS * self.sigma,
            _BACK_SHARE * abs(self.usual),
            _BACK_SHARE_OF_START * abs(self.start),
        )
        if self.calm_steps < _BLOCK:
            margin = self.loss_limit - self.usual
        # A loss that falls explains a larger gradient, as after layers are unfrozen.
        is_steep = norm > self.norm_limit and level >= self.usual - self.sigma
        return level > self.usual + margin or is_steep

    def _jump(self) -> BlowUp:
        onset, level = self.jump[0][0], median([x for _, x, _ in self.jump[-_BLOCK:]])
        limit = max(self.loss_limit, self.usual + _CULPRIT_OVER_LEVEL * (level - self.usual))
        last = max(
            (n for n, x, norm in self.jump if x > limit or norm > self.norm_limit), default=onset
        )
        _, loss, norm = self.jump[-1]
        now = f"the loss was {loss:.3g}" + (f" and the gradient norm {norm:.3g}" if norm else "")
        stays = f", and had not come back by step {self.step}, where {now}" * (self.step > onset)
        culprits = [onset, min(last + _UNSEEN_CULPRITS, self.step)]
        return BlowUp(onset, self.step, culprits, False, f"{self._describe_jump()}{stays}.")

    def _describe_jump(self) -> str:
        step, loss, norm = self.jump[0]
        if loss > self.loss_limit:
            return f"The loss jumped from about {self.usual:.3g} to {loss:.3g} at step {step}"
        usual = median(self.norms)
        return f"The gradient norm jumped from about {usual:.3g} to {norm:.3g} at step {step}"

    def _follow_level(self) -> BlowUp | None:
        level, norm = self.usual, max(self.norms[-_LEVEL_STEPS:])
        if level < self.best:
            self.best, self.best_sigma = level, self.sigma
            self.best_norm, self.best_rate = norm, self.highest_rate
        if level <= self.best + self.best_sigma:
            self.left_best, self.climb_norm = self.step, 0.0
        self.climb_norm = max(self.climb_norm, norm)
        self.high_blocks = self.high_blocks + 1 if self._has_climbed(level) else 0
        return self._climb(level) if self.high_blocks >= _CLIMB_BLOCKS else None

    def _has_climbed(self, level: float) -> bool:
        share, multiple = _CLIMB_SHARE, _CLIMB_OVER_BEST
        is_faster = self.rate > _UNSTABLE_RATE * self.best_rate
        if is_faster and self.climb_norm > _UNSTABLE_NORM * self.best_norm:
            share, multiple = _UNSTABLE_SHARE, _UNSTABLE_OVER_BEST
        has_fallen = self.start - self.best > _EARLY_FALL * abs(self.start)
        if self.left_best < _EARLY_STEPS and not has_fallen:
            multiple = _EARLY_OVER_BEST
        rise = max(share * (self.start - self.best), _CLIMB_SIGMAS * self.best_sigma)
        return not self.may_climb and level > max(self.best + rise, multiple * abs(self.best))

    def _climb(self, level: float) -> BlowUp:
        cause = (
            f"The loss has climbed since step {self.left_best}, from about {self.best:.3g} to "
            f"{level:.3g} at step {self.step}."
        )
        return BlowUp(self.left_best, self.step, [], False, cause)
