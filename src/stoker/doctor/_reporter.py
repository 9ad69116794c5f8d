"""Recording and printing a run's findings, each once."""

import dataclasses
import sys
from collections.abc import Container, Iterable, Mapping
from typing import NamedTuple

from stoker._log.log import Log
from stoker._parallel import ranks
from stoker._run.findings import Finding, withdrawal
from stoker._text import printable
from stoker.doctor._catalog import UNCHECKED, explains
from stoker.doctor._notes import DoctorNotes
from stoker.doctor._patient import finding
from stoker.doctor._report import as_text, describe_unchecked

_MAX_REPORTS = {"loss-spike": 3}  # Any other code is reported once.


class Wording(NamedTuple):
    """The texts that depend on who wrote the loop. The defaults are those of `fit`.

    Attributes:
        how_to_hide: how to be rid of the note on what could not be checked, if that is possible.
        nan_message: for a loss that is not finite and was not traced. It takes the `loss`.
    """

    how_to_hide: str = f"To hide this, pass `Doctor(ignore=[{UNCHECKED!r}])`."
    nan_message: str = "The loss is {loss}, and Stoker did not undo that step."
    nan_fix: str = (
        "Train with a `GradientDescent` and `on_nonfinite='raise'`, which finds the cause."
    )


class Reporter:
    """All ranks record the same findings; only the main one prints them."""

    def __init__(
        self, log: Log, notes: DoctorNotes, ignored: Container[str], quiet: bool, wording: Wording
    ) -> None:
        self._log, self._notes, self._ignored, self._quiet = log, notes, ignored, quiet
        self._wording = wording

    def report(self, findings: Iterable[Finding], step: int = 0) -> None:
        reported = self._notes.reported
        for found in findings:
            found = dataclasses.replace(found, step=found.step or step)
            is_repeat = any((found.code, found.step) == (code, at) for code, _, at in reported)
            # Before training, one code may be found in several places.
            if not (is_repeat and found.step) and self.wants(found.code, repeats=is_repeat):
                reported.append((found.code, found.severity, found.step))
                self._log.add_finding(found)
                if not (found.severity == "note" and self._quiet):
                    self.say(f"Doctor's {as_text(found)}")

    def unchecked_note(self, unchecked: Mapping[str, str]) -> list[Finding]:
        if not unchecked:
            return []
        fix = f"Training is not affected. {self._wording.how_to_hide}".rstrip()
        return [finding(UNCHECKED, "\n".join(describe_unchecked(unchecked)), fix, "note")]

    def report_untraced_nan(self, loss: float, step: int) -> None:
        if not self._notes.has_named_nan():
            message, fix = self._wording.nan_message.format(loss=loss), self._wording.nan_fix
            self.report([finding("nonfinite-forward", message, fix, "error")], step)

    def withdraw(self, reasons: Mapping[str, str], step: int) -> None:
        """Take back the findings with these codes. They may be made again."""
        notes = self._notes
        for code, reason in reasons.items():
            was_loud = any(c == code and severity != "note" for c, severity, _ in notes.reported)
            notes.reported[:] = [each for each in notes.reported if each[0] != code]
            notes.blamed[:] = [each for each in notes.blamed if each != code]
            self._log.add_finding(withdrawal(code, step, reason))
            if was_loud or not self._quiet:
                self.say(printable(f"The doctor withdraws {code} at step {step}: {reason}."))

    def wants(self, code: str, *, repeats: bool = False) -> bool:
        """Whether it is neither ignored, nor reported already, nor explained by a reported one."""
        times = sum(other == code for other, _, _ in self._notes.reported)
        causes = [cause for cause, severity, _ in self._notes.reported if severity != "note"]
        return (
            code not in self._ignored
            and (repeats or times < _MAX_REPORTS.get(code, 1))
            and not any(explains(cause, code) for cause in causes)
        )

    def say(self, text: str) -> None:
        if ranks.is_main():
            print(text, file=sys.stderr, flush=True)
