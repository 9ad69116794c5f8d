"""The report, users' own checks, silencing, and what the doctor does when it cannot check."""

import pickle

import pytest
import torch
import toys
import untimed
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.optim import lr_scheduler

from stoker import Finding, GradientDescent, NonFiniteError, StokerError, examine, fit
from stoker.doctor import Report
from stoker.doctor._checks import curves, periodic
from stoker.doctor._checks.schedules import rates_at
from stoker.evaluation import Classification, Pipeline
from stoker.extensions import Doctor, TrainingExtension


def squashed():
    return toys.descent(toys.network().append(nn.Softmax(1)))


def codes(holder):
    return [one.code for one in holder.findings]


def test_a_healthy_model_gets_an_empty_report():
    report = examine(toys.descent(), toys.loader(), toys.loader())
    assert (report.findings, report.unchecked) == ([], {})
    assert str(report) == "The doctor found nothing wrong."


def test_the_report_shows_users_text_as_text():
    report = Report([Finding("odd", "error", "<b>\x1b[2J", 3, "Saw `<script>`.", "Mend it.")])
    assert "\x1b" not in str(report)
    assert "at step 3" in str(report)
    assert "<code>&lt;script&gt;</code>" in report._repr_html_()
    assert pickle.loads(pickle.dumps(report)) == report


def test_symptoms_fold_under_their_cause():
    batches = [[1e4 * x, y] for x, y in toys.loader()]
    (found,) = examine(toys.descent(nn.Linear(6, 3)), batches).findings
    assert found.code == "bad-inputs"
    assert "initial-loss" in found.message


def test_findings_are_printed_and_recorded_once(capsys):
    log = fit(squashed(), toys.loader(), epochs=3, progress=False)
    assert [(one.code, one.where, one.step) for one in log.findings] == [
        ("double-activation", "5", 0)
    ]
    assert capsys.readouterr().err.count("double-activation") == 1


def test_a_code_can_be_silenced():
    assert not examine(squashed(), toys.loader(), ignore=["double-activation"]).findings
    extensions = [Doctor(ignore="double-activation")]
    assert not fit(
        squashed(), toys.loader(), steps=2, extensions=extensions, progress=False
    ).findings


@pytest.mark.parametrize(
    ("call", "text"),
    [
        (lambda: Doctor(ignore=["overfiting"]), "Did you mean 'overfitting'"),
        (lambda: Doctor(checks=["mine"]), "functions"),
        (lambda: examine(toys.network(), toys.loader()), "takes an Algorithm"),
        (lambda: examine(toys.descent(), toys.dataset()), "DataLoader"),
        (lambda: examine(toys.descent(), toys.loader(), steps=0), "steps"),
    ],
)
def test_bad_arguments(call, text):
    with pytest.raises(StokerError, match=text):
        call()


def test_own_checks_may_train_and_may_fail():
    def trains(patient):
        patient.algorithm.process_batch(patient.batch)
        yield Finding("mine", "warning", "0", 0, f"{patient.steps} steps.", "None.")

    def breaks(patient):
        raise KeyError("gone")

    algorithm = toys.descent()
    before = toys.weights(algorithm.model)
    report = examine(algorithm, toys.loader(), steps=7, checks=[trains, breaks])
    assert [(one.code, one.message) for one in report.findings] == [("mine", "7 steps.")]
    assert "could not check breaks" in str(report)
    assert toys.same_weights(before, algorithm.model)
    assert not algorithm.optimizer.state
    log = fit(
        algorithm,
        toys.loader(),
        steps=3,
        extensions=[Doctor(checks=[trains, breaks])],
        progress=False,
    )
    assert codes(log) == ["mine", "could-not-check"]
    assert log.status["iterations_done"] == 3


def test_a_one_shot_stream_is_not_eaten_and_not_passed():
    stream = iter(list(toys.loader()))
    report = examine(squashed(), stream)
    assert "only once" in report.unchecked["double-activation"]
    assert len(list(stream)) == 5
    assert codes(fit(squashed(), iter(toys.loader()), steps=2, progress=False)) == [
        "double-activation"
    ]


