import contextlib
import copy
import os
import signal
import subprocess

import forking
import pytest
import torch
import toys
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from torch import nn

from stoker import Finding, ResumeError, StokerWarning, fit, open_run, watch
from stoker.extensions import EarlyStopping, TensorBoard

pytestmark = pytest.mark.filterwarnings("error::stoker.StokerWarning")


class Crash(Exception):
    pass


class Script:
    """Epochs of five steps, with a checkpoint in memory after each step."""

    def __init__(self, folder, kind=torch.optim.Adam):
        torch.manual_seed(0)
        self.folder, self.model = folder, nn.Linear(3, 1)
        self.optimizer = kind(self.model.parameters(), lr=0.01)
        self.step, self.saved = 0, {}

    def load(self, step):
        self.model.load_state_dict(self.saved[step][0])
        self.optimizer.load_state_dict(copy.deepcopy(self.saved[step][1]))
        self.step = step

    def run(self, last, *, crashes=False, **options):
        block = watch(self.model, self.optimizer, self.folder, doctor=False, **options)
        with contextlib.suppress(Crash), block as run:
            while self.step < last and not run.should_stop:
                self.step += 1
                loss = self.model(torch.full((1, 3), self.step % 7.0)).square().sum()
                self.optimizer.zero_grad()
                loss.backward()
                self.optimizer.step()
                run.step(loss)
                if self.step % 4 == 0:
                    run.log.add_finding(Finding("own", "note", None, self.step, "Seen.", "None."))
                if self.step % 5 == 0:
                    run.record({"valid/loss": self.step})
                    run.end_epoch()
                parts = (self.model.state_dict(), self.optimizer.state_dict())
                self.saved[self.step] = copy.deepcopy(parts)
            if crashes:
                raise Crash
        return history(self.folder)


def history(folder):
    run = open_run(folder)
    points = {key: toys.points(run, key) for key in run.keys()}  # noqa: SIM118
    return points, run.findings, run.status, run._reader.epoch_ends()


@pytest.mark.parametrize(
    ("kind", "step", "is_given", "crashes"),
    [
        (torch.optim.SGD, 7, True, True),
        (torch.optim.SGD, 10, True, False),
        (torch.optim.Adam, 7, False, True),  # Its count tells the step.
        (torch.optim.SGD, 10, False, True),  # The weights at an epoch's end do.
        (torch.optim.SGD, 13, False, False),
    ],
)
def test_a_resumed_history_is_the_undisturbed_one(tmp_path, kind, step, is_given, crashes):
    script = Script(tmp_path / "a", kind)
    script.run(13, crashes=crashes)
    script.load(step)
    resumed = script.run(17, start_step=step if is_given else None)
    assert resumed == Script(tmp_path / "b", kind).run(17)


def test_later_rows_epochs_and_findings_are_dropped(tmp_path):
    script = Script(tmp_path)
    script.run(13, config={"a": 1})
    points, findings, status, epochs = script.run(0, start_step=7)
    assert (list(points["batch/loss"]), points["valid/loss"]) == (list(range(1, 8)), {5: 5})
    assert ([found.step for found in findings], epochs) == ([4], {1: 5})
    assert (status["iterations_done"], open_run(tmp_path).config) == (7, {"a": 1})


@pytest.mark.parametrize(
    ("kind", "crashes", "step", "options", "message"),
    [
        (torch.optim.Adam, True, 0, {}, "cannot tell at which step.*start_step="),
        (torch.optim.SGD, True, 7, {}, "cannot tell at which step"),
        (torch.optim.Adam, False, 10, {}, "finished run of 13 steps.*at step 10"),
        (torch.optim.Adam, False, 0, {"start_step": 0}, "would erase its history"),
    ],
)
def test_an_unsure_step_is_refused_and_loses_nothing(
    tmp_path, kind, crashes, step, options, message
):
    script = Script(tmp_path, kind)
    before = script.run(13, crashes=crashes)
    if step:
        script.load(step)
    with pytest.raises(ResumeError, match=message):
        (script if step else Script(tmp_path, kind)).run(20, **options)
    assert history(tmp_path) == before


