"""MLflow."""

import os
import re
import tempfile
import time
import zlib
from collections import Counter
from collections.abc import Iterable
from pathlib import Path, PurePosixPath
from typing import Any

import mlflow
from mlflow.entities import Metric, Param, RunTag

from stoker._reports.summary import setting_text
from stoker._run.findings import SEVERITIES
from stoker._run.matrices import with_matrices
from stoker._run.values import flatten, storable
from stoker._trackers.client import Client, Rows, RunInfo
from stoker.media import Audio, Image

_ID_TAG = "stoker.id"
_STATUSES = {"finished": "FINISHED", "interrupted": "KILLED"}
_LONGEST_NAME, _LONGEST_PARAM = 150, 6000


class MLflowClient(Client):
    def open(self, run: RunInfo, options: dict[str, Any]) -> str:
        # Stoker tries again by itself. MLflow's own tries would hide an outage for minutes.
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")
        if options["tracking_uri"]:
            mlflow.set_tracking_uri(options["tracking_uri"])
        self._client = client = mlflow.MlflowClient()
        experiment = os.environ.get("MLFLOW_EXPERIMENT_ID", "0")
        if name := options["experiment"] or os.environ.get("MLFLOW_EXPERIMENT_NAME"):
            experiment = mlflow.set_experiment(name).experiment_id
        found = client.search_runs([experiment], f"tags.`{_ID_TAG}` = '{run.id}'", max_results=1)
        name = options["run_name"] or run.name
        own = found[0] if found else client.create_run(experiment, None, {_ID_TAG: run.id}, name)
        self._id, self._metrics = own.info.run_id, _MetricNames(own.data.metrics)
        client.update_run(self._id, "RUNNING")

        tags = {"mlflow.source.name": run.script, "mlflow.source.git.commit": run.commit}
        if run.origin:
            tags["stoker.forked_from"] = "{run} at step {step}".format(**run.origin)
        params = []
        for key, value in flatten(run.config).items():
            key, text = _name(key), storable(setting_text(value))[:_LONGEST_PARAM]
            if key not in own.data.params:
                params.append(Param(key, text))
            elif own.data.params[key] != text:  # MLflow lets no parameter change.
                tags[f"stoker.changed.{key}"] = text
        listed = [
            RunTag(key, str(x)) for key, x in (tags | options["tags"]).items() if x is not None
        ]
        client.log_batch(self._id, params=params, tags=listed, synchronous=True)
        return f"mlflow {self._id}"

    def log(self, rows: Rows) -> None:
        now, metrics, others = int(time.time() * 1000), [], []
        for step, row in rows:
            for key, value in with_matrices(row).items():
                if isinstance(value, int | float):
                    metrics.append(Metric(self._metrics[key], float(value), now, step))
                else:
                    others.append((step, key, value))
        for step, key, value in others:
            with self.optional(repr(key)):
                self._log_files(step, _name(key), value)
        self._require_server()
        self._client.log_batch(self._id, metrics, synchronous=True)

    def set_findings(self, findings: list[dict[str, Any]]) -> None:
        counts = Counter(finding["severity"] for finding in findings)
        tags = [RunTag(f"findings/{name}s", str(counts[name])) for name in SEVERITIES]
        self._client.log_batch(self._id, tags=tags, synchronous=True)
        with self.optional("the findings"):
            self._client.log_dict(self._id, {"findings": findings}, "findings.json")
        self._require_server()

    def close(self, state: str) -> None:
        self._client.set_terminated(self._id, _STATUSES.get(state, "FAILED"))

    def _require_server(self) -> None:
        """A file that met an outage was not refused, and must be sent again."""
        if self.refusals:
            self._client.get_run(self._id)

    def _log_files(self, step: int, name: str, value: Any) -> None:
        files = {}
        if text := value if isinstance(value, str) else value.caption:
            files[".txt"] = storable(text).encode()
        if isinstance(value, Image):
            self._client.log_image(self._id, value.data, key=name, step=step, synchronous=True)
        elif not isinstance(value, str):
            files[".wav" if isinstance(value, Audio) else ".json"] = value.to_bytes()
        with tempfile.TemporaryDirectory() as folder:
            for suffix, content in files.items():
                (file := Path(folder, f"step-{step:08}{suffix}")).write_bytes(content)
                self._client.log_artifact(self._id, str(file), f"media/{name}")


class _MetricNames(dict[str, str]):
    """A store of files cannot hold `batch/loss` as both a file and the folder of `batch/loss/nll`.

    So the later of the two gets a dot. The names that the run has keep that choice after a resume.
    """

    def __init__(self, taken: Iterable[str]) -> None:
        self._files: set[str] = set()
        self._folders: set[str] = set()
        for name in taken:
            self._take(name)

    def __missing__(self, key: str) -> str:
        name, *parts = _name(key).split("/")
        for part in parts:
            name += f"{'.' if name in self._files else '/'}{part}"
        self[key] = name = f"{name}.value" if name in self._folders else name
        self._take(name)
        return name

    def _take(self, name: str) -> None:
        self._files.add(name)
        self._folders.update(map(str, PurePosixPath(name).parents))


def _name(key: str) -> str:
    """MLflow takes only some characters, and uses a name as a path. No two keys get one name."""
    parts = (re.sub(r"[^\w. -]|^\.|^$", "_", part, flags=re.ASCII) for part in key.split("/"))
    name = "/".join(parts)[:_LONGEST_NAME]
    return name if name == key else f"{name}_{zlib.crc32(storable(key).encode()):08x}"
