"""The history on disk, as readers in other processes see it."""

import json
import math
import re
import signal
import sqlite3
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from history.storage_tools import Call, train, wait_until
from hypothesis import given
from hypothesis import strategies as st
from interruptions import Send, stopped_at, undisturbed

import stoker
from benchmarks.trials import exit_code, make_parts, new_event, outcome, running
from stoker._log.log import Log
from stoker._run import stored
from stoker._run.folder import is_on_local_disk
from stoker._run.values import to_json
from stoker._run.writer import RunWriter
from stoker.extensions import Checkpoint


def query(folder, sql):
    with closing(sqlite3.connect(folder / "history.db")) as connection:
        return connection.execute(sql).fetchall()


VALUES = st.floats() | st.integers(-(2**63) + 1, 2**63 - 1) | st.text()


@given(st.lists(st.dictionaries(st.text(min_size=1, max_size=2), VALUES), max_size=12))
def test_any_rows_come_back(rows):
    log = Log(writer=(writer := RunWriter()))
    for step, row in enumerate(rows):
        log.status["iterations_done"] = step
        log.current_row.update(row)
        if step % 3:
            writer.flush()
    assert log.keys() == sorted({key for row in rows for key in row})
    for key in sorted({key for row in rows for key in row}):
        expected = {step: row[key] for step, row in enumerate(rows) if key in row}
        steps, values = log.series(key)
        assert steps.tolist() == list(expected)
        np.testing.assert_equal(
            values.tolist(), np.array([*expected.values()], values.dtype).tolist()
        )


@pytest.mark.parametrize("count", [1, 37, 2048, 2048 + 256 + 32 + 4 + 3])
def test_batches_of_any_size_are_written_whole(count):
    log = Log(writer=(writer := RunWriter()))
    for step in range(count):
        writer.log(step, {"a": step / 2})
    assert log.series("a").values.tolist() == [step / 2 for step in range(count)]


@given(st.recursive(st.floats(allow_nan=False) | st.text() | st.just('\\"NaN'), st.lists))
def test_json_is_strict_and_keeps_infinities(value):
    assert json.loads(to_json(value), parse_constant=pytest.fail) == value


def test_plain_sql_and_pandas_agree_with_the_log(tmp_path):
    odd = {"odd/nan": math.nan, "odd/inf": -math.inf, "odd/32": np.float32(0.5), "odd/text": "é"}
    config = {"clip": math.inf, "none": math.nan, "lr": 0.02}
    log = train(
        tmp_path, Call(lambda log: log.current_row.update(odd), after_n_batches=3), config=config
    )
    stored = dict(query(tmp_path, "SELECT key, value FROM metrics WHERE key LIKE 'odd/%'"))
    assert stored == odd | {"odd/nan": None}
    losses = query(tmp_path, "SELECT value FROM metrics WHERE key = 'batch/loss' ORDER BY step")
    table = stoker.open_run(tmp_path).to_pandas()
    assert table.loc[1:, "batch/loss"].tolist() == [loss for (loss,) in losses]
    assert table.loc[8, "valid/loss"] == log.last("valid/loss")
    assert query(tmp_path, "SELECT min(json_valid(json)) FROM run") == [(1,)]
    clip = "SELECT json_extract(json, '$.clip') FROM run WHERE name = 'config'"
    assert query(tmp_path, clip) == [(math.inf,)]
    assert query(tmp_path, "PRAGMA user_version") == [(1,)]
    assert sorted(path.name for path in tmp_path.iterdir()) == [
        "checkpoints",
        "history.db",
        "run.lock",
        "start.safetensors",
    ]


def test_each_start_is_recorded_with_its_command_versions_and_commit(tmp_path, monkeypatch):
    git = ["git", "-C", tmp_path, "-c", "user.name=a", "-c", "user.email=a@example.org"]
    subprocess.run([*git, "init", "-q"], check=True)
    subprocess.run([*git, "commit", "-q", "--allow-empty", "-m", "a"], check=True)
    monkeypatch.setattr(sys.modules["__main__"], "__file__", f"{tmp_path}/train.py", raising=False)
    stopped_at(3, tmp_path / "run")
    train(tmp_path / "run")
    (first, _), (second, text) = query(tmp_path / "run", "SELECT step, json FROM starts")
    start = json.loads(text)
    assert (first, second, start["command"]) == (0, 3, sys.orig_argv)
    assert start["versions"]["numpy"] == np.__version__
    commit = subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()
    assert start["git_commit"] == commit


def test_reading_does_not_import_torch(tmp_path):
    loss = train(tmp_path).last("valid/loss")
    script = (
        "import sys, stoker; run = stoker.open_run(sys.argv[1]); run.status, run.config;"
        "print(run.series('valid/loss').values[-1], 'torch' in sys.modules)"
    )
    printed = subprocess.check_output([sys.executable, "-c", script, tmp_path], text=True)
    assert printed.split() == [str(loss), "False"]


def hanging_run(folder, wal, hanging):
    def hang(log):
        hanging.set()
        time.sleep(1000)

    train(folder, Call(hang, after_n_batches=3), wal=wal)


@pytest.mark.parametrize("wal", [True, False])
def test_rows_reach_the_disk_during_a_hung_step(wal, tmp_path):
    with running(hanging_run, tmp_path, wal, hanging := new_event()):
        assert hanging.wait(60)
        run = stoker.open_run(tmp_path)
        wait_until(lambda: run.status["iterations_done"] == 3)
        assert run.status["state"] == "running"
    wait_until(lambda: run.status["state"] == "dead")
    assert run.series("batch/loss").steps.tolist() == [1, 2, 3]
    assert query(tmp_path, "PRAGMA journal_mode") == [("wal" if wal else "delete",)]


