"""Real trainers and commands against a real S3 server."""

import json
import os
import random
import re
import signal
import socket
import subprocess
import sys
import urllib.request
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import s3fs
import torch.distributed as dist
import toys
from history.storage_tools import Call
from interruptions import Send, undisturbed
from storage.seaweed import KEY, SECRET
from storage.stores import result, train, until, weights_at
from typer.testing import CliRunner

import stoker
from benchmarks.trials import exit_code, make_parts, new_event, outcome, running
from stoker._cli.commands import app
from stoker._mirror import mirror
from stoker._remote import lease
from stoker._remote.address import locate
from stoker._remote.storage import Storage

EPOCH = len(make_parts("augmented")["train"])
pytestmark = pytest.mark.filterwarnings("error::stoker.StokerWarning")


def on_another_machine(environment, name):
    os.environ.clear()
    os.environ.update(environment, STOKER_CACHE=f"{environment['STOKER_CACHE']}-{name}")
    lease.BEAT_SECONDS = 0.1


def steps_at(server, address):
    manifests = server.client.glob(f"{address}/checkpoints/*/manifest.json")
    return sorted(int(path.split("step-")[1][:8]) for path in manifests)


def die_in_an_upload(environment, address, kind):
    on_another_machine(environment, "killed")
    upload, first_is_up = Storage.upload, new_event()

    def upload_and_die(self, file, name):
        upload(self, file, name)
        first_is_up.set()
        if f"step-{2 * EPOCH:08}" in name:
            os.kill(os.getpid(), signal.SIGKILL)

    Storage.upload = upload_and_die
    train(address, 2, Call(lambda _: first_is_up.wait(), after_n_batches=EPOCH + 1), kind=kind)


@pytest.mark.slow
def test_a_trainer_with_workers_is_killed_during_an_upload(s3, server):
    kind = "workers"
    assert exit_code(die_in_an_upload, dict(os.environ), s3, kind) == -signal.SIGKILL
    assert server.client.find(f"{s3}/checkpoints/step-{2 * EPOCH:08}")
    assert steps_at(server, s3) == [EPOCH]
    assert stoker.open_run(s3).status["state"] == "dead"
    weights_at(s3)
    assert train(s3, 3, kind=kind).status["resume_check"] == "exact"
    assert result(s3) == undisturbed(kind, 3)


def hold(environment, address, holding, go_on, report):
    on_another_machine(environment, "holder")
    socket.gethostname = lambda: "node-7"
    try:
        train(address, 9, Call(lambda _: holding.set() or go_on.wait(), after_n_batches=EPOCH + 1))
    except stoker.RunFolderError as error:
        report.write_text(str(error))


def test_a_second_writer_is_refused_and_a_silent_one_is_replaced_and_fenced(
    s3, server, tmp_path, monkeypatch
):
    holding, go_on, report = new_event(), new_event(), tmp_path / "report"
    monkeypatch.setattr(lease, "BEAT_SECONDS", 0.2)
    with running(hold, dict(os.environ), s3, holding, go_on, report) as holder:
        assert holding.wait(120)
        until(lambda: steps_at(server, s3))
        assert stoker.open_run(s3).status["state"] == "running"
        with pytest.raises(stoker.RunFolderError, match="in use: a process on node-7"):
            train(s3)
        os.kill(holder.pid, signal.SIGSTOP)
        monkeypatch.setattr(lease, "_SILENT_SECONDS", 0.5)
        train(s3)
        before = server.client.cat(server.client.find(s3))
        os.kill(holder.pid, signal.SIGCONT)
        go_on.set()
        holder.join(120)
    assert "has taken it over. Nothing more was written" in report.read_text()
    after = server.client.cat(server.client.find(s3))
    # A renewal may have been under way. It goes to the old lease, which counts for nothing.
    assert {name: after[name] for name in before} == before
    assert all(".lease" in name for name in after.keys() - before.keys())
    assert result(s3) == undisturbed("augmented", 3)


@pytest.mark.slow
def test_of_many_who_create_one_file_the_server_lets_one_win(s3):
    storage = Storage(locate(s3))
    with ThreadPoolExecutor(6) as pool:
        wins = list(pool.map(lambda n: storage.create("lease", bytes([n])), range(6)))
    assert wins.count(True) == 1
    assert storage.read("lease") == bytes([wins.index(True)])


def test_the_commands_read_an_address_and_a_prefix_without_torch(s3, tmp_path):
    prefix = s3.removesuffix("/run")
    for name, rate in [("a", 1), ("sweep/b", 2)]:
        log = train(f"{prefix}/{name}", 1, config={"rate": rate})

    def command(*arguments):
        answer = CliRunner().invoke(app, arguments, catch_exceptions=False)
        assert answer.exit_code == 0, answer.output
        return answer.output

    listed = [(run["name"], run["path"]) for run in json.loads(command("ls", prefix, "--json"))]
    assert listed == [(name, f"{prefix}/{name}") for name in ("a", "sweep/b")]
    shown = json.loads(command("show", f"{prefix}/sweep/b", "--json"))
    assert (shown["state"], shown["checkpoints"]["steps"]) == ("finished", [EPOCH])
    compared = command("compare", f"{prefix}/a", f"{prefix}/sweep", "--json")
    assert json.loads(compared)["differing"] == ["rate"]
    command("export", f"{prefix}/sweep/b", "-o", "remote.csv")
    log.to_csv("local.csv")
    assert Path("remote.csv").read_text() == Path("local.csv").read_text()
    for missing, message in [(s3, "does not exist"), ("s3://absent/run", "bucket does not exist")]:
        with pytest.raises(FileNotFoundError, match=message):
            command("show", missing)

    script = "import sys; sys.modules['torch'] = None; from stoker._cli import main; main()"
    view = [sys.executable, "-c", script, "view", prefix, "--port", "0"]
    with subprocess.Popen(view, stdout=subprocess.PIPE, text=True) as viewer:
        try:
            page = re.match(f"Showing {prefix} at (\\S+)", viewer.stdout.readline())[1]
            browser = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            runs = json.load(browser.open(f"{page}data/runs", timeout=60))["runs"]
            assert [run["name"] for run in runs] == ["a", "sweep/b"]
        finally:
            viewer.send_signal(signal.SIGINT)


