"""Each fault gets a clear error, and loses nothing."""

import argparse
import dataclasses
import hashlib
import json
import os
import pickle
import re
import resource
import shutil
import signal
import sqlite3
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch
from interruptions import Send, files_in, stopped_at, undisturbed

import stoker
from benchmarks.trials import exit_code, make_loop, make_parts, network, new_event, outcome, running
from stoker._run import outage
from stoker.extensions import Checkpoint, SimpleExtension, TensorBoard, TrainingExtension


def train(folder, *extensions, epochs=2, **options):
    return make_loop(make_parts("tensors"), folder, extensions, **options).run(epochs)


@contextmanager
def refused(folder, message):
    before = files_in(folder)
    with pytest.raises(stoker.RunFolderError, match=message):
        yield
    after = files_in(folder)
    assert {path: after.get(path) for path in before} == before
    assert {path.name for path in after.keys() - before.keys()} <= {"run.lock"}


class Wait(SimpleExtension):
    def do(self, which_callback, *args):
        self.waiting.set()
        signal.pause()


def waiting_run(folder, waiting):
    wait = Wait(after_n_batches=6)
    wait.waiting = waiting
    make_loop(make_parts("persistent"), folder, [wait]).run()


def test_a_live_folder_is_refused_and_a_killed_run_s_is_not(tmp_path):
    with running(waiting_run, tmp_path, waiting := new_event()) as process:
        assert waiting.wait(60)
        with pytest.raises(stoker.RunFolderError, match="in use"):
            make_loop(make_parts("persistent"), tmp_path).run(2)
        assert stoker.open_run(tmp_path).status["state"] == "running"
        process.kill()  # its workers live on
        while stoker.open_run(tmp_path).status["state"] != "dead":
            process.join(0.01)
        make_loop(make_parts("persistent"), tmp_path).run(2)
    assert outcome(tmp_path) == undisturbed("persistent", 2)


def test_a_live_folder_is_refused_within_one_process(tmp_path):
    class Intrude(SimpleExtension):
        def do(self, which_callback, *args):
            assert stoker.open_run(tmp_path).status["state"] == "running"
            train(tmp_path)

    with pytest.raises(stoker.RunFolderError, match="in use"):
        train(tmp_path, Intrude(after_n_batches=1))


class Ballast(TrainingExtension):
    """From step 5 on, no file may grow past 1 MB, and something wants to."""

    def __init__(self, filling):
        self.filling, self.state = filling, {}

    def after_batch(self, batch):
        if self.main_loop.status["iterations_done"] == 5:
            limit = (2**20, resource.RLIM_INFINITY)
            if self.filling == "checkpoint":
                self.state = {"ballast": torch.zeros(2**19)}
            elif self.filling == "history":
                self.main_loop.log.current_row["ballast"] = "x" * 2**21
            else:
                limit = (0, resource.RLIM_INFINITY)
            resource.setrlimit(resource.RLIMIT_FSIZE, limit)

    def state_dict(self):
        return self.state


def on_a_full_disk(folder, filling):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    outage._PATIENCE_SECONDS = 0.1
    board = [TensorBoard()] if filling == "everything" else []
    try:
        with pytest.raises(stoker.RunFolderError, match="(?i)free some space"):
            train(folder, Checkpoint(keep=1), Ballast(filling), *board)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)


@pytest.mark.filterwarnings("error::stoker.StokerWarning")
@pytest.mark.parametrize("filling", ["checkpoint", "history", "everything"])
def test_a_full_disk_with_keep_1(filling, tmp_path):
    assert exit_code(on_a_full_disk, tmp_path, filling) == 0
    assert os.listdir(tmp_path / "checkpoints") == ["step-00000004"]
    train(tmp_path, *([TensorBoard()] if filling == "everything" else []))
    assert outcome(tmp_path) == undisturbed("tensors", 2)


