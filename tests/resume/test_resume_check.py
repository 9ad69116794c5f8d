"""A resume compares the steps that it repeats, and a rerun what the script has built."""

import functools
import os
import random
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import toys
from interruptions import Send, files_in
from resume.scripts import Die, Died, assert_exact, descent, resumed, start, stop, threads
from sklearn.model_selection import train_test_split
from torch import nn
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset, random_split

import stoker
from stoker.evaluation import Classification
from stoker.extensions import EMA

LATE = {"after_n_batches": 8}


def unseeded(scale):
    return scale * random.SystemRandom().uniform(1, 2)


def noisy_loss(scale, model, batch):
    return F.cross_entropy(model(batch[0]), batch[1]) * (1 + unseeded(scale)), {}, None


def noisy_collate(rows):
    inputs, targets = torch.utils.data.default_collate(rows)
    return inputs + unseeded(1), targets


def test_a_first_start_has_no_verdict(tmp_path):
    assert start(dict, tmp_path).verdict is None


def test_an_exact_resume_says_so_in_one_line(tmp_path, capsys):
    stop(dict, tmp_path, LATE, kill=True)
    assert start(dict, tmp_path, progress=True).verdict == "exact"
    lines = [line for line in capsys.readouterr().out.splitlines() if "resume" in line]
    assert lines == [
        "The resume from step 5 is exact: the state is as saved, and so are the steps that it "
        "repeated (3)."
    ]
    assert stoker.open_run(tmp_path).status["resume_check"] == "exact"


@pytest.mark.parametrize(
    ("script", "blamed"),
    [
        (lambda: {"train": toys.loader(collate_fn=noisy_collate)}, "The data gave another batch"),
        (
            lambda: {"algorithm": descent(evaluator=functools.partial(noisy_loss, 1))},
            "The batch is the same, so the cause is in the model",
        ),
    ],
    ids=["data", "model"],
)
def test_a_repeated_step_that_differs_is_named_with_its_side(script, blamed, tmp_path):
    result, _ = resumed(script, tmp_path, LATE, kill=True)
    (warning,), (finding,) = result.warnings, result.log.findings
    assert "Step 6 is not as it was" in warning
    assert blamed in warning
    assert (result.verdict, finding.code, finding.step) == ("differs", "inexact-resume", 6)


def test_a_difference_by_rounding_is_no_accusation(tmp_path):
    def script():
        return {"algorithm": descent(evaluator=functools.partial(noisy_loss, 1e-6))}

    result, _ = resumed(script, tmp_path, {"after_n_batches": 10}, kill=True)
    assert (result.verdict, result.warnings, result.codes) == ("unchecked", [], [])


def test_other_hardware_is_no_accusation(tmp_path, monkeypatch):
    def script():
        return {"algorithm": descent(evaluator=functools.partial(noisy_loss, 1))}

    stop(script, tmp_path, LATE, kill=True)
    monkeypatch.setattr("stoker._resume.setup.processor_name", lambda: "another processor")
    result = start(script, tmp_path)
    assert (result.verdict, result.warnings, result.codes) == ("unchecked", [], [])


def test_steps_made_under_a_change_that_was_taken_back_are_no_evidence(tmp_path):
    stop(dict, tmp_path, {"after_n_epochs": 1})
    stop(lambda: {"algorithm": descent(clip_norm=0.01)}, tmp_path, LATE, kill=True)
    result = start(dict, tmp_path)
    assert (result.verdict, result.warnings, result.codes) == ("exact", [], [])


def network(activation=nn.ReLU, dropout=0.2):
    return nn.Sequential(nn.Linear(6, 8), activation(), nn.Dropout(dropout), nn.Linear(8, 3))


class Settings:
    def __init__(self, strength):
        self.strength, self._private = strength, os.getpid()


