"""The one way in which built-in extensions and replays go beyond a loop's public API."""

from typing import Any

from stoker._algorithms.step_runner import StepRunner
from stoker._loop.persistence import Persistence
from stoker._loop.recorder import Recorder
from stoker._loop.step_examples import StepExamples


class Controls:
    """They are no public attribute of `MainLoop`, because all that is public is kept forever."""

    # These two are made by each call of `run()`.
    step_runner: StepRunner
    examples: StepExamples

    def __init__(self, persistence: Persistence, recorder: Recorder) -> None:
        self.persistence, self.recorder = persistence, recorder
        self.is_running = False


def controls_of(loop: Any) -> Controls:
    return loop._controls  # noqa: SLF001
