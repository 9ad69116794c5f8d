"""Findings as text and as HTML."""

import html
import textwrap
from collections.abc import Mapping
from dataclasses import dataclass, field

from stoker._run.findings import SEVERITIES, Finding
from stoker._text import printable

_WIDTH = 100
_COLORS = {"error": "#d1242f", "warning": "#bf8700", "note": "#6e7781"}


@dataclass(frozen=True, repr=False)
class Report:
    """The result of `examine`. Print it, or make it the last expression of a notebook cell.

    Attributes:
        findings: The problems that the doctor found, with the most severe first.
        unchecked: The checks that could not be made. Each key is a check's code, or the name of
            your own check, and each value is the reason.
    """

    findings: list[Finding]
    unchecked: dict[str, str] = field(default_factory=dict)

    def __repr__(self) -> str:
        parts = [self._headline(), *map(as_text, self.findings)]
        parts += [_wrapped(line, "") for line in describe_unchecked(self.unchecked)]
        return "\n\n".join(parts)

    def _repr_html_(self) -> str:
        def escaped(text: str) -> str:
            pieces = html.escape(printable(text)).split("`")
            return "".join(f"<code>{p}</code>" if i % 2 else p for i, p in enumerate(pieces))

        parts = [f"<p><b>{self._headline()}</b></p>"]
        for finding in self.findings:
            parts.append(
                f'<div style="border-left:4px solid {_COLORS[finding.severity]};padding-left:.8em;'
                f'margin:.8em 0"><b>{escaped(_title(finding))}</b><br>{escaped(finding.message)}'
                f"<br><i>Fix:</i> {escaped(finding.fix)}</div>"
            )
        for line in describe_unchecked(self.unchecked):
            parts.append(f'<p style="opacity:.7">{escaped(line)}</p>')
        return f"<div>{''.join(parts)}</div>"

    def _headline(self) -> str:
        severities: list[str] = [finding.severity for finding in self.findings]
        counts = {kind: severities.count(kind) for kind in SEVERITIES}
        found = ", ".join(f"{n} {kind}{'s' if n > 1 else ''}" for kind, n in counts.items() if n)
        caveat = " in what it could check" if self.unchecked else ""
        return f"The doctor found {found or 'nothing wrong' + caveat}."


def as_text(finding: Finding) -> str:
    lines = [_wrapped(finding.message, "  "), _wrapped(f"Fix: {finding.fix}", "  ")]
    return "\n".join([printable(_title(finding)), *lines])


def _title(finding: Finding) -> str:
    place = f" in `{finding.where}`" if finding.where else ""
    time = f" at step {finding.step}" if finding.step else ""
    return f"{finding.severity}: {finding.code}{place}{time}"


def _wrapped(text: str, indent: str) -> str:
    wrapper = textwrap.TextWrapper(_WIDTH, initial_indent=indent, subsequent_indent="  ")
    wrapper.break_long_words = wrapper.break_on_hyphens = False
    return "\n".join(map(wrapper.fill, printable(text, lines=True).splitlines()))


def describe_unchecked(unchecked: Mapping[str, str]) -> list[str]:
    names: dict[str, dict[str, None]] = {}
    for check, reason in unchecked.items():
        # A check may be named after several codes, and two checks may share one.
        names.setdefault(reason, {}).update(dict.fromkeys(check.split(", ")))
    return [f"The doctor could not check {', '.join(v)}: {why}" for why, v in names.items()]
