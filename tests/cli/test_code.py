"""What a run records of its code, against real git repositories."""

import subprocess
import sys
from pathlib import Path

import pytest
import toys

from stoker import MainLoop, open_run
from stoker._reports.code import code_versions
from stoker._run import git as recording
from stoker.extensions import Checkpoint

pytestmark = pytest.mark.filterwarnings("error::stoker.StokerWarning")


def git(*arguments, **options):
    who = ["-c", "user.name=a", "-c", "user.email=a@example.org"]
    return subprocess.check_output(["git", "-C", "project", *who, *arguments], **options).decode()


@pytest.fixture
def project(stoker, monkeypatch):
    """The script's repository, which is not the current folder."""
    monkeypatch.delenv(recording.DIFF_VARIABLE)
    (folder := Path("project").absolute() / "src").mkdir(parents=True)
    for name in ("src/train.py", "my modèl.py", ".env", "big.py", "weights.bin"):
        (folder.parent / name).write_text("rate = 1\n")
    git("init", "-q")
    git("add", ".")
    git("commit", "-qm", "a")
    monkeypatch.setattr(sys.modules["__main__"], "__file__", f"{folder}/train.py", raising=False)
    return folder.parent


def train(name, steps=2):
    MainLoop(toys.Echo(), toys.ones(2), [Checkpoint()], run_dir=f"runs/{name}").run(steps=steps)


def test_git_brings_back_the_code_that_ran_and_nothing_private_is_kept(stoker, project):
    code = {"my modèl.py": "rate = 'MY-IDEA-é'\r\n".encode(), "src/new.py": b"new = 1"}
    others = {".env": b"KEY=SECRET", "big.py": b"x = 1\n" * 50_000, "weights.bin": b"\0\1"}
    for name, content in (code | others | {"untracked.py": b"UNTRACKED"}).items():
        (project / name).write_bytes(content)
    git("add", "src/new.py")
    index = (project / ".git/index").read_bytes()
    train("a")
    assert (project / ".git/index").read_bytes() == index

    [version] = stoker("show", "a", "--json").json["code"]
    assert version["commit"] == git("rev-parse", "HEAD").strip()
    assert version["changes"]["files"] == sorted(code | others)
    assert version["changes"]["left_out"] == sorted(others)
    history = Path("runs/a/history.db").read_bytes()
    assert b"MY-IDEA" in history
    assert not any(text in history for text in (b"SECRET", b"UNTRACKED", b"x = 1"))
    stoker("report", "a")
    assert "MY-IDEA" not in Path("report.html").read_text() + stoker("show", "a", "--json").out

    git("reset", "-q", "--hard")
    git("apply", "--whitespace=nowarn", input=stoker("show", "a", "--diff").out.encode())
    assert {name: (project / name).read_bytes() for name in code} == code


def test_compare_shows_other_changes_commits_and_resumes(stoker, project):
    def differs(*runs):
        is_said = "The code differed" in stoker("compare", *runs).out
        assert is_said == stoker("compare", *runs, "--json").json["code_differs"]
        return is_said

    train("clean")
    (project / "src/train.py").touch()
    train("resumed")
    assert not differs("clean", "resumed")
    (project / "weights.bin").write_bytes(b"\0\1")
    train("clean")  # It has finished, so this code makes no step.
    train("edited")
    train("resumed", steps=4)
    (project / "weights.bin").write_bytes(b"\0\2")
    train("edited-again")
    git("commit", "-qam", "b")
    train("later")
    assert not differs("clean")
    assert differs("clean", "edited")
    assert differs("edited", "edited-again")
    assert differs("clean", "later")
    assert differs("resumed")
    assert (
        "(uncommitted: weights.bin): edited, resumed after step 2" in stoker("compare", "runs").out
    )
    assert git("rev-parse", "--short=7", "HEAD").strip() in stoker("compare", "runs").words("later")
    assert "Other code after step 2" in stoker("show", "resumed").out


def test_code_whose_steps_were_made_again_does_not_count():
    starts = [
        {"step": step, "git_commit": x} for step, x in ((0, "a"), (5, "b"), (5, "c"), (8, "c"))
    ]
    versions = code_versions(starts, 9)
    assert [(each["step"], each["commit"]) for each in versions] == [(0, "a"), (5, "c")]


@pytest.mark.parametrize("trouble", ["no git", "slow git", "turned off"])
def test_a_run_goes_on_without_the_record(trouble, stoker, project, monkeypatch):
    train("known")
    (project / "big.py").write_text("rate = 2\n")
    if trouble == "no git":
        monkeypatch.setenv("PATH", "")
    elif trouble == "slow git":
        (project / ".gitattributes").write_text("* filter=slow")
        git("config", "filter.slow.clean", "sleep 3; cat")
        monkeypatch.setattr(recording, "_SECONDS", 1)
    else:
        monkeypatch.setenv(recording.DIFF_VARIABLE, "0")
    train("a")
    assert open_run("runs/a").status["state"] == "finished"
    assert stoker("show", "a", "--json").json["starts"][0]["git_changes"] is None
    assert "no record of its changes" in stoker("show", "a", "--diff").err
    assert not stoker("compare", "runs", "--json").json["code_differs"]
