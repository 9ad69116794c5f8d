import itertools
import math

import pytest
import torch
import toys
from torch.optim import lr_scheduler, swa_utils

from stoker import MainLoop, Pipeline, StokerError, evaluate, fit, load_weights
from stoker.evaluation import Classification
from stoker.extensions import (
    EMA,
    Checkpoint,
    EarlyStopping,
    FinishAfter,
    Schedule,
    StepScheduler,
    TrackTheBest,
    Validation,
)

NAN = math.nan


def run(*extensions, epochs=None):
    loop = MainLoop(toys.Echo(), toys.ones(1), extensions)
    loop.run(epochs)
    return loop


def test_nan_never_wins_and_uses_up_patience():
    stopper = EarlyStopping("score/loss", patience=2, restore_best=True)
    loop = run(stopper, toys.Script([NAN, 0.5, 0.4, NAN, NAN, 0.1]))
    assert (loop.status["epochs_done"], stopper.best, loop.algorithm.model.weight) == (5, 0.4, 3)
    assert "score/loss" in loop.status["stop_reason"]


def test_mode_and_min_delta():
    stopper = EarlyStopping("score/loss", 2, mode="max", min_delta=0.1)
    assert run(stopper, toys.Script([1, 1.2, 1.25, 1.28, 9])).status["epochs_done"] == 4


def test_each_score_is_used_once_with_its_own_weights_in_any_order():
    def distance(model, batch):
        return (model.weight - 6).abs().sum(), {}, None

    for order in itertools.permutations(range(3)):
        listed = [
            EarlyStopping("valid/loss", 2, restore_best=True),
            TrackTheBest("valid/loss"),
            Validation([0], evaluator=distance, every_n_epochs=3),
        ]
        loop = run(*(listed[index] for index in order))
        assert toys.points(loop.log, "best/valid/loss") == {3: 3, 6: 0, 9: 0, 12: 0}
        assert loop.algorithm.model.weight == 6


def test_a_score_written_later_in_the_same_stage_is_not_missed():
    script = toys.Script([3, 1, 2, 2, 2])
    script.stage = "decide"
    loop = run(EarlyStopping("score/loss", 2, restore_best=True), script)
    assert (loop.status["iterations_done"], loop.algorithm.model.weight) == (4, 2)


def test_the_best_is_restored_at_the_limit_and_a_second_run_goes_on_from_the_last():
    stopper = EarlyStopping("score/loss", 10, restore_best=True)
    loop = run(stopper, toys.Script([5, 4, 1, 2, 3, 0]), epochs=5)
    assert loop.algorithm.model.weight == 3
    loop.run(6)
    assert loop.algorithm.model.weight == 6


@pytest.mark.parametrize(("steps", "expected"), [(7, [7]), (20, [10, 20]), (25, [10, 20, 25])])
def test_there_is_exactly_one_final_validation_and_deciders_see_it(steps, expected, tmp_path):
    scored = []

    def evaluator(model, batch):
        scored.append(int(model.weight))
        return -model.weight.sum(), {}, None

    tracker = TrackTheBest("valid/loss")
    extensions = [tracker, Validation([0], evaluator=evaluator, every_n_batches=10)]
    fit(toys.Echo(), toys.ones(100), steps=steps, extensions=extensions, run_dir=tmp_path)
    assert scored == expected
    assert tracker.best_step == steps
    assert sorted(int(path.name[5:]) for path in (tmp_path / "checkpoints").iterdir()) == expected


@pytest.mark.parametrize("key", ["valid/los", "val/loss", "valid/accuracy", "loss"])
def test_a_misspelt_key_is_an_error_after_the_first_epoch(key):
    algorithm = toys.descent()
    with pytest.raises(KeyError, match=r"Did you mean '(valid|train|batch)/"):
        fit(algorithm, toys.loader(), toys.loader(), extensions=[EarlyStopping(key, 1, "min")])
    assert algorithm.model[1].num_batches_tracked == 5


def test_a_key_that_never_comes_is_warned_of_and_then_an_error():
    with pytest.warns(UserWarning, match="bleu"), pytest.raises(KeyError, match="bleu"):
        run(TrackTheBest("bleu", "max"), toys.on(), epochs=3)
    with pytest.raises(KeyError, match="bleu"):  # at once, where nothing could write it
        run(TrackTheBest("bleu", "max"))


def test_a_rare_key_is_not_taken_for_a_misspelt_one():
    sets = [Validation(toys.ones(1)), Validation(toys.ones(1), "valid2", every_n_epochs=3)]
    assert run(EarlyStopping("valid2/loss", 1), *sets).status["epochs_done"] == 6


def test_finish_after_ends_the_epoch_only_on_its_last_batch():
    for steps, epochs in ((3, 0), (4, 1)):
        log = MainLoop(toys.Echo(), toys.ones(4), [FinishAfter(after_n_batches=steps)]).run()
        assert (log.status["iterations_done"], log.status["epochs_done"]) == (steps, epochs)


def test_a_schedule_gets_the_batches_done():
    algorithm = toys.descent()
    rate = Schedule(algorithm.optimizer.param_groups[0], "lr", lambda done: done / 100)
    chance = Schedule(algorithm.model[3], "p", lambda done: done / 10)
    log = MainLoop(algorithm, toys.loader(), [rate, chance]).run(steps=3)
    assert toys.points(log, "batch/lr") == {1: 0, 2: 0.01, 3: 0.02}
    assert algorithm.model[3].p == 0.2


