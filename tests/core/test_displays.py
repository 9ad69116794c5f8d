import contextlib
import os
import pickle
import pty
import re
import signal
import subprocess

import forking
import nbclient
import nbformat
import pytest
import torch
import toys

from stoker import MainLoop, fit, make_loop
from stoker.extensions import Printing, ProgressBar, Timing

TRAINING = """
import toys, stoker
talker = toys.on(after_epoch=lambda _: print("[b]x"))
stoker.fit(toys.Echo(), toys.ones(4), epochs=2, extensions=[talker])
"""
FINDS_TOYS = f"import sys; sys.path.insert(0, {os.path.dirname(toys.__file__)!r})"


def test_a_pipe_gets_one_aligned_line_an_epoch_and_no_control_codes(capsys):
    fit(toys.descent(), toys.loader(), toys.loader(), epochs=12)
    output = capsys.readouterr().out
    table = [line for line in output.splitlines() if re.match(r"epoch| +step", line)]
    assert [line.split()[1] for line in table[1:]] == [str(epoch) for epoch in range(1, 13)]
    assert len({len(line) for line in table}) == 1
    assert "valid/accuracy" in table[0]
    assert not re.search(r"[\x00-\x09\x0b-\x1f]", output)


def test_progress_false_prints_nothing(capsys):
    fit(toys.descent(), toys.loader(), toys.loader(), epochs=1, progress=False)
    assert capsys.readouterr() == ("", "")


def test_printing_marks_each_occasion_and_keeps_text_as_text(capsys):
    def write(loop, batch):
        loop.log.current_row.update({"_hidden": 1, "note": "\x1b[2J[red]", "shown": 7})
        loop.log.status.update(phase="warm", _secret=1)
        if loop.status["iterations_done"] == 3:
            signal.raise_signal(signal.SIGINT)

    loop = MainLoop(toys.Echo(), toys.ones(2), [Printing(), toys.on(after_batch=write)])
    with pytest.raises(KeyboardInterrupt):
        loop.run(2)
    loop.run(2)
    output = capsys.readouterr().out
    marks = "Before the first epoch.*epoch 1.*Interrupted at step 3.*Resumed.*epoch 2.*Finished"
    assert re.search(marks, output, re.DOTALL)
    assert all(text in output for text in ("shown", r"\x1b[2J[red]", "phase", "warm"))
    assert not any(text in output for text in ("hidden", "secret", "\x1b"))
    assert "nothing left" not in output
    loop.run(2)
    assert capsys.readouterr().out.endswith("Finished at step 4: there was nothing left to do.\n")


@pytest.mark.parametrize(
    ("attributes", "expected"),
    [
        ({"__len__": lambda _: 4}, "epoch 1/2  step 3/8   37%  30.0s  ETA 50.0s  loss 1.0000"),
        ({"num_batches": 4}, "step 3/8   37%"),
        ({"num_examples": 7, "batch_size": 2}, "step 3/8   37%"),
        ({}, "epoch 1/2  step 3  30.0s  loss 1.0000"),
    ],
)
def test_the_bar_finds_the_length_or_counts(attributes, expected, fake_time, capsys):
    data = type("Data", (), {"__iter__": lambda _: iter(toys.ones(4)), **attributes})()
    bar = ProgressBar()
    MainLoop(toys.Echo(), data, [bar, toys.on(after_batch=lambda *_: fake_time.pass_(10))]).run(2)
    lines = capsys.readouterr().out.splitlines()
    assert expected in lines[0]
    assert len(lines) == 3


def test_the_bar_pickles_in_mid_run():
    bar, copies = ProgressBar(), []
    copier = toys.on(after_batch=lambda *_: copies.append(pickle.loads(pickle.dumps(bar))))
    MainLoop(toys.Echo(), toys.ones(1), [bar, copier]).run(1)
    assert MainLoop(toys.Echo(), toys.ones(1), copies).run(1).status["epochs_done"] == 1


def test_the_bar_is_live_in_a_terminal():
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "90"}
    command = [forking.python(), "-c", FINDS_TOYS + TRAINING]
    with subprocess.Popen(command, stdout=theirs, stderr=theirs, env=environment) as child:
        os.close(theirs)
        screen = b""
        with contextlib.suppress(OSError):  # how a terminal says that the other side has closed
            while piece := os.read(ours, 4096):
                screen += piece
    os.close(ours)
    assert child.returncode == 0
    assert re.search(r"epoch 1/2  step 1/8 .*━.*12%.*ETA.*\x1b\[2K", screen.decode(), re.DOTALL)
    assert screen.count(b"[b]x") == 2


@pytest.mark.slow
def test_the_bar_is_live_in_a_notebook():
    source = FINDS_TOYS + "\nimport toys, stoker\n"
    source += (
        "_ = stoker.MainLoop(toys.Echo(), toys.ones(4), [stoker.extensions.ProgressBar()]).run(2)"
    )
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source)])
    nbclient.execute(notebook)
    (shown,) = [out for out in notebook.cells[0].outputs if out.output_type == "display_data"]
    assert '<progress value="1.0000">' in shown.data["text/html"]


def slow_loop(fake_time, *extensions):
    class Slow(toys.Echo):
        def process_batch(self, batch):
            fake_time.pass_(3)
            return super().process_batch(batch)

        def __iter__(self):
            for _ in range(4):
                fake_time.pass_(1)
                yield torch.ones(1)

    waits = toys.on(
        before_training=lambda _: fake_time.pass_(7), after_epoch=lambda _: fake_time.pass_(5)
    )
    return make_loop(Slow(), Slow(), extensions=[*extensions, waits], progress=False)


def test_the_profile_splits_the_time(fake_time):
    loop = slow_loop(fake_time)
    loop.run(2)
    spent = {name: seconds for name, seconds in loop.profile["extensions"].items() if seconds}
    assert {**loop.profile, "extensions": spent} == {
        "initialization": 7,
        "read_data": 8,
        "training": 24,
        "extensions": {"On": 17},
    }


def test_timing_averages_since_it_last_fired_and_may_fire_twice(fake_time):
    timing = Timing("my", every_n_batches=2, every_n_epochs=2, after_training=True)
    log = slow_loop(fake_time, timing).run(4)
    times = {key: toys.points(log, key) for key in log.keys() if key.startswith("time/")}  # noqa: SIM118
    steps = range(2, 17, 2)
    assert times == {
        "time/my_initialization": {2: 7},
        "time/my_train_per_batch": dict.fromkeys(steps, 3),
        "time/my_read_data_per_batch": dict.fromkeys(steps, 1),
        "time/my_train_per_epoch": {8: 12, 16: 12},
        "time/my_read_data_per_epoch": {8: 4, 16: 4},
        "time/my_train_total": {step: 3 * step for step in steps},
        "time/my_read_data_total": {step: step for step in steps},
    }
