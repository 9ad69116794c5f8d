"""Keeping an address up to date with the cache in which a run trains."""

import time
from collections.abc import Callable, Collection

from stoker._checkpoint.retention import Retention
from stoker._checkpoint.store import MANIFEST_FILE
from stoker._errors import RunFolderError, StokerError, warn
from stoker._mirror.cache import CACHE_VARIABLE, Cache
from stoker._mirror.job import Job
from stoker._mirror.transfers import Transfers
from stoker._remote import lease
from stoker._remote.address import Address
from stoker._remote.storage import Storage, StorageError
from stoker._run.claim import LostFolderError, is_locked
from stoker._run.schema import CHECKPOINTS_FOLDER, HISTORY_FILE
from stoker._run.writer import RunWriter

_MIRROR_SECONDS = 30.0
_PATIENCE_SECONDS = 60.0  # At the end of a run, an outage is waited out for so long.
_UNANSWERED_SECONDS = 15.0  # A store that hangs gives no error for minutes.
_CLOSING_SECONDS = 5.0


class Mirror:
    """One turn as the writer of an address. It knows nothing of ranks or of the main loop.

    Make it before the writer opens its folder, which is `cache_folder(address)`: that takes the
    lease and fills the cache. `begin` once the run is accepted; until then nothing is uploaded.
    `report` now and then, `finish` after the last commit, and `close` before the writer closes.
    """

    def __init__(self, address: Address, writer: RunWriter) -> None:
        assert writer.run_dir is not None
        self._address, self._writer, self._folder = address, writer, writer.run_dir
        if is_locked(self._folder):  # It may be paused, and would then lose its lease for nothing.
            raise RunFolderError(
                f"The run at {address} is in use: another process holds its cache, {self._folder}. "
                "Wait for it or stop it, or choose another run_dir."
            )
        _refuse_clashes(address, Storage(address).files())
        self._lease = lease.Lease(Storage(address))
        self._beats = Job("lease", self._fenced(self._lease.renew), lease.BEAT_SECONDS)
        self._uploads: list[Job] = []
        self._gave_up: RunFolderError | None = None
        self._is_in_outage = self._has_warned_of_deletion = False
        try:
            self._cache = Cache(self._folder)
            self._transfers = Transfers(Storage(address, self._lease.require), self._cache, writer)
            self._transfers.download(self._lease.author)
        except BaseException as error:
            self.close(wait=False)
            if isinstance(error, OSError) and not isinstance(error, StokerError):
                raise RunFolderError(
                    f"Cannot fill {self._folder}, the cache of {address}: {error}. Set "
                    f"{CACHE_VARIABLE} to a writable folder with room for the checkpoints."
                ) from error
            raise

    def begin(self) -> None:
        """From here on, any other machine's cache of this address is out of date."""
        self._lease.author = self._cache.id
        self._lease.renew()
        self._uploads = [
            Job("upload-files", self._fenced(self._transfers.upload_files), _MIRROR_SECONDS),
            Job("upload-history", self._fenced(self._transfers.upload_history), _MIRROR_SECONDS),
        ]
        self.upload_soon()

    def upload_soon(self) -> None:
        """Begin to upload what has changed. It does not wait."""
        for job in self._uploads:
            job.ask()

    def note_checkpoint(self, step: int, retention: Retention | None) -> None:
        """The cache has a new checkpoint. Once it is uploaded, `retention` holds there too."""
        if retention:
            self._transfers.retention = (step, retention)
        for job in self._uploads[:1]:
            job.ask()

    def drop_after(self, step: int) -> None:
        """The cache has dropped its checkpoints after `step`. Wait until the store has, too."""
        self._transfers.cut, self._transfers.retention = step, None
        self.finish()

    def report(self) -> None:
        """Give the threads' warnings, in the calling thread. An outage gets one."""
        if not self._uploads or self._writer.lost_folder():
            return
        problem, was_in_outage = self._problem(), self._is_in_outage
        self._is_in_outage = bool(problem)
        if problem and not was_in_outage:
            warn(
                f"Uploads are delayed. {problem} Nothing is lost so far: the run is in "
                f"{self._folder}, and Stoker keeps trying."
            )
        error = self._transfers.undeleted
        if error and not problem and not self._has_warned_of_deletion:
            self._has_warned_of_deletion = True
            warn(f"Could not delete an old file. {error} Later saves try again.")

    def wait(self) -> None:
        """Until the store has all that the cache has, or an outage has lasted too long."""
        for job in self._uploads:  # The history comes last, as it lists the checkpoints.
            if self._gave_up:
                break
            job.ask()
            started, first_failure = time.monotonic(), None
            while not (job.is_done or self._gave_up):
                self.report()
                if job.failure:
                    first_failure = first_failure or time.monotonic()
                # A try that is under way may succeed, however long it takes, if the store answers.
                failing = job.failed_at - first_failure if first_failure else 0.0
                silent = time.monotonic() - max(started, self._lease.renewed_at)
                self._gave_up = self._writer.lost_folder()
                if not self._gave_up and max(failing, silent) >= _PATIENCE_SECONDS:
                    self._gave_up = self._incomplete(self._problem())
                time.sleep(0.005)
        if self._gave_up:  # The history must not then say "finished".
            for job in self._uploads:
                job.stop()
        self.report()

    def finish(self) -> None:
        """`wait`, and raise unless the store then has it all."""
        self.wait()
        if error := self._gave_up:
            self._stop_uploads()
            raise error

    def close(self, *, wait: bool) -> None:
        """End the turn. Without `wait`, what is not uploaded stays in the cache for the next."""
        try:
            if wait and self._uploads:
                try:
                    self.finish()
                except RunFolderError as error:  # Another error may be on its way out.
                    if not self._writer.lost_folder():  # That would be the other error.
                        warn(str(error))
            elif self._uploads:
                warn(str(self._incomplete("The run did not wait for its uploads.")))
        finally:
            self._stop_uploads()
            self._beats.stop()
            self._lease.close()
            release = Job("lease", self._lease.release, lease.BEAT_SECONDS)
            release.ask()  # In a thread, because the store may hang.
            deadline = time.monotonic() + (0 if self._beats.failure else _CLOSING_SECONDS)
            while not release.is_done and time.monotonic() < deadline:
                time.sleep(0.005)
            release.stop()

    def _stop_uploads(self) -> None:
        while self._uploads:
            self._uploads.pop().stop()

    def _problem(self) -> str | None:
        for job in (*self._uploads, self._beats):
            if error := job.failure:
                return str(error) if isinstance(error, StorageError) else f"{error!r}."
        silence = time.monotonic() - self._lease.renewed_at
        if silence > _UNANSWERED_SECONDS:
            return f"{self._address} has not answered for {silence:.0f} seconds."
        return None

    def _incomplete(self, cause: str | None) -> RunFolderError:
        return RunFolderError(
            f"The last upload to {self._address} was not made, so the run there may be behind. "
            f"{cause or ''} All of it is in {self._folder}. Run the same command again on this "
            "machine to upload it, or copy that folder before the machine goes away."
        )

    def _fenced(self, work: Callable[[], None]) -> Callable[[], None]:
        """A lost lease ends the run as a lost folder does, with a rescue of its last weights."""

        def attempt() -> None:
            try:
                work()
            except LostFolderError as error:
                if self._uploads:
                    self._writer.give_up(error)
                raise

        return attempt


def _refuse_clashes(address: Address, names: Collection[str]) -> None:
    """As a local folder does. The run would otherwise delete or hide what is not its own."""
    if HISTORY_FILE in names:
        return
    is_leased = any(name.startswith(f"{lease.LEASE_FOLDER}/") for name in names)
    for name in names:
        first, _, rest = name.partition("/")
        if first == CHECKPOINTS_FOLDER and (not is_leased or name.endswith(MANIFEST_FILE)):
            raise RunFolderError(
                f"{address} holds {name}, but no {HISTORY_FILE}. Restore that, or choose another "
                "run_dir; load_weights() still reads Stoker's checkpoints."
            )
        if rest == HISTORY_FILE:
            raise RunFolderError(
                f"{address} holds other runs, such as {first!r}, which a run here would hide from "
                "`stoker ls` and the viewer. Choose a folder inside it as run_dir."
            )