def test_schedulers_step_by_epoch_or_by_score():
    def rates(make, **options):
        algorithm = toys.descent()
        stepper = StepScheduler(make(algorithm.optimizer), **options)
        extensions = [stepper, toys.Script([3, 2, 2, 2, 1])]
        log = MainLoop(algorithm, toys.loader(16), extensions).run(5)
        return (log.series("batch/lr").values[::2] / 0.01).tolist()

    halving = rates(lambda optimizer: lr_scheduler.StepLR(optimizer, 2, 0.5))
    assert halving == [1, 1, 0.5, 0.5, 0.25]
    plateau = rates(lambda o: lr_scheduler.ReduceLROnPlateau(o, "min", 0.5, 0), key="score/loss")
    assert plateau == [1, 1, 1, 0.5, 0.25]


def test_ema_agrees_with_torchs_and_is_updated_before_it_is_scored():
    algorithm, valid = toys.descent(), toys.loader()
    ema = EMA(0.8, algorithm.model)
    theirs = swa_utils.AveragedModel(
        algorithm.model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.8)
    )
    theirs.update_parameters(algorithm.model)
    follow = toys.on(after_batch=lambda *_: theirs.update_parameters(algorithm.model))
    scoring = Validation(valid, "ema", model=ema.module, after_batch=True)
    log = MainLoop(algorithm, toys.loader(), [scoring, ema, follow]).run(2)
    torch.testing.assert_close(ema.module.state_dict(), theirs.module.state_dict())
    expected = evaluate(Pipeline(theirs.module, Classification(3)), valid)["loss"]
    assert log.last("ema/loss") == pytest.approx(expected)


def test_ema_of_half_precision_weights_does_not_stall():
    algorithm, ema = toys.Echo(), EMA(0.999)
    algorithm.model.bfloat16().weight.fill_(100)
    MainLoop(algorithm, toys.ones(100), [ema]).run(1)
    expected = 100
    for weight in range(101, 201):
        expected += 0.001 * (weight - expected)
    assert ema.module.weight.item() == pytest.approx(expected, abs=0.5)


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda: TrackTheBest("valid/metric/accuracy"), "mode='max'"),
        (lambda: EarlyStopping("valid/loss", 1, mode="low"), "'min', 'max'"),
        (lambda: Schedule(Classification(3), "label_smothing", abs), "'label_smoothing'"),
        (lambda: StepScheduler(lr_scheduler.ReduceLROnPlateau(toys.descent().optimizer)), "key="),
        (lambda: EMA(0.9).module, r"EMA\(decay, model\)"),
        (lambda: EMA(99), "from 0 to 1"),
        (lambda: run(Validation([0]), Validation([0]), epochs=1), "Two Validations"),
        (lambda: Validation([0], "train"), "not free"),
    ],
)
def test_mistakes_are_named(mistake, words):
    with pytest.raises(StokerError, match=words):
        mistake()


def test_extensions_that_serve_a_second_run_forget_the_first(tmp_path):
    def make():
        stopper = EarlyStopping("valid/loss", 5, restore_best=True)
        return [stopper, EMA(0.5), Validation(toys.loader()), Checkpoint(best="valid/loss")]

    def train(seed, epochs, extensions, folder):
        algorithm = toys.descent(toys.network(seed))
        loop = MainLoop(algorithm, toys.loader(), extensions, run_dir=tmp_path / folder)
        log = loop.run(epochs)
        return algorithm.model, extensions[1].module, toys.points(log, "valid/loss"), log.status

    used = make()
    train(0, 3, used, "first")
    again, fresh = train(1, 1, used, "again"), train(1, 1, make(), "fresh")
    assert all(map(toys.same_weights, again[:2], fresh[:2]))
    assert again[2:] == fresh[2:]
    load_weights(again[0], tmp_path / "again", "best")


def test_restore_best_also_restores_the_model_that_was_scored():
    def distance(model, batch):
        return (model.weight - 2).abs().sum(), {}, None

    algorithm = toys.Echo()
    ema = EMA(0.5, algorithm.model)
    scoring = Validation([0], "ema", model=ema.module, evaluator=distance)
    stopper = EarlyStopping("ema/loss", 2, restore_best=True)
    MainLoop(algorithm, toys.ones(1), [ema, scoring, stopper]).run()
    assert (algorithm.model.weight, ema.module.weight) == (3, 2.125)


def test_a_rare_key_of_a_known_group_is_not_taken_for_a_misspelt_one():
    def write(loop):
        loop.log.current_row["valid/metric/accuracy"] = 1
        if loop.status["epochs_done"] == 2:
            loop.log.current_row["valid/metric/auc"] = 0.5

    tracker = TrackTheBest("valid/metric/auc", "max")
    with pytest.warns(UserWarning, match="auc"):
        run(toys.on(after_epoch=write), tracker, epochs=3)
    assert tracker.best == 0.5


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.nn.LazyLinear(3),
        lambda: toys.scripted(toys.network()),
        lambda: torch.nn.utils.weight_norm(torch.nn.Linear(6, 3)),
    ],
)
def test_ema_follows_unusual_models(make):
    algorithm, ema = toys.descent(make()), EMA(0)
    MainLoop(algorithm, toys.loader(), [ema]).run(1)
    torch.testing.assert_close(ema.module.state_dict(), algorithm.model.state_dict())
