"""What both trackers share: which rows are sent when, through kills, rollbacks and outages."""

import json
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import threading
import time

import forking
import psutil
import pytest
import torch
import toys
from storage.stores import until

import stoker
from stoker import Finding, StokerWarning
from stoker._loop.controls import controls_of
from stoker._trackers import forwarder
from stoker.extensions import Checkpoint, MLflow, WandB
from stoker.extensions._trackers import Tracker
from stoker.media import Image

pytestmark = pytest.mark.filterwarnings("error::stoker.StokerWarning")


class ToFile(Tracker):
    _client, _module = "trackers.file_client:FileClient", "json.decoder"

    def __init__(self, file, every_n_batches=1, timeout=60):
        super().__init__({"file": file}, every_n_batches, timeout)


class Received:
    def __init__(self, file):
        self.file = file

    def calls(self, method):
        lines = self.file.read_text().split("\n")[:-1] if self.file.exists() else []
        return [(run, value) for run, name, value in map(json.loads, lines) if name == method]

    def points(self, key, run=None):
        batches = (rows for own, rows in self.calls("log") if run in (None, own))
        return [(step, row[key]) for rows in batches for step, row in rows if key in row]

    def runs(self):
        return list(dict.fromkeys(run for run, _ in self.calls("open")))


@pytest.fixture
def got(tmp_path, monkeypatch):
    monkeypatch.setattr(forwarder, "_PAUSE_SECONDS", 0.01)
    monkeypatch.setattr(forwarder, "_FIRST_RETRY_SECONDS", 0.2)
    monkeypatch.setattr(forwarder, "_VALUES_AT_ONCE", 3)
    return Received(tmp_path / "tracker.jsonl")


def loop(got, *extensions, run_dir="run", tracker=None, **options):
    """The loss of step n is n."""
    folder = run_dir and got.file.with_name(run_dir)
    data = [torch.full((2,), float(n)) for n in range(1, 13)]
    saver = [Checkpoint(every_n_batches=4, keep=None)] if folder else []
    extensions = [*extensions, *saver, tracker or ToFile(got.file)]
    return stoker.make_loop(
        toys.Echo(),
        data,
        extensions=extensions,
        run_dir=folder,
        progress=False,
        doctor=False,
        **options,
    )


def exact(first, last):
    return [(n, n) for n in range(first, last + 1)]


def at(step, action):
    return toys.on(after_batch=lambda loop, _: loop.progress.step == step and action(loop))


def sent_before(loop, got):
    """Wait until the tracker has the rows before the current one."""
    loop.flush()
    until(lambda: loop.progress.step - 1 in dict(got.points("batch/loss")))


def test_after_a_kill_the_same_run_goes_on_and_no_step_comes_twice(got):
    code = """if True:
        import os, sys, pathlib, runpy
        from stoker._trackers.ledger import Ledger
        own = runpy.run_path(sys.argv[1])
        got = own["Received"](pathlib.Path(sys.argv[2]))
        def kill(loop):
            own["sent_before"](loop, got)
            where = (loop.log.run_dir / "trackers", f"{got.file} {got.runs()[0]}")
            own["until"](lambda: Ledger(*where).next_step == 7)
            os.kill(os.getpid(), 9)
        own["loop"](got, own["at"](7, kill), config={"rate": 1}).run(1)
    """
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    done = subprocess.run([forking.python(), "-c", code, __file__, got.file], env=environment)
    assert done.returncode == -signal.SIGKILL
    until(lambda: got.calls("close"))
    log = loop(got, config={"rate": 1}).run(1)
    assert log.status["resume_check"] == "exact"
    assert got.points("batch/loss") == exact(1, 12)
    assert got.points("train/loss") == [(12, 6.5)]
    assert [state for _, state in got.calls("close")] == ["interrupted", "finished"]
    assert len(got.runs()) == 1
    assert got.calls("open")[0][1][0] == {"rate": 1}