def without_the_right_to_write(folder):
    # Python's own files may be out of reach later, so everything is used once before.
    train(folder.with_name("rehearsal")).series("batch/loss")
    stoker.load_weights(network(), folder)
    stoker.open_run(folder)
    if os.getuid() == 0:
        os.setuid(65534)
    with refused(folder, "read-only"):
        train(folder)
    with pytest.raises(stoker.RunFolderError, match="Cannot write.*writable"):
        train(folder / "inside")
    assert len(stoker.open_run(folder).series("batch/loss").steps) >= 4
    stoker.load_weights(network(), folder)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_read_only_folder_is_refused_but_can_be_read(number, tmp_path):
    folder = tmp_path / "run"
    assert exit_code(train, folder, Send(number, after_n_batches=6))
    tmp_path.chmod(0o755)
    for path in (folder, *folder.rglob("*")):
        path.chmod(0o555 if path.is_dir() else 0o444)
    assert exit_code(without_the_right_to_write, folder) == 0


@pytest.mark.parametrize("name", ["history.db-wal", "checkpoints/epoch-1.pt", "history.db"])
def test_someone_else_s_files(name, tmp_path):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    with closing(sqlite3.connect(tmp_path / name)) as theirs:
        theirs.execute("CREATE TABLE visits (page)")
    with refused(tmp_path, "other files|another program's"):
        train(tmp_path)


