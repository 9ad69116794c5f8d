"""What `stoker doctor` says of a script."""

import linecache
import os
import signal
from typing import Any

from rich.text import Text

from stoker._cli import terminal
from stoker._cli.terminal import text
from stoker._run.findings import SEVERITIES
from stoker._text import printable

DEFAULT_STEPS = 256
_LAST_CHECKUP = 200
_NO_VALIDATION = (
    "a validation loss, so the checks that need one were skipped. If the script validates later, "
    "raise --steps. The doctor sees validation only if the loss is one built-in torch loss with "
    "mean reduction, and nothing is compiled. Otherwise, use stoker.watch and run.record"
)
_ENDINGS = {
    "stopped": "was stopped",
    "finished": "ended",
    "run ended": "ended its Stoker run, and was stopped",
    "failed": "failed",
    "killed": "died",
    "interrupted": "was interrupted",
    "abandoned": "could not be followed, and was stopped",
}


def make_report(script: str, state: dict[str, Any]) -> dict[str, Any]:
    findings, steps = state["findings"], state["steps"]
    ending = state["ending"] or ("interrupted" if state["signal"] else "killed")
    if ending == "killed":
        findings.append(_death(state["status"], steps))
    unseen = []
    if ending not in ("stopped", "finished", "run ended"):
        unseen.append("the rest of the run, so the doctor's last checkup was not made")
    elif ending == "stopped" and steps:
        more = f"; the checkup at update {_LAST_CHECKUP} needs more" * (steps < _LAST_CHECKUP)
        unseen.append(f"what happens after update {steps} (--steps){more}")
    if steps and not state.get("validated"):
        unseen.append(_NO_VALIDATION)
    return {
        "script": script,
        "ending": ending,
        "steps": steps,
        "findings": sorted(findings, key=lambda found: SEVERITIES.index(found["severity"])),
        "not_seen": unseen,
        "restored": state["restored"],
    }


def has_problems(report: dict[str, Any]) -> bool:
    return any(found["severity"] != "note" for found in report["findings"])


def _death(status: int, steps: int) -> dict[str, Any]:
    how, fix = f"left its process with the status {status}", "Its own output may say why."
    if status < 0:
        how = f"was killed by signal {-status} ({signal.strsignal(-status)})"
    if -status == getattr(signal, "SIGKILL", None):
        fix = "That is most often the system's answer to a lack of memory. Try a smaller batch."
    found = {"code": "script-failed", "severity": "error", "where": None, "step": steps}
    return found | {"message": f"The script {how}.", "fix": fix, "file": None, "line": None}


def print_report(report: dict[str, Any]) -> None:
    console, steps = terminal.make_console(), report["steps"]
    ended = f"{report['script']} {_ENDINGS[report['ending']]} after {_counted(steps, 'update')}."
    console.print(Text("\n") + text(f"{ended} {_verdict(report)}", "bold"), soft_wrap=True)
    for found in report["findings"]:
        style = terminal.SEVERITY_STYLES[found["severity"]]
        title = text(f"{found['severity']}: {found['code']}", f"bold {style}")
        title += text(f" in `{found['where']}`" if found["where"] else "")
        console.print(Text("\n") + title, soft_wrap=True)
        message, file, line = found["message"], found["file"], found["line"]
        if file and found["code"] != "could-not-check":
            message = message.removesuffix(f" See {file}, line {line}.")
            source = text(linecache.getline(file, line).strip(), "dim", limit=200)
            console.print(text(f"  {_short(file)}:{line}: ", "bold") + source, soft_wrap=True)
        body = Text(printable(message, lines=True)).append("\nFix: ", "bold")
        body.append(printable(found["fix"], lines=True))
        for wrapped in body.wrap(console, max(1, console.width - 2)):
            wrapped.rstrip()
            console.print(Text("  " if wrapped else "") + wrapped, soft_wrap=True)
    lines = [f"Not seen: {unseen}." for unseen in report["not_seen"]]
    lines += [f"Restored {_short(path)}, which the script changed." for path in report["restored"]]
    if lines:
        console.line()
    for line in lines:
        console.print(text(line, "dim"), soft_wrap=True)


def _verdict(report: dict[str, Any]) -> str:
    severities = [found["severity"] for found in report["findings"]]
    if severities:
        counts = [_counted(severities.count(x), x) for x in SEVERITIES if x in severities]
        return f"The doctor found {', '.join(counts)}."
    if report["ending"] == "interrupted":
        return "The doctor had no finding yet."
    return "The doctor found nothing wrong in what it saw."


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _short(path: str) -> str:
    return path.removeprefix(os.getcwd() + os.sep)
