"""The parts of a loop's state that belong to no one object. Their keys are part of the format."""

import functools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import nn

from stoker._algorithms.base import Algorithm, load_algorithm, schedule_free_of
from stoker._algorithms.schedule_free import exported_state
from stoker._checkpoint.run_state import Entry, RunState
from stoker._data.stream import DataStream
from stoker._loop.dispatcher import Dispatcher
from stoker._loop.extension import TrainingExtension, declared
from stoker._loop.recorder import Recorder
from stoker._loop.rng_isolation import RngIsolation
from stoker._loop.triggers import Condition, conditions_of
from stoker._media.base import with_references
from stoker._parallel import ranks
from stoker._run.writer import LiveReader, RunWriter
from stoker._utils.stateful import Accessor, Stateful, warn_of_lost_state, warn_of_other_keys


class LoopParts(NamedTuple):
    """The objects that last as long as a loop, over all its calls of `run()`."""

    writer: RunWriter
    recorder: Recorder
    isolation: RngIsolation
    dispatcher: Dispatcher
    profile: dict[str, Any]


@dataclass
class LoopState:
    """The counters, the log and the clock. Loading rewinds the history to them."""

    parts: LoopParts
    error_saver: Stateful

    def state_dict(self) -> dict[str, Any]:
        writer, recorder, isolation, _, profile = self.parts
        progress = writer.progress
        return {
            "status": progress.status,
            "row": with_references(writer.row(progress.step)),
            "sums": recorder.sums,
            "findings": len(LiveReader(writer).finding_rows()),
            "delivered": recorder.delivered,
            "seed": isolation.seed,
            "seconds": progress.elapsed(),
            "profile": profile,
            "timers": {name: [c.last_time for c in timers] for name, timers in self._timers()},
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        writer, recorder, isolation, _, profile = self.parts
        progress = writer.progress
        progress.restore(state["status"], state["seconds"])
        writer.rewind(
            progress.step, epochs=progress.epochs_done, findings=state["findings"], row=state["row"]
        )
        recorder.sums, recorder.delivered = state["sums"], state["delivered"]
        isolation.seed = state["seed"]
        extensions = profile["extensions"] | state["profile"]["extensions"]
        profile.update(state["profile"], extensions=extensions)
        self.error_saver.load_state_dict(state)
        for name, timers in self._timers():
            for timer, fired_at in zip(timers, state.get("timers", {}).get(name, ()), strict=False):
                timer.last_time = fired_at

    def _timers(self) -> Iterator[tuple[str, list[Condition]]]:
        for name, extension in self.parts.dispatcher.named.items():
            if timers := [c for c in conditions_of(extension) if c.trigger == "every_n_seconds"]:
                yield name, timers


@dataclass
class ExtensionStates:
    """The states of the extensions that keep one for each rank, or of the others, by name."""

    extensions: Mapping[str, TrainingExtension]
    per_rank: bool

    def state_dict(self) -> dict[str, Any]:
        return {
            name: extension.state_dict()
            for name, extension in self.extensions.items()
            if _has_own_state(extension)
            and declared(extension, "per_process_state", "state_dict") == self.per_rank
        }

    def load_state_dict(self, states: Mapping[str, Any]) -> None:
        """It takes the states of both kinds, as an extension may have changed its kind."""
        stateful = [
            name for name, extension in self.extensions.items() if _has_own_state(extension)
        ]
        for name, extension in self.extensions.items():
            if name in states:
                extension.load_state_dict(states[name])
                if name in stateful:
                    warn_of_lost_state(name, extension, states[name])
        if ranks.is_main():
            # Nothing is lost with an empty state.
            saved = [name for name in states if name in stateful or states[name] != {}]
            warn_of_other_keys("this run's extensions", saved, stateful)


def _has_own_state(extension: TrainingExtension) -> bool:
    return getattr(extension.state_dict, "__func__", None) is not TrainingExtension.state_dict


def run_state(
    algorithm: Algorithm,
    stream: DataStream,
    parts: LoopParts,
    error_saver: Stateful,
    more: Iterable[Entry],
) -> RunState:
    """The random state comes last, because loading the others may draw random numbers."""
    status, extensions = parts.writer.progress.status, parts.dispatcher.active()
    stop_reason = Accessor(lambda: status["stop_reason"], lambda r: status.update(stop_reason=r))
    whole = Accessor(algorithm.state_dict, lambda state: load_algorithm(algorithm, state))
    entries = [
        Entry("loop", LoopState(parts, error_saver), label="log"),
        Entry("loop", error_saver, per_rank=True),
        Entry("algorithm", whole, modules=algorithm.find_parts(nn.Module).keys() - {""}),
        Entry("extensions", ExtensionStates(extensions, False)),
        Entry("extensions", ExtensionStates(extensions, True), per_rank=True),
        *more,
        Entry("data", stream, per_rank=True),
        Entry("stop_reason", stop_reason, per_rank=True),
        Entry("random", parts.isolation, per_rank=True),
    ]
    optimizers = schedule_free_of(algorithm)
    export = functools.partial(exported_state, algorithm.model, optimizers) if optimizers else None
    return RunState(algorithm.model, entries, export, algorithm.find_parts(nn.Module).values())
