import random

import pytest
import toys
from hypothesis import given
from hypothesis import strategies as st

from stoker import MainLoop, StokerError, make_loop
from stoker.extensions import FinishAfter, SimpleExtension, Timing, TrainingExtension, Validation


class Notes(SimpleExtension):
    def __init__(self, **triggers):
        super().__init__(**triggers)
        self.calls = []

    def do(self, which_callback, *args):
        step = self.main_loop.log.status["iterations_done"]
        self.calls.append((which_callback, step, *self.parse_args(which_callback, args)[1]))


def calls(extension, epochs=3):
    MainLoop(toys.Echo(), toys.ones(4), [extension]).run(epochs)
    return extension.calls


@given(st.integers(1, 13), st.integers(1, 13), st.integers(1, 4), st.integers(1, 4))
def test_counted_triggers_fire_once_where_they_overlap(every, after, every_epochs, after_epochs):
    got = calls(
        Notes(
            every_n_batches=every,
            after_n_batches=after,
            every_n_epochs=every_epochs,
            after_n_epochs=after_epochs,
            before_first_epoch=True,
        )
    )
    expected = [("before_epoch", 0)]
    for step in range(1, 13):
        if step % every == 0 or step == after:
            expected.append(("after_batch", step))
        if step % (4 * every_epochs) == 0 or step == 4 * after_epochs:
            expected.append(("after_epoch", step))
    assert got == expected


def test_every_n_seconds_follows_the_clock(fake_time):
    notes = Notes(every_n_seconds=25)
    tick = toys.on(before_batch=lambda *_: fake_time.pass_(10))
    MainLoop(toys.Echo(), toys.ones(10), [tick, notes]).run(1)
    assert [step for _, step in notes.calls] == [3, 6, 9]


def test_a_trigger_replaces_the_defaults_and_false_removes_only_one():
    class Usual(Notes):
        default_triggers = {"before_training": True, "after_training": True}  # noqa: RUF012

    assert calls(Usual()) == [("before_training", 0), ("after_training", 12)]
    assert calls(Usual(before_training=False)) == [("after_training", 12)]
    assert calls(Usual(after_n_batches=2)) == [("after_batch", 2)]
    assert calls(Usual(after_batch=True).set_conditions(after_n_epochs=1)) == [("after_epoch", 4)]


def test_conditions_chain_and_carry_their_arguments():
    notes = (
        Notes(after_n_batches=2)
        .add_condition(["after_batch"], lambda log: log.status["iterations_done"] == 2, ["x"])
        .add_condition("after_training", arguments=("y", 1))
    )
    assert calls(notes) == [
        ("after_batch", 2),
        ("after_batch", 2, "x"),
        ("after_training", 12, "y", 1),
    ]


def test_a_condition_added_during_the_run_takes_effect():
    notes = Notes()
    adder = toys.on(after_epoch=lambda _: notes.add_condition("after_training"))
    MainLoop(toys.Echo(), toys.ones(1), [notes, adder]).run(2)
    assert notes.calls == [("after_training", 2)]


def test_stages_come_before_list_order():
    order = []
    extensions = []
    for name in ("save", "show", "decide 1", "measure", "decide 2"):
        extensions.append(toys.on(after_epoch=lambda _, name=name: order.append(name)))
        extensions[-1].stage = name.split()[0]
    MainLoop(toys.Echo(), toys.ones(1), extensions).run(1)
    assert order == ["measure", "decide 1", "decide 2", "show", "save"]


def test_an_overridden_dispatch_gets_every_callback():
    class All(TrainingExtension):
        calls = ()

        def dispatch(self, callback_name, *args):
            self.calls += (callback_name,)

    assert {"before_batch", "after_epoch", "on_row", "after_training"} <= set(calls(All()))


def test_an_extension_replaces_the_default_of_its_name():
    own = [Timing(prefix="x"), Validation(toys.ones(1)), Validation(toys.ones(1), "test")]
    loop = make_loop(toys.Echo(), toys.ones(1), toys.ones(1), extensions=own)
    assert [one for one in loop.extensions if isinstance(one, Timing | Validation)] == own


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda: FinishAfter(every_n_batches=0), "every_n_batches must be a whole number"),
        (lambda: FinishAfter(every_n_seconds=-1), "above 0"),
        (lambda: FinishAfter(after_epoch=3), "every_n_epochs"),
        (lambda: FinishAfter(after_n_epoch=3), "Did you mean 'after_n_epochs'"),
        (lambda: FinishAfter().add_condition("after_epochs"), "Did you mean 'after_epoch'"),
        (lambda: FinishAfter().dispatch("befor_batch"), "Did you mean 'before_batch'"),
        (lambda: toys.on(after_epcoh=print), "Did you mean 'after_epoch'"),
        (lambda: toys.on(on_train_epoch_end=print), "never be called"),
        (lambda: FinishAfter().main_loop, "not attached"),
    ],
)
def test_mistakes_are_named(mistake, words):
    with pytest.raises(StokerError, match=words):
        mistake()


def test_a_predicate_and_each_call_of_do_draw_their_own_numbers():
    drawn = []

    class Draws(SimpleExtension):
        def do(self, which_callback, *args):
            drawn.append(random.random())

    extension = Draws(after_epoch=True)
    extension.add_condition("after_epoch", lambda _: not drawn.append(random.random()), ["x"])
    MainLoop(toys.Echo(), toys.ones(1), [extension]).run(1)
    assert len(set(drawn)) == 3
