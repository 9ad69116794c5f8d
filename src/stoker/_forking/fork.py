"""A loop whose run begins as a copy of another, up to a step."""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from stoker._errors import (
    InvalidTypeError,
    InvalidValueError,
    RunFolderError,
    StokerError,
    require_count,
    warn,
)
from stoker._forking.branch import Branch, warn_of_kept_values
from stoker._forking.hooks import Hook, hooks_of, hooks_since, remove_replaced
from stoker._forking.parent import Parent
from stoker._forking.plan import Plan, make_plan
from stoker._log.log import Log
from stoker._loop.main_loop import MainLoop
from stoker._loop.persistence import FolderPersistence, Persistence
from stoker._loop.state import LoopParts
from stoker._parallel import ranks
from stoker._remote.address import Address, locate
from stoker._resume.inventory import Inventory
from stoker._resume.live_objects import has_run
from stoker._resume.policy import ORIGIN, is_unfinished_fork
from stoker._run.claim import Claim
from stoker._run.folder import shown, sync
from stoker._run.schema import CHECKPOINTS_FOLDER, HISTORY_FILE, LOCK_FILE
from stoker._run.stored import FolderReader

_SCRATCH = ".fork"  # It lies in the fork's folder, which all ranks see and which has room.


class ForkedLoop(MainLoop):
    """A `MainLoop` that first fills its folder from `fork`, unless that holds a run."""

    _persistence: "_ForkFolder"

    def __init__(self, *arguments: Any, fork: Any, **options: Any) -> None:
        if not (isinstance(fork, tuple | list) and len(fork) == 2):
            raise InvalidTypeError(
                "fork must be a run's folder and a step, as in fork=('runs/a', 1200)."
            )
        self._parent, self._step = locate(fork[0]), require_count("fork's step", fork[1], least=0)
        if options.get("run_dir") is None:
            raise InvalidValueError("A fork needs a folder of its own: pass run_dir=...")
        super().__init__(*arguments, **options)
        if _is_within(self._persistence.place, self._parent):
            raise InvalidValueError(
                f"A fork never writes to its parent, {self._parent}, so its run_dir must lie "
                "outside that. Choose another, or pass resume='new' for the next free name."
            )

    def run(self, epochs: int | None = None, steps: int | None = None) -> Log:
        def fill() -> None:
            make_fork(self, self._parent, self._step, (epochs, steps))
            self._attach_extensions()  # The repeated steps have borrowed them.

        self._persistence.fill = fill
        try:
            return super().run(epochs, steps)
        finally:
            self._persistence.fill = None  # It would keep this loop, and the model, in a cycle.

    def _make_persistence(
        self, parts: LoopParts, address: Address | None, resume: str
    ) -> Persistence:
        return _ForkFolder(parts, address, resume, self.quiet, (self._parent, self._step))


class _ForkFolder(FolderPersistence):
    """A run folder that is filled from the parent first, and then resumed like any other.

    Attributes:
        fill: during a run, it makes the fork's history and first checkpoint.
    """

    fill: Callable[[], None] | None = None

    def __init__(
        self,
        parts: LoopParts,
        address: Address | None,
        resume: str,
        quiet: bool,
        origin: tuple[Path | Address, int],
    ) -> None:
        super().__init__(parts, address, resume, quiet)
        self._parent, self._step = origin
        self._left_hooks: list[Hook] = []  # The repeated steps' `before_training` has added them.
        self._scripts_values: dict[str, Any] = {}

    def open(self) -> None:
        super().open()
        # What training or `before_training` has set is not the script's.
        if self._resumer.begins_fork and self._is_fresh:
            places = Inventory(self.objects()).known.places
            self._scripts_values = {path: place.value for path, place in places.items()}
        self._hooks_before = hooks_of(self._algorithm)

    def restore(self) -> bool:
        remove_replaced(self._left_hooks, hooks_since(self._hooks_before, self._algorithm))
        self._left_hooks, self._hooks_before = [], {}
        return super().restore()

    def begin(self, *, resumes: bool) -> None:
        super().begin(resumes=resumes)
        # The steps from here on can be repeated only from a checkpoint that has the new settings.
        if self._resumer.begins_fork:
            own, self._scripts_values = self._scripts_values, {}
            lost = [
                f"{path} is {now!r}, not {wanted!r}"
                for path, (wanted, now) in self._resumer.overwritten.items()
                if path in own and own[path] is wanted
            ]
            if lost:
                warn_of_kept_values(lost)
            self.request_save()
            self.save()

    def _prepare(self, release: ExitStack) -> None:
        self._is_fresh = not has_run(self._algorithm.model)
        super()._prepare(release)
        if self.fill and ranks.run_on_main(self._is_to_be_made):
            before = hooks_of(self._algorithm)
            self.fill()
            self._left_hooks = hooks_since(before, self._algorithm)

    def _is_to_be_made(self) -> bool:
        folder, steps = self._folder, self.checkpointer.store.steps()
        if not (folder / HISTORY_FILE).exists():
            return not steps
        try:
            history = FolderReader(folder)
        except RunFolderError:  # Opening it for the run will say what is wrong.
            return not (steps or (folder / HISTORY_FILE).stat().st_size)
        origin, listed = history.entry(ORIGIN), history.entry("checkpoints")
        if origin and is_unfinished_fork(origin, steps, listed):
            return True
        if not (steps or listed or history.status()["iterations_done"]):
            return True
        name = Path(str(self._parent)).name  # The runs may have been moved together.
        if not origin or (Path(origin["run"]).name, origin["step"]) != (name, self._step):
            held = f"a fork of {origin['run']} at step {origin['step']}" if origin else "a run"
            warn(
                f"{shown(folder)} already holds {held}, so fork={(str(self._parent), self._step)} "
                "has no effect. For a new fork, choose another run_dir or pass resume='new'."
            )
        return False


