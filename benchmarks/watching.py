"""What `stoker.watch` adds to a hand-written loop: python -m benchmarks.watching

Three epochs of the Fashion-MNIST MLP, with a run folder, against the same loop unwatched. The
watched time includes entering and leaving the block. It exits with 1 if the median ratio is above
1.03.
"""

import argparse
import contextlib
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch

import stoker
from benchmarks.speed.workloads import fashion_mlp

TARGET = 1.03


def train(options, folder=None):
    """The seconds that it took, and the last layer's weights."""
    torch.manual_seed(0)
    job = fashion_mlp(options.share, options.data, torch.device("cpu"))
    model, optimizer = job.model, job.optimizer
    clock = time.process_time if options.cpu_time else time.perf_counter
    started, block = clock(), contextlib.nullcontext()
    if folder:
        steps = job.epochs * len(job.data)
        block = stoker.watch(model, optimizer, folder, doctor=not options.no_doctor, steps=steps)
    with block as run:
        for _ in range(job.epochs):
            for batch in job.data:
                values = job.measure(model, batch)
                optimizer.zero_grad()
                values["loss"].backward()
                optimizer.step()
                if run:
                    run.step(values["loss"], {"metric/accuracy": values["accuracy"]})
            if run:
                run.end_epoch()
    return clock() - started, model[-1].weight


def ratio(options, *, watched_first):
    with tempfile.TemporaryDirectory() as parent:
        folders = [Path(parent, "run"), None][:: 1 if watched_first else -1]
        results = {bool(folder): train(options, folder) for folder in folders}
    (watched, weights), (plain, expected) = results[True], results[False]
    if not torch.equal(weights, expected):
        sys.exit("The watched loop ended with other weights.")
    return watched / plain


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--repeats", type=int, default=8, help="pairs of runs, in alternating order")
    add("--share", type=float, default=1.0, help="the share of the dataset to train on")
    add("--data", type=Path, help="the folder with Fashion-MNIST's .gz files; by default Debian's")
    add("--no-doctor", action="store_true")
    add("--cpu-time", action="store_true", help="count processor time, as on a busy machine")
    options = parser.parse_args()
    # The first run pays for imports, whichever loop it is.
    ratio(argparse.Namespace(**vars(options) | {"share": 0.02}), watched_first=True)
    ratios = [ratio(options, watched_first=bool(index % 2)) for index in range(options.repeats)]
    median, spread = statistics.median(ratios), f"{min(ratios):.3f} to {max(ratios):.3f}"
    print(f"watched / unwatched: {median:.3f} ({spread}); the target is {TARGET}")
    return int(median > TARGET)


if __name__ == "__main__":
    sys.exit(main())
