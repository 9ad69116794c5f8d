"""What is known of a script so far. It is kept in a file, so that it outlives a killed process."""

import dataclasses
import json
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NoReturn

from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from stoker._algorithms.base import Algorithm
from stoker._log.log import Log
from stoker._run.findings import Finding
from stoker._script.inventory import Inventory
from stoker._utils.modules import plain_name
from stoker._watch.patches import intercepting
from stoker._watch.sites import Site, site_in, user_site, with_site
from stoker.doctor._catalog import UNCHECKED
from stoker.doctor._patient import finding
from stoker.doctor._reporter import Reporter

_SAVE_SECONDS = 0.5
# A finding that names no line and no layer is about the loss, unless its code has such a word.
_TOPICS = {
    "loader": ("data", "input", "batches", "preprocessing", "leak", "label", "example", "target"),
    "optimizer": ("lr", "optimi", "schedule", "diverging", "updates", "decay"),
}


class Examination:
    """The findings of the runs that were followed, each with a line of the script.

    Attributes:
        steps: the updates that were seen, of at most `limit`.
        sites: the lines of the `"loss"`, the `"loader"` and the `"optimizer"`.
    """

    def __init__(self, folder: Path, limit: int, inventory: Inventory) -> None:
        self.folder, self.limit, self._inventory = folder, limit, inventory
        self.steps = 0
        self.sites: dict[str, Site | None] = {}
        self._log: Log | None = None
        self._model: nn.Module | None = None
        self._earlier: list[dict[str, Any]] = []
        self._backups: dict[str, str] = {}
        self._saved: tuple[float, list[Finding]] = (0.0, [])
        self._has_validated = False

    @contextmanager
    def attached(self) -> Iterator[None]:
        with intercepting(Reporter, "say", lambda *_: None):  # The parent prints the findings.
            self._save()
            yield

    def follow(self, log: Log | None, model: nn.Module | None = None, *, keep: bool = True) -> None:
        """Switch to another run's findings. `keep` says whether those of the last one stand."""
        if keep:
            self._earlier, self._has_validated = self._findings(), self._validates()
        self._log, self._model = log, model

    def note_parts(self, algorithm: Algorithm, loader: Any) -> None:
        optimizer = next(iter(algorithm.find_parts(Optimizer).values()), None)
        self.sites["optimizer"] = self._inventory.site_of(optimizer)
        self.sites["loader"] = self._inventory.site_of(
            loader if isinstance(loader, DataLoader) else None
        )

    def has(self, code: str) -> bool:
        return any(found["code"] == code for found in self._findings())

    def add(self, finding: Finding) -> None:
        self._earlier.append(self._described(finding))

    def note_backup(self, path: str, backup: str) -> None:
        self._backups[path] = backup
        self._save()

    def protect(self, reason: str) -> NoReturn:
        """End the script before it destroys what could not be restored."""
        message = with_site(f"The script was stopped, because {reason}.", user_site())
        self.add(finding(UNCHECKED, message, "Give the script a scratch folder for its output."))
        self.end_process("abandoned")

    def note_progress(self) -> None:
        when, findings = self._saved
        if time.monotonic() > when + _SAVE_SECONDS or (
            self._log and self._log.findings != findings
        ):
            self._save()

    def end(self, ending: str) -> None:
        self._save(ending)

    def end_process(self, ending: str) -> NoReturn:
        """No exception would do: a handler or a `finally` could save the barely trained model."""
        self.end(ending)
        for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
            with suppress(Exception):
                stream.flush()  # type: ignore[union-attr]
        os._exit(0)

    def _save(self, ending: str | None = None) -> None:
        state: dict[str, Any] = {
            "ending": ending,
            "steps": self.steps,
            "findings": self._findings(),
        }
        state |= {"backups": self._backups, "validated": self._validates()}
        (draft := self.folder / "draft.json").write_text(json.dumps(state))
        os.replace(draft, self.folder / "state.json")
        self._saved = (time.monotonic(), list(self._log.findings) if self._log else [])

    def _validates(self) -> bool:
        keys = self._log.keys() if self._log else ()
        return self._has_validated or any(key.startswith(("val", "eval")) for key in keys)

    def _findings(self) -> list[dict[str, Any]]:
        said = {(found["code"], found["where"]) for found in self._earlier}
        new = [
            x for x in (self._log.findings if self._log else []) if (x.code, x.where) not in said
        ]
        return [*self._earlier, *map(self._described, new)]

    def _described(self, finding: Finding) -> dict[str, Any]:
        topics = (
            topic for topic, words in _TOPICS.items() if any(w in finding.code for w in words)
        )
        site = site_in(finding.message) or self._site_of_layer(finding.where)
        site = site or self.sites.get(next(topics, "loss")) or self.sites.get("loss")
        file, line = site or self.sites.get("optimizer") or (None, None)
        return dataclasses.asdict(finding) | {"file": file, "line": line}

    def _site_of_layer(self, where: str | None) -> Site | None:
        if not where or self._model is None:
            return None
        model = self._model
        modules = {plain_name(model, name): module for name, module in model.named_modules()}
        while where not in modules and where:  # A parameter has its module's line.
            where = where.rpartition(".")[0]
        return self._inventory.site_of(modules[where]) if where else None
