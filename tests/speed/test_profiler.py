"""Delays are planted in known places, and the profile must find them there."""

import json
import time

import pytest
import torch
import toys
from processes.launching import ONE_MACHINE, agent
from speed.small_runs import assert_same, batches, descent, history
from torch import nn
from torch.nn import functional
from torch.profiler import profile, record_function
from torch.utils.data import DataLoader
from typer.testing import CliRunner

import stoker
from stoker import Algorithm, GradientDescent, Pipeline, StokerWarning, fit
from stoker._algorithms.updater import Updater
from stoker._cli.commands import app
from stoker.evaluation import Classification
from stoker.extensions import ActivationMonitor, Checkpoint, Profiler

DELAY = 0.03
QUIET = {"progress": False, "doctor": False}


class Wait(torch.autograd.Function):
    @staticmethod
    def forward(context, inputs, forward, backward):
        time.sleep(forward)
        context.seconds = backward
        return inputs.clone()

    @staticmethod
    def backward(context, gradient):
        time.sleep(context.seconds)
        return gradient, None, None


class Slow(nn.Module):
    def __init__(self, forward=0.0, backward=0.0):
        super().__init__()
        self.delays = (forward, backward)

    def forward(self, inputs):
        return Wait.apply(inputs, *self.delays)


class SlowSGD(torch.optim.Optimizer):
    def __init__(self, parameters, delay):
        super().__init__(parameters, {"lr": 0.1, "delay": delay})

    def step(self):
        time.sleep(self.defaults["delay"])


def slow_model(forward=0.0, backward=0.0):
    model = nn.Sequential(nn.Linear(6, 8), nn.Sequential(), nn.Linear(8, 3))
    model[1].add_module("slow", Slow(forward, backward))
    return model


def slow_loader(delay, count=3):
    return DataLoader(batches(*[4] * count), None, collate_fn=lambda x: time.sleep(delay) or x)


def profiled(algorithm, data, steps=1, **options):
    extensions = [Profiler(steps, after=1)]
    log = fit(algorithm, data, steps=1 + steps, extensions=extensions, **QUIET, **options)
    return log.status["profiler"]


def seconds(rows, key="seconds"):
    """Load only ever lengthens a step, so tests state lower bounds."""
    return {row["name"]: row[key] for row in rows}


def by_hand(model, optimizer, data, run):
    for inputs, targets in data:
        loss = functional.cross_entropy(model(inputs), targets)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        run.step(loss)


@pytest.mark.parametrize("part", ["data", "forward", "backward", "update"])
@pytest.mark.parametrize("is_watched", [False, True])
def test_it_finds_a_delay_in_each_part(part, is_watched):
    delay = dict.fromkeys(["data", "forward", "backward", "update"], 0.0) | {part: DELAY}
    model, data = slow_model(delay["forward"], delay["backward"]), slow_loader(delay["data"])
    optimizer = SlowSGD(model.parameters(), delay["update"])
    if is_watched:
        with stoker.watch(model, optimizer, doctor=False, extensions=[Profiler(2, 1)]) as run:
            by_hand(model, optimizer, data, run)
        found = run.log.status["profiler"]
    else:
        found = profiled(descent(model, optimizer), data, steps=2)
    assert (found["first_step"], found["steps"], found["trace"]) == (2, 2, None)
    assert seconds(found["parts"])[part] >= DELAY
    if part in ("forward", "backward"):
        assert seconds(found["modules"], f"{part}_seconds")["1.slow"] >= DELAY
        operator = "Wait" if part == "forward" else "WaitBackward"
        assert seconds(found["operators"])[operator] >= DELAY
        assert seconds(found["operators"], "calls")[operator] == 1


def test_the_parts_add_up_to_the_steps_in_the_trace(tmp_path):
    found = profiled(toys.descent(), toys.loader(), steps=2, run_dir=tmp_path)
    events = json.loads((tmp_path / found["trace"]).read_text())["traceEvents"]
    steps = [event["dur"] / 1e6 for event in events if event["name"] == "stoker.step"]
    parts = seconds(found["parts"])
    assert list(parts) == ["data", "forward", "backward", "update", "other"]
    assert len(steps) == 2
    assert sum(parts.values()) - parts["data"] == pytest.approx(sum(steps) / 2, rel=1e-3)
    assert sum(event["name"] == "module: 4" for event in events) == 2
    arrows = [event["id"] for event in events if event["ph"] == "s"]
    assert len(set(arrows)) == len(arrows) > 0


@pytest.mark.parametrize("options", [{"accumulate": 2}, {"micro_batch_size": 2}])
def test_it_counts_each_pass_of_a_step(options):
    found = profiled(descent(slow_model(DELAY, DELAY), **options), batches(4, 4, 4, 4))
    assert min(seconds(found["parts"])[part] for part in ("forward", "backward")) >= 2 * DELAY


