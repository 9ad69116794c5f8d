"""`resume="auto"`, `"override"` and `"never"`."""

import math

import pytest
import torch
from interruptions import Send, files_in, run_until_stopped
from torch import nn
from torch.optim import lr_scheduler as schedulers
from toys import points

import stoker
from benchmarks.loader_kinds import LOADERS
from benchmarks.trials import outcome
from stoker._log.history import reader_of
from stoker.evaluation import Classification
from stoker.extensions import Checkpoint, FinishAfter, StepScheduler

pytestmark = pytest.mark.filterwarnings("error::stoker.StokerWarning")


def cosine(steps):
    return lambda optimizer: schedulers.CosineAnnealingLR(optimizer, steps)


def warmed_up(steps):
    return lambda o: schedulers.SequentialLR(
        o, [schedulers.LinearLR(o, 0.1, total_iters=2), cosine(steps)(o)], [2]
    )


def one_cycle(steps):
    return lambda optimizer: schedulers.OneCycleLR(optimizer, 0.5, total_steps=steps)


def chained(gamma):
    return lambda o: schedulers.ChainedScheduler(
        [schedulers.ExponentialLR(o, gamma), schedulers.MultiStepLR(o, [2, 7])]
    )


def loop(folder, *more, width=4, optimizer=torch.optim.SGD, schedule=None, data=None, **options):
    stoker.seed_everything(0)
    model = nn.Sequential(nn.Linear(5, width), nn.Dropout(0.2), nn.Linear(width, 3))
    settings = {name: options.pop(name) for name in ("lr", "weight_decay") if name in options}
    optimizer = optimizer(model.parameters(), **{"lr": 0.1} | settings)
    pipeline = stoker.Pipeline(model, Classification(3))
    algorithm = stoker.GradientDescent(
        pipeline, optimizer, scheduler=schedule and schedule(optimizer)
    )
    extensions = [one(optimizer) if callable(one) else one for one in (Checkpoint(), *more)]
    data = LOADERS["tensors"]() if data is None else data
    return stoker.MainLoop(algorithm, data, extensions, run_dir=folder, **options)


def rates_by_hand(schedule, lr, steps):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=lr)
    scheduler, rates = schedule(optimizer), []
    for _ in range(steps):
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    return rates


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"config": {"a": {"b": 2}}}, ["config a.b: was 1, is now 2"]),
        ({"config": {"c": 1}}, ["config a.b: was 1, is now absent", "config c"]),
        ({"lr": 0.2, "weight_decay": 0.1}, ["lr: was 0.1, is now 0.2", "weight_decay"]),
        ({"schedule": cosine(40)}, ["T_max: was 20, is now 40"]),
        ({"schedule": None}, ["scheduler is gone"]),
        ({"width": 5}, ["0.weight: was [4, 5], is now [5, 5]", "load_weights"]),
        ({"optimizer": torch.optim.Adam}, ["was 'SGD', is now 'Adam'"]),
        ({"data": LOADERS["tensors"](batch_size=7)}, ["batch_size: was 6, is now 7"]),
        ({"data": LOADERS["list"]()[:3]}, ["length in batches: was 4, is now 3"]),
        ({"resume": "never"}, ["already holds a run"]),
        ({"resume": "override", "width": 5}, ["into a different model"]),
        ({"resume": "override", "optimizer": torch.optim.Adam}, ["into a different"]),
    ],
)
def test_a_refusal_names_each_difference_and_changes_nothing(change, named, tmp_path):
    first = {"config": {"a": {"b": 1}}, "schedule": cosine(20)}
    loop(tmp_path, **first).run(steps=6)
    before = files_in(tmp_path)
    with pytest.raises(stoker.ResumeError) as refusal:
        loop(tmp_path, **first | change).run(steps=9)
    assert [text for text in named if text not in str(refusal.value)] == []
    assert files_in(tmp_path) == before


@pytest.mark.parametrize(
    "schedule",
    [
        cosine(20),
        warmed_up(20),
        one_cycle(20),
        chained(0.9),
        lambda o: schedulers.LambdaLR(o, lambda step: 1 / (1 + step)),
        lambda o: schedulers.CyclicLR(o, 0.01, 0.1, step_size_up=3),
        lambda o: schedulers.CosineAnnealingWarmRestarts(o, 2, 2),
    ],
)
def test_every_scheduler_resumes(schedule, tmp_path):
    for steps in (1, 5, 10):
        log = loop(tmp_path, schedule=schedule).run(steps=steps)
    assert log.series("batch/lr").values.tolist() == rates_by_hand(schedule, 0.1, 10)


@pytest.mark.parametrize(
    ("old", "new", "lr"),
    [
        (cosine(8), cosine(30), 0.1),
        (cosine(8), cosine(8), 0.3),
        (warmed_up(8), warmed_up(30), 0.2),
        (one_cycle(8), one_cycle(30), 0.1),
        (chained(0.9), chained(0.5), 0.1),
        (cosine(8), warmed_up(30), 0.1),
    ],
)
def test_override_goes_on_as_the_new_schedule_would_have(old, new, lr, tmp_path):
    loop(tmp_path, schedule=old).run(steps=5)
    loop(tmp_path, schedule=new, lr=lr, resume="override").run(steps=7)
    log = loop(tmp_path, schedule=new, lr=lr).run(steps=10)  # they are the run's settings now
    expected = rates_by_hand(old, 0.1, 5) + rates_by_hand(new, lr, 10)[5:]
    assert log.series("batch/lr").values.tolist() == expected


