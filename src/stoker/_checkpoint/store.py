"""Checkpoint folders: written whole or not at all, and checked before they are trusted."""

import hashlib
import json
import os
import re
import secrets
import shutil
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from stoker._checkpoint import shards
from stoker._checkpoint.codec import Destination, decode
from stoker._checkpoint.retention import Retention
from stoker._compat.tensors import is_sharded
from stoker._errors import RunFolderError, warn
from stoker._run.folder import sync
from stoker._run.outage import FailedWriteError, when_not_busy
from stoker._run.schema import CHECKPOINTS_FOLDER, require_known_format
from stoker._run.values import to_json
from stoker._utils.devices import same_bits
from stoker._utils.threads import in_thread

MODEL_FILE = "model.safetensors"
MODEL_PREFIX = "model:"  # The state refers to that file's tensors by names that start so.
FROZEN = "frozen"  # Under this key, the state lists the tensors that are in no file.
SHARDS = "shards"  # Under this key, it has the index of the tensors that are in shard files.
_WHOLE_FORMAT, _FROZEN_FORMAT, _SHARDED_FORMAT = 1, 2, 3
_TENSORS_FILE = "state.safetensors"
STATE_FILE = "state.json"
MANIFEST_FILE = "manifest.json"
_FILES = (MODEL_FILE, _TENSORS_FILE, STATE_FILE)
# `.old` is a checkpoint that is being replaced by a later one of the same step.
_NAME = re.compile(r"step-(\d{8,})(\.old)?")
_SHARD_FILE = re.compile(r"shard-\d+\.safetensors")
_BLANK = "0" * 64  # It stands in for the manifest's own checksum while that is worked out.
# Each gets a random ending, so that neither a busy file nor another process is ever in the way.
_STAGING, _TRASH = ".staging", ".trash"


class DamagedCheckpointError(RunFolderError):
    pass


@dataclass
class Snapshot:
    """One checkpoint's contents. Until it is written, its tensors are the live ones.

    Attributes:
        state: JSON data that refers to `tensors`, and by `MODEL_PREFIX` to `weights`.
        manifest: what can be read without the rest: `step`, `epochs`, `best` and `settings`.
        own_shards: those that this rank is to write.
        folder: where it was read from, and where its sharded tensors still are.
    """

    state: dict[str, Any]
    weights: dict[str, Tensor]
    tensors: dict[str, Tensor]
    manifest: dict[str, Any] = field(default_factory=dict)
    own_shards: dict[str, Tensor] = field(default_factory=dict)
    folder: Path | None = None

    def count_bytes(self) -> int:
        held = (self.weights, self.tensors, self.own_shards)
        return sum(tensor.nbytes for tensors in held for tensor in tensors.values())

    def by_name(self) -> dict[str, Tensor]:
        return self.tensors | {MODEL_PREFIX + key: tensor for key, tensor in self.weights.items()}

    def decode(self, node: Any, to: Destination | None = None) -> Any:
        tensors = self.by_name()
        if self.folder and SHARDS in self.state:
            reader = shards.ShardReader(self.folder, self.state[SHARDS])
            tensors = _WithShards(tensors, reader, to.shards if to else ())
        return decode(node, tensors, to)

    def shared_out(self) -> "Snapshot":
        """With an index in place of its sharded tensors. All ranks call it."""
        tensors = self.by_name()
        index, own = shards.share_out({name: x for name, x in tensors.items() if is_sharded(x)})
        plain = {name: x for name, x in tensors.items() if name not in index}
        state = self.state | {SHARDS: index}
        return replace(self, state=state, weights={}, tensors=plain, own_shards=own)


class _WithShards(dict[str, Tensor]):
    """A sharded tensor is read when it is asked for, and is not kept."""

    def __init__(
        self, plain: dict[str, Tensor], reader: shards.ShardReader, templates: Sequence[Tensor]
    ) -> None:
        super().__init__(plain)
        self._reader, self._templates = reader, templates

    def __missing__(self, name: str) -> Tensor:
        return self._reader.read(name, self._templates)


class Staged(NamedTuple):
    """A staging folder that holds all ranks' shard files, and their checksums."""

    name: str
    checksums: dict[str, str]


