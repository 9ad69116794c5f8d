"""An Optuna sweep over a tabular regressor, on scikit-learn's diabetes data (Efron et al., 2004).

The study is seeded and lives in memory. Run again, it proposes the same trials, and each finished
one is only reopened.
"""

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
trials, epochs = (3, 3) if args.quick else (20, 40)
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


def objective(trial):
    seed_everything(trial.number)
    width = trial.suggest_int("width", 8, 128, log=True)
    dropout = nn.Dropout(trial.suggest_float("dropout", 0, 0.5, step=0.1))
    model = nn.Sequential(nn.Linear(10, width), nn.ReLU(), dropout, nn.Linear(width, 1))
    optimizer = torch.optim.AdamW(
        model.parameters(), trial.suggest_float("lr", 1e-4, 3e-2, log=True)
    )
    log = fit(
        GradientDescent(Pipeline(model, Regression()), optimizer),
        DataLoader(train_set, 32, shuffle=True),
        DataLoader(valid_set, 128),
        epochs=epochs,
        extensions=[Report(trial)],
        config=trial.params,
        run_dir=args.run_dir / f"trial-{trial.number:02}",
        progress=False,
    )
    if log.status["stop_reason"] == "pruned":
        raise optuna.TrialPruned
    return log.series("valid/loss").values.min()


pruner = optuna.pruners.MedianPruner(n_startup_trials=trials // 4, n_warmup_steps=epochs * 2)
study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=0), pruner=pruner)
study.optimize(objective, n_trials=trials)

complete = study.get_trials(states=[optuna.trial.TrialState.COMPLETE])
best = sorted(complete, key=lambda trial: trial.value)[:3]
folders = [args.run_dir / f"trial-{trial.number:02}" for trial in best]
subprocess.run([sys.executable, "-m", "stoker", "compare", *folders], check=True)
print(f"Pruned {trials - len(complete)} of {trials} trials.")
print(f"Best validation error: {study.best_value:.3f}, of a target with variance 1")
