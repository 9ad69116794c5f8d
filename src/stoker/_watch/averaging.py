"""Each step's mean over the ranks, which only the main one works out."""

import itertools
import math
import threading
import time
from collections.abc import Callable
from typing import Any

from stoker._errors import warn
from stoker._loop.recorder import merged
from stoker._watch.mailbox import Mailbox
from stoker._watch.transfers import Numbers

# A step's place is the number of epochs that its rank has ended in this block, and its position
# in the next. Ranks that have unequal epochs thus line up again at the start of each.
Place = tuple[int, int]

PATIENCE_SECONDS = 10.0


class Sender:
    """On each other rank: reports its steps to the main one, and never waits for it.

    Args:
        collect: called from a thread when the main rank asks, as this one may be waiting for it in
            a collective of the user's. It must call `add` and `send`.
    """

    def __init__(self, mailbox: Mailbox, collect: Callable[[], Any]) -> None:
        self._mailbox, self._collect = mailbox, collect
        self._steps: list[tuple[Place, Numbers]] = []
        self._reached: Place = (0, 0)
        self._sent = self._reached
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._answer, name="stoker-ranks", daemon=True)
        mailbox.post(opens=True, reached=self._reached)
        self._thread.start()

    def add(self, values: Numbers) -> None:
        self._reached = (self._reached[0], self._reached[1] + 1)
        self._steps.append((self._reached, values))

    def end_epoch(self) -> None:
        self._reached = (self._reached[0] + 1, 0)
        self.send()

    def send(self) -> None:
        if self._sent != self._reached:
            steps, self._steps, self._sent = self._steps, [], self._reached
            self._mailbox.post(steps=steps, reached=self._reached)

    def close(self, error: str | None) -> None:
        self._closing.set()
        self._thread.join()
        self._mailbox.post(steps=self._steps, reached=self._reached, ends=True, error=error)

    def _answer(self) -> None:
        # The pause grows with the ranks, as one process serves all their questions.
        answered, pause = 0, max(0.02, self._mailbox.size / 1000)
        while not self._closing.wait(pause):
            if (asked := self._mailbox.count("asked")) > answered:
                answered = asked
                self._collect()


class Averager:
    """On the main rank: holds each step back until the other ranks have reported it."""

    def __init__(self, mailbox: Mailbox, step: int) -> None:
        self._mailbox = mailbox
        self._own: dict[int, Numbers] = {}
        self._others: dict[int, dict[Place, Numbers]] = {}
        self._reached: dict[int, Place] = dict.fromkeys(range(1, mailbox.size), (0, 0))
        self._epoch_starts = [step]
        self._silent: set[int] = set()  # Nothing waits for these until they report again.
        self._deadline = math.inf
        self._has_warned = False

    def add(self, step: int, values: Numbers) -> None:
        self._own[step] = values

    def end_epoch(self, step: int) -> None:
        self._epoch_starts.append(step)

    def take(self, *, wait: bool) -> list[tuple[int, Numbers]]:
        """The means of the oldest steps that all have reported. With `wait`, of all steps."""
        means = self._take_complete()
        while self._own:
            self._mailbox.count("asked", 1)
            self._deadline = min(self._deadline, time.monotonic() + PATIENCE_SECONDS)
            if time.monotonic() > self._deadline:
                self._give_up_on(self._behind(next(iter(self._own))))
            elif wait:
                time.sleep(0.002)
            else:
                break
            means += self._take_complete()
        return means

    def take_at_once(self) -> list[tuple[int, Numbers]]:
        """After a failure, the others may never report."""
        means = self._take_complete()
        return means + [(step, self._mean(step)) for step in list(self._own)]

    def _take_complete(self) -> list[tuple[int, Numbers]]:
        self._read()
        steps = list(itertools.takewhile(lambda step: not self._behind(step), self._own))
        means = [(step, self._mean(step)) for step in steps]
        if steps:
            self._deadline = math.inf
            for rank, reports in self._others.items():
                done = self._place(steps[-1], rank)
                self._others[rank] = {at: report for at, report in reports.items() if at > done}
        return means

    def _mean(self, step: int) -> Numbers:
        reports = [self._own.pop(step)]
        reports += [each.get(self._place(step, rank), {}) for rank, each in self._others.items()]
        mean = merged([{key: (x, 1) for key, x in report.items()} for report in reports])
        return {key: value for key, (value, _) in mean.items()}

    def _read(self) -> None:
        for message in self._mailbox.fetch():
            rank = message["rank"]
            if message.get("opens"):
                self._others[rank] = {}
            if rank not in self._others:  # It was left by a process from before a restart.
                continue
            self._others[rank] |= {tuple(at): values for at, values in message.get("steps", ())}
            self._reached[rank] = tuple(message["reached"])
            self._silent.discard(rank)
            if message.get("ends"):
                self._silent.add(rank)
            if error := message.get("error"):
                warn(f"Rank {rank} has failed with {error}. The logged means continue without it.")

    def _give_up_on(self, ranks: list[int]) -> None:
        self._silent.update(ranks)
        if not self._has_warned:
            self._has_warned = True
            warn(
                f"The ranks {ranks} have not reported a step for {PATIENCE_SECONDS:g} s, so the "
                "logged means leave them out until they do. Open watch on every rank, and call "
                "run.step and run.end_epoch on each."
            )

    def _behind(self, step: int) -> list[int]:
        heard = (rank for rank in self._reached if rank not in self._silent)
        return [rank for rank in heard if self._reached[rank] < self._place(step, rank)]

    def _place(self, step: int, rank: int) -> Place:
        """A rank that ends no epochs, as when only the main one calls `end_epoch`, counts on."""
        starts = self._epoch_starts
        epoch = min(self._reached[rank][0], len(starts) - 1)
        while starts[epoch] >= step:
            epoch -= 1
        return epoch, step - starts[epoch]