class CheckpointStore:
    """The checkpoints of one run folder, by step. Nothing else knows where their files lie."""

    def __init__(self, run_dir: Path) -> None:
        self.folder = run_dir / CHECKPOINTS_FOLDER
        self._has_warned = False

    def steps(self) -> list[int]:
        """Oldest first."""
        return list(self._paths())

    def manifest(self, step: int) -> dict[str, Any]:
        return _read_manifest(self._path(step))

    def verify(self, step: int) -> None:
        _verify(self._path(step))

    def is_whole(self, step: int) -> bool:
        try:
            self.verify(step)
        except DamagedCheckpointError:
            return False
        return True

    def read(self, step: int) -> Snapshot:
        """The contents of a checkpoint that has been verified."""
        path = self._path(step)
        try:
            state = json.loads((path / STATE_FILE).read_bytes())
            weights = {} if SHARDS in state else safetensors.torch.load_file(path / MODEL_FILE)
            tensors = safetensors.torch.load_file(path / _TENSORS_FILE)
        except (OSError, RuntimeError, TypeError, ValueError, SafetensorError) as error:
            problem = f"holds something other than JSON and tensors ({error})"
            raise _damaged(path, problem) from error
        return Snapshot(state, weights, tensors, _read_manifest(path), folder=path)

    def copy_to(self, step: int, other: "CheckpointStore") -> None:
        """Without the files' modes, as this folder may be read-only. Verify the copy."""
        files = list(self._path(step).iterdir())
        (target := other.folder / folder_name(step)).mkdir(parents=True, exist_ok=True)
        for file in files:
            shutil.copyfile(file, target / file.name)

    def identities(self) -> set[tuple[str, int]]:
        """Changes whenever a checkpoint comes, goes or is replaced."""
        if not self.folder.is_dir():
            return set()
        with os.scandir(self.folder) as entries:
            return {(entry.name, entry.inode()) for entry in entries}

    def newest_whole(self) -> int | None:
        """Warns of each damaged one that it passes; raises if there are only such."""
        damaged = []
        for step, path in reversed(self._paths().items()):
            try:
                _verify(path)
            except DamagedCheckpointError as error:
                damaged.append(str(error))
                continue
            for problem in damaged:
                warn(f"{problem} Using {path.name} instead.")
            return step
        if damaged:
            raise DamagedCheckpointError(
                f"No checkpoint in {self.folder} is intact. {' '.join(damaged)} Nothing was "
                "changed. Restore one from a copy, or start again in a new folder."
            )
        return None

    def stage(self, require_folder: Callable[[], None]) -> str:
        """The name of a new folder for `write_shards`."""
        require_folder()
        try:
            self._make_staging(staging := self._scratch(_STAGING))
        except OSError as error:
            raise _not_written(self.folder, error) from error
        return staging.name

    def write_shards(self, snapshot: Snapshot, staging: str, rank: int) -> dict[str, str]:
        """This rank's file with its checksum, unless it has nothing to write."""
        if not snapshot.own_shards:
            return {}
        file = self.folder / staging / shards.file_name(rank)
        try:
            os.listdir(self.folder)  # This gets past NFS's cache of missing names.
            metadata = shards.file_metadata(snapshot.state[SHARDS], rank)
            save_tensors(snapshot.own_shards, file, metadata)
            return {file.name: _sync_and_checksum(file)}
        except (OSError, SafetensorError) as error:
            raise _not_written(file, error) from error

    def abandon(self, staging: str) -> None:
        shutil.rmtree(self.folder / staging, ignore_errors=True)

    def write(
        self,
        snapshot: Snapshot,
        require_folder: Callable[[], None] = lambda: None,
        staged: Staged | None = None,
    ) -> None:
        """Stage, sync, then rename, so that a kill at any moment leaves the earlier ones whole.

        `require_folder` raises if the folder has become another run's, which a long write allows.
        """
        staging = self.folder / staged.name if staged else self._scratch(_STAGING)
        final = self.folder / folder_name(snapshot.manifest["step"])
        replaced = final.with_suffix(".old")
        try:
            require_folder()
            if not staged:
                self._make_staging(staging)
            _write_files(snapshot, staging, final, staged.checksums if staged else {})
            require_folder()
            if final.exists():
                self._discard(replaced)
                when_not_busy(lambda: final.rename(replaced))
            when_not_busy(lambda: staging.rename(final))
            sync(self.folder)
            sync(self.folder.parent)
        except (OSError, SafetensorError) as error:
            shutil.rmtree(staging, ignore_errors=True)
            require_folder()
            raise _not_written(final, error) from error
        self._discard(replaced)

    def prune(self, retention: Retention) -> None:
        paths = self._paths()
        for step in sorted(retention.unwanted(paths)):
            self._discard(paths[step])

    def drop_after(self, step: int) -> None:
        """The newest goes first, so that a kill leaves a run as it once was."""
        for later, path in reversed(self._paths().items()):
            if later > step:
                self._discard(path.with_suffix(".old"))
                self._discard(path)
                if path.exists():
                    raise RunFolderError(
                        f"Cannot go back to step {step}: the later checkpoint {path} cannot be "
                        "deleted, and a resume would continue from it. Check its permissions."
                    )
        sync(self.folder)

    def tidy(self, resumed_step: int) -> None:
        """Clear what a kill left, and set aside the damaged checkpoints of later steps."""
        self._sweep()
        for step, path in self._paths().items():
            if path.suffix:
                path = path.rename(path.with_suffix(""))
            self._discard(path.with_suffix(".old"))
            if step > resumed_step:
                self._discard(path.with_suffix(".damaged"))
                path.rename(path.with_suffix(".damaged"))

    def require_renames(self) -> None:
        """Some mounts of object storage cannot rename a folder, which every save does."""
        probe = self.folder.parent / self._scratch(_STAGING).name
        moved = probe.with_suffix(".moved")
        try:
            with suppress(OSError):  # A full disk is no reason to refuse the folder.
                probe.mkdir()
                (probe / STATE_FILE).touch()
            if probe.exists():
                when_not_busy(lambda: probe.rename(moved))
        except OSError as error:
            raise RunFolderError(
                f"Checkpoints cannot be saved in {probe.parent}: its file system cannot rename a "
                f"folder ({error.strerror}). Choose a run_dir on another one. For gcsfuse, use a "
                "bucket with a hierarchical namespace, or set rename-dir-limit."
            ) from error
        finally:
            for path in (probe, moved):
                shutil.rmtree(path, ignore_errors=True)

    def _paths(self) -> dict[int, Path]:
        names = sorted(os.listdir(self.folder), reverse=True) if self.folder.is_dir() else []
        found = {int(match[1]): name for name in names if (match := _NAME.fullmatch(name))}
        return {step: self.folder / found[step] for step in sorted(found)}

    def _path(self, step: int) -> Path:
        return self._paths().get(step, self.folder / folder_name(step))

    def _scratch(self, kind: str) -> Path:
        return self.folder / f"{kind}-{secrets.token_hex(4)}"

    def _make_staging(self, staging: Path) -> None:
        self.folder.mkdir(exist_ok=True)
        self._sweep()
        staging.mkdir()

    def _sweep(self) -> None:
        for name in os.listdir(self.folder):
            if name.startswith((_STAGING, _TRASH)):
                shutil.rmtree(self.folder / name, ignore_errors=True)

    def _discard(self, path: Path) -> None:
        """Rename first: a half-deleted checkpoint must not look like a damaged one."""
        try:
            if path.exists():
                trash = self._scratch(_TRASH)
                when_not_busy(lambda: path.rename(trash))
                shutil.rmtree(trash)
        except OSError as error:
            if not self._has_warned:
                self._has_warned = True
                warn(
                    f"Could not delete the old checkpoint {path}: {error}. It only takes up space, "
                    "and later saves try again."
                )


