"""From a symptom to its cause, by experiment."""

import dataclasses
import functools
from collections.abc import Callable

from stoker.doctor._catalog import EXPERIMENTS, SYMPTOMS, explains
from stoker.doctor._evidence import Budget, Evidence, Experiment, Symptom
from stoker.doctor._examine import run_checks
from stoker.doctor._notes import DoctorNotes
from stoker.doctor._patient import TracedPatient
from stoker.doctor._report import Report

# One cause explains all of these, and a run that learns after all disproves it.
_OF_THE_LOSS = ("stalled", "diverging", "large-steps", "frozen-at-random")
_COLLAPSE = "input-ignored"  # Training itself may have led to it, so the experiments continue.


def investigate(
    patient: TracedPatient,
    evidence: Evidence,
    notes: DoctorNotes,
    wants: Callable[[str], bool],
    announce: Callable[[str], None],
) -> Report:
    """Look for new symptoms, and run their experiments until one names a cause."""
    report = Report([])
    seen = _new_symptoms(patient, evidence, notes, wants, report)
    for place, (name, sign, own) in enumerate(seen):
        # An experiment that two symptoms share runs once, in its later place.
        later = [
            each for other, _, _ in seen[place + 1 :] for each in _wanted(other, wants).values()
        ]
        experiments = {codes: x for codes, x in _wanted(name, wants).items() if x not in later}
        notes.investigated.append(name)
        if experiments:
            announce(f"The doctor is running experiments at step {own.step}, because {sign}.")
        for codes, experiment in experiments.items():
            result = run_checks({codes: lambda p: experiment(p, own)}, patient)  # noqa: B023
            found = [each for each in result.findings if wants(each.code)]
            report.findings.extend(found)
            report.unchecked.update(result.unchecked)
            if name in _OF_THE_LOSS:
                notes.blamed += [each.code for each in found]
            if any(each.severity != "note" and each.code != _COLLAPSE for each in found):
                return Report(report.findings)  # With the cause known, the gaps do not matter.
    return report


def _wanted(symptom: str, wants: Callable[[str], bool]) -> dict[str, Experiment]:
    experiments = EXPERIMENTS.get(symptom, {})
    return {codes: x for codes, x in experiments.items() if any(map(wants, codes.split(", ")))}


def _new_symptoms(
    patient: TracedPatient,
    evidence: Evidence,
    notes: DoctorNotes,
    wants: Callable[[str], bool],
    report: Report,
) -> list[tuple[str, str, Evidence]]:
    """Each one's name, what was seen, and evidence with a budget of its own."""
    new, investigated = [], notes.investigated
    has_cause = any(
        explains(code, "not-learning")
        for code, severity, _ in notes.reported
        if severity == "error" or (severity == "warning" and code in notes.blamed)
    )
    for name, symptom in SYMPTOMS.items():
        times, gone = investigated.count(name), f"{name}, gone"
        is_spent = times > (1 if symptom.recurs else 0) or (has_cause and name in _OF_THE_LOSS)
        if is_spent or evidence.occasion not in symptom.occasions or not _wanted(name, wants):
            continue
        own = dataclasses.replace(evidence, budget=Budget(), results={})
        signs: list[str | None] = []
        detect = functools.partial(_detect, symptom, own, signs)
        report.unchecked.update(run_checks({name: detect}, patient).unchecked)
        sign = signs[0] if signs else None
        if not times or gone in investigated:
            new += [(name, sign, own)] if sign else []
        elif signs == [None]:
            investigated.append(gone)
    return new


def _detect(
    symptom: Symptom, evidence: Evidence, seen: list[str | None], patient: TracedPatient
) -> None:
    seen.append(symptom.detect(patient, evidence))
