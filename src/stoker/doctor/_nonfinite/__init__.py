"""Why a step was not finite: it is replayed, and the value is followed back to where it began."""

import dataclasses
from contextlib import suppress
from pathlib import Path

from stoker._errors import NonFiniteError
from stoker._loop.step_examples import StepExamples
from stoker._run.findings import Finding
from stoker.doctor import _saved_batches as saved_batches
from stoker.doctor._naming import name_rows
from stoker.doctor._nonfinite import messages
from stoker.doctor._nonfinite.replay import investigate

_FOLDER = "nonfinite"


def explain(
    error: NonFiniteError,
    run_dir: Path | None,
    examples: StepExamples | None = None,
    *,
    is_raised: bool = True,
) -> Finding:
    """Replay the undone step, and save its batch. This changes nothing, and never raises.

    The severity is `"error"` if the replay found the cause, and else `"warning"`: with several
    ranks, the cause may be in another's shard of the batch.
    """
    fault = names = indices = None
    try:
        fault = investigate(error.updater, error.batch, error.random_state)
        finding = messages.found(fault, error) if fault else messages.not_reproduced(error)
    except Exception as failure:
        finding = messages.replay_failed(error, failure)
    # An algorithm may have given its update another batch, whose rows are not the loader's.
    if examples and examples.has_any() and examples.losses.is_of_step(error.batch):
        rows, size = (fault.examples, fault.size) if fault else ([], None)
        with suppress(Exception):
            names, indices = name_rows(examples, rows, size)
    kept = "The batch is the error's `batch`; with a run_dir it is also saved." if is_raised else ""
    try:
        if run_dir:
            state = {f"random_state[{k!r}]": v for k, v in (error.random_state or {}).items()}
            content = saved_batches.encode(error.batch, indices, state)
            file = saved_batches.save(content, Path(run_dir) / _FOLDER, error.step)
            kept = f"The batch is saved in {file}."
    except Exception as failure:
        kept = f"The batch could not be saved ({failure})."
    message = " ".join(filter(None, [finding.message, names, kept]))
    return dataclasses.replace(finding, message=message)
