"""Writing one checkpoint from all ranks."""

from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from stoker._checkpoint.store import CheckpointStore, Snapshot, Staged
from stoker._errors import RunFolderError
from stoker._run.outage import FailedWriteError, Outage

_groups: dict[Any, Any] = {}


class ShardWriter:
    """Each rank writes its file into one staging folder, which the main rank then publishes.

    The ranks talk over a group of their own, so a write may run beside training's messages. All
    ranks make their writers together, in training's thread.
    """

    def __init__(self, store: CheckpointStore, outage: Outage) -> None:
        if (world := dist.group.WORLD) not in _groups:
            _groups[world] = dist.new_group(backend="gloo")
        self._store, self._outage, self._group = store, outage, _groups[world]
        self._rank, self._size = dist.get_rank(), dist.get_world_size()

    def write(self, snapshot: Snapshot, require_folder: Callable[[], None]) -> None:
        """All ranks call it. If one fails, nothing is published."""
        store, outlast = self._store, self._outage.outlast
        is_main = self._rank == 0
        name = self._on_all(lambda: is_main and outlast(lambda: store.stage(require_folder)))[0]
        try:
            written = self._on_all(
                lambda: outlast(lambda: store.write_shards(snapshot, name, self._rank))
            )
        except RunFolderError:
            if is_main:
                store.abandon(name)
            raise
        if is_main:
            checksums = {file: checksum for own in written for file, checksum in own.items()}
            store.write(snapshot, require_folder, Staged(name, checksums))

    def _on_all(self, work: Callable[[], Any]) -> list[Any]:
        """Every rank's result. An error on any is raised on all."""
        own: tuple[Any, RunFolderError | None]
        try:
            own = (work(), None)
        except RunFolderError as error:
            own = (None, error)
        except Exception as error:
            own = (None, RunFolderError(f"Rank {self._rank} could not save its shards: {error!r}"))
        outcomes: list[Any] = [None] * self._size
        try:
            dist.all_gather_object(outcomes, own, group=self._group)
        except RuntimeError as error:
            raise FailedWriteError(
                "A rank ended before it had written its part of the checkpoint. Earlier "
                "checkpoints are intact."
            ) from error
        if failure := next((error for _, error in outcomes if error), None):
            raise failure
        return [result for result, _ in outcomes]
