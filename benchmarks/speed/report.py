"""The table, and the verdict on each target."""

import math
import statistics

from benchmarks.speed.contenders import CONTENDERS

STOKER_MODES = ("stoker", "step", "tuned")
NOISE = 1.05


def ratios(times, name):
    return [own / hand for own, hand in zip(times[name], times["hand"], strict=False)]


def medians(times):
    return {name: statistics.median(ratios(times, name)) for name in times}


def best_mode(times):
    return min(
        (name for name in STOKER_MODES if name in times), key=medians(times).get, default=None
    )


def _spread(values, form=".2f", unit=""):
    return f"{statistics.median(values):{form}}{unit} ({min(values):{form}}–{max(values):{form}})"


def cells(result, matmul_rate):
    """One workload's column of the table, by the titles of the rows."""
    times, steps = result.times, result.steps
    column = {CONTENDERS[name].title: _spread(ratios(times, name)) for name in times}
    milliseconds = [1000 * seconds / steps for seconds in times["hand"]]
    column[CONTENDERS["hand"].title] = _spread(milliseconds, ".4g", " ms a step")
    if "hand-tuned" in times:
        chosen = [
            name if value is True else f"{name}={value}"
            for name, value in result.hand_options.items()
        ]
        column["What the hand-tuned loop adds"] = ", ".join(["fused", *chosen])
    if result.step_seconds:
        pairs = zip(result.step_seconds, times["hand"], strict=True)
        later = [seconds * steps / hand for seconds, hand in pairs]
        column['`compile="step"`, without the start and end of the run'] = _spread(later)
    if result.compile_seconds:
        cold, cached = result.compile_seconds
        column["Seconds to compile: cold; cached"] = f"{cold:.1f}; {cached:.1f}"
        column["Steps that repay it: cold; cached"] = _repaying_steps(result)
    if result.flops and (best := best_mode(times)):
        seconds = [statistics.median(times[name]) / steps for name in ("hand", best)]
        title = "Share of the matrix-product rate: by hand; Stoker's best"
        column[title] = "; ".join(f"{result.flops / each / matmul_rate:.0%}" for each in seconds)
    return column


def _repaying_steps(result):
    """Against Stoker's defaults, or the hand-written loop if those did not run."""
    median = medians(result.times)
    hand_step = statistics.median(result.times["hand"]) / result.steps
    saved = (median.get("stoker", 1) - median["step"]) * hand_step
    if saved <= 0:
        return "never"
    return "; ".join(f"{math.ceil(seconds / saved):,}" for seconds in result.compile_seconds)


def table(columns):
    """Markdown, from each workload's title and cells."""
    rows = dict.fromkeys(row for column in columns.values() for row in column)
    lines = [f"| | {' | '.join(columns)} |", f"|---|{'---|' * len(columns)}"]
    for row in rows:
        lines.append(f"| {row} | {' | '.join(each.get(row, '') for each in columns.values())} |")
    return "\n".join(lines)


def verdicts(workload, times):
    """Whether each target is met, with a line that states it."""
    median = medians(times)
    limits = [
        ("stoker", workload.target, "the target"),
        ("tuned", workload.tuned_target, "the target"),
        ("step", workload.step_target, "the target"),
    ]
    peers = [name for name in times if CONTENDERS[name].is_eager_peer and CONTENDERS[name].records]
    limits += [("stoker", median[peer], peer) for peer in peers]
    if workload.tuning_must_not_slow:
        limits.append(("tuned", median.get("stoker"), "the default"))
    found = [
        (median[name] <= limit, f"{name} is at {median[name]:.3f}, and {what} at {limit:.3f}")
        for name, limit, what in limits
        if name in median and limit is not None
    ]
    if best := best_mode(times):
        ahead = [
            f"{name} ({median[name]:.3f})"
            for name in times
            if name not in STOKER_MODES and _is_clearly_behind(times, best, name)
        ]
        line = f"Stoker's best mode, {best} ({median[best]:.3f}), is behind"
        found.append((not ahead, f"{line} {', '.join(ahead) or 'no contender'} beyond the noise"))
    return [(is_met, f"{workload.title}: {line}") for is_met, line in found]


def _is_clearly_behind(times, name, other):
    """The medians differ by more than the noise, and the ranges do not overlap."""
    own, theirs = ratios(times, name), ratios(times, other)
    return min(own) > max(theirs) and statistics.median(own) > NOISE * statistics.median(theirs)
