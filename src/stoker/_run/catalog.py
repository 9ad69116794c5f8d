"""Finding the runs under a folder, and reading many of them quickly."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from stoker._errors import MissingRunError, RunFolderError, StokerError
from stoker._run.annotated import AnnotatedReader
from stoker._run.schema import CHECKPOINTS_FOLDER, HISTORY_FILE, LOCK_FILE
from stoker._run.stored import FolderReader
from stoker._run.values import storable

HOW_TO_MAKE_A_RUN = 'fit(algorithm, train, valid, epochs=10, run_dir="runs/first")'
_NEVER_RUNS = ("__pycache__", "node_modules", "site-packages")
_NUMBER = re.compile(r"([0-9]+(?:\.[0-9]+)?(?:e-[0-9]+)?)")


def is_run(folder: str | Path) -> bool:
    """Also true of a run that has lost its history, so that it shows as damaged."""

    def has(name: str) -> bool:
        return os.path.exists(os.path.join(folder, name))

    return has(HISTORY_FILE) or (has(LOCK_FILE) and has(CHECKPOINTS_FOLDER))


def may_hold_runs(name: str) -> bool:
    return not (name.startswith(".") or name in _NEVER_RUNS)


def find_runs(root: Path) -> dict[str, Path]:
    """The runs at or under `root`, by their path from it."""
    if not os.path.isdir(root):
        problem = "is a file, not a folder" if os.path.exists(root) else "does not exist"
        raise MissingRunError(f"{root} {problem}. Name a run_dir, or a folder that holds some.")
    if is_run(root):
        return {storable(root.name): root}
    if not os.access(root, os.R_OK | os.X_OK):
        raise RunFolderError(f"Cannot read the folder {root}. Check its permissions.")
    return {storable(name): root / name for name in sorted(_walk(str(root), ""), key=_in_order)}


def name_runs(folders: Iterable[Path]) -> dict[str, Path]:
    """Run folders by their paths from the nearest folder that holds them all."""
    folders = list(folders)
    root = os.path.commonpath([folder.parent for folder in folders])
    return {storable(folder.relative_to(root).as_posix()): folder for folder in folders}


def _in_order(name: str) -> list[str | tuple[float, str]]:
    """A number goes by its size: `trial-9` before `trial-10`, and `lr0.0003` before `lr0.003`."""
    parts = _NUMBER.split(name)
    return [(float(part), part) if n % 2 else part for n, part in enumerate(parts)]


def _walk(folder: str, prefix: str) -> Iterator[str]:
    try:
        with os.scandir(folder) as entries:
            children = [entry for entry in entries if os.path.isdir(entry)]
    except OSError:
        return
    for child in children:
        if not may_hold_runs(child.name):
            continue
        if is_run(child.path):
            yield prefix + child.name
        elif not child.is_symlink():  # A link may name a run, but the search never follows one.
            yield from _walk(child.path, f"{prefix}{child.name}/")


@contextmanager
def reading(folder: Path) -> Iterator[FolderReader]:
    """A run for a short burst of questions. Damage of any kind raises `RunFolderError`."""
    try:
        with closing(AnnotatedReader(folder, holds_connection=True)) as reader:
            yield reader
    except StokerError:
        raise
    except OSError as error:
        raise RunFolderError(f"Cannot read the run in {folder}: {error.strerror}.") from error
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise RunFolderError(
            f"The history {folder / HISTORY_FILE} is damaged: it holds data that Stoker does not "
            f"write ({type(error).__name__}: {error}). Restore it from a copy."
        ) from error
