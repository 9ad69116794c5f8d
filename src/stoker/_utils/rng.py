"""The global random generators of Python, NumPy and torch: seeding, saving and restoring them."""

import functools
import hashlib
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stoker._compat.tensors import mps_generator
from stoker._errors import require_count
from stoker._utils.devices import CPU

RandomState = dict[str, Any]
EXTRA = "extra:"  # The names of generators other than the global ones start with this.


def seed_everything(seed: int) -> int:
    """Seed the global random number generators of Python, NumPy and torch, and return `seed`.

    This seeds torch's generators on every device.
    """
    seed = require_count("seed", seed, least=0)
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)
    return seed


def derive_seed(*parts: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=7).digest())


def reseed(seed: int) -> None:
    """`seed_everything` for the hot path: it leaves alone the devices that are not in use."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    for generator in _torch_generators().values():
        generator.manual_seed(seed)


def _torch_generators() -> dict[str, Any]:
    generators = {"torch": torch.default_generator}
    kind, module = _accelerator()
    if kind == "mps":
        if (mps := mps_generator()) is not None:
            generators[kind] = mps
    elif module and module.is_initialized():
        generators |= {f"{kind}:{i}": gen for i, gen in enumerate(module.default_generators)}
    return generators


@functools.cache
def _accelerator() -> tuple[str, Any]:
    """The kind that torch was built for, and its module if that lists generators as CUDA's does."""
    kind = (torch.accelerator.current_accelerator() or CPU).type
    module = torch.get_device_module(kind)
    return kind, module if hasattr(module, "default_generators") else None


def _numpy_state() -> Any:
    if type(np.random.get_bit_generator()) is not np.random.MT19937:  # type: ignore[attr-defined]
        return np.random.get_state(legacy=False)
    name, key, *rest = np.random.get_state()
    return (name, key.tolist(), *rest)  # type: ignore[attr-defined]


def torch_state() -> RandomState:
    """The cheap part of `capture`."""
    return {name: generator.get_state() for name, generator in _torch_generators().items()}


def capture(extra: Sequence[torch.Generator] = ()) -> RandomState:
    """The state of the global generators and of `extra` ones, such as a loader's."""
    state = {"python": random.getstate(), "numpy": _numpy_state(), **torch_state()}
    for index, generator in enumerate(extra):
        state[f"{EXTRA}{index}"] = generator.get_state()
    return state


def restore(state: RandomState, extra: Sequence[torch.Generator] = ()) -> None:
    """Set the generators that `state` names."""
    if "python" in state:
        random.setstate(state["python"])
    if "numpy" in state:
        np.random.set_state(state["numpy"])
    generators = _torch_generators() | {f"{EXTRA}{i}": gen for i, gen in enumerate(extra)}
    for name, generator in generators.items():
        if name in state:
            generator.set_state(state[name])


def is_same(first: Any, second: Any) -> bool:
    """Whether two states of one generator are equal."""
    if isinstance(first, Tensor):
        return isinstance(second, Tensor) and torch.equal(first, second)
    if isinstance(first, dict):
        return repr(first) == repr(second)
    return first is second or first == second


@contextmanager
def preserved(extra: Sequence[torch.Generator] = (), seed: int | None = None) -> Iterator[None]:
    """Leave the generators as they were found. With `seed`, the block draws from that seed."""
    state = capture(extra)
    try:
        if seed is not None:
            reseed(seed)
        yield
    finally:
        restore(state, extra)
