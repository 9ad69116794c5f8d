"""Which code made a run's steps, and whether that differs between runs."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

Version = dict[str, Any]


def code_versions(starts: Sequence[Mapping[str, Any]], step: int) -> list[Version]:
    """The `commit` and `changes` of a run that is at `step`, each with the step that it began at.

    A start does not count if it made no step, or if a later one has made its steps again.
    """
    counted: list[Mapping[str, Any]] = []
    for start in starts:
        counted = [*(earlier for earlier in counted if earlier["step"] < start["step"]), start]
    versions: list[Version] = []
    for start in [each for each in counted if each["step"] < step] or counted[:1]:
        code = {"commit": start.get("git_commit"), "changes": start.get("git_changes")}
        if code["commit"] and not (versions and code.items() <= versions[-1].items()):
            versions.append({"step": start["step"], **code})
    return versions


def code_differs(runs: Iterable[Mapping[str, Any]]) -> bool:
    """Between these runs, or within one. What was not recorded counts as no difference."""
    versions = [version for run in runs for version in run["code"]]
    checksums = {version["changes"]["checksum"] for version in versions if version["changes"]}
    return len({version["commit"] for version in versions}) > 1 or len(checksums) > 1
