"""Making a fork's first checkpoint and its history, in a scratch folder."""

import copy
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from stoker._algorithms.optimizers import as_list
from stoker._algorithms.schedulers import needs_count, needs_score
from stoker._algorithms.updater import Updater
from stoker._checkpoint.store import CheckpointStore
from stoker._checkpoint.weights import HELD_BEST
from stoker._errors import ResumeError, warn
from stoker._forking import recorded
from stoker._forking.parent import Parent
from stoker._forking.plan import Plan
from stoker._forking.repetition import Arrived, Repetition
from stoker._loop.main_loop import MainLoop
from stoker._media.base import Media, facts_of
from stoker._parallel import ranks
from stoker._resume.overriding import steps_in
from stoker._resume.policy import INHERITED, ORIGIN
from stoker._resume.settings import in_group, is_seed, new_seeds
from stoker._resume.setup import describe_fixed
from stoker._run.findings import Finding
from stoker._run.schema import HISTORY_FILE
from stoker._run.values import flatten, to_json, to_plain
from stoker._run.writer import LiveReader, Row, RunWriter
from stoker._utils.stateful import has_state
from stoker.extensions import Checkpoint
from stoker.extensions._recover.plan import Plan as Recoveries

_MOST_LISTED = 10


def warn_of_kept_values(lines: list[str]) -> None:
    listed = "\n  ".join(lines[:_MOST_LISTED])
    warn(
        f"The fork has its parent's state in place of what this script has set:\n  {listed}\n"
        "To change these, set them in an extension's on_resumption."
    )


