"""Reading the loss curves as their rows arrive. It all depends on the rows alone, not on when."""

import copy
import itertools
import math
import statistics
from dataclasses import dataclass, field
from typing import NamedTuple

from stoker._run.findings import Finding
from stoker._utils.robust import median_and_sigma
from stoker.doctor._patient import finding

BLOCK = 10
_BASELINE_STEPS, _RECENT_STEPS, _START_STEPS, _MAX_MEANS = 60, 30, 3, 64
_LEVEL_MEANS = 3
_WARM_UP_RISE = 1.01  # A rate that has risen by this factor, and still rises, is warming up.
_DEAD_RATE = 0.01
_EARLY_RISE, _EARLY_SPREAD = 5, 4  # These are multiples of the first losses.
# A block is high if it gives back this share of the fall so far, and this share of the best loss.
_RISE_OF_FALL, _RISE_OF_BEST = 0.7, 0.5
_RISE_BLOCKS, _FINAL_RISE_OF_START = 3, 10
_FLAT_MIN_MEANS, _FLAT_SIGMAS, _FLAT_RELATIVE_FALL = 6, 2.5, 0.0005
# A spike's height above the usual loss, in multiples of the noise and of earlier heights.
_SPIKE_SIGMAS, _SPIKE_OVER_HIGHEST, _SPIKE_OVER_RECENT = 10, 1.5, 3
_LONG_TAIL_SIGMAS, _LONG_TAIL_OVER_RECENT, _SMALL_BATCH_OVER_HIGHEST = 8, 8, 20
_CALM_HEIGHT, _CALM_OVER_RECENT, _CALM_SHARE_OF_FALL = 3, 10, 0.5  # A calm curve needs less.
_OVERFIT_SCORES, _OVERFIT_ACCURACY_GAIN, _OVERFIT_TRAIN_FALL = 3, 0.02, 0.1
_OVERFIT_RISE_OF_BEST, _OVERFIT_RISE_OF_FALL, _OVERFIT_SIGMAS = 0.25, 0.05, 4
_SIGMA_PER_BEND = 0.51  # This holds for normal noise.
_SPIKE_FIX = (
    "Look at that step's batch for corrupt inputs or targets. If the batch is fine, lower the "
    "learning rate or set `clip_norm`."
)

# A step, the validation loss and accuracy (or NaN), and the training loss.
Score = tuple[int, float, float, float]


class Verdict(NamedTuple):
    """`blames_a_batch` holds for a spike, and for a climb that began with one."""

    found: Finding
    blames_a_batch: bool = False


class Rates(NamedTuple):
    """The learning rate, read once a block.

    Attributes:
        last_alive: the last step at which it was more than a hundredth of its peak so far.
    """

    first: float = 0.0
    earlier: float = 0.0
    latest: float = 0.0
    peak: float = 0.0
    last_alive: float = math.inf

    def after(self, step: int, rate: float) -> "Rates":
        peak = max(self.peak, rate)
        last_alive = step if rate > _DEAD_RATE * peak else self.last_alive
        return Rates(self.first, self.latest, rate, peak, last_alive)

    @property
    def is_warming_up(self) -> bool:
        return self.latest > self.earlier and self.latest > _WARM_UP_RISE * self.first