def test_steps_that_come_out_otherwise_are_sent_again_even_after_an_outage(got):
    def own(value):
        return toys.on(after_batch=lambda loop, _: loop.log.current_row.update(own=value))

    def fail(_):
        raise KeyError

    with pytest.raises(KeyError):
        loop(got, own(1), at(7, fail)).run(1)
    for later in got.file.parent.glob("run/checkpoints/step-0000000[5-9]"):
        shutil.rmtree(later)
    (down := got.file.with_name("down")).touch()
    with pytest.warns(StokerWarning) as caught:
        loop(got, own(2)).run(1)
    assert "may lack part of this run: ConnectionError: http://***@" in str(caught[-1].message)
    down.unlink()
    loop(got, own(2)).run(1)
    assert got.points("own") == [(n, 1) for n in range(1, 8)] + [(n, 2) for n in range(5, 13)]
    assert got.points("batch/loss") == exact(1, 12)
    assert [state for _, state in got.calls("close")] == ["failed", "finished"]


def test_after_a_rollback_the_latest_point_of_each_step_is_the_historys(got):
    def write(loop, _):
        has_gone_back = got.file.with_name("gone").exists()
        loop.log.current_row["own"] = int(has_gone_back and loop.progress.step > 5)
        if loop.progress.step == 8 and not has_gone_back:
            sent_before(loop, got)
            got.file.with_name("gone").touch()
            controls_of(loop).persistence.rewinder.request(4)

    log = loop(got, toys.on(after_batch=write)).run(1)
    assert got.points("own") == [(n, 0) for n in range(1, 8)] + [(n, 1) for n in range(6, 13)]
    assert dict(got.points("own")) == toys.points(log, "own")
    assert got.points("batch/loss") == exact(1, 12)


def test_rows_that_the_client_took_and_lost_are_sent_again(got):
    loop(got).run(steps=6)
    (lost := got.file.with_name("lost")).write_text("4")
    loop(got).run(steps=8)
    lost.unlink()
    loop(got).run(steps=9)
    assert got.points("batch/loss") == exact(1, 6) + exact(4, 9)


def test_a_worker_that_is_forked_as_the_client_starts_does_not_hold_it_up(got, monkeypatch):
    def slow_start(*arguments):
        is_starting.set()
        time.sleep(0.2)
        return start(*arguments)

    def fork_worker(loop):
        assert is_starting.wait(60)
        worker.start()
        sent_before(loop, got)

    is_starting, start = threading.Event(), subprocess._fork_exec
    worker = multiprocessing.get_context("fork").Process(target=time.sleep, args=(600,))
    monkeypatch.setattr(subprocess, "_fork_exec", slow_start)
    ends = toys.on(on_error=lambda *_: worker.kill(), after_training=lambda _: worker.kill())
    loop(got, at(2, fork_worker), ends, run_dir=None).run(steps=2)
    worker.join()
    assert got.points("batch/loss") == exact(1, 2)


def test_a_fork_gets_a_run_of_its_own_and_keeps_it_and_a_replay_sends_nothing(got):
    parent = loop(got).run(1).run_dir
    for steps in (8, 10):
        loop(got, run_dir="fork", fork=(parent, 6)).run(steps=steps)
    old, new = got.runs()
    assert (got.points("batch/loss", old), got.points("batch/loss", new)) == (
        exact(1, 12),
        exact(1, 10),
    )
    assert dict(got.calls("open"))[new][1] == {"run": str(parent), "step": 6}
    before = got.file.read_text()
    assert stoker.replay(loop(got), 7).tolist() == [7, 7]
    assert got.file.read_text() == before