def test_a_run_that_ends_while_its_status_is_read_is_not_dead(tmp_path, monkeypatch):
    is_claimed = stored.is_claimed
    with closing(RunWriter(tmp_path)) as writer:
        writer.open()
        writer.progress.status["state"] = "running"
        writer.commit()
        run = stoker.open_run(tmp_path)
        assert run.status["state"] == "running"

        def ends_first(folder):
            monkeypatch.setattr(stored, "is_claimed", is_claimed)
            writer.progress.status["state"] = "finished"
            writer.commit()
            writer.close()
            return is_claimed(folder)

        monkeypatch.setattr(stored, "is_claimed", ends_first)
        assert run.status["state"] == "finished"


@pytest.mark.parametrize("stored_status", ["null", "3", '"ab"', "[1]"])
def test_a_status_of_the_wrong_type_is_reported_as_damage(stored_status, tmp_path):
    train(tmp_path)
    with closing(sqlite3.connect(tmp_path / "history.db")) as connection, connection:
        connection.execute("UPDATE run SET json = ? WHERE name = 'status'", (stored_status,))
    with pytest.raises(stoker.RunFolderError, match="damaged"):
        _ = stoker.open_run(tmp_path).status


def dying_run(folder, wal):
    train(folder, Checkpoint(keep=1), Send(signal.SIGKILL, after_n_batches=10), epochs=3, wal=wal)


@pytest.mark.filterwarnings("error::stoker.StokerWarning")
@pytest.mark.parametrize(("first", "then"), [(True, True), (False, False), (False, True)])
def test_a_reader_that_never_ends_its_transaction_holds_nothing_up(first, then, tmp_path):
    train(tmp_path, epochs=1, wal=first)
    with closing(sqlite3.connect(tmp_path / "history.db")) as reader:
        reader.execute("BEGIN")
        seen = reader.execute("SELECT count(*) FROM metrics").fetchall()
        assert exit_code(dying_run, tmp_path, then) == -signal.SIGKILL
        assert stoker.open_run(tmp_path).status["iterations_done"] >= 8
        train(tmp_path, epochs=3, wal=then)
        assert outcome(tmp_path) == undisturbed("tensors", 3)
        assert reader.execute("SELECT count(*) FROM metrics").fetchall() == seen
    train(tmp_path, epochs=4, wal=then)
    assert outcome(tmp_path) == undisturbed("tensors", 4)
    assert not (tmp_path / "history.db-newer").exists()


def test_without_wal_the_history_catches_up_when_the_reader_leaves(tmp_path):
    readers = []

    def enter(log):
        readers.append(sqlite3.connect(tmp_path / "history.db"))
        readers[0].executescript("BEGIN; SELECT * FROM run")

    def leave(log):
        wait_until(lambda: stoker.open_run(tmp_path).status["iterations_done"] == 6)
        assert (tmp_path / "history.db-newer").exists()
        readers[0].close()

    train(tmp_path, Call(enter, after_n_batches=2), Call(leave, after_n_batches=6), wal=False)
    assert query(tmp_path, "SELECT count(*) FROM metrics WHERE key = 'batch/loss'") == [(8,)]
    assert outcome(tmp_path) == undisturbed("tensors", 2)


def test_another_writer_is_waited_for(tmp_path, monkeypatch):
    stopped_at(3, tmp_path)
    with closing(sqlite3.connect(tmp_path / "history.db")) as writer:
        log = Log(writer=(own := RunWriter(tmp_path)))
        own.open()
        writer.execute("BEGIN IMMEDIATE")
        said = []
        monkeypatch.setattr("stoker._run.writer.warn", lambda text: said.append(writer.rollback()))
        log.current_row["late"] = 1
        own.commit()
        own.close()
    assert (len(said), stoker.open_run(tmp_path).last("late")) == (1, 1)


def restarting_run(folder, wal):
    for epochs in range(2, 5):
        train(folder, Checkpoint(keep=1, after_batch=True), epochs=epochs, wal=wal)


@pytest.mark.filterwarnings("ignore::stoker.StokerWarning")
@pytest.mark.parametrize("wal", [True, False])
def test_reading_all_the_time_while_a_run_starts_saves_and_ends(wal, tmp_path):
    train(tmp_path, epochs=1, wal=wal)
    model = make_parts("list")["algorithm"].model
    with running(restarting_run, tmp_path, wal) as process:
        while process.is_alive():
            run = stoker.open_run(tmp_path)
            assert run.status["state"] in ("running", "finished")
            steps = run.series("batch/loss").steps.tolist()
            assert steps == list(range(1, len(steps) + 1))
            stoker.load_weights(model, tmp_path)
        assert process.exitcode == 0


@pytest.mark.parametrize(("system", "local"), [("nfs4", False), ("lustre", False), ("xfs", True)])
def test_wal_is_only_for_local_disks(system, local, tmp_path, monkeypatch):
    mounts = f"/dev/a / ext4 rw 0 0\nserver:/ {tmp_path.resolve()}/my\\040disk {system} rw 0 0\n"
    monkeypatch.setattr("pathlib.Path.read_text", lambda *_, **__: mounts)
    assert is_on_local_disk(tmp_path / "my disk" / "run") is local
    assert is_on_local_disk(tmp_path / "my disk 2")


def test_all_sql_is_in_one_folder():
    source = Path(stoker.__file__).parent
    sql = re.compile(r"\b(SELECT|INSERT|REPLACE|DELETE|PRAGMA) |\.query\(")
    assert {f.parent.name for f in source.rglob("*.py") if sql.search(f.read_text())} == {"_run"}
