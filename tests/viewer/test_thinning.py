import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stoker._reports.downsample import downsample, downsample_together, sample
from stoker._run.writer import LiveReader, RunWriter

VALUES = st.floats(-1e30, 1e30) | st.sampled_from([math.nan, math.inf, -math.inf, 3, "text"])


def log_of(**series):
    writer = RunWriter()
    for key, values in series.items():
        for step, value in values.items():
            writer.log(step, {key: value})
    return LiveReader(writer)


@settings(max_examples=150, deadline=None, derandomize=True)
@given(
    st.dictionaries(st.integers(0, 300), VALUES, min_size=1, max_size=80),
    st.integers(1, 8),
    st.integers(0, 100),
    st.integers(0, 300),
)
def test_thinning_keeps_real_points_and_every_kind_of_extreme(values, buckets, first, length):
    last = first + length
    points = downsample(log_of(key=values), "key", buckets, first, last).points

    assert [step for step, _ in points] == sorted({step for step, _ in points})
    assert len(points) <= 3 * (buckets + 1) + 4
    np.testing.assert_equal([value for _, value in points], [values[step] for step, _ in points])
    inside = [v for step, v in values.items() if first <= step <= last and v != "text"]
    kept = [value for step, value in points if first <= step <= last]
    for extreme in (min, max):
        found, true = (extreme(filter(math.isfinite, v), default=None) for v in (kept, inside))
        assert found == true
    assert all(map(math.isfinite, kept)) == all(map(math.isfinite, inside))


@settings(max_examples=100, deadline=None, derandomize=True)
@given(
    st.dictionaries(st.integers(0, 300), st.floats(allow_infinity=False), min_size=1, max_size=80),
    st.integers(1, 20),
    st.integers(0, 100),
    st.integers(0, 300),
)
def test_a_sample_is_the_first_point_of_each_bucket(values, buckets, first, length):
    last = first + length
    points, width = sample(log_of(key=values), "key", buckets, first, last)

    inside = sorted(step for step in values if first <= step <= last)
    firsts = {step // width: step for step in reversed(inside)}.values()
    before, after = sorted(n for n in values if n < first), sorted(n for n in values if n > last)
    steps = sorted({*before[-1:], *firsts, *inside[-1:], *after[:1]})
    np.testing.assert_equal(points, [(step, values[step]) for step in steps])
    assert len(points) <= buckets + 4
    assert width == 1 or len(inside) > buckets


def test_each_bucket_keeps_its_minimum_maximum_and_mean():
    values = np.random.default_rng(0).normal(size=(16, 64))
    values[5, 7], values[9, 0] = math.nan, math.inf
    curve = downsample(log_of(key=dict(enumerate(values.ravel().tolist()))), "key", 16)

    finite, starts = np.where(np.isfinite(values), values, np.nan), 64 * np.arange(16)
    extremes = {*starts + np.nanargmin(finite, axis=1), *starts + np.nanargmax(finite, axis=1)}
    assert {step for step, _ in curve.points} == extremes | {0, 1023, 5 * 64 + 7, 9 * 64}
    assert [mean for _, mean in curve.means] == pytest.approx(np.nanmean(finite, axis=1))


def test_a_short_range_is_whole_and_reaches_its_neighbours():
    log = log_of(key={step: step / 10 for step in range(0, 10_000, 10)})
    assert downsample(log, "key", 4, 15, 35) == ([(10, 1), (20, 2), (30, 3), (40, 4)], None)
    assert downsample(log, "key", 4, 12, 13).points == [(10, 1), (20, 2)]


def test_heat_map_cells_keep_the_largest_value_and_nans():
    log = log_of(a={0: 1, 1: -5, 2: 2, 3: math.inf}, b={0: math.nan, 1: 1}, c={2: 7, 3: "text"})
    steps, cells = downsample_together(log, ["a", "b", "c"], 2)
    assert steps == [1, 3]
    np.testing.assert_equal(cells, [[-5, math.nan], [math.nan, None], [None, 7]])