def test_keys_in_the_address_are_used_and_a_missing_bucket_is_not_made(s3, server, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    train(s3.replace("://", f"://{KEY}:{SECRET}@"), 1)
    contents = server.client.cat(server.client.find(s3))
    assert len(contents) == 7
    assert not any(SECRET.encode() in data for data in contents.values())
    with pytest.raises(stoker.RunFolderError, match=f"{s3} failed .PermissionError") as error:
        train(s3.replace("://", f"://{KEY}:hunter2@"))
    assert "hunter2" not in str(error.value)
    with pytest.raises(stoker.RunFolderError, match="bucket does not exist"):
        train(f"s3://{KEY}:{SECRET}@absent/run")


def as_rank(environment, address, rank, folder):
    """The run is stopped, and goes on with an empty cache."""
    on_another_machine(environment, "ranks")
    os.environ.update(GLOO_SOCKET_IFNAME=socket.if_indextoname(1), CUDA_VISIBLE_DEVICES="")
    dist.init_process_group("gloo", (folder / "meeting").as_uri(), rank=rank, world_size=2)
    train(folder / "local")
    with pytest.raises(SystemExit, match="143"):
        train(address, 3, Send(after_n_batches=7), resume="new")
    assert stoker.open_run(address).status["state"] == "interrupted"
    os.environ["STOKER_CACHE"] += "-empty"
    with pytest.raises(stoker.ResumeError, match="already holds a run"):
        train(address, resume="never")
    assert train(address).status["resume_check"] == "exact"
    assert stoker.open_run(address).status["state"] == "finished"
    dist.barrier()
    dist.destroy_process_group()


def test_two_ranks(s3, server, tmp_path):
    with running(as_rank, dict(os.environ), s3, 1, tmp_path) as other:
        assert exit_code(as_rank, dict(os.environ), s3, 0, tmp_path) == 0
        other.join(120)
        assert other.exitcode == 0
    assert toys.same_weights(weights_at(s3), weights_at(tmp_path / "local"))


def test_the_server_freezes_mid_run_and_goes_on(s3, server, monkeypatch):
    """Started anew instead, SeaweedFS would take no writes for 15 seconds."""
    monkeypatch.setattr(mirror, "_UNANSWERED_SECONDS", 0.3)
    said = []

    def freeze(_):
        until(lambda: steps_at(server, s3))
        said.clear()
        server.process.send_signal(signal.SIGSTOP)

    def thaw(message, *_):
        said.append(str(message))
        server.process.send_signal(signal.SIGCONT)

    monkeypatch.setattr(lease, "BEAT_SECONDS", 0.1)
    try:
        with warnings.catch_warnings(action="always", category=stoker.StokerWarning):
            warnings.showwarning = thaw
            train(s3, 3, Call(freeze, after_n_batches=EPOCH + 1))
    finally:
        server.process.send_signal(signal.SIGCONT)
    assert f"Uploads are delayed. {s3} has not answered" in said[0]
    assert result(s3) == undisturbed("augmented", 3)


def test_the_server_is_killed_mid_run(s3, server, tmp_path, monkeypatch):
    """It comes last, so that the server need not start again."""
    monkeypatch.setattr(mirror, "_PATIENCE_SECONDS", 2)
    monkeypatch.setattr(mirror, "_UNANSWERED_SECONDS", 1)
    monkeypatch.setattr(mirror, "_CLOSING_SECONDS", 0)
    monkeypatch.setattr(s3fs.S3FileSystem, "retries", 1)

    with (
        pytest.warns(stoker.StokerWarning, match="Uploads are delayed"),
        pytest.raises(stoker.RunFolderError, match=f"last upload to {s3} was not made") as error,
    ):
        train(s3, 3, Call(lambda _: server.stop(), after_n_batches=EPOCH + 1))
    [cache] = tmp_path.glob("cache/*/run")
    assert f"All of it is in {cache}" in str(error.value)
    assert outcome(cache) == undisturbed("augmented", 3)
    # By default botocore draws its pauses from `random`, which would change a run in an outage.
    state = random.getstate()
    with pytest.raises(stoker.RunFolderError, match="Could not connect"):
        stoker.open_run(s3)
    assert random.getstate() == state


@pytest.mark.slow
def test_a_fork_from_one_address_to_another(s3, move):
    train(s3, 2)
    move("other")
    train(child := f"{s3}-fork", 2, fork=(s3, 2))  # It starts from the state before the first step.
    assert result(child) == result(s3)
