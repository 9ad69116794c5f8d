"""The features: how each changes the set-up, and how to tell that it has really acted.

To add one, add its function here, and its row and column to the table in docs/combining.md.
A check gets the set-up, what the witness has `seen`, the `run` as `open_run` reads it, and the
history that the hand-written loop gives.
"""

import statistics
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from combinations.setups import EPOCH_STEPS, Setup
from toys import points

import stoker


class Feature(NamedTuple):
    label: str
    changes: dict
    check: Callable


FEATURES = {}
# The pairs that do not work: the table's word, and a part of the reason that the user is given.
LIMITS = {
    frozenset({"accumulate", "compile"}): ("eager", "accumulate makes a step of several batches"),
    frozenset({"compile", "sharding"}): ("eager", "the run has several ranks"),
    frozenset({"background", "watch"}): ("error", "watch does not know your loop's state"),
    frozenset({"fork", "watch"}): ("error", "holds a run that stoker.watch recorded"),
    frozenset({"recover", "watch"}): ("error", "cannot roll back your own loop and its data"),
}


def feature(label, **changes):
    def register(check):
        FEATURES[check.__name__] = Feature(label, changes, check)

    return register


def setup_of(names):
    return Setup(**{key: x for name in names for key, x in FEATURES[name].changes.items()})


def pairs_in(names):
    """Under `watch`, the other features are the user's own code, and do not meet in Stoker."""
    pairs = {frozenset({a, b}) for a in names for b in names if a != b}
    return {pair for pair in pairs if "watch" in pair or "watch" not in names}


def taken(seen):
    """The steps whose batch the algorithm got."""
    return [step for step in seen.steps if step.backward_passes or step.graph_calls]


@feature("`accumulate`", accumulate=3)
def accumulate(setup, seen, run, expected):
    """The doctor and a graph's checks add passes to some steps."""
    passes = [step.backward_passes for step in taken(seen)]
    assert (min(passes), statistics.mode(passes)) == (2, 3)


@feature("Several optimizers", optimizers=2)
def optimizers(setup, seen, run, expected):
    rates = points(run, "batch/lr/1" if setup.is_watched else "batch/lr/optimizer.1")
    assert rates == pytest.approx(expected["last rate"], rel=1e-12)
    assert rates[setup.steps] != run.last("batch/lr")


@feature('`compile="step"`', compiles=True)
def compile(setup, seen, run, expected):
    # An epoch's short last batch is eager, and so are the first two steps of a run.
    usual = [step for step in taken(seen) if step.number % EPOCH_STEPS and step.number > 2]
    assert [step.number for step in usual if not step.graph_calls] == []
    if not setup.is_watched:  # A graph's first steps are also compared with eager passes.
        assert sum(bool(step.backward_passes) for step in usual) < len(usual) / 3


# Each rank draws its own dropout, which one process cannot repeat.
@feature("Sharding", is_sharded=True, dropout=0.0)
def sharding(setup, seen, run, expected):
    assert all(step.is_sharded for step in seen.steps)


@feature("Background saves", background=True)
def background(setup, seen, run, expected):
    """Only a save that no step follows is written by training's own thread."""
    assert any(not is_waited_for for _, is_waited_for in seen.saves)
    assert {step for step, is_waited_for in seen.saves if is_waited_for} <= {
        *seen.stops,
        setup.steps,
    }


@feature("Object storage", scheme="folders://")
def storage(setup, seen, run, expected):
    """Every start, and every reader, has had an empty cache."""
    stored = Path(seen.run_dir.removeprefix(setup.scheme))
    assert (stored / ".lease").is_dir()
    assert points(stoker.open_run(stored), "batch/loss") == points(run, "batch/loss")


@feature("Forks", fork_step=23)
def fork(setup, seen, run, expected):
    own, parents = points(run, "batch/loss"), points(stoker.open_run(seen.parent), "batch/loss")
    # The loss of the next step comes before the first update with the fork's learning rate.
    assert next(step for step in parents if own[step] != parents[step]) == setup.fork_step + 2


# Clipping would make the corrupt examples harmless.
@feature("`Recover`", recovers=True, clip_norm=None)
def recover(setup, seen, run, expected):
    """The first blow-up is mended by skipping, and the second also by a lower learning rate."""
    assert [found.code for found in run.findings].count("recovered") == 2
    numbers = [step.number for step in seen.steps]
    assert numbers.count(setup.steps) >= 2
    skipped = points(run, "batch/skipped")
    assert [step for step in skipped if step - 1 not in skipped] == setup.corrupt_steps


@feature("Media", logs_media=True)
def media(setup, seen, run, expected):
    for key, tolerance in (("layer", 1), ("valid/view/sample", 1e-4)):
        stored = dict(run.media(key))
        assert stored.keys() == expected[key].keys()
        for step, value in expected[key].items():
            np.testing.assert_allclose(stored[step].data.astype(float), value.data, atol=tolerance)


@feature("`watch`", is_watched=True)
def watch(setup, seen, run, expected):
    assert not seen.saves
    assert run.status["epochs_done"] == setup.epochs
