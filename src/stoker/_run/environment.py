"""What a run was started with: the command, the code and the versions."""

import functools
import platform
import re
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from stoker._run.git import describe_code
from stoker._text import without_credentials

_PACKAGES = ("stoker", "torch", "numpy")


def describe_start(machine: Mapping[str, Any]) -> dict[str, Any]:
    versions = {name: str(sys.modules[name].__version__) for name in _PACKAGES}
    return {
        "command": list(map(without_credentials, sys.orig_argv)),
        **describe_code(),
        "versions": {"python": platform.python_version(), **versions},
        **{name: machine[name] for name in ("processes", "threads", "hardware")},
    }


@functools.cache
def processor_name() -> str:
    with suppress(OSError):
        if name := re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()):
            return name[1]
    return platform.machine()
