"""Long series made short enough to draw."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from stoker._run.reader import LAST_STEP, Point, RunReader


class Curve(NamedTuple):
    """Some of a key's own points; if that is not all of them, also the mean of each bucket."""

    points: list[Point]
    means: list[Point] | None


class Sample(NamedTuple):
    """A key's first point in each `width` steps, and its last."""

    points: list[Point]
    width: int


def downsample(
    reader: RunReader, key: str, buckets: int, first: int = 0, last: int = LAST_STEP
) -> Curve:
    """The numbers of `key` from step `first` to `last`, and the nearest on either side.

    Of a long series it keeps the ends and, from each of at most `buckets` + 1 spans of steps, the
    lowest point, the highest, and the first that is not finite. Text is left out.
    """
    inside = reader.points(key, first, last, limit=2 * buckets + 1)
    bounds = reader.step_bounds(key, first, last)
    means: list[Point] | None = None
    if len(inside) > 2 * buckets and bounds:
        low, high = bounds
        inside, means = reader.points(key, low, low) + reader.points(key, high, high), []
        width = _bucket_width(high - low + 1, buckets)
        for start in range(low - low % width, high + 1, width):
            span = (max(start, low), min(start + width - 1, high))
            extremes, mean = reader.extremes(key, *span)
            inside += extremes
            if mean is not None:
                means.append((sum(span) // 2, mean))
    return Curve(_with_neighbours(reader, key, inside, first, last), means)


def sample(
    reader: RunReader, key: str, buckets: int, first: int = 0, last: int = LAST_STEP
) -> Sample:
    """Evenly spaced points, and the nearest on either side, in a time that no length changes.

    Unlike `downsample`, it misses what lies between them. Runs of any length are read at
    multiples of a power of two, so a shorter run has a point wherever a longer one has.
    """
    is_long = reader.has_more_points(key, first, last, than=buckets)
    if is_long and (bounds := reader.step_bounds(key, first, last)):
        low, high = bounds
        width = _bucket_width(high - low + 1, buckets)
        inside = reader.spaced_points(key, low, high, width) + reader.points(key, high, high)
    else:
        inside, width = reader.points(key, first, last), 1
    return Sample(_with_neighbours(reader, key, inside, first, last), width)


def downsample_together(
    reader: RunReader, keys: Sequence[str], buckets: int, first: int = 0, last: int = LAST_STEP
) -> tuple[list[int], list[list[float | None]]]:
    """Steps, and a row of cells for each key, as a heat map needs them.

    A cell that covers several values holds the one furthest from zero, or NaN if any is not
    finite. A cell that covers none is `None`. Its step is the last that it covers.
    """
    bounds = [reader.step_bounds(key, first, last) for key in keys]
    ends = [step for pair in bounds if pair for step in pair]
    width = _bucket_width(max(ends) - min(ends) + 1, buckets) if ends else 1
    steps: dict[int, int] = {}
    rows: list[dict[int, float]] = []
    for key in keys:
        rows.append({})
        for step, value in reader.peaks(key, first, last, width):
            steps[step // width] = max(step, steps.get(step // width, step))
            rows[-1][step // width] = value
    columns = sorted(steps)
    return [steps[n] for n in columns], [[row.get(n) for n in columns] for row in rows]


def _with_neighbours(
    reader: RunReader, key: str, inside: list[Point], first: int, last: int
) -> list[Point]:
    """In order, and without text."""
    points = dict(inside)
    if first:
        points.update(reader.point_before(key, first))
    if last < LAST_STEP:
        points.update(reader.points(key, last + 1, limit=1))
    return [point for point in sorted(points.items()) if not isinstance(point[1], str)]


def _bucket_width(steps: int, buckets: int) -> int:
    """A power of two, so that the buckets of a growing run stay where they are."""
    return 1 << (math.ceil(steps / buckets) - 1).bit_length()
