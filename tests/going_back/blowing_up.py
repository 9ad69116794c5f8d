"""A small regression whose targets are corrupt at chosen steps. An epoch has 20 steps."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset

import stoker
from stoker._log.history import reader_of
from stoker._reports.summary import details
from stoker.extensions import Recover

BATCH, STEPS = 8, 20


class Spoilt(Dataset):
    """`faults` maps a step to what is added to its targets."""

    def __init__(self, faults=()):
        generator = torch.Generator().manual_seed(0)
        self.x = torch.randn(BATCH * STEPS, 4, generator=generator)
        self.y = self.x[:, :1].sin() + 0.2 * torch.randn(len(self.x), 1, generator=generator)
        self.faults, self.epoch = dict(faults), 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        step = self.epoch * STEPS + index // BATCH + 1
        return self.x[index], self.y[index] + self.faults.get(step, 0)


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Dropout(0.1), nn.Linear(8, 1))


def squared_error(model, batch):
    return F.mse_loss(model(batch[0]), batch[1]), {}, None


def sgd(parameters):
    return torch.optim.SGD(parameters, 0.01, momentum=0.5)


def build(run_dir=None, faults=(), *extensions, recover=True, parts=None, workers=0, **options):
    """`parts(model)` gives arguments of `GradientDescent`, or a whole algorithm."""
    stoker.seed_everything(0)
    model = network()
    algorithm = parts(model) if parts else {}
    if isinstance(algorithm, dict):
        arguments = {"optimizer": sgd(model.parameters()), "device": "cpu"} | algorithm
        algorithm = stoker.GradientDescent(stoker.Pipeline(model, squared_error), **arguments)
    train = DataLoader(Spoilt(faults), BATCH, num_workers=workers)
    extensions = [*extensions, *([Recover()] if recover is True else [recover] if recover else [])]
    options = {"progress": False, "doctor": False} | options
    return stoker.make_loop(algorithm, train, extensions=extensions, run_dir=run_dir, **options)


def by_hand(steps, skipped=(), rate=lambda step, updates: 0.01):
    """A plain loop on the sound data, which leaves out the `skipped` steps."""
    model, step, updates = network(), 0, 0
    optimizer = sgd(model.parameters())
    while True:
        for batch in DataLoader(Spoilt(), BATCH):
            step += 1
            if step not in skipped:
                optimizer.param_groups[0]["lr"] = rate(step, updates)
                optimizer.zero_grad()
                squared_error(model, batch)[0].backward()
                optimizer.step()
                updates += 1
            if step == steps:
                return model


def recoveries(run):
    return reader_of(run).entry("recoveries", [])


def skipped_steps(run):
    return {
        n
        for r in recoveries(run)
        if r["skipped"]
        for n in range(r["skipped"][0], r["skipped"][1] + 1)
    }


def result(run_dir):
    """All that must not depend on the clock or on a kill."""
    run, model = stoker.open_run(run_dir), network()
    stoker.load_weights(model, run_dir)
    keys = [key for key in run.keys() if not key.startswith("time/")]  # noqa: SIM118
    return {
        "weights": [each.tolist() for each in model.parameters()],
        "findings": run.findings,
        "recoveries": recoveries(run),
        "abandoned": details(reader_of(run))["abandoned"],
        **{key: [part.tobytes() for part in run.series(key)] for key in keys},
    }
