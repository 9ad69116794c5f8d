"""Loading a run's weights into a plain model."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, TypeVar

from torch import Tensor, nn

from stoker._checkpoint.codec import Destination, tensor_names
from stoker._checkpoint.frozen import note_run, with_frozen_for
from stoker._checkpoint.pretrained import load_pretrained, pretrained_files
from stoker._checkpoint.remote import downloaded
from stoker._checkpoint.run_state import states_by_rank
from stoker._checkpoint.shared_folder import on_every_rank, once_on_each_disk
from stoker._checkpoint.store import FROZEN, CheckpointStore, Snapshot, folder_name, save_tensors
from stoker._errors import (
    InvalidTypeError,
    InvalidValueError,
    MissingRunError,
    RunFolderError,
    warn,
)
from stoker._parallel import ranks
from stoker._parallel.mesh import require_all_ranks
from stoker._remote.address import Address, locate
from stoker._reports.atomic_write import file_path, replacing
from stoker._utils.devices import CPU
from stoker._utils.meta import allocate
from stoker._utils.modules import load_plain_state_dict, parameters_and_buffers
from stoker._utils.shards import has_shards, one_of_each_layout, reshard

# In the state of `Checkpoint`: the weights of a best score whose step has no checkpoint.
HELD_BEST = "held_best"
T = TypeVar("T")


def load_weights(
    model: nn.Module,
    run_dir: str | os.PathLike[str],
    which: str | int = "last",
    *,
    source: str | None = None,
) -> None:
    """Load the weights of a checkpoint into `model`. Names and shapes must match.

    A model on the meta device is allocated first. If the model is sharded, call this function on
    all ranks; each rank reads only its own shards.

    Args:
        model: The module to load into.
        run_dir: A run's folder or address, a Hugging Face model's folder, or a safetensors file.
        which: `"last"`, `"best"` (by the key that `Checkpoint` followed), or the step of a
            checkpoint.
        source: The name of an extension that holds weights, such as `"EMA"`. `None` and `"model"`
            both load the trained model's weights, but `None` warns if an extension's weights earned
            the best score.

    Example:
        ```python
        load_weights(model, "runs/digits", which="best")
        ```
    """
    if not isinstance(model, nn.Module):
        raise InvalidTypeError(
            f"load_weights(model, run_dir) takes an nn.Module first, not a {type(model).__name__}."
        )
    if not isinstance(source, str | None):
        raise InvalidTypeError(
            f"source must be an extension's name, such as 'EMA', not {source!r}."
        )
    path, is_sharded = locate(run_dir), has_shards([model])
    if is_sharded:
        require_all_ranks()
        ranks.meet("load_weights")
        reshard([model])
    if isinstance(path, Address):
        if is_sharded:
            return _load_shards_from(path, model, which, source)
        with downloaded(path, which) as copy:
            return load_weights(model, copy, which, source=source)
    if files := pretrained_files(path):
        if which != "last" or source is not None:
            raise InvalidValueError(f"{path} is not a run folder, so leave out which= and source=.")
        allocate(model, CPU)
        load_pretrained(model, files)
        return
    store = CheckpointStore(path)
    if is_sharded:  # One rank reads the files for their checksums.
        _load(model, store, ranks.run_on_main(lambda: _find(store, which, source)))
    else:
        _despite_pruning(store, lambda: _load(model, store, _find(store, which, source)))
    note_run(model)


def join_weights(
    run_dir: Path | Address, output: Path, which: str | int, source: str | None
) -> tuple[int, int]:
    """Write one plain file. The result is the step, and how many frozen tensors it lacks."""
    if isinstance(run_dir, Address):
        with downloaded(run_dir, which) as copy:
            return join_weights(copy, output, which, source)
    store, file = CheckpointStore(run_dir), file_path(output)
    if store.folder.resolve() in file.parents:
        raise InvalidValueError(
            f"{file} is inside the run's checkpoint folder. Choose another place."
        )

    def join() -> tuple[int, int]:
        step, node = _find(store, which, source)
        saved = store.read(step)
        frozen = saved.state.get(FROZEN, {}).get("origins", {})
        items = dict(node.get("$ordered", node))
        kept = {
            k: item for k, item in items.items() if frozen.keys().isdisjoint(tensor_names(item))
        }
        weights = {k: x for k, x in saved.decode(kept).items() if isinstance(x, Tensor)}
        with replacing(file) as scratch:
            scratch.touch()
            mode = scratch.stat().st_mode
            save_tensors(weights, scratch)
            scratch.chmod(mode)  # safetensors lets only the owner read its files.
        return step, len(items) - len(kept)

    return _despite_pruning(store, join)


def _load_shards_from(
    address: Address, model: nn.Module, which: str | int, source: str | None
) -> None:
    """Ranks that share a disk share a download. The main one's choice of a step holds for all."""
    with ExitStack() as copies:

        def download(wanted: str | int) -> tuple[Path, tuple[int, Any]]:
            copy = copies.enter_context(downloaded(address, wanted))
            return copy, _find(CheckpointStore(copy), wanted, source)

        def download_again() -> Path:
            copy = copies.enter_context(downloaded(address, found[0]))
            _choose(CheckpointStore(copy), found[0])
            return copy

        first, found = ranks.run_on_main(lambda: download(which))
        copy = once_on_each_disk(lambda: first if ranks.is_main() else download_again())
        on_every_rank(lambda: _load(model, CheckpointStore(copy), found))
    note_run(model)


