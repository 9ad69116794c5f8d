"""Every kind of data, stopped anywhere, ends as if it had not been."""

import itertools
import random
import re

import pytest
import torch
from interruptions import Send, run_until_stopped, stopped_at, undisturbed
from marks import slow_except
from torch.utils.data import DataLoader, TensorDataset

import stoker
from benchmarks import loader_kinds
from benchmarks.loader_kinds import LOADERS
from benchmarks.trials import make_loop, make_parts, outcome
from stoker.extensions import SimpleExtension

pytestmark = pytest.mark.filterwarnings(
    "error::stoker.StokerWarning", "ignore:.*set_vital", "ignore:This DataLoader will create"
)
EPOCHS = 5
KINDS = [kind for kind in LOADERS if kind != "spawned"]  # that one is in test_signals.py
WITHOUT_WORKERS = [kind for kind in KINDS if not any(w in kind for w in ("work", "pers", "subc"))]
WITH_WORKERS = [
    "workers, buckets",
    "persistent",
    "stream, persistent",
    "torchdata, stream, persistent",
]
QUICK_KINDS = WITHOUT_WORKERS + WITH_WORKERS
# With 4 batches an epoch: a first and a middle one of one epoch, a later middle one, a last one.
STOPS = [{"after_n_batches": step} for step in (1, 3, 6, 12)] + [{"after_n_epochs": 4}]


@pytest.mark.parametrize("kind", slow_except(QUICK_KINDS, KINDS))
def test_a_new_script_goes_on_exactly(kind, tmp_path):
    for stop in STOPS:
        loop = make_loop(make_parts(kind), tmp_path, [Send(**stop)])
        run_until_stopped(loop, epochs=EPOCHS)
        assert stop is STOPS[0] or loop.status["resume_check"] == "exact"
    assert make_loop(make_parts(kind), tmp_path).run(EPOCHS).status["resume_check"] == "exact"
    assert outcome(tmp_path) == undisturbed(kind, EPOCHS)


@pytest.mark.parametrize("kind", [kind for kind in KINDS if re.match("torchdata.*pers", kind)])
def test_a_worker_that_has_given_nothing_in_this_epoch_goes_on_exactly(kind, tmp_path):
    loop = make_loop(make_parts(kind), tmp_path, [Send(after_n_batches=5)])
    run_until_stopped(loop, epochs=EPOCHS)
    make_loop(make_parts(kind), tmp_path).run(EPOCHS)
    assert outcome(tmp_path) == undisturbed(kind, EPOCHS)


@pytest.mark.parametrize("kind", QUICK_KINDS)
def test_run_and_fit_called_again_on_the_same_objects_go_on_exactly(kind, tmp_path):
    parts = make_parts(kind)
    loop = make_loop(parts, tmp_path, [Send(after_n_batches=step) for step in (2, 7)])
    run_until_stopped(loop, epochs=EPOCHS)
    loop.run(epochs=1)
    run_until_stopped(loop, epochs=EPOCHS)
    stoker.seed_everything(99)  # as any notebook cell in between might
    stoker.fit(**parts, epochs=3, run_dir=tmp_path, progress=False)
    stoker.fit(**parts, epochs=EPOCHS, run_dir=tmp_path, progress=False)
    assert outcome(tmp_path) == undisturbed(kind, EPOCHS)


@pytest.mark.parametrize("kind", WITHOUT_WORKERS)
def test_the_undisturbed_run_is_the_hand_written_loop(kind):
    parts = make_parts(kind)
    descent, loader = parts["algorithm"], parts["train"]
    for epoch in range(EPOCHS):
        if kind == "distributed":
            loader.sampler.set_epoch(epoch)
            loader.dataset.set_epoch(epoch)
        for inputs, labels in loader:
            descent.optimizer.zero_grad()
            torch.nn.functional.cross_entropy(descent.model(inputs), labels).backward()
            descent.optimizer.step()
            descent.scheduler.step()
    by_hand = {name: one.numpy().tobytes() for name, one in descent.model.state_dict().items()}
    assert by_hand == undisturbed(kind, EPOCHS)["weights"]


class Batches(SimpleExtension):
    def __init__(self):
        super().__init__(before_batch=True)
        self.seen = []

    def do(self, which_callback, batch):
        self.seen.append(batch[0])


@pytest.mark.parametrize("kind", ["persistent", "stream, persistent", "torchdata, stream, workers"])
def test_workers_never_repeat_an_augmentation(kind):
    batches = Batches()
    make_loop(make_parts(kind), None, [batches]).run(epochs=3)
    assert len(torch.cat(batches.seen).unique(dim=0)) == 3 * loader_kinds.EXAMPLES


def test_persistent_workers_that_the_script_has_started_are_replaced(tmp_path):
    def loop(folder, *extensions):
        parts = make_parts("stream, persistent")
        next(iter(parts["train"]))
        return make_loop(parts, tmp_path / folder, extensions)

    loop("whole").run(epochs=2)
    run_until_stopped(loop("cut", Send(after_n_batches=6)))
    loop("cut").run(epochs=2)
    assert outcome(tmp_path / "cut") == outcome(tmp_path / "whole")


