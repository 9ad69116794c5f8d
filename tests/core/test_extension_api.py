"""What the built-in extensions do, a user's can: these use only names from the reference."""

import contextlib
import copy
import pickle
import signal
import typing

import pytest
import torch
import toys
from interruptions import Send

import stoker
from stoker import Finding, MainLoop, StokerError, StokerWarning, examine, fit
from stoker.extensions import (
    EMA,
    Checkpoint,
    EarlyStopping,
    GradientMonitor,
    SimpleExtension,
    StepScheduler,
    TrainingExtension,
    Validation,
)


def with_a_bad_batch():
    batches = list(toys.loader())
    batches[2][0][0, 0] = torch.nan
    return batches


class OwnAverage(TrainingExtension):
    stage, leads_stage, uses_rng, per_process_state = "measure", True, False, False

    def __init__(self, model):
        self.module = copy.deepcopy(model).requires_grad_(False)

    def after_batch(self, batch):
        if not self.main_loop.progress.step_was_skipped:
            model = self.main_loop.algorithm.model
            for mean, new in zip(self.module.parameters(), model.parameters(), strict=True):
                mean.lerp_(new.detach(), 0.25)


def test_a_users_average_is_the_built_in_one():
    algorithm = toys.descent(on_nonfinite="skip")
    own, ema = OwnAverage(algorithm.model), EMA(0.75)
    log = MainLoop(algorithm, with_a_bad_batch(), [own, ema]).run(2)
    assert log.status["skipped_steps"] == 2
    torch.testing.assert_close(list(own.module.parameters()), list(ema.module.parameters()))


class OwnMonitor(TrainingExtension):
    def before_batch(self, batch):
        loop = self.main_loop
        loop.around_next_step(loop.algorithm.register_gradient_hook(self.measure))

    def measure(self, gradients):
        self.norm = torch.nn.utils.get_total_norm(list(gradients.values()))

    def after_batch(self, batch):
        self.main_loop.log.current_row["norm"] = self.norm


def test_a_users_monitor_sees_what_the_built_in_one_does():
    algorithm = toys.descent(clip_norm=0.01, micro_batch_size=4)
    log = fit(
        algorithm,
        toys.loader(),
        epochs=1,
        extensions=[OwnMonitor(), GradientMonitor(after_batch=True)],
    )
    assert log.series("norm").values == pytest.approx(log.series("grads/total/norm").values)


@pytest.mark.parametrize("callback", ["before_batch", "after_batch", "on_row", "on_interrupt"])
def test_a_checkpoint_from_any_callback_resumes_exactly(tmp_path, callback):
    def train(folder, stop=None):
        algorithm = toys.descent()
        scheduler = torch.optim.lr_scheduler.ExponentialLR(algorithm.optimizer, 0.9)
        saver = toys.on(**{callback: lambda loop, *_: loop.save_checkpoint(keep=1)})
        extensions = [saver, StepScheduler(scheduler, after_batch=True), Send(after_n_batches=stop)]
        data = toys.loader(shuffle=True)
        MainLoop(algorithm, data, extensions, run_dir=tmp_path / folder).run(steps=8)
        return algorithm.model

    with pytest.raises(SystemExit):
        train("parts", stop=3)
    assert [path.name for path in (tmp_path / "parts/checkpoints").iterdir()] == ["step-00000003"]
    assert toys.same_weights(train("parts"), train("whole"))


def test_an_extra_checkpoint_keeps_the_best_one_known(tmp_path):
    saver = toys.on(after_training=lambda loop: loop.save_checkpoint(keep=1))
    extensions = [toys.Script([1.0, 2.0]), Checkpoint(best="score/loss"), saver]
    MainLoop(toys.Echo(), toys.ones(2), extensions, run_dir=tmp_path).run(2)
    stoker.load_weights(model := toys.Echo().model, tmp_path, "best")
    assert model.weight == 2