def folder_name(step: int) -> str:
    return f"step-{step:08}"


def _write_files(snapshot: Snapshot, staging: Path, earlier: Path, written: dict[str, str]) -> None:
    """`earlier` may be a checkpoint of the same step. Its files are kept where they still hold."""
    (staging / STATE_FILE).write_text(json.dumps(snapshot.state, allow_nan=False))
    checksums, files = (
        dict(written),
        {MODEL_FILE: snapshot.weights, _TENSORS_FILE: snapshot.tensors},
    )
    if SHARDS in snapshot.state:
        del files[MODEL_FILE]
    for name in written:
        with suppress(OSError):
            shutil.copymode(staging / STATE_FILE, staging / name)
    for name, tensors in files.items():
        with suppress(OSError, SafetensorError):  # Some file systems have no hard links.
            if earlier.exists() and _holds(earlier / name, tensors):
                checksum = _read_manifest(earlier)["sha256"][name]
                os.link(earlier / name, staging / name)
                checksums[name] = checksum
        if name not in checksums:
            save_tensors(tensors, staging / name)
            with suppress(OSError):  # Mounts of object storage have no modes.
                shutil.copymode(staging / STATE_FILE, staging / name)
            checksums[name] = _sync_and_checksum(staging / name)
    checksums[STATE_FILE] = _checksum(staging / STATE_FILE)
    # Each checkpoint has the lowest format that can hold it, so that older releases read most.
    version = _FROZEN_FORMAT if FROZEN in snapshot.state else _WHOLE_FORMAT
    if SHARDS in snapshot.state:
        version = _SHARDED_FORMAT
    manifest = {"format": version, **snapshot.manifest, "sha256": checksums}
    text = to_json(manifest | {"manifest_sha256": _BLANK}, indent=2).encode()
    own = hashlib.sha256(text).hexdigest().encode()
    (staging / MANIFEST_FILE).write_bytes(own.join(text.rsplit(_BLANK.encode(), 1)))
    for path in (*staging.iterdir(), staging):
        sync(path)


