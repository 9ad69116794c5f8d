"""W&B offline, MLflow on local files, and both against loopback ports that give no answer."""

import json
import math
import os
import random
import socket
import struct
from contextlib import closing

import numpy as np
import pytest
import torch
import toys
from interruptions import Send, run_until_stopped

from stoker import Finding, MainLoop, StokerWarning
from stoker._trackers.client import RunInfo
from stoker._trackers.process import ClientProcess, TrackerError
from stoker.extensions import Checkpoint, MLflow, WandB
from stoker.media import Audio, Histogram, Image, Matrix, Table

pytestmark = pytest.mark.filterwarnings("error::stoker.StokerWarning")

IMAGE, AUDIO = Image(torch.eye(4), "a diagonal"), Audio(torch.zeros(80), 8000)
VALUES = {
    "image": IMAGE,
    "audio": AUDIO,
    "spread": Histogram([1.0, 2, 2], bins=2),
    "matrix": Matrix([[1, 2], [3, 4]], labels=["a", "b"]),
    "table": Table([{"prompt": "hi", "score": 1}, {"prompt": None, "score": "x"}]),
    "text": "hello",
    "top@5": math.nan,
    "batch/loss/nll": 7,
    "own/part": 8,
}


@pytest.fixture(autouse=True)
def port(tmp_path, monkeypatch):
    """It is closed until it is told to listen. The clients know of no other address."""
    with socket.socket() as own:
        own.bind(("127.0.0.1", 0))
        for name in list(os.environ):
            is_proxy = name.upper().endswith("_PROXY")
            if is_proxy or name.startswith(("WANDB_", "MLFLOW_", "KUBERNETES_", "DATABRICKS_")):
                monkeypatch.delenv(name)
        variables = {
            "HOME": tmp_path,
            "MLFLOW_DISABLE_TELEMETRY": "true",
            "MLFLOW_ALLOW_FILE_STORE": "true",
            "MLFLOW_TRACKING_URI": address(own),
            "WANDB_ERROR_REPORTING": "false",
            "WANDB_BASE_URL": address(own),
            "WANDB_API_KEY": "0" * 40,
            "WANDB__STATS_COREWEAVE_METADATA_BASE_URL": address(own),
            **{f"WANDB__DISABLE_{x}": "true" for x in ("META", "STATS", "MACHINE_INFO")},
        }
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))
        monkeypatch.chdir(tmp_path)
        yield own


def address(port):
    return f"http://127.0.0.1:{port.getsockname()[1]}"


def train_in_two_turns(make_tracker, **more_values):
    def write(loop, _):
        if loop.progress.step == 2:
            loop.log.current_row.update(VALUES | more_values)
            loop.log.add_finding(Finding("own", "warning", None, 2, "Seen.", "None."))
        if loop.progress.step == 5:
            loop.log.current_row.update({"batch/loss/nll": 9, "own": 10})

    def loop(rate, *more, **options):
        extensions = [toys.on(after_batch=write), Checkpoint(), make_tracker(), *more]
        data = [torch.full((2,), float(n)) for n in range(1, 6)]
        config = {"net": {"depth": 2}, "rate": rate}
        return MainLoop(toys.Echo(), data, extensions, run_dir="a", config=config, **options)

    run_until_stopped(loop(1, Send(after_n_batches=3)), epochs=1)
    loop(2, resume="override").run(1)


