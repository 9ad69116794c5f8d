"""Restoring hidden state does no harm to lazy set-up, to edits of the script or to odd objects."""

import array
import datetime
import os
import random
import time

import datasets
import pandas as pd
import pytest
import torch
import toys
from resume.scripts import assert_exact, assert_named, descent, resumed, start, stop
from torch import nn
from torch.utils.data import DataLoader, Dataset

import stoker
from stoker.extensions import TrainingExtension

MODELS = []


class Base(nn.Linear):
    def __init_subclass__(cls):
        MODELS.append(cls)

    def __init__(self):
        super().__init__(6, 3)
        self.set_up()

    def set_up(self):
        pass

    def forward(self, inputs):
        return super().forward(inputs) * self.factor(inputs)


class Reader:
    file = None

    def open(self):
        self.file = open(os.devnull, "w")  # noqa: SIM115


class FlagForAFileBelowIt(Base):
    def set_up(self):
        self.opened, self.reader = False, Reader()

    def factor(self, inputs):
        if not self.opened:
            self.reader.open()
            self.opened = True
        return self.reader.file.write("x")


class CounterBesideALazyFile(Base):
    calls, file = 0, None

    def factor(self, inputs):
        if self.file is None:
            self.file = open(os.devnull, "w")  # noqa: SIM115
        self.calls += 1
        return 1 / self.calls


class CounterBesideATimestamp(Base):
    def set_up(self):
        self.calls, self.last_seen = 0, datetime.datetime.now()

    def factor(self, inputs):
        self.calls, self.last_seen = self.calls + 1, datetime.datetime.now()
        return 1 / self.calls


class CastOnce(Base):
    def set_up(self):
        self.ready, self.teacher = False, nn.Linear(6, 3).requires_grad_(False)

    def factor(self, inputs):
        if not self.ready:
            self.teacher.to(torch.bfloat16)
            self.ready = True
        return self.teacher(inputs.bfloat16())


class Attributes(dict):
    __getattr__, __setattr__ = dict.__getitem__, dict.__setitem__


class DictWithAttributes(Base):
    def set_up(self):
        self.counts = Attributes(calls=0)

    def factor(self, inputs):
        self.counts.calls += 1
        return 1 / self.counts.calls


class Bytes(Base):
    def set_up(self):
        self.counts, self.marks = array.array("i", [0]), bytearray(1)

    def factor(self, inputs):
        self.counts[0] += 1
        self.marks[0] += 2
        return 1 / (self.counts[0] + self.marks[0])


class AttributeOnAParameter(Base):
    def factor(self, inputs):
        self.weight.uses = getattr(self.weight, "uses", 0) + 1
        return 1 / self.weight.uses


class HookOnAParameter(Base):
    def set_up(self):
        calls = []
        self.weight.register_hook(lambda gradient: calls.append(1) or gradient / len(calls))

    def factor(self, inputs):
        return 1


class SharedValues(Base):
    def set_up(self):
        self.memory, self.row, self.windows = torch.ones(2, 3), None, []

    def factor(self, inputs):
        if self.row is None:
            self.row, self.current = self.memory[0], [1.0]
            self.windows.append(self.current)
        self.row *= 0.9
        self.current.append(1.0)
        return self.memory.sum(0) / len(self.windows[0])


class LargeOutputThatNothingReads(Base):
    def factor(self, inputs):
        self.for_plots = torch.zeros(2**24 + 1)
        return 1


@pytest.mark.parametrize("model", MODELS)
def test_it_resumes_exactly(model, tmp_path):
    assert_exact(lambda: {"algorithm": descent(model())}, tmp_path)
    files = (tmp_path / "cut" / "checkpoints").glob("step-*/*")
    assert max(file.stat().st_size for file in files) < 100_000


def test_a_count_that_opens_a_file_is_not_restored_without_it(tmp_path):
    class Logging(nn.Linear):
        calls = 0

        def forward(self, inputs):
            if self.calls == 0:
                self.log = open(os.devnull, "w")  # noqa: SIM115
            self.calls += self.log.write("x")
            return super().forward(inputs)

    result, is_same = resumed(lambda: {"algorithm": descent(Logging(6, 3))}, tmp_path)
    assert (is_same, result.verdict, result.warnings) == (True, "unchecked", [])


def test_much_hidden_state_is_warned_of_once(tmp_path, monkeypatch):
    monkeypatch.setattr("stoker._resume.hidden_state._LARGE_BYTES", 10)
    (warning,) = start(lambda: {"algorithm": descent(SharedValues())}, tmp_path).warnings
    assert "the largest is `model.windows`" in warning


def test_a_hook_that_training_gave_a_tensor_is_named(tmp_path):
    def add_hook(loop):
        if loop.progress.epochs_done == 1:
            loop.algorithm.model[0].weight.register_hook(lambda gradient: gradient / 2)

    assert_named(
        lambda: {"extensions": [toys.on(after_epoch=add_hook)]}, tmp_path, "model.0.weight"
    )