def test_an_outage_in_mid_run_gives_one_warning_and_loses_nothing(got):
    def begin(loop):
        sent_before(loop, got)
        down.touch()

    def end(loop):
        loop.flush()
        until(lambda: not psutil.pid_exists(got.calls("open")[0][1][2]))

    down, flushes = got.file.with_name("down"), toys.on(before_batch=lambda loop, _: loop.flush())
    steps = [at(3, begin), at(5, end), at(9, lambda _: down.unlink()), flushes]
    with pytest.warns(
        StokerWarning, match="cannot reach its tracker.*Training continues"
    ) as caught:
        loop(got, *steps, run_dir=None).run(1)
    assert len(caught) == 1
    assert got.points("batch/loss") == exact(1, 12)


def test_a_tracker_that_hangs_is_reported_and_ended(got, monkeypatch):
    monkeypatch.setattr(forwarder, "_UNANSWERED_SECONDS", 0.05)
    got.file.with_name("silent").touch()
    before = set(psutil.Process().children())
    waits = at(3, lambda _: time.sleep(0.5))
    with pytest.warns(StokerWarning) as caught:
        log = loop(got, waits, tracker=ToFile(got.file, timeout=0.1)).run(1)
    assert "has not answered" in str(caught[0].message)
    assert "within 0.1 seconds" in str(caught[-1].message)
    assert log.status["state"] == "finished"
    until(lambda: set(psutil.Process().children()) <= before)


def test_a_log_in_memory_goes_on_in_one_run_and_a_new_loop_gets_another(got):
    def note(loop):
        loop.log.current_row.update({"_hidden": 1, "batch/image": Image(torch.ones(2, 2))})
        loop.log.add_finding(Finding("own", "note", None, 1, "Seen.", "None."))

    first = loop(got, at(1, note), run_dir=None, tracker=(tracker := ToFile(got.file, 2)))
    first.run(steps=4)
    first.run(steps=6)
    loop(got, run_dir=None, tracker=tracker).run(steps=2)
    old, new = got.runs()
    assert got.points("batch/loss", old) == [(2, 2), (4, 4), (6, 6)]
    assert got.points("batch/loss", new) == [(2, 2)]
    assert (got.points("batch/image"), got.points("_hidden")) == ([(1, "<Image 2x2>")], [])
    assert dict(got.calls("findings"))[old][0]["code"] == "own"


def test_under_watch_a_resume_goes_on_in_the_same_run(got):
    model = torch.nn.Linear(1, 1)
    optimizer, folder = torch.optim.SGD(model.parameters()), got.file.with_name("run")
    for start, end in ((0, 5), (3, 8)):
        options = {"extensions": [ToFile(got.file)], "start_step": start, "doctor": False}
        with stoker.watch(model, optimizer, folder, **options) as run:
            for step in range(start + 1, end + 1):
                run.step(float(step))
    assert (got.points("batch/loss"), len(got.runs())) == (exact(1, 8), 1)


def test_a_refused_run_sends_nothing_and_a_lost_file_is_left_out(got):
    paint = at(2, lambda loop: loop.log.current_row.update(image=Image(torch.ones(2, 2))))
    loop(got, paint, tracker=toys.on()).run(steps=4)
    with pytest.raises(stoker.ResumeError):
        loop(got, config={"rate": 2}).run(1)
    assert not got.file.exists()
    shutil.rmtree(got.file.parent / "run/media")
    with pytest.warns(StokerWarning, match="could not send 'image'"):
        loop(got).run(1)
    assert got.points("batch/loss") == exact(1, 12)


@pytest.mark.parametrize("kind", [WandB, MLflow])
def test_bad_arguments_and_a_missing_extra_are_named(kind, monkeypatch):
    with pytest.raises(ValueError, match="timeout must be in seconds"):
        kind(timeout=-1)
    with pytest.raises(TypeError, match="must be plain values"):
        kind(tags={"a": lambda: 1})
    package = kind.__name__.lower()
    for name in {package, *(name for name in sys.modules if name.startswith(f"{package}."))}:
        monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(ImportError, match=f"Stoker's '{package}' extra"):
        kind()
