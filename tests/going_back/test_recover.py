"""`Recover`: what it does, checked against plain loops, and that only steps decide it."""

import math
import os
import shutil
import signal

import pytest
import torch
import torch.distributed as dist
from going_back.blowing_up import (
    build,
    by_hand,
    network,
    recoveries,
    result,
    sgd,
    skipped_steps,
    squared_error,
)
from interruptions import Send, run_until_stopped, saved_steps
from storage.stores import Watched
from torch.optim.lr_scheduler import ExponentialLR, LambdaLR
from toys import points, same_weights

import stoker
from benchmarks.trials import exit_code, two_ranks
from stoker._checkpoint.store import CheckpointStore
from stoker._log.history import reader_of
from stoker._reports.summary import details
from stoker._run.writer import RunWriter
from stoker.extensions import (
    EMA,
    ActivationMonitor,
    Checkpoint,
    FinishAfter,
    GradientMonitor,
    Recover,
    SimpleExtension,
    TrainingExtension,
)

pytestmark = pytest.mark.filterwarnings("error::stoker.StokerWarning")

ONCE = {45: 1e6}
TWICE = {150: 1e6, 205: 1e6}  # The second is near enough to count as the same place.


@pytest.fixture(scope="module")
def twice(tmp_path_factory):
    """A run that has skipped batches and then lowered its rate."""
    folder = tmp_path_factory.mktemp("twice")
    build(folder, TWICE, Checkpoint(every_n_batches=60)).run(steps=210)
    assert [each["factor"] for each in recoveries(stoker.open_run(folder))] == [1, 0.25]
    return folder


class ByHand(stoker.Algorithm):
    def __init__(self, model):
        self.model, self.optimizer = model, sgd(model.parameters())
        self.scheduler = ExponentialLR(self.optimizer, 0.99)

    def process_batch(self, batch):
        self.optimizer.zero_grad()
        (loss := squared_error(self.model, batch)[0]).backward()
        self.optimizer.step()
        self.scheduler.step()
        return loss.detach(), {}, None


def decaying(model):
    optimizer = sgd(model.parameters())
    return {"optimizer": optimizer, "scheduler": ExponentialLR(optimizer, 0.99)}


