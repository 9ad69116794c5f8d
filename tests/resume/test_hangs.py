"""A run that hangs says where, and a second SIGTERM ends it. So does one rank of several."""

import contextlib
import ctypes
import os
import signal
import time

import pytest
import toys
from processes.launching import free_port
from torch.utils.data import DataLoader

import stoker
from benchmarks.loader_kinds import Augmented
from benchmarks.trials import (
    exit_code,
    make_loop,
    make_parts,
    new_event,
    new_pipe,
    outcome,
    running,
)
from stoker._loop import forced_stop, roll_call, watchdog
from stoker.extensions import Checkpoint


def hurry(folder, patience=1.0):
    """In a child process: shorter waits, and standard error in a file."""
    watchdog._POLL_SECONDS, watchdog._LEAST_PATIENCE = 0.05, patience
    watchdog._ROLL_CALL_SECONDS, roll_call._POST_SECONDS = 1.5, 0.2
    forced_stop._GRACE_SECONDS = 1.0
    os.dup2(os.open(folder / "errors.txt", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)


def stall_in(folder):
    """The finding, as a reader sees it while the run hangs."""
    for _ in range(600):
        with contextlib.suppress(stoker.StokerError):
            for finding in stoker.open_run(folder / "run").findings:
                if finding.code == "stalled" and "stalled" in (folder / "errors.txt").read_text():
                    return finding
        time.sleep(0.1)
    raise AssertionError((folder / "errors.txt").read_text())


def terminate_twice(process):
    os.killpg(process.pid, signal.SIGTERM)
    process.join(1)
    assert process.is_alive()
    os.killpg(process.pid, signal.SIGTERM)
    process.join(60)
    return process.exitcode


def hang_in_python():
    time.sleep(1000)


def hang_in_native_code():
    library, mutex = ctypes.CDLL(None), ctypes.create_string_buffer(128)
    library.pthread_mutex_lock(mutex)
    library.pthread_mutex_lock(mutex)


class Hanging(Augmented):
    """From the second epoch's third batch on."""

    epoch = 0

    def __init__(self, hang):
        self.hang = hang

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, index):
        if self.epoch and index >= 12:
            self.hang()
        return super().__getitem__(index)


def reading(folder, hang, workers, inherited):
    hurry(folder)
    train = DataLoader(Hanging(hang), 6, num_workers=workers)
    make_loop(make_parts("list"), folder / "run", train=train).run(3)


@pytest.mark.parametrize(
    ("hang", "workers", "named"),
    [(hang_in_python, 1, "dataloader.py"), (hang_in_native_code, 0, "hang_in_native_code")],
)
def test_a_hung_read_is_reported_and_a_second_sigterm_ends_it(hang, workers, named, tmp_path):
    receiver, sender = new_pipe()
    with receiver, running(reading, tmp_path, hang, workers, sender) as process:
        sender.close()
        finding = stall_in(tmp_path)
        assert (finding.step, finding.severity) == (6, "warning")
        assert "rank 0, reading data" in finding.message
        assert named in finding.message
        assert named in (tmp_path / "errors.txt").read_text()
        assert terminate_twice(process) == 143
        assert receiver.poll(30)  # The pipe ends when the workers have ended too.
    assert stoker.open_run(tmp_path / "run").status["state"] == "interrupted"


def hung_in_its_first_step(folder, hanging):
    hurry(folder)
    hang = toys.on(before_batch=lambda *_: (hanging.set(), hang_in_native_code()))
    make_loop(make_parts("list"), None, [hang]).run(1)


def test_a_second_sigterm_does_not_wait_for_the_finding(tmp_path):
    with running(hung_in_its_first_step, tmp_path, hanging := new_event()) as process:
        assert hanging.wait(60)
        assert terminate_twice(process) == 143
    assert "stalled" not in (tmp_path / "errors.txt").read_text()


def signalled_twice(folder):
    def twice(*_):
        signal.raise_signal(signal.SIGTERM)
        signal.raise_signal(signal.SIGTERM)
        time.sleep(1)

    hurry(folder)
    forced_stop._GRACE_SECONDS = 0.1
    make_loop(make_parts("list"), folder / "run", [toys.on(before_batch=twice)]).run(1)


