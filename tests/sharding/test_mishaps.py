"""Where FSDP2 alone would hang or give other numbers, a run is right or says why. One launch."""

import pytest
import torch
from processes import launching
from sharding import mishaps

pytestmark = pytest.mark.timeout(300)


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    """For each rank, each trial's result or error, and its warnings."""
    folder = tmp_path_factory.mktemp("mishaps")
    options = (*launching.ONE_MACHINE, "--nproc-per-node=2")
    with launching.agent(folder, [], *options, worker="sharding.mishaps") as finish:
        status, output = finish()
    assert status == 0, output[:6000]
    return launching.results(folder, "mishaps", 2)


@pytest.mark.parametrize("trial", mishaps.REPEATABLE)
def test_one_process_has_the_same_weights(seen, trial):
    tolerance, expected = 2e-3 if trial is mishaps.unfrozen_in_bf16 else 1e-6, trial()
    for rank in seen:
        weights, warned = rank[trial.__name__]
        torch.testing.assert_close(weights, expected, rtol=0, atol=tolerance)
        assert not warned


@pytest.mark.parametrize(
    ("trial", "words"),
    [
        ("penalty", "weight_decay"),
        ("gathered penalty", "outside its module's forward"),
        ("dropped layer", "have run different blocks"),
        ("other order", "have run different blocks"),
        ("other block", "have run different blocks"),
        ("mixed foreach", "a group of their own"),
        ("tied", "'0' shares a weight"),
        ("sparse", "sparse=False"),
        ("batch norm", "only to GradientDescent"),
        ("watch", "WeightMonitor does not work under watch"),
    ],
)
def test_every_rank_names_the_cause(seen, trial, words):
    for rank in seen:
        assert words in rank[trial][0]


def test_own_shards_whose_output_is_changed_in_place_train_right_or_say_why(seen):
    """FSDP2 loses their gradients in torch 2.13, and no longer in 2.16."""
    for rank in seen:
        if isinstance(result := rank["own shards"][0], str):
            assert "has not reduced the gradients" in result
        else:
            torch.testing.assert_close(result, mishaps.output_changed_in_place(), rtol=0, atol=1e-6)


def test_a_lost_write_to_a_gathered_weight_is_named(seen):
    assert "max_norm" in seen[0]["max_norm"][1]


def test_shards_from_one_seed_are_named(seen):
    assert "The shards of 'weight' repeat each other" in seen[0]["one seed"][1]
    assert seen[0]["own seeds"] == (None, "")


def test_a_group_with_whole_parameters_too_is_updated_one_by_one(seen):
    assert seen[0]["mixed group"][0] is False


def test_the_doctor_finds_a_layer_that_no_optimizer_has(seen):
    assert seen[0]["forgotten"][0]["not-optimized"] == "2"


def test_a_resume_takes_no_hook_of_stokers_for_the_users(seen):
    assert seen[0]["address"][1] == ""


def test_an_address_is_downloaded_once_for_each_disk(seen):
    main, other = (rank["address"][0] for rank in seen)
    assert (main["downloads"], other["downloads"]) == ([1, 1], [0, 1])
    for rank in (main, other):
        torch.testing.assert_close(rank["loaded"], [rank["saved"]] * 2, rtol=0, atol=0)
        assert "no checkpoint of step 7" in rank["missing"]
