"""Readers and second writers on a node that does not see the writer's locks."""

import os
import runpy
import shutil
import signal
import sqlite3
import time
from contextlib import closing

import pytest
from history.storage_tools import Call, train, wait_until
from interruptions import files_in, undisturbed

import stoker
from benchmarks.trials import exit_code, new_event, outcome, running
from stoker._run import claim, database
from stoker._run.catalog import reading
from stoker._run.writer import RunWriter


@pytest.fixture
def other_node(monkeypatch):
    """This process takes and sees no locks, and is on another machine than its children."""
    connect = sqlite3.connect

    def without_locks(address, *args, **options):
        if options.get("uri"):
            return connect(f"{address}&vfs=unix-none", *args, **options)
        if os.fsdecode(address).endswith("run.lock"):
            return connect(":memory:", *args, **options)
        return connect(address, *args, **options)

    monkeypatch.setattr(sqlite3, "connect", without_locks)
    monkeypatch.setattr(claim, "_machine", lambda: "login")


def writing(folder, wal, ready, enough):
    database.is_on_local_disk = lambda _: wal
    claim._BEAT_SECONDS = 0.05
    (writer := RunWriter(folder)).open()
    writer.progress.status["state"] = "running"
    while not enough.is_set():
        writer.progress.count_step(skipped=False)
        writer.log(step := writer.progress.step, {f"key/{n}": step for n in range(200)})
        writer.flush()
        writer.commit()
        ready.set()
        time.sleep(0.03)
    writer.close()


@pytest.mark.parametrize("wal", [False, True])
def test_reading_a_live_run_gives_whole_commits_and_harms_nothing(wal, other_node, tmp_path):
    with running(writing, tmp_path, wal, ready := new_event(), enough := new_event()) as writer:
        assert ready.wait(60)
        run, steps = stoker.open_run(tmp_path), []
        while len(steps) < 25:
            assert writer.is_alive()
            assert run.status["state"] == "running"
            steps, values = (part.tolist() for part in run.series("key/199"))
            assert steps == values == list(range(1, len(steps) + 1))
            with reading(tmp_path) as reader:
                points = reader.batched(lambda each: each.points("key/199"))
            assert len(points) >= len(steps)
            assert points == [(n, n) for n in range(1, len(points) + 1)]
        enough.set()
        writer.join(60)
        assert writer.exitcode == 0
    with closing(sqlite3.connect(tmp_path / "history.db")) as connection:
        assert connection.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


def test_batched_queries_are_made_again_if_a_writer_came_between_them(tmp_path):
    def write(step):
        with closing(RunWriter(tmp_path)) as writer:
            writer.open()
            writer.log(step, {"loss": step})
            writer.commit()

    def ask(reader):
        answers.append(reader.points("loss"))
        if len(answers) == 1:
            write(2)
        return answers[-1]

    write(1)
    answers = []
    with reading(tmp_path) as reader:
        assert reader.batched(ask) == [(1, 1), (2, 2)]
        assert len(answers) == 2
        assert reader.batched(ask) == [(1, 1), (2, 2)]
        assert len(answers) == 3


def test_the_heartbeat_decides_between_in_use_and_dead(other_node, tmp_path, monkeypatch):
    with running(writing, tmp_path, False, ready := new_event(), new_event()):
        assert ready.wait(60)
        with pytest.raises(stoker.RunFolderError, match="in use: a process on"):
            RunWriter(tmp_path).open()
    assert stoker.open_run(tmp_path).status["state"] == "running"
    monkeypatch.setattr(claim, "_SILENT_SECONDS", 0.5)
    with closing(RunWriter(tmp_path)) as requeued:
        requeued.open()
        assert requeued.stored_entry("status")["iterations_done"] > 0
    assert stoker.open_run(tmp_path).status["state"] == "dead"


def test_a_writer_that_was_taken_for_dead_writes_no_more(other_node, tmp_path, monkeypatch):
    monkeypatch.setattr(claim, "_SILENT_SECONDS", 0)
    with closing(RunWriter(tmp_path)) as paused, closing(RunWriter(tmp_path)) as successor:
        paused.open()
        successor.open()
        paused.log(0, {"late": 1})
        with pytest.raises(stoker.RunFolderError, match="has taken it over"):
            paused.commit()
        paused.close()
        successor.log(0, {"own": 1})
        successor.commit()
    assert stoker.open_run(tmp_path).keys() == ["own"]


def waiting(folder, ready):
    train(folder, Call(lambda _: (ready.set(), signal.pause()), after_n_batches=6))


def test_on_one_machine_neither_a_kill_nor_a_copy_is_waited_for(tmp_path, monkeypatch):
    monkeypatch.setattr(claim, "_SILENT_SECONDS", 1e6)
    with running(waiting, tmp_path / "a", ready := new_event()):
        assert ready.wait(60)
        wait_until(lambda: stoker.open_run(tmp_path / "a").status["iterations_done"] == 6)
        shutil.copytree(tmp_path / "a", tmp_path / "copy")
        assert stoker.open_run(tmp_path / "copy").status["state"] == "dead"
    train(tmp_path / "a")
    assert outcome(tmp_path / "a") == undisturbed("tensors", 2)


def killed_in_a_commit(folder, wal):
    def die(log):
        if not wal:
            spilling = sqlite3.connect(folder / "history.db", timeout=60)
            spilling.execute("PRAGMA cache_size = 1")
            spilling.execute("UPDATE points SET value = zeroblob(9000)")
        os.kill(os.getpid(), signal.SIGKILL)

    train(folder, Call(die, after_n_batches=5), wal=wal)


@pytest.mark.parametrize("kind", ["journal", "wal", "wal without shm"])
def test_reading_a_killed_run_changes_no_file(kind, tmp_path):
    assert exit_code(killed_in_a_commit, tmp_path, kind != "journal") == -signal.SIGKILL
    if kind == "wal without shm":
        (tmp_path / "history.db-shm").unlink()
    before = files_in(tmp_path)
    assert before[tmp_path / f"history.db-{kind.split()[0]}"][0]
    run = stoker.open_run(tmp_path)
    assert run.status["state"] == "dead"
    losses = run.series("batch/loss").values[:4].tobytes()
    assert losses == undisturbed("tensors", 2)["batch/loss"][1][:32]
    assert files_in(tmp_path) == before


@pytest.mark.parametrize(("name", "fix"), [("__mp_main__", "if __name__"), ("__main__", "Wait")])
def test_a_worker_that_runs_an_unguarded_script_again_says_so(name, fix, tmp_path):
    """`multiprocessing` runs the script under the first name, unless it forks."""
    (script := tmp_path / "train.py").write_text("again()")

    def run_script(*_):
        with pytest.raises(stoker.StokerError, match=f"is in use.*{fix}"):
            runpy.run_path(str(script), {"again": lambda: train(tmp_path / "run")}, name)
        refusals.append(name)

    refusals = []
    train(tmp_path / "run", Call(run_script, after_n_batches=1))
    assert refusals == [name]
