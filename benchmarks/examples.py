"""Finding wrong labels, and what that costs: python -m benchmarks.examples

5% of 20,000 Fashion-MNIST labels are replaced by another class at random. An MLP or a small CNN
trains for five epochs. The score is the share of planted labels among the top-ranked 5%. cleanlab
ranks by its default, self-confidence, on five-fold out-of-sample probabilities of the same model
and training. It needs the `bench` extra. `--timing` measures the times instead.
"""

import argparse
import contextlib
import gc
import io
import statistics
import tempfile
import time
import tracemalloc
from pathlib import Path

import numpy as np
import torch
from cleanlab.rank import get_label_quality_scores
from sklearn.model_selection import StratifiedKFold
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset

from examples import fashion_data
from stoker import GradientDescent, Pipeline, fit
from stoker.evaluation import Classification
from stoker.extensions import ExampleMonitor

SHARE, EPOCHS, BATCH_SIZE, FOLDS = 0.05, 5, 128, 5


def planted(images, labels, size, seed):
    """A data set with wrong labels, and their indices."""
    generator = torch.Generator().manual_seed(seed)
    chosen = torch.randperm(len(images), generator=generator)[:size]
    wrong = torch.randperm(size, generator=generator)[: round(SHARE * size)]
    labels = labels[chosen]
    labels[wrong] = (labels[wrong] + torch.randint(1, 10, wrong.shape, generator=generator)) % 10
    return TensorDataset(images[chosen].flatten(1), labels), wrong.numpy()


def mlp():
    return nn.Sequential(nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 10))


def cnn():
    layers = [nn.Unflatten(1, (1, 28, 28))]
    for inputs, outputs in ((1, 8), (8, 16)):
        convolution = nn.Conv2d(inputs, outputs, 3, padding=1)
        layers += [convolution, nn.MaxPool2d(2), nn.BatchNorm2d(outputs), nn.ReLU()]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(16 * 7 * 7, 10))


def train(make, data, seed, *extensions, epochs=EPOCHS, run_dir=None):
    torch.manual_seed(seed)
    model = make()
    pipeline = Pipeline(model, Classification(10))
    descent = GradientDescent(pipeline, torch.optim.Adam(model.parameters()), device="cpu")
    loader = DataLoader(data, BATCH_SIZE, shuffle=True)
    options = {"run_dir": run_dir, "doctor": False, "progress": False}
    with contextlib.redirect_stdout(io.StringIO()):
        return model, fit(descent, loader, epochs=epochs, extensions=extensions, **options)


def by_monitor(make, data, seed):
    return train(make, data, seed, ExampleMonitor())[1].hardest_examples(len(data)).indices


def by_cleanlab(make, data, seed):
    images, labels = data.tensors
    probabilities = np.empty((len(data), 10))
    folds = StratifiedKFold(FOLDS, shuffle=True, random_state=seed)
    for kept, held_out in folds.split(labels, labels):
        model, _ = train(make, Subset(data, kept), seed)
        with torch.no_grad():
            probabilities[held_out] = model.eval()(images[held_out]).softmax(1).numpy()
    return np.argsort(get_label_quality_scores(labels.numpy(), probabilities))


def print_precision(make, images, labels, size, seeds):
    shares = {"ExampleMonitor": [], "cleanlab": []}
    for seed in range(seeds):
        data, wrong = planted(images, labels, size, seed)
        for own, rank in zip(shares.values(), (by_monitor, by_cleanlab), strict=True):
            own.append(np.isin(rank(make, data, seed)[: len(wrong)], wrong).mean())
    for name, own in shares.items():
        each = ", ".join(f"{share:.1%}" for share in own)
        print(f"{name}: {statistics.fmean(own):.1%} of the top-ranked are planted ({each})")


def print_bytes(make, data):
    """The difference that the monitor makes, in what Python and NumPy hold and in the files."""

    def sizes(*extensions):
        with tempfile.TemporaryDirectory() as folder:
            gc.collect()
            tracemalloc.start()
            kept = train(make, data, 0, *extensions, epochs=1, run_dir=folder)
            gc.collect()
            held = tracemalloc.get_traced_memory()[0]
            tracemalloc.stop()
            del kept
            newest = max(Path(folder).glob("checkpoints/step-*"))
            files = (newest.iterdir(), Path(folder).glob("history.db*"))
            return np.array([held, *(sum(x.stat().st_size for x in each) for each in files)])

    # A run may also pay for imports, or for one of the interpreter's tables that grows.
    differences = [sizes(ExampleMonitor()) - sizes() for _ in range(5)]
    memory, checkpoint, history = np.median(differences, 0) / len(data)
    print(
        f"Bytes an example: {memory:.1f} in memory, {checkpoint:.1f} in a checkpoint, "
        f"{history:.1f} in the history"
    )


def seconds(work, *args):
    started = time.perf_counter()
    work(*args)
    return time.perf_counter() - started


def print_times(make, data, repeats):
    train(make, data, 0, ExampleMonitor(), epochs=1)
    pairs = []
    for repeat in range(repeats):
        order = [by_monitor, train][:: 1 if repeat % 2 else -1]
        times = {work: seconds(work, make, data, 0) for work in order}
        pairs.append((times[by_monitor], times[train]))
    ratios = [monitored / plain for monitored, plain in pairs]
    plain = statistics.median(plain for _, plain in pairs)
    print(f"Training alone: {plain:.2f} s")
    spread = f"{min(ratios):.3f} to {max(ratios):.3f}"
    print(f"With ExampleMonitor: {statistics.median(ratios):.3f} times that ({spread})")
    print(f"cleanlab: {seconds(by_cleanlab, make, data, 0) / plain:.2f} times that")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--timing", action="store_true", help="measure only the times")
    parser.add_argument("--examples", type=int, default=20_000)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--repeats", type=int, default=15, help="pairs of timed runs")
    parser.add_argument("--model", choices=["mlp", "cnn"], default="mlp")
    options = parser.parse_args()
    make = {"mlp": mlp, "cnn": cnn}[options.model]
    images, labels = fashion_data.load()
    data, _ = planted(images, labels, options.examples, 0)
    if options.timing:
        print_times(make, data, options.repeats)
    else:
        print_bytes(make, data)
        print_precision(make, images, labels, options.examples, options.seeds)
