"""What reaches a store, in which order, and what a new machine makes of it."""

import contextlib
import fnmatch
import json
import os
import shutil
import signal
import subprocess
import threading
import time
import warnings
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest
import toys
from history.storage_tools import Call
from interruptions import Send, saved_steps, undisturbed
from storage.stores import RUN, WithFolders, result, train, until, weights_at

import stoker
from benchmarks.trials import make_loop, make_parts
from stoker._checkpoint.store import CheckpointStore
from stoker._log.history import reader_of
from stoker._mirror import mirror
from stoker._remote import lease
from stoker.extensions import Checkpoint, TensorBoard

EPOCH = len(make_parts("augmented")["train"])
pytestmark = pytest.mark.filterwarnings("error::stoker.StokerWarning")


def in_step_with(store):
    """Training waits until each checkpoint is uploaded."""

    def wait(log):
        if steps := saved_steps(log.run_dir):
            until(lambda: steps[-1] in store.steps())

    return Call(wait, before_epoch=True, after_training=True)


def test_every_state_that_the_store_passes_through_can_be_resumed(store, move):
    """This stands for a kill after each request. The end replaces the last checkpoint."""

    def start(*more):
        return train(RUN, 3, *more, Checkpoint(keep=1))

    start(in_step_with(store))
    states, expected, newest = store.states, undisturbed("augmented", 3), 0
    assert any(".old/manifest.json" in path for state in states for path in state)
    assert (result(RUN), store.steps()) == (expected, [3 * EPOCH])
    assert len(store.contents()) == 7  # A checkpoint's four, the start, the history and a lease.
    resumed = set()
    for number, state in enumerate(states):
        store.reset({path: data for path, data in state.items() if "/.lease/" not in path})
        if not any(path.endswith("history.db") for path in state):
            continue
        run = stoker.open_run(RUN)
        assert max(store.steps(), default=0) >= newest
        newest = max(store.steps(), default=0)
        assert run.status["iterations_done"] >= newest
        assert run.status["state"] != "finished" or number == len(states) - 1
        if newest:
            weights_at(RUN)
        if (folders := frozenset(map(os.path.dirname, state)), newest) not in resumed:
            resumed.add((folders, newest))
            move(f"machine-{number}")
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*before its first checkpoint")
                start()
            assert result(RUN) == expected
            assert len(store.contents()) == 7
    assert len(resumed) >= 6


@pytest.mark.parametrize("option", ["background", "trainable_only"])
def test_checkpoint_options(option, store, move):
    def start(run_dir, epochs):
        parts = make_parts("augmented")
        parts["algorithm"].model[0].requires_grad_(False)
        make_loop(parts, run_dir, [Checkpoint(keep=2, **{option: True})]).run(epochs)
        return parts["algorithm"].model

    start(RUN, 2)
    move("other")
    assert toys.same_weights(start(RUN, 4), whole := start("local", 4))
    assert store.steps() == [3 * EPOCH, 4 * EPOCH]
    assert toys.same_weights(weights_at(RUN), whole)


def test_a_new_machine_fetches_the_newest_and_the_best_and_prunes_the_rest(store, move):
    def start(epochs, scores):
        return train(RUN, epochs, toys.Script(scores), Checkpoint(3, "score/loss"))

    first = start(5, [1, 2, 3, 4, 5])
    assert store.steps() == saved_steps(first.run_dir) == [n * EPOCH for n in (1, 3, 4, 5)]
    move("other")
    with warnings.catch_warnings(action="ignore"):  # The script of scores differs.
        second = start(6, [6])
    assert saved_steps(second.run_dir) == [n * EPOCH for n in (1, 5, 6)]
    assert store.steps() == [n * EPOCH for n in (1, 4, 5, 6)]
    assert reader_of(stoker.open_run(RUN)).entry("checkpoints")["steps"] == store.steps()
    for which in ("best", 4 * EPOCH):
        assert toys.same_weights(weights_at(RUN, which), weights_at(first.run_dir, which))
    with pytest.raises(FileNotFoundError, match=f"step 1 in {RUN}/checkpoints. It has the steps"):
        weights_at(RUN, 1)


def test_a_damaged_checkpoint_is_passed_over_and_uploaded_again(store, move):
    train(RUN, 2)
    store().pipe_file(f"{RUN}/checkpoints/step-{2 * EPOCH:08}/model.safetensors", b"rot")
    move("other")
    with pytest.warns(stoker.StokerWarning, match="does not match its checksum"):
        train(RUN, 3)
    assert result(RUN) == undisturbed("augmented", 3)
    CheckpointStore(Path("copy")).verify(2 * EPOCH)


