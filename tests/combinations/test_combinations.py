"""Each pair of features works, or is refused at the start, as docs/combining.md says.

By default, a few runs with many features each cover all pairs, and graphs are traced but not
built. `STOKER_PAIRS=all` also trains each pair alone, and compiles with Inductor.
"""

import itertools
import pickle
import tempfile
from pathlib import Path

import pytest
import torch
from combinations import scripts, setups, trials
from combinations.features import FEATURES, LIMITS, pairs_in, setup_of
from interruptions import QUICK_DISK
from processes import launching
from toys import points

import stoker

PAIRS = ["+".join(pair) for pair in itertools.combinations(FEATURES, 2)]
COVERING = [
    "optimizers+compile+background+storage+fork+recover+media",
    # Nothing here changes the rounding, so this run must match the hand-written loop bit for bit.
    "optimizers+background+storage+fork+recover+media",
    "accumulate+optimizers+sharding+background+storage+fork+recover+media",
    "accumulate+optimizers+compile+storage+media+watch",
    "accumulate+sharding+media+watch",
    *(pair for pair in PAIRS if frozenset(pair.split("+")) in LIMITS),
]
COMBINATIONS = list(dict.fromkeys(COVERING + PAIRS * trials.IS_THOROUGH))


def limit_of(combination):
    """The table's word and the reason, if a pair within it does not work."""
    return next((LIMITS[x] for x in pairs_in(combination.split("+")) if x in LIMITS), ("yes", None))


@pytest.fixture(scope="module")
def folder():
    with tempfile.TemporaryDirectory(dir=QUICK_DISK) as name:
        yield Path(name)


def train(folder, combination):
    """For each rank, the unbroken run and the stopped one. The covering runs share one launch."""
    own = folder / combination
    if "sharding" not in combination:
        return [trials.train(combination.split("+"), own)]
    if not own.exists():
        due = [x for x in COVERING if "sharding" in x and not (folder / x).exists()]
        together = due if combination in due else [combination]
        launching.run(folder, 2, "-m", "combinations.trials", folder, *together)
    return [pickle.loads((own / f"rank-{rank}.pickle").read_bytes()) for rank in range(2)]


def reference(setup, run):
    """Only the skipped steps are taken from the run, and `Recover`'s own check sees to those."""
    skipped = points(run, "batch/skipped") if setup.recovers else ()

    def rate_scale(step):
        is_forked, is_lowered = 0 < setup.fork_step < step, step > max(setup.fork_step, 1)
        return scripts.FORK_RATE**is_forked * 0.25 ** bool(setup.recovers and is_lowered)

    return setups.by_hand(setup, skipped, rate_scale)


def stored_weights(setup, run_dir, which):
    stoker.load_weights(model := setups.network(setup), run_dir, which)
    return model.state_dict()


def assert_as_by_hand(setup, seen, run, expected):
    is_exact = not (setup.accumulate > 1 or setup.compiles or setup.is_sharded)
    tolerance = {"rtol": 0, "atol": 0} if is_exact else {"rtol": 1e-4, "atol": 1e-6}
    for key in ("batch/loss", "valid/loss"):
        torch.testing.assert_close(points(run, key), expected[key], **tolerance)
    assert points(run, "batch/lr") == pytest.approx(expected["batch/lr"], rel=1e-12)
    assert points(run, "train/loss") == pytest.approx(expected["train/loss"], rel=1e-4)
    torch.testing.assert_close(seen.weights, expected["weights"][setup.steps], **tolerance)
    if not setup.is_watched:
        best = min(expected["valid/loss"], key=expected["valid/loss"].get)
        for which, step in (("last", setup.steps), ("best", best)):
            found = stored_weights(setup, seen.run_dir, which)
            torch.testing.assert_close(dict(found), expected["weights"][step], **tolerance)


def record(seen):
    """All of a run that must not depend on its stops."""
    run = stoker.open_run(seen.run_dir)
    keys = [key for key in run.keys() if not key.startswith("time/")]  # noqa: SIM118
    media = {key for key in keys if key in ("layer", "valid/view/sample")}
    findings = [found for found in run.findings if found.code != "data-starved"]
    return {
        "weights": {name: tensor.tolist() for name, tensor in seen.weights.items()},
        "status": [run.status[name] for name in ("state", "iterations_done", "epochs_done")],
        "findings": [(found.code, found.step, found.severity) for found in findings],
        **{key: [(step, value.to_bytes()) for step, value in run.media(key)] for key in media},
        **{key: points(run, key) for key in keys if key not in media},
    }


@pytest.mark.parametrize("combination", COMBINATIONS)
def test_combination(folder, combination, monkeypatch):
    ranks, names = train(folder, combination), combination.split("+")
    setup, (word, reason) = setup_of(names), limit_of(combination)
    unbroken, stopped = ranks[0]
    if word == "error":
        assert reason in unbroken.refusal
        assert not Path(unbroken.run_dir, "checkpoints").exists()
        return
    assert unbroken.refusal is None
    if word == "eager":
        ((steps_done, message),) = unbroken.warnings
        assert steps_done == 0
        assert reason in message
        assert all(reason in message for _, message in stopped.warnings)
        assert not any(step.graph_calls for step in unbroken.steps)
        names.remove("compile")
    else:
        assert unbroken.warnings == []
        assert all("has failed with CrashError" in message for _, message in stopped.warnings)

    monkeypatch.setenv("STOKER_CACHE", str(folder / combination / "reader"))
    run = stoker.open_run(unbroken.run_dir)
    expected = reference(setup, run)
    assert_as_by_hand(setup, unbroken, run, expected)
    alarms = {found.code for found in run.findings if found.severity != "note"}
    assert alarms <= {"recovered"}
    assert len(stopped.stops) == (3 if setup.recovers else 2)
    assert record(stopped) == record(unbroken)
    if not setup.is_watched:
        assert stoker.open_run(stopped.run_dir).status["resume_check"] == "exact"
    for name, seen in itertools.product(names, ranks[0]):
        FEATURES[name].check(setup, seen, stoker.open_run(seen.run_dir), expected)
    for seen in itertools.chain(*ranks[1:]):
        assert seen.warnings == []
        torch.testing.assert_close(seen.weights, unbroken.weights, rtol=0, atol=0)


def test_the_table_says_what_is_tested():
    """A combination that does not work stands only for itself, so it must be a pair."""
    tested = {}
    for combination in COVERING:
        word, pairs = limit_of(combination)[0], pairs_in(combination.split("+"))
        assert word == "yes" or len(pairs) == 1
        tested |= {frozenset(FEATURES[name].label for name in pair): word for pair in pairs}
    assert len(tested) == len(PAIRS)

    lines = (Path(__file__).parents[2] / "docs/combining.md").read_text().splitlines()
    first = next(number for number, line in enumerate(lines) if line.startswith("|"))
    table = itertools.takewhile(lambda line: line.startswith("|"), lines[first:])
    (_, *columns), _, *rows = ([x.strip() for x in line[1:-1].split("|")] for line in table)
    cells = {
        (row[0], column): x for row in rows for column, x in zip(columns, row[1:], strict=True)
    }
    labels = [each.label for each in FEATURES.values()]
    assert {pair: cell.strip("*") for pair, cell in cells.items()} == {
        (a, b): tested.get(frozenset({a, b}), "") for a in labels for b in labels
    }
