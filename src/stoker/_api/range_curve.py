"""Reading the curve of a range test."""

import math
import statistics
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from stoker._errors import import_extra

if TYPE_CHECKING:
    from numpy.typing import NDArray

_BASELINE, _RECENT = 10, 3  # So many of the first and of the last losses are compared.
_SMOOTHING = 0.025  # This is the width of the mean, as a share of the steps.
_MARGIN = 10  # The lowest loss comes late, at a rate that is already too high to stay at.
_NOISE_LEVELS = 1.5


class RangeTest:
    """The result of `find_lr`.

    Attributes:
        rates: Each step's learning rate. With several parameter groups, it is that of the group
            with the highest learning rate.
        losses: Each step's loss.
        suggestion: A tenth of the learning rate at which the smoothed loss was lowest, or `None` if
            the loss never fell.
        doubt: A text that says why there is no suggestion, or why it may be too low. Otherwise it
            is `None`.
    """

    def __init__(self, rates: "NDArray[Any]", losses: "NDArray[Any]") -> None:
        self.rates, self.losses = rates, losses
        self.suggestion: float | None = None
        self.doubt: str | None = None
        finite = losses[np.isfinite(losses)]  # Only the last can be otherwise.
        self._smoothed = _smoothed(finite)
        # Only the first loss is from before an update. A fall after a blow-up is no learning.
        if len(finite) <= _BASELINE or self._smoothed.min() > finite[0] + abs(finite[0]):
            worst = int(losses[: _BASELINE + 1].argmax() if len(finite) > _BASELINE else -1)
            self.doubt = (
                f"The loss was {losses[worst]:.3g} at a learning rate of {rates[worst]:.2g} "
                "already, so find_lr has no suggestion. Lower `start`, or call examine() to look "
                "for another cause."
            )
            return
        if len(finite) < len(losses) and finite[-1] <= finite[:_BASELINE].max():
            self.doubt = (
                f"The loss was {losses[-1]:.3g} at a learning rate of {rates[-1]:.2g}, though it "
                "had not risen before, so find_lr may have stopped too early. Look for a corrupt "
                "batch, or pass on_nonfinite='skip'."
            )
        lowest = int(self._smoothed.argmin())
        if finite[:_BASELINE].mean() - self._smoothed[lowest] <= _NOISE_LEVELS * _noise(finite):
            self.doubt = self.doubt or (
                f"The loss did not fall at any learning rate from {rates[0]:.2g} to "
                f"{rates[-1]:.2g}, beyond the noise between batches, so find_lr has no suggestion. "
                "Give it more `steps` or larger batches, or call examine() to see if the model can "
                "learn."
            )
            return
        self.suggestion = float(f"{rates[lowest] / _MARGIN:.2g}")
        if lowest >= len(losses) - _RECENT and not has_diverged(losses.tolist()):
            self.doubt = (
                f"The loss was still falling at the highest learning rate, {rates[-1]:.2g}, so "
                "find_lr's suggestion may be too low. Raise `end`."
            )

    def __repr__(self) -> str:
        span = f"{len(self.rates)} learning rates from {self.rates[0]:.2g} to {self.rates[-1]:.2g}"
        return f"<Range test of {span}: suggestion {self.suggestion}>"

    def plot(self) -> Any:
        """Return a Plotly figure of the loss against the learning rate. Needs the `view` extra."""
        figure = import_extra("plotly.graph_objects", "view", "plot()").Figure()
        rates, smoothed = self.rates[: len(self._smoothed)], self._smoothed
        line = {"color": "#3b74e8"}
        figure.add_scatter(
            x=rates, y=self.losses[: len(rates)], name="loss", line=line, opacity=0.3
        )
        figure.add_scatter(x=rates, y=smoothed, name="smoothed", line=line)
        if self.suggestion:
            loss = np.interp(math.log(self.suggestion), np.log(rates), smoothed)
            name, marker = f"suggestion: {self.suggestion:g}", {"size": 11, "color": "#ee7420"}
            figure.add_scatter(x=[self.suggestion], y=[loss], name=name, marker=marker)
            # The diverged end would flatten the part that matters.
            low, fall = smoothed.min(), smoothed[0] - smoothed.min()
            figure.update_yaxes(range=[low - fall / 3, smoothed[0] + fall])
        figure.update_xaxes(type="log", title_text="learning rate", exponentformat="e")
        return figure.update_yaxes(title_text="loss").update_layout(template="plotly_white")


def has_diverged(losses: Sequence[float]) -> bool:
    """Losses may be negative, and one bad batch is no divergence."""
    if not math.isfinite(losses[-1]):
        return True
    if len(losses) < _BASELINE + _RECENT:
        return False
    first = losses[:_BASELINE]
    room = max(abs(statistics.fmean(first)), max(first) - min(losses))
    return min(losses[-_RECENT:]) > max(first) + room


def _smoothed(losses: "NDArray[Any]") -> "NDArray[Any]":
    """A median drops single bad batches. The mean is two-sided, so that it does not lag."""
    if not len(losses):
        return losses
    padded = np.pad(losses, 1, mode="edge")
    medians = np.median([padded[:-2], losses, padded[2:]], axis=0)
    # The diverged end must not reach back into the mean, and hide the lowest point.
    medians = medians.clip(max=2 * medians[:_BASELINE].max() - medians.min())
    places = np.arange(len(losses))
    distances = (places[:, None] - places) / max(1.0, _SMOOTHING * len(losses))
    weights = np.exp(-0.5 * distances**2)
    return weights @ medians / weights.sum(1)


def _noise(losses: "NDArray[Any]") -> float:
    """About the standard deviation between batches, from the steps that have learned the least."""
    early = losses[: max(_BASELINE, len(losses) // 3)]
    return float(np.median(np.abs(np.diff(early))))
