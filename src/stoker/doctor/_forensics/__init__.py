"""Why a step was not finite: it is replayed, and the value is followed back to where it began."""

import dataclasses
from pathlib import Path

from stoker._history.errors import NonFiniteError
from stoker._history.findings import Finding
from stoker.doctor._forensics import batches, wording
from stoker.doctor._forensics.replay import investigate


def explain(error: NonFiniteError, run_dir: Path | None) -> Finding:
    """Replay the undone step, and save its batch. This changes nothing, and never raises.

    The severity is `"error"` if the replay found the cause, and else `"warning"`: with several
    processes, the cause may be in another's part of the batch.
    """
    try:
        fault = investigate(error._source, error.batch, error.random_state)
        finding = wording.found(fault, error) if fault else wording.not_reproduced(error)
    except Exception as failure:
        finding = wording.replay_failed(error, failure)
    try:
        kept = (
            f"The batch is saved in {batches.save(error, Path(run_dir))}."
            if run_dir
            else "The batch is the error's `batch`; with a run_dir it is also saved."
        )
    except Exception as failure:
        kept = f"The batch could not be saved ({failure})."
    return dataclasses.replace(finding, message=f"{finding.message} {kept}")
