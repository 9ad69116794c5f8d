"""What the checks of a loop share."""

from collections import Counter
from collections.abc import Callable, Hashable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import ClassVar

from torch import nn
from torch.optim import Optimizer

from stoker._run.findings import Finding, Severity
from stoker._watch.loop_bugs.events import Listener
from stoker._watch.sites import Site, with_site
from stoker.doctor._patient import finding

_EVERY_TIME = 8
_STREAK = 3  # What a loop does at so many updates in a row, it does not do by chance.


@dataclass
class Loop:
    """What is known of the loop. Torch's calls are counted only while a window is open.

    Attributes:
        steps: the calls of `run.step` in this process.
        steps_left: how many more are planned.
        epochs: how many have ended.
        epoch_steps: the length of one, in steps.
        site: the line of the last backward pass that was seen.
    """

    model: nn.Module
    optimizers: list[Optimizer]
    report: Callable[[Finding], None]
    steps: int = 0
    steps_left: int | None = None
    epochs: int = 0
    epoch_steps: float | None = None
    batches: int = 0
    backwards: int = 0
    updates: int = 0
    site: Site | None = None
    reported: set[str] = field(default_factory=set)


class Check(Listener):
    """It hears of a step's calls only within windows, and starts afresh at each."""

    codes: ClassVar[tuple[str, ...]]

    def __init__(self, loop: Loop) -> None:
        self.loop = loop
        self._streaks: Counter[Hashable] = Counter()

    def on_attach(self, stack: ExitStack) -> None: ...

    def on_window_end(self) -> None: ...

    def look(self) -> None:
        """Called at each step of a window, and ever more rarely outside."""

    def conclude(self) -> None: ...

    def has_streak(self, key: Hashable, happened: bool) -> bool:
        """Count one more update, and say whether it has now happened at several in a row."""
        self._streaks[key] = self._streaks[key] + 1 if happened else 0
        return self._streaks[key] >= _STREAK

    def report(
        self,
        code: str,
        message: str,
        fix: str,
        site: Site | None,
        severity: Severity = "warning",
        where: str | None = None,
    ) -> None:
        if code not in self.loop.reported:
            self.loop.reported.add(code)
            self.loop.report(finding(code, with_site(message, site), fix, severity, where=where))


def is_due(count: int) -> bool:
    """Whether to look at this occurrence: each of the first few, then each power of two."""
    return count <= _EVERY_TIME or count.bit_count() == 1
