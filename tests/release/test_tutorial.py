"""Follows docs/tutorial.md as a reader would: saves its files, and types its commands in order."""

import re
import shlex
import signal
import subprocess
import sys
import urllib.request
from pathlib import Path

import forking
import pytest

import stoker

PAGE = Path(__file__).parents[2] / "docs" / "tutorial.md"
BLOCK = re.compile(r"^```(\w+)\n(.*?)^```", re.DOTALL | re.MULTILINE)
NUMBER = r"\d+(?:\.\d+)?"
SCORES = re.compile(rf"Validation loss ({NUMBER}), accuracy ({NUMBER})%")
PIPED = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}


def pattern_for(command, shown):
    """Decimals differ between CPUs. After the kill, the steps and times depend on its moment."""
    after_kill = command in ("stoker ls", "python train.py")
    varying = r"\d[\d.]*s?" if after_kill else r"\d+\.\d+"
    parts = [re.split(varying, part.strip()) for part in " ".join(shown.split()).split("...")]
    return ".*".join(r"\d[\d.ms]*(?: \d+s)?".join(map(re.escape, part)) for part in parts)


def apply_patch(patch):
    header, *lines = patch.splitlines(keepends=True)
    file = Path(header.removeprefix("# ").strip())
    old, new = ("".join(line[1:] for line in lines if line[0] != other) for other in "+-")
    assert file.read_text().count(old) == 1
    file.write_text(file.read_text().replace(old, new))


def arguments_of(command):
    program, *arguments = shlex.split(command)
    if program == "python":
        return [forking.python("sklearn.datasets"), *arguments]
    assert program == "stoker"
    # The doctor starts the script with its own interpreter. The other commands need no torch.
    return [sys.executable, "-m", "stoker", *arguments]


def kill_after_five_epochs(process):
    for line in process.stdout:
        if line.startswith("epoch  5"):
            break
    process.kill()
    process.communicate()
    assert process.returncode == -signal.SIGKILL


def serve(command):
    """The page's port may be taken here, so the system picks one."""
    with subprocess.Popen([*arguments_of(command), "--port", "0"], **PIPED) as server:
        try:
            line = server.stdout.readline()
            address = re.search(r"http://127\.0\.0\.1:\d+/", line).group()
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            with opener.open(address) as response:
                assert "<html" in response.read().decode()
        finally:
            server.kill()
    return line.replace(address, "http://127.0.0.1:7865/")


def follow(page):
    """Yield each command, with the output that the page shows and the real one."""
    for language, block in BLOCK.findall(page):
        if language == "py":
            name, code = block.split("\n", 1)
            Path(name.removeprefix("# ")).write_text(f"{name}\n{code}")
        elif language == "diff":
            apply_patch(block)
        else:
            assert language == "console"
            for entry in re.split(r"^\$ ", block, flags=re.MULTILINE)[1:]:
                command, shown = entry.split("\n", 1)
                if command.endswith(" &"):
                    background = forking.Popen(arguments_of(command[:-2]), **PIPED)
                elif command == "kill -9 $!":
                    kill_after_five_epochs(background)
                elif command.startswith("stoker view"):
                    yield command, shown, serve(command)
                else:
                    ended = subprocess.run(arguments_of(command), **PIPED)
                    assert ended.returncode == ("Fix:" in shown), ended.stdout
                    yield command, shown, ended.stdout


def test_the_tutorials_commands_print_what_it_shows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "100")  # A narrower table leaves out columns.
    scores = []
    for command, shown, printed in follow(PAGE.read_text()):
        assert re.search(pattern_for(command, shown), " ".join(printed.split())), printed
        for on_page, real in zip(SCORES.findall(shown), SCORES.findall(printed), strict=True):
            assert float(real[1]) == pytest.approx(float(on_page[1]), abs=3)
            scores.append(real)

    _, fixed, resumed, other_rate = scores
    assert resumed == fixed != other_rate
    assert stoker.open_run("runs/lr-0.001").status["resume_check"] == "exact"