def as_at_first():
    return {"extensions": [EMA(0.9)], "config": {"augment": Settings(0.1)}}


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"algorithm": lambda: descent(network(nn.Sigmoid))}, "model.1: was a ReLU, is now a Sigm"),
        ({"algorithm": lambda: descent(network(dropout=0.5))}, "model.2.p: was 0.2, is now 0.5"),
        ({"algorithm": lambda: descent(clip_norm=1.0)}, "clip_norm: was None, is now 1.0"),
        ({"algorithm": lambda: descent(precision="bf16")}, "precision: was 'fp32', is now 'bf16'"),
        ({"algorithm": lambda: descent(micro_batch_size=2)}, "micro_batch_size: was None"),
        ({"algorithm": lambda: descent(network().eval())}, "training: was True, is now False"),
        ({"algorithm": lambda: descent(None, Classification(3, label_smoothing=0.1))}, "smoothing"),
        ({"algorithm": lambda: descent(None, functools.partial(noisy_loss, 0))}, "evaluator: was"),
        ({"extensions": lambda: [EMA(0.99)]}, "EMA.decay: was 0.9, is now 0.99"),
        ({"train": toys.loader}, "shuffle or sampler: was 'RandomSampler'"),
        ({"train": lambda: DataLoader(toys.dataset(seed=1), 8, True)}, "holds other values"),
        ({"config": lambda: {"augment": Settings(0.9)}}, "augment.strength: was 0.1, is now 0.9"),
    ],
)
@pytest.mark.parametrize("finished", [False, True])
def test_a_change_that_resumes_is_named(change, named, finished, tmp_path):
    def changed():
        return as_at_first() | {name: make() for name, make in change.items()}

    start(as_at_first, tmp_path, epochs=4 if finished else 2)
    result = start(changed, tmp_path)
    (warning,) = result.warnings
    assert named in warning
    assert "resume='new'" in warning
    assert (result.codes, result.verdict) == (["settings-changed"], "unchecked")
    assert result.log.status["iterations_done"] == 20


def test_a_change_is_named_once_and_override_only_notes_it(tmp_path):
    start(dict, tmp_path, epochs=1)
    clipped = start(
        lambda: {"algorithm": descent(clip_norm=1)}, tmp_path, epochs=2, resume="override"
    )
    assert (clipped.warnings, [f.severity for f in clipped.log.findings]) == ([], ["note"])
    assert start(lambda: {"algorithm": descent(clip_norm=1)}, tmp_path).warnings == []


def test_another_number_of_threads_is_named_and_not_accused(tmp_path):
    with threads(1):
        stop(dict, tmp_path, LATE, kill=True)
    with threads(2):
        result = start(dict, tmp_path)
    assert "threads: was 1, is now 2" in result.warnings[0]
    assert (result.codes, result.verdict) == (["settings-changed"], "unchecked")


def test_a_function_that_changed_within_forward_is_named(tmp_path):
    def script(function):
        source = (
            f"class Net(nn.Linear):\n def forward(self, x): return super().forward(x.{function}())"
        )
        exec(source, scope := {"nn": nn, "__name__": "__main__"})
        return {"algorithm": descent(scope["Net"](6, 3))}

    start(lambda: script("relu"), tmp_path)
    assert start(lambda: script("relu"), tmp_path).warnings == []
    assert "model.forward() has changed" in start(lambda: script("sigmoid"), tmp_path).warnings[0]


def test_an_unseeded_constant_is_named(tmp_path):
    def script():
        (model := network())[0].projection = torch.tensor([unseeded(1)])
        return {"algorithm": descent(model)}

    start(script, tmp_path, epochs=1)
    assert "model.0.projection holds other values" in start(script, tmp_path).warnings[0]


def test_a_plain_object_s_fields_are_recorded(tmp_path):
    start(as_at_first, tmp_path, epochs=1)
    assert stoker.open_run(tmp_path).config == {"augment": {"strength": 0.1}}


