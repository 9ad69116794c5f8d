"""Which folders the ranks share."""

import os
import tempfile
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from stoker._errors import RunFolderError, StokerError
from stoker._parallel import ranks
from stoker._run.folder import shown

_SHARED_FOLDER_SECONDS = 10
T = TypeVar("T")


def require_shared_folder(folder: Path) -> None:
    if ranks.world_size() == 1:
        return
    probe = folder / ranks.run_on_main(lambda: _leave_probe(folder))
    deadline = time.monotonic() + _SHARED_FOLDER_SECONDS
    while not (seen := _is_listed(probe)) and time.monotonic() < deadline:
        time.sleep(0.2)
    blind = [rank for rank, sees in enumerate(ranks.all_gather(seen)) if not sees]
    if ranks.is_main():
        probe.unlink()
    if blind:
        fix = "Give all the same run_dir, on a file system that they share."
        if shown(folder) != str(folder):
            fix = f"It is the cache of {shown(folder)}. Set STOKER_CACHE to a shared folder."
        raise RunFolderError(
            f"The processes {blind} do not see the main one's run folder, so they could not "
            f"resume from it. {fix}"
        )


def once_on_each_disk(make: Callable[[], Path]) -> Path:
    """Of the ranks that see each other's temporary files, the first makes a folder for all."""
    with tempfile.TemporaryDirectory(prefix="stoker-") as own:
        seen = [_is_listed(Path(probe)) for probe in ranks.all_gather(own)]
        firsts = ranks.all_gather(seen.index(True))
    # A rank that the others rely on may itself see an earlier one's files.
    made = on_every_rank(lambda: make() if ranks.rank() in firsts else None)
    folder = made[firsts[ranks.rank()]]
    assert folder is not None
    return folder


def on_every_rank(work: Callable[[], T]) -> list[T]:
    """Every rank's result, once all have ended. A Stoker error on any is raised on all."""
    try:
        own: T | StokerError = work()
    except StokerError as error:
        own = error
    results = []
    for outcome in ranks.all_gather(own):
        if isinstance(outcome, StokerError):
            raise outcome
        results.append(outcome)
    return results


def _leave_probe(folder: Path) -> str:
    probe = folder / f".probe-{uuid.uuid4().hex}"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        probe.touch()
    except OSError as error:
        raise RunFolderError(f"Cannot write to the run folder {folder}: {error}.") from error
    return probe.name


def _is_listed(path: Path) -> bool:
    """Listing the folder gets past NFS's cache of missing names."""
    try:
        return path.name in os.listdir(path.parent)
    except OSError:
        return False
