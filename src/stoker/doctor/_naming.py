"""Naming a step's examples in a finding."""

from collections.abc import Sequence

from stoker._data.examples import Indices, UnknownExamplesError
from stoker._loop.step_examples import StepExamples

_LISTED = 10


def first_few(items: Sequence[object]) -> str:
    more = f" and {len(items) - _LISTED} more" if len(items) > _LISTED else ""
    return ", ".join(map(str, items[:_LISTED])) + more


def name_rows(
    examples: StepExamples, rows: Sequence[int], size: int | None
) -> tuple[str, Indices | None]:
    """A sentence with the dataset's indices of some of `size` rows, or why they are not known.

    Without `rows`, it gives those of the whole batch. They are also the second result.
    """
    try:
        dataset = f"the dataset ({type(examples.origin().dataset).__name__})"
        indices = examples.indices(size)
    except UnknownExamplesError as error:
        return f"The indices in the dataset are not known. {error}", None
    if not rows:
        return f"The batch has the indices {first_few(indices.tolist())} of {dataset}.", indices
    subject = "This is index" if len(rows) == 1 else "These are the indices"
    return f"{subject} {first_few(indices[list(rows)].tolist())} of {dataset}.", indices