def _holds(file: Path, tensors: Mapping[str, Tensor]) -> bool:
    """Whether the file holds just these tensors, bit for bit."""
    stored = safetensors.torch.load_file(file)
    return stored.keys() == tensors.keys() and all(
        same_bits(old, tensors[name].cpu()) for name, old in stored.items()
    )


def _read_manifest(path: Path) -> dict[str, Any]:
    try:
        manifest = json.loads(text := (path / MANIFEST_FILE).read_bytes())
        own = manifest["manifest_sha256"]
        blanked = _BLANK.encode().join(text.rsplit(own.encode(), 1))
        whole = own == hashlib.sha256(blanked).hexdigest()
    except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError):
        whole = False
    except OSError as error:
        raise _unreadable(path / MANIFEST_FILE, error) from error
    if not whole:
        raise _damaged(path / MANIFEST_FILE, "is missing or does not match its checksum")
    require_known_format(manifest["format"], _SHARDED_FORMAT, path)
    return manifest


def _verify(path: Path) -> None:
    manifest = _read_manifest(path)
    checksums, names = manifest["sha256"], list(_FILES)
    if manifest["format"] < _SHARDED_FORMAT:
        for name in names:
            _verify_file(path / name, checksums.get(name))
        return
    names = [_TENSORS_FILE, STATE_FILE, *filter(_SHARD_FILE.fullmatch, checksums)]
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda name: _verify_file(path / name, checksums.get(name)), names))


def _verify_file(file: Path, expected: str | None) -> None:
    try:
        found = _checksum(file)
    except FileNotFoundError:
        raise _damaged(file, "is missing") from None
    except OSError as error:
        raise _unreadable(file, error) from error
    if found != expected:
        raise _damaged(file, "does not match its checksum")


def save_tensors(
    tensors: Mapping[str, Tensor], path: Path, metadata: Mapping[str, str] | None = None
) -> None:
    safetensors.torch.save_file(apart(tensors), path, metadata={"format": "pt", **(metadata or {})})


def apart(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """safetensors wants each tensor contiguous and in storage of its own, tied ones too."""
    own, storages = {}, set()
    for name, tensor in tensors.items():
        tensor = tensor.detach().cpu().resolve_conj().resolve_neg()
        storage = tensor.untyped_storage()
        shared = storage.data_ptr() in storages
        storages.add(storage.data_ptr())
        own[name] = (
            tensor.clone(memory_format=torch.contiguous_format) if shared else tensor.contiguous()
        )
    return own


def _not_written(path: Path, error: Exception) -> FailedWriteError:
    return FailedWriteError(
        f"Could not write the checkpoint {path}: {error}. Earlier checkpoints are intact. If the "
        "disk is full, free some space."
    )


def _damaged(path: Path, problem: str) -> DamagedCheckpointError:
    return DamagedCheckpointError(f"A checkpoint is damaged: {path} {problem}.")


def _unreadable(path: Path, error: OSError) -> RunFolderError:
    """A refusal is no sign of damage, so it must not send the run back to an older checkpoint."""
    if isinstance(error, PermissionError):
        return RunFolderError(f"Cannot read {path}: {error.strerror}. Check its permissions.")
    return _damaged(path, f"cannot be read ({error.strerror})")


def _sync_and_checksum(path: Path) -> str:
    """One waits for the disk and the other for the processor, so they run together."""
    syncing = in_thread(lambda: sync(path), "stoker-sync")
    try:
        return _checksum(path)
    finally:
        syncing.result()


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
