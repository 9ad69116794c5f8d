"""How long imports take, each in fresh processes."""

import os
import statistics
import subprocess
import sys

_PEERS = {
    "ignite": "import ignite.engine",
    "accelerate": "from accelerate import Accelerator",
    "lightning": "import lightning",
}
_LIMITS = {"import stoker": 0.05, "from stoker import fit": 0.2}


def seconds(statement, repeats):
    before = "pass" if statement == "import stoker" else "import torch"
    code = (
        f"import time; {before}; started = time.perf_counter(); {statement}; "
        "print(time.perf_counter() - started)"
    )
    command = [sys.executable, "-c", code]
    # An installed package has its bytecode, which a first, uncounted run writes for a checkout.
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}
    outputs = [subprocess.check_output(command, env=environment) for _ in range(1 + repeats)]
    return [float(output.split()[-1]) for output in outputs[1:]]


def report(packages):
    """Print the table, and return the targets that are missed."""
    print("| Import | Seconds |\n|---|---|")
    missed = []
    for statement in [*_LIMITS, *(_PEERS[name] for name in _PEERS if name in packages)]:
        times = seconds(statement, 3)
        median = statistics.median(times)
        title = f"`{statement}`" + ", after torch" * (statement != "import stoker")
        print(f"| {title} | {median:.3f} ({min(times):.3f}–{max(times):.3f}) |")
        if statement in _LIMITS and median >= _LIMITS[statement]:
            missed.append(f"{title} takes {median:.3f} s, not under {_LIMITS[statement]} s")
    return missed