def records_in(file):
    """It is a LevelDB log: blocks of 32 KB, with a header of 7 bytes for each piece."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, pieces = file.read_bytes(), 7, b""
    while at + 7 <= len(data):
        if (left := -at % 32768) < 7:
            at += left
        length, kind = struct.unpack_from("<HB", data, at + 4)
        pieces, at = pieces + data[at + 7 : at + 7 + length], at + 7 + length
        if kind in (1, 4):
            yield Record.FromString(pieces)
            pieces = b""


def as_dict(items):
    return {x.key or ".".join(x.nested_key): json.loads(x.value_json) for x in items}


def test_wandb_gets_everything_in_one_run(tmp_path):
    with pytest.warns(StokerWarning, match="could not send 'long.*sends the rest"):
        train_in_two_turns(
            lambda: WandB("digits", mode="offline", tags=["t"], timeout=120),
            **{"long" * 40: VALUES["table"]},
        )
    first, second = sorted(tmp_path.glob("wandb/offline-run-*/*.wandb"))
    records = [*records_in(first), *records_in(second)]
    runs = [record.run for record in records if record.HasField("run")]
    assert len({run.run_id for run in runs}) == 1
    assert (runs[0].project, runs[0].display_name, runs[0].tags) == ("digits", "a", ["t"])
    assert as_dict(runs[0].config.update)["net"] == {"depth": 2}
    rows = [as_dict(record.history.item) for record in records if record.HasField("history")]
    assert [(x["_step"], x["global_step"], x["batch/loss"]) for x in rows] == [
        (n, n, n) for n in range(1, 6)
    ]
    row, files = rows[1], first.parent / "files"
    assert (files / row["image.path"]).read_bytes() == IMAGE.to_bytes()
    assert (files / row["audio.path"]).read_bytes() == AUDIO.to_bytes()
    assert (row["image.caption"], row["text"], row["spread.values"]) == (
        "a diagonal",
        "hello",
        [1, 2],
    )
    assert json.loads((files / row["matrix.path"]).read_text())["data"] == [
        ["a", 1, 2],
        ["b", 3, 4],
    ]
    assert json.loads((files / row["table.path"]).read_text())["data"] == [["hi", 1], [None, "x"]]
    summary = as_dict(item for record in records for item in record.summary.update)
    assert (summary["findings/warnings"], summary["findings/all"][0]["code"]) == (1, "own")
    assert [record.exit.exit_code for record in records if record.HasField("exit")] == [255, 0]


def test_mlflow_gets_everything_in_one_run(tmp_path):
    import PIL.Image

    store = tmp_path / "store"
    train_in_two_turns(lambda: MLflow("digits", tracking_uri=store, tags={"t": 1}, timeout=120))
    [run] = (tag.parents[1] for tag in store.glob("*/*/tags/stoker.id"))

    def read(name):
        return next(run.glob(name)).read_text()

    points = [line.split()[1:] for line in read("metrics/batch/loss").splitlines()]
    assert points == [[f"{n}.0", f"{n}"] for n in range(1, 6)]
    assert read("metrics/top_5_*").split()[1:] == ["nan", "2"]
    assert read("metrics/batch/loss.nll").split()[1::3] == ["7.0", "9.0"]
    assert [read(f"metrics/own{x}").split()[1] for x in ("/part", ".value")] == ["8.0", "10.0"]
    assert "name: digits" in (run.parent / "meta.yaml").read_text()
    assert "status: 3" in read("meta.yaml")  # That is FINISHED.
    names = ("params/net.depth", "params/rate", "tags/stoker.changed.rate", "tags/t")
    assert list(map(read, (*names, "tags/mlflow.runName"))) == ["2", "1", "2", "1", "a"]
    [image] = run.glob("artifacts/images/image*step*2*.png")
    assert np.array_equal(PIL.Image.open(image), IMAGE.data)
    assert (run / "artifacts/media/audio/step-00000002.wav").read_bytes() == AUDIO.to_bytes()
    assert (read("artifacts/media/text/*"), read("artifacts/media/image/*")) == (
        "hello",
        "a diagonal",
    )
    assert json.loads(read("artifacts/media/matrix/*"))["data"] == [[1, 2], [3, 4]]
    assert json.loads(read("artifacts/findings.json"))["findings"][0]["code"] == "own"


def test_a_file_that_meets_an_outage_of_mlflow_does_not_count_as_refused(tmp_path):
    options = dict.fromkeys(("experiment", "run_name")) | {"tags": {}}
    with closing(ClientProcess("stoker._trackers.mlflow_client:MLflowClient")) as client:
        run, store = RunInfo("a", None, {}, None, None, None), tmp_path / "store"
        client.call("open", run, options | {"tracking_uri": store.as_uri()})
        store.rename("away")
        with pytest.raises(TrackerError):
            client.call("log", [(1, {"text": "hello"})])


def test_silent_servers_hold_up_neither_training_nor_its_end(port):
    def wait_for_both(loop, _):
        """Training is between two steps while the clients try, and try again."""
        while loop.progress.step == 2 and asked != {b"POST /graphql", b"POST /api/2.0"}:
            held.append(port.accept()[0])
            asked.add(held[-1].recv(13))

    port.listen()
    port.settimeout(120)
    asked, held, state = set(), [], random.getstate()
    trackers = [WandB("digits", timeout=0.2), MLflow(timeout=0.2)]
    with pytest.warns(StokerWarning) as caught:
        log = MainLoop(
            toys.Echo(), toys.ones(4), [toys.on(after_batch=wait_for_both), *trackers]
        ).run(1)
    for connection in held:
        connection.close()
    endings = [str(each.message).split("'s tracker may lack")[0] for each in caught[-2:]]
    assert (endings, log.status["state"]) == (["WandB", "MLflow"], "finished")
    assert random.getstate() == state