def test_workers_give_the_order_of_the_plain_loader():
    def loader():
        generator = torch.Generator().manual_seed(0)
        return LOADERS["tensors"](generator=generator, num_workers=1)

    batches, plain = Batches(), loader()
    make_loop(make_parts("list") | {"train": loader()}, None, [batches]).run(epochs=2)
    assert torch.equal(torch.cat(batches.seen), torch.cat([x for _ in "12" for x, _ in plain]))


class Noting(loader_kinds.Augmented):
    def __init__(self, file):
        self.file = file

    def __getitem__(self, index):
        with self.file.open("a") as file:
            print(index, file=file)
        return super().__getitem__(index)


@pytest.mark.parametrize("workers", [0, 1])
def test_skipped_batches_are_not_loaded(workers, tmp_path):
    def train(name):
        return DataLoader(Noting(tmp_path / name), 6, num_workers=workers)

    stopped_at(3, tmp_path / "run", train=train("first"))
    make_loop(make_parts("list"), tmp_path / "run", train=train("second")).run(epochs=1)
    assert (tmp_path / "second").read_text().split() == ["18", "19", "20", "21"]


def test_data_with_a_state_dict_is_not_replayed(tmp_path, monkeypatch):
    stopped_at(3, tmp_path, "torchdata, stateful stream")
    read, augmented = [], loader_kinds.augmented
    monkeypatch.setattr(loader_kinds, "augmented", lambda n: read.append(n) or augmented(n))
    parts = make_parts("torchdata, stateful stream") | {"valid": LOADERS["list"]()}
    make_loop(parts, tmp_path).run(epochs=1)
    assert read == [18, 19, 20, 21]


def test_a_replay_shows_its_progress(tmp_path, capsys):
    stopped_at(3, tmp_path, "stream")
    make_loop(make_parts("stream"), tmp_path, progress=True).run(epochs=1)
    assert "Replaying the data: 3 of 3 batches" in capsys.readouterr().err


def endless():
    while True:
        yield torch.randn(4, 5), torch.randint(3, (4,))


@pytest.mark.parametrize("same_object", [False, True])
def test_an_endless_generator_goes_on(same_object, tmp_path):
    make_loop(make_parts("list"), tmp_path / "whole", train=endless()).run(steps=9)
    first = endless()
    stopped_at(4, tmp_path / "cut", train=first)
    train = first if same_object else endless()
    make_loop(make_parts("list"), tmp_path / "cut", train=train).run(steps=9)
    assert outcome(tmp_path / "cut") == outcome(tmp_path / "whole")


class Unseeded(torch.utils.data.Sampler):
    def __iter__(self):
        return iter(random.Random().sample(range(22), 22))


def unseeded_stream():
    while True:
        yield torch.full((4, 5), random.Random().random()), torch.zeros(4, dtype=torch.int64)


@pytest.mark.parametrize(
    "make",
    [lambda: LOADERS["weighted"](sampler=Unseeded()), unseeded_stream],
    ids=["order", "data"],
)
def test_data_that_does_not_repeat_is_warned_of(make, tmp_path):
    stopped_at(2, tmp_path, train=make())
    with pytest.warns(stoker.StokerWarning, match="not\\s+resumed exactly"):
        make_loop(make_parts("list"), tmp_path, train=make()).run(steps=3)


def test_a_private_generator_in_workers_is_warned_of_at_the_start(tmp_path):
    train = LOADERS["own generator"](num_workers=1)
    with pytest.warns(stoker.StokerWarning, match="generator of its own"):
        make_loop(make_parts("list"), tmp_path, train=train).run(steps=1)


def test_a_stream_that_has_shrunk_is_an_error(tmp_path):
    stopped_at(4, tmp_path, train=endless())
    with pytest.raises(stoker.ResumeError, match="now ends after 2"):
        make_loop(make_parts("list"), tmp_path, train=itertools.islice(endless(), 2)).run(steps=9)


def test_an_epoch_longer_than_one_chunk_of_the_plan(tmp_path, monkeypatch):
    monkeypatch.setattr("stoker._data.order._CHUNK", 1)

    def train():
        dataset = TensorDataset(loader_kinds.INPUTS, loader_kinds.LABELS)
        sampler = torch.utils.data.RandomSampler(dataset, replacement=True, num_samples=540)
        return DataLoader(dataset, 2, sampler=sampler, num_workers=1)

    make_loop(make_parts("list"), tmp_path / "whole", train=train()).run(steps=273)
    stopped_at(255, tmp_path / "cut", train=train())
    make_loop(make_parts("list"), tmp_path / "cut", train=train()).run(steps=273)
    assert outcome(tmp_path / "cut") == outcome(tmp_path / "whole")
