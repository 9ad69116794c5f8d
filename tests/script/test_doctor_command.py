"""`stoker doctor` on real scripts, each in a process of its own."""

import json
import linecache
import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import forking
import pytest
import toys

from stoker._cli.script_process import _settle
from stoker._cli.script_report import make_report, print_report

SCRIPTS = Path(__file__).parent / "scripts"
COMMAND = [sys.executable, "-m", "stoker", "doctor"]
CHILD = "from stoker._script.child import main; main()"
PRELUDE = """
import os, sys, torch, torch.nn.functional as F
from torch import nn
torch.manual_seed(0)
x = torch.randn(64, 4)
y = x[:, :3].argmax(1)
def update(model, optimizer):
    optimizer.zero_grad()
    F.cross_entropy(model(x), y).backward()
    optimizer.step()
"""
pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs process groups")


@pytest.fixture
def examine(tmp_path):
    """The command's child, forked from a process that has paid for the imports once."""

    def run(script, *arguments, steps=24):
        if isinstance(script, str):
            (tmp_path / "train.py").write_text(PRELUDE + textwrap.dedent(script))
            script = tmp_path / "train.py"
        (tmp_path / "doctor").mkdir(exist_ok=True)
        libraries = ("lightning", "transformers.trainer") * script.name.startswith("with_")
        command = [forking.python(*libraries), "-c", CHILD, tmp_path / "doctor", str(steps), script]
        child = subprocess.run([*command, *arguments], cwd=tmp_path)
        state = json.loads((tmp_path / "doctor/state.json").read_text())
        state["findings"] = [x for x in state["findings"] if x["code"] != "data-starved"]  # Timed.
        restored = _settle(state["backups"], is_whole=state["ending"] == "finished")
        ending = {"status": child.returncode, "signal": None, "restored": restored}
        return make_report(str(script), state | ending)

    return run


def problems(report):
    """Each warning's and error's code, with the comment on its line."""
    linecache.clearcache()
    return {
        found["code"]: linecache.getline(found["file"] or "", found["line"] or 0)
        .partition("#")[2]
        .split()
        for found in report["findings"]
        if found["severity"] != "note"
    }


@pytest.mark.parametrize("script", ["plain", "with_lightning", "with_trainer"])
def test_a_sound_script_is_quiet_and_saves_no_last_model(examine, script, tmp_path):
    report = examine(SCRIPTS / f"{script}.py")
    assert (report["findings"], report["steps"], report["ending"]) == ([], 24, "stopped")
    assert not [text for text in report["not_seen"] if "validation loss" in text]
    assert not (tmp_path / "last.pt").exists()


@pytest.mark.parametrize(
    ("script", "fault", "code"),
    [
        ("plain", "softmax", "double-activation"),
        ("plain", "head-left-out", "not-optimized"),
        ("plain", "no-zero-grad", "no-zero-grad"),
        ("plain", "no-eval", "validation-in-train-mode"),
        ("plain", "no-step", "no-optimizer-step"),
        ("plain", "no-backward", "no-backward"),
        ("plain", "bad-targets", "script-failed"),
        ("with_lightning", "softmax", "double-activation"),
        ("with_trainer", "detach", "no-gradient"),
    ],
)
def test_a_fault_is_named_with_its_line(examine, script, fault, code):
    assert fault in problems(examine(SCRIPTS / f"{script}.py", fault))[code]


@pytest.mark.parametrize(
    ("script", "code", "ending"),
    [
        ("sys.exit(0)  # here", "no-training", "finished"),
        ("sys.exit('no data')  # here", "script-failed", "failed"),
        ("def broken(:  # here", "script-failed", "failed"),
        ("while True: nn.Linear(4, 3)(x).sum().backward()  # here", "no-optimizer-step", "stopped"),
    ],
)
def test_a_script_that_never_updates(examine, script, code, ending):
    report = examine(script)
    assert (problems(report), report["ending"]) == ({code: ["here"]}, ending)


def test_findings_outlive_a_killed_script(examine):
    report = examine("""
        model = nn.Sequential(nn.Linear(4, 3), nn.Softmax(1))  # here
        optimizer = torch.optim.Adam(model.parameters())
        for _ in range(8):
            update(model, optimizer)
        os.kill(os.getpid(), 9)
    """)
    assert problems(report) == {"double-activation": ["here"], "script-failed": []}
    assert "signal 9" in report["findings"][-1]["message"]


def test_a_model_that_no_optimizer_holds_is_found(examine):
    report = examine("""
        encoder = nn.Linear(4, 8)  # here
        decoder, unused = nn.Linear(8, 3), nn.Linear(1, 1)
        optimizer = torch.optim.Adam(decoder.parameters(), 0.01)
        while True:
            update(lambda x: decoder(encoder(x).relu()), optimizer)
    """)
    assert problems(report) == {"not-optimized": ["here"]}
    assert report["findings"][0]["where"] == "encoder"


