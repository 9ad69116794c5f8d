"""Scoring a dataset: every example once, however many ranks share the work."""

import functools
import weakref
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from stoker._algorithms.base import Algorithm, updater_of
from stoker._algorithms.forward import ForwardPass
from stoker._algorithms.gradient_descent import GradientDescent
from stoker._algorithms.placement import modules_of, place
from stoker._data.sharding import BatchShard, Splitter, without_padding
from stoker._data.source import ReadOptions, has_distributed_sampler
from stoker._data.stream import DataStream
from stoker._diagnostics.aggregator import WeightedSums
from stoker._diagnostics.diagnostic import (
    Diagnostic,
    Mean,
    Weight,
    leaves_of,
    mean_of,
    means_of,
    media_of,
    weight_of,
)
from stoker._errors import InvalidTypeError, InvalidValueError
from stoker._media.base import Media
from stoker._parallel import ranks
from stoker._parallel.base import Parallelism
from stoker._parallel.choosing import choose_parallelism
from stoker._scoring.metrics import Metrics
from stoker._utils import rng, trees
from stoker._utils.devices import CPU, device_of
from stoker._utils.shards import has_shards
from stoker.evaluation import Pipeline
from stoker.evaluation._evaluator import Result
from stoker.evaluation._model_loss import measure_together
from stoker.evaluation._pipeline import ask_evaluator, checked_result


@dataclass
class Heartbeat:
    """Tells the watchdog that scoring moves on, and whether it is at its data's first batch."""

    batches: int = 0
    is_first: bool = False


heartbeat = Heartbeat()
_scored: weakref.WeakSet[DataStream] = weakref.WeakSet()


def parallelism_of(scorer: Algorithm) -> Parallelism:
    modules = scorer.find_parts(nn.Module).values()
    return choose_parallelism(each for module in modules for each in modules_of(module))


def scoring_stream(data: Any, shard: Any, split: Splitter, parallelism: Parallelism) -> DataStream:
    if ranks.world_size() > 1 and has_distributed_sampler(data):
        data, shard = without_padding(data, parallelism.data_size), "auto"
    return DataStream(data, shard, BatchShard(split, parallelism), ReadOptions())


class PipelineScorer(Algorithm):
    """An algorithm that only evaluates, so that a bare pipeline is scored as any algorithm is."""

    def __init__(self, forward: ForwardPass) -> None:
        self.model, self.forward = forward.pipeline, forward

    def process_batch(self, batch: Any) -> Result:
        raise InvalidTypeError("A pipeline alone cannot learn. Give it to a GradientDescent.")

    def evaluate_batch(self, batch: Any) -> Result:
        return self.forward.evaluate(batch)

    def weight(self, batch: Any) -> Weight:
        return self.forward.pipeline.weight(batch)


def scorer_for(algorithm: Algorithm, model: nn.Module | None, evaluator: Any) -> Algorithm:
    """What scores another model, or with another evaluator, as the algorithm scores its own."""
    if model is None and evaluator is None:
        return algorithm
    model = algorithm.model if model is None else model
    if updater := updater_of(algorithm):
        own = updater.forward
        pipeline = Pipeline(model, own.pipeline.evaluator if evaluator is None else evaluator)
        if has_shards([pipeline]):
            place(pipeline, [], own.device)
        else:
            pipeline.to(own.device)
        return PipelineScorer(replace(own, pipeline=pipeline, compiled=None))
    if evaluator is None:
        raise InvalidValueError(
            f"Validation(model=...) needs evaluator= too: {type(algorithm).__name__} does not have "
            "exactly one evaluator to use instead."
        )
    return PipelineScorer(ForwardPass(Pipeline(model, evaluator), device_of(model)))