def test_a_stale_cache_gives_way_to_the_machine_that_went_on(store, move):
    for machine, epochs in [("first", 1), ("second", 2), ("first", 3)]:
        move(machine)
        train(RUN, epochs)
    assert [start["step"] for start in reader_of(stoker.open_run(RUN)).starts()] == [
        n * EPOCH for n in range(3)
    ]
    assert result(RUN) == undisturbed("augmented", 3)
    store.reset()  # A run that was deleted does not come back from the cache.
    assert train(RUN, 1, resume="never").status["epochs_done"] == 1


def test_an_outage_holds_up_no_step_fills_no_disk_and_loses_nothing(store, tmp_path, monkeypatch):
    monkeypatch.setattr(mirror, "_PATIENCE_SECONDS", 0.2)
    kept = []

    def take_down(log):
        store.is_down = True
        # Each failed upload removes its folder meanwhile, at which `glob` would raise.
        inodes = set()
        for folder, _, names in os.walk(tmp_path / "cache"):
            for name in fnmatch.filter(names, "model.*"):
                with contextlib.suppress(FileNotFoundError):
                    inodes.add(os.stat(os.path.join(folder, name)).st_ino)
        kept.append(len(inodes))

    with (
        pytest.warns(stoker.StokerWarning, match="Uploads are delayed.*store is down") as warned,
        pytest.raises(stoker.RunFolderError, match=f"last upload to {RUN} was not made.*cache"),
    ):
        train(RUN, 8, Call(take_down, before_epoch=True), Checkpoint(keep=1))
    assert (len(warned), len(kept), store.steps()) == (1, 8, [])
    assert 1 <= max(kept) <= 2
    store.is_down = False
    train(RUN, 8, Checkpoint(keep=1))
    assert result(RUN) == undisturbed("augmented", 8)


def test_what_only_a_stale_cache_has_is_set_aside(store, move, tmp_path, monkeypatch):
    train(RUN, 1)
    with monkeypatch.context() as impatient, warnings.catch_warnings(action="ignore"):
        impatient.setattr(mirror, "_PATIENCE_SECONDS", 0)
        with pytest.raises(stoker.RunFolderError):
            train(RUN, 4, Call(lambda _: setattr(store, "is_down", True), before_epoch=True))
    store.is_down = False
    move("other")
    with pytest.raises(stoker.ResumeError, match=f"{RUN} already holds a run"):
        train(RUN, 2, resume="never")
    train(RUN, 2)
    move("cache")
    with pytest.warns(stoker.StokerWarning, match=f"step {4 * EPOCH}, which is kept"):
        train(RUN, 3)
    assert result(RUN) == undisturbed("augmented", 3)
    assert saved_steps(next(tmp_path.glob("cache/*/run-unsent-*")))[-1] == 4 * EPOCH


def test_a_store_that_hangs_is_an_outage_too(store, monkeypatch):
    answers = threading.Event()
    monkeypatch.setattr(mirror, "_UNANSWERED_SECONDS", 0.1)
    monkeypatch.setattr(mirror, "_PATIENCE_SECONDS", 0.3)
    monkeypatch.setattr(mirror, "_CLOSING_SECONDS", 0.1)

    def hang(_):
        monkeypatch.setattr(store, "invalidate_cache", lambda _: answers.wait())

    try:
        with (
            pytest.warns(stoker.StokerWarning, match="has not answered"),
            pytest.raises(stoker.RunFolderError, match="was not made"),
        ):
            train(RUN, 2, Call(hang, before_epoch=True))
    finally:
        answers.set()


@pytest.mark.parametrize("ending", ["signal", "error", "exit"])
def test_every_orderly_ending_waits_for_a_slow_upload(ending, store, monkeypatch):
    def fail(_):
        raise {"error": ZeroDivisionError, "exit": SystemExit}[ending]

    upload = store.put_file
    monkeypatch.setattr(store, "put_file", lambda *args: time.sleep(0.05) or upload(*args))
    when = {"after_n_batches": EPOCH + 1}
    with pytest.raises((SystemExit, ZeroDivisionError)):
        train(RUN, 3, Send(**when) if ending == "signal" else Call(fail, **when))
    assert store.steps()[-1] == (EPOCH if ending == "exit" else EPOCH + 1)
    state = "failed" if ending == "error" else "interrupted"
    assert stoker.open_run(RUN).status["state"] == state


def test_the_history_is_mirrored_between_checkpoints_and_a_reader_follows(store, monkeypatch):
    monkeypatch.setattr(mirror, "_MIRROR_SECONDS", 0.05)
    readers = []

    def look(log):
        until(lambda: any(path.endswith("history.db") for path in store.contents()))
        readers.append(run := stoker.open_run(RUN))
        until(lambda: run.status["iterations_done"] == 2)
        assert (run.status["state"], store.steps()) == ("running", [])

    train(RUN, 1, Call(look, after_n_batches=2))
    until(lambda: readers[0].status["state"] == "finished")


