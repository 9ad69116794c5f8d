"""Drawn combinations of data, options and extensions, stopped at drawn steps."""

import contextlib
import tempfile
import warnings
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from interruptions import QUICK_DISK, Send
from marks import slow_except
from resume.scripts import Die, Died
from torch import nn

import stoker
from benchmarks import hidden_state
from benchmarks.loader_kinds import LOADERS
from benchmarks.trials import network, outcome
from stoker import extensions
from stoker.evaluation import Classification

QUICK_KINDS = [k for k in LOADERS if not any(w in k for w in ("work", "pers", "subc", "spawn"))]


class Centring(nn.Module):
    def __init__(self):
        super().__init__()
        self.centre, self.calls = torch.zeros(5), 0

    def forward(self, inputs):
        if self.training:
            self.calls += 1
            self.centre = self.centre.to(inputs.device).lerp(inputs.mean(0), 1 / self.calls)
        return inputs.float() - self.centre.to(inputs.device).float()


class Decay(extensions.TrainingExtension):
    epochs = 0

    def after_epoch(self):
        self.epochs += 1
        self.main_loop.algorithm.optimizer.param_groups[0]["weight_decay"] = self.epochs / 100
        self.main_loop.algorithm.model[-1][0].requires_grad_(self.epochs % 2 == 0)


def plateau(optimizer):
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
    return extensions.StepScheduler(scheduler, "valid/loss")


EXTENSIONS = {
    "ema": lambda _: extensions.EMA(0.8),
    "stopping": lambda _: extensions.EarlyStopping("valid/loss", 2, restore_best=True),
    "plateau": plateau,
    "schedule": lambda o: extensions.Schedule(o.param_groups[0], "lr", lambda n: 0.1 / (n + 1)),
    "weights": lambda _: extensions.WeightMonitor(every_n_batches=3),
    "gradients": lambda _: extensions.GradientMonitor(every_n_batches=2),
    "activations": lambda _: extensions.ActivationMonitor(every_n_batches=5),
    "doctor": lambda _: extensions.Doctor(ignore=["data-starved"]),
    "decay": lambda _: Decay(),
}
RUNS = st.fixed_dictionaries(
    {
        "kind": st.sampled_from([*QUICK_KINDS, "workers, buckets"]),
        "optimizer": st.sampled_from(["SGD", "AdamW", "RMSprop"]),
        "options": st.fixed_dictionaries(
            {},
            optional={
                "clip_norm": st.just(0.5),
                "micro_batch_size": st.just(3),
                "precision": st.sampled_from(["bf16", "fp16"]),
                "on_nonfinite": st.sampled_from(["skip", "ignore"]),
            },
        ),
        "extensions": st.lists(st.sampled_from(sorted(EXTENSIONS)), unique=True, max_size=4),
        "validate_every": st.sampled_from([None, 3]),
        "save_every": st.integers(1, 5),
        "background": st.booleans(),
        "trainable_only": st.booleans(),
    }
)


def train(run, folder, *more):
    stoker.seed_everything(0)
    model = nn.Sequential(Centring(), network())
    model[1][1].bias.requires_grad_(not run["trainable_only"])
    optimizer = getattr(torch.optim, run["optimizer"])(model.parameters(), lr=0.02)
    pipeline = stoker.Pipeline(model, Classification(3))
    own = [EXTENSIONS[name](optimizer) for name in run["extensions"]]
    options = {name: run[name] for name in ("background", "trainable_only")}
    saving = extensions.Checkpoint(every_n_batches=run["save_every"], best="valid/loss", **options)
    return stoker.fit(
        stoker.GradientDescent(pipeline, optimizer, device="cpu", **run["options"]),
        LOADERS[run["kind"]](),
        LOADERS["own generator"](),
        epochs=4,
        validate_every=run["validate_every"],
        extensions=[*own, saving, *more],
        run_dir=folder,
        doctor=False,
        progress=False,
    )


@pytest.mark.slow
@settings(max_examples=40)
@given(
    RUNS, st.dictionaries(st.integers(1, 16), st.sampled_from([Send, Die]), min_size=1, max_size=3)
)
def test_any_run_resumes_exactly_and_says_so(run, stops):
    with tempfile.TemporaryDirectory(dir=QUICK_DISK) as scratch, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        warnings.simplefilter("error", stoker.StokerWarning)
        warnings.filterwarnings("ignore", ".*before its first checkpoint")
        whole, cut = Path(scratch, "whole"), Path(scratch, "cut")
        train(run, whole)
        for step, stop in sorted(stops.items()):
            with contextlib.suppress(SystemExit, Died):  # Early stopping may come first.
                train(run, cut, stop(after_n_batches=step))
        status = train(run, cut).status
        assert outcome(cut) == outcome(whole)
        assert status.get("resume_check", "exact") == "exact"


NAMED = {"task_schedule", "fixed_length_epochs", "worker_counter", "second_loader"}
QUICK_CASES = {*NAMED, *list(hidden_state.CASES)[::5]}


@pytest.mark.parametrize("name", slow_except(QUICK_CASES, hidden_state.CASES))
def test_state_as_public_code_keeps_it(name):
    resumes = hidden_state.try_case(name)
    verdict, status = ("named", "differs") if name in NAMED else ("exact", "exact")
    assert {(x.verdict, x.resume_check) for x in resumes.values()} == {(verdict, status)}
