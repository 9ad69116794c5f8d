"""Data whose examples say which they are, and a hand-written account of their losses."""

import collections
import sys

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset, Subset

from stoker import GradientDescent, NonFiniteError, Pipeline, fit, shard_model
from stoker.evaluation import Classification, Regression
from stoker.extensions import Checkpoint, ExampleMonitor, TrainingExtension


class Numbered(Dataset):
    """The last feature is the example's index, in thousandths."""

    def __init__(self, size=60, first=0):
        generator = torch.Generator().manual_seed(first)
        self.inputs = torch.randn(size, 5, generator=generator)
        self.inputs[:, -1] = torch.arange(first, first + size) / 1000
        self.targets = self.inputs[:, :3].argmax(1)

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        return self.inputs[index], self.targets[index]


class Witnessed(nn.Linear):
    """Notes each training pass's losses under the indices that its inputs carry."""

    def __init__(self, data):
        torch.manual_seed(0)
        super().__init__(5, 3)
        WITNESSED.clear()
        TARGETS[:] = data.targets.tolist()

    def forward(self, inputs):
        logits = super().forward(inputs)
        indices = (inputs[:, -1] * 1000).round().long().tolist()
        targets = torch.tensor([TARGETS[index] for index in indices])
        losses = functional.cross_entropy(logits.detach().cpu(), targets, reduction="none")
        for index, loss in zip(indices, losses.tolist(), strict=True):
            WITNESSED[index].append(loss)
        return logits


WITNESSED, TARGETS = collections.defaultdict(list), []


def descent(model, evaluator=None, **options):
    pipeline = Pipeline(model, evaluator or Classification(3))
    return GradientDescent(pipeline, torch.optim.SGD(model.parameters(), 0.05), **options)


def monitored(algorithm, data, *extensions, epochs=2, doctor=False, **options):
    extensions = [ExampleMonitor(), *extensions]
    return fit(
        algorithm,
        data,
        epochs=epochs,
        extensions=extensions,
        doctor=doctor,
        progress=False,
        **options,
    )


def by_index(log):
    indices, losses = log.hardest_examples(10**6)
    assert (np.diff(losses) <= 0).all()
    return dict(zip(indices.tolist(), losses.tolist(), strict=True))


class Crash(TrainingExtension):
    """It ends the run as a kill does: nothing more is saved."""

    def __init__(self, step):
        self.step = step

    def before_batch(self, batch):
        if self.main_loop.progress.step == self.step:
            raise SystemError


def spiking(corrupt=(437, 441), value=300.0, size=640):
    """A regression on a `Subset`, in which batch 13 of 16 holds the corrupt examples."""
    data = Numbered(size)
    noise = torch.randn(size, 3, generator=torch.Generator().manual_seed(1))
    data.targets = data.inputs[:, :3] + noise / 2
    data.targets[list(corrupt)] = value
    torch.manual_seed(0)
    return nn.Linear(5, 3), Subset(data, range(size - 1, -1, -1)), data


def on_two_ranks(folder):
    results, data = {}, Numbered(61)  # The last batch leaves one rank with padding.

    def train(run_dir, *extensions, model=None):
        torch.manual_seed(0)
        loader = DataLoader(data, 6, True, generator=torch.Generator().manual_seed(0))
        algorithm = descent(model or nn.Linear(5, 3), accumulate=2)
        return monitored(algorithm, loader, *extensions, run_dir=f"{folder}/{run_dir}")

    results["whole"] = by_index(train("whole"))
    try:
        train("crashed", Checkpoint(every_n_batches=4), Crash(9))
    except SystemError:
        results["resumed"] = by_index(train("crashed", Checkpoint(every_n_batches=4), Crash(-1)))
    try:
        monitored(descent(nn.Linear(5, 3)), DataLoader(data, 6), shard=False)
    except ValueError as error:
        results["refusal"] = str(error)
    model, subset, _ = spiking([433])
    log = fit(descent(model, Regression()), DataLoader(subset, 16), epochs=1, run_dir=f"{folder}/s")
    results["spike"] = [found.message for found in log.findings if found.code == "loss-spike"]
    model, subset, _ = spiking([433], float("nan"))
    try:
        fit(descent(model, Regression()), DataLoader(subset, 16), epochs=1)
    except NonFiniteError as error:
        results["nan"] = str(error)

    torch.manual_seed(0)
    results["sharded"] = by_index(train("sharded", model=shard_model(nn.Linear(5, 3))))
    torch.save(results, f"{folder}/rank-{torch.distributed.get_rank()}.pt")


if __name__ == "__main__":
    on_two_ranks(sys.argv[1])