def make_fork(
    loop: MainLoop, place: Path | Address, step: int, limits: tuple[int | None, int | None]
) -> None:
    """All ranks call it. The loop's folder gets the run only once that is whole."""
    folder, parents = loop.log.run_dir, list[Parent]()
    assert folder is not None
    scratch = folder / _SCRATCH
    with ExitStack() as stack:

        def plan_it() -> Plan:
            with _explained(folder):
                stack.enter_context(_claiming(folder))
                parents.append(parent := Parent(place, scratch / "parent"))
                plan = make_plan(parent, step, f"fork {place} at step {step}", scratch / "a/run")
            _require_reach(plan, *limits)
            return plan

        def publish() -> None:
            with _explained(folder):
                (history := scratch / "b/run").mkdir(parents=True)
                branch.write_history(history, loop.log.config)
                parents[0].copy_side_files(step, folder)
                branch.copy_new_media(folder)
                _move_in(history / HISTORY_FILE, plan.folder / CHECKPOINTS_FOLDER, folder)

        plan = ranks.run_on_main(plan_it)
        branch = Branch(loop, plan, parents[0] if parents else None)
        branch.repeat(str(place))
        ranks.run_on_main(publish)
    if ranks.is_main() and not loop.quiet:
        print(f"Forked {place} at step {step}.", flush=True)


@contextmanager
def _claiming(folder: Path) -> Iterator[None]:
    """No other process forks into the folder meanwhile. A refusal leaves nothing in it."""
    claim = Claim(folder)
    try:
        with closing(claim):
            shutil.rmtree(folder / _SCRATCH, ignore_errors=True)
            try:
                yield
            finally:
                shutil.rmtree(folder / _SCRATCH, ignore_errors=True)
    finally:
        if not (folder / HISTORY_FILE).exists():
            with suppress(OSError):  # The folder stays if it has the user's own files.
                (folder / LOCK_FILE).unlink()
                folder.rmdir()


def _move_in(history: Path, checkpoints: Path, folder: Path) -> None:
    """The checkpoints come last. Until then, the next start makes the fork again."""
    if (folder / CHECKPOINTS_FOLDER).exists():
        shutil.rmtree(folder / CHECKPOINTS_FOLDER)
    for file in sorted(folder.glob(f"{HISTORY_FILE}*"), reverse=True):
        file.unlink()
    for file in (history, *checkpoints.glob("*/*"), *checkpoints.iterdir()):
        sync(file)
    os.replace(history, folder / HISTORY_FILE)
    sync(folder)
    os.replace(checkpoints, folder / CHECKPOINTS_FOLDER)
    sync(folder)


def _require_reach(plan: Plan, epochs: int | None, steps: int | None) -> None:
    epoch_end = None if epochs is None else ({0: 0} | plan.epoch_ends).get(epochs)
    for limit, end in ((f"steps={steps}", steps), (f"epochs={epochs}", epoch_end)):
        if end is not None and end < plan.step:
            raise InvalidValueError(
                f"Cannot {plan.task}: {limit} ends the run before that, at step {end}. The limits "
                "are totals, which count the parent's part too."
            )


def _is_within(place: Path | Address | None, outer: Path | Address) -> bool:
    if isinstance(place, Path) and isinstance(outer, Path):
        return place.resolve().is_relative_to(outer.resolve())
    return f"{place}/".startswith(f"{outer}/")


@contextmanager
def _explained(folder: Path) -> Iterator[None]:
    try:
        yield
    except StokerError:
        raise
    except OSError as error:
        raise RunFolderError(
            f"Cannot make the fork in {shown(folder)}: {error}. Check the permissions of both "
            "runs, and the free space."
        ) from error
