"""Media through a run's life: logged, read, resumed, moved and shown."""

import csv
import errno
import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import forking
import fsspec
import numpy as np
import pytest
import releases
import torch
import toys
from going_back.test_rewinder import GoBack
from history.storage_tools import rescue_folder
from media import painting
from media.painting import Showing, stored, train
from processes import launching
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torchmetrics.classification import MulticlassConfusionMatrix
from typer.testing import CliRunner

import stoker
from stoker._cli.commands import app
from stoker._run import media_files
from stoker.extensions import Checkpoint, TensorBoard, Validation
from stoker.media import Image, Matrix

KEYS = ("picture", "same", "sound", "spread", "matrix", "table")
pytestmark = pytest.mark.filterwarnings("error::stoker.StokerWarning")


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    train(folder := tmp_path_factory.mktemp("media") / "run")
    return folder


def contents(run):
    return {key: [(n, x.caption, x.data.tolist()) for n, x in run.media(key)] for key in KEYS}


def test_a_folder_a_log_in_memory_and_extensions_hold_what_was_logged(unbroken):
    rows = {}
    log = train(None, toys.on(on_row=lambda loop, step, row: rows.update({step: row})))
    rows.pop(0)
    logged = {k: [(n, r[k].caption, r[k].data.tolist()) for n, r in rows.items()] for k in KEYS}
    run = stoker.open_run(unbroken)
    assert contents(run) == contents(log) == contents(pickle.loads(pickle.dumps(log))) == logged
    assert list(rows) == list(range(1, 16))
    assert len(stored(unbroken)[1]) == 4 * 15 + 1  # The image that never changes is one file.
    assert run.last("picture") == run.series("picture").values[-1] == rows[15]["picture"]
    assert run.last("matrix").labels == ["a", "b"]
    assert run.to_pandas()["table"][3].data[0, 0] == 3
    with pytest.raises(KeyError, match="Did you mean 'picture'"):
        run.media("pictures")


def test_the_monitors_histograms_are_those_of_the_weights_and_gradients(unbroken):
    run, algorithm = stoker.open_run(unbroken), toys.descent()
    gradients = []
    algorithm.model[0].weight.register_hook(lambda gradient: gradients.append(gradient.clone()))
    stoker.fit(algorithm, toys.loader(), epochs=3, doctor=False, progress=False)
    for key, values in (("weights", algorithm.model[0].weight.detach()), ("grads", gradients[-1])):
        steps, histograms = zip(*run.media(f"{key}/0.weight/histogram"), strict=True)
        counts, edges = np.histogram(values.double(), 64)
        assert steps == (5, 10, 15)
        assert np.array_equal(histograms[-1].data, counts)
        assert np.allclose(histograms[-1].edges, edges)


def test_a_killed_run_ends_as_an_unbroken_one(unbroken, tmp_path):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, _paths()))}
    killed = subprocess.run([forking.python(), painting.__file__, tmp_path, "11"], env=environment)
    assert killed.returncode == -9
    assert stoker.open_run(tmp_path).last("doomed").data.shape == (9, 9)
    (tmp_path / "media/.part-1234").touch()
    (own := tmp_path / "media/notes.png").touch()
    before = stored(tmp_path)
    with pytest.raises(stoker.ResumeError):
        train(tmp_path, config={"other": 1})
    assert stored(tmp_path) == before
    log = train(tmp_path, toys.on(after_batch=lambda *_: None))
    own.unlink()
    assert log.status["resume_check"] == "exact"
    assert stored(tmp_path) == stored(unbroken)


def _paths():
    return [str(launching.TESTS), os.environ.get("PYTHONPATH")]


def test_rows_that_an_error_held_back_arrive_with_their_media(tmp_path):
    seen = {}

    def note(loop, step, row):
        if step == 6 and not loop.log.status.get("resume_check") and "failed" not in seen:
            raise ConnectionError
        seen[step] = step and row["picture"].caption

    with pytest.raises(ConnectionError):
        train(tmp_path, toys.on(on_row=note), Checkpoint(after_epoch=True))
    seen["failed"] = True
    train(tmp_path, toys.on(on_row=note), Checkpoint(after_epoch=True))
    assert [seen[n] for n in range(1, 16)] == [f"step {n}" for n in range(1, 16)]