class TestWhatItDoes:
    def test_a_healthy_run_is_unchanged(self, tmp_path):
        build(tmp_path / "a", recover=False).run(4)
        (loop := build(tmp_path / "b")).run(4)
        assert result(tmp_path / "b") == result(tmp_path / "a")
        assert saved_steps(tmp_path / "b") == saved_steps(tmp_path / "a")
        assert loop.algorithm.on_nonfinite == "raise"

    def test_a_spike_that_comes_back_is_left_alone(self):
        log = build(None, {45: 3}).run(steps=100)
        assert points(log, "batch/loss")[45] > 8
        assert not log.findings

    @pytest.mark.parametrize("has_folder", [True, False])
    def test_it_skips_the_culprits(self, tmp_path, capsys, has_folder):
        log = (loop := build(tmp_path if has_folder else None, ONCE)).run(steps=110)
        assert min(skipped := skipped_steps(log)) == 45
        assert same_weights(loop.algorithm.model, by_hand(110, skipped))
        assert set(points(log, "batch/skipped")) == skipped
        assert set(points(log, "batch/loss")) == set(range(1, 111)) - skipped
        assert [(x.code, x.step) for x in log.findings] == [
            ("recovered", 45),
            ("skipped-batch", 45),
        ]
        assert "otherwise" not in log.findings[0].message
        assert "recovered at step 45" in capsys.readouterr().err
        (stretch,) = details(reader_of(log))["abandoned"]
        ruined = points(build(None, ONCE, recover=False).run(steps=94), "batch/loss")
        assert (stretch["first"], stretch["last"]) == (35, 94)
        assert stretch["points"]["batch/loss"] == [[n, ruined[n]] for n in range(35, 95)]

    @pytest.mark.parametrize("parts", [decaying, ByHand])
    def test_the_second_time_it_lowers_the_rate_under_a_scheduler(self, parts):
        log = (loop := build(None, TWICE, parts=parts)).run(steps=210)
        back = recoveries(log)[1]["back"]

        def rate(step, updates):
            return 0.01 * 0.99**updates * (0.25 if step > back else 1)

        expected = by_hand(210, skipped_steps(log), rate)
        torch.testing.assert_close(loop.algorithm.model.state_dict(), expected.state_dict())
        rates = points(log, "batch/lr")
        assert rates[back + 1] / rates[back] == pytest.approx(0.25 * 0.99)
        assert [x.step for x in log.findings if x.code == "recovered"] == [150, 205]

    def test_a_warm_up_that_goes_too_high_is_held_down(self):
        def parts(model):
            optimizer = torch.optim.SGD(model.parameters(), 2.0)
            return {"optimizer": optimizer, "scheduler": LambdaLR(optimizer, lambda n: n / 300)}

        log = build(None, parts=parts).run(steps=300)
        last = recoveries(log)[-1]
        rates = [rate for step, rate in points(log, "batch/lr").items() if step > last["back"]]
        assert last["ceiling"] / 2 < rates[-1] <= max(rates) <= last["ceiling"] < 0.5
        assert log.last("train/loss") < 0.3

    @pytest.mark.parametrize("step", [57, 60])
    def test_a_blow_up_at_the_end(self, tmp_path, step):
        (loop := build(tmp_path, {step: 1e6})).run(3)
        assert same_weights(loop.algorithm.model, by_hand(60, range(step, 61)))
        assert (loop.status["state"], loop.status["epochs_done"]) == ("finished", 3)

    def test_a_modest_spike_in_the_last_step_is_only_reported(self):
        log = build(None, {60: 2}).run(3)
        assert [(x.code, x.step) for x in log.findings] == [("late-spike", 60)]

    def test_a_stop_in_the_abandoned_steps_does_not_hide_it(self):
        log = build(None, ONCE, FinishAfter(after_n_batches=50)).run(5)
        assert (log.status["iterations_done"], skipped_steps(log)) == (50, set(range(45, 51)))

    @pytest.mark.parametrize(("policy", "findings"), [("raise", 1), ("skip", 0)])
    def test_one_nan_step_is_undone(self, policy, findings):
        loop = build(None, {30: math.nan}, parts=lambda _: {"on_nonfinite": policy})
        log = loop.run(3)
        assert (len(log.findings), recoveries(log), log.status["skipped_steps"]) == (
            findings,
            [],
            1,
        )

    @pytest.mark.parametrize("parts", [ByHand, lambda _: {"on_nonfinite": "ignore"}])
    def test_nan_that_has_reached_the_weights(self, tmp_path, parts):
        log = build(tmp_path, {30: math.nan}, parts=parts).run(3)
        assert skipped_steps(log) == {29, 30}
        assert "indices 72, 73, 74, 75, 76, 77, 78, 79 of" in log.findings[-1].message
        assert all(map(math.isfinite, points(log, "batch/loss").values()))

    def test_the_loss_scalers_skipped_steps_are_normal(self):
        def parts(model):
            model.register_forward_hook(lambda *given: given[2] * 100)
            return {"precision": "fp16", "optimizer": torch.optim.SGD(model.parameters(), 1e-5)}

        log = build(None, parts=parts).run(2)
        assert log.status["skipped_steps"] >= 10
        assert not log.findings

    def test_after_max_tries_it_stops_at_the_last_good_step(self, tmp_path):
        faults = dict.fromkeys(range(220, 245), math.nan)
        for _ in range(2):  # The same command stops in the same way.
            loop = build(
                tmp_path, faults, Checkpoint(every_n_batches=90), recover=Recover(max_tries=1)
            )
            with pytest.raises(stoker.NonFiniteError, match="NaN or inf. It stops at step 29"):
                loop.run(steps=250)
            assert saved_steps(tmp_path)[-1] == 29
            assert same_weights(loop.algorithm.model, by_hand(29))
            assert [x.code for x in loop.log.findings] == ["recovered", "not-recovered"]
        log = build(
            tmp_path, faults, Checkpoint(every_n_batches=90), recover=Recover(max_tries=2)
        ).run(steps=250)
        assert skipped_steps(log) == set(range(220, 240))

    def test_after_a_stop_the_same_command_goes_on_with_mended_data(self, tmp_path):
        with pytest.raises(stoker.StokerError, match="It stops at step 24,"):
            build(tmp_path, {35: 1e6}, recover=Recover(max_tries=0)).run(2)
        log = (loop := build(tmp_path, recover=Recover(max_tries=0))).run(2)
        assert same_weights(loop.algorithm.model, by_hand(40))
        assert (log.findings, recoveries(log)) == ([], [])

    def test_an_update_that_sits_a_step_out_brings_no_norm_from_the_abandoned_steps(self):
        class Turns(stoker.Algorithm):
            def __init__(self, model):
                self.model = model
                self.often, self.seldom = (
                    stoker.GradientDescent(
                        stoker.Pipeline(model, squared_error), sgd(part.parameters()), device="cpu"
                    )
                    for part in (model[3], model[0])
                )

            def process_batch(self, batch):
                if loop.progress.step == 55:
                    self.seldom.process_batch(batch)
                return self.often.process_batch(batch)

        loop = build(None, {55: 1e6}, parts=Turns)
        log = loop.run(4)
        assert [(each["onset"], each["factor"]) for each in recoveries(log)] == [(55, 1)]

    def test_the_doctor_and_monitors_leave_nothing_of_the_abandoned_steps(self, tmp_path):
        monitors = [each(every_n_batches=10) for each in (GradientMonitor, ActivationMonitor)]
        loop = build(tmp_path, {95: 1e6}, EMA(0.9), *monitors, doctor=True)
        log = loop.run(steps=210)
        assert 100 in skipped_steps(log)  # The doctor traces that step.
        assert [x.code for x in log.findings if x.severity != "note"] == ["recovered"]
        (message,) = (x.message for x in log.findings if x.code == "recovered")
        assert "loss-spike" in message or "diverging" in message
        assert same_weights(loop.algorithm.model, by_hand(210, skipped_steps(log)))

    def test_a_best_score_that_is_abandoned_gives_way_to_the_earlier_one(self, tmp_path):
        class Score(SimpleExtension):
            stage = "measure"

            def do(self, *_):
                loop = self.main_loop
                is_ruined = loop.algorithm.model[3].weight.abs().max() > 100
                step = loop.progress.step
                loop.log.current_row["score/loss"] = -step if is_ruined else abs(step - 15)

        saving = Checkpoint(1, "score/loss", every_n_batches=5)
        log = build(tmp_path, ONCE, Score(every_n_batches=5), saving).run(steps=100)
        stoker.load_weights(best := network(), tmp_path, "best")
        assert recoveries(log)
        assert same_weights(best, by_hand(15))

    def test_it_does_not_go_back_past_a_change_of_settings(self, tmp_path):
        def slower(model):
            return {"optimizer": torch.optim.SGD(model.parameters(), 0.005, momentum=0.5)}

        run_until_stopped(build(tmp_path, ONCE, Send(after_n_batches=42)), steps=99)
        loop = build(tmp_path, ONCE, Send(after_n_batches=999), parts=slower, resume="override")
        log = loop.run(steps=99)
        expected = by_hand(99, skipped_steps(log), lambda step, _: 0.01 if step <= 42 else 0.005)
        assert recoveries(log)[0]["back"] == 42
        assert same_weights(loop.algorithm.model, expected)

    def test_a_loss_may_climb_only_in_reinforcement_learning(self):
        class Logs(SimpleExtension):
            def do(self, *_):
                self.main_loop.log.current_row["reward"] = 1

        drift = {step: (step - 60) / 40 * (-1) ** step for step in range(60, 161)}
        assert not build(None, drift, Logs(after_epoch=True)).run(8).findings
        with pytest.raises(stoker.StokerError, match="The loss has climbed since step"):
            build(None, drift, recover=Recover(max_tries=0)).run(8)

    def test_refusals(self):
        with pytest.raises(ValueError, match="max_tries"):
            Recover(-1)
        with pytest.raises(ValueError, match="Two Recovers"):
            build(None, (), Recover()).run(1)
        loop = build()
        with pytest.raises(ValueError, match="only once"):
            stoker.fit(loop.algorithm, iter(loop.data), steps=3, extensions=[Recover()])
        model = network()
        with (
            pytest.raises(ValueError, match="under watch"),
            stoker.watch(model, sgd(model.parameters()), extensions=[Recover()]),
        ):
            pass