@pytest.mark.parametrize(
    ("owner", "name"),
    [(curves.LossCurve, "close_block"), (periodic, "dead_units"), (periodic, "data_starved")],
)
def test_a_failure_while_watching_never_stops_the_run(monkeypatch, owner, name):
    monkeypatch.setattr(owner, name, lambda *_: 1 / 0)
    log = fit(toys.descent(), toys.loader(), steps=55, progress=False)
    assert log.status["state"] == "finished"
    assert codes(log) == ["could-not-check"]


def test_another_extensions_error_is_not_swallowed():
    class Failing(TrainingExtension):
        def on_row(self, step, row):
            if step == 49:
                raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        fit(toys.descent(), toys.loader(400), steps=50, extensions=[Failing()], progress=False)


def test_eval_mode_left_on_in_mid_run():
    class Samples(TrainingExtension):
        def after_epoch(self):
            self.main_loop.algorithm.model.eval()

    log = fit(toys.descent(), toys.loader(), steps=55, extensions=[Samples()], progress=False)
    assert [(one.code, one.step) for one in log.findings] == [("eval-mode", 50)]


@pytest.mark.parametrize("policy", ["raise", "skip", "ignore"])
def test_a_nan_is_reported_under_each_policy(policy):
    batches = list(toys.loader())
    batches[2][0][1, 1] = torch.nan
    algorithm = toys.descent(on_nonfinite=policy)
    if policy == "raise":
        with pytest.raises(NonFiniteError, match="nonfinite-forward"):
            fit(algorithm, batches, epochs=2, progress=False)
    else:
        log = fit(algorithm, batches, epochs=5, progress=False)
        assert [(one.code, one.step) for one in log.findings] == [("nonfinite-forward", 3)]
    assert not algorithm._own_updater.nonfinite_hooks


def test_waiting_counts_only_when_it_is_long_and_most_of_the_time(monkeypatch):
    monkeypatch.setattr(periodic, "_MIN_WAIT_SECONDS", untimed.REAL_WAIT)
    assert "30 ms" in periodic.data_starved(100, 3.0, 0.1).message
    assert periodic.data_starved(1000, 3.0, 0.1) is None
    assert periodic.data_starved(100, 3.0, 10.0) is None


SCHEDULES = [
    lambda o, n: lr_scheduler.StepLR(o, n, 0.5),
    lambda o, n: lr_scheduler.CosineAnnealingLR(o, 60 + n),
    lambda o, n: lr_scheduler.CosineAnnealingWarmRestarts(o, n, 2),
    lambda o, n: lr_scheduler.OneCycleLR(o, 0.1, 60 + n),
    lambda o, n: lr_scheduler.LambdaLR(o, lambda step: min(1, step / n)),
    lambda o, n: lr_scheduler.MultiplicativeLR(o, lambda _: 1 - 0.5 / n),
    lambda o, n: lr_scheduler.SequentialLR(
        o, [lr_scheduler.LinearLR(o, 0.1, total_iters=n), lr_scheduler.ExponentialLR(o, 0.9)], [n]
    ),
]


@given(st.sampled_from(SCHEDULES), st.integers(1, 30), st.sets(st.integers(0, 49), min_size=1))
def test_foreseen_rates_are_the_real_ones(build, size, points):
    optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1))], 0.1)
    scheduler = build(optimizer, size)
    foreseen, real = rates_at(scheduler, sorted(points)), []
    for _ in range(50):
        real.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    assert foreseen == pytest.approx([real[point] for point in sorted(points)])


def test_a_users_check_cannot_change_the_batches_of_the_run():
    def batches():
        return [{"input": torch.full((4, 3), n), "labels": torch.arange(4) % 2} for n in (1.0, 2.0)]

    def takes_labels(patient):
        for batch in (patient.batch, *patient.batches(2), *patient.valid):
            taken.append(batch.pop("labels"))

    model, train, valid, taken = nn.Linear(3, 2), batches(), batches(), []
    pipeline = Pipeline(model, Classification(2, target="labels"))
    algorithm = GradientDescent(pipeline, torch.optim.SGD(model.parameters(), 0.1))
    fit(algorithm, train, valid, epochs=1, extensions=[Doctor(checks=[takes_labels])])
    assert len(taken) == 5
    assert all("labels" in batch for batch in train + valid)


def test_a_users_check_is_told_of_a_wrong_count_of_batches():
    def none(patient):
        patient.batches(0)

    assert "count" in examine(toys.descent(), toys.loader(), checks=[none]).unchecked["none"]
