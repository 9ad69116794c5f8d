import gc
import json
import pickle
import random
import signal
import subprocess
import sys
import warnings
import weakref

import numpy as np
import pytest
import torch
import toys
from torch import nn
from torch.nn import functional

import stoker
from stoker import StokerError, StokerWarning, open_run, watch
from stoker import extensions as ext
from stoker._watch import transfers


def parts(seed=0):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Linear(8, 1))
    return model, torch.optim.Adam(model.parameters(), lr=0.01)


def update(model, optimizer):
    noise = random.random() + np.random.rand()
    loss = functional.mse_loss(model(torch.randn(6, 4) * noise), torch.randn(6, 1))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss


def train(run, model, optimizer, epochs=2, steps=5):
    losses = []
    for _ in range(epochs):
        for _ in range(steps):
            losses.append(update(model, optimizer))
            run and run.step(losses[-1], {"metric/twice": 2 * losses[-1]})
        run and run.end_epoch()
    return [loss.item() for loss in losses]


class Calls(ext.TrainingExtension):
    def __init__(self):
        self.calls, self.rows = [], {}

    def dispatch(self, callback_name, *args):
        torch.rand(1), random.random(), np.random.rand()
        if callback_name == "on_row":
            assert args[0] not in self.rows
            self.rows[args[0]] = args[1]
        else:
            self.calls.append(callback_name)

    def close(self):
        self.calls.append("close")


def test_the_folder_holds_the_loops_own_numbers(tmp_path):
    model, optimizer = parts()
    with watch(model, optimizer, tmp_path / "a", config={"width": 8}, steps=20) as run:
        run.record({"valid/loss": 9.0, "note": "text"})
        losses = train(run, model, optimizer)
        run.record({"valid/loss": torch.tensor(0.5)})
        run.flush()
        assert open_run(tmp_path / "a").status["state"] == "running"
    stored = open_run(tmp_path / "a")
    assert stored.series("batch/loss").values.tolist() == losses
    assert stored.series("batch/metric/twice").steps.tolist() == list(range(1, 11))
    assert stored.series("train/loss").values == pytest.approx(np.reshape(losses, (2, 5)).mean(1))
    assert [list(x) for x in stored.series("valid/loss")] == [[0, 10], [9.0, 0.5]]
    assert "train/lr" not in stored.keys()  # noqa: SIM118
    assert (stored.config, run.log.last("note")) == ({"width": 8}, "text")
    command = [sys.executable, "-m", "stoker", "show", tmp_path / "a", "--json"]
    shown = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
    assert (shown["state"], shown["epoch"], shown["progress"]) == ("finished", 2, 0.5)
    assert shown["settings"]["optimizer.lr"] == 0.01
    assert shown["starts"][0]["versions"]["torch"] == torch.__version__


def test_it_changes_no_weight_no_random_state_and_no_signal_handler(tmp_path):
    def outcome(extensions):
        model, optimizer = parts()
        stoker.seed_everything(1)
        if extensions:
            with watch(model, optimizer, tmp_path, extensions=extensions) as run:
                assert [signal.getsignal(each) for each in signals] == handlers
                train(run, model, optimizer)
        else:
            train(None, model, optimizer)
        state = [tensor.tolist() for tensor in model.state_dict().values()]
        return state, torch.rand(1).item(), random.random(), np.random.rand()

    signals = (signal.SIGINT, signal.SIGTERM)
    handlers = [signal.getsignal(each) for each in signals]
    monitors = [ext.GradientMonitor(), ext.WeightMonitor(), ext.ActivationMonitor()]
    others = [ext.TensorBoard(), ext.Timing(), ext.Printing(), ext.ProgressBar(), Calls()]
    assert outcome(monitors + others) == outcome(None)
    prefixes = {key.partition("/")[0] for key in open_run(tmp_path).keys()}  # noqa: SIM118
    assert prefixes >= {"grads", "updates", "weights", "activations", "time"}


