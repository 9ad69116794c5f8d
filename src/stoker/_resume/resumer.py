"""Opening a run folder, bringing the run back to its newest checkpoint, and checking that."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import torch

from stoker._algorithms.base import Algorithm
from stoker._checkpoint.checkpointer import Checkpointer
from stoker._checkpoint.frozen import with_frozen
from stoker._checkpoint.run_state import Entry, RunState, states_by_rank
from stoker._checkpoint.shared_folder import require_shared_folder
from stoker._checkpoint.store import Snapshot
from stoker._errors import ResumeError, StokerError
from stoker._parallel import ranks
from stoker._resume.auditor import ENTRY, Auditor
from stoker._resume.inventory import RunObjects
from stoker._resume.live_objects import count_replays, note_ending, take_ending
from stoker._resume.overriding import apply_new_functions, keeping_new
from stoker._resume.policy import INHERITED, ORIGIN, Resume, ResumePolicy
from stoker._resume.settings import (
    Settings,
    describe_settings,
    new_seeds,
    optimizers_and_schedulers,
)
from stoker._run.environment import describe_start
from stoker._run.writer import Row, RunWriter
from stoker._utils import rng
from stoker._utils.modules import module_types
from stoker._utils.stateful import Accessor, expecting_changes, noting_mismatches

__all__ = ["Resumer", "RunObjects"]


class Resumer:
    """Each run calls `open`, then `restore`, and reports its batches and rows until `end`.

    The `RunState` must have the `entries`, one named `loop` that rewinds the history, and for each
    rank `data`, `random` and `stop_reason`.

    Attributes:
        begins_fork: the checkpoint that was loaded has the settings of this run's parent.
    """

    def __init__(
        self, folder: Path, writer: RunWriter, checkpointer: Checkpointer, mode: str, quiet: bool
    ) -> None:
        self._folder, self._writer, self._progress = folder, writer, writer.progress
        self._checkpointer, self._store = checkpointer, checkpointer.store
        self._policy = ResumePolicy(mode, folder, writer, self._store)
        self._auditor = Auditor(writer, forced=mode == "override", quiet=quiet)
        self._in_memory = self._was_past_limit = self._weights_fit = False
        self._settings: Settings = {}
        self._changed: frozenset[tuple[str, str]] = frozenset()
        self._to_restore: Snapshot | None = None
        self._live: Collection[int] = ()
        self._replays = 0
        self.begins_fork = False

    @property
    def overwritten(self) -> dict[str, tuple[Any, Any]]:
        return self._auditor.overwritten

    def entries(self) -> list[Entry]:
        """What it adds to the run's state. It loads that itself, before all else."""
        return [Entry(ENTRY, Accessor(self._auditor.state_dict, lambda _: None), per_rank=True)]

    def open(self, state: RunState, objects: RunObjects) -> None:
        """Lock the folder, and bring back the log and the weights. A refusal changes nothing."""
        parts = optimizers_and_schedulers(objects.algorithm, objects.extensions)
        self._model = state.model
        if not (self._in_memory or self._was_past_limit):
            config = self._writer.config
            self._settings = describe_settings(config, state.model, parts, objects.stream)
        if self._in_memory and self._replays != count_replays(state.model):
            self._in_memory = False
        require_shared_folder(self._folder)
        step, self._changed, self._in_memory = ranks.run_on_main(lambda: self._decide(parts))
        if ranks.world_size() > 1:
            image = ranks.run_on_main(self._writer.image)
            if not ranks.is_main():
                self._writer.open_copy(image)
        saved = self._to_restore = None if step is None else self._read(step, objects.algorithm)
        is_new = saved is None and not self._in_memory
        self.begins_fork = saved is not None and INHERITED in saved.manifest
        if origin := self._writer.stored_entry(ORIGIN):  # Its steps cannot be repeated from before.
            self._checkpointer.kept[ORIGIN] = {origin["step"]}
        self._checkpointer.note_script(objects.algorithm, saved, is_new=is_new)
        self._auditor.open(objects, saved)
        self._live = take_ending(state.model, self._folder, step)
        self._checkpointer.begin(self._settings)
        if saved:
            self._checkpointer.suspend()
            self._weights_fit = False
            # `before_training` may yet change the model, as by pruning.
            with suppress(RuntimeError):
                state.load_model(saved)
                self._weights_fit = True
            with self._explaining_misfit(saved):
                state.load(saved, ["loop"])
            self._progress.status["stop_reason"] = _stop_reason(saved)
        elif not self._in_memory:
            self._writer.rewind(0, epochs=0, findings=0, row=self._writer.row(0))

    def restore(self, state: RunState, objects: RunObjects) -> bool:
        """Put the whole checkpoint in place, and begin to write. False if there is none."""
        writer, saved = self._writer, self._to_restore
        self._to_restore, self._in_memory = None, False
        self._auditor.watch(objects, self._settings)
        if saved:
            try:
                self._load(state, objects, saved)
            except ResumeError:
                writer.close()  # This drops the rewinding of the history.
                raise
        self._was_past_limit = saved is not None and self._is_past_limit(saved)
        if not self._was_past_limit:
            self._checkpointer.begin(self._settings)
        writer.set_entry("config", writer.config)
        writer.set_entry("settings", self._settings)
        writer.set_entry("modules", module_types(objects.algorithm.model))
        self._auditor.after_flush(concluding=False)
        if ranks.is_main():
            fork = {"fork": True} if self.begins_fork else {}
            writer.add_start(describe_start(self._auditor.machine) | fork)
            writer.commit()
            writer.commit_in_background(open_rows=ranks.world_size() == 1)
        return saved is not None

    def read_again(self, step: int) -> Snapshot:
        """One of the run's checkpoints, for going back to it in mid-run."""
        ranks.run_on_main(lambda: self._store.verify(step))
        assert self._auditor.objects
        return self._read(step, self._auditor.objects.algorithm)

    def load_hidden(self, saved: Snapshot) -> None:
        """For going back in mid-run: this, `RunState.load`, and then `after_going_back`."""
        self._auditor.undo()
        self._auditor.load(saved, (), other_data=False)

    def after_going_back(self) -> None:
        self._auditor.after_going_back()

    def note_batch(self, batch: Any) -> None:
        """The next step's batch, before anything has changed it."""
        saves = self._checkpointer
        self._auditor.note_batch(batch, saves.last_saved_step or 0, saves.last_begun_step or 0)

    def note_row(self, step: int, row: Row) -> None:
        """A finished row."""
        self._auditor.note_row(step, row)

    def after_flush(self, *, concluding: bool) -> None:
        """All ranks call it. `concluding` says that no more steps will come."""
        if not self._to_restore:
            self._auditor.after_flush(concluding=concluding)

    def end(self, *, in_order: bool) -> None:
        """After a run that has ended in order, the next continues without loading.

        But if the run was past this call's limit already, then it has seen what the script does
        before its next call too, such as a drop of the rate. That must not take effect twice.
        """
        self._auditor.end()
        self._in_memory = in_order and not self._was_past_limit
        self._replays = count_replays(self._model)
        if in_order:
            owners = () if self._was_past_limit else self._auditor.owners()
            note_ending(self._model, self._folder, self._progress.step, owners)

    def _decide(self, parts: Mapping[str, Any]) -> Resume:
        self._writer.open()
        return self._policy.decide(self._settings, parts, in_memory=self._in_memory)

    def _read_files(self, step: int) -> Snapshot:
        return self._store.read(step)

    def _read(self, step: int, algorithm: Algorithm) -> Snapshot:
        saved, own = with_frozen(self._read_files(step), algorithm)
        if problem := ranks.first_of_all(own):
            raise ResumeError(
                f"The checkpoint of step {step} in {self._folder} does not fit this script, and "
                f"nothing was changed. {problem}"
            )
        return saved

    def _is_past_limit(self, saved: Snapshot) -> bool:
        progress, status, then = (
            self._progress,
            self._progress.status,
            saved.state["loop"]["status"],
        )
        if not progress.has_reached_limit():
            return False
        limits = (status["limit_epochs"], status["limit_steps"])
        if then["state"] == "interrupted":
            return limits != (then["limit_epochs"], then["limit_steps"])
        return progress.step != limits[1] and (
            progress.epochs_done != limits[0] or status["epoch_started"]
        )

    def _load(self, state: RunState, objects: RunObjects, saved: Snapshot) -> None:
        progress, everyone = self._progress, states_by_rank(saved)
        parts = optimizers_and_schedulers(objects.algorithm, objects.extensions)
        # A stop that was asked for since `open` holds. `override` lifts only the saved one.
        reason = progress.status["stop_reason"]
        overrides = self._policy.mode == "override" or self.begins_fork
        if overrides and reason == _stop_reason(saved):
            reason = None
        data_changed = any(section == "data" for section, _ in self._changed)
        if data_changed:  # A position in other data, and its generators, mean nothing.
            for own in everyone:
                kept = {k: v for k, v in own["random"].items() if not k.startswith(rng.EXTRA)}
                own.update(data={}, random=kept)
        removed = {section.rpartition(".")[2] for section, name in self._changed if name == "class"}
        expected = expecting_changes(removed) if overrides else nullcontext()
        with (
            self._explaining_misfit(saved),
            keeping_new(parts, self._changed),
            expected,
            noting_mismatches() as mismatches,
        ):
            self._auditor.load(saved, self._live, other_data=data_changed)
            if not self._weights_fit:
                state.load_model(saved)
            state.load(saved)
        progress.status["stop_reason"] = reason
        if data_changed:
            progress.restart_epoch()
        loop = saved.state["loop"]
        if ranks.rank() >= len(everyone):
            rng.reseed(rng.derive_seed(loop["seed"], ranks.rank(), progress.step))
        if self.begins_fork:
            apply_new_functions(parts)
            self._take_new_seeds(objects, saved)
        self._auditor.after_load(other_settings=bool(self._changed), mismatches=mismatches)
        is_final = loop["delivered"] == progress.step and not (self._changed or self.begins_fork)
        self._checkpointer.resume_from(saved.manifest, is_final=is_final)

    def _take_new_seeds(self, objects: RunObjects, saved: Snapshot) -> None:
        """A fork whose config has another seed draws other numbers from its first step on."""
        old = (saved.manifest["settings"] or self._settings)["config"]
        if seeds := new_seeds(old, self._settings["config"], ranks.run_on_main(torch.initial_seed)):
            rng.reseed(rng.derive_seed(seeds, self._progress.step, ranks.rank()))
            for index, generator in enumerate(objects.stream.source.generators):
                if isinstance(generator, torch.Generator):
                    generator.manual_seed(
                        rng.derive_seed(seeds, self._progress.step, "data", index)
                    )

    @contextmanager
    def _explaining_misfit(self, saved: Snapshot) -> Iterator[None]:
        try:
            yield
        except StokerError:
            raise
        except (RuntimeError, ValueError, KeyError) as error:
            raise ResumeError(
                f"The checkpoint of step {saved.manifest['step']} in {self._folder} does not fit "
                f"this script: {error!r}. Build everything as before, or use a new run_dir. What "
                "training did to the model's structure, such as pruning, must be done again in an "
                "extension's before_training."
            ) from error


def _stop_reason(saved: Snapshot) -> str | None:
    """One rank may have asked for a stop that the others had not heard of yet."""
    return next(filter(None, (own["stop_reason"] for own in states_by_rank(saved))), None)
