"""Tuning how batches are loaded. The trials run for real, but the tests say what they measured."""

import functools
import logging
import multiprocessing
import os
import random
import runpy
import signal
import sqlite3
import types

import numpy as np
import pytest
import torch
import torch.distributed as dist
from interruptions import Send
from speed.small_runs import assert_same, batches, by_hand, descent, history, mlp
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, Sampler, get_worker_info

from stoker import MainLoop, fit, seed_everything
from stoker._data import feed_tuner
from stoker._data.feeding import feeder, pace, starting
from stoker._data.feeding.pace import Pace, PaceMeter
from stoker._data.feeding.transfers import Transfers
from stoker.extensions import Checkpoint, TrainingExtension

pytestmark = pytest.mark.skipif(starting.start_method() != "fork", reason="the tests fork")

REAL_PACE = PaceMeter.pace
STARVED, FED = Pace(0.02, 0.01), Pace(0.01, 0.0)
# The trial without workers ends at step 8, and the first one with them at step 16.
STEPS, BATCHES_PER_EPOCH = 30, 12
[(INPUTS, TARGETS)] = batches(2 * BATCHES_PER_EPOCH)


@pytest.fixture(autouse=True)
def measured(monkeypatch):
    """Sets the pace of each trial in turn. By default the workers halve the time."""

    def set_to(*paces):
        left = list(paces)
        monkeypatch.setattr(PaceMeter, "pace", lambda _: left.pop(0) if left[1:] else left[0])

    monkeypatch.setattr(pace, "_ROUNDS", 1)
    monkeypatch.setattr(feed_tuner, "most_workers", lambda: 2)
    set_to(STARVED, FED)
    return set_to


class Examples(Dataset):
    def __init__(self, read=lambda dataset, index: 0, **attributes):
        self.read = read
        vars(self).update(attributes)

    def __len__(self):
        return len(INPUTS)

    def __getitem__(self, index):
        return INPUTS[index] + self.read(self, index), TARGETS[index]


def augment(dataset, index):
    return torch.rand(6) + random.random() + np.random.rand()


def shuffled(dataset, **options):
    return DataLoader(dataset, 2, shuffle=True, **options)


class Seen(TrainingExtension):
    """The batches, and the steps during which there were workers."""

    def __init__(self, act=lambda step: None):
        super().__init__()
        self.batches, self.with_workers, self.act = [], [], act
        self.others = set(multiprocessing.active_children())

    def after_batch(self, batch):
        self.batches.append(batch)
        if set(multiprocessing.active_children()) - self.others:
            self.with_workers.append(self.main_loop.progress.step)
        self.act(self.main_loop.progress.step)


def tuned(*middle, **options):
    """Its optimizer has no fused kernel to choose, so that the weights can be compared exactly."""
    seed_everything(0)
    model = mlp(*middle)
    optimizer = torch.optim.RMSprop(model.parameters())
    return descent(model, optimizer, **{"tune": True} | options)


def train(data, act=lambda step: None, steps=STEPS, **options):
    seen = Seen(act)
    MainLoop(tuned(**options), data, [seen]).run(steps=steps)
    return seen


def plain_batches(data, act=lambda step: None):
    tuned()
    found = []
    while len(found) < STEPS:
        for batch in data:
            found.append(batch)
            act(len(found))
    return found[:STEPS]


def test_workers_take_over_and_the_run_is_the_hand_written_loops(tmp_path, capsys):
    def read(dataset, index):
        if get_worker_info():
            os.write(pipe, b"w")
        return 0

    made, pipe = os.pipe()
    data = shuffled(Examples(read))
    before, algorithm = dict(vars(data)), tuned(nn.Dropout(0.3))
    fit(algorithm, data, epochs=3, run_dir=tmp_path)
    state = torch.get_rng_state()
    os.close(pipe)
    with open(made, "rb") as marks:
        assert len(marks.read()) == 2 * (3 * BATCHES_PER_EPOCH - 8)
    assert "Tuning chose 1 loader worker: 2.00 times as fast" in capsys.readouterr().out
    assert vars(data) == before
    assert not multiprocessing.active_children()
    plain, data = tuned(nn.Dropout(0.3)), shuffled(Examples())
    for _ in range(3):
        by_hand(plain.model, plain.optimizer, data)
    assert_same(algorithm.model.state_dict(), plain.model.state_dict())
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    ("paces", "steps", "verdict"),
    [
        ([Pace(0.02, 0.001)], (), "left out loader workers: the run waits for data 5% of its"),
        ([Pace(0.001, 0.0005)], (), "0.5 ms a batch"),
        ([STARVED, STARVED], range(9, 16), "left out loader workers: 1.00 times as fast"),
        ([STARVED, Pace(0.016, 0.006), FED], [*range(9, 16), *range(17, 31)], "chose 2 loader"),
    ],
)
def test_the_verdict_changes_no_augmentation(measured, capsys, paces, steps, verdict):
    expected = train(shuffled(Examples(augment), num_workers=1), tune=False).batches
    measured(*paces)
    seen = train(shuffled(Examples(augment)))
    assert_same(seen.batches, expected)
    assert seen.with_workers == list(steps)
    assert verdict in capsys.readouterr().out
    assert len({float(batch[0].sum()) for batch in seen.batches}) == STEPS