def test_a_later_model_is_examined_too(examine):
    report = examine("""
        for last in (nn.Identity, nn.Sigmoid):
            model = nn.Sequential(nn.Linear(4, 3), last())  # here
            optimizer = torch.optim.Adam(model.parameters(), 0.01)
            for _ in range(10):
                update(model, optimizer)
    """)
    assert (problems(report), report["steps"]) == ({"double-activation": ["here"]}, 20)


def test_a_compiled_step_is_followed(examine):
    report = examine("""
        model = nn.Linear(4, 3)
        optimizer = torch.optim.SGD(model.parameters(), 0.5)
        update = torch.compile(update, backend="eager")
        while True:
            update(model, optimizer)
    """)
    assert (problems(report), report["steps"]) == ({}, 24)


def test_a_gan_takes_one_step_a_round_and_trains_as_it_would(examine, tmp_path, capfd):
    report = examine("""
        maker, critic = nn.Linear(2, 4), nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
        makers = torch.optim.Adam(maker.parameters())
        critics = torch.optim.Adam(critic.parameters())
        for _ in range(16):
            fake = maker(torch.randn(64, 2))
            critics.zero_grad()
            (F.softplus(critic(fake.detach())) + F.softplus(-critic(x))).mean().backward()
            critics.step()
            makers.zero_grad()
            F.softplus(-critic(fake)).mean().backward()
            makers.step()
        open(os.path.dirname(__file__) + "/weights", "w").write(str(maker.weight.tolist()))
    """)
    assert (problems(report), report["steps"]) == ({}, 16)
    watched = (tmp_path / "weights").read_text()
    exec((tmp_path / "train.py").read_text(), {"__file__": str(tmp_path / "train.py")})
    assert (tmp_path / "weights").read_text() == watched


@pytest.mark.parametrize(
    "loop",
    [
        "stoker.fit(algorithm, [(x, y)], epochs=999, run_dir='runs/a', doctor=False)",
        "with stoker.watch(model, optimizer, 'runs/a') as run:\n"
        "            while True: update(model, optimizer), run.step(1.0)",
    ],
    ids=["fit", "watch"],
)
def test_a_script_that_uses_stoker_leaves_its_folder_alone(examine, loop, tmp_path):
    report = examine(f"""
        import stoker
        model = nn.Sequential(nn.Linear(4, 3), nn.Softmax(1))  # here
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        pipeline = stoker.Pipeline(model, stoker.evaluation.Classification(3))
        algorithm = stoker.GradientDescent(pipeline, optimizer)
        {loop}
        open("saved", "w")
    """)
    assert (problems(report), report["steps"]) == ({"double-activation": ["here"]}, 24)
    assert not os.listdir(tmp_path / "runs/a")
    assert not (tmp_path / "saved").exists()


def test_a_nan_is_traced_in_a_script_that_uses_watch(examine):
    report = examine("""
        import stoker
        model = nn.Linear(4, 3)
        optimizer = torch.optim.Adam(model.parameters())
        with stoker.watch(model, optimizer) as run:
            for step in range(12):
                optimizer.zero_grad()
                loss = F.cross_entropy(model(x), y) + torch.log(model.bias.sum() * 0 + 9.5 - step)
                loss.backward(), optimizer.step(), run.step(loss)
    """)
    (found,) = [found for found in report["findings"] if found["code"] == "nonfinite-forward"]
    assert "log" in found["message"]


def test_torchscript_compiles_a_loss_and_a_class_with_local_names(examine):
    toys.require_torchscript()
    report = examine("""
        model = nn.Linear(4, 3)
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        model(x)
        def compile_here():
            from torch.nn.functional import cross_entropy
            from torch import Tensor as Local
            @torch.jit.script
            def loss(scores, y):
                return cross_entropy(scores, y)
            model.eval().train()  # The losses are patched again.
            @torch.jit.script
            class Mean:
                def of(self, losses: Local):
                    return losses.mean()
        compile_here()
        while True:
            update(model, optimizer)
    """)
    assert (problems(report), report["ending"]) == ({}, "stopped")


def test_the_scheduler_of_a_replaced_optimizer_is_not_judged(examine):
    report = examine(
        """
        model = nn.Linear(4, 3)
        trial = torch.optim.Adam(model.parameters(), 0.01)
        search = torch.optim.lr_scheduler.ExponentialLR(trial, 1.1)
        for _ in range(4):
            update(model, trial), search.step()
        trial.param_groups[0]["lr"] = 0.0
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        while True:
            update(model, optimizer)
    """,
        steps=40,
    )
    assert problems(report) == {}


