"""Statistics of each parameter."""

from typing import Any

from stoker._parallel import ranks
from stoker._reports.weight_statistics import statistics
from stoker._utils.shards import whole
from stoker.extensions._monitoring import Monitor


class WeightMonitor(Monitor):
    """Logs statistics of each parameter, by default once per epoch.

    The keys are `weights/<parameter>/{min,mean,median,std,max,nonfinite,size}`. The first five
    leave out NaN and inf. If the run has a `TensorBoard` extension, that also gets histograms.

    Args:
        histograms: If true, also log `weights/<parameter>/histogram`, which the viewer draws over
            time.
        name: The extension's name, by default that of its class.
        **triggers: When to fire, as described under `SimpleExtension`.
    """

    _logs_custom_keys = False

    def __init__(
        self, *, histograms: bool = False, name: str | None = None, **triggers: Any
    ) -> None:
        super().__init__(name=name, **triggers)
        self._logs_histograms = histograms

    def do(self, which_callback: str, *args: Any) -> None:
        row = self.main_loop.log.current_row
        for name, parameter in self._parameters().items():
            parameter = whole(parameter)
            if not ranks.is_main():
                continue
            with self._harmless():
                row.update({f"weights/{name}/{k}": v for k, v in statistics(parameter).items()})
                row.update(self._draw([(f"weights/{name}", parameter.detach().to_dense())]))
