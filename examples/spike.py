"""A loss spike, the examples to blame, and a fork with a lower rate from just before it."""

import fashion_data
import options
import torch
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset

from stoker import GradientDescent, Pipeline, make_loop, replay, seed_everything
from stoker.evaluation import Classification
from stoker.extensions import ExampleMonitor

args = options.parse("spike")
size = 6_400 if args.quick else 32_000
images, labels = fashion_data.load("train")
corrupt = [size // 2 + n for n in (3, 14, 15)]
images[corrupt] *= 255  # The planted fault: these were never scaled to [0, 1].
labels[corrupt] = (labels[corrupt] + 1) % 10
fashion = TensorDataset(images, labels)


def build(name, lr, fork=None):
    seed_everything(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))
    optimizer = torch.optim.SGD(model.parameters(), lr, momentum=0.9)
    return make_loop(
        GradientDescent(Pipeline(model, Classification(10)), optimizer),
        DataLoader(Subset(fashion, range(size)), 64),
        DataLoader(Subset(fashion, range(58_000, 60_000)), 500),
        extensions=[ExampleMonitor()],
        config={"lr": lr},
        run_dir=args.run_dir / name,
        fork=fork,
    )


# The doctor's finding gives the spike's step and the examples to blame.
parent = build("parent", lr=0.1).run(epochs=1)
spike = next(found for found in parent.findings if found.code == "loss-spike")
print("The hardest examples:", sorted(parent.hardest_examples(3).indices.tolist()))

# The step again, with the model as it was then. This is the place for a breakpoint.
inputs, _ = replay(build("parent", lr=0.1), spike.step)
print(f"The brightest pixel of step {spike.step}: {inputs.max():.0f}")

child = build("lower-rate", lr=0.01, fork=(parent.run_dir, spike.step - 1)).run(epochs=1)
before, after = (log.last("valid/metric/accuracy") for log in (parent, child))
print(f"Validation accuracy: {before:.1%} after the spike, and {after:.1%} in the fork")
print(f"To see both runs on one page: stoker view {args.run_dir}")
