import logging

import pytest
import torch
from torch import nn

from stoker import create_model, model_str


def test_table_with_tied_and_frozen_weights():
    model = nn.Sequential(nn.Embedding(100, 30), nn.Linear(30, 100))
    model[1].weight = model[0].weight
    model[1].bias.requires_grad_(False)
    assert model_str(model).splitlines() == [
        "Parameter  Shape     Count",
        "--------------------------",
        "0.weight   100 x 30  3,000",
        "1.weight   100 x 30      -  tied to 0.weight",
        "1.bias     100         100  frozen",
        "--------------------------",
        "Total                3,100",
        "Trainable            3,000  96.8%",
    ]


def test_lazy_modules_count_once_they_have_run():
    model = nn.LazyLinear(3)
    assert "without 2 lazy" in model_str(model)
    model(torch.zeros(1, 4))
    assert model_str(model).splitlines()[-1].split() == ["Trainable", "15", "100.0%"]


def test_no_parameters():
    assert model_str(nn.ReLU()).splitlines()[-1].split() == ["Trainable", "0"]


def test_a_small_share_is_not_shown_as_nothing():
    model = nn.Linear(10**9, 1, device="meta")
    model.weight.requires_grad_(False)
    assert model_str(model).endswith("1  <0.1%")


def test_names_cannot_steer_a_terminal():
    table = model_str(nn.ParameterDict({"a\x1b[2J": nn.Parameter(torch.tensor(1.0))}))
    assert table.splitlines()[2].split() == ["a\\x1b[2J", "scalar", "1"]


def test_create_model_builds_and_logs(caplog):
    with caplog.at_level(logging.INFO, logger="stoker"):
        model = create_model(nn.Linear, name="100% head", in_features=3, out_features=2)
    assert model.weight.shape == (2, 3)
    assert caplog.messages[-1].startswith(f"100% head on {model.weight.device.type}")
    assert model_str(model) in caplog.messages[-1]


@pytest.mark.gpu
def test_create_model_uses_the_gpu():
    assert create_model(nn.LazyLinear, "head", out_features=2).weight.is_cuda


def test_bad_input():
    with pytest.raises(TypeError, match="instance of ReLU"):
        create_model(nn.ReLU(), "net")
    with pytest.raises(TypeError, match="gave a dict"):
        create_model(dict, "net")
    with pytest.raises(TypeError, match="nn.Module"):
        model_str(nn.ReLU)
