"""Going back in mid-run, as an extension may ask for."""

import pytest
from going_back.scripts import build
from going_back.test_fork import Counting
from interruptions import saved_steps
from toys import same_weights

from benchmarks.trials import make_loop, make_parts, outcome
from stoker._loop.controls import controls_of
from stoker.extensions import Checkpoint, Schedule, TrainingExtension

pytestmark = pytest.mark.filterwarnings("error::stoker.StokerWarning")


class GoBack(TrainingExtension):
    """Spoils the weights at the step `at` and goes back to `to`, twice."""

    __module__ = "stoker.extensions"  # The attributes of a user's own would go back too.

    def __init__(self, to, at, *, in_memory):
        self.to, self.at, self.in_memory = to, at, in_memory
        self.notes = Notes()

    def after_batch(self, batch):
        loop, notes = self.main_loop, self.notes
        rewinder = controls_of(loop).persistence.rewinder
        if loop.progress.step == self.to and self.in_memory:
            loop.flush()
            notes.snapshot = notes.snapshot or rewinder.snapshot()
        if loop.progress.step == self.at and len(notes.seen) < 2:
            spoil(loop.algorithm.model)
            loop.log.current_row["spoilt"] = 1
            rewinder.request(notes.snapshot or self.to, lambda: notes.look(rewinder, loop))


class Notes:
    def __init__(self):
        self.snapshot, self.seen = None, []

    def look(self, rewinder, loop):
        self.seen.append((loop.progress.step, rewinder.saved_steps()))


def spoil(model):
    next(model.parameters()).detach().fill_(9)


def test_the_run_ends_as_if_it_had_not_gone_back(tmp_path):
    kind = "persistent"
    steps = (
        make_loop(make_parts(kind), tmp_path / "a", doctor=True).run(3).status["iterations_done"]
    )
    back = GoBack(2, steps - 1, in_memory=True)
    make_loop(make_parts(kind), tmp_path / "b", [back], doctor=True).run(3)
    assert back.notes.seen == [(2, [])] * 2
    assert outcome(tmp_path / "b") == outcome(tmp_path / "a")


@pytest.mark.parametrize(("to", "background"), [(5, False), (7, True)])
def test_to_a_checkpoint_with_state_that_first_changed_later(tmp_path, to, background):
    build(tmp_path / "a", model=Counting()).run(3)
    back = GoBack(to, 15, in_memory=False)
    saving = Checkpoint(None, "valid/loss", keep_every=7, background=background)
    build(tmp_path / "b", model=Counting(), extensions=[back, saving]).run(3)
    assert back.notes.seen == [(to, sorted({5, to}))] * 2
    assert outcome(tmp_path / "b") == outcome(tmp_path / "a")


def test_without_a_folder():
    loops = [build(), build(extensions=[GoBack(3, 8, in_memory=True)])]
    first, second = (each.algorithm.model for each in loops)
    for loop in loops:
        build()  # This seeds the generators again.
        loop.run(2)
    assert same_weights(first, second)


def test_kept_steps_stay_until_their_owner_names_others(tmp_path):
    loop = build(tmp_path, extensions=[Checkpoint(1)])
    controls_of(loop).persistence.rewinder.keep("test", {5})
    loop.run(3)
    assert saved_steps(tmp_path) == [5, 15]
    controls_of(loop).persistence.rewinder.keep("test", {15})
    loop.run(4)
    assert saved_steps(tmp_path) == [15, 20]


def test_a_scheduled_value_goes_back_too():
    settings, seen = {"value": None}, []

    class Look(TrainingExtension):
        def on_resumption(self):
            seen.append(settings["value"])

    schedule = Schedule(settings, "value", lambda done: done)
    build(extensions=[GoBack(3, 8, in_memory=True), Look(), schedule]).run(2)
    assert seen == [2, 2]