class Branch(Repetition):
    """Saves the parent's state at the fork's step, and gives the script's settings back.

    The fork then resumes from that checkpoint, which gives its new settings their effect.

    Args:
        parent: only the main rank has it.
    """

    def __init__(self, loop: MainLoop, plan: Plan, parent: Parent | None) -> None:
        super().__init__(loop, plan, savers=Checkpoint)
        self._parent = parent
        self._saver = next((x for x in self._shared.values() if isinstance(x, Checkpoint)), None)
        self._no_best = copy.deepcopy(self._saver.state_dict()) if self._saver else {}
        self._config, self._fixed = flatten(loop.log.config), describe_fixed(loop.algorithm)
        self._persistence.checkpointer.marks = {INHERITED: True}
        self._persistence.saves = "best"

    def write_history(self, folder: Path, config: dict[str, Any]) -> None:
        """After `repeat`, on the main rank: the parent's own rows, as far as the checkpoint."""
        assert self._parent
        (folder / HISTORY_FILE).write_bytes(self._parent.image)
        writer = RunWriter(folder)
        writer.open()
        try:
            writer.progress.restore(self._status, 0.0)
            writer.progress.status["state"] = "interrupted"
            self._inherit(writer)
            Recoveries(LiveReader(writer)).cut(self._plan.step, writer)
            writer.forget_starts(self._plan.step)
            for name in ("checkpoints", "recent_steps"):
                writer.delete_entry(name)
            writer.set_entry("config", config)
            writer.set_entry(ORIGIN, {"run": self._parent.name, "step": self._plan.step})
            writer.commit()
        finally:
            writer.close()

    def copy_new_media(self, folder: Path) -> None:
        """The repeated step may have logged a key that the parent's row lacks."""
        names = (facts_of(x).get("file") for x in self._row.values() if isinstance(x, Media))
        self._run_writer.files.copy(filter(None, names), folder)

    def _adopt(self, undo: ExitStack) -> None:
        parts, foreign = self._persistence.optimizers(), self._foreign_schedulers()
        states = undo.enter_context(recorded.keeping_script_values(parts | foreign))
        self._script_states, self._seeds = states, self._initial_seeds()
        changed = {section for section, _ in self._changes} | self._plan.overridden
        sections = changed & parts.keys()
        for name in states.keys() & parts.keys():
            steered = {key for key, part in parts.items() if part is parts[name].optimizer}
            has_stepped = steps_in(states[name]) > 0 and not needs_score(parts[name])
            if has_stepped and sections & {name, *steered}:
                raise self._unchangeable(name, "it has stepped already. Build it anew")
        has_new_rate = any(
            isinstance(parts.get(section), Optimizer) and name.split()[0] == "lr"
            for section, name in self._changes
        )
        for name in foreign if has_new_rate else ():
            raise self._unchangeable(name, "its saved state would restore the old learning rate")
        super()._adopt(undo)

    def _after_start(self) -> None:
        super()._after_start()
        self._saved_seeds = self._initial_seeds()
        for name, scheduler in self._foreign_schedulers().items():
            # One that is told the step keeps nothing but its settings.
            states = (scheduler.state_dict(), self._script_states[name])
            is_changed = len({to_json(to_plain(state)) for state in states}) > 1
            if is_changed and needs_count(scheduler) and not needs_score(scheduler):
                raise self._unchangeable(name, "its saved state would bring the old ones back")

    def _arrive(self) -> None:
        plan, parts = self._plan, self._persistence.optimizers()
        self._row, self._findings = ranks.run_on_main(self._parents_part)
        self._epochs = self.progress.epochs_done
        self._inherit(self._run_writer)
        for name in parts.keys() - plan.settings.keys():  # A new scheduler starts at the fork.
            parts[name].load_state_dict(copy.deepcopy(self._script_states[name]))
        self._profile["extensions"] = {
            name: time for name, time in self._profile["extensions"].items() if name in self._shared
        }
        if ranks.is_main():
            self._warn_of_what_has_no_effect()
        if self._has_moved_rates and plan.overridden & parts.keys():
            self._forget_rates(parts)
        self._status, self._persistence.saves = copy.deepcopy(self.status), "all"
        if saver := self._saver:
            state = saver.state_dict()
            if not ranks.run_on_main(lambda: self._has_best(state)):
                saver.load_state_dict(self._no_best)
            saver.do("after_batch")
        else:
            self._persistence.request_save(best={})
            self._persistence.save()
        self._persistence.wait_for_save()
        self._attach_extensions()
        # Only the next step's loss shows that the last update was the parent's.
        is_unproven = plan.first < plan.step and self.status["epoch_started"]
        can_go_on = plan.step + 1 in plan.rows and not isinstance(self.data, Iterator)
        if not (can_go_on and (is_unproven or not plan.step)):  # An iterator would lose a batch.
            self._end_repetition()

    def _after_update(self, batch: Any) -> None:
        if self._has_arrived:
            self._require_same_steps()
            self._end_repetition()

    def _end_repetition(self) -> None:
        self._persistence.resumer.undo()
        raise Arrived

    def _initial_seeds(self) -> list[int]:
        generators = (torch.default_generator, *self._data_stream.source.generators)
        return [each.initial_seed() for each in generators if isinstance(each, torch.Generator)]

    def _warn_of_what_has_no_effect(self) -> None:
        plan, saved = self._plan, self._saved_seeds
        # Neither torch's own first seed nor one that a fork has derived is as short as a script's.
        names_seed = any(map(is_seed, self._config))
        is_ignored = any(
            2**32 > own != old and (old < 2**32 or not names_seed)
            for own, old in zip(self._seeds, saved, strict=False)
        )
        if is_ignored and not new_seeds(flatten(plan.config), self._config, saved[0]):
            warn(
                "This script has set another seed, but the fork's random state is its parent's. "
                "For other random numbers, put the new seed in the config: config={'seed': ...}."
            )
        now = describe_fixed(self.algorithm)
        kept = [x for x, own in self._fixed.items() if now.get(x, own) == plan.fixed.get(x) != own]
        if kept:
            warn_of_kept_values([f"{name} has the parent's values" for name in kept])

    def _forget_rates(self, parts: Mapping[str, Any]) -> None:
        """A resume has changed the parent's rates. Whatever the script has now counts as new."""
        settings = copy.deepcopy(self._plan.settings)
        for name, part in parts.items():
            for index, _ in enumerate(part.param_groups if isinstance(part, Optimizer) else ()):
                settings[name][in_group("lr", index)] = None
        self._persistence.checkpointer.begin(settings)

    def _has_best(self, state: Mapping[str, Any]) -> bool:
        """Whether the fork can have the weights of the best score so far."""
        assert self._parent
        step, store = (state["best"] or {}).get("step"), CheckpointStore(self._plan.folder)
        if step is None or step in (self._plan.step, *store.steps()) or HELD_BEST in state:
            return True
        return self._parent.copy_checkpoint(step, store)

    def _parents_part(self) -> tuple[Row, list[Finding]]:
        """Its row at the fork's step, and what it found during the repeated steps.

        A finding may be about an earlier step than the one that led to it. The fork must get only
        those that were known, or it would report them twice.
        """
        assert self._parent
        plan, history = self._plan, self._parent.history
        row = {key: value for key, _, value in history.all_points(plan.step, plan.step)}
        own = LiveReader(self._run_writer).finding_rows()[plan.findings :]
        again = Counter((each.code, each.step, each.where) for each in own)
        lacks_finder = "Doctor" in plan.extensions and "Doctor" not in self._shared
        later, known = history.finding_rows()[plan.findings :], 0
        for place, each in enumerate(later, start=1):
            if again[key := (each.code, each.step, each.where)] > 0:
                again[key], known = again[key] - 1, place
            elif lacks_finder and each.step <= plan.step:
                known = place
        found = [each for each in later[:known] if each.step <= plan.step or each in own]
        return self._run_writer.row(plan.step) | row, found

    def _inherit(self, writer: RunWriter) -> None:
        plan = self._plan
        writer.rewind(plan.step, epochs=self._epochs, findings=plan.findings, row=dict(self._row))
        for finding in self._findings:
            writer.add_finding(finding)

    def _foreign_schedulers(self) -> dict[str, Any]:
        """Those that are not torch's, whose settings no run records."""
        updaters = self.algorithm.find_parts(Updater).values()
        schedulers = [each for updater in updaters for each in as_list(updater.scheduler)]
        schedulers += [getattr(each, "scheduler", None) for each in self._shared.values()]
        return {
            f"{type(each).__name__}{'#' * index}": each
            for index, each in enumerate(schedulers)
            if has_state(each) and not isinstance(each, LRScheduler)
        }

    def _unchangeable(self, name: str, reason: str) -> ResumeError:
        return ResumeError(
            f"Cannot {self._plan.task}: the scheduler `{name.rstrip('#')}` cannot take the new "
            f"settings, because {reason}. A new one of torch's takes any."
        )