def test_hydra_s_output_folder_is_accepted_and_its_files_stay(tmp_path):
    for name in ("train.log", ".hydra/config.yaml", "tensorboard/events.out.tfevents.1.mine"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("mine")
    theirs = files_in(tmp_path)
    stopped_at(6, tmp_path, extensions=[TensorBoard()])
    train(tmp_path, TensorBoard())
    assert outcome(tmp_path) == undisturbed("tensors", 2)
    assert theirs.items() <= files_in(tmp_path).items()


def test_a_folder_of_runs_is_no_run_dir(tmp_path):
    stopped_at(1, tmp_path / "a")
    with refused(tmp_path, "other runs, such as 'a'"):
        train(tmp_path)


def test_a_file_as_run_dir(tmp_path):
    (tmp_path / "file").write_text("mine")
    with refused(tmp_path, "writable folder"):
        train(tmp_path / "file")


def reseal(checkpoint, **entries):
    """Work out the checksums as docs/run-folder.md says."""
    manifest = json.loads((checkpoint / "manifest.json").read_text()) | entries
    for name in manifest["sha256"]:
        manifest["sha256"][name] = hashlib.sha256((checkpoint / name).read_bytes()).hexdigest()
    text = json.dumps(manifest | {"manifest_sha256": "0" * 64})
    own = hashlib.sha256(text.encode()).hexdigest()
    (checkpoint / "manifest.json").write_text(text.replace("0" * 64, own))


def test_a_newer_history(tmp_path):
    stopped_at(6, tmp_path)
    with closing(sqlite3.connect(tmp_path / "history.db")) as connection:
        connection.execute("PRAGMA user_version = 2")
    for action in (train, stoker.open_run):
        with refused(tmp_path, "version 2.*Upgrade"):
            action(tmp_path)


def test_a_newer_checkpoint(tmp_path):
    stopped_at(6, tmp_path)
    reseal(tmp_path / "checkpoints/step-00000006", format=4)
    for action in (train, lambda folder: stoker.load_weights(network(), folder)):
        with refused(tmp_path, "version 4.*Upgrade"):
            action(tmp_path)


@pytest.mark.parametrize("damage", ["garbage", "half", "pages", "empty", "missing", "table"])
def test_a_damaged_history(damage, tmp_path):
    stopped_at(6, tmp_path)
    file = tmp_path / "history.db"
    whole = file.read_bytes()
    damaged = {
        "garbage": b"garbage" * 999,
        "half": whole[: len(whole) // 2],
        "pages": whole[:4096] + b"\xff" * (len(whole) - 4096),
        "empty": b"",
    }
    if damage == "missing":
        file.unlink()
    elif damage == "table":
        with closing(sqlite3.connect(file)) as connection:
            connection.executescript("UPDATE run SET json = '{'")
    else:
        file.write_bytes(damaged[damage])
    with refused(tmp_path, "(damaged|missing).*load_weights"):
        train(tmp_path)
    with pytest.raises(stoker.RunFolderError, match="damaged|no history"):
        stoker.open_run(tmp_path).status["state"]
    stoker.load_weights(network(), tmp_path)


@pytest.mark.parametrize("resume", ["auto", "override"])
def test_all_checkpoints_damaged_or_gone_is_never_a_restart(resume, tmp_path):
    stopped_at(6, tmp_path)
    for file in tmp_path.glob("checkpoints/*/model.safetensors"):
        os.truncate(file, 100)
    with refused(tmp_path, "No checkpoint.*step-00000006.*step-00000004"):
        train(tmp_path, resume=resume)
    shutil.rmtree(tmp_path / "checkpoints")
    with refused(tmp_path, "they are gone"):
        train(tmp_path, resume=resume)


class Touching:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize("name", ["model.safetensors", "state.safetensors", "state.json", "tag"])
def test_a_checkpoint_that_would_run_code(name, tmp_path):
    stopped_at(2, tmp_path)
    checkpoint = tmp_path / "checkpoints/step-00000002"
    if name == "tag":
        state = json.loads((checkpoint / "state.json").read_text())
        state["model"] = {"$dtype": "load"}
        (checkpoint / "state.json").write_text(json.dumps(state))
    else:
        (checkpoint / name).write_bytes(pickle.dumps(Touching(tmp_path / "ran")))
    reseal(checkpoint)
    for action in (train, lambda folder: stoker.load_weights(network(), folder)):
        with refused(tmp_path, "other than JSON and tensors|does not write"):
            action(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_a_finished_run_without_checkpoints_is_not_erased(tmp_path):
    def run():
        parts = make_parts("list")
        stoker.MainLoop(parts["algorithm"], parts["train"], run_dir=tmp_path).run(1)

    run()
    with pytest.raises(stoker.ResumeError, match="would erase"):
        run()


@pytest.mark.parametrize("name", ["my runs/größe 模型", "a?b#c%20[d]*'\""])
def test_unusual_paths(name, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    stopped_at(6, f"~/{name}", extensions=[TensorBoard()])
    train(f"~/{name}", TensorBoard())
    assert outcome(tmp_path / name) == undisturbed("tensors", 2)
    assert stoker.open_run(f"~/{name}").status["state"] == "finished"
    stoker.load_weights(network(), f"~/{name}")


@dataclasses.dataclass
class Options:
    data: Path
    betas: tuple
    rate: np.float32
    sizes: np.ndarray
    inner: dict


@pytest.mark.parametrize("kind", [dict, Options, argparse.Namespace])
def test_kinds_of_config(kind, tmp_path):
    def config():
        inner = {"flag": np.True_, 3: None, "loss": torch.nn.functional.mse_loss, "a": object()}
        values = (Path("/data/é"), (0.9, 0.99), np.float32(0.5), np.arange(2), inner)
        return kind(**dict(zip(Options.__annotations__, values, strict=True)))

    train(tmp_path, epochs=1, config=config())
    train(tmp_path, config=config())
    inner = {"flag": True, "3": None, "loss": "mse_loss", "a": "<object object>"}
    expected = {"data": "/data/é", "betas": [0.9, 0.99], "rate": 0.5, "sizes": [0, 1]}
    assert stoker.open_run(tmp_path).config == expected | {"inner": inner}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"config": [1]}, "config must be a dict"),
        ({"run_dir": ""}, "path is empty"),
        ({"run_dir": 3}, "must be a path"),
        ({"resume": True}, "'auto', 'override', 'never'"),
        ({"run_dir": None, "extensions": [Checkpoint()]}, "needs a folder"),
        ({"run_dir": None, "extensions": [TensorBoard()]}, "needs a folder"),
        ({"extensions": [Checkpoint(before_batch=True)]}, "half done"),
    ],
)
def test_bad_arguments(options, message, tmp_path):
    with pytest.raises(stoker.StokerError, match=re.escape(message)):
        make_loop(make_parts("list"), tmp_path, **options).run(1)
