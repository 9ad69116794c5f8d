"""The insides of the standard library's fork server, which is Linux's default from Python 3.14."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from stoker._compat import require


@contextmanager
def separate_fork_server() -> Iterator[Callable[[], None]]:
    """Processes that start meanwhile come from a second server, with the usual one's imports.

    It gives the function that starts that server, unless it is running.
    """
    from multiprocessing import forkserver

    server, connect = _second_server(), forkserver.connect_to_new_process
    usual = require("multiprocessing.forkserver:_forkserver")
    server.set_forkserver_preload(usual._preload_modules)
    forkserver.connect_to_new_process = server.connect_to_new_process
    try:
        yield server.ensure_running
    finally:
        forkserver.connect_to_new_process = connect


@functools.cache
def _second_server() -> Any:
    return require("multiprocessing.forkserver:ForkServer")()