def count(dataset, index):
    dataset.calls += 1
    return dataset.calls / 100


def count_later(dataset, index):
    return count(dataset, index) if index == 23 else 0


class Stream(IterableDataset):
    def __iter__(self):
        return zip(INPUTS, TARGETS, strict=True)


class Backwards(Sampler):
    def __iter__(self):
        return reversed(range(len(INPUTS)))


class WithState(Examples):
    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


def caching():
    cached = functools.cache(lambda index: index / 10)
    return shuffled(Examples(lambda _, index: cached(index)))


def reading(read, **attributes):
    return lambda: shuffled(Examples(read, **{k: make() for k, make in attributes.items()}))


def holding(make):
    return reading(lambda *_: 0, held=make)


def from_worker(dataset, index):
    return float(get_worker_info() is not None)


def failing_in_worker(dataset, index):
    assert not get_worker_info(), "no workers, please"
    return 0


LEFT_ALONE = {
    "counter": (reading(count, calls=int), "`dataset.calls` changes during the run"),
    "rare counter": (
        lambda: DataLoader(Examples(count_later, calls=0), 2),
        "`dataset.calls` changes during the run",
    ),
    "cache": (reading(lambda d, i: d.cache.setdefault(i, i), cache=dict), "`dataset.cache`"),
    "cached function": (caching, "cached` changes during the run"),
    "generator": (
        reading(lambda d, _: d.rng.random(), rng=lambda: np.random.default_rng(0)),
        "`dataset.rng` is a random generator",
    ),
    "database": (holding(lambda: sqlite3.connect(":memory:")), "(Connection) is an open handle"),
    "running generator": (holding(lambda: (n for n in ())), "(generator) is an open handle"),
    "device": (holding(lambda: torch.ones(1, device="meta")), "`dataset.held` is on meta"),
    "state_dict": (lambda: shuffled(WithState()), "has a state_dict"),
    "other batches": (reading(from_worker), "a worker's batch differs"),
    "error": (reading(failing_in_worker), "it failed (AssertionError: no workers, please"),
    "stream": (lambda: DataLoader(Stream(), 2), "would repeat the whole IterableDataset"),
    "list": (lambda: batches(*[2] * 10), "would repeat the whole list"),
    "sampler": (lambda: DataLoader(Examples(), 2, sampler=Backwards()), "its Backwards ahead"),
}


@pytest.mark.parametrize("name", LEFT_ALONE)
def test_data_that_workers_would_change_is_left_alone(name, capsys):
    make, reason = LEFT_ALONE[name]
    seen = train(make())
    assert_same(seen.batches, plain_batches(make()))
    assert max(seen.with_workers, default=0) < 12
    [line] = [x for x in capsys.readouterr().out.splitlines() if "loader worker" in x]
    assert line.startswith("Tuning left out loader workers: the run waits for data 50% of its time")
    assert reason in line


@pytest.mark.parametrize("array", [np.zeros, torch.zeros, lambda n: [0.0] * n])
def test_a_change_by_an_extension_ends_the_workers_before_the_next_batch(array, capsys):
    def run(loop):
        def act(step):
            if step == 20:
                dataset.shift[777] = 1

        dataset = Examples(lambda d, _: float(d.shift[777]), shift=array(5000))
        return loop(shuffled(dataset), act)

    seen = run(train)
    assert_same(seen.batches, run(plain_batches))
    assert seen.with_workers == list(range(9, 21))
    assert "from here on, since `dataset.shift` changes" in capsys.readouterr().out


def test_a_dataset_that_reads_the_runs_step_gets_no_workers(capsys):
    dataset = Examples(lambda dataset, _: dataset.loop.progress.step)
    dataset.loop = MainLoop(tuned(), shuffled(dataset), extensions=[seen := Seen()])
    dataset.loop.run(steps=12)
    assert not seen.with_workers
    assert "`dataset.loop` is part of the run" in capsys.readouterr().out


def test_a_change_by_set_epoch_is_noticed(capsys):
    class Curriculum(Examples):
        def set_epoch(self, epoch):
            self.level = epoch

    def make():
        return shuffled(Curriculum(lambda dataset, _: dataset.level))

    assert_same(train(make()).batches, train(make(), tune=False).batches)
    assert "`dataset.level` changes" in capsys.readouterr().out


