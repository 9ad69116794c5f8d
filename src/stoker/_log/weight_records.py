"""Statistics of each layer's weight and bias, one record for each epoch and layer."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

from stoker._compat import COMPILED_CHILD
from stoker._errors import InvalidTypeError, MissingKeyError, require_count
from stoker._log.history import History, reader_of
from stoker._log.records import Record
from stoker._reports.weight_statistics import statistics
from stoker._text import format_number, printable

if TYPE_CHECKING:
    from torch import nn

_STATISTICS = ("min", "mean", "median", "std", "max")
_ROLES = ("weight", "bias")


@dataclass(frozen=True)
class WeightRecord(Record):
    """Statistics of a layer's weight and bias after an epoch.

    A missing weight or bias has size 0, and `None` for its statistics. Parameters whose names
    differ only in the word "weight" or "bias" form one layer: `rnn.weight_ih` and `rnn.bias_ih` are
    the layer `rnn.ih`. Any other parameter is the weight of a layer with its own name.
    """

    layer: str
    weight_size: int = 0
    weight_min: float | None = None
    weight_mean: float | None = None
    weight_median: float | None = None
    weight_std: float | None = None
    weight_max: float | None = None
    bias_size: int = 0
    bias_min: float | None = None
    bias_mean: float | None = None
    bias_median: float | None = None
    bias_std: float | None = None
    bias_max: float | None = None

    @classmethod
    def from_model(cls, model: "nn.Module", epoch: int) -> list[Self]:
        """Return one record per layer, from the model's current weights.

        Args:
            model: The module. Lazy layers that have not run yet are left out.
            epoch: The epoch to put in the records.
        """
        if isinstance(model, type) or not hasattr(model, "named_parameters"):
            raise InvalidTypeError(f"from_model needs an nn.Module, not a {type(model).__name__}.")
        epoch = require_count("epoch", epoch, least=0)
        measured = {
            name.replace(f"{COMPILED_CHILD}.", ""): statistics(parameter)
            for name, parameter in model.named_parameters()
            if not hasattr(parameter, "materialize")  # Only lazy parameters have this method.
        }
        return cls._by_layer(epoch, measured)

    @classmethod
    def from_log(cls, log: History, *, valid: str = "valid") -> list[Self]:
        """Return one record per layer and finished epoch in which a `WeightMonitor` fired.

        Args:
            log: What `fit` or `open_run` returns.
            valid: Not used.
        """
        reader = reader_of(log)
        epochs = reader.epoch_ends()
        sizes = (re.fullmatch("weights/(.*)/size", key, re.DOTALL) for key in reader.number_keys())
        names = [match[1] for match in sizes if match]
        if epochs and not names:
            raise MissingKeyError(
                "The log has no weights/* keys. Train with extensions=[WeightMonitor()], "
                "or use WeightRecord.from_model(model, epoch)."
            )
        stats = ("size", *_STATISTICS)
        keys = [f"weights/{name}/{stat}" for name in names for stat in stats]
        logged = reader.last_in_each_epoch(keys)
        records = []
        for epoch in epochs:
            measured = {
                name: {stat: logged.get((f"weights/{name}/{stat}", epoch)) for stat in stats}
                for name in names
                if (f"weights/{name}/size", epoch) in logged
            }
            records += cls._by_layer(epoch, measured)
        return records

    @property
    def report(self) -> str:
        """A heading, one line for the weight and one for the bias."""
        lines = [f"epoch {self.epoch}  layer {printable(self.layer) or '(model)'}"]
        for role in _ROLES:
            if size := getattr(self, f"{role}_size"):
                values = {stat: getattr(self, f"{role}_{stat}") for stat in _STATISTICS}
                cells = [f"{k} {format_number(v):>9}" for k, v in values.items() if v is not None]
                lines.append("  ".join([f"  {role:6}", *cells, f"size {size:,}"]))
        return "\n".join(lines)

    @classmethod
    def _by_layer(cls, epoch: int, measured: Mapping[str, Mapping[str, Any]]) -> list[Self]:
        layers: dict[str, dict[str, Any]] = {}
        for name, stats in measured.items():
            layer, role = _layer_and_role(name)
            if layer != name and (layer in measured or f"{role}_size" in layers.get(layer, ())):
                layer = name  # The short name belongs to another parameter.
            values = {f"{role}_{stat}": stats[stat] for stat in _STATISTICS}
            layers.setdefault(layer, {}).update(values, **{f"{role}_size": int(stats["size"])})
        return [cls(epoch, layer, **values) for layer, values in layers.items()]


def _layer_and_role(parameter: str) -> tuple[str, str]:
    module, _, leaf = parameter.rpartition(".")
    if not (match := re.fullmatch(r"(?:(.+)_)?(weight|bias)(?:_(.+))?", leaf)):
        return parameter, "weight"
    before, role, after = match.groups()
    return ".".join(filter(None, (module, "_".join(filter(None, (before, after)))))), role
