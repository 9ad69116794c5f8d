"""Copies of the run for Weights & Biases and MLflow."""

import hashlib
import importlib.util
import os
import pickle
import secrets
import shutil
import sys
import tempfile
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, cast

from stoker._errors import (
    InvalidTypeError,
    InvalidValueError,
    import_extra,
    require_count,
    to_number,
    warn,
)
from stoker._log.history import reader_of
from stoker._loop.extension import TrainingExtension
from stoker._resume.policy import ORIGIN
from stoker._run.reader import RunReader
from stoker._run.writer import LiveReader
from stoker._text import printable
from stoker._trackers.client import RunInfo
from stoker._trackers.forwarder import Destination, Forwarder

_LEDGERS_FOLDER = "trackers"


class Tracker(TrainingExtension):
    """Tells a `Forwarder` how far the run is, and gives its warnings.

    It has no state in the checkpoint: what a tracker has been sent must outlast going back to one.
    """

    stage = "show"
    main_process_only = True
    uses_rng = per_process_state = _logs_custom_keys = False

    _client: ClassVar[str]
    _module: ClassVar[str]  # It is part of the package that the extra of the same name brings.
    _how_to_catch_up: ClassVar[str] = ""

    def __init__(self, options: dict[str, Any], every_n_batches: int, timeout: float) -> None:
        super().__init__()
        package = self._module.partition(".")[0]
        # An import would take seconds. A folder `wandb` of logs looks like a package, but has no
        # origin.
        if not getattr(importlib.util.find_spec(package), "origin", None):
            import_extra(self._module, package, f"The {type(self).__name__} extension")
        try:
            pickle.dumps(options)
        except Exception as error:
            raise InvalidTypeError(
                f"{self.name}'s client runs in another process, so its options must be plain "
                f"values, such as text, lists and dicts: {error}"
            ) from error
        self._timeout = to_number("timeout", timeout)
        if not 0 <= self._timeout <= 86_400:
            raise InvalidValueError(
                f"timeout must be in seconds, from 0 to a day, not {timeout!r}."
            )
        every = require_count("every_n_batches", every_n_batches)
        self._destination = Destination(self._client, options, every)
        self._forwarder: Forwarder | None = None
        self._is_behind = self._has_told_of_refusal = False
        self._on_attach()

    def _on_attach(self) -> None:
        # These serve a log in memory, from one call of `run()` to the next.
        self._spare_id = secrets.token_hex(8)
        self._scratch: Path | None = None

    def on_resumption(self) -> None:
        if self._forwarder:
            self._forwarder.go_back(self.main_loop.progress.step)
        else:
            self._begin()

    def before_epoch(self) -> None:
        self._begin()

    def after_training(self) -> None:
        self._begin()

    def on_row(self, step: int, row: dict[str, Any]) -> None:
        if not (forwarder := self._forwarder):
            return
        forwarder.last_step = step
        problem, was_behind = forwarder.problem(), self._is_behind
        self._is_behind = bool(problem)
        if problem and not was_behind:
            warn(
                f"{self.name} cannot reach its tracker: {printable(problem).rstrip('.')}. Training "
                "continues, and Stoker keeps trying to send all that is missing."
            )
        self._report_refusal(forwarder)

    def close(self) -> None:
        forwarder, self._forwarder = self._forwarder, None
        if not forwarder:
            return
        loop = self.main_loop
        if problem := forwarder.close(loop.status["state"], loop.progress.step, self._timeout):
            fix = "The run's history has everything; a resume, also of a finished run, sends it."
            warn(
                f"{self.name}'s tracker may lack part of this run: "
                f"{printable(problem).rstrip('.')}. "
                f"{fix if loop.log.run_dir else 'The log has everything.'}{self._how_to_catch_up}"
            )
        self._report_refusal(forwarder)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_forwarder": None, "_scratch": None}

    def _begin(self) -> None:
        """Not in `before_training`: the folder may yet refuse the run, and has no start so far."""
        if self._forwarder:
            return
        log, step = self.main_loop.log, self.main_loop.progress.step
        folder = log.run_dir / _LEDGERS_FOLDER if log.run_dir else self._scratch_folder()
        self._is_behind = self._has_told_of_refusal = False
        reader = cast(LiveReader, reader_of(log)).flushed()
        self._forwarder = Forwarder(self._destination, self._describe(reader), reader, folder, step)

    def _scratch_folder(self) -> Path:
        if not self._scratch:
            self._scratch = Path(tempfile.mkdtemp(prefix="stoker-"))
            weakref.finalize(self, shutil.rmtree, self._scratch, ignore_errors=True)
        return self._scratch

    def _describe(self, reader: RunReader) -> RunInfo:
        """The time of a run's first start tells it from others. A fork also has its parent's."""
        origin, starts = reader.entry(ORIGIN), reader.starts()
        own = [start for start in starts if not origin or start["step"] >= origin["step"]]
        first = own and hashlib.sha256(repr(own[0]["time"]).encode()).hexdigest()[:16]
        return RunInfo(
            id=first or self._spare_id,
            name=reader.run_dir.name if reader.run_dir else None,
            config=reader.config(),
            origin=origin,
            script=getattr(sys.modules.get("__main__"), "__file__", None),
            commit=own[-1].get("git_commit") if own else None,
        )

    def _report_refusal(self, forwarder: Forwarder) -> None:
        if forwarder.refusal and not self._has_told_of_refusal:
            self._has_told_of_refusal = True
            warn(
                f"{self.name} could not send {printable(forwarder.refusal)}. It leaves out such "
                "values without another warning, and sends the rest."
            )