def test_a_change_that_no_attribute_shows_is_found_by_comparing(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(feeder, "_BATCHES_BETWEEN_CHECKS", 1)
    monkeypatch.setenv("SHIFT", "0")
    data = shuffled(Examples(lambda *_: int(os.getenv("SHIFT"))))
    seen = train(data, lambda step: step == 17 and monkeypatch.setenv("SHIFT", "1"))
    assert seen.with_workers[-1] == 17
    assert "from here on, since a worker's batch differs" in capsys.readouterr().out


def test_workers_write_no_file_but_may_log(tmp_path, capfd):
    def read(dataset, index):
        logging.getLogger("feeding").warning("worker" if get_worker_info() else "main")
        with open(tmp_path / "reads", "a") as file:
            print(index, file=file)
        return 0

    logging.getLogger("feeding").addHandler(handler := logging.StreamHandler())
    train(DataLoader(Examples(read), 2))
    logging.getLogger("feeding").removeHandler(handler)
    assert (tmp_path / "reads").read_text().split() == [str(n % 24) for n in range(2 * STEPS)]
    out, err = capfd.readouterr()
    assert "as the dataset reads, it writes to" in out
    assert "worker" in err


def test_a_killed_worker_does_not_end_the_run(monkeypatch, capsys):
    def kill(step):
        for child in set(multiprocessing.active_children()) - others if step == 17 else ():
            child.kill()
            child.join()

    others = set(multiprocessing.active_children())
    monkeypatch.setattr(feeder, "_PATIENCE_SECONDS", 2)
    assert_same(train(shuffled(Examples()), kill).batches, plain_batches(shuffled(Examples())))
    assert "from here on, since it failed" in capsys.readouterr().out


def test_the_datasets_own_error_comes_out_as_it_is():
    def read(dataset, index):
        return {23: None}[-1] if index == 23 else 0

    with pytest.raises(KeyError, match=r"^-1"):
        train(DataLoader(Examples(read), 2))


def test_what_cannot_be_pickled_is_not_spawned(monkeypatch, capsys):
    monkeypatch.setattr(feeder, "start_method", lambda: "spawn")
    assert not train(shuffled(Examples())).with_workers
    assert "the dataset cannot be pickled" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("script", "reason"),
    [
        ("class Own: ...\nif __name__ == '__main__':\n answer = ask(Own())", "None"),
        ("class Own: ...\nanswer = ask(Own())", "would run the script again"),
        ("if __name__ == '__main__': ...\nanswer = ask(1)", "would run the script again"),
        ("if __name__ == '__main__':\n class Own: ...\n answer = ask(Own())", "import `Own`"),
        ("del __file__\nclass Own: ...\nanswer = ask(Own())", "import `Own`"),
    ],
)
def test_a_spawned_worker_must_be_able_to_import_the_script(script, reason, tmp_path):
    (path := tmp_path / "train.py").write_text(script)
    found = runpy.run_path(str(path), {"ask": starting.why_not_spawned}, "__main__")
    assert reason in str(found["answer"])


def test_the_users_own_workers_stand(capsys):
    def data():
        return shuffled(Examples(lambda *_: get_worker_info().num_workers), num_workers=1)

    assert_same(train(data()).batches, plain_batches(data()))
    assert "the loader's own num_workers=1 stands" in capsys.readouterr().out


def resumable(folder, *extensions, **options):
    algorithm = tuned(nn.Dropout(0.3), **options)
    data = shuffled(Examples(augment), generator=torch.Generator().manual_seed(1))
    extensions = [Checkpoint(every_n_batches=5), *extensions]
    log = MainLoop(algorithm, data, extensions, run_dir=folder).run(steps=STEPS)
    return algorithm.model.state_dict(), log


def in_child(work, *args):
    process = multiprocessing.get_context("fork").Process(target=work, args=args)
    process.start()
    return process


def exit_code(process):
    """`join` would wait for its orphaned workers too."""
    return os.waitstatus_to_exitcode(os.waitpid(process.pid, 0)[1])


@pytest.mark.parametrize("step", [7, 14, 22], ids=["before", "during", "after"])
def test_a_kill_around_the_trials_is_harmless(step, measured, tmp_path, capsys):
    weights, whole = resumable(tmp_path / "whole")
    measured(STARVED, FED)
    kill = Send(signal.SIGKILL, after_n_batches=step)
    assert exit_code(in_child(resumable, tmp_path / "cut", kill)) == -signal.SIGKILL
    capsys.readouterr()
    measured(FED)  # New trials would now find no use for workers.
    resumed, log = resumable(tmp_path / "cut", seen := Seen())
    assert_same(resumed, weights)
    assert_same(history(log), history(whole))
    assert log.status["resume_check"] == "exact"
    assert seen.with_workers == (list(range(22, 31)) if step == 22 else [])
    assert ("loader workers" in capsys.readouterr().out) == (step != 22)


