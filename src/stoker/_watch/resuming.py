"""Continuing in a folder that holds a watched run: from which step, and with which history."""

from typing import Any

from torch import nn
from torch.optim import Optimizer

from stoker._algorithms.base import Algorithm
from stoker._errors import ResumeError, warn
from stoker._loop.early_checks import WATCH_ENTRY
from stoker._loop.recorder import Recorder
from stoker._resume.settings import Settings, differences, starting_values
from stoker._run.reader import RunReader
from stoker._run.writer import RunWriter
from stoker._utils.modules import plain_name
from stoker._watch.marks import Marks
from stoker._watch.step_rows import is_averaged


def describe_parts(algorithm: Algorithm) -> Settings:
    model = algorithm.model
    shapes = {
        plain_name(model, name): None if nn.parameter.is_lazy(parameter) else list(parameter.shape)
        for name, parameter in model.named_parameters()
    }
    optimizers = algorithm.find_parts(Optimizer).items()
    return {"model": shapes, **{name: starting_values(each) for name, each in optimizers}}


def choose_step(
    stored: RunReader, status: dict[str, Any] | None, marks: Marks, given: int | None
) -> int:
    """The step to continue from, for a folder with that `status`. It changes nothing."""
    folder = stored.run_dir
    if status is not None and stored.entry(WATCH_ENTRY) is None:
        raise ResumeError(
            f"{folder} holds a run of fit, whose checkpoints would no longer match its history if "
            "watch wrote to it. Choose another run_dir."
        )
    if status is None or not (last := status["iterations_done"]):
        return given or 0
    is_finished = status["state"] == "finished"
    if given == 0 and (is_finished or marks.has_checkpoint):
        kind = "a finished run" if is_finished else "a checkpointed run"
        raise ResumeError(
            f"{folder} holds {kind} of {last} steps, and starting at step 0 would erase its "
            "history. Choose another run_dir, or resume from your checkpoint."
        )
    if given is not None:
        return given
    step = marks.step_of_weights()
    if step is None and marks.counts_steps and (count := marks.optimizer_count()):
        step = None if marks.has_other_weights(count) else count
    if step is None:
        problem = f"a run of {last} steps, and watch cannot tell at which step your model is"
    elif is_finished and step < last:  # An earlier checkpoint may be loaded only to be tested.
        problem = f"a finished run of {last} steps, but your model is at step {step}"
    else:
        return step
    raise ResumeError(
        f"{folder} holds {problem}. For a new run, choose another run_dir. To resume, load your "
        "checkpoint first, and pass start_step=, the number of run.step calls before it was "
        "saved. Later rows are then dropped."
    )


def require_same_model(stored: RunReader, settings: Settings) -> None:
    if before := stored.entry("settings"):
        changes = differences({"model": before["model"]}, {"model": settings["model"]})
        if change := next(iter(changes.values()), None):
            raise ResumeError(
                f"The run in {stored.run_dir} is of another model ({change}). Choose another "
                "run_dir."
            )


def warn_of_restart(stored: RunReader, status: dict[str, Any] | None, step: int) -> None:
    last = status["iterations_done"] if status else 0
    if last and not step:
        warn(f"The run in {stored.run_dir} had reached step {last}. It starts again from step 0.")
    elif status and last < step:
        warn(f"The history in {stored.run_dir} ends at step {last}, so it has a gap up to {step}.")


def rewind(stored: RunReader, writer: RunWriter, recorder: Recorder, step: int) -> None:
    """Bring the history, the counters, the clock and the epoch's means back to `step`.

    `stored` must read the history as it was, and not write the new status over it.
    """
    ends = [(epoch, end) for epoch, end in stored.epoch_ends().items() if 0 < end <= step]
    epochs, epoch_start = ends[-1] if ends else (0, 0)
    findings = [found for found in stored.finding_rows() if step and found.step <= step]
    row = {key: value for key, _, value in stored.all_points(step, step)} if step else {}
    sums: dict[str, tuple[float, float]] = {}
    for key in stored.number_keys():
        name = key.removeprefix("batch/")
        if name != key and is_averaged(name):
            for _, value in stored.points(key, epoch_start + 1, step):
                total, count = sums.get(name, (0.0, 0.0))
                sums[name] = (total + value, count + 1)
    for name, (total, count) in sums.items():  # A run that ends within an epoch leaves its means.
        if row.get(f"train/{name}") == total / count:
            del row[f"train/{name}"]
    seconds = max((at for then, at in stored.clock() if 0 < then <= step), default=0.0)
    before = stored.entry("status", {}) if step else {}
    best = {key: x for key, x in before.get("best_scores", {}).items() if x["step"] <= step}

    writer.rewind(step, epochs=epochs, findings=0, row=row)
    for found in findings:
        writer.add_finding(found)
    recorder.sums, recorder.delivered = sums, step - 1
    position = {"iterations_done": step, "epochs_done": epochs}
    position |= {"batches_in_epoch": step - epoch_start, "epoch_started": step > epoch_start}
    writer.progress.status.update(position | ({"best_scores": best} if best else {}))
    if (profile := before.get("profiler")) and profile["first_step"] + profile["steps"] - 1 <= step:
        writer.progress.status["profiler"] = profile
    writer.progress.set_clock(seconds)
