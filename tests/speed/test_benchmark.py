import sys

import pytest
import torch

from benchmarks.speed import __main__ as benchmark
from benchmarks.speed.contenders import CONTENDERS, Contender
from benchmarks.speed.workloads import WORKLOADS

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def run(monkeypatch):
    threads = torch.get_num_threads()
    options = "--workloads tiny --contenders stoker --share 0.02 --repeats 1 --no-imports"
    monkeypatch.setattr(sys, "argv", ["speed", *options.split()])
    yield benchmark.main
    torch.set_num_threads(threads)


def test_it_prints_the_table(run, capsys):
    assert not run()
    rows = [line for line in capsys.readouterr().out.splitlines() if line.startswith("| ")]
    assert [row.split("|")[1].strip() for row in rows] == ["", "Hand-written loop", "Stoker"]


@pytest.mark.parametrize(("steps", "complaint"), [(1, "took 1 steps"), (200, "weights are not")])
def test_it_refuses_a_contender_that_does_less(run, monkeypatch, steps, complaint):
    monkeypatch.setitem(CONTENDERS, "stoker", Contender("Idle", lambda *_: steps))
    with pytest.raises(SystemExit, match=complaint):
        run()


def test_it_names_each_missed_target():
    times = {"hand": [2.0], "stoker": [2.02], "tuned": [2.0], "ignite": [2.1], "ignite-bare": [1.0]}
    assert benchmark.missed_targets(WORKLOADS["transformer"], times) == []
    missed = benchmark.missed_targets(WORKLOADS["transformer"], times | {"stoker": [2.2]})
    assert len(missed) == 2
    assert "ignite at 1.050" in missed[1]
