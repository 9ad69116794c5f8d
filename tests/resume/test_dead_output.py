"""Output that nobody reads any more never ends training."""

import fcntl
import io
import os
import pty
import signal
import subprocess
import sys
import termios
import warnings

import forking
import pytest
import toys
from interruptions import undisturbed

import stoker
from benchmarks.trials import exit_code, make_loop, make_parts, outcome, print_into


def talkative(folder, at_step_5, kind="workers"):
    def talk(*_):
        print("from the user's code", flush=True)
        kept.buffer.write(b"bytes\n" * 9999)
        print("to standard error", file=sys.stderr)
        warnings.warn("a warning", stacklevel=1)

    kept, parts = sys.stdout, make_parts(kind)
    parts["algorithm"].model.register_forward_hook(talk)
    fault = toys.on(before_batch=lambda loop, _: loop.progress.step == 4 and at_step_5())
    make_loop(parts, folder, [fault, toys.on(after_batch=talk)], progress=True).run(2)
    print("after the run", flush=True)


def behind_tee(folder, number):
    reader = print_into("tee")
    talkative(folder, lambda: (os.killpg(0, number), reader.wait()))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_that_also_ends_the_pipes_reader_leaves_a_checkpoint(number, tmp_path):
    assert exit_code(behind_tee, tmp_path, number) == 128 + number
    status = stoker.open_run(tmp_path).status
    assert (status["state"], status["iterations_done"]) == ("interrupted", 5)
    make_loop(make_parts("workers"), tmp_path).run(2)
    assert outcome(tmp_path) == undisturbed("workers", 2)


def behind_head(folder):
    talkative(folder, print_into("head", "-1").wait)


def onto_a_full_disk(folder):
    os.dup2(os.open("/dev/full", os.O_WRONLY), 1)
    with pytest.raises(OSError, match="No space"):  # The print after the run is the user's own.
        talkative(folder, lambda: None)
    os._exit(0)


@pytest.mark.parametrize("script", [behind_head, onto_a_full_disk])
def test_the_run_goes_on_to_its_end(script, tmp_path):
    assert exit_code(script, tmp_path) == 0
    assert outcome(tmp_path) == undisturbed("workers", 2)


def in_a_terminal(folder):
    os.environ["TERM"] = "xterm"
    window, terminal = pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSCTTY)
    shown = subprocess.Popen("cat", stdin=window, stdout=subprocess.DEVNULL)
    os.close(window)
    os.dup2(terminal, 1)
    os.dup2(terminal, 2)
    talkative(folder, lambda: (shown.kill(), shown.wait()), "list")


def test_closing_the_terminal_leaves_a_checkpoint(tmp_path):
    assert exit_code(in_a_terminal, tmp_path) == 128 + signal.SIGHUP
    assert (tmp_path / "checkpoints/step-00000005").is_dir()


def test_the_flush_at_exit_does_not_fail():
    script = "import toys, stoker; talker = toys.on(close=lambda _: print('still buffered'))\n"
    script += "stoker.MainLoop(toys.Echo(), toys.ones(2), [talker]).run(1)"
    reader, writer = os.pipe()
    os.close(reader)
    environment = {k: v for k, v in os.environ.items() if k != "PYTHONUNBUFFERED"}
    options = {"cwd": os.path.dirname(toys.__file__), "env": environment, "stdout": writer}
    ended = subprocess.run([forking.python(), "-c", script], stderr=subprocess.PIPE, **options)
    os.close(writer)
    assert ended.returncode == 0
    assert ended.stderr == b"Standard output is gone (Broken pipe), and is dropped.\n"


def test_streams_that_are_closed_missing_or_minimal(monkeypatch):
    written, closed = [], io.StringIO()
    closed.close()
    minimal = type("Tee", (), {"write": written.append, "flush": lambda _: None})()
    for stream in (closed, None, minimal):
        monkeypatch.setattr(sys, "stdout", stream)
        assert stoker.fit(toys.Echo(), toys.ones(2), epochs=1).status["state"] == "finished"
    assert "Finished" in "".join(written)
    assert vars(minimal) == {}


def test_a_proxy_still_chooses_its_stream(monkeypatch):
    class Proxy:
        target = io.StringIO()

        def __getattr__(self, name):
            return getattr(self.target, name)

    def switch(_):
        proxy.target = io.StringIO()
        print("to the new stream")

    monkeypatch.setattr(sys, "stdout", proxy := Proxy())
    stoker.MainLoop(toys.Echo(), toys.ones(2), [toys.on(after_epoch=switch)]).run(1)
    assert proxy.target.getvalue() == "to the new stream\n"


def test_a_tracker_that_captures_output_goes_on_after_the_run(monkeypatch):
    def capture(_):
        sys.stdout.write = captured.append

    captured = []
    monkeypatch.setattr(sys, "stdout", io.StringIO())
    stoker.MainLoop(toys.Echo(), toys.ones(2), [toys.on(before_training=capture)]).run(1)
    print("after the run", end="")
    assert "".join(captured) == "after the run"
