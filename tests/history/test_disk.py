"""Disks that are full for a while, keep files busy, or lack a feature; and how much is written."""

import errno
import os
import resource
import shutil
import sqlite3
import threading
import warnings
from contextlib import closing
from pathlib import Path, PureWindowsPath

import pytest
import torch
from history.storage_tools import Call, rescue_folder, train, wait_until
from interruptions import stopped_at, undisturbed
from safetensors import torch as safetensors
from toys import descent, loader, points, same_weights

import stoker
from benchmarks.history import bytes_written, wide_history
from benchmarks.trials import exit_code, make_loop, make_parts, network, outcome
from stoker._checkpoint.start import START_FILE
from stoker._run import database, outage
from stoker._run.findings import Finding
from stoker._run.folder import sqlite_uri
from stoker._run.writer import LiveReader, RunWriter
from stoker.extensions import Checkpoint, TensorBoard


def limit_files(size=resource.RLIM_INFINITY):
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))


def boarded_steps(folder):
    from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

    files = sorted(folder.glob("events.*"))
    events = [event for file in files for event in LegacyEventFileLoader(str(file)).Load()]
    return [e.step for e in events for value in e.summary.value if value.tag == "batch/loss"]


def through_a_full_disk(folder, wal, what):
    """Space comes back only once the run has warned of `what`."""

    def hear(message, *_):
        heard.append(str(message))
        if what in heard[-1]:
            limit_files()

    def fill(log):
        log.add_finding(Finding("mine", "note", None, 6, "Once.", "None."))
        log.current_row["ballast"] = 1
        limit_files(0)
        assert points(log, "batch/loss").keys() == {1, 2, 3, 4, 5, 6}

    def fill_after_commit(*args, **options):
        safetensors.save_file = save_file
        limit_files(0)
        save_file(*args, **options)

    heard, save_file = [], safetensors.save_file
    warnings.simplefilter("always", stoker.StokerWarning)
    warnings.showwarning = hear
    if what == "checkpoint":
        safetensors.save_file = fill_after_commit
    filling = [Call(fill, after_n_batches=6)] if what == "history" else []
    train(folder, Checkpoint(keep=1), TensorBoard(), *filling, epochs=3, wal=wal)
    assert sum(what in text and "keeps trying" in text for text in heard) == 1


@pytest.mark.parametrize(
    ("wal", "what"), [(True, "history"), (False, "history"), (True, "checkpoint")]
)
def test_a_disk_that_is_full_for_a_while_loses_nothing(wal, what, tmp_path):
    assert exit_code(through_a_full_disk, tmp_path, wal, what) == 0
    found, expected = outcome(tmp_path), undisturbed("tensors", 3)
    if what == "history":
        assert [finding.message for finding in found["findings"]] == ["Once."]
        assert points(stoker.open_run(tmp_path), "ballast") == {6: 1}
        del found["ballast"], found["findings"][0]
    assert found == expected
    assert boarded_steps(tmp_path / "tensorboard") == list(range(1, 13))


def test_a_long_outage_skips_plain_checkpoints_and_sends_the_last_elsewhere(tmp_path, monkeypatch):
    run, save_file = tmp_path / "a", safetensors.save_file

    def full_in_the_run(tensors, path, **options):
        if path.is_relative_to(run):
            raise OSError(errno.ENOSPC, "No space left on device")
        save_file(tensors, path, **options)

    monkeypatch.setattr(outage, "_PATIENCE_SECONDS", 0)
    monkeypatch.setattr(safetensors, "save_file", full_in_the_run)
    with (
        pytest.warns(stoker.StokerWarning, match="continues without this checkpoint"),
        pytest.raises(stoker.RunFolderError, match="step-00000008.*No space") as error,
    ):
        train(run, Checkpoint())
    train(place := rescue_folder(error.value), epochs=3)
    assert outcome(place) == undisturbed("tensors", 3)


@pytest.mark.parametrize("call", ["unlink", "rename"])
def test_an_old_checkpoint_that_cannot_be_deleted_goes_later(call, tmp_path, monkeypatch):
    real = getattr(os, call)

    def busy(path, *args, **options):
        if os.path.basename(path) in ("model.safetensors", "step-00000004"):
            raise OSError(errno.EBUSY, "Device or resource busy")
        real(path, *args, **options)

    monkeypatch.setattr(os, call, busy)
    free = Call(lambda _: monkeypatch.undo(), after_n_batches=13)
    with pytest.warns(stoker.StokerWarning, match="Could not delete.*step-00000004"):
        train(tmp_path, Checkpoint(keep=1), free, epochs=4)
    assert os.listdir(tmp_path / "checkpoints") == ["step-00000016"]
    assert outcome(tmp_path) == undisturbed("tensors", 4)