class Flush(TrainingExtension):
    def after_batch(self, batch):
        self.main_loop.flush()


def killed(folder, method, count):
    """The run of `TWICE`, up to that many calls of a method that writes."""
    owner = CheckpointStore if hasattr(CheckpointStore, method) else RunWriter
    real, calls = getattr(owner, method), []

    def deadly(self, *args, **options):
        outcome = real(self, *args, **options)
        if method != "set_entry" or args[0] in ("abandoned", "recoveries"):
            calls.append(None)
            if len(calls) == count:
                if owner is RunWriter:
                    self.commit()
                os.kill(os.getpid(), signal.SIGKILL)
        return outcome

    setattr(owner, method, deadly)
    build(folder, TWICE, Checkpoint(every_n_batches=60)).run(steps=210)


class TestOnlyStepsDecide:
    @pytest.mark.parametrize(
        "extensions",
        [
            lambda: [Flush(), Checkpoint(1, every_n_batches=35, background=True)],
            lambda: [Checkpoint(every_n_seconds=0.2)],
            lambda: [Checkpoint(every_n_seconds=1000)],
        ],
    )
    def test_not_the_flushes_nor_the_checkpoints(self, tmp_path, twice, extensions):
        build(tmp_path, TWICE, *extensions()).run(steps=210)
        assert result(tmp_path) == result(twice)

    def test_not_an_error_that_an_earlier_flush_would_have_spared(self, monkeypatch):
        def parts(model):
            def check(module, inputs, output):
                if loop.progress.step == 96 and output.abs().max() > 100:
                    raise ValueError("The output is out of range.")

            model.register_forward_hook(check)
            return {}

        monkeypatch.setattr("stoker._loop.recorder._FLUSH_SECONDS", 1000)
        loop = build(None, ONCE, parts=parts)
        assert len(recoveries(loop.run(steps=100))) == 1

    @pytest.mark.parametrize(
        ("method", "count"),
        [("write", 4), ("drop_after", 2), ("rewind", 3), ("set_entry", 3), ("set_entry", 2)],
    )
    def test_not_a_kill(self, tmp_path, twice, method, count):
        assert exit_code(killed, tmp_path, method, count) == -signal.SIGKILL
        build(tmp_path, TWICE, Checkpoint(every_n_batches=60)).run(steps=210)
        assert result(tmp_path) == result(twice)

    def test_few_checkpoints_stay_for_it(self, tmp_path):
        counts = []

        class Count(SimpleExtension):
            def do(self, *_):
                counts.append(len(saved_steps(tmp_path)))

        loop = build(
            tmp_path, {400: 1e6}, Checkpoint(1, every_n_batches=25), Count(after_epoch=True)
        )
        assert min(skipped_steps(loop.run(steps=460))) == 400
        assert max(counts) == 3
        assert saved_steps(tmp_path) == [460]

    @pytest.mark.parametrize("step", [4, 160, 202])
    def test_a_fork_ends_as_its_parent(self, tmp_path, twice, step):
        build(tmp_path, TWICE, Checkpoint(every_n_batches=60), fork=(twice, step)).run(steps=210)
        assert result(tmp_path) == result(twice)

    def test_a_fork_from_before_has_no_recoveries(self, tmp_path, twice):
        log = build(tmp_path, fork=(twice, 4), recover=False).run(steps=10)
        assert (recoveries(log), details(reader_of(log))["abandoned"]) == ([], [])
        with pytest.raises(stoker.ResumeError, match="If `Recover` skipped"):
            build(tmp_path / "b", TWICE, fork=(twice, 160), recover=False).run(steps=170)

    def test_a_replay_has_the_lowered_rate(self, twice):
        batch = stoker.replay(loop := build(twice, TWICE), 30)
        loop.algorithm.process_batch(batch)
        back = recoveries(stoker.open_run(twice))[1]["back"]
        expected = by_hand(30, rate=lambda step, _: 0.01 if step <= back else 0.0025)
        assert same_weights(loop.algorithm.model, expected)
        assert stoker.replay(build(twice, TWICE), 150)[1].min() > 1e5

    def test_a_replay_across_a_skipped_batch_saves_no_file(self, tmp_path, twice):
        shutil.copytree(twice, run := tmp_path / "copy", ignore=shutil.ignore_patterns("spikes"))
        stoker.replay(build(run, TWICE), 152)
        assert not (run / "spikes").exists()


