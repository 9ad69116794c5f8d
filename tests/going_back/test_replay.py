"""`replay`: a step's batch, with all else as just before that step."""

import pytest
import torch
from going_back.scripts import assert_same_model, build, by_hand, drop_start
from interruptions import files_in
from torch.optim import lr_scheduler
from toys import loader, on, points

import stoker
from benchmarks.trials import make_loop, make_parts, outcome
from stoker.extensions import Schedule, TensorBoard

pytestmark = pytest.mark.filterwarnings("error::stoker.StokerWarning")


def loss_of(loop, step):
    return loop.algorithm.process_batch(stoker.replay(loop, step))[0].item()


def test_it_gives_the_logged_loss_and_writes_nothing(tmp_path):
    def script():
        return make_loop(make_parts("workers"), tmp_path, [TensorBoard()], doctor=True)

    losses = points(script().run(2), "batch/loss")
    before, loop, half = files_in(tmp_path), script(), len(losses) // 2
    for step in (half + 2, 1, half + 1, len(losses)):
        assert loss_of(loop, step) == losses[step]
    assert files_in(tmp_path) == before


@pytest.mark.parametrize("has_start", [True, False])
def test_the_step_is_the_runs_own_whatever_the_script_says(tmp_path, has_start):
    old = {"descent": {"clip_norm": 0.1}, "schedule": lambda x: lr_scheduler.ExponentialLR(x, 0.9)}
    build(tmp_path, **old).run(1)
    if not has_start:
        drop_start(tmp_path)
    loss_of(loop := build(tmp_path, lr=0.5, dropout=0.7), 4)
    expected = by_hand(4, lambda step: {"lr": 0.02 * 0.9 ** (step - 1), "clip_norm": 0.1})
    assert_same_model(loop.algorithm.model, expected)
    if not has_start:
        stoker.replay(build(tmp_path), 1)
        with pytest.warns(stoker.StokerWarning, match="loss of step 1 was .* not the run's step"):
            stoker.replay(build(tmp_path, seed=1), 1)


def test_the_step_after_a_checkpoint_is_checked_and_left_to_take(tmp_path):
    build(tmp_path).run(2)
    loss_of(loop := build(tmp_path), 6)
    assert_same_model(loop.algorithm.model, by_hand(6, lambda _: {}))
    with pytest.warns(stoker.StokerWarning, match="loss of step 6 was .* not the run's step"):
        stoker.replay(build(tmp_path, train=loader()), 6)


def test_extensions_have_prepared_the_step(tmp_path):
    def script():
        loop = build(tmp_path, descent={"accumulate": 2})
        loop.extensions.append(Schedule(loop.algorithm.model[3], "p", lambda done: done / 10))
        return loop

    losses = points(script().run(2), "batch/loss")
    assert loss_of(script(), 5) == losses[5]


def test_the_step_at_which_a_run_failed(tmp_path):
    batches = list(loader())
    batches[3][0][0, 0] = torch.nan
    with pytest.raises(stoker.NonFiniteError, match="Step 4"):
        (loop := build(tmp_path, train=batches)).run(1)
    assert stoker.replay(loop, 4)[0].isnan().any()
    (shorter := build(train=batches)).run(steps=3)
    assert_same_model(loop.algorithm.model, shorter.algorithm.model)


def test_a_loop_that_has_replayed_goes_on_from_its_checkpoint(tmp_path):
    (loop := build(tmp_path / "a")).run(2)
    loss_of(loop, 3)
    loop.run(3)
    build(tmp_path / "b").run(3)
    assert outcome(tmp_path / "a") == outcome(tmp_path / "b")


def test_refusals(tmp_path):
    with pytest.raises(stoker.RunFolderError, match="not a run folder"):
        stoker.replay(build(tmp_path / "none"), 1)
    assert not (tmp_path / "none").exists()
    with pytest.raises(RuntimeError, match="is running"):
        build(tmp_path / "a", extensions=[on(after_epoch=lambda x: stoker.replay(x, 1))]).run(1)
    (loop := build(tmp_path / "b")).run(1)
    cases = {
        "takes a loop first": (loop.algorithm, 1),
        "at least 1": (loop, 0),
        "has done only 5 steps": (loop, 7),
        "that run's run_dir": (build(), 1),
        "loss of step 1 was": (build(tmp_path / "b", train=loader()), 3),
    }
    for message, arguments in cases.items():
        with pytest.raises(stoker.StokerError, match=message):
            stoker.replay(*arguments)
