"""What the callbacks share: their arguments, their run, and the names of a library's metrics."""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from stoker._loop.dispatcher import checked_extensions
from stoker._parallel import ranks
from stoker._watch.run import WatchedRun, watch
from stoker.extensions import Doctor, TrainingExtension

_STAGE = "(train|training|val|valid|validation|eval)"
_STAGE_IN_NAME = re.compile(f"^{_STAGE}[_/.-]|[_/.-]{_STAGE}$")


class WatchingCallback:
    """Opens one `watch` for each training run of a library's trainer."""

    def __init__(
        self,
        run_dir: str | os.PathLike[str] | None = None,
        *,
        config: Any = None,
        doctor: bool = True,
        extensions: Iterable[TrainingExtension] = (),
        quiet: bool = False,
    ) -> None:
        self._extensions = checked_extensions(extensions)
        self._options = {"run_dir": run_dir, "config": config, "doctor": doctor, "quiet": quiet}
        self.run: WatchedRun | None = None
        self._open: WatchedRun | None = None

    def _enter(self, model: Any, optimizer: Any, settings: Any, **options: Any) -> None:
        options = self._options | options
        if options["config"] is None:
            options["config"] = settings
        run = watch(model, optimizer, extensions=self._extensions, **options)
        self.run = self._open = run.__enter__()

    def _leave(self, error: BaseException | None = None) -> None:
        run, self._open = self._open, None
        if run:
            run.__exit__(error and type(error), error, None)

    def _should_stop(self, on_any_rank: Callable[[bool], bool]) -> bool:
        """All ranks must stop together, which costs a collective only if an extension decides."""
        if self._open is None:
            return False
        if ranks.world_size() == 1:
            return self._open.should_stop
        deciders = (each for each in self._extensions if not isinstance(each, Doctor))
        may_stop = any(each.stage == "decide" for each in deciders)
        return may_stop and on_any_rank(self._open.should_stop)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"run": None, "_open": None}


def as_scores(metrics: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """By Stoker's keys: `val_loss` is `loss`, `kl_loss` is `loss/kl_loss`, `acc` `metric/acc`."""
    scores: dict[str, Any] = {}
    for name, value in metrics.items():
        key = prefix + _key(_STAGE_IN_NAME.sub("", name) or name)
        scores[f"{prefix}metric/{name}" if key in scores else key] = value
    return scores


def _key(name: str) -> str:
    if name == "loss" or name.startswith(("loss/", "metric/")):
        return name
    return f"loss/{name}" if "loss" in re.split("[_/.-]", name) else f"metric/{name}"
