"""Finding examples that occur where they should not."""

import collections
import itertools
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset

from stoker._probing.refusals import UncheckableError
from stoker._reachable.generators import private_generators
from stoker._run.findings import Finding
from stoker._utils import trees
from stoker.doctor._patient import TracedPatient, finding
from stoker.doctor._sampling import copy_loader, peek, reachable_indices, rewound, tensors_of

_MAX_EXAMPLES, _MAX_BATCHES = 200_000, 5_000
_MAX_DISCRETE_VALUES = 16
_MIN_LEAKED, _MIN_LEAKED_SHARE, _LEAKED_OVER_NATURAL = 5, 0.04, 1.25
_LOOKED_UP, _MIN_LOOKED_UP, _CONFIRMED = 2048, 50, 16
_KEY_VALUES, _MIN_TOKENS, _MIN_LEAKED_TEXTS = 16, 12, 0.3
_IN_NUMPY = (torch.float16, torch.float32, torch.float64, torch.uint8, torch.int32, torch.int64)
_MIN_REPEATS, _BATCHES_PER_REPEAT, _MIN_BATCH_SIZE = 2, 5, 4
_COPIES_PER_WORKER, _UNIQUE_SHARE, _AUGMENTED_EXAMPLES = 0.9, 0.8, 8


def validation_leak(patient: TracedPatient) -> Finding | None:
    """It reads a whole epoch of both."""
    if patient.valid is None or _is_one_graph(patient):
        return None
    train, valid = _scan_examples(patient.train), _scan_examples(patient.valid)
    # Inputs with few possible values repeat by nature, within the training data as well.
    repeated = sum(n for n in collections.Counter(train).values() if n > 1) / len(train)
    main = max(tensors_of(patient.batch), key=Tensor.numel)
    is_continuous = main.is_floating_point() and len(main.unique()) > _MAX_DISCRETE_VALUES
    natural = 0 if is_continuous else repeated
    shared, count = sum(map(set(train).__contains__, valid)), len(valid)
    if shared < _MIN_LEAKED or shared / count <= _MIN_LEAKED_SHARE + _LEAKED_OVER_NATURAL * natural:
        return shared_examples(patient)
    return _leak(f"{shared} of the {count} validation examples ({shared / count:.0%})")


def shared_examples(patient: TracedPatient) -> Finding | None:
    """It compares indices, or rows that the datasets hold, so no augmentation hides a copy."""
    if patient.valid is patient.train:
        return None  # Scoring the training loader itself is meant.
    if not (valid := _origin(patient.valid)) or not (train := _origin(patient.train)):
        return None
    if train[0] is valid[0]:
        shared = int(np.isin(valid[1], train[1]).sum())
        share, count = shared / len(valid[1]), len(valid[1])
        examples = f"{shared} of the {count} validation examples ({share:.0%})"
    else:
        shared, share = _equal_rows(*train, *valid)
        examples = f"About {share:.0%} of the validation examples"
    if shared < _MIN_LEAKED or share <= _MIN_LEAKED_SHARE:
        return None
    return _leak(examples)


def _leak(examples: str) -> Finding:
    return finding(
        "validation-leak",
        f"{examples} also occur in the training data, so the validation scores will be too "
        "optimistic.",
        "Split the data once, before any copying or augmentation, and remove duplicates first. "
        "Check which dataset the validation loader is given.",
    )


def _is_one_graph(patient: TracedPatient) -> bool:
    """Whether both splits have the same rows, and masks or indices say which of them count."""
    splits = patient.batch, peek(patient.valid, 1)
    pairs = list(zip(*map(tensors_of, splits), strict=False))
    if not pairs or not torch.equal(*max(pairs, key=lambda pair: pair[0].numel())):
        return False
    return any(not torch.equal(first, second) for first, second in pairs)


def _origin(loader: Any) -> tuple[Any, np.ndarray] | None:
    """The dataset under any `Subset`s, and the loader's indices in it."""
    indices = reachable_indices(loader)
    if indices is None or len(indices) < _MIN_LOOKED_UP:
        return None
    rows, dataset = _as_array(indices), loader.dataset
    while type(dataset) is Subset:
        rows, dataset = _as_array(dataset.indices)[rows], dataset.dataset
    return dataset, rows


def _as_array(indices: Any) -> np.ndarray:
    if type(indices) is range:
        return np.arange(indices.start, indices.stop, indices.step)
    return np.asarray(indices.cpu() if isinstance(indices, Tensor) else indices)


def _store(dataset: Any) -> Any:
    """The largest array that the dataset holds with one row for each example."""
    held = dataset.tensors if type(dataset) is TensorDataset else getattr(dataset, "__dict__", {})
    arrays = [
        x.detach().numpy() if type(x) is Tensor else x
        for x in (held.values() if isinstance(held, dict) else held)
        if (type(x) is Tensor and x.is_cpu and x.layout == torch.strided and x.dtype in _IN_NUMPY)
        or (type(x) is np.ndarray and x.dtype.kind in "fiu")
    ]
    arrays = [x for x in arrays if x.ndim > 1 and x.size and len(x) == len(dataset)]
    return max(arrays, key=np.size, default=None)