def test_saving_at_the_wrong_time_is_explained(tmp_path):
    early = toys.on(before_batch=lambda loop, _: loop.save_checkpoint())
    with pytest.raises(StokerError, match="pass run_dir"):
        MainLoop(toys.Echo(), toys.ones(1), [early]).run(1)
    loop = MainLoop(toys.Echo(), toys.ones(1), [early], run_dir=tmp_path)
    with pytest.raises(StokerError, match="only during run"):
        loop.save_checkpoint()
    saver = Checkpoint(after_epoch=False)
    loop.extensions = [toys.on(before_batch=lambda *_: saver.do("before_batch")), saver]
    with pytest.warns(StokerWarning, match="middle of a step"):
        loop.run(1)
    loop.extensions = [
        toys.on(after_batch=raising(KeyError()), on_error=lambda m, _: m.save_checkpoint())
    ]
    with pytest.warns(StokerWarning, match="failed before the checkpoint"), pytest.raises(KeyError):
        loop.run(2)


def test_a_users_check_hooks_the_model_and_an_extension_adds_findings():
    def uses_dropout(patient):
        modes = []
        patient.model[3].register_forward_hook(lambda layer, *_: modes.append(layer.training))
        patient.algorithm.process_batch(patient.batches(2)[-1])
        yield Finding("dropout", "note", "3", 0, f"On: {modes[0]}.", "None.")

    algorithm = toys.descent()
    [found] = examine(algorithm, toys.loader(), checks=[uses_dropout]).findings
    assert not algorithm.model[3]._forward_hooks
    assert (found.where, found.message) == ("3", "On: True.")
    adder = toys.on(after_training=lambda loop: loop.log.add_finding(found))
    assert MainLoop(toys.Echo(), toys.ones(1), [adder]).run(1).findings == [found]


def raising(error):
    def fail(*_):
        raise error

    return fail


@pytest.mark.parametrize(
    ("act", "leaves", "before"),
    [
        (lambda *_: None, None, "on_row"),
        (raising(KeyError()), KeyError, "on_error"),
        (raising(KeyboardInterrupt()), KeyboardInterrupt, "before_training"),
        (raising(SystemExit()), SystemExit, "before_training"),
        (lambda *_: signal.raise_signal(signal.SIGTERM), SystemExit, "on_interrupt"),
    ],
)
def test_close_runs_once_and_last_however_the_run_ends(act, leaves, before, tmp_path):
    seen = []
    names = ("before_training", "on_row", "after_training", "on_error", "on_interrupt", "close")
    watcher = toys.on(**{name: lambda *_, name=name: seen.append(name) for name in names})
    writer = toys.on(after_batch=act, close=lambda loop: loop.log.current_row.update(closed=1))
    loop = MainLoop(toys.Echo(), toys.ones(2), [watcher, writer], run_dir=tmp_path)
    with pytest.raises(leaves) if leaves else contextlib.nullcontext():
        loop.run(1)
    assert (seen[-2:], seen.count("close")) == ([before, "close"], 1)
    assert stoker.open_run(tmp_path).last("closed") == 1


def test_a_close_that_fails_hides_neither_the_error_nor_the_others():
    closed = []
    broken = toys.on(close=lambda _: 1 / 0, after_batch=raising(KeyError("mine")))
    loop = MainLoop(toys.Echo(), toys.ones(2), [broken, toys.on(close=closed.append)])
    with pytest.warns(StokerWarning, match="On.close raised Zero"), pytest.raises(KeyError):
        loop.run(1)
    assert closed == [loop]


def test_a_promise_to_draw_nothing_does_not_pass_to_an_override():
    class Drawing(EarlyStopping):
        def after_batch(self, batch):
            torch.rand(1)

    class Honest(TrainingExtension):
        uses_rng = False
        after_batch = Drawing.after_batch

    def moves_the_state(extension):
        before = (algorithm := toys.Echo()) and torch.get_rng_state()
        MainLoop(algorithm, toys.ones(2), [extension]).run(1)
        return not torch.equal(before, torch.get_rng_state())

    assert not moves_the_state(Drawing("train/loss", 1))
    assert moves_the_state(Honest())
    sampler = type(toys.on(after_epoch=lambda _: torch.rand(1)))
    assert not moves_the_state(type("Both", (EMA, sampler), {})(0.5))


