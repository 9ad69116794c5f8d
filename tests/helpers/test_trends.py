import math
from collections import namedtuple

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from stoker import Log, trends
from stoker.trends import is_max_down, is_max_up, is_min_down, is_min_still, is_min_up, rel_diff

NAN = math.nan


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(-2, 2), min_size=5, max_size=9), st.integers(1, 4))
def test_all_six_against_numpy(values, patience):
    for best in ("min", "max"):
        sign = np.sign(getattr(np, best)(values[-patience:]) - values[-patience - 1])
        for way, expected in (("up", 1), ("still", 0), ("down", -1)):
            assert getattr(trends, f"is_{best}_{way}")(values, patience) is bool(sign == expected)


def test_nan_is_the_worst_score_wherever_it_stands():
    assert is_min_up([1, NAN, NAN], 2)
    assert is_max_down([1, NAN, NAN], 2)
    assert is_min_down([1, NAN, 0], 2)
    assert is_min_down([1, 0, NAN], 2)
    assert is_max_up([NAN, -5], 1)
    assert is_min_still([NAN, NAN], 1)


def test_keys_and_containers():
    Score = namedtuple("Score", "epoch loss")
    scores = [Score(1, 3.0), Score(2, 2.0)]
    for key in ("loss", 1, lambda score: -score.epoch):
        assert is_min_down(scores, 1, key)
    assert is_min_down([{"items": 3}, {"items": 2}], 1, key="items")
    for values in (np.array([3, 2]), torch.tensor([3.0, 2.0], requires_grad=True), iter([3, 2])):
        assert is_min_down(values, 1)
    log = Log()
    for step, loss in enumerate([5, 3, 4, 6]):
        log.status["iterations_done"] = step
        log.current_row["loss"] = loss
    assert is_min_up(log.series("loss"), 2)
    with pytest.raises(AttributeError, match="Did you mean 'loss'"):
        is_min_up(scores, 1, key="los")
    with pytest.raises(KeyError, match="Did you mean 'loss'"):
        is_min_up([score._asdict() for score in scores], 1, key="los")
    with pytest.raises(TypeError, match="pass key="):
        is_min_up(scores, 1)


@pytest.mark.parametrize(("values", "patience"), [([], 1), ([1, 2], 2), ([1, 2], 0), ([1, 2], -1)])
def test_too_short_or_no_patience(values, patience):
    with pytest.raises(ValueError, match="patience"):
        is_min_up(values, patience)


def test_rel_diff():
    pairs = [(1, 4), (4, 1), (0, 0), (-3, 0), (0, 2), (-4, -2)]
    assert [rel_diff(*pair) for pair in pairs] == [0.75, -0.75, 0, 0, 1, -1]
    assert math.isnan(rel_diff(NAN, 0))
    assert math.isnan(rel_diff(0, NAN))