def test_override_starts_an_added_scheduler_from_its_beginning(tmp_path):
    loop(tmp_path).run(steps=3)
    log = loop(tmp_path, schedule=cosine(5), resume="override").run(steps=7)
    assert log.series("batch/lr").values.tolist() == [0.1] * 3 + rates_by_hand(cosine(5), 0.1, 4)


def test_override_without_the_scheduler_goes_on_at_the_script_s_rate(tmp_path):
    loop(tmp_path, schedule=cosine(3)).run(steps=3)
    assert loop(tmp_path, resume="override").run(steps=4).last("batch/lr") == 0.1


def test_override_keeps_the_optimizer_s_state_and_records_the_new_config(tmp_path):
    loop(tmp_path, optimizer=torch.optim.Adam, config={"lr": 0.1}).run(steps=5)
    again = loop(
        tmp_path, optimizer=torch.optim.Adam, lr=0.01, config={"lr": 0.01}, resume="override"
    )
    assert list(points(again.run(steps=6), "batch/lr").values()) == [0.1] * 5 + [0.01]
    assert {int(state["step"]) for state in again.algorithm.optimizer.state.values()} == {6}
    assert stoker.open_run(tmp_path).config == {"lr": 0.01}


def test_override_with_an_epochly_scheduler(tmp_path):
    def halving(optimizer):
        return StepScheduler(schedulers.StepLR(optimizer, 1, 0.5))

    loop(tmp_path, halving).run(epochs=2)
    assert loop(tmp_path, halving, lr=0.8, resume="override").run(epochs=3).last("batch/lr") == 0.2


def test_override_keeps_a_plateau_s_drops_and_takes_its_new_factor(tmp_path):
    def plateau(factor):
        options = {"mode": "max", "factor": factor, "patience": 0, "threshold": 100}
        return lambda o: StepScheduler(schedulers.ReduceLROnPlateau(o, **options), "train/loss")

    loop(tmp_path, plateau(0.5)).run(epochs=2)
    log = loop(tmp_path, plateau(0.25), resume="override").run(epochs=4)
    assert log.series("batch/lr").values[::4].tolist() == [0.1, 0.1, 0.05, 0.0125]


@pytest.mark.parametrize("kind", ["tensors", "stream"])
def test_override_with_other_data_starts_the_epoch_again(kind, tmp_path):
    loop(tmp_path).run(steps=6)
    log = loop(tmp_path, data=LOADERS[kind](batch_size=11), resume="override").run(epochs=2)
    assert reader_of(log).epoch_ends() == {1: 4, 2: 8}


def test_override_with_nothing_changed_is_exact(tmp_path):
    loop(tmp_path / "whole", schedule=cosine(9)).run(epochs=2)
    run_until_stopped(loop(tmp_path / "cut", Send(after_n_batches=3), schedule=cosine(9)))
    loop(tmp_path / "cut", schedule=cosine(9), resume="override").run(epochs=2)
    assert outcome(tmp_path / "cut") == outcome(tmp_path / "whole")


def test_a_stop_persists_until_override(tmp_path):
    loop(tmp_path, FinishAfter(after_n_batches=3)).run(steps=9)
    assert loop(tmp_path).run(steps=9).status["iterations_done"] == 3
    assert loop(tmp_path, resume="override").run(steps=9).status["iterations_done"] == 9


def test_never_allows_a_new_folder_and_a_second_run_call(tmp_path):
    own = loop(tmp_path, resume="never")
    own.run(epochs=1)
    assert own.run(epochs=2).status["iterations_done"] == 8


def test_a_rate_set_by_hand_between_two_fits_needs_override(tmp_path):
    first = loop(tmp_path)
    first.run(epochs=1)
    first.algorithm.optimizer.param_groups[0]["lr"] = 0.01
    again = {"epochs": 2, "run_dir": tmp_path, "progress": False}
    with pytest.raises(stoker.ResumeError, match="lr: was 0.1, is now 0.01"):
        stoker.fit(first.algorithm, first.data, **again)
    log = stoker.fit(first.algorithm, first.data, resume="override", **again)
    assert log.last("batch/lr") == 0.01


def test_settings_that_are_not_finite_equal_themselves(tmp_path):
    config = {"nan": math.nan, "limit": -math.inf, "text": 'NaN "Infinity"'}
    loop(tmp_path, config=config).run(steps=1)
    assert loop(tmp_path, config=config).run(steps=2).status["iterations_done"] == 2


def test_a_script_that_failed_at_once_may_be_mended(tmp_path):
    with pytest.raises(RuntimeError):
        loop(tmp_path, data=[(torch.ones(2, 9), torch.zeros(2).long())]).run(epochs=1)
    with pytest.warns(stoker.StokerWarning, match="starts again from step 0"):
        assert loop(tmp_path, width=7).run(epochs=1).status["state"] == "finished"