@pytest.mark.parametrize(("resets", "count"), [(True, 12), (False, 14)])
def test_state_is_reset_for_a_new_loop_only_on_request(resets, count):
    class Counter(SimpleExtension):
        _resets_state, count = resets, 10

        def do(self, which_callback, *args):
            self.count += 1

        def state_dict(self):
            return {"count": self.count}

        def load_state_dict(self, state):
            self.count = state["count"]

    counter = Counter(after_batch=True)
    for _ in range(2):
        MainLoop(toys.Echo(), toys.ones(2), [counter]).run(1)
    assert counter.count == count


def test_validate_every_holds_for_its_own_loop_only():
    def steps(loop):
        return list(toys.points(loop.run(1), "valid/loss"))

    shared = [Validation(toys.ones(1))]
    first = stoker.make_loop(toys.Echo(), toys.ones(6), extensions=shared, validate_every=2)
    assert steps(stoker.make_loop(toys.Echo(), toys.ones(6), extensions=shared)) == [6]
    assert steps(first) == [2, 4, 6]
    assert steps(
        stoker.make_loop(toys.Echo(), toys.ones(6), extensions=shared, validate_every=3)
    ) == [3, 6]
    assert steps(MainLoop(toys.Echo(), toys.ones(6), shared)) == [6]
    late = stoker.make_loop(toys.Echo(), toys.ones(6), validate_every=2)
    late.extensions += shared
    assert steps(late) == [6]


def test_an_extension_may_be_generic():
    class Typed(TrainingExtension, typing.Generic[typing.AnyStr]):
        pass

    assert Typed[str]().name == "Typed"


def test_progress_knows_the_planned_length():
    seen = []
    watcher = toys.on(
        after_batch=lambda loop, _: seen.append((loop.progress.epoch, loop.progress.total_steps))
    )
    loop = MainLoop(toys.Echo(), toys.ones(2), [watcher])
    loop.run(epochs=2, steps=3)
    loop.run(epochs=2, steps=9)
    assert seen == [(1, 3), (1, 3), (2, 3), (2, 4)]


def test_a_ctrl_c_in_one_close_does_not_skip_the_others():
    closed = []
    extensions = [toys.on(close=raising(KeyboardInterrupt())), toys.on(close=closed.append)]
    with pytest.raises(KeyboardInterrupt):
        MainLoop(toys.Echo(), toys.ones(1), extensions).run(1)
    assert len(closed) == 1


def test_hooks_for_a_step_that_never_came_are_removed():
    algorithm, monitor = toys.descent(), OwnMonitor()
    with pytest.raises(KeyError):
        MainLoop(
            algorithm, toys.loader(), [monitor, toys.on(before_batch=raising(KeyError()))]
        ).run(1)
    algorithm.process_batch(toys.dataset()[:])
    assert not hasattr(monitor, "norm")


def test_an_algorithm_can_be_copied_during_a_run():
    copies = []
    copier = toys.on(
        after_epoch=lambda loop: copies.append(pickle.loads(pickle.dumps(loop.algorithm)))
    )
    fit(algorithm := toys.descent(), toys.loader(), epochs=1, extensions=[copier])
    assert toys.same_weights(copies[0].model, algorithm.model)


def test_two_requests_in_one_step_keep_the_best_and_draw_nothing(tmp_path):
    extensions = [
        toys.on(after_batch=lambda m, _: m.log.current_row.update(loss=m.progress.step)),
        Checkpoint(best="loss"),
        toys.on(after_batch=lambda m, _: m.save_checkpoint(keep=1)),
        toys.on(state_dict=lambda _: {"noise": torch.rand(1)}),
    ]
    before = (algorithm := toys.Echo()) and torch.get_rng_state()
    MainLoop(algorithm, toys.ones(3), extensions, run_dir=tmp_path).run(1)
    assert torch.equal(before, torch.get_rng_state())
    stoker.load_weights(algorithm.model, tmp_path, "best")
    assert algorithm.model.weight == 1


def test_nothing_is_saved_after_the_last_checkpoint(tmp_path):
    late = toys.on(after_last_checkpoint=lambda loop: loop.save_checkpoint())
    with pytest.raises(StokerError, match="from before_training to after_training"):
        MainLoop(toys.Echo(), toys.ones(1), [late], run_dir=tmp_path).run(1)
