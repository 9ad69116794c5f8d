"""`fork=`: the parent's run up to a step, and then the script's own."""

import copy
import json
import os
import re
import shutil
import signal
from contextlib import nullcontext

import pytest
import torch
from fixtures import write_format_1
from going_back.scripts import assert_same_model, build, by_hand, drop_start
from interruptions import Send, files_in, run_until_stopped, saved_steps
from torch import nn
from torch.optim import lr_scheduler
from toys import dataset, loader, network, on, points, same_weights

import stoker
from benchmarks.trials import exit_code, make_loop, make_parts, outcome
from stoker import ResumeError, StokerWarning
from stoker._cli.commands import app
from stoker.extensions import EMA, Checkpoint, EarlyStopping, Schedule, TrainingExtension
from stoker.media import Image

pytestmark = pytest.mark.filterwarnings("error::stoker.StokerWarning")


@pytest.fixture
def a(tmp_path):
    return tmp_path / "a"


@pytest.fixture
def b(tmp_path):
    return tmp_path / "b"


def warning_of_seed(is_new):
    return pytest.warns(StokerWarning, match="another seed") if is_new else nullcontext()


@pytest.mark.parametrize("kind", ["stream", "torchdata", "workers"])
def test_an_unchanged_fork_ends_as_its_parent(a, b, kind):
    log = make_loop(make_parts(kind), a, doctor=True).run(3)
    step, before = log.status["iterations_done"] // 2, files_in(a)
    assert step not in saved_steps(a)
    make_loop(make_parts(kind), b, fork=(a, step), doctor=True).run(3)
    assert files_in(a) == before
    assert outcome(b) == outcome(a)


@pytest.mark.parametrize(
    ("step", "has_start"), [(0, False), (1, True), (5, True), (7, False), (23, True), (25, True)]
)
def test_a_default_run_forks_at_any_step(a, b, step, has_start):
    build(a).run(5)
    assert saved_steps(a)[0] > 7
    if not has_start:
        drop_start(a)
    # With a state to start from, nothing may come from the script's own seed.
    with warning_of_seed(has_start):
        build(b, fork=(a, step), seed=int(has_start)).run(5)
    assert outcome(b) == outcome(a)
    assert stoker.open_run(b).status["state"] == "finished"


def test_the_objects_that_trained_the_parent_can_fork_it(a, b):
    parent = build(a, schedule=lambda each: lr_scheduler.StepLR(each, 3, 0.5))
    parent.run(5)
    data = (parent.data, loader(16))
    options = {"progress": False, "doctor": False, "epochs": 5}
    stoker.fit(parent.algorithm, *data, run_dir=b, fork=(a, 3), **options)
    assert outcome(b) == outcome(a)


def linear(length):
    return lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda done: 1 - done / length)


def halving(optimizer):
    return lr_scheduler.StepLR(optimizer, 3, 0.5)


def warming_up(main):
    def schedule(optimizer):
        first = lr_scheduler.ConstantLR(optimizer, 0.5, 2)
        return lr_scheduler.SequentialLR(optimizer, [first, main(optimizer)], [2])

    return schedule


