"""Bringing a step's numbers to the host without waiting for a GPU."""

import collections
import math
import numbers
import threading
from operator import methodcaller
from typing import Any

import torch
from torch import Tensor

from stoker._errors import InvalidTypeError
from stoker._media.base import Media
from stoker._utils.devices import to_floats
from stoker._utils.shards import local_part

Numbers = dict[str, float]
_has_ended = methodcaller("query")  # It asks a CUDA event, without waiting for it.


class Transfers:
    """Keeps steps in order until their numbers have arrived.

    From CUDA, each is copied in the background. Other accelerators cannot say when a copy has
    ended, so their numbers stay there until `take` reads many at once.
    """

    def __init__(self) -> None:
        self._thread = threading.get_ident()
        # Each has a label, its values, and the copies' events, or None if all values are numbers.
        self._waiting: collections.deque[tuple[Any, dict[str, Any], Any]] = collections.deque()

    def add(self, label: Any, values: dict[str, Any]) -> None:
        """It takes `values` over, and keeps neither their tensors nor their graphs."""
        events: list[Any] | None = None
        for key, value in values.items():
            if type(value) is float:
                continue
            if type(value) is Tensor and value.is_cpu and not value.ndim:
                number = value.item()
                values[key] = number if type(number) is float else _to_float(key, number)
            elif isinstance(value, Tensor):
                events = events or []
                values[key] = _start_copy(key, value, events)
            else:
                values[key] = _to_float(key, value)
        self._waiting.append((label, values, events))

    def take(self, *, wait: bool, any_thread: bool = False) -> list[tuple[Any, Numbers]]:
        """The oldest steps, as far as they have arrived. Only one thread may call it at a time.

        Other threads than training's leave accelerators alone: on MPS they would abort the
        process, and on CUDA a graph's capture. With `any_thread`, they take what CUDA has copied.
        """
        is_trainer, taken, tensors = threading.get_ident() == self._thread, [], []
        for _ in range(len(self._waiting)):
            label, values, events = self._waiting[0]
            if events is not None:
                own = [(values, key) for key, value in values.items() if isinstance(value, Tensor)]
                if not (is_trainer or (any_thread and all(values[k].is_cpu for _, k in own))):
                    break
                if wait and is_trainer:
                    for event in events:
                        event.synchronize()
                elif not all(map(_has_ended, events)):
                    break
                tensors += own
            self._waiting.popleft()
            taken.append((label, values))
        floats = to_floats([values[key] for values, key in tensors])
        for (values, key), number in zip(tensors, floats, strict=True):
            values[key] = number
        return taken


def _start_copy(key: str, value: Tensor, events: list[Any]) -> Tensor:
    if value.numel() != 1 or value.is_complex():
        raise _not_a_number(key, value)
    # Reading a sharded tensor as a whole would be a collective.
    own = local_part(value).detach()
    if not own.is_cuda:
        return own.reshape(()).clone()
    copy = own.reshape(()).to("cpu", non_blocking=True)
    events.append(torch.cuda.current_stream(own.device).record_event())
    return copy


def _to_float(key: str, value: Any) -> float:
    is_array = hasattr(value, "shape") and math.prod(value.shape) == 1
    number = value.item() if is_array else value
    if type(number) is float or isinstance(number, numbers.Real):
        return float(number)
    raise _not_a_number(key, value)


def _not_a_number(key: str, value: Any) -> InvalidTypeError:
    what, fix = f"a {type(value).__name__}", "Text and media go to run.record."
    if hasattr(value, "shape") and math.prod(value.shape) != 1:
        what, fix = f"of shape {tuple(value.shape)}", "Pass its mean."
    elif not isinstance(value, str | Media):
        fix = "Call it as run.step(loss, {'metric/accuracy': accuracy})."
    return InvalidTypeError(f"run.step takes single real numbers, but {key!r} is {what}. {fix}")