def test_the_monitors_measure_the_step_and_not_the_validation_before_it():
    model, optimizer = parts()
    monitors = [kind(every_n_batches=2) for kind in (ext.GradientMonitor, ext.ActivationMonitor)]
    with watch(model, optimizer, extensions=monitors, doctor=False) as run:
        run.step(update(model, optimizer))
        with torch.no_grad():
            model(torch.full((6, 4), 1e3))
        model.eval()(torch.full((6, 4), 1e3))
        saved = pickle.dumps(model)
        assert b"stoker" not in saved
        assert pickle.loads(saved)(torch.ones(2, 4)).equal(model(torch.ones(2, 4)))
        outputs = []
        model.train()[0].register_forward_hook(lambda _, __, output: outputs.append(output))
        run.step(update(model, optimizer))
    assert run.log.last("activations/0/mean") == pytest.approx(outputs[0].mean().item(), rel=1e-5)
    assert run.log.last("grads/0.weight/norm") == pytest.approx(model[0].weight.grad.norm().item())


@pytest.mark.parametrize(
    ("error", "callback", "state"),
    [
        (None, "after_training", "finished"),
        (SystemExit(0), "after_training", "finished"),
        (ValueError("broken"), "on_error", "failed"),
        (KeyboardInterrupt(), "on_interrupt", "interrupted"),
    ],
)
def test_the_callbacks_order_and_the_state_for_each_ending(tmp_path, error, callback, state):
    calls, raised = Calls(), None
    try:
        with watch(*parts(), tmp_path, extensions=[calls], doctor=False) as run:
            run.step(1.0)
            run.end_epoch()
            run.end_epoch()
            run.step(2.0)
            if error:
                raise error
    except BaseException as caught:
        raised = caught
    step = ["after_batch", "before_batch"]
    start = ["before_training", "before_epoch", "before_batch"]
    assert calls.calls == [*start, *step, "after_epoch", "before_epoch", *step, callback, "close"]
    assert {step: row["batch/loss"] for step, row in calls.rows.items()} == {1: 1.0, 2: 2.0}
    status = open_run(tmp_path).status
    assert (raised, status["state"], status["iterations_done"]) == (error, state, 2)
    assert status.get("error") == ("ValueError: broken" if state == "failed" else None)


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_an_error_before_the_doctor_has_begun_comes_alone(error):
    class Early(ext.TrainingExtension):
        stage = "measure"

        def before_training(self):
            raise error

    with warnings.catch_warnings():
        warnings.simplefilter("error", StokerWarning)
        with pytest.raises(error), watch(*parts(), extensions=[Early()]):
            pass


def test_the_rate_is_the_one_that_each_optimizer_used():
    (first, one), (second, other) = parts(), parts()
    scheduler = torch.optim.lr_scheduler.ExponentialLR(one, 0.5)
    monitor = ext.WeightMonitor(after_training=True)
    with watch({"train": first, "b": second}, [one, other], extensions=[monitor]) as run:
        for _ in range(3):
            loss = update(first, one)
            scheduler.step()
            run.step(loss)
    assert run.log.series("batch/lr").values.tolist() == [0.01, 0.005, 0.0025]
    assert run.log.series("batch/lr/1").values.tolist() == [0.01] * 3
    assert run.log.last("weights/train.0.bias/size") == 8


def test_a_mean_that_the_user_records_stays():
    with watch(*parts(), doctor=False) as run:
        run.step(1.0, {"metric/a": np.float32(2), "metric/b": torch.tensor([True])})
        run.record({"train/loss": 7.0})
        run.end_epoch()
    assert [run.log.last(f"train/{key}") for key in ("loss", "metric/a", "metric/b")] == [7, 2, 1]


def test_it_keeps_no_graph_and_frees_the_model(tmp_path):
    model, optimizer = parts()
    gc.disable()
    try:
        with watch(
            model, optimizer, tmp_path, extensions=[ext.GradientMonitor()], doctor=False
        ) as run:
            inputs = torch.randn(6, 4)
            run.step(model(inputs).mean(), {"one": model(inputs).mean().reshape(1)})
            inputs = weakref.ref(inputs)
            assert inputs() is None
        model, optimizer = weakref.ref(model), None
        assert model() is None
    finally:
        gc.enable()


def test_a_step_does_not_wait_for_a_copy_and_its_row_comes_whole_later(monkeypatch):
    class Copy:
        """A CUDA event, for a copy that ends only when something waits for it."""

        is_done = False

        def query(self):
            return self.is_done

        def synchronize(self):
            self.is_done = True

    def start_copy(key, value, events):
        events.append(copy)
        return value.detach().reshape(())

    copy, calls = Copy(), Calls()
    monkeypatch.setattr(transfers, "_start_copy", start_copy)
    monkeypatch.setattr("stoker._loop.recorder._FLUSH_STEPS", 2)
    with watch(*parts(), extensions=[calls], doctor=False) as run:
        for step in range(1, 10):
            run.step(torch.tensor([float(step)]) if step > 3 else float(step))
            run.record({"own": step})
        assert (copy.is_done, list(calls.rows)) == (False, [1, 2, 3])
    assert [(row["batch/loss"], row["own"]) for row in calls.rows.values()] == [
        (step, step) for step in range(1, 10)
    ]