def halved(step, lr=0.02):
    return {"lr": lr * 0.5 ** ((step - 1) // 3)}


def falling(length, lr=0.02):
    return lambda step: {"lr": lr * (1 - (step - 1) / length)}


# The parent's and the fork's arguments, and the settings of a step before and after the fork.
CHANGES = {
    "rate and decay": (
        {},
        {"lr": 0.003, "weight_decay": 0.5},
        lambda _: {},
        lambda _: {"lr": 0.003, "weight_decay": 0.5},
    ),
    "clipping and dropout": (
        {"descent": {"clip_norm": 0.1}},
        {"descent": {"clip_norm": 0.4}, "dropout": 0.6},
        lambda _: {"clip_norm": 0.1},
        lambda _: {"clip_norm": 0.4, "dropout": 0.6},
    ),
    "rate under a scheduler": (
        {"schedule": halving},
        {"schedule": halving, "lr": 0.05},
        halved,
        lambda step: halved(step, 0.05),
    ),
    "a number of the scheduler": (
        {"schedule": halving},
        {"schedule": lambda optimizer: lr_scheduler.StepLR(optimizer, 3, 0.1)},
        halved,
        lambda step: {"lr": 0.02 * 0.1 ** ((step - 1) // 3)},
    ),
    "inner function": (
        {"schedule": warming_up(linear(20))},
        {"schedule": warming_up(linear(50))},
        lambda step: falling(20)(step - 2) if step > 2 else {"lr": 0.01},
        lambda step: falling(50)(step - 2),
    ),
    "function": ({"schedule": linear(20)}, {"schedule": linear(50)}, falling(20), falling(50)),
    "other scheduler": ({"schedule": halving}, {"schedule": linear(50)}, halved, falling(50)),
    "removed scheduler": ({"schedule": halving}, {}, halved, lambda _: {}),
    "other inner scheduler": (
        {"schedule": warming_up(halving)},
        {"schedule": warming_up(linear(50))},
        lambda step: halved(step - 2) if step > 2 else {"lr": 0.01},
        lambda step: falling(50)(step - 2),
    ),
}


@pytest.mark.parametrize(
    ("change", "start"),
    [
        *((change, "between") for change in CHANGES),
        ("function", "checkpoint"),
        ("inner function", "checkpoint"),
        ("rate and decay", "script"),
        ("rate under a scheduler", "script"),
    ],
)
def test_new_settings_act_from_the_fork_on(a, b, change, start):
    old, new, before, after = CHANGES[change]
    step = {"checkpoint": 5, "between": 7, "script": 3}[start]
    build(a, **old).run(2)
    drop_start(a)
    (fork := build(b, fork=(a, step), **new)).run(steps=12)
    expected = by_hand(12, lambda n: before(n) if n <= step else after(n))
    assert_same_model(fork.algorithm.model, expected)
    own, parents = (points(stoker.open_run(run), "batch/loss") for run in (b, a))
    assert [own[n] for n in range(1, step + 1)] == [parents[n] for n in range(1, step + 1)]
    build(b, fork=(a, step), **new).run(steps=12)  # The same command finds the same settings.


@pytest.mark.parametrize("schedule", [None, halving])
def test_the_rate_that_a_resume_had_replaced(a, b, schedule):
    build(a, schedule=schedule).run(1)
    build(a, schedule=schedule, lr=0.005, resume="override").run(2)
    rates = points(build(b, schedule=schedule, fork=(a, 7)).run(2), "batch/lr")
    assert [rates[7], rates[8]] == ([0.00125, 0.005] if schedule else [0.005, 0.02])


def test_hooks_from_before_training_act_once(a, b):
    def add_each_time(loop):
        loop.algorithm.model.register_forward_hook(lambda *given: given[2] / 2)
        loop.algorithm.model[0].bias.register_hook(lambda gradient: -gradient)

    def add_once(loop):
        if not hasattr(model := loop.algorithm.model, "handle"):
            model.handle = model.register_forward_hook(lambda *given: given[2] * 3)

    def extensions():
        return [on(before_training=add_each_time), on(before_training=add_once), Flipping()]

    build(a, extensions=extensions()).run(2)
    build(b, extensions=extensions(), fork=(a, 7)).run(2)
    assert outcome(b) == outcome(a)


def test_a_generator_loses_no_batch(a, b):
    build(a, train=(x for x in loader(80))).run(steps=9)
    build(b, train=(x for x in loader(80)), fork=(a, 7)).run(steps=9)
    assert outcome(b) == outcome(a)


class Tempered(nn.Module):
    def __init__(self, scale=1.0, heat=1.0):
        super().__init__()
        self.inner, self.heat = network(), heat
        self.register_buffer("scale", torch.tensor(scale))

    def forward(self, inputs):
        self.heat *= 0.9 if self.training else 1
        return self.inner(inputs) * self.scale / self.heat


def test_values_that_the_parents_state_overwrites_are_named(a, b, tmp_path):
    build(a, model=Tempered()).run(2)
    with pytest.warns(StokerWarning, match="set:\n  model.scale has the parent's values\nTo"):
        build(b, model=Tempered(scale=2.0), fork=(a, 7)).run(steps=8)
    with pytest.warns(StokerWarning, match=r"set:\n  model.heat is 0.478\d+, not 2.0\nTo"):
        build(tmp_path / "c", model=Tempered(heat=2.0), fork=(a, 7)).run(steps=8)


def test_a_new_schedule_of_an_attribute_takes_effect_without_a_warning(a, b):
    def script(run_dir, length, **options):
        loop = build(run_dir, **options)
        loop.extensions.append(Schedule(loop.algorithm.model[3], "p", lambda n: n / length))
        return loop

    script(a, 10).run(1)
    (fork := script(b, 20, fork=(a, 5))).run(steps=6)
    assert fork.algorithm.model[3].p == 5 / 20


def test_a_seed_that_is_only_now_in_the_config_is_not_new(a, b):
    build(a, seed=3).run(2)
    log = build(b, seed=3, config={"seed": 3}, fork=(a, 7)).run(2)
    assert points(log, "batch/loss") == points(stoker.open_run(a), "batch/loss")


def test_an_added_scheduler_starts_at_the_fork(a, b):
    build(a).run(2)
    (fork := build(b, fork=(a, 7), schedule=halving)).run(steps=12)
    assert_same_model(fork.algorithm.model, by_hand(12, lambda n: halved(n - 7) if n > 7 else {}))


def test_a_new_batch_size_and_accumulation(a, b):
    build(a).run(2)
    sizes = []
    note = on(before_batch=lambda _, group: sizes.append([len(x) for x, _ in group]))
    new = {"batch_size": 10, "descent": {"accumulate": 2}, "extensions": [note]}
    log = build(b, fork=(a, 7), **new).run(2)
    assert sizes == [[10, 10], [10, 10]]  # The epoch under way starts again.
    assert points(log, "batch/loss")[7] == points(stoker.open_run(a), "batch/loss")[7]


def test_a_seed_in_the_config_takes_effect(a, tmp_path):
    build(a, config={"seed": 0}).run(2)

    def losses(name, seed, **options):
        log = build(tmp_path / name, fork=(a, 7), seed=seed, **options).run(2)
        return list(points(log, "batch/loss").values())

    parents = list(points(stoker.open_run(a), "batch/loss").values())
    first, again = (losses(name, 1, config={"seed": 1}) for name in "bc")
    assert first == again
    assert first[:7] == parents[:7]
    assert first[7] != parents[7]
    with pytest.warns(StokerWarning, match="another seed"):
        assert losses("d", 1, config={"seed": 0}) == parents


def test_added_extensions_start_at_the_fork_and_removed_ones_leave_their_rows(a, b):
    note = on(after_batch=lambda loop, _: loop.log.current_row.update(note=1))
    note.name = "Note"
    build(a, extensions=[EMA(0.5, name="Old"), note]).run(2)
    fork, seen = build(b, fork=(a, 7)), []
    rate = Schedule(fork.algorithm.optimizer.param_groups[0], "lr", lambda _: 0.001)
    watch = on(after_batch=lambda loop, _: seen.append(loop.progress.step))
    fork.extensions += [ema := EMA(0.5), rate, watch]
    log = fork.run(2)
    assert seen == [8, 9, 10]
    assert ema.state_dict()["updates"] == 3
    assert list(points(log, "note")) == list(range(1, 8))
    assert_same_model(fork.algorithm.model, by_hand(10, lambda n: {"lr": 0.001} if n > 7 else {}))


def test_a_removed_schedule_of_the_rate_is_repeated_from_the_history(a, b):
    parent = build(a)
    group = parent.algorithm.optimizer.param_groups[0]
    parent.extensions.append(Schedule(group, "lr", lambda done: 0.02 / (1 + done)))
    parent.run(2)
    (fork := build(b, fork=(a, 7), lr=0.1)).run(2)
    expected = by_hand(10, lambda n: {"lr": 0.1 if n > 7 else 0.02 / n})
    assert_same_model(fork.algorithm.model, expected)


def test_a_fork_goes_on_past_an_early_stop(a, b):
    build(a, lr=0.0, extensions=[EarlyStopping("valid/loss", 0, min_delta=9)]).run(9)
    assert stoker.open_run(a).status["iterations_done"] == 10
    assert build(b, fork=(a, 10)).run(3).status["iterations_done"] == 15


class Counting(nn.Module):
    """It has state that is in no `state_dict`, and that first changes in step 8."""

    def __init__(self):
        super().__init__()
        self.inner, self.calls, self.scale = network(), 0, 1.0

    def forward(self, inputs):
        self.calls += self.training
        if self.training and self.calls >= 8:
            self.scale *= 0.9
        return self.inner(inputs) * self.scale


def test_state_outside_any_state_dict(a, b):
    build(a, model=Counting()).run(3)
    build(b, model=Counting(), fork=(a, 7)).run(3)
    assert outcome(b) == outcome(a)


def test_the_fork_survives_its_parent_and_is_forked_in_turn(a, b, tmp_path):
    build(a).run(2)
    build(b, fork=(a, 7), lr=0.005).run(6)
    shutil.rmtree(a)
    assert saved_steps(b)[0] == 7
    build(b, fork=(a, 7), lr=0.005).run(7)
    build(c := tmp_path / "c", fork=(b, 9), lr=0.005).run(7)
    assert outcome(c) == outcome(b)
    (early := build(tmp_path / "d", fork=(b, 3), lr=0.1)).run(1)
    assert_same_model(early.algorithm.model, by_hand(5, lambda n: {"lr": 0.1} if n > 3 else {}))


def test_the_fork_has_the_best_weights_and_the_files_up_to_its_step(a, b):
    score = on(after_epoch=lambda loop: loop.log.current_row.update(loss=loop.progress.step))

    def script(run_dir, **options):
        return build(run_dir, extensions=[copy.copy(score), Checkpoint(2, "loss")], **options)

    script(a).run(4)
    (a / "nonfinite").mkdir()
    for name in ("nonfinite/step-00000017.bin", "nonfinite/step-00000018.bin", "notes.txt"):
        (a / name).write_text("x")
    script(b, fork=(a, 17)).run(4)
    stoker.load_weights(best := network(), b, "best")
    assert_same_model(best, by_hand(5, lambda _: {}))
    assert os.listdir(b / "nonfinite") == ["step-00000017.bin"]
    assert not (b / "notes.txt").exists()


def test_the_fork_has_its_own_media(a, b):
    def draw(loop, _):
        loop.log.current_row["image"] = Image(torch.full((1, 2, 2), loop.progress.step / 10))

    steps, images = zip(
        *build(a, extensions=[on(after_batch=draw)]).run(2).media("image"), strict=True
    )
    expected = [(step, image.data.tolist()) for step, image in zip(steps, images, strict=True)]
    build(b, fork=(a, 7)).run(2)
    shutil.rmtree(a)
    assert [(n, x.data.tolist()) for n, x in stoker.open_run(b).media("image")] == expected[:7]
    assert len(os.listdir(b / "media")) == 7


def test_a_best_score_whose_weights_are_gone_is_no_longer_the_best(a, b):
    scores = {5: 2, 10: 3, 15: 3, 20: 1}

    def script(run_dir, **options):
        score = on(after_epoch=lambda x: x.log.current_row.update(loss=scores[x.progress.step]))
        return build(run_dir, extensions=[score, Checkpoint(3, "loss")], **options)

    script(a).run(4)
    assert 5 not in saved_steps(a)
    (fork := script(b, fork=(a, 12))).run(3)
    stoker.load_weights(best := network(), b, "best")
    assert same_weights(best, fork.algorithm.model)


def test_a_read_only_parent_with_a_damaged_checkpoint(a, b):
    build(a).run(3)
    expected = outcome(a)
    (a / "checkpoints/step-00000010/model.safetensors").write_bytes(b"broken")
    paths = [a, *a.rglob("*")]
    for path in paths:
        path.chmod(0o555 if path.is_dir() else 0o444)
    stamps = [path.stat().st_ctime_ns for path in paths]
    build(b, fork=(a, 12)).run(3)
    assert [path.stat().st_ctime_ns for path in [a, *a.rglob("*")]] == stamps
    assert outcome(b) == expected
    assert all(path.stat().st_mode & 0o200 for path in b.rglob("*"))


def fork_in_own_process(a, b):
    build(b, fork=(a, 7)).run(3)


def test_a_parent_that_is_still_running(a, b):
    def fork(loop):
        if loop.progress.epochs_done == 2:
            assert exit_code(fork_in_own_process, a, b) == 0

    build(a, extensions=[on(before_epoch=fork)]).run(3)
    assert outcome(b) == outcome(a)


@pytest.mark.parametrize(("step", "seed"), [(3, 0), (9, 0), (write_format_1.STOP, 1)])
def test_a_parent_of_format_1(a, b, step, seed):
    shutil.copytree(write_format_1.FOLDER / "run", a)
    before = files_in(a)
    log = write_format_1.make_loop(a, seed)
    parts = (log.algorithm, log.data)
    options = {"extensions": log.extensions, "config": log.log.config, "progress": False}
    with warning_of_seed(seed):
        log = stoker.fit(*parts, run_dir=b, fork=(a, step), epochs=4, **options)
    assert files_in(a) == before
    unbroken = json.loads((write_format_1.FOLDER / "unbroken.json").read_text())
    for key in ("batch/loss", "batch/lr", "ema/loss"):
        assert log.series(key).values.tolist() == pytest.approx(unbroken[key][1], rel=1e-3)


def killed_at_rename(a, b, count):
    renames = iter(range(count, -1, -1))

    def killing(original):
        def rename(*names):
            if not next(renames):
                os.kill(os.getpid(), signal.SIGKILL)
            original(*names)

        return rename

    os.replace, os.rename = killing(os.replace), killing(os.rename)
    build(b, fork=(a, 7), lr=0.005).run(steps=9)


def test_a_kill_at_any_rename_gives_the_same_run(a, b, tmp_path):
    build(a).run(2)
    build(b, fork=(a, 7), lr=0.005).run(steps=9)
    count, cut_short = 0, 0
    while exit_code(killed_at_rename, a, killed := tmp_path / f"{count}", count):
        if (killed / "history.db").exists() and not (killed / "checkpoints").exists():
            cut_short += 1
            with pytest.raises(ResumeError, match="cut short before its first checkpoint"):
                build(killed, lr=0.005).run(steps=9)
        build(killed, fork=(a, 7), lr=0.005).run(steps=9)
        assert outcome(killed) == outcome(b)
        assert not (killed / ".fork").exists()
        count += 1
    assert count > 6
    assert cut_short


def test_a_signal_while_repeating_leaves_nothing(a, b):
    build(a, extensions=[Send(after_n_batches=99)]).run(2)
    run_until_stopped(build(b, fork=(a, 8), extensions=[Send(after_n_batches=6)]), epochs=2)
    assert not b.exists()


class Shifted(nn.Linear):
    def forward(self, inputs):
        return super().forward(inputs) + torch.tensor([0.1, 0, 0])


class Flipping(TrainingExtension):
    def before_training(self):
        self.main_loop.algorithm.register_gradient_hook(lambda x: next(iter(x.values())).neg_())


def other_code():
    (model := network())[4].__class__ = Shifted
    return {"model": model}


REFUSALS = {
    "code": (other_code, 7, r"loss of step 6 was .* model\.4: was a Linear, is now a Shifted"),
    "data": (
        lambda: {"train": torch.utils.data.DataLoader(dataset(40, seed=1), 8, shuffle=True)},
        7,
        "loss of step 6 was .* holds other values",
    ),
    "length": (lambda: {"train": loader(48)}, 7, "on other data.* was 40, is now 48"),
    "seed": (lambda: {"seed": 1}, 3, "from its start .* with the same seed"),
}


@pytest.mark.parametrize("cause", REFUSALS)
def test_steps_that_do_not_repeat_are_refused(a, b, cause):
    options, step, message = REFUSALS[cause]
    build(a).run(2)
    drop_start(a)
    with pytest.raises(ResumeError, match=f"(?s){message}.*checkpoints of the steps 5, 10"):
        build(b, fork=(a, step), **options()).run(3)
    assert not b.exists()
    with warning_of_seed(cause == "seed"):
        assert build(b, fork=(a, 5), **options()).run(2).status["epochs_done"] == 2


def test_a_difference_in_the_last_repeated_update_is_refused(a, b):
    build(a, extensions=[Flipping()]).run(2)
    with pytest.raises(ResumeError, match=r"loss of step 7 was .* a removed extension"):
        build(b, fork=(a, 6)).run(2)


def test_the_refusal_of_a_repaired_batch_names_a_step_that_works(a, b):
    torch.manual_seed(0)
    data = [(torch.randn(4, 2), torch.randint(2, (4,))) for _ in range(6)]

    def script(run_dir, **options):
        stoker.seed_everything(0)
        model = torch.nn.Linear(2, 2)
        pipeline = stoker.Pipeline(model, stoker.evaluation.Classification(2))
        algorithm = stoker.GradientDescent(pipeline, torch.optim.SGD(model.parameters(), 0.1))
        return stoker.make_loop(algorithm, data, run_dir=run_dir, doctor=False, **options).run(1)

    parent = points(script(a), "batch/loss")
    data[4][0].zero_()
    with pytest.raises(ResumeError, match=r"loss of step 5 was .* fork at step 3\."):
        script(b, fork=(a, 4))
    fork = points(script(b, fork=(a, 3)), "batch/loss")
    assert [step for step in parent if fork[step] != parent[step]] == [5, 6]


class Told:
    """As timm's schedulers, it saves its settings and is told the step."""

    def __init__(self, optimizer, length):
        self.optimizer, self.length = optimizer, length

    def step(self, count):
        self.optimizer.param_groups[0]["lr"] = 0.02 * (1 - count / self.length)

    def state_dict(self):
        return {"length": self.length}

    def load_state_dict(self, state):
        vars(self).update(state)


def test_settings_that_could_not_take_effect_are_errors(a, b, tmp_path):
    build(a, schedule=lambda each: Told(each, 20)).run(2)
    for new in ({"schedule": lambda x: Told(x, 30)}, {"schedule": lambda x: Told(x, 20), "lr": 1}):
        with pytest.raises(ResumeError, match="`Told` cannot take the new settings"):
            build(b, fork=(a, 7), **new).run(2)
    with pytest.raises(ResumeError, match=r"(?s)different model.*4.weight: was \[3, 12\]"):
        build(b, fork=(a, 7), model=network()[:4]).run(2)
    (used := build(c := tmp_path / "c", schedule=linear(20))).run(2)
    used.algorithm.optimizer.param_groups[0]["lr"] = 0.5
    with pytest.raises(ResumeError, match="it has stepped already"):
        stoker.fit(used.algorithm, used.data, run_dir=b, fork=(c, 7), epochs=2, progress=False)
    assert not b.exists()


def test_another_split_is_refused(a, b):
    def script(run_dir, held_out, **options):
        subsets = [range(held_out, held_out + 8), [n for n in range(48) if n // 8 != held_out // 8]]
        valid, train = (
            torch.utils.data.DataLoader(torch.utils.data.Subset(dataset(48), list(each)), 8)
            for each in subsets
        )
        algorithm = build().algorithm
        stoker.fit(algorithm, train, valid, run_dir=run_dir, epochs=2, progress=False, **options)

    script(a, 0, doctor=False)
    with pytest.raises(ResumeError, match=f"split .* run in {a} began with"):
        script(b, 8, fork=(a, 5))


def test_bad_arguments(a, b, tmp_path):
    build(a).run(2)
    with stoker.watch(model := network(), torch.optim.SGD(model.parameters()), tmp_path / "w"):
        pass
    cases = {
        "as in fork=": lambda: build(b, fork=a),
        "whole number": lambda: build(b, fork=(a, -1)),
        "pass run_dir": lambda: build(fork=(a, 1)),
        "never writes to its parent": lambda: build(a, fork=(a, 1)),
        "must lie outside": lambda: build(a / "b", fork=(a, 1)),
        "not a run folder": lambda: build(b, fork=(tmp_path / "none", 1)).run(1),
        "has done only 10 steps": lambda: build(b, fork=(a, 11)).run(3),
        "steps=6 ends the run before": lambda: build(b, fork=(a, 7)).run(steps=6),
        "epochs=1 ends the run before": lambda: build(b, fork=(a, 7)).run(1),
        "stoker.watch recorded": lambda: build(b, fork=(tmp_path / "w", 0)).run(1),
    }
    for message, case in cases.items():
        with pytest.raises(stoker.StokerError, match=message):
            case()
        assert not b.exists()


def test_resume_modes(a, b):
    build(a).run(2)
    assert build(a, fork=(a, 7), resume="new").run(2).run_dir.name == "a-2"
    build(b, fork=(a, 7), resume="never").run(2)
    with pytest.raises(ResumeError, match="already holds a run"):
        build(b, fork=(a, 7), resume="never").run(2)
    with pytest.raises(ResumeError, match="has other settings"):
        build(b, fork=(a, 7), lr=1.0).run(2)
    with pytest.warns(StokerWarning, match="already holds a fork of .* at step 7, .* no effect"):
        build(b, fork=(a, 8)).run(2)


def test_the_command_line_gives_the_origin(a, b, tmp_path, capsys):
    build(a).run(2)
    build(b, fork=(a, 7)).run(2)

    def printed(*arguments):
        app([*map(str, arguments)], standalone_mode=False)
        return capsys.readouterr().out

    origin = {"run": str(a), "step": 7}
    assert [run["origin"] for run in json.loads(printed("ls", tmp_path, "--json"))] == [
        None,
        origin,
    ]
    assert json.loads(printed("show", b, "--json"))["origin"] == origin
    assert "a at 7" in printed("ls", tmp_path)
    assert f"Forked from {a} at step 7." in (page := printed("show", b))
    assert "resumed" not in page


def test_keep_every(a):
    build(a, extensions=[Checkpoint(1, keep_every=4)]).run(steps=11)
    assert saved_steps(a) == [4, 8, 11]
    build(a, extensions=[Checkpoint(1, keep_every=4)]).run(3)
    assert saved_steps(a) == [4, 8, 12, 15]
    with pytest.raises(ValueError, match="keep_every must be a whole number"):
        Checkpoint(keep_every=0)


def test_the_output_tells_a_new_fork_from_a_resume(a, b, capsys):
    def printed(epochs):
        loop = build(b, fork=(a, 3))
        loop.extensions.append(stoker.extensions.Printing())
        capsys.readouterr()
        loop.run(epochs)
        return re.findall("^(Starting the fork|Resumed) at step", capsys.readouterr().out, re.M)

    build(a).run(2)
    assert (printed(2), printed(3)) == (["Starting the fork"], ["Resumed"])
