"""`ExampleMonitor`, against losses that the model notes by the indices in its inputs."""

import collections
import json
import random
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
import torch
from going_back.named_examples import (
    WITNESSED,
    Crash,
    Numbered,
    Witnessed,
    by_index,
    descent,
    monitored,
)
from hypothesis import given
from hypothesis import strategies as st
from processes import launching
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import (
    BatchSampler,
    ConcatDataset,
    DataLoader,
    RandomSampler,
    Subset,
    TensorDataset,
    default_collate,
)
from toys import same_weights
from typer.testing import CliRunner

import stoker
from stoker import GradientDescent, Pipeline, StokerWarning, fit, open_run
from stoker._cli.commands import app
from stoker._compat import compiler
from stoker._data.collating import confirmed_places, fetch_checked
from stoker._log.history import reader_of
from stoker._reports.examples import hardest_rows
from stoker.evaluation import (
    Classification,
    LanguageModeling,
    ModelLoss,
    Reconstruction,
    Regression,
    VariationalInference,
)
from stoker.extensions import Checkpoint, ExampleMonitor

DATA = Numbered()


def assert_witnessed(log):
    expected = {index: np.mean(losses) for index, losses in WITNESSED.items()}
    assert expected
    assert by_index(log) == pytest.approx(expected, rel=1e-5)


def stacked(samples):
    return tuple(map(torch.stack, zip(*samples, strict=True)))


class ReusedList:
    def __iter__(self):
        batch = []
        for start in range(0, 60, 6):
            batch[:] = range(start, start + 6)
            yield batch


class WithHoles(Numbered):
    def __getitem__(self, index):
        return None if index % 7 == 0 or index < 8 else super().__getitem__(index)


def without_holes(samples):
    present = [sample for sample in samples if sample is not None]
    return default_collate(present) if present else None


NESTED = Subset(Subset(DATA, torch.arange(59, 9, -1)), [3, 1, -1, *range(10, 40)])
FOLDS = ConcatDataset([Subset(DATA, range(40, 60)), Subset(DATA, np.arange(5, 25))])
CASES = {
    "nested subsets": (lambda: DataLoader(NESTED, 8, shuffle=True), {}),
    "folds": (lambda: DataLoader(FOLDS, 8, shuffle=True), {}),
    "replacement": (lambda: DataLoader(DATA, 8, sampler=RandomSampler(DATA, True, 90)), {}),
    "whole batches": (
        lambda: DataLoader(DATA, None, sampler=BatchSampler(RandomSampler(DATA), 8, False)),
        {},
    ),
    "reused list": (lambda: DataLoader(DATA, batch_sampler=ReusedList()), {"accumulate": 3}),
    "micro-batches": (lambda: DataLoader(DATA, 8, True), {"micro_batch_size": 3, "accumulate": 3}),
    "collate": (lambda: DataLoader(DATA, 8, True, collate_fn=stacked), {"accumulate": 2}),
    "workers": (lambda: DataLoader(NESTED, 8, True, collate_fn=stacked, num_workers=1), {}),
}


@pytest.mark.parametrize("case", CASES)
def test_losses_go_to_the_indices_of_the_underlying_data_set(case):
    loader, options = CASES[case]
    assert_witnessed(monitored(descent(Witnessed(DATA), **options), loader()))


def test_a_concatenation_of_several_data_sets_is_indexed_as_a_whole():
    second = Numbered(20, first=60)
    joined = ConcatDataset([DATA, second])
    joined.targets = torch.cat([DATA.targets, second.targets])
    loader = DataLoader(Subset(joined, range(50, 75)), 8, shuffle=True)
    assert_witnessed(monitored(descent(Witnessed(joined)), loader))


def test_examples_that_are_none_may_be_dropped():
    def trained(**options):
        torch.manual_seed(0)
        return descent(nn.Linear(5, 3), **options)

    loader = DataLoader(WithHoles(), 8, collate_fn=without_holes)
    batches = [[n for n in range(start, min(start + 8, 60)) if n % 7] for start in range(8, 60, 8)]
    expected = by_index(monitored(trained(), DataLoader(DATA, batch_sampler=batches)))
    assert by_index(monitored(trained(), loader)) == expected
    assert by_index(monitored(trained(accumulate=2), loader)).keys() == expected.keys()


def test_tuning_and_several_optimizers():
    def losses(tune):
        torch.manual_seed(0)
        model = nn.Linear(5, 3)
        optimizers = [torch.optim.SGD([each], 0.05) for each in model.parameters()]
        algorithm = GradientDescent(Pipeline(model, Classification(3)), optimizers, tune=tune)
        return by_index(monitored(algorithm, DataLoader(NESTED, 8, collate_fn=stacked)))

    assert losses(True) == pytest.approx(losses(False), rel=1e-4)


