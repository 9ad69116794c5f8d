"""One `torchrun` job runs every recipe, and must give what one process gives."""

import pytest
import torch
import toys
from processes import launching
from recipes import two_ranks
from recipes.recipe_tools import assert_close


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recipes")
    launching.run(folder, 2, "-m", "recipes.two_ranks", folder)
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]


@pytest.mark.parametrize("name", two_ranks.NAMES)
def test_two_ranks_train_as_one_process_does(name, ranks):
    weights, loss, _ = two_ranks.trained(name)
    assert toys.same_weights(ranks[0][name][0], ranks[1][name][0])
    # A line search magnifies differences of rounding.
    assert_close(ranks[0][name][0], weights, 1e-3 if name == "lbfgs" else 2e-5)
    assert ranks[0][name][1] == pytest.approx(loss, rel=1e-3)


def test_all_ranks_shrink_when_one_runs_out_of_memory(ranks):
    assert [rank["auto"][2] for rank in ranks] == [{"size": 2}] * 2


def test_sync_batch_norm_can_be_turned_off_and_auto_needs_that(ranks):
    for rank in ranks:
        assert (rank["synchronised"], rank["local"]) == ({"SyncBatchNorm"}, {"BatchNorm1d"})
        assert "sync_batch_norm=False" in rank["refused"]
