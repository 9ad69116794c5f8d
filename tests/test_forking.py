"""The processes of forking.py behave as new interpreters do."""

import json
import os
import signal
import subprocess
import sys

import forking
import pytest

FACTS = """
import atexit, os, sys
atexit.register(print, "the end")
print(sys.argv[1:], sys.path, os.getcwd(), os.environ["WORD"], __name__, input())
print("trouble", file=sys.stderr)
sys.exit(3)
"""
DRAWS = """
import json, os, random, numpy, torch
draws = [random.random(), numpy.random.rand(), torch.rand(2).tolist(), hash("a")]
with open(os.environ["RANK"], "w") as file:
    json.dump(draws, file)
"""


@pytest.mark.parametrize("start", [["facts.py"], ["-m", "facts"], ["-u", "-c", FACTS]])
def test_a_fork_sees_and_gives_what_a_new_interpreter_does(start, tmp_path):
    (tmp_path / "facts.py").write_text(FACTS)
    options = {"cwd": tmp_path, "env": os.environ | {"WORD": "w", "PYTHONPATH": "here"}}
    new, fork = (
        subprocess.run([python, *start, "a b"], input=b"typed", capture_output=True, **options)
        for python in (sys.executable, forking.python())
    )
    assert (fork.returncode, fork.stdout, fork.stderr) == (3, new.stdout, b"trouble\n")


@pytest.mark.parametrize("start", [subprocess.Popen, forking.Popen])
@pytest.mark.parametrize(("end", "number"), [("terminate", "SIGTERM"), ("kill", "SIGKILL")])
def test_a_signal_ends_it(start, end, number):
    code = "import signal; print(flush=True); signal.pause()"
    with start([forking.python(), "-c", code], stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        getattr(process, end)()
        process.communicate(timeout=60)  # The pipe closes with the real process.
    assert process.returncode == -signal.Signals[number]


def test_ranks_share_no_random_seed_and_not_all_a_hash_seed(tmp_path):
    (tmp_path / "draws.py").write_text(DRAWS)
    options = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--nproc-per-node=3"]
    subprocess.run([*forking.torchrun(), *options, "draws.py"], cwd=tmp_path, check=True)
    first, second, third = (json.loads((tmp_path / rank).read_text()) for rank in "012")
    assert all(one != other for one, other in zip(first[:3], third[:3], strict=True))
    assert first[3] != second[3] or "PYTHONHASHSEED" in os.environ