def test_an_edit_of_a_field_that_training_does_not_change_holds(tmp_path):
    def script(noise):
        def evaluator(model, batch):
            options["step"] += 1
            return model(batch[0]).square().mean() * options["noise"], {}, None

        options.update(noise=noise, step=0)
        return {"algorithm": descent(evaluator=evaluator)}

    options = {}
    stop(lambda: script(0.1), tmp_path)
    start(lambda: script(0.9), tmp_path)
    assert options == {"noise": 0.9, "step": 20}


def test_an_edit_between_two_fits_of_the_same_model_holds(tmp_path):
    parts = {"algorithm": descent(model := CounterBesideATimestamp()), "train": toys.loader()}
    start(lambda: parts, tmp_path, epochs=1)
    model.calls = 100
    model.bias.requires_grad_(False)
    assert start(lambda: parts, tmp_path, epochs=2).warnings == []
    assert (model.calls, model.bias.requires_grad) == (105, False)


def test_the_clock_and_the_process_id_are_those_of_the_new_process(tmp_path, monkeypatch):
    class Job(TrainingExtension):
        began = pid = rng = None

        def after_batch(self, batch):
            self.began, self.pid = self.began or time.time(), self.pid or os.getpid()
            self.rng = self.rng or random.Random(0)
            if time.time() - self.began > 3600:
                self.main_loop.request_stop()

    stop(lambda: {"extensions": [Job()]}, tmp_path)
    restarted, job = time.time(), Job()
    with monkeypatch.context() as patch:
        patch.setattr("stoker._reachable.decoding.os", type("Os", (), {"getpid": lambda: 7}))
        start(dict, tmp_path, job)
    assert job.began >= restarted
    assert job.pid == 7


class Heated(nn.Linear):
    temperature = 1.0

    def set_temperature(self, temperature):
        self.temperature = temperature

    def forward(self, inputs):
        return super().forward(inputs) / self.temperature / self.weights["scale"]


class CallsASetter(TrainingExtension):
    steps = 0

    def after_batch(self, batch):
        self.steps += 1
        self.main_loop.algorithm.model.set_temperature(self.steps)


class SetsAnItem(TrainingExtension):
    def __init__(self, weights):
        self.weights, self.steps = weights, 0

    def after_batch(self, batch):
        self.steps += 1
        self.weights["scale"] = self.steps


@pytest.mark.parametrize("make", [lambda _: CallsASetter(), SetsAnItem], ids=["setter", "item"])
def test_an_extension_that_steers_indirectly_is_restored(make, tmp_path):
    def script():
        (model := Heated(6, 3)).weights = {"scale": 1}
        return {"algorithm": descent(model), "extensions": [make(model.weights)]}

    assert_exact(script, tmp_path)


class Rows(Dataset):
    def __init__(self, frame, shuffles=False):
        self.frame, self.shuffles = frame, shuffles

    def __len__(self):
        return len(self.frame)

    def set_epoch(self, epoch):
        if self.shuffles:
            self.frame = self.frame.sample(frac=1, random_state=epoch)

    def __getitem__(self, index):
        row = self.frame.iloc[index] - self.frame.groupby(self.frame[0] > 0).mean().iloc[0]
        return torch.tensor(row.to_numpy()), index % 3


def frame(rows=40):
    return pd.DataFrame(toys.dataset(rows).tensors[0].numpy())


def test_a_frame_that_is_read_is_no_state_and_one_that_is_shuffled_is_named(tmp_path):
    assert_exact(lambda: {"train": DataLoader(Rows(frame()), 8)}, tmp_path / "read", steps=9)
    script = lambda: {"train": DataLoader(Rows(frame(), shuffles=True), 8)}  # noqa: E731
    assert_named(script, tmp_path / "shuffled", "`data.dataset.frame` changed", steps=9)


def by_pandas(seed):
    train = (whole := frame(24)).sample(16, random_state=seed)
    return [DataLoader(Rows(part), 8) for part in (train, whole.drop(train.index))]


def by_hugging_face(seed):
    def collate(rows):
        return torch.tensor([row["x"] for row in rows]), torch.zeros(len(rows)).long()

    table = datasets.Dataset.from_dict({"x": frame(24).to_numpy().tolist()})
    return [
        DataLoader(x, 8, collate_fn=collate) for x in table.train_test_split(8, seed=seed).values()
    ]


@pytest.mark.parametrize("split", [by_pandas, by_hugging_face])
def test_another_split_is_refused(split, tmp_path):
    def script(seed):
        return lambda: dict(zip(("train", "valid"), split(seed), strict=True))

    start(script(0), tmp_path, epochs=1)
    assert start(script(0), tmp_path, epochs=2).warnings == []
    with pytest.raises(stoker.ResumeError, match="split between"):
        start(script(1), tmp_path)


def test_an_object_that_cannot_be_looked_at_costs_only_the_check(tmp_path):
    class Hostile(list):
        def __len__(self):
            raise ZeroDivisionError

    def script():
        (algorithm := descent()).model.notes = Hostile()
        return {"algorithm": algorithm}

    result, is_same = resumed(script, tmp_path)
    assert (is_same, result.verdict) == (True, "unchecked")
    assert ["could not track" in warning for warning in result.warnings] == [True]
