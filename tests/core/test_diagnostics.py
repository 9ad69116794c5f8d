import copy
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.tensorboard import SummaryWriter

from stoker import Aggregator, Diagnostic, Mean, StokerError

EXAMPLE = {
    "loss": {"nll": [45.0, 58.0], "kl": [22.0, 18.0]},
    "info": {"batch_size": 16, "runtime": 0.01},
}


def means(*updates):
    aggregator = Aggregator()
    for value, weight in updates:
        aggregator.update({"g": {"v": value}}, weight)
    return aggregator.data["g"]["v"]


def test_means_reach_a_real_event_file(tmp_path):
    aggregator = Aggregator()
    aggregator.update(Diagnostic(EXAMPLE))
    with SummaryWriter(tmp_path) as writer:
        aggregator.data.to("cpu").log(writer, 7)
    events = EventAccumulator(str(tmp_path)).Reload()
    found = {tag: events.Scalars(tag)[0] for tag in events.Tags()["scalars"]}
    assert {tag: event.value for tag, event in found.items()} == pytest.approx(
        {"loss/nll": 51.5, "loss/kl": 20, "info/batch_size": 16, "info/runtime": 0.01}
    )
    assert {event.step for event in found.values()} == {7}


@given(st.lists(st.lists(st.floats(-1e6, 1e6), min_size=1, max_size=6), min_size=1, max_size=6))
def test_every_form_of_leaf_gives_the_mean_over_examples(batches):
    truth = pytest.approx(np.concatenate(batches).mean(), abs=1e-6)
    assert means(*[(batch, 1) for batch in batches]).item() == truth
    assert means(*[(np.mean(batch), len(batch)) for batch in batches]).item() == truth
    assert means(*[(Mean(np.mean(batch), len(batch)), 9) for batch in batches]).item() == truth


def test_trailing_dimensions_survive():
    values = np.arange(15.0).reshape(5, 3)
    assert means((values[:4], 1), (values[4:], 1)).tolist() == values.mean(0).tolist()


def test_info_counts_each_batch_once():
    aggregator = Aggregator()
    for size in (4, 4, 1):
        aggregator.update({"info": {"size": size}}, weight=size)
    assert aggregator.data["info"]["size"] == 3


def test_bfloat16_ones_have_the_mean_one():
    assert means(*[(torch.ones((), dtype=torch.bfloat16), 3)] * 1000).item() == 1


def test_a_key_is_averaged_over_the_batches_that_report_it():
    assert means((2.0, 1), (None, 5), (4.0, 1)) == 3


@pytest.mark.parametrize("zero", [0, torch.tensor(0)])
def test_a_mean_over_nothing_does_not_spoil_the_rest(zero):
    assert means((float("nan"), zero), (2.0, 3)) == 2


def test_data_is_fresh_and_initialize_forgets():
    aggregator = Aggregator()
    aggregator.update({"g": {"v": 1.0}})
    aggregator.data["g"]["v"].add_(5)
    assert aggregator.data["g"]["v"] == 1
    aggregator.initialize()
    assert len(aggregator.data) == 0


def test_a_diagnostic_is_detached_and_copies_are_its_equals():
    diagnostic = Diagnostic({**EXAMPLE, "m": {"x": torch.ones(2, requires_grad=True) * 2}})
    diagnostic["m"]["later"] = Mean(torch.ones((), requires_grad=True) * 2, 3)
    assert diagnostic["m"]["x"].grad_fn is diagnostic["m"]["later"].value.grad_fn is None
    for twin in pickle.loads(pickle.dumps(diagnostic)), copy.deepcopy(diagnostic):
        assert twin == diagnostic
    moved = diagnostic.to("cpu")
    moved["m"]["x"].zero_()
    assert moved != diagnostic
    assert diagnostic["m"]["x"].tolist() == [2, 2]


@pytest.mark.parametrize(
    ("mapping", "words"),
    [
        ({"loss": {"kl": {"z1": 1.0}}}, "two levels"),
        ({"accuracy": 0.5}, "two levels"),
        ({"info": {"name": "abc"}}, "must be a number"),
        ({"info": {"ragged": [[1], [1, 2]]}}, "rectangular list"),
        ([1, 2], "mapping"),
    ],
)
def test_a_malformed_diagnostic_is_explained(mapping, words):
    with pytest.raises(StokerError, match=words):
        Diagnostic(mapping)


def test_a_leaf_that_changes_shape_is_refused():
    with pytest.raises(ValueError, match="g/v had the shape"):
        means((torch.ones(2, 3), 1), (torch.ones(2, 1), 1))
