"""What it takes to bring a stored run's state to a step. The main rank works it out for all."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stoker._errors import InvalidValueError, ResumeError
from stoker._forking.parent import Parent, Source
from stoker._resume.auditor import ENTRY
from stoker._resume.check import last_merged_step
from stoker._resume.settings import Settings, differences
from stoker._resume.setup import Setup
from stoker._run.schema import CHECKPOINTS_FOLDER, HISTORY_FILE

LOSS = "batch/loss"


@dataclass
class Plan:
    """The run as it was recorded, from the starting point to the step after the wanted one.

    Attributes:
        task: what errors say cannot be done, such as "fork runs/a at step 5".
        folder: a scratch copy of the run's history, to repeat the steps in.
        source: it has the state of the step `first`. Without one, the script's own state is
            taken for that of step 0.
        saved_steps: those of all the run's checkpoints.
        epoch_ends: the last step of each epoch.
        findings: how many there were at `first`.
        overridden: the sections of the settings that a resume has changed after `first`.
        setup: what the script had built.
        fixed: checksums of its buffers and frozen parameters, if they are from before `step`.
        extensions: their names, if they are known.
        tuning: what `tune=True` chose, if that came after `first`.
        rows: each step's loss and rates.
    """

    task: str
    folder: Path
    step: int
    source: Source | None
    first: int
    saved_steps: list[int]
    epoch_ends: dict[int, int]
    limits: tuple[int | None, int | None]
    findings: int
    config: dict[str, Any]
    settings: Settings
    overridden: set[str]
    setup: Setup
    fixed: dict[str, int]
    extensions: list[str]
    tuning: Any
    rows: dict[int, dict[str, float]]

    def refusal(self, cause: str) -> ResumeError:
        listed = ", ".join(map(str, self.saved_steps))
        way_out = f"It has checkpoints of the steps {listed}, which need no step to be repeated."
        return ResumeError(
            f"Cannot {self.task}: {cause}\n{way_out if listed else 'It has no checkpoint.'} "
            "Checkpoint(keep_every=...) keeps more."
        )


def make_plan(parent: Parent, step: int, task: str, folder: Path) -> Plan:
    history = parent.history
    status = history.status()
    done = max([min(status["iterations_done"], last_merged_step(history)), *parent.steps])
    if step > done:
        raise InvalidValueError(f"Cannot {task}: that run has done only {done} steps.")
    source = parent.nearest(step)
    saved, first = (source.read(), source.step) if source else (None, 0)
    state = saved.state if saved else parent.newest_state()
    setup = (state["processes"][0].get(ENTRY) or {}).get("setup") if state else None
    values = json.loads(setup["text"]) if setup else {}
    moved = {name.removesuffix("[:]") for name in setup["moved"]} if setup and not source else ()
    fixed = json.loads((setup or {}).get("fixed", "{}"))
    latest = history.entry("settings", {})
    settings = (saved and saved.manifest["settings"]) or latest
    then = state["loop"]["status"] if source else status
    # A run that had reached its limit there has been given a higher one since.
    epoch_ends = history.epoch_ends()
    ends = (then.get("limit_steps"), epoch_ends.get(then.get("limit_epochs") or 0))
    if any(end is not None and end <= step for end in ends):
        then = status
    rows: dict[int, dict[str, float]] = {}
    for key in history.number_keys():
        if key in (LOSS, "batch/lr") or key.startswith("batch/lr/"):
            for number, value in history.points(key, first + 1, min(step + 1, done)):
                rows.setdefault(number, {})[key] = value
    is_untuned = not source or state["algorithm"].get("_tuner", {}).get("chosen", ()) is None
    newest = parent.newest_state() if source and is_untuned else state
    (folder / CHECKPOINTS_FOLDER).mkdir(parents=True)
    (folder / HISTORY_FILE).write_bytes(parent.image)
    return Plan(
        task=task,
        folder=folder,
        step=step,
        source=source,
        first=first,
        saved_steps=parent.steps,
        epoch_ends=epoch_ends,
        limits=(then.get("limit_epochs"), then.get("limit_steps")),
        findings=state["loop"]["findings"] if source else 0,
        config=history.config(),
        settings=settings,
        overridden={section for section, _ in differences(settings, latest or settings)},
        fixed=fixed["checksums"] if fixed and fixed["step"] < step else {},
        setup={name: value for name, value in values.items() if name not in moved},
        extensions=list(
            (state["loop"]["profile"] if source else history.entry("profile", {})).get(
                "extensions", ()
            )
        ),
        tuning=newest.get("algorithm", {}).get("_tuner") if is_untuned else None,
        rows=rows,
    )
