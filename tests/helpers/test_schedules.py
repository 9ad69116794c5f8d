import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from stoker import StokerError, cosine_rampdown, linear_rampup, sigmoid_rampup

RAMPS = [sigmoid_rampup, linear_rampup, cosine_rampdown]


@pytest.mark.parametrize(
    ("ramp", "start", "middle", "end"),
    [
        (sigmoid_rampup, 0.006737947, 0.286504797, 1),
        (linear_rampup, 0, 0.5, 1),
        (cosine_rampdown, 1, 0.5, 0),
    ],
)
def test_known_values_and_clipping(ramp, start, middle, end):
    found = [ramp(step, 10) for step in (-3, 0, 5, 10, 99, math.inf)]
    assert found == pytest.approx([start, start, middle, end, end, end])
    assert ramp(0, 0) == ramp(7, 0) == end


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.integers(0, 50), st.integers(1, 50))
def test_cosine_is_torchs_annealing(step, length):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1.0)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, length)
    for _ in range(min(step, length)):
        optimizer.step()
        scheduler.step()
    assert cosine_rampdown(step, length) == pytest.approx(scheduler.get_last_lr()[0], abs=1e-9)


@pytest.mark.parametrize("ramp", RAMPS)
def test_arrays_and_tensors_give_floats(ramp):
    value = ramp(torch.tensor(3), np.int64(10))
    assert type(value) is float
    assert value == ramp(3, 10)


@pytest.mark.parametrize("ramp", RAMPS)
@pytest.mark.parametrize(
    ("current", "length", "error", "names"),
    [
        (1, -1, ValueError, "_length"),
        (1, math.nan, ValueError, "_length"),
        (math.nan, 5, ValueError, "current"),
        ("1", 5, TypeError, "current"),
        (np.arange(3), 5, TypeError, "current"),
        (1, None, TypeError, "_length"),
    ],
)
def test_bad_input(ramp, current, length, error, names):
    with pytest.raises(error, match=names) as caught:
        ramp(current, length)
    assert isinstance(caught.value, StokerError)
