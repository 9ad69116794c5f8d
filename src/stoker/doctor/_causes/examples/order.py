"""Data that comes in blocks of one kind, whatever its labels are."""

import itertools
import random
from typing import Any

import torch

from stoker._data.source import count_batches
from stoker._run.findings import Finding
from stoker._utils import trees
from stoker.doctor._causes import passes
from stoker.doctor._causes.examples.predictability import predictability
from stoker.doctor._causes.roles import Roles
from stoker.doctor._evidence import READ, Evidence
from stoker.doctor._forks import can_fork
from stoker.doctor._patient import TracedPatient, finding
from stoker.doctor._sampling import (
    can_peek_in_use,
    is_shuffled,
    reachable_indices,
    reading,
    tensors_of,
)

_MIN_BATCHES, _SCORED, _TRIAL_STEPS, _PROBED_BATCHES, _PROBED_ROWS = 20, 8, 24, 16, 16
_RISE_OF_LOSS, _GAIN_OF_LOSS, _SHARE_OF_FALL = 0.15, 0.08, 0.05


def forgetting(patient: TracedPatient, evidence: Evidence) -> str | None:
    """The loss jumps at each new block, and an example tells where in the epoch it stands."""
    data, means = patient.train, evidence.curve.means
    if is_shuffled(data) or not can_peek_in_use(data) or not can_fork(patient):
        return None
    if (count_batches(data) or 0) < _MIN_BATCHES:
        return None
    if not any(_exceeds(evidence, b, a, _RISE_OF_LOSS) for a, b in itertools.pairwise(means)):
        return None
    placed = [
        [x[:_PROBED_ROWS] for x in (torch.full((len(tensors[0]),), float(place)), *tensors)]
        for place, batch in enumerate(evidence.batches(patient, _PROBED_BATCHES))
        if (tensors := tensors_of(batch))
    ]
    found = predictability(Roles(1, 0, 0), placed)
    if not found or not found.is_clear:
        return None
    return "the loss jumps, and the data is not in a random order"


def _exceeds(evidence: Evidence, loss: float, other: float, share: float) -> bool:
    fall = (evidence.curve.start or 0) - other
    return loss - other > max(share * abs(other), _SHARE_OF_FALL * fall)


def unshuffled_data(patient: TracedPatient, evidence: Evidence) -> Finding | None:
    batches = list(evidence.batches(patient, _TRIAL_STEPS + _SCORED))
    scored = batches[1::4]
    mixed = [batch for place, batch in enumerate(batches) if place % 4 != 1]
    random.Random(0).shuffle(mixed)
    evidence.budget.spend(len(mixed) * READ)
    ordered = _latest(patient.train, evidence.step, len(mixed), trees.count_examples(batches[0]))
    plain, shuffled = (
        passes.loss_after_training(patient, evidence, each, scored) for each in (ordered, mixed)
    )
    if not _exceeds(evidence, plain, shuffled, _GAIN_OF_LOSS):
        return None
    return finding(
        "unshuffled-data",
        "The training data comes in blocks that differ, and the model forgets one as it learns the "
        f"next. After {len(mixed)} more steps its loss over the whole epoch is {plain:.3g} with "
        f"batches in the data's order, and {shuffled:.3g} with batches from all over it.",
        "Pass `shuffle=True` to the DataLoader, or mix the sources beforehand.",
    )


def _latest(data: Any, step: int, count: int, rows: int) -> list[Any]:
    """The batches that led up to this step."""
    length = count_batches(data) or 1
    places = [place % length for place in range(step - count, step)]
    if (indices := reachable_indices(data)) is None:
        return [data[place] for place in places]
    size = data.batch_sampler.batch_size
    starts = [max(0, min(place * size, len(indices) - rows)) for place in places]
    with reading(data) as read:
        return [trees.clone(read(indices[start : start + rows])) for start in starts]