def test_it_finds_the_passes_within_a_closure():
    model = slow_model(DELAY / 3, DELAY / 3)
    found = profiled(descent(model, torch.optim.LBFGS(model.parameters(), max_iter=2)), batches(4))
    passes = seconds(found["operators"], "calls")["Wait"]
    assert passes > 1
    assert seconds(found["parts"])["forward"] >= passes * DELAY / 3
    assert seconds(found["parts"])["backward"] >= passes * DELAY / 3


class Two(Algorithm):
    def __init__(self):
        self.critic, self.generator = descent(slow_model(DELAY)), descent(slow_model(0, DELAY))

    def process_batch(self, batch):
        self.critic.process_batch(batch)
        return self.generator.process_batch(batch)


def test_it_names_the_modules_of_several_models():
    modules = profiled(Two(), batches(4))["modules"]
    assert seconds(modules, "forward_seconds")["critic.1.slow"] >= DELAY
    assert seconds(modules, "backward_seconds")["generator.1.slow"] >= DELAY


def test_it_records_no_validation():
    extensions = [Profiler(2, after=1)]
    options = {"steps": 3, "validate_every": 1, "extensions": extensions, **QUIET}
    log = fit(descent(slow_model()), batches(4), batches(4, 4), **options)
    assert seconds(log.status["profiler"]["operators"], "calls")["Wait"] == 1


def test_a_compiled_step_is_one_part_and_gets_no_hooks():
    class Whole(GradientDescent):
        def process_batch(self, batch):
            [updater] = self.find_parts(Updater).values()
            assert not any(module._forward_hooks for module in self.model.modules())
            with record_function("stoker.compiled_step"):
                result = updater.compute_gradients(batch)
                updater.apply_gradients()
            updater.is_compiled = True
            return result

    model = slow_model(DELAY)
    algorithm = Whole(Pipeline(model, Classification(3)), SlowSGD(model.parameters(), 0))
    found = profiled(algorithm, batches(4))
    assert list(seconds(found["parts"])) == ["data", "compiled step", "other"]
    assert seconds(found["operators"])["Wait"] >= DELAY
    assert seconds(found["operators"], "calls")["compiled kernels"] == 1
    assert found["modules"] == []


def test_compiling_is_a_part_of_its_own(programs):
    algorithm = descent(nn.Linear(6, 3), compile="step")
    log = fit(algorithm, batches(4), steps=4, extensions=[Profiler(steps=3, after=1)], **QUIET)
    found = log.status["profiler"]
    assert {"compiling", "compiled step"} <= seconds(found["parts"]).keys()
    assert "PythonDispatchMode" not in seconds(found["operators"])


def test_a_compiled_model_is_not_compiled_again(graphs):
    found = profiled(descent(nn.Linear(6, 3), compile=True), batches(4))
    assert len(graphs) == 1
    assert {"forward", "backward", "update"} <= seconds(found["parts"]).keys()


def train(*extensions, steps=8, **options):
    algorithm, data = toys.descent(), toys.loader(shuffle=True)
    log = fit(algorithm, data, steps=steps, extensions=extensions, progress=False, **options)
    return log, (toys.weights(algorithm.model), history(log), torch.get_rng_state())


class Killed(BaseException):
    """Like a kill, it gets no checkpoint."""


def kill_after(step):
    def kill(loop, batch):
        if loop.progress.step == step:
            raise Killed

    return toys.on(before_batch=kill)


def test_it_changes_nothing():
    assert_same(train(Profiler(2, 1), ActivationMonitor(every_n_batches=1))[1], train()[1])


@pytest.mark.parametrize(
    ("saved", "killed", "first_step"), [(1, 5, 4), (3, 3, 6), (5, 6, 3)], ids=str
)
def test_a_kill_loses_no_profile(tmp_path, saved, killed, first_step):
    def extensions():
        return [Profiler(2, after=2), Checkpoint(after_n_batches=saved)]

    with pytest.raises(Killed):
        train(*extensions(), kill_after(killed), run_dir=tmp_path, doctor=False)
    before = stoker.open_run(tmp_path).status["profiler"]
    log, outcome = train(*extensions(), kill_after(None), run_dir=tmp_path, doctor=False)
    assert_same(outcome, train(doctor=False)[1])
    found = stoker.open_run(tmp_path).status["profiler"]
    assert (found["first_step"], found["steps"]) == (first_step, 2)
    assert (found == before) == (saved == 5)
    assert (tmp_path / found["trace"]).exists()
    assert log.status["resume_check"] != "differs"


def test_a_watched_run_keeps_its_profile_and_its_weights(tmp_path):
    def watched(model, folder, extensions, **options):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with stoker.watch(model, optimizer, folder, extensions=extensions, **options) as run:
            by_hand(model, optimizer, batches(8, 8, 8), run)
        return run.log.status.get("profiler")

    watched(plain := toys.network(), None, [], doctor=False)
    first = watched(model := toys.network(), tmp_path, [Profiler(2, 1)], quiet=True)
    assert toys.same_weights(model, plain)
    assert first["steps"] == 2
    assert watched(model, tmp_path, [Profiler(2, 1)], start_step=3, doctor=False) == first


