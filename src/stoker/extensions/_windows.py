"""What `validate_every` adds to a loop."""

from collections.abc import Iterable
from typing import Any

from stoker._loop.controls import controls_of
from stoker._loop.extension import TrainingExtension
from stoker._loop.triggers import SimpleExtension


class TrainingWindow(SimpleExtension):
    """Every so many steps, logs the `train/*` means since it last fired, and starts new ones.

    The `Validation`s among its `followers` run at those steps too, unless they have triggers.
    """

    stage = "measure"
    leads_stage = True
    _logs_custom_keys = False

    def __init__(self, steps: int, followers: Iterable[TrainingExtension]) -> None:
        super().__init__(every_n_batches=steps)
        self.steps, self.followers = steps, list(followers)

    def do(self, which_callback: str, *args: Any) -> None:
        controls_of(self.main_loop).recorder.write_means(reset=True)
