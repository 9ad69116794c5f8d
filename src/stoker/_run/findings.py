"""What the doctor found, as data."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal

from stoker._errors import require_choice

Severity = Literal["error", "warning", "note"]
SEVERITIES = ("error", "warning", "note")
_WITHDRAWN = "withdrawn:"


@dataclass(frozen=True)
class Finding:
    """A problem, or a possible problem, that was found in a run.

    Attributes:
        code: The kind of problem, such as `"not-optimized"`.
        severity: `"error"`, `"warning"`, or `"note"` for a suspicion.
        where: The name of a module or parameter within `algorithm.model`, or `None`.
        step: The step that the finding is about. Step 0 is before training.
        message: What was seen, with the evidence.
        fix: What to do about it.
    """

    code: str
    severity: Severity
    where: str | None
    step: int
    message: str
    fix: str

    def __post_init__(self) -> None:
        require_choice("severity", self.severity, SEVERITIES)


def withdrawal(code: str, step: int, reason: str) -> Finding:
    """The row that takes back the earlier findings with this code. Rows are only ever added."""
    return Finding(_WITHDRAWN + code, "note", None, step, reason, "None is needed.")


def with_withdrawals(rows: Iterable[Finding]) -> list[Finding]:
    """The findings, of which each withdrawn one keeps its place, as a note that says why."""
    findings: list[Finding] = []
    standing: dict[str, list[int]] = {}
    for row in rows:
        places = standing.pop(row.code, [])
        for place in places:
            old = findings[place]
            message = f"Withdrawn at step {row.step}: {row.message}. It had said: {old.message}"
            findings[place] = replace(old, severity="note", message=message, fix=row.fix)
        if not places:
            standing.setdefault(_WITHDRAWN + row.code, []).append(len(findings))
            findings.append(row)
    return findings
