import functools

import pytest
import torch
from safetensors.torch import load_file
from speed.small_runs import (
    assert_same,
    batches,
    by_hand,
    convolutions,
    descent,
    history,
    images,
    loader,
    mlp,
    state_of,
)
from torch import nn, optim

from stoker import NonFiniteError, StokerWarning, fit
from stoker.evaluation import Classification, LanguageModeling
from stoker.extensions import Schedule

quietly = functools.partial(fit, progress=False, doctor=False)


def test_each_shape_compiles_once_and_names_stay_plain(graphs, tmp_path):
    model, evaluator = mlp(nn.BatchNorm1d(8)), Classification(3)
    algorithm = descent(model, evaluator=evaluator, compile=True)
    smoothing = Schedule(evaluator, "label_smoothing", lambda step: step / 100)
    data = batches(8, 8, 8, 5)
    fit(algorithm, data, data[:2], epochs=4, extensions=[smoothing], run_dir=tmp_path)
    assert len(graphs) == 3  # two sizes in training, one in validation
    newest = max((tmp_path / "checkpoints").glob("step-*"))
    mlp(nn.BatchNorm1d(8)).load_state_dict(load_file(newest / "model.safetensors"))
    assert algorithm.model is model


def test_accumulated_batches_share_one_graph(graphs):
    data, plain, model = batches(8, 8, 8, 8), mlp(), mlp()
    joined = [tuple(map(torch.cat, zip(*data[n : n + 2], strict=True))) for n in (0, 2)]
    by_hand(plain, optim.AdamW(plain.parameters(), 0.01), joined)
    quietly(descent(model, compile=True, accumulate=2), data, epochs=1)
    torch.testing.assert_close(model.state_dict(), plain.state_dict())
    assert len(graphs) == 1


def test_compiled_steps_are_the_plain_ones_and_can_be_undone(graphs):
    data, plain, model = batches(8, 8), mlp(nn.BatchNorm1d(8)), mlp(nn.BatchNorm1d(8))
    by_hand(plain, optim.AdamW(plain.parameters(), 0.01), data)
    algorithm = descent(model, compile=True)
    quietly(algorithm, data, epochs=1)
    with pytest.raises(NonFiniteError):
        algorithm.process_batch((data[0][0] * torch.nan, data[0][1]))
    assert_same(model.state_dict(), plain.state_dict())
    assert len(graphs) == 1


def test_varying_lengths_compile_twice_in_all(graphs):
    model = nn.Sequential(nn.Embedding(7, 5), nn.Linear(5, 7))
    texts = [torch.randint(7, (4, length)) for length in range(8, 20)]
    data = [{"input_ids": text, "labels": text} for text in texts]
    with pytest.warns(StokerWarning, match="vary in shape"):
        quietly(descent(model, evaluator=LanguageModeling(), compile=True), data, epochs=2)
    assert len(graphs) == 2


def test_tuning_a_compiled_model_compiles_once_for_each_layout(graphs, speed_up):
    algorithm = descent(convolutions(), compile=True, tune=True)
    quietly(algorithm, images(8, 8, 8), epochs=2)
    assert algorithm._tuner.chosen == ["channels_last", "fused optimizer"]
    assert len(graphs) == 2


@pytest.mark.slow
def test_a_resume_is_exact_with_inductor_fp16_and_tuning(tmp_path, speed_up):
    def train(folder, steps):
        torch.compiler.reset()  # as in a new process
        algorithm = descent(mlp(nn.Dropout(0.2)), compile=True, precision="fp16", tune=True)
        log = quietly(algorithm, loader(batches(24)[0]), steps=steps, run_dir=tmp_path / folder)
        return (
            state_of(algorithm),
            history(log)["batch/loss"],
            algorithm._own_updater.scaler.state_dict(),
        )

    train("cut", 4)
    assert_same(train("cut", 8), train("whole", 8))