def checked_metrics(metrics: Any) -> dict[str, Any]:
    if metrics is not None and not hasattr(metrics, "items"):
        raise InvalidTypeError(
            "metrics must be a dict of names to metrics, such as {'f1': F1Score()}."
        )
    named = dict(sorted(metrics.items())) if metrics is not None else {}
    for name, metric in named.items():
        if not all(hasattr(metric, method) for method in ("update", "compute", "reset")):
            raise InvalidTypeError(
                f"The metric {name!r} needs update, compute and reset, as torchmetrics' classes "
                "have. To report a function's value, put it in the evaluator's diagnostics."
            )
    return named


def score(scorer: Algorithm, stream: DataStream, metrics: dict[str, Any]) -> dict[str, Any]:
    """`loss`, `<group>/<name>` and `metric/<name in metrics>` over one pass."""
    owner = scorer if isinstance(scorer, PipelineScorer) else updater_of(scorer)
    evaluator = owner.forward.pipeline.evaluator if owner else None
    device = device_of(scorer.model)
    sums, measured = WeightedSums(), Metrics(metrics, device)
    media: dict[tuple[str, str], Media] = {}

    def measure(batch: Any, output: Any) -> None:
        if metrics and counts:
            arguments = (trees.move(batch, device), output)
            measured.update(ask_evaluator(evaluator, "metric_inputs", *arguments))

    def evaluate_whole(batch: Any) -> Result:
        loss, diagnostic, output = checked_result(scorer.evaluate_batch(batch), "evaluate_batch")
        measure(batch, output)
        return loss.detach(), diagnostic, None

    # The metrics read each micro-batch's output, so that no two outputs are held at once.
    stock = (GradientDescent.evaluate_batch, PipelineScorer.evaluate_batch)
    evaluate: Any = evaluate_whole
    if owner and getattr(scorer.evaluate_batch, "__func__", None) in stock:
        evaluate = functools.partial(owner.forward.evaluate, read=measure)
    heartbeat.is_first = stream not in _scored
    _scored.add(stream)
    parallelism, counts = parallelism_of(scorer), True
    with (
        scorer.evaluating(),
        parallelism.inference(scorer.find_parts(nn.Module).values()),
        rng.preserved(stream.source.generators),
    ):
        for index, (batch, counts) in enumerate(parallelism.aligned(stream.one_pass())):
            heartbeat.batches += 1
            heartbeat.is_first &= not index
            if batch is None:
                continue
            if owner and owner.forward.is_sharded:
                measure_together(owner.forward.pipeline, batch)
            loss, diagnostic, _ = evaluate(batch)
            if not counts:
                continue
            values = {**_without_trailing_dimensions(diagnostic), "": {"loss": loss}}
            sums.add(values, scorer.weight(batch))
            media = media_of(diagnostic) | media
        return _merged(sums, media) | measured.compute()


def _without_trailing_dimensions(diagnostic: Diagnostic) -> Diagnostic:
    """Only the mean is wanted, and trailing dimensions such as a length may vary."""
    reduced = Diagnostic()
    for group, name, leaf in leaves_of(diagnostic):
        if leaf.value.ndim if isinstance(leaf, Mean) else leaf.ndim > 1:
            leaf = Mean(mean_of(leaf), weight_of(group, leaf, 1))
        reduced.setdefault(group, {})[name] = leaf
    return reduced


def _merged(own: WeightedSums, own_media: dict[tuple[str, str], Media]) -> dict[str, Any]:
    """The means over all ranks, and each media value of the first rank that has it."""
    merged, media = WeightedSums(), dict[str, Media]()
    for sums, values in ranks.all_gather((trees.move(dict(own), CPU), own_media)):
        merged.merge(sums)
        media = {"/".join(key): value for key, value in values.items()} | media
    means = {key.lstrip("/"): value for key, value in means_of(merged.means()).items()}
    if "loss" not in means or not merged["", "loss"][1]:
        raise InvalidValueError(
            "The data to evaluate has a total weight of 0, so no example counts."
        )
    return {"loss": means.pop("loss"), **means, **media}
