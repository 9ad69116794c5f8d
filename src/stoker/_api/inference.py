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
    """Score a model on a dataset, in eval mode and without gradients.

    Under `torchrun`, call it on every rank. The ranks share the work and all get the same result.

    Args:
        pipeline: A `Pipeline`, which runs on the device of its model. You can also pass an
            `Algorithm`, whose precision is then used.
        data: Any iterable of batches.
        metrics: A dict of torchmetrics by name. Each result appears as `metric/<name>`.
        shard: Pass `False` if each rank has its own data. By default the ranks split each batch.
        local: If true, this rank works through all of `data` without the other ranks.

    Returns:
        The means over `data`, under keys such as `"loss"` and `"metric/accuracy"`.

    Example:
        ```python
        scores = evaluate(Pipeline(model, Classification(10)), test_loader)
        print(scores["metric/accuracy"])
        ```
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
    """Run a model over a dataset, in eval mode and without gradients, and return its outputs.

    Under `torchrun`, call it on every rank. The ranks share the work and all get the same result.

    Args:
        model: A module or a `Pipeline`. A module gets the first item of a tuple, the items of a
            mapping except `labels` as keyword arguments, or else the whole batch. A `Pipeline` gets
            the whole batch, and its evaluator's output is returned.
        data: Any iterable of batches, or one tensor.
        shard: Pass `False` if each rank has its own data. By default the ranks split each batch.
        local: If true, this rank works through all of `data` without the other ranks.

    Returns:
        The outputs on the CPU, concatenated in the order of the data. Outputs whose shapes differ
        are returned as a list with one item per example.

    Example:
        ```python
        classes = predict(model, test_loader).argmax(1)
        ```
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
