import sqlite3
from contextlib import closing

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from stoker import GradientDescent, Pipeline, fit
from stoker._run.catalog import reading
from stoker._viewer.api import layers_answer
from stoker.evaluation import Regression
from stoker.extensions import ActivationMonitor, GradientMonitor


class PlainRelu(nn.Linear):
    def forward(self, inputs):
        return super().forward(inputs.relu())


def train_dead(folder, *rest):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 32), *rest)
    nn.init.constant_(model[0].bias, -50)
    algorithm = GradientDescent(Pipeline(model, Regression()), torch.optim.SGD(model.parameters()))
    data = DataLoader(TensorDataset(torch.randn(256, 4), torch.randn(256, 1)), 128)
    monitors = [ActivationMonitor(), GradientMonitor()]
    log = fit(algorithm, data, epochs=1, run_dir=folder, extensions=monitors, progress=False)
    assert ("dead-units", "0") in [(finding.code, finding.where) for finding in log.findings]


def rows(folder, key):
    with reading(folder) as reader:
        answer = layers_answer(reader, key)
    return list(zip(answer["layers"], answer["types"], answer["cells"], strict=True))


@pytest.mark.filterwarnings("ignore::stoker.StokerWarning")
def test_the_layer_that_the_doctor_calls_dead_is_never_drawn_as_alive(tmp_path):
    train_dead(module := tmp_path / "module", nn.ReLU(), nn.Linear(32, 1))
    assert rows(module, "activations/dead") == [
        ("0", "Linear → ReLU", [1]),
        ("1", "ReLU", [1]),
        ("2", "Linear", [0]),
    ]
    assert rows(module, "grads/norm")[0] == ("0.weight", "Linear", [0])

    # The first release recorded no types.
    with closing(sqlite3.connect(module / "history.db")) as connection, connection:
        connection.execute("DELETE FROM run WHERE name = 'modules'")
    assert rows(module, "activations/dead")[:2] == [("0", "→ 1", [1]), ("1", "", [1])]

    train_dead(function := tmp_path / "function", PlainRelu(32, 1))
    assert rows(function, "activations/dead")[0] == ("0", "Linear", [None])