@pytest.mark.gpu
def test_values_on_an_accelerator_are_those_of_their_step(accelerator):
    value = torch.zeros((), device=accelerator)
    with watch(*parts(), doctor=False) as run:
        for _ in range(5):
            run.step(value.add_(1))
    assert run.log.series("batch/loss").values.tolist() == [1, 2, 3, 4, 5]


@pytest.mark.parametrize("records_first", [True, False])
def test_early_stopping_sets_should_stop(records_first):
    with watch(*parts(), extensions=[ext.EarlyStopping("valid/loss", 2)], doctor=False) as run:
        for score in (3, 2, 4, 4, 1):
            run.step(1.0)
            records_first or run.end_epoch()
            run.record({"valid/loss": score})
            run.end_epoch()
            if run.should_stop:
                break
    assert run.log.status["iterations_done"] == 4
    assert "not improved" in run.log.status["stop_reason"]


def test_a_stop_that_the_loop_ignores_is_warned_of_once():
    stop = ext.FinishAfter(after_n_batches=2)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with watch(*parts(), extensions=[stop], doctor=False) as run:
            for _ in range(5):
                run.step(1.0)
    [warning] = caught
    assert warning.category is StokerWarning
    assert "if run.should_stop: break" in str(warning.message)
    assert run.log.status["stop_reason"] is None


@pytest.mark.parametrize(
    ("make", "fix"),
    [
        (ext.Checkpoint, "start_step="),
        (lambda: ext.Validation(toys.loader()), "run.record"),
        (lambda: ext.Schedule({"a": 1}, "a", float), "Set the value in your loop"),
        (lambda: ext.EarlyStopping("valid/loss", 1, restore_best=True), "Leave it out"),
    ],
)
def test_an_extension_that_needs_stokers_loop_is_refused(make, fix):
    with pytest.raises(StokerError, match=f"does not work under watch.*{fix}"):
        watch(*parts(), extensions=[make()])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda run: run.step(torch.ones(3)), r"'loss' is of shape \(3,\). Pass its mean"),
        (lambda run: run.step({"loss": 1.0}), "'loss' is a dict"),
        (lambda run: run.step(1.0, {"a": "text"}), "Text and media go to run.record"),
        (lambda run: run.step(1.0, 0.9), "takes values by key"),
        (lambda run: run.step(1.0, {"loss": 1.0}), "first argument"),
        (lambda run: run.step(1.0, {1: 1.0}), "A key is a name"),
        (lambda run: run.record({"a": [1, 2]}), "'a' was given a list"),
        (lambda run: run.__enter__(), "entered before"),
    ],
)
def test_a_wrong_call_is_explained_and_counts_no_step(call, message):
    with watch(*parts(), doctor=False) as run:
        with pytest.raises(StokerError, match=message):
            call(run)
        run.step(2.0)
    assert toys.points(run.log, "batch/loss") == {1: 2.0}


def test_calls_outside_the_block_and_wrong_parts_are_explained():
    model, optimizer = parts()
    run = watch(model, optimizer, doctor=False)
    with pytest.raises(StokerError, match="run.step works only inside.*has not begun"):
        run.step(1.0)
    with run:
        pass
    with pytest.raises(StokerError, match="run.record works only inside.*has ended"):
        run.record({"a": 1})
    with pytest.raises(StokerError, match="as model a torch Module.*got a Adam"):
        watch(optimizer, model)
    with pytest.raises(StokerError, match="as optimizer a torch Optimizer.*got a str"):
        watch(model, "runs/a")


def test_a_doctor_whose_methods_watch_would_drop_gets_a_warning():
    class Quieter(ext.Doctor):
        def __init__(self):
            super().__init__(ignore=["overfitting"])

    class Louder(Quieter):
        def on_row(self, step, row):
            raise AssertionError

    model, optimizer = parts()
    with warnings.catch_warnings(action="error"):
        watch(model, optimizer, extensions=[Quieter()])
    with pytest.warns(StokerWarning, match="does not call Louder's own on_row"):
        watch(model, optimizer, extensions=[Louder()])
