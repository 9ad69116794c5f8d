"""Weights & Biases."""

import os
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

import wandb

from stoker._media.base import Media
from stoker._run.findings import SEVERITIES
from stoker._run.matrices import with_matrices
from stoker._trackers.client import Client, Rows, RunInfo
from stoker.media import Audio, Histogram, Image, Matrix, Table

_AXIS = "global_step"
_EXIT_CODES = {"finished": 0, "interrupted": 255}


class WandBClient(Client):
    def open(self, run: RunInfo, options: dict[str, Any]) -> str:
        os.environ.pop("WANDB_SERVICE", None)  # A run of the script's own has this service.
        settings = options.pop("settings", None) or {}
        if not isinstance(settings, dict):
            settings = settings.model_dump(include=settings.model_fields_set)
        # W&B would otherwise describe this process, and not the one that trains.
        own = {"console": "off", "program": run.script, "x_stats_pid": os.getppid()}
        name, run_id = os.getenv("WANDB_NAME", run.name), os.getenv("WANDB_RUN_ID", run.id)
        defaults = {"id": run_id, "name": name, "resume": "allow"}
        config = run.config | dict(options.pop("config", None) or {})
        self._run = wandb.init(**defaults | options, config=config, settings=own | settings)
        self._run.define_metric(_AXIS, hidden=True)
        self._run.define_metric("*", step_metric=_AXIS)
        if run.origin:
            self._run.summary["forked_from"] = run.origin
        self._next_step = self._run.step
        return f"wandb {self._run.disabled} {self._run.project}/{self._run.id}"

    def lacks_from(self) -> int | None:
        """W&B's client uploads in the background, so a kill of it loses rows that it had taken."""
        return self._next_step if self._run.settings.mode == "online" else None

    def log(self, rows: Rows) -> None:
        with tempfile.TemporaryDirectory() as folder:  # W&B copies a file when it is logged.
            for step, row in rows:
                # W&B drops a row whose own step is not new, so the charts go by another axis.
                own_step, values = max(step, self._next_step), with_matrices(row)
                for index, key in enumerate([k for k, x in values.items() if isinstance(x, Media)]):
                    with self.optional(repr(key)):
                        media = _converted(values.pop(key), f"{folder}/{step}-{index}")
                        self._run.log({key: media, _AXIS: step}, step=own_step, commit=False)
                self._run.log(values | {_AXIS: step}, step=own_step, commit=True)
                self._next_step = own_step + 1

    def set_findings(self, findings: list[dict[str, Any]]) -> None:
        counts = Counter(finding["severity"] for finding in findings)
        summary: dict[str, Any] = {f"findings/{name}s": counts[name] for name in SEVERITIES}
        self._run.summary.update(summary | {"findings/all": findings})

    def close(self, state: str) -> None:
        self._run.finish(exit_code=_EXIT_CODES.get(state, 1))


def _converted(value: Any, stem: str) -> Any:
    if isinstance(value, Histogram):
        return wandb.Histogram(np_histogram=(value.data, value.edges))
    if isinstance(value, Matrix):
        rows = [[name, *row] for name, row in zip(value.labels, value.data.tolist(), strict=True)]
        return wandb.Table(["row", *value.column_labels], rows)
    if isinstance(value, Table):
        return wandb.Table(value.columns, value.data.tolist(), allow_mixed_types=True)
    kind, suffix = {Image: (wandb.Image, ".png"), Audio: (wandb.Audio, ".wav")}[type(value)]
    (file := Path(stem + suffix)).write_bytes(value.to_bytes())
    return kind(str(file), caption=value.caption or None)
