"""What the resume's checks cost: python -m benchmarks.resume_cost

A share is the time spent in the checks, over the rest of a step's or a save's. Exits with 1 at 1%
of a step or 10% of a save.
"""

import contextlib
import sys
import tempfile
import time
from unittest import mock

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import stoker
from benchmarks.speed.workloads import WORKLOADS
from stoker._checkpoint.checkpointer import Checkpointer
from stoker._checkpoint.finite import FiniteCheck
from stoker._resume.auditor import Auditor
from stoker._resume.hidden_state import HiddenState
from stoker._resume.resumer import Resumer
from stoker.evaluation import Classification
from stoker.extensions import Checkpoint

PER_STEP = [(Resumer, name) for name in ("note_batch", "note_row", "after_flush")]
PER_STEP.append((HiddenState, "begin_epoch"))
PER_SAVE = [(Auditor, "state_dict"), (FiniteCheck, "require")]


class Block(nn.Linear):
    def forward(self, inputs):
        return inputs + super().forward(inputs).tanh() / 100


def many_tensors():
    model = nn.Sequential(*(Block(32, 32) for _ in range(1500)))
    data = TensorDataset(torch.randn(640, 32), torch.randint(10, (640,)))
    return model, DataLoader(data, 32, shuffle=True), 32


def fashion_mlp():
    job = WORKLOADS["mlp"].build(1.0, None, "cpu")
    return job.model, job.data, 10


def train(build, extension, **limits):
    stoker.seed_everything(0)
    model, loader, categories = build()
    optimizer = torch.optim.Adam(model.parameters())
    descent = stoker.GradientDescent(stoker.Pipeline(model, Classification(categories)), optimizer)
    with tempfile.TemporaryDirectory() as folder:
        loop = stoker.MainLoop(descent, loader, [extension], run_dir=folder)
        loop.run(**limits)
    return loop.profile


@contextlib.contextmanager
def timing(methods):
    """Gives a list, which gets the seconds of each call of these methods."""
    seconds = []

    def timed(function):
        def call(*args, **options):
            started = time.perf_counter()
            result = function(*args, **options)
            seconds.append(time.perf_counter() - started)
            return result

        return call

    with contextlib.ExitStack() as stack:
        for owner, name in methods:
            stack.enter_context(mock.patch.object(owner, name, timed(getattr(owner, name))))
        yield seconds


def step_share(build):
    with timing(PER_STEP) as checks:
        profile = train(build, Checkpoint(), epochs=3)
    return sum(checks) / (profile["training"] + profile["read_data"]), profile["initialization"]


def save_share(build, steps):
    with timing(PER_SAVE) as checks, timing([(Checkpointer, "save")]) as saves:
        train(build, Checkpoint(keep=1, every_n_batches=1), steps=steps)
    rest = sum(saves) - sum(checks)
    return sum(checks) / rest, rest / len(saves)


def main():
    missed = False
    for build, saves in ((fashion_mlp, 200), (many_tensors, 20)):
        (step, start), (save, seconds) = step_share(build), save_share(build, saves)
        print(
            f"{build.__name__:13} {step:6.2%} of a step, {save:6.1%} of a save of "
            f"{1000 * seconds:.0f} ms; the run starts in {start:.2f} s"
        )
        missed |= step >= 0.01 or save >= 0.1
    return missed


if __name__ == "__main__":
    sys.exit(main())