def test_files_that_are_rewritten_moved_or_deleted_come_back(examine, tmp_path):
    names = ["best.pt", "last.pt", "previous.pt", "epoch9.ckpt", "scores.csv", "weights.npy"]
    names += ["scripted"] * toys.HAS_TORCHSCRIPT
    for name in names:
        (tmp_path / name).write_text(name)
    report = examine("""
        import glob, numpy
        model = nn.Linear(4, 3)
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        os.remove("epoch9.ckpt")
        while True:
            update(model, optimizer)
            os.remove("best.pt"), torch.save(model, "best.pt")
            os.replace("last.pt", "previous.pt"), torch.save(model, "last.pt")
            torch.save(model, "previous.pt"), numpy.save("weights", x.numpy())
            if hasattr(torch.jit, "script"):
                torch.jit.script(model).save("scripted")
            print(0.1, file=open("scores.csv", "w"))
            assert len(glob.glob("*.pt*")) == 3
    """)
    assert (report["ending"], len(report["restored"])) == ("stopped", len(names))
    assert [(tmp_path / name).read_text() for name in names] == names
    assert set(os.listdir(tmp_path)) == {*names, "train.py", "doctor"}


def test_a_script_is_stopped_before_it_deletes_an_earlier_runs_folder(examine, tmp_path):
    (tmp_path / "out/500").mkdir(parents=True)
    (tmp_path / "out/500/model.safetensors").write_text("a week of training")
    report = examine("""
        import shutil
        os.mkdir("out/1"), torch.save(x, "out/1/model.pt"), shutil.rmtree("out/1")
        shutil.rmtree("out", ignore_errors=True)  # here
    """)
    assert problems(report) == {"could-not-check": ["here"]}
    assert [path.name for path in (tmp_path / "out").rglob("*")] == ["500", "model.safetensors"]


def test_the_text_has_the_line_and_keeps_users_text_as_text(examine, capsys):
    print_report(examine("raise ValueError('[red]\\x1b[2J')"))
    out = capsys.readouterr().out
    assert "train.py:11: raise ValueError(" in out
    assert "ValueError: [red]\\x1b[2J" in out
    assert "nothing wrong" not in out


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True)
    return state.stdout.strip()[:1] not in ("", "Z")


@pytest.mark.slow
def test_the_command_with_spawned_workers_and_a_saved_model(tmp_path):
    (tmp_path / "best.pt").write_text("a week of training")
    arguments = ["--json", "--steps", "21", SCRIPTS / "plain.py", "--spawn", "--steps", "softmax"]
    done = subprocess.run([*COMMAND, *arguments], cwd=tmp_path, capture_output=True, text=True)
    report = json.loads(done.stdout)
    assert (done.returncode, report["steps"], done.stderr) == (1, 21, "training\n")
    assert list(problems(report)) == ["double-activation"]
    assert os.listdir(tmp_path) == ["best.pt"]
    assert (tmp_path / "best.pt").read_text() == "a week of training"


def test_ctrl_c_prints_what_is_known_and_leaves_no_process(tmp_path):
    (tmp_path / "beside.py").write_text("import os, subprocess, time")
    (tmp_path / "train.py").write_text(
        "from beside import *\n"
        "print(os.getpid(), subprocess.Popen(['sleep', '99']).pid, flush=True)\n"
        "time.sleep(99)"
    )
    command = subprocess.Popen([*COMMAND, tmp_path / "train.py"], stdout=subprocess.PIPE, text=True)
    pids = command.stdout.readline().split()
    assert len(pids) == 2
    command.send_signal(signal.SIGINT)
    out = command.communicate()[0]
    assert command.returncode == 130
    assert "was interrupted after 0 updates" in out
    assert "nothing wrong" not in out
    assert not any(map(is_running, pids))


def test_a_missing_script_is_a_wrong_argument():
    done = subprocess.run([*COMMAND, "missing.py"], capture_output=True, text=True)
    assert done.returncode == 2
    assert "missing.py is not a file" in done.stderr


def test_a_script_that_forks_is_examined_from_its_start(examine, tmp_path):
    report = examine("""
        import stoker
        model = nn.Linear(4, 3)
        pipeline = stoker.Pipeline(model, stoker.evaluation.Classification(3))
        descent = stoker.GradientDescent(pipeline, torch.optim.SGD(model.parameters(), 0.1))
        stoker.fit(descent, [(x, y)] * 50, steps=200, run_dir="b", fork=("a", 100))
    """)
    assert (problems(report), report["steps"], report["ending"]) == ({}, 24, "stopped")
    assert not any((tmp_path / "b").iterdir())


def test_the_printed_report_explains_itself_and_has_no_trailing_spaces(capsys):
    found = {"code": "dead-units", "severity": "warning", "where": None, "file": None, "line": None}
    found |= {"message": "Many words. " * 20 + "\n\nA second paragraph.", "fix": "Short."}
    state = {"findings": [found], "steps": 300, "ending": "finished", "restored": ["best.pt"]}
    print_report(make_report("train.py", state))
    lines = capsys.readouterr().out.splitlines()
    assert lines == [line.rstrip() for line in lines]
    assert " ".join(" ".join(lines).split()).count("Many words.") == 20
    assert "  Fix: Short." in lines
    assert lines[-2].startswith("Not seen: a validation loss")
    assert "raise --steps" in lines[-2]
    assert lines[-1] == "Restored best.pt, which the script changed."
