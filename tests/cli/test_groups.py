import math

import numpy as np
import pytest
from viewer.written_runs import CONTROL, write_damaged, write_run


@pytest.fixture
def runs(tmp_path):
    root = tmp_path / "runs"
    for name, valid, config in [
        ("a0", (0.9, 0.5), {"opt": {"lr": 0.01}, "wd": 0, "seed": 0}),
        ("a1", (0.3, 0.4), {"opt": {"lr": 0.01}, "wd": 0.0, "seed": 1}),
        ("a2", (0.8, 0.7, math.nan), {"opt": {"lr": 0.01}, "wd": 0, "seed": 2}),
        ("b0", (0.6, 0.2), {"opt": {"lr": 3e-05}, "wd": CONTROL, "seed": 0}),
        ("old", (0.1,), {"net": {"size": 1}, "data": {"size": 2}}),
    ]:
        write_run(root / name, valid, config=config)
    write_damaged(root / "broken")


def test_groups_hold_the_mean_and_deviation_of_the_finite_scores(runs, stoker):
    data = stoker("compare", "runs", "--group-by", "lr", "--json").json
    assert data["group_by"] == ["opt.lr"]
    assert [(group["settings"], group["runs"]) for group in data["groups"]] == [
        ({"opt.lr": 3e-05}, ["b0"]),
        ({"opt.lr": 0.01}, ["a0", "a1", "a2"]),
        ({}, ["old"]),
    ]
    alone, seeds, _ = (group["scores"]["valid/loss"] for group in data["groups"])
    assert alone["last"] == {"mean": 0.2, "std": None, "min": 0.2, "max": 0.2, "count": 1}
    for field, values in [("last", [0.5, 0.4]), ("best", [0.5, 0.3, 0.7])]:
        expected = [np.mean(values), np.std(values, ddof=1), min(values), max(values), len(values)]
        assert list(seeds[field].values()) == pytest.approx(expected)
    assert "groups" not in stoker("compare", "runs", "--json").json


def test_the_table_says_what_was_left_out_and_what_else_differs(runs, stoker):
    table = stoker("compare", "runs", "--group-by", "lr,wd")
    assert table == stoker("compare", "runs", "--group-by", "opt.lr", "--group-by", "wd")
    row = " ".join(table.words("0.01"))
    assert row.startswith("0.01 0 3 0.4500 ± 0.0707 (2 of 3) 0.5000 ± 0.2000")
    assert row.endswith("40 to 60 finished")
    assert "they differ in" in table.out
    assert table.out.partition("they differ in")[2].partition(".\n")[0].endswith("seed")
    assert "broken: " in table.out
    assert "\x1b" not in table.out


@pytest.mark.parametrize(
    ("name", "says"), [("sede", "Did you mean 'seed'?"), ("size", "data.size or net.size")]
)
def test_a_wrong_setting_is_refused(runs, stoker, name, says):
    result = stoker("compare", "runs", "--group-by", name)
    assert (result.code, says in result.err) == (1, True)