def show(*arguments):
    result = CliRunner().invoke(app, ["show", *map(str, arguments)])
    assert result.exit_code == 0, result.output
    return result.output


def test_show_prints_it(tmp_path):
    model = slow_model(DELAY)
    model[1].add_module('[red]"odd"', Slow())
    found = profiled(descent(model), batches(4), run_dir=tmp_path)
    assert json.loads(show(tmp_path, "--json"))["profiler"] == found
    lines = show(tmp_path).partition("\nProfile\n")[2].splitlines()
    rows = {line.split()[0]: line.split()[1:] for line in lines if line}
    assert rows["1.slow"][0] == f"{1000 * seconds(found['modules'])['1.slow']:.3f}"
    assert rows["Trace:"] == [str(tmp_path / "traces/steps-2-2.json")]
    assert {"forward", "Wait", "1.[red]_odd_"} <= rows.keys()


def test_a_run_that_ends_early_says_so_and_a_longer_one_makes_up_for_it(tmp_path):
    options = {"run_dir": tmp_path, "doctor": False}
    with pytest.warns(StokerWarning, match="ended at step 1, so Profiler saw 0 of its 2 steps"):
        train(Profiler(2, after=2), steps=1, **options)
    assert "None was recorded. Its steps begin at step 3." in show(tmp_path)
    with pytest.warns(StokerWarning, match="saw 1 of its 2 steps"):
        assert train(Profiler(2, after=2), steps=3, **options)[0].status["profiler"]["steps"] == 1
    assert train(Profiler(2, after=2), steps=6, **options)[0].status["profiler"]["steps"] == 2


def test_the_trace_goes_to_object_storage(tmp_path, monkeypatch):
    import fsspec

    monkeypatch.setenv("STOKER_CACHE", str(tmp_path))
    address = f"memory://{tmp_path.name}/run"
    found = profiled(toys.descent(), toys.loader(), run_dir=address)
    with fsspec.open(f"{address}/{found['trace']}") as file:
        assert json.load(file)["traceEvents"]


def test_a_trace_that_cannot_be_saved_costs_no_run(tmp_path):
    (tmp_path / "traces").touch()
    with pytest.warns(StokerWarning, match="could not save"):
        found = profiled(toys.descent(), toys.loader(), run_dir=tmp_path)
    assert (found["steps"], found["trace"]) == (1, None)


def test_a_failure_of_torchs_profiler_costs_no_run(monkeypatch):
    monkeypatch.setattr(profile, "events", lambda _: 1 / 0)
    with pytest.warns(StokerWarning, match="ZeroDivisionError"):
        assert profiled(toys.descent(), toys.loader(), steps=2)["steps"] == 0


def test_it_gives_way_to_another_profiler():
    with pytest.warns(StokerWarning, match="Another torch.profiler"), profile(acc_events=True):
        assert profiled(toys.descent(), toys.loader())["steps"] == 0


def test_an_error_in_the_window_leaves_no_hook_and_no_profiler():
    algorithm, data = toys.descent(), [*batches(4), *batches(4, shape=(5,))]
    with pytest.raises(RuntimeError, match="shapes"):
        profiled(algorithm, data)
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in algorithm.model.modules())
    assert profiled(toys.descent(), toys.loader())["steps"] == 1


def test_bad_arguments_are_refused():
    with pytest.raises(ValueError, match="after must be a whole number of at least 1"):
        Profiler(after=0)
    with pytest.raises(ValueError, match="only one Profiler"):
        train(Profiler(), Profiler())


@pytest.mark.gpu
def test_it_gives_the_gpus_times():
    found = profiled(descent(slow_model(), device="cuda"), batches(4), steps=2)
    on_device = seconds(found["parts"], "device_seconds")
    assert min(on_device[part] for part in ("forward", "backward", "update")) > 0
    assert seconds(found["modules"], "backward_seconds")["2"] > 0


def test_under_torchrun_the_main_rank_profiles(tmp_path):
    options = [*ONE_MACHINE, "--nproc-per-node=2"]
    with agent(tmp_path, [], *options, worker="speed.test_profiler") as finish:
        status, output = finish()
    assert status == 0, output
    found = stoker.open_run(tmp_path / "run").status["profiler"]
    assert seconds(found["modules"], "backward_seconds")["1.slow"] >= DELAY
    assert [file.name for file in tmp_path.glob("run/traces/*")] == ["steps-2-3.json"]


if __name__ == "__main__":
    algorithm = descent(slow_model(0, DELAY))
    fit(algorithm, batches(4), steps=3, extensions=[Profiler(2, 1)], run_dir="run", **QUIET)
