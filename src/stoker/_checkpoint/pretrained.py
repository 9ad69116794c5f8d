"""Loading plain safetensors files, such as a Hugging Face model's, one shard at a time."""

import json
from pathlib import Path

from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from stoker._checkpoint.shards import read_part
from stoker._checkpoint.store import MANIFEST_FILE, STATE_FILE
from stoker._errors import InvalidValueError, warn
from stoker._parallel import ranks
from stoker._run.schema import CHECKPOINTS_FOLDER
from stoker._utils.modules import plain_state_dict
from stoker._utils.shards import Box, fill, shard_identity

_INDEX_FILE, _ONE_FILE = "model.safetensors.index.json", "model.safetensors"


def pretrained_files(path: Path) -> list[Path]:
    """Those at `path`, if it is such a file, or a folder of them and not a run's."""
    if path.is_file():
        return [path]
    if (path / CHECKPOINTS_FOLDER).exists():
        return []
    if (path / _INDEX_FILE).is_file():
        try:
            names = json.loads((path / _INDEX_FILE).read_bytes())["weight_map"].values()
            return [path / name for name in sorted(set(names))]
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise InvalidValueError(f"{path / _INDEX_FILE} has no weight_map: {error!r}") from error
    if (path / MANIFEST_FILE).exists() and (path / STATE_FILE).exists():
        raise InvalidValueError(
            f"{path} is one checkpoint. Name its run's folder, and choose the step with which=."
        )
    return [path / _ONE_FILE] if (path / _ONE_FILE).exists() else sorted(path.glob("*.safetensors"))


def load_pretrained(model: nn.Module, files: list[Path]) -> None:
    """Each rank reads only its shards. Nothing is changed if a weight is missing or misshapen."""
    stored = {name: (file, shape) for file in files for name, shape in _shapes(file).items()}
    own = {name: x for name, x in plain_state_dict(model).items() if isinstance(x, Tensor)}
    # A Hugging Face model with a head also takes the weights of the model without one, and
    # the other way round.
    prefix = f"{getattr(model, 'base_model_prefix', '')}."
    keys = {
        name: key
        for name in own
        for key in (prefix + name, name.removeprefix(prefix), name)
        if key in stored
    }
    loaded = {shard_identity(own[name]) for name in keys}  # A tied weight is stored once.
    problems = [f"{n} is missing" for n, x in own.items() if shard_identity(x) not in loaded]
    problems += [
        f"{name} is {stored[key][1]} there and {tuple(own[name].shape)} here"
        for name, key in keys.items()
        if stored[key][1] != own[name].shape
    ]
    if problems:
        raise InvalidValueError(
            f"The weights in {files[0].parent} do not fit this model: {_listed(problems)}. Build "
            "it from the same config. Add adapters after loading, and for a new head, load into "
            "the part below it."
        )
    for name, key in keys.items():
        file, shape = stored[key]
        box = Box((0,) * len(shape), shape)
        fill(own[name], [box], lambda _, part: read_part(file, key, part))  # noqa: B023
    if (unused := sorted(stored.keys() - keys.values())) and ranks.is_main():
        warn(f"The model has no place for {_listed(unused)} of {files[0].parent}.")


def _shapes(file: Path) -> dict[str, tuple[int, ...]]:
    try:
        with safe_open(file, "pt") as opened:
            names = opened.keys()
            return {name: tuple(opened.get_slice(name).get_shape()) for name in names}
    except (OSError, SafetensorError) as error:
        raise InvalidValueError(f"{file} cannot be read as a safetensors file: {error}") from error


def _listed(items: list[str]) -> str:
    return ", ".join(items[:3]) + (f" and {len(items) - 3} more" if items[3:] else "")