class WandB(Tracker):
    """Sends the config, the log, media and findings to Weights & Biases.

    A resume continues the same W&B run. If W&B is down, training continues with a warning. This
    extension needs the `wandb` extra.

    Args:
        project: The W&B project. By default it comes from W&B's own settings.
        every_n_batches: Send the numbers under `batch/` only once per this many steps.
        timeout: How many seconds to wait for W&B at the end of the run.
        **options: Arguments for `wandb.init`, such as `entity`, `name`, `group`, `tags` and `mode`.
    """

    _client = "stoker._trackers.wandb_client:WandBClient"
    _module = "wandb.sdk"
    _how_to_catch_up = " `wandb sync` uploads what W&B's client had already taken."

    def __init__(
        self,
        project: str | None = None,
        *,
        every_n_batches: int = 1,
        timeout: float = 20,
        **options: Any,
    ) -> None:
        super().__init__(options | {"project": project}, every_n_batches, timeout)


class MLflow(Tracker):
    """Sends the config, the log, media and findings to MLflow.

    A resume continues the same MLflow run. If MLflow is down, training continues with a warning.
    This extension needs the `mlflow` extra.

    Args:
        experiment: The name of the experiment. It is created if it does not exist.
        tracking_uri: The tracking server or store. By default it comes from `MLFLOW_TRACKING_URI`
            or `mlflow.set_tracking_uri`.
        run_name: The name of the MLflow run, by default that of the run folder.
        tags: Tags for the MLflow run.
        every_n_batches: Send the numbers under `batch/` only once per this many steps.
        timeout: How many seconds to wait for MLflow at the end of the run.
    """

    _client = "stoker._trackers.mlflow_client:MLflowClient"
    _module = "mlflow.tracking"

    def __init__(
        self,
        experiment: str | None = None,
        *,
        tracking_uri: str | os.PathLike[str] | None = None,
        run_name: str | None = None,
        tags: Mapping[str, Any] | None = None,
        every_n_batches: int = 1,
        timeout: float = 20,
    ) -> None:
        if not isinstance(tags, Mapping | None):
            raise InvalidTypeError(
                f"MLflow's tags must be a dict, such as {{'team': 'a'}}, not {tags!r}."
            )
        if isinstance(tracking_uri, os.PathLike):
            tracking_uri = Path(tracking_uri).absolute().as_uri()
        options = {"experiment": experiment, "tracking_uri": tracking_uri, "run_name": run_name}
        super().__init__(options | {"tags": dict(tags or {})}, every_n_batches, timeout)
