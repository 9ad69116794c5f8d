"""Checkpoints that a thread writes while training goes on."""

import errno
import os
import shutil
import signal
import subprocess
import sys
import threading
import time

import forking
import pytest
from interruptions import Send, run_until_stopped, saved_steps, undisturbed
from resume.scripts import Die, Died
from safetensors.torch import load_file

import stoker
from benchmarks.history import Call
from benchmarks.trials import make_loop, make_parts, network, outcome
from stoker._checkpoint import store
from stoker._run import outage
from stoker._run.stored import FolderReader
from stoker.extensions import Checkpoint

pytestmark = pytest.mark.filterwarnings("error::stoker.StokerWarning")


def loop_for(folder, *more, background=True, **options):
    saving = Checkpoint(**{"keep": None, "every_n_batches": 2} | options, background=background)
    return make_loop(make_parts("tensors"), folder, [*more, saving])


@pytest.fixture
def before_writing(monkeypatch):
    """It takes a function, which each write outside the main thread then calls first."""
    real = store.save_tensors

    def install(function):
        def save(*arguments):
            if threading.current_thread() is not threading.main_thread():
                function()
            real(*arguments)

        monkeypatch.setattr(store, "save_tensors", save)

    return install


@pytest.fixture
def gate(before_writing):
    """Writes in the background wait until it is set."""
    event = threading.Event()
    before_writing(lambda: event.wait(60))
    yield event
    event.set()


def test_training_goes_on_and_the_files_hold_the_step_of_the_save(tmp_path, gate):
    first, second, seen = tmp_path / "background", tmp_path / "waiting", []

    def release():
        seen.append(saved_steps(first))
        gate.set()

    loop_for(first, Call(release, after_n_batches=5), every_n_batches=3).run(2)
    loop_for(second, background=False, every_n_batches=3).run(2)
    assert seen == [[]]
    assert saved_steps(first) == saved_steps(second) == [3, 6, 8]
    for file in second.glob("checkpoints/*/*.safetensors"):
        expected, found = load_file(file), load_file(first / file.relative_to(second))
        assert found.keys() == expected.keys()
        assert all(found[name].equal(tensor) for name, tensor in expected.items())
    assert outcome(first) == undisturbed("tensors", 2)


@pytest.mark.parametrize("ending", ["limit", "signal", "error"])
def test_every_ending_waits_for_the_write(ending, tmp_path, gate):
    def fail():
        if loop.progress.step == 3:
            raise ZeroDivisionError

    more = {"signal": [Send(after_n_batches=3)], "error": [Call(fail, before_batch=True)]}
    opener = Call(threading.Timer(0.2, gate.set).start, after_n_batches=3)
    closing = {"on_interrupt": False, "after_training": False}
    loop = loop_for(tmp_path, opener, *more.get(ending, []), **closing)
    if ending == "limit":
        loop.run(steps=3)
    else:
        with pytest.raises(SystemExit if ending == "signal" else ZeroDivisionError):
            loop.run(2)
    assert saved_steps(tmp_path) == [2]
    assert stoker.open_run(tmp_path).status["iterations_done"] == 3
    loop_for(tmp_path).run(2)
    assert outcome(tmp_path)["weights"] == undisturbed("tensors", 2)["weights"]


def test_a_signal_during_a_write_loses_no_step(tmp_path, gate):
    opener = Call(threading.Timer(0.2, gate.set).start, after_n_batches=3)
    run_until_stopped(loop_for(tmp_path, opener, Send(after_n_batches=3), keep=1))
    assert saved_steps(tmp_path) == [3]
    assert loop_for(tmp_path).run(2).status["resume_check"] == "exact"
    assert outcome(tmp_path) == undisturbed("tensors", 2)


def fill_disk():
    raise OSError(errno.ENOSPC, "No space left on device")


def test_a_failed_write_that_may_be_skipped_is_a_warning(tmp_path, before_writing, monkeypatch):
    monkeypatch.setattr(outage, "_PATIENCE_SECONDS", 0)
    before_writing(fill_disk)
    with pytest.warns(stoker.StokerWarning) as caught:
        loop_for(tmp_path, keep=3).run(2)
    skips = [one for one in caught if "continues without this checkpoint" in str(one.message)]
    assert len(skips) == 4
    assert saved_steps(tmp_path) == [8]
    assert outcome(tmp_path) == undisturbed("tensors", 2)


