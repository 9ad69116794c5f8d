"""The released versions, whose API and run folders all later code must honour."""

import functools
import io
import os
import subprocess
import tempfile
import zipfile
from pathlib import Path

import pytest

TESTS = Path(__file__).parent
# Add a line at each release. Never change or remove one.
COMMITS = {"0.1.0": "bffa54fb14f58c6b2e204c268e4679ef866b1a06"}


def files_of(version):
    """That version's source, examples, README and manual. Without its commit, the test skips."""
    return Path(_extracted(COMMITS[version]).name)


def source_of(version):
    """A folder that holds that version's `stoker` package."""
    return files_of(version) / "src"


@functools.cache
def _extracted(commit):
    git = ["git", "-C", TESTS.parent]
    # Only a missing commit may skip. Any other complaint of git's, as about ownership, must fail.
    lookup = [*git, "rev-parse", "--verify", "--quiet", f"{commit}^{{commit}}"]
    has_history = (TESTS.parent / ".git").exists()
    if not has_history or subprocess.run(lookup, stdout=subprocess.DEVNULL).returncode == 1:
        pytest.skip(f"the git history lacks the released commit {commit[:7]}: fetch all of it")
    parts = ["src", "examples", "docs", "README.md"]
    archive = subprocess.check_output([*git, "archive", "--format=zip", commit, *parts])
    folder = tempfile.TemporaryDirectory()  # The cache keeps it until the process ends.
    with zipfile.ZipFile(io.BytesIO(archive)) as files:
        files.extractall(folder.name)
    return folder


def environment_for(source):
    """For a process that imports `stoker` from `source`, whichever copy is installed."""
    return os.environ | {"PYTHONPATH": os.pathsep.join([str(source), str(TESTS)])}