@dataclass
class LossCurve:
    """The batch losses, judged a block at a time so that a step costs one `append`.

    Attributes:
        few_examples: batches are so small that one hard example can make a spike.
        need_not_fall: the run logs a reward or a return, or the model computes its own targets.
        first: the very first loss. `start` is the median of the first few.
        baseline: the recent losses. Like `highest`, it leaves out spikes.
        spike: the step, loss and usual loss of a spike that is not over yet.
        best: the lowest median of a block.
        risen: the step and median of the latest blocks, while they are high.
        means: the whole run's losses, each a mean over `span` blocks.
    """

    block: list[tuple[int, float]] = field(default_factory=list)
    few_examples: bool = False
    need_not_fall: bool = False
    start: float | None = None
    first: float = math.nan
    baseline: list[float] = field(default_factory=list)
    highest: float = -math.inf
    spike: tuple[int, float, float] | None = None
    best: float = math.inf
    best_spread: float = 0.0
    risen: list[tuple[int, float]] = field(default_factory=list)
    means: list[float] = field(default_factory=list)
    span: int = 1
    unmerged: list[float] = field(default_factory=list)

    @property
    def level(self) -> float:
        """The recent loss."""
        return statistics.fmean(self.means[-_LEVEL_MEANS:])

    def level_at(self, step: int) -> float:
        return self.means[max(0, min(step // (BLOCK * self.span), len(self.means)) - 1)]

    def close_block(self) -> Verdict | None:
        block, self.block = self.block, []
        losses = [loss for _, loss in block]
        values = sorted(losses)
        if self.start is None:
            first, later = losses[:_START_STEPS], losses[BLOCK // 2 :]
            self.start, self.first = statistics.median(first), first[0]
            if min(later, default=0) > _EARLY_RISE * max(first) > 0:  # It rose from the outset.
                self.best, self.best_spread = self.start, _EARLY_SPREAD * self.start
        self._add_mean(sum(values) / len(values))
        found = self._follow_rise(block[0][0], values, self.start)
        self._look_for_spike(block, values[-1], self.start)
        if found:
            self.spike = None
        elif self.spike and not self.risen and block[-1][0] >= self.spike[0] + BLOCK:
            found = self.report_spike()
        return found

    def conclude(self) -> Verdict | None:
        """What is still open when the run ends. The curve is unchanged, as the run may continue."""
        curve = copy.deepcopy(self)
        if curve.block and (found := curve.close_block()):
            return found
        levels = [level for _, level in curve.risen]
        limit = curve.best + _FINAL_RISE_OF_START * abs(curve.start or 0)
        if len(levels) > 1 and levels[-1] > max(levels[0], limit):
            return curve.report_rise()
        return curve.report_spike()

    def is_flat(self) -> bool:
        """Whether the last three quarters of the run show no fall beyond their noise."""
        means = self.means[len(self.means) // 4 :]
        if len(means) < _FLAT_MIN_MEANS:
            return False
        half = len(means) // 2
        early, late = statistics.fmean(means[:half]), statistics.fmean(means[-half:])
        noise = _noise(means) * math.sqrt(2 / half)
        return early - late <= max(_FLAT_SIGMAS * noise, _FLAT_RELATIVE_FALL * abs(late))

    def _add_mean(self, mean: float) -> None:
        self.unmerged.append(mean)
        if len(self.unmerged) == self.span:
            self.means.append(sum(self.unmerged) / self.span)
            self.unmerged = []
        if len(self.means) == _MAX_MEANS:
            pairs = zip(self.means[::2], self.means[1::2], strict=True)
            self.means = [(a + b) / 2 for a, b in pairs]
            self.span *= 2

    def _follow_rise(self, step: int, values: list[float], start: float) -> Verdict | None:
        median = values[len(values) // 2]
        if median < self.best and len(values) == BLOCK:
            self.best, self.best_spread = median, values[-2] - values[1]
        best = self.best
        margin = max(_RISE_OF_FALL * (start - best), _RISE_OF_BEST * abs(best), self.best_spread)
        lowest_fifth = values[len(values) // 5]
        if lowest_fifth <= best + margin:
            self.risen = []
        elif len(self.risen) <= _RISE_BLOCKS:
            self.risen.append((step, median))
            if len(self.risen) == _RISE_BLOCKS:
                return self.report_rise()
        return None

    def report_rise(self) -> Verdict:
        message = (
            f"The loss has climbed and stays up: it began at {self.start:.3g}, was at best about "
            f"{min(self.best, self.start or math.inf):.3g}, and is now about "
            f"{self.risen[-1][1]:.3g}."
        )
        fix = (
            "Lower the learning rate, add a warm-up or `clip_norm`, and check the loss's sign and "
            "what changed at this step."
        )
        step = self.risen[0][0]
        if self.spike and self.spike[0] < step + BLOCK:  # A later one is a part of the climb.
            step, loss, usual = self.spike
            message += f" The first jump was at step {step}, from about {usual:.3g} to {loss:.3g}."
            return Verdict(
                finding("diverging", message, _SPIKE_FIX, step=step), blames_a_batch=True
            )
        return Verdict(finding("diverging", message, fix, step=step))

    def _look_for_spike(self, block: list[tuple[int, float]], top: float, start: float) -> None:
        usual, limit = 0.0, math.inf
        if len(self.baseline) >= BLOCK and top > max(self.baseline):
            usual, limit = self._spike_limit(start)
        if top <= limit:
            self.baseline += [loss for _, loss in block]
            self.highest = max(self.highest, top)
        else:
            self.spike = self.spike or next((s, loss, usual) for s, loss in block if loss > limit)
            self.baseline += [loss for _, loss in block if loss <= limit]
        del self.baseline[:-_BASELINE_STEPS]

    def _spike_limit(self, start: float) -> tuple[float, float]:
        """The usual loss, and the loss above which a batch is a spike."""
        recent = self.baseline[-_RECENT_STEPS:]
        usual, sigma = median_and_sigma(recent)
        near = max(recent) - usual
        # Small batches have a long tail. There only a loss far above all before it counts.
        has_long_tail = max(self.baseline) - usual > _LONG_TAIL_SIGMAS * sigma
        factor = _LONG_TAIL_OVER_RECENT if has_long_tail else _SPIKE_OVER_RECENT
        above = max(_SPIKE_OVER_HIGHEST * (self.highest - usual), factor * near)
        if near < _CALM_HEIGHT * abs(usual):
            above = min(above, max(_CALM_OVER_RECENT * near, _CALM_SHARE_OF_FALL * (start - usual)))
        return usual, usual + max(above, _SPIKE_SIGMAS * sigma, abs(usual))

    def report_spike(self) -> Verdict | None:
        if not self.spike:
            return None
        (step, loss, usual), self.spike = self.spike, None
        is_modest = loss - usual < _SMALL_BATCH_OVER_HIGHEST * (self.highest - usual)
        found = finding(
            "loss-spike",
            f"The loss jumped to {loss:.3g} at step {step}, from about {usual:.3g} just before.",
            _SPIKE_FIX,
            "note" if self.few_examples and is_modest else "warning",
            step=step,
        )
        return Verdict(found, blames_a_batch=True)


def overfitting(name: str, scores: list[Score], start: float) -> Verdict | None:
    losses = [score[1] for score in scores]
    index = losses.index(min(losses))
    if len(scores) - index <= _OVERFIT_SCORES:
        return None
    (step, best, accuracy, trained), (_, last, _, now) = scores[index], scores[-1]
    rise = min(losses[-_OVERFIT_SCORES:]) - best
    # The loss rises a little as a good classifier grows sure of itself; that does no harm.
    recent_accuracy = statistics.fmean(score[2] for score in scores[-_OVERFIT_SCORES:])
    improves = recent_accuracy > accuracy + _OVERFIT_ACCURACY_GAIN
    enough = max(_OVERFIT_RISE_OF_BEST * abs(best), _OVERFIT_RISE_OF_FALL * abs(start - now))
    enough = max(enough, _OVERFIT_SIGMAS * _noise(losses[index:]))
    stalled = now > trained - _OVERFIT_TRAIN_FALL * abs(trained)
    if rise <= enough or stalled or now > last or improves:
        return None
    found = finding(
        "overfitting",
        f"`{name}` has risen from {best:.3g} at step {step} to {last:.3g}, while the training loss "
        f"fell from {trained:.3g} to {now:.3g}.",
        f"Stop earlier with `EarlyStopping({name!r}, patience=3, restore_best=True)`, or add data, "
        "augmentation, dropout or weight decay.",
    )
    return Verdict(found)


def _noise(values: list[float]) -> float:
    """The standard deviation around a trend, from second differences."""
    steps = [b - a for a, b in itertools.pairwise(values)]
    bends = [abs(b - a) for a, b in itertools.pairwise(steps)]
    return _SIGMA_PER_BEND * statistics.fmean(bends)