def test_a_failed_write_that_must_be_kept_is_rescued(tmp_path, before_writing, monkeypatch):
    monkeypatch.setattr(outage, "_PATIENCE_SECONDS", 0)
    before_writing(fill_disk)
    with (
        pytest.warns(stoker.StokerWarning, match="keeps trying"),
        pytest.raises(stoker.RunFolderError, match=r"(?s)No space left.*step 2 is saved in"),
    ):
        loop_for(tmp_path / "run").run(2)
    (rescued,) = tmp_path.glob("run-rescued-*")
    stoker.load_weights(network(), rescued, 2)


def test_any_other_error_of_the_writer_stops_the_run(tmp_path, before_writing):
    before_writing(lambda: 1 / 0)
    with pytest.raises(stoker.RunFolderError, match="step 2 was not saved: ZeroDivisionError"):
        loop_for(tmp_path, keep=3).run(2)
    assert stoker.open_run(tmp_path).status["state"] == "failed"


def test_the_writer_s_error_is_told_beside_the_run_s_own(tmp_path, before_writing):
    def fail():
        if loop.progress.step == 2:
            raise KeyError("the run's own")

    before_writing(lambda: 1 / 0)
    loop = loop_for(tmp_path, Call(fail, before_batch=True))
    with (
        pytest.warns(stoker.StokerWarning, match="step 2 was not saved.*ZeroDivisionError"),
        pytest.raises(KeyError, match="the run's own"),
    ):
        loop.run(2)


def test_a_folder_that_is_deleted_during_a_write_stays_deleted(tmp_path, gate):
    def delete():
        shutil.rmtree(tmp_path / "run")
        gate.set()

    with pytest.raises(stoker.RunFolderError, match=r"(?s)no longer this run's.*is saved in"):
        loop_for(tmp_path / "run", Call(delete, after_n_batches=3)).run(2)
    assert [path.name[:12] for path in tmp_path.iterdir()] == ["run-rescued-"]


@pytest.mark.parametrize("option", ["background", "trainable_only"])
def test_an_option_is_true_or_false(option):
    with pytest.raises(TypeError, match=f"{option} must be True or False, not 'no'"):
        Checkpoint(**{option: "no"})


def test_the_writer_s_error_is_told_after_a_second_ctrl_c(tmp_path, before_writing):
    def interrupt_and_fail():
        has_signal.wait(60)
        time.sleep(0.2)
        os.kill(os.getpid(), signal.SIGINT)
        time.sleep(0.2)
        raise ZeroDivisionError

    has_signal = threading.Event()
    before_writing(interrupt_and_fail)
    more = Send(signal.SIGINT, after_n_batches=3), Call(has_signal.set, after_n_batches=3)
    with (
        pytest.warns(stoker.StokerWarning, match="step 2 was not saved.*ZeroDivisionError"),
        pytest.raises(KeyboardInterrupt),
    ):
        loop_for(tmp_path, *more).run(2)


def test_a_resume_knows_the_batches_that_came_during_the_write(tmp_path, gate):
    def finish_write():
        gate.set()
        while not saved_steps(tmp_path):
            time.sleep(0.01)
        time.sleep(0.7)  # The next flush is then due, and takes in the outcome.

    more = Call(finish_write, after_n_batches=5), Die(after_n_batches=7)
    with pytest.raises(Died):
        loop_for(tmp_path, *more, every_n_batches=None, after_n_batches=3).run(2)
    assert FolderReader(tmp_path).entry("recent_steps")["batches"][::2] == [4, 5, 6, 7]


IN_A_THREAD = """
import sys, threading
from benchmarks.trials import make_loop, make_parts
from stoker.extensions import Checkpoint

def train():
    threading.main_thread().join()
    loop.run(2)

saving = Checkpoint(keep=None, every_n_batches=3, background=True)
loop = make_loop(make_parts("tensors"), sys.argv[1], [saving])
loop.run(steps=1)
threading.Thread(target=train).start()
"""


def test_a_run_whose_thread_outlives_the_main_one(tmp_path):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([forking.python(), "-c", IN_A_THREAD, tmp_path], env=environment, check=True)
    assert saved_steps(tmp_path) == [1, 3, 6, 8]
