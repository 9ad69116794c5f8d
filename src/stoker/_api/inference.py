"""`evaluate` and `predict`: one pass over data, without learning."""

import contextlib
import functools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from stoker._algorithms.base import Algorithm, splitter_of
from stoker._algorithms.forward import ForwardPass
from stoker._algorithms.placement import modules_of
from stoker._data.sharding import SHARD_CHOICES, Splitter
from stoker._data.stream import DataStream, require_batches
from stoker._errors import InvalidTypeError, InvalidValueError, require_choice
from stoker._parallel import ranks
from stoker._parallel.base import Parallelism
from stoker._parallel.choosing import choose_parallelism
from stoker._parallel.mesh import require_weights
from stoker._scoring.scorer import PipelineScorer, checked_metrics, score, scoring_stream
from stoker._utils import rng, trees
from stoker._utils.devices import CPU, device_of
from stoker._utils.modules import evaluating
from stoker.evaluation import Pipeline
from stoker.evaluation._calling import call_by_name, without
from stoker.evaluation._pipeline import split_batch


def evaluate(
    pipeline: Pipeline | Algorithm,
    data: Iterable[Any],
    *,
    metrics: Any = None,
    shard: str | bool = "auto",
    local: bool = False,
) -> dict[str, Any]:
    """The means over `data`, in eval mode: `"loss"`, `"metric/accuracy"` and so on.

    Under `torchrun`, every process must call it; they share the work and get the same result.

    Args:
        pipeline: it runs where its model is. An algorithm will do too, with its precision.
        metrics: torchmetrics by name; they appear as `metric/<name>`.
        shard: `False` if each process has data of its own.
        local: score all of `data` on this process, without the others.
    """
    if not isinstance(pipeline, Pipeline | Algorithm):
        raise InvalidTypeError(
            f"evaluate takes a Pipeline(model, evaluator), not a {type(pipeline).__name__}. "
            "For a model's outputs alone, use predict."
        )
    if isinstance(pipeline, Algorithm):
        scorer, split = pipeline, splitter_of(pipeline)
    else:
        scorer = PipelineScorer(ForwardPass(pipeline, device_of(pipeline)))
        split = functools.partial(split_batch, pipeline)
    modules = scorer.find_parts(nn.Module).values()
    with _reading("evaluate", modules, data, shard, local, split) as (stream, _):
        return score(scorer, stream, checked_metrics(metrics))


def predict(
    model: nn.Module, data: Iterable[Any], *, shard: str | bool = "auto", local: bool = False
) -> Any:
    """The model's outputs in eval mode, joined in the data's order, on the CPU.

    The model gets a tuple's first item, a mapping's items except `labels` by name, or else the
    whole batch. A `Pipeline` gets the whole batch, and gives its evaluator's output. Outputs whose
    shapes differ come as a list, one for each example. Under `torchrun`, as for `evaluate`.
    """
    if not isinstance(model, nn.Module):
        raise InvalidTypeError(f"predict takes an nn.Module, not a {type(model).__name__}.")
    device = device_of(model)
    batches = [data] if isinstance(data, Tensor) else data
    split = functools.partial(split_batch, model) if isinstance(model, Pipeline) else trees.split

    def run(batch: Any) -> Any:
        return trees.move(_call(model, trees.move(batch, device)), CPU)

    with (
        _reading("predict", [model], batches, shard, local, split) as (stream, parallelism),
        evaluating([model]),
        parallelism.inference([model]),
    ):
        own = []
        for batch, counts in parallelism.aligned(stream.one_pass()):
            output = None if batch is None else run(batch)
            own.append([(output, trees.count_examples(batch))] if counts else [])
        everyone = ranks.all_gather(own)
        # Slices of one batch belong together; data that was already cut goes rank by rank.
        groups = zip(*everyone, strict=True) if stream.is_shared else everyone
    outputs = [output for group in groups for part in group for output in part]
    if not outputs:
        raise InvalidValueError("The data to predict on is empty: it gave no batch on any process.")
    return trees.concatenate(*zip(*outputs, strict=True))


def _call(model: nn.Module, batch: Any) -> Any:
    if isinstance(model, Pipeline):
        return model(batch)[2]
    if isinstance(batch, Mapping):
        return call_by_name(model, without(batch, "labels"))
    whole = not isinstance(batch, tuple | list) or isinstance(batch, nn.utils.rnn.PackedSequence)
    return model(batch if whole or isinstance(batch[0], str) else batch[0])


@contextlib.contextmanager
def _reading(
    function: str, modules: Iterable[nn.Module], data: Any, shard: Any, local: bool, split: Splitter
) -> Iterator[tuple[DataStream, Parallelism]]:
    require_batches(data, "data")
    require_choice("shard", shard, SHARD_CHOICES)
    with ranks.local_only() if local else contextlib.nullcontext():
        ranks.meet(function)
        modules = [each for module in modules for each in modules_of(module)]
        parallelism = choose_parallelism(modules)
        require_weights(modules)
        stream = scoring_stream(data, shard, split, parallelism)
        with contextlib.closing(stream), rng.preserved(stream.source.generators):
            yield stream, parallelism