def test_a_duplicate_sigterm_does_not_cost_the_checkpoint(tmp_path):
    assert exit_code(signalled_twice, tmp_path) == 143
    assert (tmp_path / "run/checkpoints/step-00000001").is_dir()


def slow_but_healthy(folder):
    class Slow(toys.Echo):
        def process_batch(self, batch):
            time.sleep(1.3 if self.model.weight < 2 else 0)
            return super().process_batch(batch)

    class Long:
        def __iter__(self):
            for index in range(12 * (loop.progress.step > 0)):
                time.sleep(0.12 if index else 1.3)
                yield toys.ones(1)[0]

    hurry(folder)
    loop = stoker.make_loop(Slow(), toys.ones(4), Long(), doctor=False, progress=False)
    assert loop.run(1).findings == []


@pytest.mark.slow
def test_slow_first_steps_and_a_long_validation_are_no_stall(tmp_path):
    assert exit_code(slow_but_healthy, tmp_path) == 0, (tmp_path / "errors.txt").read_text()


def computing_a_score(folder):
    class Costly(toys.Echo):
        def evaluate_batch(self, batch):
            end = time.monotonic() + 2 * (len(batch) == 1)
            while time.monotonic() < end:
                sum(range(1000))
            return super().evaluate_batch(batch)

    hurry(folder)
    watchdog._BUSY_SHARE = 0.01  # The machine may be loaded.
    valid = [*toys.ones(2), toys.ones(1)[0][:1]]
    assert stoker.fit(Costly(), toys.ones(4), valid, epochs=1, doctor=False).findings == []


def test_a_validation_that_computes_is_no_stall(tmp_path):
    assert exit_code(computing_a_score, tmp_path) == 0, (tmp_path / "errors.txt").read_text()


def as_rank(rank, port, function, folder, *arguments):
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": 2, "MASTER_PORT": port}
    os.environ.update({name: str(value) for name, value in place.items()})
    os.environ.update(MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo", CUDA_VISIBLE_DEVICES="")
    hurry(folder)
    function(folder, rank, *arguments)


@contextlib.contextmanager
def two_ranks(*job):
    port = free_port()
    with running(as_rank, 0, port, *job) as first, running(as_rank, 1, port, *job) as second:
        yield first, second


def stop_this_process():
    signal.raise_signal(signal.SIGSTOP)


def second_rank_hangs(folder, rank, hang):
    train = DataLoader(Hanging(hang if rank else int), 6)
    make_loop(make_parts("list"), folder / "run", train=train).run(3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("hang", "named"),
    [(hang_in_python, "rank 1, reading data"), (stop_this_process, "No answer from rank 1")],
)
def test_the_rank_that_hangs_is_named(hang, named, tmp_path):
    with two_ranks(second_rank_hangs, tmp_path, hang) as (first, _):
        message = stall_in(tmp_path).message
        assert named in message
        assert "On rank 0" in message
        assert terminate_twice(first) == 143


def failing_on(folder, rank, name, ranks):
    def fail(loop, batch):
        loop.log.current_row["sum"] = batch[0].sum()
        if rank in ranks and loop.progress.step == 6:
            raise ZeroDivisionError

    roll_call._MEETING_SECONDS = 30 if len(ranks) == 2 else 0.5
    watchdog._LEAST_PATIENCE = 100
    extensions = [toys.on(after_batch=fail), Checkpoint(every_n_batches=1000)]
    make_loop(make_parts("augmented"), folder / name, extensions).run(2)


def test_ranks_save_after_an_error_only_if_all_have_it(tmp_path):
    def exit_codes(name, ranks):
        with two_ranks(failing_on, tmp_path, name, ranks) as processes:
            return [process.join(100) or process.exitcode for process in processes]

    assert exit_codes("one", [1]) == [1, 1]
    assert not list((tmp_path / "one").rglob("step-*"))
    assert exit_codes("both", [0, 1]) == [1, 1]
    assert (tmp_path / "both/checkpoints/step-00000006").is_dir()
    assert exit_codes("both", []) == exit_codes("whole", []) == [0, 0]
    assert outcome(tmp_path / "both") == outcome(tmp_path / "whole")
