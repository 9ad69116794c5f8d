"""Keeping the batch of a step that may be a spike, until the rows show whether it was one.

Rows arrive late, and the loss of several ranks is known only then. So each rank holds its own
loss against a limit that is lower than the curve's.
"""

import dataclasses
import math
import statistics
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stoker._algorithms.batch_group import BatchGroup, batches_in
from stoker._algorithms.step_losses import StepLosses
from stoker._log.history import reader_of
from stoker._log.log import Log
from stoker._loop.step_examples import StepExamples
from stoker._parallel import ranks
from stoker._probing.sandbox import Sandbox
from stoker._run.findings import Finding
from stoker._utils import trees
from stoker.doctor import _saved_batches as saved_batches
from stoker.doctor._checks.curves import LossCurve
from stoker.doctor._naming import first_few, name_rows
from stoker.evaluation._example_losses import Unreduced, reader_for

_FOLDER = "spikes"
_RECENT_STEPS = 30
_OVER_RECENT, _OVER_USUAL = 2.0, 0.75  # A spike needs at least 3 and 1.
_MOST_KEPT, _IN_STEPS = 3, 20  # In a climb, every step is above the limit.
_FIRST_REPLAYS, _STEPS_PER_REPLAY, _REPLAY_TOLERANCE = 8, 1000, 0.25
_RANKS_SHOWN = 3


@dataclass
class Suspects:
    """Its fields are the checkpoint's keys.

    Attributes:
        recent: this rank's last losses, cut off at the `limit` of their time.
        steps: the last few that were kept.
        kept: by step, what to say of the batch, and the bytes of its file.
    """

    recent: list[float] = field(default_factory=list)
    limit: float = math.inf
    steps: list[int] = field(default_factory=list)
    replays: int = 0
    kept: dict[int, tuple[str, Any]] = field(default_factory=dict)

    def note(self, step: int, loss: float) -> bool:
        """The result is whether to `keep` the step."""
        limit = self.limit
        self.recent.append(loss if loss < limit else limit)
        return loss > limit and sum(step - n < _IN_STEPS for n in self.steps) < _MOST_KEPT

    def renew_limit(self) -> None:
        del self.recent[:-_RECENT_STEPS]
        if self.recent:
            usual = statistics.median(self.recent)
            near = max(self.recent) - usual
            self.limit = usual + max(_OVER_RECENT * near, _OVER_USUAL * abs(usual))

    def keep(self, step: int, loss: float, examples: StepExamples, *, saves: bool) -> None:
        self.steps = [*self.steps[1 - _MOST_KEPT :], step]
        losses = _example_losses(examples.losses)
        if losses is None and self.replays < _FIRST_REPLAYS + step // _STEPS_PER_REPLAY:
            self.replays += 1
            losses = _replayed_losses(examples, loss)
        self._keep(step, examples, losses, _blame(losses, self.limit), saves)

    def keep_skipped(self, step: int, examples: StepExamples, *, saves: bool) -> None:
        """For a batch that the algorithm did not get. All ranks call it."""
        losses = _replayed_losses(examples, None) if examples.has_any() else None
        text, rows = _blame(losses, self.limit)
        is_elsewhere = any(ranks.all_gather(bool(rows))) and not rows
        if examples.has_any() and not is_elsewhere:
            with suppress(Exception):  # An error on this rank alone would part the ranks.
                self._keep(step, examples, losses, (text if rows else "", rows), saves)

    def _keep(
        self,
        step: int,
        examples: StepExamples,
        losses: Tensor | None,
        blame: tuple[str, list[int]],
        saves: bool,
    ) -> None:
        text, rows = blame
        names, indices = name_rows(examples, rows, None if losses is None else len(losses))
        file = None
        if saves:
            extras = {} if losses is None else {"losses": losses}
            content = saved_batches.encode(examples.losses.batch, indices, extras)
            file = np.frombuffer(content, np.uint8)  # A checkpoint keeps bytes in its JSON.
        self.kept[step] = (f"{text} {names}".lstrip(), file)

    def drop_judged(self, step: int, curve: LossCurve) -> None:
        """After the curve has read the row of `step`."""
        first = curve.block[0][0] if curve.block else step + 1
        spike = curve.spike[0] if curve.spike else None
        self.kept = {n: each for n, each in self.kept.items() if n >= first or n == spike}

    def explain(self, found: Finding, log: Log) -> Finding:
        """Add the examples to a spike's finding, and save its batch. All ranks call it."""
        text, file = self.kept.get(found.step, (None, None))
        if text and ranks.world_size() > 1:
            text = f"On rank {ranks.rank()}: {text}"
        if file is not None and log.run_dir and not reader_of(log).has_lost_folder():
            try:
                path = saved_batches.save(file.tobytes(), log.run_dir / _FOLDER, found.step)
                text = f"{text} The batch is saved in the run's folder, as {_FOLDER}/{path.name}."
            except Exception as failure:
                text = f"{text} The batch could not be saved ({failure})."
        texts = [each for each in ranks.all_gather(text) if each]
        if others := len(texts[_RANKS_SHOWN:]):
            texts[_RANKS_SHOWN:] = [f"{others} more of the ranks have kept their batches."]
        texts = texts or ["Its batch was not kept."]
        return dataclasses.replace(found, message=" ".join([found.message, *texts]))


