"""How ranks agree, between two steps, whether to stop and what time it is."""

from collections.abc import Callable

from stoker._parallel import ranks


class StopConsensus:
    """Ranks all-reduce a stop flag asynchronously, and read the result one step later.

    Only a rank that wants to stop waits. If all want to, they stop there. If not, it continues with
    the others, who learn of its wish at the next vote, and all stop then. A vote with no step since
    the last one, as at either end of an epoch, is counted at once.
    """

    def __init__(self) -> None:
        self._step: int | None = None
        self._latest: Callable[[], list[float]] | None = None

    def vote(
        self, step: int, signal: int, reason: str | None, seconds: float
    ) -> tuple[int, str | None, float]:
        """This rank's signal, reason to stop and running time, as all have agreed on them."""
        wants_to_stop, previous = bool(signal or reason), self._latest
        self._latest = ranks.start_all_reduce_max(
            [signal, bool(reason), seconds, not wants_to_stop]
        )
        stepped, self._step = step != self._step, step
        if previous:
            signalled, stopped, seconds, _ = previous()
            unanimous = wants_to_stop and not self._latest()[3]
            if stepped and not (signalled or stopped or unanimous):
                return 0, None, seconds
        signalled, stopped, seconds, _ = self._latest()
        agreed = ranks.first_of_all(reason) if stopped else None
        return int(signalled), agreed, seconds