def _equal_rows(train: Any, seen: np.ndarray, valid: Any, held: np.ndarray) -> tuple[int, float]:
    """How many copies two samples share, and the share of all validation rows that this implies."""
    first, second = _store(train), _store(valid)
    if first is None or second is None or first.shape[1:] != second.shape[1:]:
        return 0, 0.0
    sample, held = (rows[:: 1 + (len(rows) - 1) // _LOOKED_UP] for rows in (seen, held))
    # A few values from the middle propose copies, as an image's border is often blank.
    size = first[0].size
    columns = np.unravel_index(np.arange(size // 2, size)[:_KEY_VALUES], first.shape[1:])
    keys = _keys(first, sample, columns), _keys(second, held, columns)
    _, here, there = np.intersect1d(*keys, return_indices=True)
    if len(here) < _MIN_LEAKED:
        return 0, 0.0
    pairs = zip(sample[here], held[there], strict=True)
    copies = [row for one, other in pairs if np.array_equal(row := first[one], second[other])]
    if len(np.unique(copies[:_CONFIRMED])) <= _MAX_DISCRETE_VALUES:
        return 0, 0.0  # Inputs with few possible values repeat by nature.
    share = min(1.0, len(copies) / len(held) * len(seen) / len(sample))
    if first.dtype.kind == "i":  # So do short texts, within the training data as well.
        natural = 1 - len(np.unique(keys[0])) / len(sample)
        if size < _MIN_TOKENS or share < _MIN_LEAKED_TEXTS + _LEAKED_OVER_NATURAL * natural:
            return 0, 0.0
    return len(copies), share


def _keys(store: np.ndarray, rows: np.ndarray, columns: tuple[np.ndarray, ...]) -> np.ndarray:
    return (store[(rows[:, None], *columns)] * np.sqrt(np.arange(len(columns[0])) + 2.0)).sum(1)


def duplicate_batches(patient: TracedPatient) -> Finding | None:
    data = patient.train
    workers = getattr(data, "num_workers", 0)
    batches = _scan(data)
    examples = list(itertools.chain(*batches))
    repeats = len(batches) - len({tuple(batch) for batch in batches})
    copies = len(examples) / len(set(examples))
    streams = workers > 1 and isinstance(data.dataset, IterableDataset)
    fix = "Make sure that the sampler or the dataset moves on from one batch to the next."
    if streams:
        fix = (
            "Each worker reads the whole stream: split it between the workers with "
            "`get_worker_info()`."
        )
    elif workers > 1:
        fix = "Use the global random number generators, which are seeded for each worker."
    total = len(batches)
    is_frequent = repeats >= max(_MIN_REPEATS, total / _BATCHES_PER_REPEAT)
    if is_frequent and len(batches[0]) >= _MIN_BATCH_SIZE:
        message = f"{repeats} of {total} batches in one epoch repeat an earlier batch exactly."
    elif streams and copies > _COPIES_PER_WORKER * workers and _is_unique_without_workers(data):
        message = f"Each example comes {copies:.1f} times in one epoch, with {workers} workers."
    elif workers > 1 and _workers_draw_alike(data):
        message = (
            f"The dataset draws from a random generator of its own, and each of the {workers} "
            "workers gets a copy in the same state, so they repeat each other's augmentation."
        )
    else:
        return None
    return finding("duplicate-batches", message, fix)


def _is_unique_without_workers(data: Any) -> bool:
    examples = _scan_examples(copy_loader(data, workers=False))
    return len(set(examples)) > _UNIQUE_SHARE * len(examples)


def _workers_draw_alike(loader: Any) -> bool:
    """Whether the same examples differ when read twice, but not when two workers read them."""
    dataset, collate = loader.dataset, loader.collate_fn
    # Stoker seeds the global generators for each batch, so only private ones can be at fault.
    if isinstance(dataset, IterableDataset) or not private_generators(dataset, collate):
        return False
    with rewound(loader):
        dataset, collate = loader.dataset, loader.collate_fn  # They may have stand-ins now.
        indices = list(range(min(_AUGMENTED_EXAMPLES, len(dataset))))
        twice = {"batch_sampler": [indices, indices], "collate_fn": collate}
        options = ("worker_init_fn", "multiprocessing_context")
        workers = {name: getattr(loader, name) for name in options}
        if len(set(map(trees.fingerprint, DataLoader(dataset, **twice)))) == 1:
            return False
        apart = DataLoader(dataset, num_workers=2, **twice, **workers)
        return len(set(map(trees.fingerprint, apart))) == 1


def _scan_examples(data: Any) -> list[int]:
    return list(itertools.chain(*_scan(data)))


def _scan(data: Any) -> list[list[int]]:
    """A hash of each example's input, by batch."""
    batches, examples = [], 0
    with rewound(data):
        for batch in itertools.islice(copy_loader(data, workers=True), _MAX_BATCHES):
            batches.append(_hashes(batch))
            if (examples := examples + len(batches[-1])) >= _MAX_EXAMPLES:
                break
    if not examples:
        raise UncheckableError("the batches hold no tensor to compare.")
    return batches


def _hashes(batch: Any) -> list[int]:
    count = trees.count_examples(batch)
    tensors = [x for x in tensors_of(batch) if len(x) == count]
    if not tensors:
        return []
    rows = max(tensors, key=Tensor.numel).detach().cpu().reshape(count, -1)
    raw = rows.contiguous().view(torch.uint8).numpy()
    return [hash(row.tobytes().rstrip(b"\0")) for row in raw]  # Padding differs by batch.
