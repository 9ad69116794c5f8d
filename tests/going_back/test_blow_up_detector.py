"""The kinds of curve that count as a blow-up, and those that do not."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stoker.extensions._recover.detector import Detector, Reading


def verdict(loss, norm=lambda step: 1.0, rate=lambda step: 0.1, steps=400, seed=0):
    detector, noise = Detector(), random.Random(seed)
    for step in range(1, steps + 1):
        reading = Reading(step, loss(step) * noise.gauss(1, 0.03), norm(step), rate(step))
        if blow_up := detector.read(reading):
            return blow_up
    return detector.conclude()


def falling(step):
    return 1 + 3 * 0.95**step


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.integers(20, 300), st.integers(1, 30), st.floats(20, 1e9), st.floats(1e-6, 1e6))
def test_only_a_jump_that_stays_counts_at_any_height_and_scale(onset, length, height, scale):
    def curve(end):
        return lambda step: scale * falling(step) * (height if onset <= step < end else 1)

    assert verdict(curve(onset + length)) is None
    assert verdict(curve(1000))[:2] == (onset, onset + 49)


def test_a_harmless_spike_does_not_hide_the_next():
    blow_up = verdict(lambda step: 50 if step in (100, 108) else 3 if step > 108 else falling(step))
    assert blow_up.culprits[0] <= 108 <= blow_up.culprits[1]


@pytest.mark.parametrize("learns", [False, True])
def test_a_gradient_norm_that_stays_up_counts_unless_the_loss_falls(learns):
    def loss(step):
        return falling(step) * (0.98 ** max(0, step - 200) if learns else 1)

    blow_up = verdict(loss, norm=lambda step: 100.0 if step >= 200 else 1.0)
    assert blow_up is None if learns else "gradient norm jumped" in blow_up.cause


def test_a_modest_climb_counts_only_at_a_new_rate_with_a_growing_gradient():
    def loss(step):
        return falling(step) + min(1, max(0, step - 200) / 100)

    def norm(step):
        return 1 + max(0, step - 200) / 20

    assert verdict(loss, norm) is None
    assert verdict(loss, rate=lambda step: step) is None
    assert verdict(loss, norm, rate=lambda step: step).culprits == []