def _example_losses(step: StepLosses) -> Tensor | None:
    if not (parts := step.parts()):
        return None
    each = [(x.result() if isinstance(x, Unreduced) else x).losses for x in parts]
    return torch.cat(each).float().cpu() if all(x.ndim == 1 for x in each) else None


def _replayed_losses(examples: StepExamples, loss: float | None) -> Tensor | None:
    """A pass after the step's update counts only if it gives about the step's `loss`."""
    if not examples.updater or not reader_for(examples.updater.forward.pipeline.evaluator):
        return None
    forward = examples.updater.forward.eager()
    again, batch = StepLosses(forward.pipeline), examples.losses.batch
    again.is_wanted = True
    again.begin(batch)
    present = BatchGroup(trees.clone(each) for each in batches_in(batch) if each is not None)
    with suppress(Exception), Sandbox(forward.pipeline).run(), torch.no_grad():
        (pieces, weights), parts, total = forward.micro_batches(present), [], 0.0
        for piece, weight in zip(pieces, weights, strict=True):
            own, diagnostic, output = forward(piece)
            parts.append(again.take(forward.pipeline, piece, diagnostic, output))
            total += weight and own.item() * weight / sum(weights)
            del output
        again.offer(forward.pipeline, batch, parts)
        if loss is None or math.isclose(total, loss, rel_tol=_REPLAY_TOLERANCE):
            return _example_losses(again)
    return None


def _blame(losses: Tensor | None, limit: float) -> tuple[str, list[int]]:
    """The fewest rows without which the mean would be within the limit, worst first."""
    if losses is None:
        return "The per-example losses are not known. Add `ExampleMonitor` to record them.", []
    values = losses.double().numpy()
    rows = np.argsort(-values, kind="stable")[: np.count_nonzero(~np.isnan(values))]
    rests = np.cumsum(values[rows][::-1])[::-1] / np.arange(len(rows), 0, -1)
    count = int(np.count_nonzero(rests > limit))
    if not count or count > max(1, len(rows) // 2):
        return "It does not come from a few of the batch's examples.", []
    blamed = rows[:count].tolist()
    noun, own = ("example", "a loss") if count == 1 else ("examples", "losses")
    return (
        f"It comes from {noun} {first_few(blamed)} of the batch's {len(values)}, counted from 0, "
        f"with {own} of {first_few([f'{value:.3g}' for value in values[blamed]])}."
    ), blamed