def test_a_closure_counts_its_first_pass_only():
    model = Witnessed(DATA)
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=3)
    algorithm = GradientDescent(Pipeline(model, Classification(3)), optimizer)
    found = by_index(monitored(algorithm, DataLoader(DATA, 20), epochs=1))
    assert len(WITNESSED[0]) > 1
    assert found == pytest.approx({index: each[0] for index, each in WITNESSED.items()}, abs=1e-6)


def sorting(samples):
    samples.sort(key=lambda sample: sample[0][0])
    return default_collate(samples)


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (DataLoader(DATA, 8, collate_fn=sorting), "drops, repeats or reorders"),
        (DataLoader(DATA, 8, collate_fn=sorting, num_workers=1), "drops, repeats or reorders"),
        (DataLoader(DATA, 8, collate_fn=lambda s: stacked(s[1:])), "drops, repeats or reorders"),
        (DataLoader(DATA, 8, collate_fn=lambda s: stacked(s + s)), "drops, repeats or reorders"),
        (list(DataLoader(DATA, 8)), "a list, gives batches without indices"),
        (DataLoader(list(DataLoader(DATA, 8)), None), "those of whole batches"),
        (DataLoader({"a": DATA[0], "b": DATA[1]}, 2, sampler=["a", "b"]), "not whole numbers"),
    ],
)
def test_examples_that_cannot_be_named_are_refused(data, reason):
    with pytest.raises(ValueError, match=f"ExampleMonitor cannot follow.*{reason}"):
        monitored(descent(nn.Linear(5, 3)), data)


def test_a_later_batch_out_of_order_is_left_out_with_a_warning():
    def collate(samples):
        return stacked(samples[::-1] if samples[0][0][-1] == DATA.inputs[16, -1] else samples)

    with pytest.warns(StokerWarning, match="leaves out step 3") as caught:
        log = monitored(descent(Witnessed(DATA)), DataLoader(DATA, 8, collate_fn=collate))
    assert len(caught) == 1
    for index in range(16, 24):
        del WITNESSED[index]
    assert_witnessed(log)


@given(st.permutations(range(6)), st.sampled_from(["left", "right"]), st.integers(0, 99))
def test_a_padding_collate_is_confirmed_only_if_it_keeps_the_order(order, side, seed):
    draw = random.Random(seed)
    texts = [[n + 1] * draw.randint(1, 5) for n in range(6)]
    samples = [{"types": [0] * len(ids), "ids": ids, "label": draw.randint(0, 1)} for ids in texts]

    def collate(samples):
        ids = [torch.tensor(samples[place]["ids"]) for place in order]
        padded = functional.pad(pad_sequence(ids, True, padding_side=side), (0, 6 * (side > "m")))
        return padded, torch.tensor([samples[place]["label"] for place in order])

    _, places = fetch_checked(samples, collate, False, list(range(6)))
    assert bool(places) == (order == sorted(order))
    order = sorted(order)
    assert fetch_checked(samples, collate, False, list(range(6)))[1] == range(6)


class Lazy(collections.UserDict):
    """Like an example that loads or augments when it is read."""

    reads = 0

    def __getitem__(self, key):
        Lazy.reads += 1
        return super().__getitem__(key)

    def __array__(self, *_, **__):
        return self["x"].numpy()


def test_checking_a_collate_fn_reads_no_example_again_and_copies_nothing_large():
    def collate(samples):
        return torch.stack([sample["x"] for sample in samples])

    names, huge = [str(n) for n in range(10**5)], np.broadcast_to(np.float32(0), (10**7,))
    samples = [Lazy(names=names, huge=huge, x=x) for x in DATA.inputs[:4]]
    tracemalloc.start()
    _, places = fetch_checked(samples, collate, False, range(4))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (places, Lazy.reads) == (range(4), 4)
    assert peak < 10**6


@pytest.mark.parametrize(
    "convert", [lambda x: x[None], Tensor.numpy, Tensor.tolist, lambda x: x.numpy()[None]]
)
@pytest.mark.parametrize("lengths", [(7, 7, 7), (7, 3, 5), (9000, 9000, 9000)])
def test_arrays_and_lists_are_found_in_the_batch(convert, lengths):
    rows = [torch.arange(length) + 0.5 * place for place, length in enumerate(lengths)]
    for order in ([0, 1, 2], [0, 2, 1]):
        batch = pad_sequence([rows[place] for place in order], True).double()
        for form in (batch, batch.numpy(), batch[:, None]):
            places = confirmed_places(list(map(convert, rows)), form, [4, 5, 6])
            assert bool(places) == (order == [0, 1, 2])