def test_a_failed_run_starts_again_or_skips_ahead_with_a_warning(tmp_path):
    Script(tmp_path).run(13, crashes=True)
    with pytest.warns(StokerWarning, match="starts again from step 0"):
        assert Script(tmp_path).run(6, start_step=0) == Script(tmp_path.with_name("new")).run(6)
    with pytest.warns(StokerWarning, match="ends at step 6, so it has a gap up to 9"):
        assert Script(tmp_path).run(1, start_step=9)[2]["iterations_done"] == 10


def test_weights_that_never_moved_tell_no_step(tmp_path):
    def frozen(parameters, lr):
        return torch.optim.SGD(parameters, lr=0.0)

    Script(tmp_path, frozen).run(3, crashes=True)
    with pytest.raises(ResumeError, match="cannot tell at which step"):
        Script(tmp_path, frozen).run(3)


def test_another_model_is_refused(tmp_path):
    Script(tmp_path).run(3)
    model = nn.Linear(4, 1)
    block = watch(model, torch.optim.SGD(model.parameters()), tmp_path, start_step=3)
    with pytest.raises(ResumeError, match=r"another model.*\[1, 3\], is now \[1, 4\]"), block:
        pass


def test_fit_and_watch_refuse_each_others_folders(tmp_path):
    before = Script(tmp_path / "a").run(3, crashes=True)
    options = {"epochs": 1, "progress": False, "doctor": False}
    with pytest.raises(ResumeError, match="stoker.watch recorded"):
        fit(toys.descent(), toys.loader(), run_dir=tmp_path / "a", **options)
    fit(toys.descent(), toys.loader(), run_dir=tmp_path / "b", **options)
    fitted = history(tmp_path / "b")
    with pytest.raises(ResumeError, match="holds a run of fit"):
        Script(tmp_path / "b").run(3, start_step=1)
    assert (history(tmp_path / "a"), history(tmp_path / "b")) == (before, fitted)


def test_extensions_go_on_from_their_state_and_tensorboard_has_each_step_once(tmp_path):
    def extensions():
        return [EarlyStopping("valid/loss", 3), TensorBoard()]

    script = Script(tmp_path)
    script.run(18, crashes=True, extensions=extensions())
    script.load(12)
    _, _, status, _ = script.run(99, start_step=12, extensions=extensions())
    assert status["iterations_done"] == 20
    files = sorted((tmp_path / "tensorboard").iterdir())
    events = [event for file in files for event in LegacyEventFileLoader(str(file)).Load()]
    steps = [event.step for event in events for x in event.summary.value if x.tag == "batch/loss"]
    assert steps == list(range(1, 21))


@pytest.mark.skipif(os.name == "nt", reason="needs SIGKILL")
def test_a_killed_run_is_dead_and_has_all_rows_up_to_its_flush(tmp_path):
    code = f"""
import os, torch, stoker
model = torch.nn.Linear(3, 1)
with stoker.watch(model, torch.optim.SGD(model.parameters()), {str(tmp_path)!r}) as run:
    for step in range(3):
        run.step(step)
    run.flush()
    os.kill(os.getpid(), 9)
"""
    assert subprocess.run([forking.python(), "-c", code]).returncode == -signal.SIGKILL
    assert open_run(tmp_path).status["state"] == "dead"
    points, *_ = Script(tmp_path).run(1, start_step=3)
    assert list(points["batch/loss"]) == [1, 2, 3, 4]


@pytest.mark.parametrize("flushes_at", [None, 2, 60])
def test_a_resumed_doctor_knows_the_findings_and_losses_in_the_log(tmp_path, flushes_at):
    def findings(folder, *stops):
        model, step, kept = nn.Linear(3, 1), 0, []
        optimizer = torch.optim.Adam(model.parameters())
        for stop in stops:
            block = watch(model, optimizer, folder, start_step=step, quiet=True)
            with contextlib.suppress(Crash), block as run:
                while True:
                    optimizer.zero_grad()
                    kept.append(model(torch.randn(8, 3)).square().mean())
                    kept[-1].backward()
                    optimizer.step()
                    step += 1
                    run.step(10 / step if step < 90 else 50.0)
                    if step == flushes_at:
                        run.flush()
                    if step == stop + 1:  # The resume drops this step, and the notes made at it.
                        step = stop
                        raise Crash
        return [(x.code, x.message) for x in run.log.findings if x.code != "could-not-check"]

    resumed = findings(tmp_path / "a", 95, 130)
    assert resumed == findings(tmp_path / "b", 130)
    assert {"kept-graphs", "diverging"} <= dict(resumed).keys()
