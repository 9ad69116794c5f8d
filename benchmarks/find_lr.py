"""`find_lr`'s suggestion against a grid of real runs: python -m benchmarks.find_lr

Each task trains for 300 steps at the suggested rate, with the doctor, and at each rate of a grid
with two points a decade. The score is the mean loss over the training data afterwards.
"""

import argparse
import math
import warnings

import torch
from torch import nn

import stoker
from benchmarks.doctor import data, models
from stoker.evaluation import Classification, Regression

STEPS = 300
GRID = [10 ** (n / 2) for n in range(-8, 1)]


class Momentum(torch.optim.SGD):
    def __init__(self, parameters, lr):
        super().__init__(parameters, lr, momentum=0.9)


def classifier(build, tensors):
    return lambda: (build(), Classification(10), data.loader(*tensors()))


MODELS = {
    "digits, MLP": classifier(lambda: models.mlp(64, 64, 10), data.digits),
    "Fashion-MNIST, CNN": classifier(lambda: models.cnn(nn.BatchNorm2d), data.fashion),
    "diabetes, MLP": lambda: (
        nn.Sequential(models.mlp(10, 64, 1), nn.Flatten(0)),
        Regression(),
        data.loader(*data.diabetes()),
    ),
    "text, transformer": lambda: (
        models.Writer(),
        models.next_character,
        data.loader(data.characters(), size=16),
    ),
}


def build(task, optimizer, rate, seed):
    stoker.seed_everything(seed)
    model, evaluator, train = MODELS[task]()
    return models.descent(model, evaluator, rate, optimizer), train


def trained(task, optimizer, rate, seed, doctor=False):
    """The loss afterwards, and the doctor's warnings."""
    algorithm, train = build(task, optimizer, rate, seed)
    try:
        log = stoker.fit(algorithm, train, steps=STEPS, progress=False, doctor=doctor)
    except stoker.NonFiniteError:
        return math.inf, ["NaN"]
    alarms = [found.code for found in log.findings if found.severity != "note"]
    return stoker.evaluate(algorithm, train)["loss"], alarms


def main(seeds):
    warnings.simplefilter("ignore", stoker.StokerWarning)
    print("| Task | Suggested | Best of the grid | Share of its fall in loss | Alarms |")
    print("|---|---|---|---|---|")
    for task in MODELS:
        for name, optimizer in {"Adam": torch.optim.Adam, "SGD": Momentum}.items():
            for seed in range(seeds):
                rate = stoker.find_lr(*build(task, optimizer, 1e-3, seed)).suggestion
                start = stoker.evaluate(*build(task, optimizer, 1e-3, seed))["loss"]
                loss, alarms = trained(task, optimizer, rate, seed, True) if rate else (start, [])
                lowest, best = min((trained(task, optimizer, x, seed)[0], x) for x in GRID)
                share = (start - loss) / (start - lowest)
                cells = [f"{task}, {name}", str(rate), f"{best:.2g}", f"{share:.0%}"]
                print(f"| {' | '.join(cells)} | {', '.join(alarms) or 'none'} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=1)
    main(parser.parse_args().seeds)
