"""Small models and data, and what the tests of this folder do with them."""

import copy

import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

from stoker import GradientDescent, Pipeline
from stoker.evaluation import Classification


def mlp(*middle):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 8), *middle, nn.Tanh(), nn.Linear(8, 3))


def convolutions(*middle):
    torch.manual_seed(0)
    layers = [nn.Conv2d(2, 4, 3), *middle, nn.Tanh(), nn.Conv2d(4, 4, 3)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(16, 3))


def batches(*sizes, shape=(6,)):
    generator = torch.Generator().manual_seed(1)
    return [
        (torch.randn(n, *shape, generator=generator), torch.randint(3, (n,), generator=generator))
        for n in sizes
    ]


def images(*sizes):
    return batches(*sizes, shape=(2, 6, 6))


def loader(batch, size=8):
    return DataLoader(TensorDataset(*batch), size, shuffle=True)


def descent(model, optimizer=None, evaluator=None, device="cpu", **options):
    optimizer = optimizer or torch.optim.AdamW(model.parameters(), lr=0.01)
    pipeline = Pipeline(model, evaluator or Classification(3))
    return GradientDescent(pipeline, optimizer, device=device, **options)


def by_hand(model, optimizer, data):
    for inputs, targets in data:
        optimizer.zero_grad()
        functional.cross_entropy(model(inputs), targets).backward()
        optimizer.step()
    return model


def state_of(algorithm):
    return copy.deepcopy((algorithm.model.state_dict(), algorithm.optimizer.state_dict()["state"]))


def assert_same(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0, equal_nan=True)


def history(log):
    return {
        k: torch.tensor(log.series(k).values) for k in sorted(log.keys()) if k.startswith(_TRAINING)
    }


_TRAINING = ("batch/", "train/", "valid/")
