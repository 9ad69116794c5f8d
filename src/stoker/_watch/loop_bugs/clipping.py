"""Where the gradients are clipped and unscaled."""

from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

from stoker._algorithms.optimizers import parameters_of
from stoker._watch.loop_bugs.base import Check, Loop
from stoker._watch.sites import Site, user_site

_ONLY_MEASURES = 1e6  # Such a `max_norm` is a way to read the norm.
_LEAST_SCALED_LIMIT = 0.01  # A `max_norm` above this share of the scale was multiplied by it.


class Clipping(Check):
    codes = ("misplaced-clipping", "scaled-gradients")

    def __init__(self, loop: Loop) -> None:
        super().__init__(loop)
        self.max_norm: float | None = None
        self._updated_at: dict[int, int] = {}  # The count of backward passes, for each parameter.
        self._idle_clip: tuple[Site | None] | None = None
        self._has_clipped = self._has_unscaled = self._ever_unscales = self._scales = False
        self._scaled_clip: tuple[Site | None, float | None] | None = None

    def on_scale(self, scaler: GradScaler) -> None:
        # A subclass, such as FSDP's, may unscale unseen.
        self._scales = type(scaler).unscale_ is GradScaler.unscale_

    def after_backward(self) -> None:
        self._has_unscaled, self._scaled_clip = False, None

    def before_unscale(self) -> None:
        self._has_unscaled = self._ever_unscales = True

    def before_clip(self, parameters: list[Tensor], max_norm: float | None) -> None:
        if max_norm is not None and float(max_norm) >= _ONLY_MEASURES:
            return
        is_fresh = any(
            p.grad is not None and self._updated_at.get(id(p)) != self.loop.backwards
            for p in parameters
        )
        if not is_fresh:
            self._idle_clip = (user_site(),)
            return
        self._has_clipped = True
        if self._scales and not self._has_unscaled:
            self._scaled_clip = (user_site(), max_norm)
        elif max_norm is not None:
            self.max_norm = float(max_norm)

    def before_scaler_step(self, scaler: GradScaler, optimizer: Optimizer) -> None:
        self._ever_unscales = True
        if self._scaled_clip and "misplaced-clipping" not in self.loop.reported:
            (site, limit), scale = self._scaled_clip, scaler.get_scale()
            if (1.0 if limit is None else float(limit)) < _LEAST_SCALED_LIMIT * scale:
                self.report(
                    "misplaced-clipping",
                    f"The gradients are clipped while they are still scaled by {scale:g}, so the "
                    f"clipping threshold is in effect {scale:g} times lower.",
                    "Call `scaler.unscale_(optimizer)` before clipping.",
                    site,
                    "error",
                )

    def after_update(self, optimizer: Optimizer) -> None:
        parameters = parameters_of(optimizer)
        if not parameters or self._updated_at.get(id(parameters[0])) == self.loop.backwards:
            return
        self._updated_at |= dict.fromkeys(map(id, parameters), self.loop.backwards)
        is_idle = bool(self._idle_clip) and not self._has_clipped
        if self.has_streak("idle", is_idle) and self._idle_clip:
            self.report(
                "misplaced-clipping",
                "The gradients are clipped after the optimizer's step or before the backward "
                "pass, so clipping has no effect.",
                "Clip between `backward()` and `optimizer.step()`.",
                self._idle_clip[0],
            )
        if self.has_streak("scaled", self._scales and not self._ever_unscales):
            self.report(
                "scaled-gradients",
                "A `GradScaler` scales the loss, but the optimizer steps on gradients that were "
                "never unscaled or checked for overflow.",
                "Call `scaler.step(optimizer)` and `scaler.update()`, not `optimizer.step()`.",
                user_site(),
            )
        self._idle_clip, self._has_clipped = None, False

    def on_window_end(self) -> None:
        self._updated_at, self._idle_clip, self._scaled_clip = {}, None, None
