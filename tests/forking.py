"""New Python processes that have torch imported already, which saves each about 4 CPU seconds.

Put `forking.python()` where `sys.executable` would stand:

    subprocess.run([forking.python(), script, folder], env=..., cwd=..., capture_output=True)
    subprocess.run([*forking.torchrun(), *ONE_MACHINE, "--nproc-per-node=2", script], check=True)
    with forking.Popen([forking.python("lightning"), "-c", code]) as process:
        process.kill()

That program is a small proxy. A server forks the real process, which has a session of its own and
the proxy's arguments (a script, `-m` or `-c`), folder, environment and standard streams. The proxy
passes signals on, and ends with the same status or signal. The process draws new random seeds,
imports Stoker itself, and exits as any interpreter does.

Use `sys.executable` to test what is imported, process groups, a controlling terminal, `Popen.pid`,
or a variable that is read at the start, such as `PYTHONHASHSEED`.
Forks of one server share their hash seed, which is not pytest's. Under `torchrun()`, rank 1 has a
server of its own, so that ranks disagree on the order of a set, as they do in a real job.
"""

import atexit
import functools
import os
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

TORCHRUN = ["-m", "torch.distributed.run", "--local-addr=127.0.0.1"]
_SERVER = str(Path(__file__).with_name("fork_server.py"))
_ALWAYS = ("numpy.random", "torch._dynamo", "torch.distributed.fsdp")
_CAN_FORK = hasattr(os, "pidfd_open")  # Linux. Elsewhere each process is a new interpreter.
_ENVIRONMENT = {name: x for name, x in os.environ.items() if name != "PYTHONPATH"}


def python(*modules):
    """The path of a `python` that has imported torch, and these libraries too."""
    if not _CAN_FORK:
        return sys.executable
    _start_server(modules, 0)
    return str(_folder(modules) / "python")


def torchrun(*modules):
    """The command of the real `torchrun`. Its agent and its ranks are forks."""
    if _CAN_FORK:
        _start_server(modules, 1)
    program = python(*modules)
    return ["env", f"PYTHON_EXEC={program}", program, *TORCHRUN]


class Popen(subprocess.Popen):
    """After its `kill`, `wait` returns when the real process is dead, and not only the proxy."""

    def kill(self):
        if not _CAN_FORK:
            return super().kill()
        from fork_server import KILL

        return self.send_signal(KILL)


@functools.cache
def _folder(modules):
    folder = Path(tempfile.mkdtemp(prefix="forks-"))
    atexit.register(shutil.rmtree, folder)
    proxy = shlex.join([sys.executable, "-IS", _SERVER, "proxy", str(folder / "server")])
    (folder / "python").write_text(f'#!/bin/sh\nexec {proxy} "$@"\n')
    (folder / "python").chmod(0o700)
    return folder


@functools.cache
def _start_server(modules, number):
    folder = _folder(modules)
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(str(folder / f"server{number}"))
        listener.listen(32)
        if modules:  # Such a server is itself a fork, and imports only what is left.
            _start_server((), number)
        command = [python() if modules else sys.executable, _SERVER, "serve", *_ALWAYS, *modules]
        options = {"env": _ENVIRONMENT | {"RANK": str(number)}, "cwd": "/"}
        server = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=listener, **options)
    atexit.register(server.communicate)  # These run in reverse order.
    atexit.register(server.kill)
