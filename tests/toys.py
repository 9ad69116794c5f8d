"""Small models, data and extensions that many tests share."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from stoker import Algorithm, GradientDescent, Pipeline
from stoker.evaluation import Classification
from stoker.extensions import SimpleExtension, TrainingExtension

HAS_TORCHSCRIPT = hasattr(torch.jit, "script")


def require_torchscript():
    import pytest  # Scripts that tests start import this file too, and need no pytest.

    if not HAS_TORCHSCRIPT:
        pytest.skip("this torch has no TorchScript")


def scripted(module):
    require_torchscript()
    return torch.jit.script(module)


def dataset(examples=40, seed=0):
    generator = torch.Generator().manual_seed(seed)
    inputs = torch.randn(examples, 6, generator=generator)
    return TensorDataset(inputs, inputs[:, :3].argmax(1))


def loader(examples=40, batch_size=8, **options):
    return DataLoader(dataset(examples), batch_size, **options)


def network(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(
        nn.Linear(6, 12), nn.BatchNorm1d(12), nn.ReLU(), nn.Dropout(0.2), nn.Linear(12, 3)
    )


def descent(model=None, evaluator=None, **options):
    model = network() if model is None else model
    pipeline = Pipeline(model, evaluator or Classification(3))
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    return GradientDescent(pipeline, optimizer, device="cpu", **options)


def weights(model):
    return {name: value.clone() for name, value in model.state_dict().items()}


def same_weights(first, second):
    first, second = (m.state_dict() if isinstance(m, nn.Module) else m for m in (first, second))
    return first.keys() == second.keys() and all(torch.equal(first[k], second[k]) for k in first)


def points(log, key):
    return dict(zip(*(part.tolist() for part in log.series(key)), strict=True))


class Echo(Algorithm):
    """Its loss is the batch's mean, and its one weight counts the steps."""

    def __init__(self):
        self.model = nn.Linear(1, 1, bias=False).requires_grad_(False)
        self.model.weight.zero_()

    def process_batch(self, batch):
        self.model.weight += 1
        return self.evaluate_batch(batch)

    def evaluate_batch(self, batch):
        return batch.mean(), {}, None


def ones(batches):
    return [torch.ones(2)] * batches


class Script(SimpleExtension):
    """Logs the given scores as `score/loss`, one each time it fires."""

    stage = "measure"

    def __init__(self, scores, **triggers):
        super().__init__(**(triggers or {"after_epoch": True}))
        self.scores = iter(scores)

    def do(self, which_callback, *args):
        self.main_loop.log.current_row["score/loss"] = next(self.scores)


def on(**callbacks):
    """An extension from functions of `(loop, *args)`."""
    methods = {
        name: lambda self, *args, call=call: call(self.main_loop, *args)
        for name, call in callbacks.items()
    }
    return type("On", (TrainingExtension,), methods)()
