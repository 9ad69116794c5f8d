"""A diagnostic that is worked out later, for many steps at once.

Between two steps the processor's caches are cold, and each kind of small tensor operation costs
about 10 µs; on a GPU each is a launch. Copying a few inputs is cheaper than reducing them.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from stoker._diagnostics.diagnostic import Diagnostic, Mean
from stoker._utils.devices import widest_float

# A report holds means by (group, name), and the one count that they are all over.
Report = tuple[dict[tuple[str, str], Tensor], Tensor]


class Deferred(Diagnostic):
    """Acts as the `Diagnostic` of `report(*inputs)`, which runs when something reads it.

    Args:
        report: also takes the inputs of many steps, stacked along a new first dimension.
        inputs: small tensors that nothing else refers to.
        weigher: the evaluator, if its `weight(batch)` is the report's count.
    """

    def __init__(
        self, report: Callable[..., Report], inputs: tuple[Tensor, ...], weigher: Any = None
    ) -> None:
        self.report, self.inputs, self.weigher = report, inputs, weigher

    @functools.cached_property
    def _groups(self) -> Any:  # type: ignore[override]
        return dict(from_report(self.report(*self.inputs)))

    def __reduce__(self) -> tuple[Any, ...]:
        return Diagnostic, super().__reduce__()[1]


class OnHost(Diagnostic):
    """A step's means, which are Python numbers already.

    Attributes:
        numbers: for `loss` and for each `group/name`, the mean and its weight.
    """

    def __init__(self, numbers: dict[str, tuple[float, float]]) -> None:
        self.numbers, self._groups = numbers, {}


def is_unread(diagnostic: Diagnostic) -> bool:
    return "_groups" not in diagnostic.__dict__


def from_report(report: Report) -> Diagnostic:
    diagnostic, (values, count) = Diagnostic(), report
    for (group, name), value in values.items():
        diagnostic.setdefault(group)[name] = Mean(value, count)
    return diagnostic


def work_out(waiting: Sequence[Deferred]) -> list[tuple[list[str], list[float]]]:
    """Each diagnostic's keys, and its values followed by its count, in one transfer to the host."""
    alike: dict[Any, list[int]] = {}
    for index, deferred in enumerate(waiting):
        form = (deferred.report, *[(t.shape, t.dtype, t.device) for t in deferred.inputs])
        alike.setdefault(form, []).append(index)
    keys, tables = [], []
    for (report, *_), indices in alike.items():
        columns = zip(*[waiting[index].inputs for index in indices], strict=True)
        values, count = report(*map(torch.stack, columns))
        keys.append([f"{group}/{name}" for group, name in values])
        wide = [column.to(widest_float(column)) for column in (*values.values(), count)]
        tables.append(torch.stack(wide, 1).flatten())
    floats = torch.cat([table.to(tables[0]) for table in tables]).tolist() if tables else []
    results: list[Any] = [None] * len(waiting)
    start = 0
    for names, indices in zip(keys, alike.values(), strict=True):
        width = len(names) + 1
        for index in indices:
            results[index] = names, floats[start : start + width]
            start += width
    return results
