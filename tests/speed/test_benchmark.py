import sys
import warnings

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.speed import __main__ as benchmark
from benchmarks.speed import flops, report
from benchmarks.speed.contenders import CONTENDERS, Contender, hand_tuned, with_stoker
from benchmarks.speed.resnet import resnet18
from benchmarks.speed.runs import Result
from benchmarks.speed.stopwatch import Stopwatch
from benchmarks.speed.workloads import WORKLOADS
from stoker import StokerWarning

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
    assert [row.split("|")[1].strip() for row in rows[:3]] == ["", "Hand-written loop", "Stoker"]
    assert "matrix-product rate" in rows[3]


@pytest.mark.parametrize(("steps", "complaint"), [(1, "took 1 steps"), (200, "weights are not")])
def test_it_refuses_a_contender_that_does_less(run, monkeypatch, steps, complaint):
    monkeypatch.setitem(CONTENDERS, "stoker", Contender("Idle", lambda *_: steps))
    with pytest.raises(SystemExit, match=complaint):
        run()


def fall_back(job, device, folder, watch):
    warnings.warn('compile="step" runs eagerly.', StokerWarning, stacklevel=1)
    return with_stoker(job, device, folder, watch)


def learn_slowly(job, device, folder, watch):
    job.optimizer.param_groups[0]["lr"] /= 2
    return with_stoker(job, device, folder, watch)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("train", "complaint"), [(fall_back, "fell back"), (learn_slowly, "took the loss from")]
)
def test_it_refuses_a_compiled_step_that_is_none(run, monkeypatch, train, complaint):
    monkeypatch.setitem(CONTENDERS, "step", Contender("Step", train, eager_twin="hand"))
    monkeypatch.setattr(sys, "argv", [*sys.argv, "--contenders", "step"])
    with pytest.raises(SystemExit, match=complaint):
        run()


def job_with_short_batches():
    job = WORKLOADS["tiny"].build(0.001, None, "cpu")
    examples = TensorDataset(torch.randn(42, 64), torch.randint(10, (42,)))
    job.data, job.epochs = DataLoader(examples, 4), 2
    return job


def test_the_stopwatch_finds_compilation_in_first_steps_and_short_batches():
    clock = [100.0]
    watch = Stopwatch(job_with_short_batches(), lambda: clock[0])
    for step in range(22):
        watch.start()
        clock[0] += 1 + {0: 30, 2: 5, 10: 20}.get(step, 0)
        watch.stop()
    assert (watch.step_seconds, watch.compile_seconds) == (1, 55)


def test_the_hand_tuned_loop_reads_each_example_once_an_epoch():
    job, seen = job_with_short_batches(), []
    job.model.register_forward_pre_hook(lambda _, inputs: seen.extend(inputs[0][:, 0].tolist()))
    assert hand_tuned(job, torch.device("cpu"), None, Stopwatch(job, float)) == 22
    assert sorted(seen) == sorted(2 * job.data.dataset.tensors[0][:, 0].tolist())


def test_it_counts_the_products_of_both_passes():
    first, second = 2 * 32 * 64 * 128, 2 * 32 * 128 * 10
    job = WORKLOADS["tiny"].build(0.001, None, "cpu")
    assert flops.of_step(job, torch.device("cpu")) == 2 * first + 3 * second


def test_the_resnet_has_the_published_size():
    with torch.device("meta"):
        assert sum(weight.numel() for weight in resnet18(1000).parameters()) == 11_689_512


def test_it_gives_the_steps_that_repay_compiling():
    times = {"hand": [16.0], "stoker": [24.0], "step": [8.0]}
    cells = report.cells(Result(64, times, flops=1e9, compile_seconds=(30, 2)), 16e9)
    assert list(cells.values())[-2:] == ["120; 8", "25%; 50%"]


def missed(times):
    verdicts = report.verdicts(WORKLOADS["transformer"], times)
    return [line for is_met, line in verdicts if not is_met]


def test_it_names_each_missed_target():
    times = {"hand": [2.0], "stoker": [2.02], "tuned": [2.0], "ignite": [2.1], "step": [1.3]}
    assert missed(times) == []
    assert len(missed(times | {"stoker": [2.2]})) == 2
    assert "ignite at 1.050" in missed(times | {"stoker": [2.2]})[1]
    assert "step is at 0.750" in missed(times | {"step": [1.5]})[0]


def test_stoker_is_behind_only_beyond_the_noise():
    times = {"hand": [2.0, 2.0], "step": [1.2, 1.3]}
    assert missed(times | {"hand-tuned": [0.9, 1.25]}) == []
    assert "behind hand-tuned (0.500)" in missed(times | {"hand-tuned": [0.9, 1.1]})[0]
