"""The commit of the script's repository, and the uncommitted changes to its tracked files."""

import hashlib
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

DIFF_VARIABLE = "STOKER_RECORD_DIFF"
_SECONDS = 5
_MOST_BYTES, _MOST_FILES = 256 * 1024, 100
_HEADER = b"diff --git "
# Plumbing never writes the index, and ignores the user's colors, prefixes and diff tools. Git
# takes a file over the threshold for binary, and gives only its hash.
_DIFF = (
    "-c core.bigFileThreshold=1m -c core.quotePath=false "
    "diff-index --patch --full-index --ignore-submodules=untracked HEAD --"
)
# A notebook holds its outputs, and the others often hold keys that were never meant for a commit.
_PRIVATE = re.compile(
    r"(^|/)\.(env|netrc|pypirc)|secret|credential|password|\.(env|ipynb|key|pem)$", re.IGNORECASE
)


def describe_code() -> dict[str, Any]:
    """What cannot be told is `None`. `git_diff` is the changes' text, and is stored apart."""
    code: dict[str, Any] = {"git_commit": None, "git_changes": None}
    script = getattr(sys.modules.get("__main__"), "__file__", None)
    try:
        folder = Path(os.path.realpath(script)).parent if script else None
        code["git_commit"] = _git(folder, "rev-parse HEAD", subprocess.PIPE).decode().strip()
        if os.environ.get(DIFF_VARIABLE) != "0":
            with tempfile.TemporaryFile() as output:
                _git(folder, _DIFF, output)
                output.seek(0)
                code |= _changes(output)
    except (OSError, subprocess.SubprocessError):
        pass
    return code


def _git(folder: Path | None, arguments: str, output: Any) -> bytes:
    quiet: Any = {"stdin": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    command = ["git", *arguments.split()]
    done = subprocess.run(command, cwd=folder, stdout=output, timeout=_SECONDS, check=True, **quiet)
    return done.stdout


def _changes(lines: Iterable[bytes]) -> dict[str, Any]:
    """The checksum covers all files. The text has a file whole or not at all, so git applies it."""
    checksum, text = hashlib.sha256(), bytearray()
    is_kept: dict[str, bool] = {}
    name, start = "", 0
    for line in lines:
        checksum.update(line)
        if line.startswith(_HEADER):
            paths = line.removeprefix(_HEADER).rstrip(b"\n")  # They are "a/name b/name".
            name = paths[: len(paths) // 2].strip(b'"')[2:].decode(errors="backslashreplace")
            is_kept[name], start = not _PRIVATE.search(name), len(text)
        if is_kept.get(name):
            text += line
            if len(text) > _MOST_BYTES or line.startswith(b"Binary files "):
                is_kept[name] = False
                del text[start:]
    changes = {
        "checksum": checksum.hexdigest()[:16] if is_kept else "",
        "count": len(is_kept),
        "files": list(is_kept)[:_MOST_FILES],
        "left_out": [name for name, kept in is_kept.items() if not kept][:_MOST_FILES],
    }
    return {"git_changes": changes, "git_diff": text.decode(errors="surrogateescape")}