def _despite_pruning(store: CheckpointStore, read: Callable[[], T]) -> T:
    """A run that is training may drop a checkpoint while it is read; then there is a newer one."""
    while True:
        before = store.identities()
        try:
            return read()
        except RunFolderError:
            if store.identities() == before:
                raise


def _load(model: nn.Module, store: CheckpointStore, found: tuple[int, Any]) -> None:
    step, node = found
    saved, path = store.read(step), store.folder / folder_name(step)
    allocate(model, CPU)
    saved, problem = with_frozen_for(saved, node, model)
    if problem:
        raise InvalidValueError(f"The checkpoint {path} does not fit this model. {problem}")
    to = Destination(shards=one_of_each_layout(parameters_and_buffers([model])))
    try:
        load_plain_state_dict(model, saved.decode(node, to))
    except RuntimeError as error:
        raise InvalidValueError(
            f"The weights in {path} do not fit this model. Build it as it was trained. {error}"
        ) from error


def _find(store: CheckpointStore, which: str | int, source: str | None) -> tuple[int, Any]:
    """A verified checkpoint's step, and the encoded weights in it that are asked for."""
    saved, sources, best = _read(store, which)
    path, name = store.folder / folder_name(saved.manifest["step"]), source or "model"
    if name not in sources:
        raise InvalidValueError(
            f"{path} has no weights of {name!r}. It has those of {', '.join(map(repr, sources))}."
        )
    if which == "best" and source is None and (earner := _earner(best, sources)):
        warn(
            f"The best {best['key']} was earned by the weights of {earner}, and these are the "
            f"trained model's at that step. Pass source={earner!r}, or source='model' to keep them."
        )
    return saved.manifest["step"], sources[name]


def _read(store: CheckpointStore, which: str | int) -> tuple[Snapshot, dict[str, Any], Any]:
    """A checkpoint, its encoded weights by their source, and the description of the best score."""
    if which != "best":
        return _with_sources(store.read(_choose(store, which)))
    newest = store.read(_choose(store, "last"))
    for state in _extension_states(newest).values():
        if held := state.get(HELD_BEST):
            return newest, held["weights"], held["best"]
    return _with_sources(store.read(_choose(store, _best_step(newest))))


def _extension_states(saved: Snapshot) -> dict[str, dict[str, Any]]:
    states = saved.state.get("extensions", {}) | states_by_rank(saved)[0].get("extensions", {})
    return {name: state for name, state in states.items() if isinstance(state, dict)}


def _with_sources(saved: Snapshot) -> tuple[Snapshot, dict[str, Any], Any]:
    """An extension's weights are its state's entry `module`, or all of it if that is a module's."""
    sources = {"model": saved.state["model"]}
    for name, state in _extension_states(saved).items():
        if "module" in state or "$ordered" in state:
            sources.setdefault(name, state.get("module", state))
    return saved, sources, saved.manifest["best"]


def _earner(best: dict[str, Any] | None, sources: dict[str, Any]) -> str | None:
    """The first release recorded no source, so there the key's prefix has to name it."""
    prefix = str((best or {}).get("key")).partition("/")[0].lower()
    named = (name for name in sources if name != "model" and name.lower() == prefix)
    return (best or {}).get("source") or next(named, None)


def _best_step(newest: Snapshot) -> int:
    if (best := newest.manifest["best"]) is None:
        raise InvalidValueError(
            "This run has no best checkpoint: it had no validation score, and no "
            "Checkpoint(best=...). Use which='last'."
        )
    return best["step"]


def _choose(store: CheckpointStore, which: str | int) -> int:
    if which not in ("last", "best") and (
        isinstance(which, bool) or not hasattr(which, "__index__")
    ):
        raise InvalidValueError(f"which must be 'last', 'best' or a step, not {which!r}.")
    steps = store.steps()
    if not steps:
        raise MissingRunError(
            f"There is no checkpoint in {store.folder}. Name the run_dir of a run that has "
            "saved one."
        )
    if isinstance(which, str):
        newest = store.newest_whole()
        assert newest is not None
        return newest
    if int(which) not in steps:
        raise MissingRunError(
            f"There is no checkpoint of step {which} in {store.folder}. "
            f"It has the steps {', '.join(map(str, steps))}."
        )
    store.verify(int(which))
    return int(which)
