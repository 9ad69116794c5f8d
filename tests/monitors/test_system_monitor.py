import os
import sys
import time

import psutil
import pytest
import torch
import toys
from interruptions import stopped_at, undisturbed
from torch.utils.data import DataLoader, Dataset

import stoker
from benchmarks.trials import make_loop, make_parts, outcome
from stoker import MainLoop, StokerWarning, open_run, replay, watch
from stoker.extensions import Checkpoint, SystemMonitor

pytestmark = pytest.mark.filterwarnings("error::stoker.StokerWarning")


def per_step(log):
    examples, steps = (toys.points(log, f"system/{x}_per_second") for x in ("examples", "steps"))
    return {step: pytest.approx(examples[step] / steps[step]) for step in steps}


def test_examples_are_counted_over_accumulated_and_short_batches():
    monitor, started = SystemMonitor(after_batch=True), time.perf_counter()
    pause = toys.on(before_batch=lambda *_: time.sleep(0.02))
    log = MainLoop(toys.descent(accumulate=2), toys.loader(36), [monitor, pause]).run(1)
    assert per_step(log) == {1: 16, 2: 16, 3: 4}
    seconds = 1 / log.series("system/steps_per_second").values
    assert seconds.min() >= 0.02
    assert seconds.sum() <= time.perf_counter() - started


class Heavy(Dataset):
    """Each example takes its worker 128 MB, and a fifth of a second of CPU."""

    def __len__(self):
        return 2

    def __getitem__(self, index):
        self.held = [*getattr(self, "held", ()), b"x" * 2**27]
        until = time.process_time() + 0.2
        while time.process_time() < until:
            pass
        return torch.ones(1)


@pytest.mark.skipif(sys.platform != "linux", reason="PSS is Linux's")
def test_workers_count_also_once_they_have_ended_and_shared_pages_count_once():
    def cpu_seconds():
        return sum(os.times()[:4])

    monitor = SystemMonitor(before_training=True, after_n_batches=2, after_n_epochs=2)
    # From Python 3.14 on, workers come from a fork server, whose children `os.times` misses.
    data, before = DataLoader(Heavy(), num_workers=1, multiprocessing_context="fork"), cpu_seconds()
    log = MainLoop(toys.Echo(), data, [monitor]).run(2)
    spent, rates = cpu_seconds() - before, toys.points(log, "system/steps_per_second")
    shares = toys.points(log, "system/cpu_percent")
    assert 0.75 <= sum(shares[n] / 100 * 2 / rates[n] for n in (2, 4)) <= spent + 0.5
    memory = toys.points(log, "system/memory_gb")
    assert 0.15 < memory[2] - memory[0] < 0.25 + psutil.Process().memory_info().rss / 2**31
    assert 0 < log.last("system/host_cpu_percent") <= 100


def test_a_resume_is_exact_and_a_finished_run_stays_as_it_was(tmp_path):
    stopped_at(3, tmp_path, "augmented", [SystemMonitor(every_n_batches=2)])
    log = make_loop(make_parts("augmented"), tmp_path, [SystemMonitor()]).run(2)
    assert log.status["resume_check"] == "exact"
    assert outcome(tmp_path) == undisturbed("augmented", 2)
    before = toys.points(log, "system/memory_gb")
    assert list(before) == [2, log.status["iterations_done"]]
    make_loop(make_parts("augmented"), tmp_path, [SystemMonitor()]).run(2)
    assert toys.points(open_run(tmp_path), "system/memory_gb") == before


def test_forks_and_replays_repeat_the_steps_that_it_has_sampled(tmp_path):
    def loop(name, **options):
        extensions = [SystemMonitor(after_batch=True), Checkpoint(every_n_batches=2, keep=None)]
        options |= {"run_dir": tmp_path / name, "doctor": False, "progress": False}
        return stoker.make_loop(toys.descent(), toys.loader(), extensions=extensions, **options)

    parent = loop("a").run(1)
    fork = loop("b", fork=(tmp_path / "a", 3)).run(1)
    assert outcome(tmp_path / "b") == outcome(tmp_path / "a")
    old, new = (log.series("system/steps_per_second").values.tolist() for log in (parent, fork))
    assert (len(new), new[:3]) == (5, old[:3])
    assert torch.equal(replay(loop("a"), 4)[0], toys.dataset()[24:32][0])


@pytest.mark.parametrize("batch_size", [None, 5])
def test_under_watch_examples_need_the_batch_size(batch_size):
    model = torch.nn.Linear(1, 1)
    monitors = [SystemMonitor(batch_size=batch_size)]
    with watch(
        model, torch.optim.SGD(model.parameters()), extensions=monitors, doctor=False
    ) as run:
        run.step(1.0)
    assert ("system/examples_per_second" in run.log.current_row) == bool(batch_size)
    assert not batch_size or per_step(run.log) == {1: 5}


def test_a_failed_measurement_warns_once_and_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: os.stat("/no/such/file"))
    with pytest.warns(StokerWarning, match="cannot measure the host's memory") as caught:
        log = MainLoop(toys.Echo(), toys.ones(3), [SystemMonitor(after_batch=True)]).run(1)
    assert (len(caught), per_step(log)) == (1, {1: 2, 2: 2, 3: 2})
    monkeypatch.setitem(sys.modules, "psutil", None)
    with pytest.raises(ImportError, match="'psutil'.*'system' extra"):
        SystemMonitor()


@pytest.mark.gpu
def test_the_devices_memory_and_use():
    pytest.importorskip("pynvml")
    algorithm = toys.Echo()
    algorithm.model.cuda()
    held = torch.empty(2**28, dtype=torch.uint8, device="cuda")
    log = MainLoop(algorithm, toys.ones(2), [SystemMonitor()]).run(1)
    keys = (f"system/device_{x}memory_gb" for x in ("", "peak_", "reserved_"))
    assert min(map(log.last, keys)) >= held.nbytes / 2**30
    assert 0 <= log.last("system/device_percent") <= 100
