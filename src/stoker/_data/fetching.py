"""Making a map-style loader's batch from its indices, in this process."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Subset, TensorDataset, default_collate

from stoker._compat.loaders import fetch_batch, pin_batch
from stoker._data.collating import fetch_checked


def plain_fetcher(
    loader: DataLoader[Any], *, checks: bool = False, lazily: bool = False
) -> Callable[[Any], Any]:
    """If it `checks` the `collate_fn`, it gives the pairs of `fetch_checked`."""
    if checks:
        return functools.partial(fetch_checked, loader.dataset, loader.collate_fn, lazily)
    collates = loader.batch_sampler is not None
    return functools.partial(fetch_batch, loader.dataset, loader.collate_fn, collates)


def fetcher(loader: DataLoader[Any], **checking: bool) -> Callable[[Any], Any]:
    fetch = in_memory_fetcher(loader) or plain_fetcher(loader, **checking)
    if loader.pin_memory and torch.cuda.is_available():
        return lambda indices: pin_batch(fetch(indices))
    return fetch


def in_memory_fetcher(loader: DataLoader[Any]) -> Callable[[Any], Any] | None:
    """One `index_select` a tensor, where that gives the very batch that collating would."""
    dataset, subsets = loader.dataset, []
    while type(dataset) is Subset:
        subsets.append(dataset.indices)
        dataset = dataset.dataset
    if (
        type(dataset) is not TensorDataset
        or loader.collate_fn is not default_collate
        or loader.batch_sampler is None
        or not all(map(_is_ordinary, dataset.tensors))
    ):
        return None
    lookups = [np.asarray(s.cpu() if isinstance(s, torch.Tensor) else s) for s in subsets]
    plain = plain_fetcher(loader)

    def fetch(indices: Any) -> Any:
        try:
            rows = np.array(indices)
            if rows.ndim == 1 and rows.dtype == np.int64:
                for lookup in lookups:
                    rows = lookup[rows]
                index = torch.from_numpy(rows)
                return [
                    tensor.index_select(0, index if tensor.is_cpu else _to_device_of(tensor, index))
                    for tensor in dataset.tensors
                ]
        except (IndexError, RuntimeError, TypeError, ValueError):
            pass  # The plain fetcher handles unusual indices, or explains what is wrong.
        return plain(indices)

    return fetch


def _to_device_of(tensor: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
    rows = index.numpy()
    if rows.min() < 0 or rows.max() >= len(tensor):
        raise IndexError  # On a GPU, a bad index is a device-side assert, which is fatal.
    return index.to(tensor.device, non_blocking=tensor.is_cuda)


def _is_ordinary(tensor: Any) -> bool:
    if type(tensor) is not torch.Tensor or tensor.layout != torch.strided or tensor.requires_grad:
        return False
    return tensor.ndim <= 4 or tensor.is_contiguous()
