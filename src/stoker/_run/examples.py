"""Each training example's mean loss, as entries of the history. docs/run-folder.md lists them."""

import base64
from typing import TYPE_CHECKING, Any, NamedTuple

from stoker._errors import MissingKeyError
from stoker._run.reader import RunReader

if TYPE_CHECKING:
    from numpy.typing import NDArray

# They are two, so that showing a run does not read a value for every example.
SUMMARY_ENTRY, LOSSES_ENTRY = "examples", "examples/losses"
MAX_EXAMPLES = 150_000_000  # SQLite holds a text of up to a billion bytes.
_LISTED = 100


class HardestExamples(NamedTuple):
    """Indices of the dataset, as int64, and those examples' mean losses, as float32."""

    indices: "NDArray[Any]"
    losses: "NDArray[Any]"


def to_entries(step: int, losses: "NDArray[Any]", classes: "NDArray[Any] | None") -> dict[str, Any]:
    """`losses` is NaN for an unseen example. `classes` has the labels, then the predictions."""
    import numpy as np  # The command line starts faster without NumPy.

    indices, worst = _worst(losses, _LISTED)
    labels, predicted = (
        [[None] * len(indices)] * 2 if classes is None else classes[:, indices].tolist()
    )
    rows = zip(indices.tolist(), worst.tolist(), labels, predicted, strict=True)
    summary = {"step": step, "seen": int(np.count_nonzero(~np.isnan(losses))), "worst": list(rows)}
    text = base64.b64encode(losses.astype("<f4", copy=False).data).decode()
    return {LOSSES_ENTRY: text, SUMMARY_ENTRY: summary}


def hardest_examples(reader: RunReader, count: int) -> HardestExamples:
    import numpy as np

    if (text := reader.entry(LOSSES_ENTRY)) is None:
        raise MissingKeyError(
            "The run has no losses of single examples. Train with extensions=[ExampleMonitor()], "
            "which writes them when an epoch or the run ends."
        )
    return _worst(np.frombuffer(base64.b64decode(text), "<f4"), count)


def _worst(losses: "NDArray[Any]", count: int) -> HardestExamples:
    """Of equal losses, the lower index comes first."""
    import numpy as np

    is_chosen = ~np.isnan(losses)
    if 0 < count < np.count_nonzero(is_chosen):
        is_chosen = losses >= -np.partition(-losses, count - 1)[count - 1]
    indices = np.flatnonzero(is_chosen).astype(np.int64, copy=False)
    indices = indices[np.argsort(-losses[indices], kind="stable")[:count]]
    return HardestExamples(indices, losses[indices])
