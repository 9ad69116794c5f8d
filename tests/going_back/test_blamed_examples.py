"""The examples that spike and NaN findings name, and the batches that they save."""

import math
import re

import pytest
import torch
from going_back.named_examples import Crash, descent, spiking
from safetensors.torch import load_file
from torch.utils.data import DataLoader, default_collate

from stoker import NonFiniteError, fit
from stoker._algorithms import step_losses
from stoker._loop import recorder
from stoker.evaluation import Regression
from stoker.extensions import Checkpoint, Doctor


def spike_of(algorithm, data, *extensions, **options):
    log = fit(algorithm, data, epochs=1, extensions=extensions, progress=False, **options)
    (message,) = [found.message for found in log.findings if found.code == "loss-spike"]
    return message


def regression(model, **options):
    return descent(model, Regression(), clip_norm=1.0, **options)


@pytest.mark.parametrize(("size", "options"), [(16, {}), (8, {"accumulate": 2})])
def test_a_spike_names_its_examples_and_saves_its_batch(tmp_path, size, options):
    model, subset, data = spiking()
    data.targets[441] = 200.0
    algorithm = regression(model, micro_batch_size=5, **options)
    message = spike_of(algorithm, DataLoader(subset, size), run_dir=tmp_path)
    assert "examples 10, 6 of the batch's 16" in message
    assert "the indices 437, 441 of the dataset (Numbered)" in message
    (file,) = (tmp_path / "spikes").iterdir()
    assert f"spikes/{file.name}" in message
    saved = load_file(file)
    assert saved["indices"].tolist() == list(range(447, 431, -1))
    assert saved["indices"][saved["losses"].argmax()] == 437
    inputs = saved["batch[0][0]" if options else "batch[0]"]
    assert torch.equal(inputs, data.inputs[saved["indices"][:size]])


def test_a_spike_that_never_comes_back_names_its_step_and_examples(tmp_path):
    model, subset, _ = spiking([1837], value=1e6, size=2560)
    log = fit(descent(model, Regression()), DataLoader(subset, 16), epochs=1, run_dir=tmp_path)
    assert log.last("batch/loss") > 100
    (found,) = [each for each in log.findings if each.code == "diverging"]
    assert found.step == (2559 - 1837) // 16 + 1
    assert "is index 1837 " in found.message
    assert 1837 in load_file(tmp_path / "spikes" / f"step-{found.step:08}.safetensors")["indices"]


def test_the_finding_depends_neither_on_flushes_nor_on_a_resume(tmp_path, monkeypatch):
    def message(folder, *extensions):
        model, subset, _ = spiking()
        loader = DataLoader(subset, 16)
        return spike_of(regression(model), loader, *extensions, run_dir=tmp_path / folder)

    monkeypatch.setattr(recorder, "_FLUSH_SECONDS", math.inf)
    late = message("late", doctor := Doctor())
    assert "437" in late
    assert not doctor.state_dict()["notes"]["suspects"]["kept"]
    monkeypatch.setattr(recorder, "_FLUSH_SECONDS", 0)
    with pytest.raises(SystemError):
        message("resumed", Checkpoint(every_n_batches=15), Crash(17))
    assert message("resumed", Checkpoint(every_n_batches=15), Crash(-1)) == late
    files = [next((tmp_path / name / "spikes").iterdir()) for name in ("late", "resumed")]
    assert files[0].read_bytes() == files[1].read_bytes()


def test_an_output_too_large_to_keep_is_made_again(monkeypatch):
    monkeypatch.setattr(step_losses, "_MAX_KEPT_BYTES", 0)
    model, subset, _ = spiking([437])
    assert "This is index 437 " in spike_of(regression(model), DataLoader(subset, 16))


def test_a_batch_that_is_bad_as_a_whole_blames_no_few():
    model, subset, _ = spiking(range(432, 448))
    message = spike_of(regression(model), DataLoader(subset, 16))
    assert "does not come from a few" in message
    assert "The batch has the indices 447, 446" in message


def reversing(samples):
    return default_collate(samples[::-1])


@pytest.mark.parametrize(
    ("loader", "words"),
    [
        (lambda data: DataLoader(data, 16, num_workers=1), "example 10 of.*This is index 437 "),
        (lambda data: list(DataLoader(data, 16)), "example 10 of.*not known.*without indices"),
        (lambda data: DataLoader(data, 16, collate_fn=reversing), "example 5 of.*not known.*reord"),
    ],
)
def test_indices_are_right_or_not_given(loader, words, tmp_path):
    model, subset, _ = spiking([437])
    assert re.search(words, spike_of(regression(model), loader(subset)))
    model, subset, _ = spiking([437], math.nan)
    with pytest.raises(NonFiniteError, match=words):
        fit(regression(model), loader(subset), epochs=1, run_dir=tmp_path, progress=False)
    saved = load_file(tmp_path / "nonfinite/step-00000013.safetensors")
    assert saved["indices"][10] == 437 if "437" in words else "indices" not in saved
