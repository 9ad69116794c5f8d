"""Running the checks, and folding symptoms under their cause."""

import dataclasses
from collections.abc import Container, Iterable, Mapping
from typing import Any

from stoker._algorithms.base import Algorithm
from stoker._data.stream import require_batches
from stoker._errors import InvalidTypeError, InvalidValueError, require_count, suggest
from stoker._probing.refusals import UncheckableError
from stoker._probing.shards import without_shards
from stoker._run.findings import SEVERITIES, Finding
from stoker._utils import rng
from stoker.doctor._catalog import CODES, QUICK, THOROUGH, explains
from stoker.doctor._patient import BuiltInCheck, Check, Patient, TracedPatient
from stoker.doctor._report import Report


def examine(
    algorithm: Algorithm,
    train: Iterable[Any],
    valid: Iterable[Any] | None = None,
    *,
    steps: int | None = None,
    thorough: bool = False,
    ignore: Iterable[str] = (),
    checks: Iterable[Check] = (),
) -> Report:
    """Check a training set-up for bugs, before you train.

    The doctor runs a few trial steps and reads a few batches. Afterwards the weights, the
    optimizers, the data loaders and the random number generators are as they were.

    Args:
        algorithm: The algorithm that you would pass to `fit`, such as a `GradientDescent`.
        train: The training batches, usually a `DataLoader`.
        valid: The validation batches. Without them, the checks that compare the training and
            validation data are left out.
        steps: The planned number of training steps. The doctor needs it to check the learning
            rate schedule.
        thorough: If `True`, also scan the data for duplicates and leaks, and train for a few
            hundred trial steps. This takes longer.
        ignore: The codes of the findings to leave out, such as `["initial-loss"]`.
        checks: Your own checks. Each is a function that takes a `Patient` and returns or yields
            `Finding`s.

    Returns:
        A `Report` with the findings, and with the checks that could not be made.

    Example:
        ```python
        report = stoker.examine(algorithm, train_loader, valid_loader, steps=1000)
        print(report)
        ```
    """
    if not isinstance(algorithm, Algorithm):
        raise InvalidTypeError(
            f"examine takes an Algorithm first, not a {type(algorithm).__name__}. Give the model "
            "a loss and an optimizer: GradientDescent(Pipeline(model, evaluator), optimizer)."
        )
    require_batches(train, "training data")
    if valid is not None:
        require_batches(valid, "validation data")
    steps = None if steps is None else require_count("steps", steps)
    return CheckSuite(thorough, ignore, checks).run(TracedPatient(algorithm, train, valid, steps))


class CheckSuite:
    """Which checks to make, and which codes to keep quiet about."""

    def __init__(self, thorough: bool, ignore: Iterable[str], checks: Iterable[Check]) -> None:
        self.thorough = thorough
        self.ignored = {ignore} if isinstance(ignore, str) else set(ignore)
        self._custom = [checks] if callable(checks) else list(checks)
        self._without_validation: set[str] = set()  # These checks were seen not to ask for it.
        if not all(map(callable, self._custom)):
            raise InvalidTypeError("checks must be functions that take a Patient, in a list.")
        # The user's own checks may have any codes.
        if not self._custom and (unknown := self.ignored - CODES.keys()):
            code = min(unknown, key=str)
            raise InvalidValueError(f"There is no code {code!r}. {suggest(code, CODES)}")

    def run(self, patient: TracedPatient, only: Container[str] | None = None) -> Report:
        names = [name for name in self._checks() if only is None or name in only]
        return self._joined(list(self._reports(patient, names).values()))

    def run_on_validation(self, patient: TracedPatient) -> Report:
        """Make the checks that ask for the validation data. One not yet made is tried for that."""
        names = [name for name in self._checks() if name not in self._without_validation]
        reports = self._reports(patient, names)
        return self._joined(
            [reports[name] for name in names if name not in self._without_validation]
        )

    def _checks(self) -> dict[str, BuiltInCheck]:
        checks = QUICK | (THOROUGH if self.thorough else {})
        checks = {k: check for k, check in checks.items() if set(k.split(", ")) - self.ignored}
        for check in self._custom:
            name = getattr(check, "__name__", type(check).__name__)
            checks[f"{name} ({len(checks)})" if name in checks else name] = _shielded(check)
        return checks

    def _reports(self, patient: TracedPatient, names: Iterable[str]) -> dict[str, Report]:
        checks, reports = self._checks(), {}
        for name in names:
            requests = patient.validation_requests
            reports[name] = run_checks({name: checks[name]}, patient)
            if patient.validation_requests == requests:
                self._without_validation.add(name)
            else:
                self._without_validation.discard(name)
        return reports

    def _joined(self, reports: list[Report]) -> Report:
        findings = [found for report in reports for found in report.findings]
        unchecked = {name: why for report in reports for name, why in report.unchecked.items()}
        kept = [found for found in folded(findings) if found.code not in self.ignored]
        return Report(sorted(kept, key=lambda f: SEVERITIES.index(f.severity)), unchecked)


def run_checks(checks: Mapping[str, BuiltInCheck], patient: TracedPatient) -> Report:
    report = Report([])
    for name, check in checks.items():
        try:
            with without_shards(patient.model):
                findings = _as_findings(check(patient))
            report.findings.extend(_placed(found, patient) for found in findings)
        except UncheckableError as error:
            report.unchecked[name] = str(error)
        except Exception as error:
            report.unchecked[name] = f"the check failed with {type(error).__name__}: {error}"
    return report


def _as_findings(result: Any) -> list[Finding]:
    findings = [result] if isinstance(result, Finding) else list(result or ())
    if not all(isinstance(found, Finding) for found in findings):
        raise InvalidTypeError("A check must return or yield Findings, or return None.")
    return findings


def _placed(found: Finding, patient: TracedPatient) -> Finding:
    outside = found.code in CODES and found.where not in patient.index.names_in_model
    return dataclasses.replace(found, where=None) if outside else found


def _shielded(check: Check) -> BuiltInCheck:
    def shielded(patient: TracedPatient) -> list[Finding]:
        with rng.preserved(), patient.sandbox(weights=True):
            return _as_findings(check(Patient(patient)))

    return shielded


def folded(findings: list[Finding]) -> list[Finding]:
    """The findings that no other explains, each with the codes of its symptoms in its message."""
    order = {code: place for place, code in enumerate(CODES)}
    remaining = sorted(findings, key=lambda found: order.get(found.code, len(order)))
    causes = []
    while remaining:
        roots = (x for x in remaining if not any(explains(y.code, x.code) for y in remaining))
        remaining.remove(cause := next(roots, remaining[0]))
        symptoms = [found.code for found in remaining if explains(cause.code, found.code)]
        if symptoms and cause.severity != "note":
            remaining = [found for found in remaining if found.code not in symptoms]
            message = f"{cause.message} It also shows as {', '.join(dict.fromkeys(symptoms))}."
            cause = dataclasses.replace(cause, message=message)
        causes.append(cause)
    return causes