def test_a_batch_sampler_may_give_generators():
    batches = [(n for n in range(start, start + 6)) for start in (0, 6)]
    loader = DataLoader(DATA, batch_sampler=batches)
    log = fit(descent(nn.Linear(5, 3), accumulate=2), loader, epochs=1, doctor=False)
    assert log.status["iterations_done"] == 1


class Tokens(nn.Embedding):
    def forward(self, input_ids):
        return super().forward(input_ids)


class Vae(nn.Linear):
    def forward(self, x):
        posterior = torch.distributions.Normal(super().forward(x), 1.0)
        return posterior.mean, posterior.mean, posterior


class OwnLoss(nn.Linear):
    def forward(self, x, y):
        each = (super().forward(x) - y).abs().mean(1)
        return {"loss": each.mean(), "per_example": each}


def own_evaluator(model, batch):
    each = (model(batch[0]) - batch[1]).abs().mean(1)
    return each.mean(), {"loss": {"per_example": each}}, None


def evaluated():
    torch.manual_seed(0)
    x, ids = torch.randn(12, 4), torch.randint(700, (12, 80))  # These logits are not kept.
    labels = ids.masked_fill(torch.rand(12, 80) < 0.3, -100)
    pixels = torch.randint(3, (12, 4)).index_fill(1, torch.tensor([2]), -100)
    pairs = TensorDataset(x, x.flip(1))
    yield Classification(4), nn.Linear(4, 4), TensorDataset(x, x.softmax(1))
    yield Classification(3), nn.Conv1d(1, 3, 1), TensorDataset(x[:, None], pixels)
    yield Regression(), nn.Linear(4, 1), TensorDataset(x, x[:, 0])
    yield Reconstruction(), nn.Linear(4, 4), pairs
    yield VariationalInference("normal"), Vae(4, 4), pairs
    texts = [{"input_ids": a, "labels": b} for a, b in zip(ids, labels, strict=True)]
    yield LanguageModeling(), Tokens(700, 700), texts
    yield ModelLoss(), OwnLoss(4, 4), pairs
    yield own_evaluator, nn.Linear(4, 4), pairs


@pytest.mark.parametrize("size", [None, 2])
def test_each_evaluator_gives_the_loss_of_a_batch_of_one(size):
    for evaluator, model, data in evaluated():
        expected = [evaluator(model, batch)[0].item() for batch in DataLoader(data, 1)]
        optimizer = torch.optim.SGD(model.parameters(), 0.0)
        algorithm = GradientDescent(Pipeline(model, evaluator), optimizer, micro_batch_size=size)
        log = monitored(algorithm, DataLoader(data, 6, shuffle=True), epochs=1)
        assert by_index(log) == pytest.approx(dict(enumerate(expected)), rel=1e-4), evaluator


class Doubled(Classification):
    def __call__(self, model, batch):
        return super().__call__(model, (batch[0].flip(0), batch[1].flip(0)))


class Backwards(Classification):
    def split(self, batch, parts):
        return super().split(batch, parts)[::-1]


@pytest.mark.parametrize(
    ("evaluator", "reason"),
    [
        (lambda model, batch: (model(batch[0]).mean(), {}, None), "'per_example': each"),
        (Doubled(3), "'per_example': each"),
        (Backwards(3), "split method of its own"),
        (lambda m, b: ((x := m(b[0])).mean(), {"loss": {"per_example": x}}, None), "one number"),
        (lambda m, b: ((x := m(b[0])).mean(), {"loss": {"per_example": x[0]}}, None), "6 rows"),
    ],
)
def test_an_evaluator_without_losses_is_told_what_to_give(evaluator, reason):
    with pytest.raises(ValueError, match=reason):
        monitored(descent(nn.Linear(5, 3), evaluator, micro_batch_size=4), DataLoader(DATA, 8))


def test_watch_is_refused():
    model = nn.Linear(5, 3)
    optimizer = torch.optim.SGD(model.parameters())
    with (
        pytest.raises(ValueError, match="Under watch"),
        stoker.watch(model, optimizer, extensions=[ExampleMonitor()]),
    ):
        pass


def test_it_changes_no_weight_and_resumes_exactly(tmp_path):
    def train(*extensions, run_dir=None, trainer=monitored):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Dropout(), nn.Linear(5, 3))
        loader = DataLoader(DATA, 2, shuffle=True)
        return model, trainer(descent(model), loader, *extensions, epochs=5, run_dir=run_dir)

    model, whole = train()
    assert same_weights(model, train(trainer=lambda *a, **k: fit(*a, **k, doctor=False))[0])
    with pytest.raises(SystemError):
        train(Checkpoint(every_n_batches=47), Crash(125), run_dir=tmp_path)
    _, resumed = train(Checkpoint(every_n_batches=47), Crash(-1), run_dir=tmp_path)
    assert by_index(resumed) == by_index(whole) == by_index(open_run(tmp_path))


