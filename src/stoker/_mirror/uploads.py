"""The mirror as the main loop sees it. All ranks make the same calls, and the main one uploads."""

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from stoker._checkpoint.retention import Retention
from stoker._mirror.mirror import Mirror
from stoker._parallel import ranks
from stoker._remote.address import Address
from stoker._run.writer import RunWriter


class Uploads:
    """Without an address it does nothing."""

    def __init__(self, address: Address | None, writer: RunWriter) -> None:
        self._address, self._writer = address, writer
        self._mirror: Mirror | None = None

    @contextmanager
    def mirroring(self) -> Iterator[None]:
        """Around a run. After a second Ctrl-C or SIGTERM it does not wait for the store."""

        def take() -> None:
            assert self._address
            self._mirror = Mirror(self._address, self._writer)

        may_wait = True
        try:
            if self._address:
                ranks.run_on_main(take)
            yield
        except BaseException as error:
            is_exit = isinstance(error, SystemExit) and error.code != 128 + signal.SIGTERM
            may_wait = is_exit or isinstance(error, Exception)
            raise
        finally:
            mirror, self._mirror = self._mirror, None
            if mirror:
                mirror.close(wait=may_wait)

    def note_checkpoint(self, step: int, retention: Retention | None) -> None:
        if self._mirror:
            self._mirror.note_checkpoint(step, retention)

    def drop_after(self, step: int) -> None:
        self._on_main(lambda mirror: mirror.drop_after(step))

    def report(self) -> None:
        if self._mirror:
            self._mirror.report()

    def begin(self) -> None:
        self._on_main(Mirror.begin)

    def wait(self) -> None:
        self._on_main(Mirror.wait)

    def finish(self) -> None:
        """The other ranks wait too, as a launcher ends the whole job when one of them exits."""
        self._on_main(Mirror.finish)

    def _on_main(self, method: Callable[[Mirror], None]) -> None:
        if self._address:
            ranks.run_on_main(lambda: method(self._mirror) if self._mirror else None)