def on_two_ranks(folder, is_sharded):
    def parts(model):
        return {"optimizer": sgd((stoker.shard_model(model) if is_sharded else model).parameters())}

    with two_ranks(0, folder):
        for name, extensions in {"a": [], "b": [Flush(), Checkpoint(every_n_batches=30)]}.items():
            log = build(folder / name, {25: 1e6}, *extensions, parts=parts).run(steps=30)
            dist.all_gather_object(both := [None, None], (log.findings, skipped_steps(log)))
            assert both[0] == both[1]
            assert both[0][1] == set(range(25, 31))


def two_optimizers(model):
    return {"optimizer": [sgd(model[0].parameters()), sgd(model[3].parameters())]}


def frozen(model):
    model[0].requires_grad_(False)
    return {}


class TestSetUps:
    @pytest.mark.parametrize("is_sharded", [False, True])
    def test_two_ranks(self, tmp_path, is_sharded):
        assert exit_code(on_two_ranks, tmp_path, is_sharded) == 0
        assert result(tmp_path / "a") == result(tmp_path / "b")

    def test_two_optimizers_and_workers(self, twice):
        (loop := build(None, TWICE, parts=two_optimizers)).run(steps=210)
        assert [x.tolist() for x in loop.algorithm.model.parameters()] == result(twice)["weights"]
        log = (loop := build(None, {25: 1e6}, workers=1)).run(steps=30)
        assert same_weights(loop.algorithm.model, by_hand(30, range(25, 31)))
        assert [x.code for x in log.findings] == ["recovered", "skipped-batch"]

    @pytest.mark.parametrize(
        "parts", [lambda _: {"accumulate": 2}, lambda _: {"tune": True}, frozen]
    )
    def test_options(self, tmp_path, parts):
        saving = Checkpoint(trainable_only=parts is frozen)
        log = build(tmp_path, {55: 1e6}, saving, parts=parts).run(4)
        assert len(recoveries(log)) == 1
        assert max(points(log, "batch/loss").values()) < 2

    def test_a_compiled_step_gives_its_norm_and_takes_the_lower_rate(self, monkeypatch, twice):
        runs = []

        def interpret(graph, *_):
            return lambda tensors: runs.append(loop.progress.step + 1) or graph(*tensors)

        monkeypatch.setattr("stoker._compat.compiler.compile_graph", interpret)
        log = (loop := build(None, TWICE, parts=lambda _: {"compile": "step"})).run(steps=210)
        assert runs[-1] == 204
        assert recoveries(log)[0]["cause"] == recoveries(stoker.open_run(twice))[0]["cause"]
        weights = [torch.tensor(each) for each in result(twice)["weights"]]
        torch.testing.assert_close(list(loop.algorithm.model.parameters()), weights)

    def test_object_storage_on_a_new_machine(self, tmp_path, monkeypatch):
        monkeypatch.setenv("STOKER_CACHE", str(tmp_path / "cache"))
        Watched.reset()

        def script(stop):
            extensions = [Checkpoint(1), Send(after_n_batches=stop)]
            return build("watched://bucket/a", ONCE, *extensions, resume="override")

        run_until_stopped(script(70), steps=100)
        shutil.rmtree(tmp_path / "cache")
        log = (loop := script(999)).run(steps=100)
        assert recoveries(log)[0]["back"] == 34
        assert same_weights(loop.algorithm.model, by_hand(100, skipped_steps(log)))
        assert not {1, 70} & set(Watched.steps())


@pytest.mark.parametrize("has_folder", [False, True])
def test_the_output_tells_a_rollback_from_a_resume(has_folder, tmp_path, capsys):
    loop = build(tmp_path if has_folder else None, ONCE, stoker.extensions.Printing())
    loop.run(steps=120)
    out = capsys.readouterr().out
    assert "Rolled back to the nearest saved state, at step" in out
    assert "Resumed" not in out
    loop.run(steps=121)
    assert "Resumed at step 120" in capsys.readouterr().out
