"""A run's state before its first step, in one file. Only forks and replays read it."""

import json
import os
from pathlib import Path
from typing import Any

import safetensors.torch
from safetensors import SafetensorError, safe_open

from stoker._checkpoint.store import Snapshot, apart
from stoker._run.values import to_json

START_FILE = "start.safetensors"


def write_start(snapshot: Snapshot, run_dir: Path) -> None:
    """It does not wait for the disk, and has no checksum: the steps from it are always checked."""
    part = run_dir / f".{START_FILE}"
    texts = {"state": json.dumps(snapshot.state), "manifest": to_json(snapshot.manifest)}
    try:
        part.write_bytes(safetensors.torch.save(apart(snapshot.by_name()), texts))
        os.replace(part, run_dir / START_FILE)
    finally:
        part.unlink(missing_ok=True)


def read_start(run_dir: Path) -> Snapshot | None:
    """`None` if it is missing or damaged."""
    try:
        with safe_open(run_dir / START_FILE, "pt") as file:
            texts: Any = file.metadata()
        tensors = safetensors.torch.load_file(run_dir / START_FILE)
        return Snapshot(json.loads(texts["state"]), {}, tensors, json.loads(texts["manifest"]))
    except (OSError, SafetensorError, LookupError, TypeError, ValueError):
        return None