def test_other_files_in_the_folder_are_mirrored(store, move):
    def write(log):
        (log.run_dir / "samples").mkdir(exist_ok=True)
        for old in log.run_dir.glob("samples/*"):
            old.unlink()
        (log.run_dir / "samples" / str(log.status["epochs_done"])).write_text("a sample")
        (log.run_dir / ".private").touch()

    for machine, epochs in [("first", 1), ("second", 2)]:
        move(machine)
        log = train(RUN, epochs, Call(write, after_epoch=True), TensorBoard())
    names = [path.removeprefix("/bucket/run/") for path in store.contents()]
    assert [name for name in names if name.startswith(("samples", ".private"))] == ["samples/2"]
    events = {f"/bucket/run/tensorboard/{x.name}": x for x in log.run_dir.glob("tensorboard/*")}
    assert [store.contents()[name] == file.read_bytes() for name, file in events.items()] == [
        True,
        True,
    ]


def test_a_deleted_cache_leaves_the_store_as_it_was(store):
    def delete(log):
        until(store.steps)
        shutil.rmtree(log.run_dir)

    with (
        warnings.catch_warnings(action="ignore"),
        pytest.raises(stoker.RunFolderError, match="deleted or moved"),
    ):
        train(RUN, 3, Call(delete, after_n_batches=EPOCH + 1))
    assert store.steps() == [EPOCH]
    train(RUN, 3)
    assert result(RUN) == undisturbed("augmented", 3)


def test_keys_that_may_not_delete_only_get_a_warning(store):
    store.refuses_deletes = True
    checkpoint = Checkpoint(keep=1)
    with pytest.warns(stoker.StokerWarning, match="Could not delete.*Access Denied"):
        train(RUN, 3, in_step_with(store), checkpoint)
    assert toys.same_weights(weights_at(RUN), weights_at(train("local").run_dir))


def test_new_takes_the_next_free_address_and_override_goes_on(store, move):
    loops = [make_loop(make_parts("tensors"), RUN, resume="new") for _ in range(3)]
    assert [loop.log.run_dir.name for loop in loops] == ["run", "run-2", "run-3"]
    loops[1].run(1)
    loops[1].run(2)
    move("other")
    with pytest.raises(stoker.ResumeError, match=f"{RUN}-2 has other settings"):
        train(f"{RUN}-2", 3, kind="tensors", config={"lr": 1})
    with warnings.catch_warnings(action="ignore"):
        train(f"{RUN}-2", 3, kind="tensors", config={"lr": 1}, resume="override")
    run = stoker.open_run(f"{RUN}-2")
    assert (run.config, run.status["epochs_done"], len(reader_of(run).starts())) == (
        {"lr": 1},
        3,
        3,
    )


@pytest.mark.parametrize(
    ("name", "message"),
    [("checkpoints/step-00000001/theirs.pt", "but no history.db"), ("a/history.db", "other runs")],
)
def test_an_address_with_other_contents_is_refused_and_left_alone(name, message, store):
    store.reset(before := {f"/bucket/run/{name}": b"theirs"})
    with pytest.raises(stoker.RunFolderError, match=message):
        train(RUN)
    assert store.contents() == before


def test_a_name_from_the_store_cannot_lead_out_of_the_cache(store, move, tmp_path):
    train(RUN, 1)
    store().pipe_file(f"{RUN}/a/../../../../outside", b"text")
    move("other")
    train(RUN, 2)
    assert list(tmp_path.rglob("outside")) == []


def test_a_lease_of_another_machine_is_waited_out_for_less_long_if_it_is_old(store, monkeypatch):
    monkeypatch.setattr(lease, "BEAT_SECONDS", 0.05)
    for age, silence in [(0, 0.3), (2000, 1000)]:
        monkeypatch.setattr(lease, "_SILENT_SECONDS", silence)
        holder = {"token": "a", "host": "gone", "time": time.time() - age}
        store.reset({"/bucket/run/.lease/00000007": json.dumps(holder).encode()})
        train(RUN, 1)
        assert [path[-2:] for path in store.contents() if ".lease" in path] == ["08"]
        assert age or time.time() - holder["time"] >= silence


def test_a_live_run_that_is_copied_to_a_store_with_folders_goes_on_there(tmp_path, move):
    def copy(_):  # Closing a file of the history in this process would drop its locks.
        subprocess.run(["cp", "-r", "local", "bucket/run"], check=True)

    (tmp_path / "bucket").mkdir()
    train("local", 1, toys.on(after_last_checkpoint=copy))
    assert (tmp_path / "bucket/run/history.db-wal").exists()
    address = f"folders://{tmp_path}/bucket/run"
    for machine, epochs in [("first", 2), ("second", 3)]:
        move(machine)
        train(address, epochs, Checkpoint(keep=1))
    assert result(address) == undisturbed("augmented", 3)
    assert not (tmp_path / "bucket/run/history.db-wal").exists()
    assert os.listdir(tmp_path / "bucket/run/checkpoints") == [f"step-{3 * EPOCH:08}"]


