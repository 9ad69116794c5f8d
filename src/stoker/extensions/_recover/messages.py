"""What `Recover` tells the user."""

from collections.abc import Iterable
from pathlib import Path

from stoker._run.findings import Finding
from stoker._run.folder import shown
from stoker._text import format_count
from stoker.extensions._recover.detector import BlowUp
from stoker.extensions._recover.plan import Recovery

RECOVERED, NOT_RECOVERED = "recovered", "not-recovered"
_MOST_QUOTED = 2
_CHECK_THE_DATA = "Look for corrupt inputs or targets in those batches."
_LOWER_THE_RATE = "Lower the learning rate, lengthen the warm-up, or set `clip_norm`."


def recovered(
    recovery: Recovery, max_tries: int, run_dir: Path | None, is_exact: bool = True
) -> Finding:
    """It is an error if the recovery is one too many, so that the run stops."""
    back, onset, last, skipped, factor, ceiling, tries, _, cause, _ = recovery
    doubt = ""
    if not is_exact:
        doubt = (
            f" The steps that it repeated up to {back} came out otherwise than before, as with "
            "kernels that are not deterministic, or state that no checkpoint holds."
        )
    if tries > max_tries:
        kept = f", and its checkpoint is the newest in {shown(run_dir)}" if run_dir else ""
        count = format_count(tries - 1, "try", "tries")
        message = (
            f"The run has blown up at step {onset}, after {count} to "
            f"get past this place. {cause} It stops at step {back}, the last good one. The model "
            f"has that step's weights{kept}.{doubt}"
        )
        fix = (
            f"Check the data from step {onset} on, and what else changes there. {_LOWER_THE_RATE} "
            "Then run the command again, with resume='override' if a setting has changed. What "
            f"earlier tries have skipped or lowered before step {back} stays so."
        )
        return Finding(NOT_RECOVERED, "error", None, onset, message, fix)
    remedies = []
    if skipped:
        batches = _steps(skipped[0], skipped[1], "batch of step", "batches of steps")
        remedies.append(f"skips the {batches}")
    if factor != 1:
        limit = f", to at most {ceiling:.3g}" if ceiling else ""
        remedies.append(f"multiplies the learning rate by {factor:g} from there on{limit}")
    message = (
        f"{cause} The run has abandoned {_steps(back + 1, last, 'step', 'steps')}, and gone back "
        f"to step {back}. It {' and '.join(remedies)} (try {tries} of {max_tries}).{doubt}"
    )
    fix = _CHECK_THE_DATA if factor == 1 else f"For the next run: {_LOWER_THE_RATE.lower()}"
    return Finding(RECOVERED, "warning", None, onset, message, fix)


def also_found(findings: Iterable[Finding], recovery: Recovery) -> str:
    """The findings of the abandoned steps go with them, but they may name the cause."""
    # Whether later steps have been taken depends on the clock.
    loud = (x for x in findings if recovery.back < x.step <= recovery.last and x.severity != "note")
    others = [each for each in loud if each.code != RECOVERED][:_MOST_QUOTED]
    return "".join(f" Step {x.step} had the finding `{x.code}`: {x.message}" for x in others)


def skipped_batch(step: int) -> Finding:
    message = f"The batch of step {step} may have caused the blow-up, and is skipped."
    fix = "If an example is corrupt, fix or remove it: the next epoch would read it again."
    return Finding("skipped-batch", "note", None, step, message, fix)


def undone(step: int, is_last: bool) -> Finding:
    message = (
        f"Step {step} produced NaN or inf. It was undone, and its batch is skipped. "
        f"{'All later' if is_last else 'The next few'} such steps are only counted, in "
        "`batch/skipped`."
    )
    fix = "Look for NaN or infinity in that batch, or for what the model and the loss make of it."
    return Finding(RECOVERED, "warning", None, step, message, fix)


def too_late(doubt: BlowUp) -> Finding:
    message = f"{doubt.cause} Too few steps followed to tell whether the weights have suffered."
    fix = "Check the final scores. If they are bad, use an earlier checkpoint, or train on."
    return Finding("late-spike", "warning", None, doubt.onset, message, fix)


def _steps(first: int, last: int, one: str, many: str) -> str:
    return f"{one} {first}" if first == last else f"{many} {first} to {last}"
