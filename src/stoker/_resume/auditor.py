"""Keeping, in the checkpoints and the history, what a later resume is checked against."""

import itertools
import json
import zlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from stoker._checkpoint.codec import Destination
from stoker._checkpoint.run_state import states_by_rank
from stoker._checkpoint.store import Snapshot
from stoker._errors import StokerWarning, warn
from stoker._parallel import ranks
from stoker._resume.check import RecentSteps, ResumeCheck, earlier_steps, is_same_machine
from stoker._resume.hidden_state import HiddenState, LostState
from stoker._resume.in_workers import lost_in_workers
from stoker._resume.inventory import RunObjects
from stoker._resume.policy import INHERITED
from stoker._resume.settings import Settings
from stoker._resume.setup import (
    Setup,
    describe_fixed,
    describe_machine,
    describe_setup,
    overwritten,
    setup_changes,
)
from stoker._resume.split import Split, describe_split, require_same_split
from stoker._run.findings import Finding
from stoker._run.writer import Row, RunWriter
from stoker._utils.devices import device_of, devices_of

ENTRY = "reachable"
_MOST_LISTED = 12
_HIDDEN = "the state that is in no state_dict"


class Auditor:
    """Follows one loop through all its calls of `run()`.

    Args:
        forced: the user has said that the settings may differ.
    """

    def __init__(self, writer: RunWriter, *, forced: bool, quiet: bool) -> None:
        self._writer, self._progress = writer, writer.progress
        self._forced, self._quiet = forced, quiet
        self.machine: dict[str, Any] = {}
        self._objects: RunObjects | None = None
        self._hidden: HiddenState | None = None
        self._recent: RecentSteps | None = None
        self._split: Split | None = None
        self._setup: Setup = {}
        self._fixed = "{}"
        self.overwritten: dict[str, tuple[Any, Any]] = {}  # A fork's load has undone these edits.
        self._setup_text, self._checksum = "", 0
        self._saved: dict[str, Any] | None = None
        self._check: ResumeCheck | None = None  # This is the latest resume's.
        self._unseen: list[LostState] = []
        self._given_up: set[str] = set()
        self._is_open = False  # Its verdict is still to come.
        self._is_fork = False

    @property
    def objects(self) -> RunObjects | None:
        return self._objects

    @property
    def changes(self) -> list[str]:
        """How the script differs from that of the checkpoint that was loaded."""
        return self._check.changes if self._check else []

    def open(self, objects: RunObjects, saved: Snapshot | None) -> None:
        """Before the history is rewound. It refuses another split of the data."""
        model = objects.algorithm.model
        self.machine = describe_machine(model)
        if self._split is None:
            self._split = {}
            with self._surviving("the split of the data"):
                self._split = describe_split(objects) if ranks.is_main() else {}
            with suppress(Exception):  # Only a fork's warning needs them.
                checksums = describe_fixed(objects.algorithm) if ranks.is_main() else {}
                step = saved.manifest["step"] if saved else 0  # They may be that step's already.
                self._fixed = json.dumps({"step": step, "checksums": checksums})
        if not saved:
            return
        main = states_by_rank(saved)[0].get(ENTRY) or {}
        if not self._forced:
            old, new, folder = main.get("split", {}), self._split, self._writer.run_dir
            ranks.run_on_main(lambda: require_same_split(old, new, folder))
        step, self._is_fork = saved.manifest["step"], INHERITED in saved.manifest
        earlier = earlier_steps(self._writer, step)
        if self._check and self._is_open and self._check.step == step:
            earlier = self._check.earlier  # The last call of `run()` has rewound them unseen.
        on_cpu = device_of(model).type == "cpu"
        self._check = ResumeCheck(self._writer, step, earlier, on_cpu, self._quiet or self._is_fork)
        self._is_open = True

    def watch(self, objects: RunObjects, settings: Settings) -> None:
        """After `before_training`, and before a checkpoint is loaded."""
        if not (self._hidden and self._objects and _are_same(objects, self._objects)):
            earlier, self._hidden = self._hidden, None
            with self._surviving(_HIDDEN):
                hidden = HiddenState(objects)
                if earlier:
                    hidden.take_over(earlier)
                self._setup = describe_setup(objects, hidden.inventory, self._writer.config)
                self._hidden = hidden
            self._setup_text = json.dumps(self._setup)  # It is long, and the same at each save.
            self._checksum = zlib.crc32(f"{self._setup_text} {settings}".encode(errors="replace"))
        self._objects, objects.stream.epoch_state = objects, self._hidden
        if self._hidden:
            self._hidden.gradients.start()
        self._recent = RecentSteps(self._writer, self._checksum)

    def state_dict(self) -> dict[str, Any] | None:
        if self._hidden is None:
            return None
        with self._surviving(_HIDDEN):
            own = {"hidden": self._hidden.capture(), "machine": self.machine}
            setup = {"text": self._setup_text, "checksum": self._checksum, "fixed": self._fixed}
            shared = {"setup": setup | {"moved": self._hidden.moved()}, "split": self._split}
            return own | shared if ranks.is_main() else own
        return None

    def load(self, saved: Snapshot, live: Collection[int], *, other_data: bool) -> None:
        """`live` are the ids of the objects that are at the checkpoint's step already."""
        everyone = states_by_rank(saved)
        own = everyone[ranks.rank() if ranks.rank() < len(everyone) else 0]
        self._saved = everyone[0].get(ENTRY)
        if (node := own.get(ENTRY)) and self._hidden and self._objects:
            to = Destination(devices_of(self._objects.algorithm.model))
            other_batches = other_data or len(everyone) != ranks.world_size()
            state = saved.decode(node["hidden"], to)
            self._hidden.load(state, live, other_data=other_data, other_batches=other_batches)
        for each in everyone:
            each[ENTRY] = None  # The first release did not write it, and that needs no warning.

    def undo(self) -> None:
        """Take back what training has changed outside any `state_dict`."""
        if self._hidden:
            with self._surviving(_HIDDEN):
                self._hidden.undo()

    def after_going_back(self) -> None:
        """In place of `after_load`, in mid-run. The steps that follow are new ones."""
        self._saved, self._recent = None, RecentSteps(self._writer, self._checksum)
        if self._hidden:
            self._hidden.after_load()
        if self._check:
            self._check.earlier.rows.clear()

    def after_load(self, *, other_settings: bool, mismatches: list[str]) -> None:
        check, saved, self._saved = self._check, self._saved, None
        assert check is not None
        assert self._objects is not None
        if self._hidden:
            self._hidden.after_load()
        self._progress.status["resume_check"] = "unchecked"
        check.doubts += mismatches
        is_resharded = saved and saved["machine"].get("sharding") != self.machine.get("sharding")
        stream = self._objects.stream
        is_begun = bool(stream.position)
        self._unseen = lost_in_workers(stream.data, stream.source.kind, mid_epoch=is_begun)
        if not saved or not self._hidden:
            check.doubts.append("The checkpoint does not say what it lacks.")
        elif ranks.is_main():
            is_same = saved["machine"] == self.machine
            old = saved["setup"]
            setup = json.loads(old["text"])
            changes = setup_changes(setup, self._setup, old["moved"], is_same)
            if self._is_fork:
                self.overwritten = overwritten(setup, self._setup, self._hidden.inventory)
            named = ("config",) if other_settings else ("algorithm",) if mismatches else ()
            check.changes = [change for change in changes if not change.startswith(named)]
            if is_resharded:
                check.doubts.append("The model is sharded in another way.")
            elif not is_same:
                check.doubts.append("The hardware, torch or the number of threads has changed.")
        if other_settings or check.changes:
            check.doubts.append("The settings have changed.")
        check.doubts = list(dict.fromkeys(itertools.chain(*ranks.all_gather(check.doubts))))
        earlier = check.earlier
        known = (None, self._checksum, saved and saved["setup"]["checksum"])
        is_comparable = earlier.setup in known and is_same_machine(earlier.start, self.machine)
        is_meant = other_settings or (self._forced and bool(check.changes))
        if ranks.run_on_main(lambda: is_meant or is_resharded or not is_comparable):
            earlier.rows.clear()
        if check.changes:
            self._report_changes(check.changes)

    def note_batch(self, batch: Any, saved_step: int, begun_step: int) -> None:
        step = self._progress.step + 1
        if self._recent:
            self._recent.note(step, batch, saved_step, begun_step)
        if self._is_open and self._check and self._hidden:
            self._check.compare_batch(step, batch)
            if step == self._check.step + 2:
                self._hidden.look_again(after_steps=True)

    def note_row(self, step: int, row: Row) -> None:
        if self._is_open and self._check:
            self._check.compare_row(step, row)

    def after_flush(self, *, concluding: bool) -> None:
        check, hidden, step = self._check, self._hidden, self._progress.step
        if self._recent:
            self._recent.write()
        if not (check and self._objects):
            return
        if hidden and self._is_open and step > check.step:
            hidden.look_again(after_steps=True)
        faults = self._objects.stream.source.faults
        own = [
            *(LostState(x, True) for x in faults),
            *self._unseen,
            *(hidden.lost_state() if hidden else ()),
        ]
        if self._is_open and step == check.step:
            # Nothing has gone wrong yet, and a later call of `run()` may still train.
            if concluding and not any(ranks.all_gather(bool(own or check.doubts))):
                self._progress.status["resume_check"] = "exact"
        elif self._is_open:
            check.compare_row(step, self._writer.row(step))
            lost = list(itertools.chain(*ranks.all_gather(own)))
            if concluding or not check.is_waiting() or any(each.certain for each in lost):
                self._is_open = False
                faults.clear()
                if hidden:
                    hidden.forget_lost_state()
                check.give_verdict(lost)
        if hidden and not self._is_open and (spoilt := hidden.refilled_otherwise()):
            check.report_difference([each.text for each in spoilt], step)

    def owners(self) -> list[Any]:
        """The objects whose hidden state it keeps."""
        with suppress(Exception):
            return self._hidden.owners() if self._hidden else []
        return []

    def end(self) -> None:
        if self._hidden:
            self._hidden.gradients.stop()

    @contextmanager
    def _surviving(self, what: str) -> Iterator[None]:
        """Users' objects can do anything when they are looked at, and the run matters more."""
        try:
            yield
        except StokerWarning:
            raise  # The user has made errors of warnings.
        except Exception as error:
            if what not in self._given_up:
                self._given_up.add(what)
                warn(
                    f"Stoker could not track {what} ({error!r}), so a resumed run may differ "
                    "without a warning."
                )

    def _report_changes(self, changes: list[str]) -> None:
        lines = changes[:_MOST_LISTED]
        if len(changes) > _MOST_LISTED:
            lines.append(f"and {len(changes) - _MOST_LISTED} more")
        listed, step = "\n  ".join(lines), self._progress.step
        message = f"The script is not the one that made the run's first {step} steps:\n  {listed}"
        fix = (
            "The run resumes from its checkpoint anyway, and a finished one returns its old "
            "results. For a new run, pass resume='new'. If you have changed nothing, seed the "
            "script."
        )
        if self._is_fork:
            fix = "None is needed: the fork continues with the new settings."
        is_meant = self._forced or self._is_fork
        severity: Any = "note" if is_meant else "warning"
        self._writer.add_finding(Finding("settings-changed", severity, None, step, message, fix))
        if not is_meant:
            warn(f"{message}\n{fix}")


def _are_same(first: RunObjects, second: RunObjects) -> bool:
    def identities(objects: RunObjects) -> list[int]:
        return list(map(id, (objects.algorithm, objects.stream, *objects.extensions.values())))

    return identities(first) == identities(second)
