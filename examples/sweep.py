"""An Optuna sweep over a tabular regressor, on scikit-learn's diabetes data (Efron et al., 2004).

Each setting is trained with three seeds, and judged by their mean. To see them as bands, run
`stoker view runs/sweep` and group by `lr` and `width`.

The study is seeded and lives in memory. Run again, it proposes the same trials, and each finished
one is only reopened.
"""

import statistics
import subprocess
import sys

import options
import optuna
import torch
from sklearn.datasets import load_diabetes
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

from stoker import GradientDescent, Pipeline, fit, seed_everything
from stoker.evaluation import Regression
from stoker.extensions import TrainingExtension

args = options.parse("sweep")
grid = {"lr": [3e-4, 3e-3, 3e-2], "width": [16, 128]}
trials, epochs = (2, 2) if args.quick else (6, 40)
seed_everything(0)
columns = (torch.tensor(part).float() for part in load_diabetes(return_X_y=True))
table = TensorDataset(*((column - column.mean(0)) / column.std(0) for column in columns))
train_set, valid_set = random_split(table, [0.75, 0.25])


class Report(TrainingExtension):
    """Forwards the log to a trial, and stops the run when Optuna would prune it."""

    def __init__(self, trial):
        self.trial = trial

    def on_row(self, step, row):
        if "train/loss" in row:
            self.trial.set_user_attr("train/loss", row["train/loss"])

    def after_epoch(self):
        log = self.main_loop.log
        self.trial.report(log.last("valid/loss"), log.status["iterations_done"])
        if self.trial.should_prune():
            self.main_loop.request_stop("pruned")

    def on_resumption(self):
        if self.main_loop.log.status["epochs_done"]:
            for step, loss in zip(*self.main_loop.log.series("valid/loss"), strict=True):
                self.trial.report(loss, int(step))


def train(settings, seed, epochs, extensions=()):
    seed_everything(seed)
    lr, width = settings["lr"], settings["width"]
    model = nn.Sequential(nn.Linear(10, width), nn.ReLU(), nn.Dropout(0.3), nn.Linear(width, 1))
    return fit(
        GradientDescent(Pipeline(model, Regression()), torch.optim.AdamW(model.parameters(), lr)),
        DataLoader(train_set, 32, shuffle=True),
        DataLoader(valid_set, 128),
        epochs=epochs,
        extensions=extensions,
        config=settings | {"seed": seed},
        run_dir=args.run_dir / f"lr{lr}-width{width}-seed{seed}",
        progress=False,
    )


def objective(trial):
    settings = {name: trial.suggest_categorical(name, values) for name, values in grid.items()}
    # The pruner watches the first seed. The others train for as long as that one did.
    first = train(settings, 0, epochs, [Report(trial)])
    others = [train(settings, seed, first.status["epochs_done"]) for seed in (1, 2)]
    if first.status["stop_reason"] == "pruned":
        raise optuna.TrialPruned
    return statistics.mean(log.series("valid/loss").values.min() for log in [first, *others])


pruner = optuna.pruners.MedianPruner(n_startup_trials=2, n_warmup_steps=epochs * 4)
study = optuna.create_study(sampler=optuna.samplers.GridSampler(grid, seed=0), pruner=pruner)
study.optimize(objective, n_trials=trials)

compare = [sys.executable, "-m", "stoker", "compare", args.run_dir, "--group-by", "lr,width"]
subprocess.run(compare, check=True)
pruned = study.get_trials(states=[optuna.trial.TrialState.PRUNED])
print(f"Pruned {len(pruned)} of {trials} trials. The best is {study.best_params}.")
print(f"Best validation error: {study.best_value:.3f}, of a target with variance 1")
