"""What the main loop really writes is what the commands and the page read."""

import pytest
import torch
from starlette.testclient import TestClient
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from stoker import GradientDescent, Pipeline, fit
from stoker._viewer.server import make_app
from stoker.evaluation import Classification
from stoker.extensions import GradientMonitor


def train(folder, rate, epochs):
    torch.manual_seed(0)
    inputs = torch.randn(64, 4)
    loader = DataLoader(TensorDataset(inputs, inputs.argmax(1)), batch_size=16)
    model = nn.Linear(4, 4)
    optimizer = torch.optim.SGD(model.parameters(), lr=rate)
    algorithm = GradientDescent(Pipeline(model, Classification(categories=4)), optimizer)
    options = {"run_dir": folder, "progress": False, "doctor": False, "config": {"seed": 0}}
    return fit(algorithm, loader, loader, epochs=epochs, extensions=[GradientMonitor()], **options)


def test_a_resumed_fit_in_the_commands_and_the_page(tmp_path, stoker):
    train("runs/slow", 0.01, epochs=1)
    train("runs/fast", 0.5, epochs=2)
    log = train("runs/fast", 0.5, epochs=3)
    losses = log.series("valid/loss").values.tolist()

    run = stoker("show", "fast", "--json").json
    assert (run["state"], run["epoch"], run["step"], run["progress"]) == ("finished", 3, 12, 1)
    assert [row["scores"]["valid/loss"] for row in run["epochs"]] == losses
    assert run["scores"]["valid/loss"]["best"] == min(losses)
    assert run["checkpoints"]["best"] == run["scores"]["valid/loss"]["best_step"]
    assert 0 < run["epochs"][0]["seconds"] < run["epochs"][2]["seconds"]
    assert run["time"]["training"] > 0
    assert run["time"]["extensions"]["valid"] > 0
    assert "resumed once" in stoker("show", "fast").out

    compared = stoker("compare", "runs", "--json").json
    assert compared["differing"] == ["optimizer.lr"]
    assert [one["settings"]["optimizer.lr"] for one in compared["runs"]] == [0.5, 0.01]
    assert run["settings"]["model.parameters"] == 20

    client = TestClient(make_app(tmp_path / "runs"), base_url="http://localhost")
    assert client.get("/data/run?run=fast").json()["resumes"] == [8]
    layers = client.get("/data/layers?run=fast&key=grads/norm").json()
    assert layers["layers"] == ["weight", "bias"]
    assert layers["cells"][1] == pytest.approx(log.series("grads/bias/norm").values)
    assert f"{min(losses):.4f}" in log._repr_html_()
