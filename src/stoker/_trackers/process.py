"""A tracker's client in a process of its own.

In a thread it would not be harmless. MLflow draws from Python's global generator when it repeats a
request, W&B replaces `sys.exit` and the standard streams, and a call that hangs cannot be ended.
"""

import os
import pickle
import pkgutil
import re
import subprocess
import sys
import threading
import time
from contextlib import suppress
from typing import Any

_ORPHAN_SECONDS = 10  # After a kill of the run, the client has so long to finish.
_LOGIN = re.compile(r"(?<=://)[^\s/]+(?=@)")

# A loader's worker that is forked during `Popen` inherits the pipe whose end that waits for.
_starting = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_starting.acquire,
        after_in_parent=_starting.release,
        after_in_child=_starting.release,
    )


class TrackerError(Exception):
    pass


class ClientProcess:
    """`client` names a subclass of `Client`, as `module:class`."""

    def __init__(self, client: str) -> None:
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
        with _starting:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, client],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=environment,
                start_new_session=True,  # Ctrl-C must leave it to send the last rows.
            )

    def call(self, method: str, *arguments: Any) -> tuple[Any, list[str]]:
        """The result and the refusals. It waits for as long as the client does, or until `kill`."""
        requests, replies = self._process.stdin, self._process.stdout
        assert requests
        assert replies
        request = pickle.dumps((method, arguments))
        try:
            requests.write(request)
            requests.flush()
            result, refusals, error = pickle.load(replies)
        except (OSError, EOFError, pickle.UnpicklingError):
            raise TrackerError("its client's process has ended") from None
        if error:
            raise TrackerError(error)
        return result, refusals

    def kill(self) -> None:
        """Any thread may call it."""
        self._process.kill()

    def close(self) -> None:
        self.kill()
        with suppress(OSError), self._process:
            pass


def _serve(name: str) -> None:
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # A client must not ask for a login.
    os.dup2(2, 1)
    threading.Thread(target=_end_after_parent, args=(os.getppid(),), daemon=True).start()
    client: Any = None
    while True:
        try:
            method, arguments = pickle.load(requests)
        except (EOFError, pickle.UnpicklingError):
            break
        try:
            client = client or pkgutil.resolve_name(name)()
            reply = (getattr(client, method)(*arguments), list(map(_safe, client.refusals)), "")
            client.refusals.clear()
        except Exception as error:
            reply = (None, [], _safe(f"{type(error).__name__}: {error}"))
        try:
            pickle.dump(reply, replies)
            replies.flush()
        except OSError:
            break
    with suppress(Exception):  # The run was killed, and nobody is left to tell.
        client.close("interrupted")
    os._exit(0)


def _safe(text: str) -> str:
    return " ".join(_LOGIN.sub("***", text).split())[:400]


def _end_after_parent(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    time.sleep(_ORPHAN_SECONDS)
    os._exit(1)


if __name__ == "__main__":
    _serve(sys.argv[1])
