import functools
import gc
import gzip
import importlib.util
import os
import signal
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch
import toys
from processes import launching
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from examples import fashion_data
from stoker import Pipeline, open_run
from stoker._loop.recorder import Recorder

EXAMPLES = Path(__file__).parents[2] / "examples"
HAS_FASHION = Path(os.environ.get("FASHION_MNIST", fashion_data.DEBIAN_FOLDER)).is_dir()
needs_fashion = pytest.mark.skipif(
    not HAS_FASHION and not os.environ.get("CI"), reason="needs Fashion-MNIST"
)


@pytest.fixture
def run(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setattr(gzip, "decompress", functools.cache(gzip.decompress))  # For Fashion-MNIST.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs ignore it
    scripts = []

    def run(name, folder):
        monkeypatch.setattr(sys, "argv", [name, "--quick", "--run-dir", str(folder)])
        spec = importlib.util.spec_from_file_location("example", EXAMPLES / f"{name}.py")
        scripts.append(script := importlib.util.module_from_spec(spec))
        monkeypatch.setitem(sys.modules, "example", script)
        spec.loader.exec_module(script)
        return vars(script)

    yield run
    signal.signal(signal.SIGINT, before)
    # Their models and data would stay in memory, and slow every later fork of a loader's worker.
    for script in scripts:
        vars(script).clear()
    gc.collect()


def interrupt_at(patch, owner, method, call):
    """A real Ctrl-C, as the method is called for the `call`th time."""
    original, calls = getattr(owner, method), []

    def counted(*args, **kwargs):
        calls.append(None)
        if len(calls) == call:
            signal.raise_signal(signal.SIGINT)
        return original(*args, **kwargs)

    patch.setattr(owner, method, counted)


def runs_in(folder):
    return {
        file.parent.relative_to(folder): open_run(file.parent)
        for file in folder.rglob("history.db")
    }


def faults(log):
    return [finding for finding in log.findings if finding.severity != "note"]


@pytest.mark.parametrize(
    ("name", "step", "says"),
    [
        pytest.param("fashion_cnn", 8, "Test accuracy", marks=[needs_fashion, pytest.mark.slow]),
        pytest.param("mean_teacher", 14, "of the teacher", marks=needs_fashion),
        pytest.param("autoencoders", 6, "Test ELBO", marks=needs_fashion),
        pytest.param("gan", 6, "distance", marks=needs_fashion),
        pytest.param("diffusion", 6, "To see the samples", marks=[needs_fashion, pytest.mark.slow]),
        pytest.param("lora", 3, "sample: A class definition", marks=pytest.mark.slow),
        pytest.param("t5", 3, "Exact match", marks=pytest.mark.slow),
        ("sweep", 50, "Best validation error"),
        ("broken_model", 50, "Mended: 0 findings"),
    ],
)
def test_an_example_runs_without_alarm_and_resumes_exactly(name, step, says, run, tmp_path, capsys):
    run(name, tmp_path / "whole")
    assert says in capsys.readouterr().out
    with pytest.MonkeyPatch.context() as patch:
        interrupt_at(patch, Recorder, "add", step)
        with pytest.raises(KeyboardInterrupt):
            run(name, tmp_path / "broken")
    run(name, tmp_path / "broken")

    whole, resumed = runs_in(tmp_path / "whole"), runs_in(tmp_path / "broken")
    assert whole.keys() == resumed.keys() != set()
    for folder, log in whole.items():
        pair = (log, resumed[folder])
        assert faults(log) == faults(pair[1]) == []
        assert pair[1].status.get("resume_check", "exact") == "exact"
        pd.testing.assert_frame_equal(
            *(one.to_pandas().filter(regex="^(?!time/)") for one in pair), check_exact=True
        )
        newest = (max(one.run_dir.glob("checkpoints/step-*/model.safetensors")) for one in pair)
        assert toys.same_weights(*map(load_file, newest))
    if name == "fashion_cnn":
        confusion = log.last("valid/metric/confusion")
        accuracy = confusion.data.trace() / confusion.data.sum()
        assert accuracy == pytest.approx(log.last("valid/metric/accuracy"))
    if name == "lora":
        files = (tmp_path / "whole").rglob("step-*/*")
        assert 1e6 < sum(file.stat().st_size for file in files) < 5e6
    if name == "autoencoders":
        records = pd.read_hdf(tmp_path / "whole" / "records.h5", "fashion/vae/CostRecord")
        assert len(records) == 2


def test_the_doctor_names_the_three_planted_bugs(run, tmp_path, capsys):
    run("broken_model", tmp_path)
    output = capsys.readouterr().out
    assert all(
        c in output for c in ("unregistered-parameter", "double-activation", "not-optimized")
    )


@needs_fashion
def test_the_spike_is_blamed_on_the_planted_images_and_forked(run, tmp_path, capsys):
    script = run("spike", tmp_path)
    assert all(str(index) in script["spike"].message for index in script["corrupt"])
    assert "The brightest pixel of step 51: 255" in capsys.readouterr().out
    parent, child = (open_run(tmp_path / name) for name in ("parent", "lower-rate"))
    losses = [log.series("batch/loss").values for log in (parent, child)]
    assert (losses[0] == losses[1]).tolist() == [True] * 51 + [False] * 49
    assert child.series("batch/lr").values.tolist() == [0.1] * 50 + [0.01] * 50


def test_the_hand_written_loop_resumes_and_reaches_tensorboard(run, tmp_path):
    whole = run("own_loop", tmp_path / "whole")["model"]
    with pytest.MonkeyPatch.context() as patch:
        interrupt_at(patch, Pipeline, "forward", 80)
        with pytest.raises(KeyboardInterrupt):
            run("own_loop", tmp_path / "broken")
    assert toys.same_weights(whole, run("own_loop", tmp_path / "broken")["model"])
    events = EventAccumulator(str(tmp_path / "broken")).Reload()
    assert [event.step for event in events.Scalars("metric/accuracy")] == [1, 2]


@pytest.mark.slow
@needs_fashion
def test_the_gan_runs_under_torchrun_without_alarm(tmp_path):
    launching.run(tmp_path, 2, EXAMPLES / "gan.py", "--quick", "--run-dir", tmp_path / "run")
    log = open_run(tmp_path / "run")
    assert (log.status["state"], log.status["iterations_done"], faults(log)) == ("finished", 8, [])
    assert torch.tensor(log.series("distance").values).diff().sum() < 0