def test_tensorboard_s_folder_is_made_again(tmp_path):
    board = tmp_path / "tensorboard"
    with pytest.warns(stoker.StokerWarning, match="deleted or moved.*from step 4"):
        train(tmp_path, TensorBoard(), Call(lambda _: shutil.rmtree(board), after_n_batches=5))
    assert boarded_steps(board) == [4, 5, 6, 7, 8]
    train(tmp_path, TensorBoard(), epochs=3)
    assert boarded_steps(board) == list(range(4, 13))


def test_a_log_dir_that_never_worked_is_an_error(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(stoker.RunFolderError, match="writable folder as log_dir"):
        train(tmp_path / "run", TensorBoard(tmp_path / "file/board"))


def refusing(function, times):
    """As Windows does while another program has the file open."""
    refused = {}

    def call(path, *args, **options):
        refused[path] = refused.get(path, 0) + 1
        if refused[path] <= times:
            raise PermissionError(errno.EACCES, "Permission denied")
        return function(path, *args, **options)

    return call


@pytest.mark.filterwarnings("error::stoker.StokerWarning")
def test_a_mount_without_modes_and_links_and_with_a_virus_scanner(tmp_path, monkeypatch):
    for name, times in [("chmod", 99), ("link", 99), ("rename", 1)]:
        monkeypatch.setattr(os, name, refusing(getattr(os, name), times))
    train(tmp_path, Checkpoint(keep=1))
    assert outcome(tmp_path) == undisturbed("tensors", 2)


def test_a_mount_that_cannot_rename_folders_is_refused_before_the_first_step(tmp_path, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(os, "rename", unsupported)
    loop = make_loop(make_parts("list"), tmp_path)
    with pytest.raises(stoker.RunFolderError, match="cannot rename a folder"):
        loop.run(1)
    assert loop.progress.step == 0


def test_a_newer_copy_that_a_reader_keeps_open_is_replaced_and_removed_later(tmp_path, monkeypatch):
    monkeypatch.setattr(outage, "_BUSY_FILE_PAUSES", ())
    monkeypatch.setattr(outage, "_RETRY_SECONDS", 0)
    monkeypatch.setattr(database, "is_on_local_disk", lambda _: False)
    (writer := RunWriter(tmp_path)).open()
    reader = sqlite3.connect(tmp_path / "history.db")
    reader.executescript("BEGIN; SELECT * FROM run")
    for step, call in enumerate(["replace", "replace", "unlink"]):
        if call == "unlink":
            reader.close()
        writer.add_finding(Finding("mine", "note", None, step, "", ""))
        with monkeypatch.context() as patch:
            patch.setattr(os, call, refusing(getattr(os, call), 2))
            with pytest.warns(stoker.StokerWarning, match="keeps trying"):
                writer.commit()
        steps = [finding.step for finding in stoker.open_run(tmp_path).findings]
        assert steps == list(range(step + 1))
    writer.close()
    assert sorted(os.listdir(tmp_path)) == ["history.db", "run.lock"]


def test_a_windows_share_has_a_uri_that_sqlite_takes(tmp_path):
    share = PureWindowsPath(r"\\server\share\a b\history.db")
    assert sqlite_uri(share, "mode=ro") == "file:////server/share/a%20b/history.db?mode=ro"
    stopped_at(1, tmp_path)
    host, *rest = (tmp_path / "history.db").parts[1:]
    here = sqlite_uri(PureWindowsPath("\\\\" + "\\".join([host, *rest])), "immutable=1")
    connection = sqlite3.connect(here, uri=True)
    assert connection.execute("PRAGMA user_version").fetchall() == [(1,)]
    connection.close()


class OldConnection(sqlite3.Connection):
    """As before SQLite 3.32."""

    def __init__(self, *args, **options):
        super().__init__(*args, **options)
        self.setlimit(sqlite3.SQLITE_LIMIT_VARIABLE_NUMBER, 999)

    def __getattribute__(self, name):
        if name in ("serialize", "deserialize"):
            raise AttributeError(name)
        return super().__getattribute__(name)


def test_an_old_sqlite_takes_wide_rows_and_hands_the_history_to_other_ranks(tmp_path, monkeypatch):
    connect = sqlite3.connect
    monkeypatch.setattr(sqlite3, "connect", lambda *a, **k: connect(*a, factory=OldConnection, **k))
    (main := RunWriter(tmp_path)).open()
    main.log(0, {f"key/{n}": n for n in range(3000)})
    main.flush()
    (other := RunWriter()).open_copy(main.image())
    main.close()
    assert [value for _, _, value in LiveReader(other).all_points(0, 0)] == list(range(3000))


@pytest.mark.skipif(not Path("/proc/self/io").exists(), reason="needs /proc/self/io")
@pytest.mark.parametrize("wal", [True, False])
def test_wide_rows_write_little_and_an_idle_run_nothing(wal, tmp_path, monkeypatch):
    monkeypatch.setattr(database, "is_on_local_disk", lambda _: wal)
    writer, add_row = wide_history(tmp_path)
    before = bytes_written()
    for step in range(1, 21):  # These are ten seconds, at the pace of the thread's commits.
        add_row()
        if step % 3 == 0 or step == 20:
            writer.commit()
    busy = bytes_written()
    for _ in range(20):
        writer.commit()
    idle = bytes_written()
    writer.close()
    assert busy - before < (20e6 if wal else 30e6)  # A journal holds each page a second time.
    assert idle - busy < 1e4


def test_a_watchdog_thread_can_record_a_finding_while_the_data_hangs(tmp_path):
    def record():
        loop.log.add_finding(Finding("stalled", "warning", None, 1, "", ""))
        loop._run_writer.commit(wait=False)

    def hanging():
        yield from make_parts("list")["train"][:1]
        threading.Thread(target=record).start()
        wait_until(lambda: stoker.open_run(tmp_path).findings)

    loop = stoker.MainLoop(make_parts("list")["algorithm"], hanging(), run_dir=tmp_path)
    assert [finding.code for finding in loop.run(1).findings] == ["stalled"]


@pytest.mark.parametrize("changes", [False, True])
def test_the_last_epoch_s_tensors_are_written_again_only_if_changed(changes, tmp_path, monkeypatch):
    written, save_file = [], safetensors.save_file

    def counting(tensors, path, **options):
        written.append(path.name)
        save_file(tensors, path, **options)

    def wrap_up(log):
        log.current_row["test/score"] = 3
        if changes:
            with torch.no_grad():
                loop.algorithm.model[0].bias[0] += 1

    monkeypatch.setattr(safetensors, "save_file", counting)
    loop = make_loop(make_parts("tensors"), tmp_path, [Call(wrap_up, after_training=True)])
    loop.run(1)
    assert written == ["model.safetensors", "state.safetensors"] + ["model.safetensors"] * changes
    stoker.load_weights(model := network(), tmp_path)
    assert same_weights(model, loop.algorithm.model)
    written.clear()
    manifest = (file := tmp_path / "checkpoints/step-00000004/manifest.json").stat()
    assert train(tmp_path, epochs=1).last("test/score") == 3
    assert (written, file.stat().st_mtime_ns) == ([], manifest.st_mtime_ns)


@pytest.mark.parametrize("wal", [True, False])
def test_a_run_that_becomes_wide_gets_small_pages_once_no_reader_is_in_the_way(wal, tmp_path):
    def layout():
        with closing(sqlite3.connect(tmp_path / "history.db")) as connection:
            return connection.execute(
                "SELECT * FROM pragma_page_size, pragma_journal_mode"
            ).fetchone()

    stopped_at(3, tmp_path)
    with pytest.MonkeyPatch.context() as patch, closing(RunWriter(tmp_path)) as writer:
        patch.setattr(database, "is_on_local_disk", lambda _: wal)
        writer.open()
        with closing(sqlite3.connect(tmp_path / "history.db")) as reader:
            reader.executescript("BEGIN; SELECT * FROM run")
            writer.log(4, {f"key/{n}": n for n in range(1000)})
            writer.commit()
        writer.commit()
        assert layout() == (512, "wal" if wal else "delete")
    run = stoker.open_run(tmp_path)
    assert (run.last("key/999"), run.series("batch/loss").steps.tolist()) == (999, [1, 2, 3])
    assert sorted(os.listdir(tmp_path)) == ["checkpoints", "history.db", "run.lock", START_FILE]


def test_views_of_any_stride_and_sign_are_compared_and_saved(tmp_path):
    def model_with(value):
        model = torch.nn.Linear(6, 3)
        model.register_buffer("expanded", torch.tensor(value).expand(1))
        model.register_buffer("conjugate", torch.tensor([value * 1j]).conj())
        return model

    stoker.fit(descent(model_with(2.0)), loader(), epochs=1, run_dir=tmp_path, doctor=False)
    stoker.load_weights(model := model_with(0.0), tmp_path)
    assert (model.expanded.item(), model.conjugate.item()) == (2, -2j)