def test_memory_addresses_keep_their_cache_among_the_temporary_files(tmp_path):
    address = f"memory://{tmp_path.name}/run"
    train(address, 1)
    assert train(address, 2).status["resume_check"] == "exact"
    assert os.listdir(tmp_path) == []


@contextmanager
def refusing_uploads(store, monkeypatch, ending):
    def upload(self, file, path):
        if path.endswith(ending):
            raise PermissionError("Access Denied")
        put_file(self, file, path)

    put_file = store.put_file
    monkeypatch.setattr(store, "put_file", upload)
    monkeypatch.setattr(mirror, "_PATIENCE_SECONDS", 0.3)
    with (
        pytest.warns(stoker.StokerWarning, match="Uploads are delayed"),
        pytest.raises(stoker.RunFolderError, match=r"was not made.*Access Denied"),
    ):
        yield


def test_a_file_that_the_store_refuses_holds_back_no_other(store, monkeypatch):
    def write(log):
        for name in "ab":
            (log.run_dir / name).touch()
        if log.status["iterations_done"]:
            until(lambda: "/bucket/run/b" in store.contents(), seconds=10)

    with refusing_uploads(store, monkeypatch, "/a"):
        train(RUN, 1, Call(write, before_training=True, after_epoch=True))


def test_a_run_is_not_finished_in_a_store_that_refuses_its_checkpoint(store, monkeypatch):
    monkeypatch.setattr(mirror, "_MIRROR_SECONDS", 0.02)
    finish = mirror.Mirror.finish
    monkeypatch.setattr(mirror.Mirror, "finish", lambda self: time.sleep(0.2) or finish(self))
    with refusing_uploads(store, monkeypatch, ".safetensors"):
        train(RUN, 1)
    assert stoker.open_run(RUN).status["state"] == "dead"


def test_a_listing_that_fails_is_not_taken_for_an_empty_folder(tmp_path, move, monkeypatch):
    def ls(self, path, **options):
        if path.endswith(f"step-{2 * EPOCH:08}"):
            raise ConnectionResetError("the line dropped")
        return list_folder(self, path, **options)

    train(address := f"folders://{tmp_path}/run", 2)
    move("other")
    list_folder = WithFolders.ls
    monkeypatch.setattr(WithFolders, "ls", ls)
    with pytest.raises(stoker.RunFolderError, match="the line dropped"):
        train(address, 2)


def test_a_living_writer_whose_clock_is_an_hour_behind_keeps_its_lease(store, monkeypatch):
    def renew(*_):
        holder = {"token": "a", "host": "slow", "time": time.time() - 3600}
        store().pipe_file(f"{RUN}/.lease/00000001", json.dumps(holder).encode())

    renew()
    monkeypatch.setattr(lease, "time", SimpleNamespace(**vars(time) | {"sleep": renew}))
    with pytest.raises(stoker.RunFolderError, match="in use: a process on slow"):
        train(RUN, 1)


def test_a_second_writer_leaves_the_lease_to_a_paused_one_with_the_same_cache(store, monkeypatch):
    def start_again(_):
        monkeypatch.setattr(lease, "BEAT_SECONDS", 0)
        monkeypatch.setattr(lease, "_SILENT_SECONDS", 0)
        with pytest.raises(stoker.RunFolderError, match="in use"):
            train(RUN, 1)

    assert train(RUN, 1, Call(start_again, after_n_batches=1)).status["state"] == "finished"


def test_new_passes_over_a_name_that_a_rival_took_after_the_listing(store, monkeypatch):
    def create(self, *arguments):
        store().pipe_file(f"{RUN}/.lease/00000002", b"{}")
        return create_file(self, *arguments)

    create_file = lease.Storage.create
    monkeypatch.setattr(lease.Storage, "create", create)
    assert make_loop(make_parts("tensors"), RUN, resume="new").log.run_dir.name == "run-2"


def test_a_second_ctrl_c_does_not_wait_for_a_store_that_is_down(store, monkeypatch):
    def finish(self):
        monkeypatch.setattr(self, "report", lambda: signal.raise_signal(signal.SIGINT))
        wait_for_uploads(self)

    wait_for_uploads = mirror.Mirror.finish
    monkeypatch.setattr(mirror.Mirror, "finish", finish)
    take_down = Call(lambda _: setattr(store, "is_down", True), before_epoch=True)
    warnings.filterwarnings("ignore", "Uploads are delayed")
    with (
        pytest.warns(stoker.StokerWarning, match="did not wait for its uploads.*All of it is in"),
        pytest.raises(KeyboardInterrupt),
    ):
        train(RUN, 1, take_down, Send(signal.SIGINT, after_n_batches=1))