def by_random_split(seed):
    parts = random_split(toys.dataset(70), [40, 20, 10], torch.Generator().manual_seed(seed))
    return DataLoader(parts[0], 8), DataLoader(parts[1], 8)


def by_samplers(seed):
    order = random.Random(seed).sample(range(60), 60)
    return [toys.loader(60, sampler=SubsetRandomSampler(part)) for part in (order[:40], order[40:])]


def by_scikit_learn(seed):
    arrays = train_test_split(*toys.dataset(60).tensors, test_size=20, random_state=seed)
    return DataLoader(TensorDataset(*arrays[::2]), 8), DataLoader(TensorDataset(*arrays[1::2]), 8)


def by_lists(seed):
    examples = random.Random(seed).sample(list(toys.dataset(60)), 60)
    return DataLoader(examples[:40], 8), DataLoader(examples[40:], 8)


@pytest.mark.parametrize("split", [by_random_split, by_samplers, by_scikit_learn, by_lists])
def test_another_split_is_refused_and_changes_nothing(split, tmp_path):
    def script(seed):
        return lambda: dict(zip(("train", "valid"), split(seed), strict=True))

    assert_exact(script(0), tmp_path)
    before = files_in(tmp_path / "cut")
    with pytest.raises(stoker.ResumeError, match="split between.*'valid'.*manual_seed"):
        start(script(1), tmp_path / "cut", epochs=5)
    assert files_in(tmp_path / "cut") == before


def test_new_takes_the_next_free_name(tmp_path):
    first = start(dict, tmp_path / "a", resume="new")
    before = files_in(tmp_path / "a")
    later = [start(dict, tmp_path / "a", resume="new") for _ in range(2)]
    assert [Path(x.log.run_dir).name for x in (first, *later)] == ["a", "a-2", "a-3"]
    assert files_in(tmp_path / "a") == before
    assert toys.same_weights(later[1].weights, first.weights)


def test_two_new_loops_that_have_not_run_yet_get_a_folder_each(tmp_path):
    loops = [
        stoker.make_loop(descent(), toys.loader(), run_dir=tmp_path / "a", resume="new")
        for _ in "12"
    ]
    assert [loop.log.run_dir.name for loop in loops] == ["a", "a-2"]


def with_a_drop(folder, *extensions):
    stoker.seed_everything(0)
    options = {"run_dir": folder, "progress": False, "extensions": extensions}
    loop = stoker.make_loop(descent(), toys.loader(shuffle=True), toys.loader(), **options)
    loop.run(2)
    loop.algorithm.optimizer.param_groups[0]["lr"] *= 0.1
    return loop


@pytest.mark.filterwarnings("error::stoker.StokerWarning")
@pytest.mark.parametrize("step", [11, 13, 17])
@pytest.mark.parametrize("kill", [False, True])
def test_a_drop_between_two_calls_of_run_applies_once(step, kill, tmp_path):
    whole = with_a_drop(tmp_path / "whole")
    expected = whole.run(4)
    with pytest.raises(Died if kill else SystemExit):
        with_a_drop(tmp_path / "cut", (Die if kill else Send)(after_n_batches=step)).run(4)
    for _ in ("resumed", "run again"):
        log = (loop := with_a_drop(tmp_path / "cut")).run(4)
        assert loop.algorithm.optimizer.param_groups[0]["lr"] == pytest.approx(0.01)
        assert toys.same_weights(loop.algorithm.model, whole.algorithm.model)
        assert toys.points(log, "valid/loss") == toys.points(expected, "valid/loss")
        assert log.status["resume_check"] == "exact"


def test_a_cell_that_is_run_again_says_that_it_puts_the_model_back(tmp_path):
    parts = {"algorithm": descent(), "train": toys.loader()}
    start(lambda: parts, tmp_path)
    assert start(lambda: parts, tmp_path).warnings == []
    stoker.fit(**parts, epochs=1, progress=False)
    assert "restored to that run's step 20" in start(lambda: parts, tmp_path).warnings[0]
