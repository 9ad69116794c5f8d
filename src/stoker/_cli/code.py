"""A run's code in the terminal: its commit and its uncommitted changes."""

import sys
from collections.abc import Sequence

from rich.console import Console

from stoker._cli.terminal import Column, text
from stoker._errors import InvalidValueError
from stoker._reports.code import Version, code_differs, code_versions
from stoker._reports.summary import Summary
from stoker._run.reader import RunReader
from stoker._run.schema import DIFF_ENTRY
from stoker._text import printable

_FILES_NAMED = 5


def code_columns(runs: Sequence[Summary]) -> list[Column]:
    if not code_differs(runs):
        return []
    cells = [" > ".join(map(_label, run["code"])) or "-" for run in runs]
    return [Column("code", [text(cell, "yellow") for cell in cells])]


def print_code_differences(console: Console, runs: Sequence[Summary]) -> None:
    if not code_differs(runs):
        return
    console.line()
    console.print(text("The code differed. `stoker show RUN --diff` prints uncommitted changes."))
    users: dict[str, list[str]] = {}
    for run in runs:
        for place, version in enumerate(run["code"]):
            since = f" after step {version['step']:,}" if place else ""
            users.setdefault(_described(version), []).append(run["name"] + since)
    for version_text, names in users.items():
        console.print(text(f"  {version_text}: {', '.join(names)}"), soft_wrap=True)


def print_code(console: Console, run: Summary) -> None:
    for place, version in enumerate(run["code"]):
        lead = f"Other code after step {version['step']:,}" if place else "Code"
        console.print(text(f"{lead}: {_described(version)}"), soft_wrap=True)


def print_diffs(reader: RunReader) -> None:
    """Git passes over the lines that are not part of a diff, so `git apply` takes the output."""
    versions = code_versions(reader.starts(), reader.status()["iterations_done"])
    if not any(version["changes"] for version in versions):
        raise InvalidValueError(
            "This run has no record of its changes. That needs git, and a script in a repository."
        )
    output = ""
    for version in versions:
        output += f"# After step {version['step']}: {printable(_described(version))}\n"
        if changes := version["changes"]:
            output += "".join(f"# Not recorded: {printable(x)}\n" for x in changes["left_out"])
            output += reader.entry(f"{DIFF_ENTRY}/{changes['checksum']}", "")
    if sys.stdout.isatty():
        print(printable(output.expandtabs(), lines=True), end="")
    else:
        sys.stdout.buffer.write(output.encode(errors="surrogateescape"))


def _label(version: Version) -> str:
    checksum = version["changes"]["checksum"][:6] if version["changes"] else "?"
    return version["commit"][:7] + (f"+{checksum}" if checksum else "")


def _described(version: Version) -> str:
    if not (changes := version["changes"]):
        return f"{_label(version)} (changes not recorded)"
    if not changes["count"]:
        return _label(version)
    more = changes["count"] - _FILES_NAMED
    files = ", ".join(changes["files"][:_FILES_NAMED]) + (f" and {more} more" if more > 0 else "")
    return f"{_label(version)} (uncommitted: {files})"