def test_a_fork_has_the_losses_up_to_its_step_and_none_from_later(tmp_path):
    def train(name, *extensions, step=None, epochs=2):
        torch.manual_seed(0)
        algorithm, loader = descent(nn.Linear(5, 3)), DataLoader(DATA, 10, shuffle=True)
        options = {"run_dir": tmp_path / name, "fork": step and (tmp_path / "a", step)}
        return fit(algorithm, loader, epochs=epochs, extensions=extensions, doctor=False, **options)

    parent = by_index(train("a", ExampleMonitor()))
    assert by_index(train("same", ExampleMonitor(), step=9)) == parent
    assert len(by_index(train("afresh", ExampleMonitor(name="since"), step=9))) == 30
    with pytest.raises(KeyError, match="ExampleMonitor"):
        train("without", step=9).hardest_examples(1)
    assert by_index(train("end", step=12, epochs=3)) == parent
    shown = CliRunner().invoke(app, ["show", str(tmp_path / "end")]).output
    assert "Hardest examples, up to step 12" in shown


def test_a_wrong_label_is_shown_first_without_torch(tmp_path):
    data = Numbered(200)
    index = 121
    data.inputs[index, :3], data.targets[index] = torch.tensor([4.0, 0.0, -2.0]), 2
    torch.manual_seed(0)
    monitored(descent(nn.Linear(5, 3)), DataLoader(data, 8, True), epochs=4, run_dir=tmp_path)
    rows = json.loads(CliRunner().invoke(app, ["show", str(tmp_path), "--json"]).output)
    first = rows["hardest_examples"][0]
    assert (first["index"], first["label"], first["predicted"]) == (index, 2, 0)
    shown = CliRunner().invoke(app, ["show", str(tmp_path)]).output
    assert f"predicted {index} {first['loss']:.4f} 2 0" in " ".join(shown.split())
    code = "import stoker, sys; x = stoker.open_run(sys.argv[1]).hardest_examples(3)"
    code += "; print(x.indices[0], len(x.losses), 'torch' in sys.modules)"
    printed = subprocess.check_output([sys.executable, "-c", code, tmp_path], text=True)
    assert printed.split() == [str(index), "3", "False"]


def test_a_class_number_may_be_large():
    data = TensorDataset(torch.ones(3, 1), torch.tensor([1, 300, 70_000]))
    log = monitored(descent(nn.Linear(1, 70_001), Classification(70_001)), DataLoader(data))
    assert {row["label"] for row in hardest_rows(reader_of(log))} == {1, 300, 70_000}


def test_a_run_without_the_monitor_says_so():
    log = fit(descent(nn.Linear(5, 3)), DataLoader(DATA, 30), epochs=1, doctor=False)
    with pytest.raises(KeyError, match="ExampleMonitor"):
        log.hardest_examples(3)
    with pytest.raises(ValueError, match="n"):
        log.hardest_examples(-1)


def test_on_two_ranks(tmp_path):
    launching.run(tmp_path, 2, "-m", "going_back.named_examples", str(tmp_path))
    main, other = (torch.load(tmp_path / f"rank-{rank}.pt") for rank in range(2))
    assert main == other
    torch.manual_seed(0)
    loader = DataLoader(Numbered(61), 6, True, generator=torch.Generator().manual_seed(0))
    alone = by_index(monitored(descent(nn.Linear(5, 3), accumulate=2), loader))
    assert main["whole"] == main["resumed"] == pytest.approx(alone, rel=1e-4)
    assert main["sharded"] == pytest.approx(alone, rel=1e-4)
    assert "shard=False" in main["refusal"]
    (spike,) = main["spike"]
    assert "On rank 1: It comes from example 6 of the batch's 8" in spike
    assert "This is index 433 " in spike
    assert "This is index 433 " in main["nan"]
    assert (tmp_path / "s/spikes/step-00000013-process-1.safetensors").exists()


def test_from_object_storage(tmp_path, monkeypatch):
    monkeypatch.setenv("STOKER_CACHE", str(tmp_path))
    address = f"memory://{tmp_path.name}/run"
    monitored(descent(Witnessed(DATA)), DataLoader(DATA, 30), run_dir=address)
    assert_witnessed(open_run(address))


@pytest.mark.filterwarnings("error::stoker.StokerWarning")
def test_a_compiled_step(monkeypatch):
    graphs = []

    def interpret(graph, inputs, options):
        graphs.append(graph)
        return lambda tensors: graph(*tensors)

    def losses(**options):
        torch.manual_seed(0)
        return by_index(monitored(descent(nn.Linear(5, 3), **options), DataLoader(DATA, 8, True)))

    monkeypatch.setattr(compiler, "compile_graph", interpret)
    assert losses(compile="step") == pytest.approx(losses(), rel=1e-4)
    assert len(graphs) == 1
