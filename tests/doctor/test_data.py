"""Faults of the examples and of validation. `python -m benchmarks.doctor` has the other cases."""

import pytest
import torch
from torch.utils import data

from benchmarks.doctor import CASES
from stoker import fit, seed_everything
from stoker.doctor._causes.examples.predictability import predictability
from stoker.doctor._causes.roles import Roles
from stoker.doctor._sampling import can_peek_in_use, draw, peek

PAIRS = """
    random_labels_learnt_by_heart_without_validation image_and_mask_flipped_apart
    masks_with_width_first large_array_centred_in_place one_buffer_for_every_example
    window_ends_with_its_target masks_divided_by_255_and_cast class_folder_missing_from_validation
    dropout_by_hand_scales_at_test_time_too validation_columns_in_another_order
    training_clamped_after_centring noise_added_to_validation_too split_while_sorted_by_class
    training_on_all_rows_after_the_split validation_scores_a_slow_average
""".split()  # noqa: SIM905
NUMBERS = data.TensorDataset(torch.arange(41))
SAMPLERS = {
    "subset": data.SubsetRandomSampler(list(range(5, 30, 2))),
    "weighted": data.WeightedRandomSampler([0.0, 1.0] * 20 + [0.0], 2000),
    "rank": data.DistributedSampler(NUMBERS, 3, 1, shuffle=False, drop_last=True),
    "shorter source": data.RandomSampler(range(12)),
}


@pytest.mark.parametrize("name", PAIRS)
def test_a_fault_is_named_and_its_twin_is_quiet(name):
    findings = CASES[name].findings()
    assert CASES[name].is_right(findings), findings
    assert CASES[f"{name}_repaired"].findings() == []


@pytest.mark.parametrize(
    "name",
    [
        "inpainting_with_holes_drawn_at_each_read",
        "data_set_with_a_cache_and_a_generator_of_its_own",
    ],
)
def test_a_look_alike_is_quiet(name):
    assert CASES[name].is_right(CASES[name].findings())


@pytest.mark.parametrize(
    "name",
    [
        "stored_images_scaled_in_place",
        "statistics_that_never_move",
        "one_column_in_other_units",
        "rows_sorted_by_their_price",
    ],
)
def test_experiments_leave_the_run_as_it_was(name):
    states = []
    for doctor in (False, True):
        seed_everything(0)
        run = CASES[name].build()
        log = fit(
            run.algorithm, run.train, run.valid, steps=run.steps, doctor=doctor, progress=False
        )
        states.append(
            [run.algorithm.model.state_dict(), run.algorithm.optimizer.state_dict()["state"]]
        )
    assert CASES[name].is_right(log.findings)
    torch.testing.assert_close(*states, rtol=0, atol=0)


@pytest.mark.parametrize("name", SAMPLERS)
def test_reading_on_the_side_finds_what_the_sampler_draws(name):
    loader = data.DataLoader(NUMBERS, 4, sampler=SAMPLERS[name])
    drawn = set(SAMPLERS[name])
    assert can_peek_in_use(loader)
    assert {int(x) for (batch,) in peek(loader, 20, in_use=True) for x in batch} <= drawn
    assert sorted(int(x) for (x,) in draw(loader, 100, 1)) == sorted(drawn)


def test_peeking_follows_a_samplers_weights():
    numbers = data.TensorDataset(torch.arange(2000))
    sampler = data.WeightedRandomSampler([1.0] * 1800 + [9.0] * 200, 2000)
    batches = peek(data.DataLoader(numbers, 50, sampler=sampler), 40, in_use=True)
    assert (torch.cat([x for (x,) in batches]) >= 1800).float().mean() == pytest.approx(
        0.5, abs=0.05
    )


@pytest.mark.parametrize("spoilt", ["inputs", "targets"])
def test_outliers_do_not_fool_the_probe(spoilt):
    torch.manual_seed(0)
    batch = {"inputs": (x := torch.randn(200, 5)), "targets": x[:, :2].sum(1)}
    batch[spoilt][[7, 90]] = -9999
    assert predictability(Roles(0, 1, None), [tuple(batch.values())]).correlation > 0.7


def test_soft_targets_of_many_classes_are_no_outliers():
    torch.manual_seed(0)
    classes = torch.randint(100, (512,))
    x = torch.randn(100, 32)[classes] + 0.3 * torch.randn(512, 32)
    y = (10 * torch.eye(100)[classes] + torch.randn(512, 100)).softmax(1)
    assert predictability(Roles(0, 1, None), [(x, y)]).correlation > 0.8


def test_copies_of_an_example_do_not_fool_the_probe():
    torch.manual_seed(0)
    x, noise = torch.randn(200, 5), torch.randint(2, (200,))
    roles = Roles(0, 1, 2)
    assert predictability(roles, [(x, noise)] * 3).is_absent
    assert predictability(roles, [(x, (x[:, 0] * x[:, 1] > 0).long())]).is_clear
    assert predictability(roles, [(x[:40], noise[:40])]) is None
