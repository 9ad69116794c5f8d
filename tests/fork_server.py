"""Both ends of the fork server that forking.py describes. It runs as a script."""

import marshal
import os
import signal
import socket
import sys

KILL = signal.SIGPROF  # A proxy cannot catch SIGKILL, so this stands for it.
FORWARDED = [signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, KILL]
MESSAGE_BYTES = 1 << 20


def proxy(address, *arguments):
    """Has the server run `python ARGUMENTS`, passes signals on, and ends as that process ends."""
    signal.pthread_sigmask(signal.SIG_BLOCK, FORWARDED)
    server = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    is_second = os.environ.get("RANK") == "1" and os.path.exists(f"{address}1")
    server.connect(f"{address}{int(is_second)}")
    request = marshal.dumps((arguments, os.getcwd(), dict(os.environ)))
    socket.send_fds(server, [request], [0, 1, 2])
    for number in FORWARDED:
        signal.signal(number, lambda number, _: server.send(bytes([number])))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, FORWARDED)
    status = int(server.recv(16))
    if status < 0:
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    os._exit(status)


def serve(modules):
    """Returns only in a new process, with its request.

    The server listens on the socket that is its standard output, until its standard input ends.
    """
    import gc
    import importlib
    import select

    listener = socket.socket(fileno=os.dup(1))
    os.dup2(2, 1)
    os.environ.pop("RANK")  # It has chosen this server's parent, and libraries must not see it.
    gc.disable()
    for name in modules:
        importlib.import_module(name)
    gc.freeze()
    gc.set_threshold(20_000)
    gc.enable()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while listener in select.select([listener, 0], [], [])[0]:
        with listener.accept()[0] as client:
            if os.fork():
                continue
            listener.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            request, streams, _, _ = socket.recv_fds(client, MESSAGE_BYTES, 3)
            child = os.fork()
            for number, stream in enumerate(streams):
                if not child:
                    os.dup2(stream, number)
                os.close(stream)
            if not child:
                os.setsid()
                return marshal.loads(request)
            supervise(child, client)
    os._exit(0)


def supervise(child, client):
    """The child's parent. If the proxy dies, the child's whole process group is killed."""
    import contextlib
    import select

    ended = os.pidfd_open(child)
    with contextlib.suppress(OSError):
        while ended not in select.select([ended, client], [], [])[0]:
            if not (message := client.recv(1)):
                os.killpg(child, signal.SIGKILL)
                break
            os.kill(child, signal.SIGKILL if message[0] == KILL else message[0])
        client.send(b"%d" % os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
        client.recv(1)  # Closing with a signal unread would drop the status.
    os._exit(0)


def become(arguments, folder, environment):
    """Does what a new interpreter does with its arguments, folder and environment."""
    import importlib
    import io
    import runpy
    import tempfile
    import types

    import numpy
    import torch

    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    tempfile.tempdir = None
    if "WORLD_SIZE" in environment:
        # Where cores are short, Gloo's thread wakes, displaces the thread whose lock it wants, and
        # spins. Under this policy it waits for its turn.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    if threads := environment.get("OMP_NUM_THREADS"):
        torch.set_num_threads(int(threads))
    torch.default_generator.seed()  # Python's `random` seeds itself after a fork.
    numpy.random.seed()
    unbuffered = arguments[0] == "-u" or bool(environment.get("PYTHONUNBUFFERED"))
    for number, name in enumerate(["stdin", "stdout", "stderr"]):
        is_raw = unbuffered and number > 0
        file = open(number, "wb" if number else "rb", 0 if is_raw else -1, closefd=False)  # noqa: SIM115
        errors, by_line = getattr(sys, name).errors, number == 2 or file.isatty()
        stream = io.TextIOWrapper(file, "utf-8", errors, None, by_line, write_through=is_raw)
        vars(sys).update({name: stream, f"__{name}__": stream})

    first, *rest = arguments[arguments[0] == "-u" :]
    start = {"-c": "", "-m": folder}.get(first, os.path.dirname(os.path.realpath(first)))
    paths = [os.path.abspath(x) for x in environment.get("PYTHONPATH", "").split(os.pathsep) if x]
    sys.path[:1] = [start, *paths]
    importlib.invalidate_caches()
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    if first == "-c":
        sys.argv = ["-c", *rest[1:]]
        exec(compile(rest[0], "<string>", "exec"), vars(main))
    elif first == "-m":
        sys.argv = rest
        runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
    else:
        sys.argv = [first, *rest]
        runpy.run_path(first, run_name="__main__")


if __name__ == "__main__":
    if sys.argv[1] == "proxy":
        proxy(*sys.argv[2:])
    become(*serve(sys.argv[2:]))