def test_no_row_is_committed_before_its_file(tmp_path, monkeypatch):
    write = media_files._write_file

    def refuse(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with stoker.watch(*_parts(), tmp_path, doctor=False) as run:
        monkeypatch.setattr(media_files, "_write_file", refuse)
        run.step(1.0)
        run.record({"picture": Image(torch.eye(5))})
        with pytest.warns(stoker.StokerWarning, match="No space"):
            run.log._writer.commit(wait=False)
        assert "picture" not in stoker.open_run(tmp_path).keys()  # noqa: SIM118
        assert run.log.media("picture")[0][1].data[0, 0] == 255
        monkeypatch.setattr(media_files, "_write_file", write)
    assert stoker.open_run(tmp_path).last("picture").data[0, 0] == 255


def _parts():
    model = toys.network()
    return model, torch.optim.SGD(model.parameters())


def test_watch_cuts_back_and_a_replaced_value_leaves_no_file(tmp_path):
    parts, shade = _parts(), lambda n: Image(np.full((5, 5), n, np.uint8))
    with stoker.watch(*parts, tmp_path, doctor=False) as run:
        for step in range(1, 5):
            run.step(1.0)
            run.record({"a": shade(step + 100)})
            run.flush()
            run.record({"a": shade(step)})
        with pytest.raises(TypeError, match=r"run\.record"):
            run.step(1.0, {"a": shade(0)})
    assert len(stored(tmp_path)[1]) == 4
    with stoker.watch(*parts, tmp_path, doctor=False, start_step=2) as run:
        assert run.log.current_row["a"] == shade(2)
    assert stoker.open_run(tmp_path).media("a") == [(1, shade(1)), (2, shade(2))]
    assert len(stored(tmp_path)[1]) == 2


@pytest.mark.parametrize("micro_batch_size", [None, 4])
def test_a_diagnostic_s_leaf_is_logged_each_step_and_once_a_validation(micro_batch_size):
    algorithm = toys.descent(evaluator=Showing(3), micro_batch_size=micro_batch_size)
    log = stoker.fit(algorithm, toys.loader(), toys.loader(), epochs=1, progress=False)
    shown = [Image(x[:micro_batch_size], value_range=(-4, 4)) for x, _ in toys.loader()]
    assert log.media("batch/view/inputs") == list(enumerate(shown, 1))
    assert log.media("valid/view/inputs") == [(5, shown[0])]
    aggregator = stoker.Aggregator()
    for image in shown:
        aggregator.update({"view": {"inputs": image, "n": 2}})
    assert aggregator.data == stoker.Diagnostic({"view": {"inputs": shown[0], "n": 2}})


def test_two_ranks_store_the_main_one_s_media_and_both_read_theirs(tmp_path):
    (script := tmp_path / "script.py").write_text("""
import os, toys, stoker
from media.painting import Showing, train
for epochs in (1, 2):
    algorithm = toys.descent(evaluator=Showing(3))
    log = train("run", epochs=epochs, algorithm=algorithm, valid=toys.loader())
    assert len([x.data for _, x in log.media("batch/view/inputs")]) == 5 * epochs
assert log.last("valid/view/inputs") == stoker.open_run("run").media("batch/view/inputs")[0][1]
""")
    launching.run(tmp_path, 2, script)
    run, (rows, files) = stoker.open_run(tmp_path / "run"), stored(tmp_path / "run")
    halves = [Image(x[:4], value_range=(-4, 4)).data.tolist() for x, _ in toys.loader()]
    assert [x.data.tolist() for _, x in run.media("batch/view/inputs")] == 2 * halves
    assert all(name in str(rows) for name in files)


def test_an_address_gets_the_files_before_the_history_and_gives_them_back(
    unbroken, tmp_path, monkeypatch
):
    address, store = f"memory://{tmp_path.name}/run", fsspec.filesystem("memory")
    pipe, orders = type(store).pipe_file, []

    def checked(self, path, data, **options):
        if path.endswith("history.db"):
            (tmp_path / "history.db").write_bytes(data)
            names = {x[-38:-2] for *_, x in stored(tmp_path)[0] if str(x).endswith('.png"}')}
            orders.append(all(store.exists(f"{address}/media/{name}") for name in names))
        pipe(self, path, data, **options)

    monkeypatch.setattr(type(store), "pipe_file", checked)
    log = train(address, epochs=2)
    store.pipe_file(f"{address}/media/{'0' * 32}.png", b"left by a killed run")
    shutil.rmtree(log.run_dir.parent)
    log = train(address)
    assert (
        contents(stoker.open_run(address)) == contents(log) == contents(stoker.open_run(unbroken))
    )
    assert {Path(x).name for x in store.ls(f"{address}/media", False)} == set(stored(unbroken)[1])
    assert set(orders) == {True}


def test_a_rescue_takes_the_files_that_are_left(unbroken, tmp_path):
    def lose(loop, batch):
        if loop.progress.step == 7:
            (tmp_path / "run/history.db").unlink()

    with pytest.raises(stoker.RunFolderError) as error:
        train(tmp_path / "run", toys.on(after_batch=lose))
    rescued = contents(stoker.open_run(rescue_folder(error.value)))["picture"]
    assert rescued[:7] == contents(stoker.open_run(unbroken))["picture"][:7]


def test_an_export_brings_its_files_and_damage_is_named(unbroken, tmp_path):
    run = stoker.open_run(shutil.copytree(unbroken, tmp_path / "run"))
    run.to_csv(tmp_path / "table.csv")
    last = list(csv.DictReader((tmp_path / "table.csv").read_text().splitlines()))[-1]
    assert (tmp_path / last["picture"]).read_bytes() == run.last("picture").to_bytes()
    (run.run_dir / last["picture"]).write_bytes(b"other")
    (run.run_dir / last["matrix"]).unlink()
    for key, words in (("picture", "is damaged"), ("matrix", "copied with its history")):
        with pytest.raises(stoker.RunFolderError, match=words):
            run.last(key).to_bytes()
    with pytest.warns(stoker.StokerWarning, match="2 media files"):
        run.to_csv(tmp_path / "table.csv")
    assert "Checkpoints" in CliRunner().invoke(app, ["show", str(run.run_dir)]).output


def test_a_matrix_metric_is_one_matrix_and_all_kinds_reach_tensorboard(tmp_path, capsys):
    algorithm, key = toys.descent(), "valid/metric/confusion"
    validation = Validation(toys.loader(), metrics={"confusion": MulticlassConfusionMatrix(3)})
    log = train(tmp_path, TensorBoard(), validation, algorithm=algorithm, progress=True)
    inputs, targets = toys.dataset().tensors
    expected = np.zeros((3, 3))
    np.add.at(expected, (targets, algorithm.model.eval()(inputs).argmax(1)), 1)
    assert [step for step, _ in log.media(key)] == [5, 10, 15]
    assert stoker.open_run(tmp_path).media(key)[-1][1] == Matrix(expected)
    assert log.series(f"{key}/1/2").values[-1] == expected[1, 2]
    shown = [CliRunner().invoke(app, [x, str(tmp_path)]).output for x in ("show", "ls", "compare")]
    printed = capsys.readouterr().out
    assert not any("confusion/" in x for x in (*shown, printed, log._repr_html_()))
    assert "Matrix 3x3" in printed
    assert "1 " + " ".join(f"{x:.0f}" for x in expected[1]) in " ".join(shown[0].split())
    assert f"{key}/1/2" in CliRunner().invoke(app, ["show", "--json", str(tmp_path)]).output

    events = EventAccumulator(str(tmp_path / "tensorboard"), {"images": 0}).Reload()
    assert set(events.Tags()["images"]) == {"picture", "same", "matrix", key}
    assert not any("confusion" in tag for tag in events.Tags()["scalars"])
    pictures = [(each.step, each.encoded_image_string) for each in events.Images("picture")]
    assert pictures == [(step, image.to_bytes()) for step, image in log.media("picture")]
    assert events.Audio("sound")[-1].encoded_audio_string == log.last("sound").to_bytes()
    assert events.Histograms("grads/0.weight/histogram")[-1].histogram_value.num == 72
    assert events.Tensors("table")[-1].tensor_proto.string_val[-1].startswith(b"&lt;b&gt;&#42;")


def test_a_run_that_has_lost_its_files_still_resumes_with_tensorboard(tmp_path):
    def fail(loop, _):
        assert loop.progress.step != 5

    with pytest.raises(AssertionError):
        train(tmp_path, TensorBoard(), toys.on(after_batch=fail))
    shutil.rmtree(tmp_path / "media")
    with pytest.warns(stoker.StokerWarning, match="TensorBoard does not get"):
        log = train(tmp_path, TensorBoard(), toys.on(), epochs=2)
    assert log.status["state"] == "finished"


def test_the_first_release_opens_a_run_with_media(unbroken):
    code = """
import stoker, sys
run = stoker.open_run(sys.argv[1])
print(hasattr(run, "media"), len(run.series("picture").steps), run.last("picture"))
"""
    environment = releases.environment_for(releases.source_of("0.1.0"))
    output = subprocess.check_output([sys.executable, "-c", code, unbroken], env=environment)
    assert output.startswith(b'False 15 {"$media":"image","caption":"step 15"')


def test_a_fork_gets_the_files_up_to_its_step_and_a_new_key_s(unbroken, tmp_path, monkeypatch):
    before = stored(unbroken)
    train(tmp_path / "same", fork=(unbroken, 6))
    assert stored(tmp_path / "same") == stored(unbroken) == before
    paint = painting.Paint.do

    def paint_more(self, *args):
        paint(self, *args)
        step = self.main_loop.progress.step
        self.main_loop.log.current_row["new"] = Image(np.full((5, 5), step, np.uint8))

    monkeypatch.setattr(painting.Paint, "do", paint_more)
    log = train(tmp_path / "more", fork=(unbroken, 6), steps=7)
    assert all(image.data[0, 0] == step for step, image in log.media("new"))
    rows, files = stored(tmp_path / "more")
    assert all(name in str(rows) for name in files)


def test_a_rollback_takes_its_files_with_it(unbroken, tmp_path):
    back = GoBack(4, 10, in_memory=False)
    train(tmp_path, back)
    assert len(back.notes.seen) == 2
    assert stored(tmp_path) == stored(unbroken)