def test_a_second_call_of_run_goes_on_with_workers(measured):
    expected = train(shuffled(Examples(augment))).batches
    measured(STARVED, FED)
    loop = MainLoop(tuned(), shuffled(Examples(augment)), [seen := Seen()])
    loop.run(steps=20)
    loop.run(steps=STEPS)
    assert_same(seen.batches, expected)
    assert seen.with_workers[-1] == STEPS


def test_a_run_from_before_this_tuning_keeps_its_augmentations(tmp_path, monkeypatch, capsys):
    with monkeypatch.context() as earlier:
        earlier.setattr("stoker._data.stream.DataStream.tune", lambda *_: None)
        weights, _ = resumable(tmp_path / "whole")
        with pytest.raises(SystemExit):
            resumable(tmp_path / "cut", Send(after_n_batches=7))
    assert_same(resumable(tmp_path / "cut")[0], weights)
    assert "the run began without them" in capsys.readouterr().out


@pytest.mark.parametrize("counts", [False, True])
def test_ranks_agree(counts, tmp_path, monkeypatch):
    """Only rank 1 waits for data, and only its dataset may have a counter."""

    def rank_main(rank):
        store = dist.FileStore(str(tmp_path / "store"), 2)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
        PaceMeter.pace = REAL_PACE
        dataset = Examples(count, calls=0) if counts and rank else Examples()

        def give(meter):
            has_workers = multiprocessing.active_children()
            meter._batches.append(STARVED if rank and not has_workers else FED)

        PaceMeter.give = give
        torch.save(train(shuffled(dataset)).with_workers, tmp_path / f"{rank}.pt")

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    children = [in_child(rank_main, rank) for rank in range(2)]
    assert list(map(exit_code, children)) == [0, 0]
    for rank in range(2):
        assert torch.load(tmp_path / f"{rank}.pt") == ([] if counts else list(range(9, 31)))


def test_the_pace_ignores_a_pause_and_averages_bursts(monkeypatch):
    clock = types.SimpleNamespace(now=0.0)
    monkeypatch.setattr(pace, "perf_counter", lambda: clock.now)
    monkeypatch.setattr(pace, "_ROUNDS", 5)
    meter, batch = PaceMeter(workers=8, group=1), 0
    while not meter.is_done:
        batch += 1
        meter.ask()
        clock.now += 16 if batch % 8 == 0 else 0
        meter.give()
        clock.now += 1000 if batch == 40 else 3
    assert REAL_PACE(meter) == Pace(total=5, wait=2)


@pytest.mark.parametrize("own_workers", [0, 1])
def test_transfers_are_tried_in_turn(own_workers, measured, monkeypatch, capsys):
    """All but CUDA's own calls."""
    calls = []
    monkeypatch.setattr(feed_tuner, "_TRANSFERS_ON", ("cpu",))
    monkeypatch.setattr(Transfers, "_transfer", lambda _, b, c: calls.append(c) or (b, None))
    measured(STARVED, *[FED][own_workers:], Pace(0.005, 0), Pace(0.0049, 0))
    algorithm = tuned()
    MainLoop(algorithm, shuffled(Examples(), num_workers=own_workers)).run(epochs=3)
    out = capsys.readouterr().out
    assert "Tuning chose pinned memory" in out
    assert "Tuning left out copying on a side stream: 1.02 times as fast" in out
    assert [calls[0], any(calls), calls[-1]] == [False, True, False]
    plain, data = tuned(), shuffled(Examples())
    for _ in range(3):
        by_hand(plain.model, plain.optimizer, data)
    assert_same(algorithm.model.state_dict(), plain.model.state_dict())


def test_a_transfer_that_fails_loses_no_batch(measured, monkeypatch, capsys):
    monkeypatch.setattr(feed_tuner, "_TRANSFERS_ON", ("cpu",))  # It has no pinned memory.
    assert_same(train(shuffled(Examples())).batches, plain_batches(shuffled(Examples())))
    out = capsys.readouterr().out
    assert "Tuning left out pinned memory: it failed" in out
    assert "may expect its batch on the host" in out


@pytest.mark.gpu
def test_pinning_and_the_side_stream_change_no_weight(measured, capsys):
    def weights(tune):
        algorithm = tuned(device="cuda", tune=tune)
        fit(algorithm, shuffled(Examples()), epochs=4)
        return algorithm.model.state_dict()

    measured(STARVED, FED, Pace(0.005, 0), Pace(0.002, 0))
    assert_same(weights(True), weights(False))
    assert "Tuning chose copying on a side stream" in capsys.readouterr().out
