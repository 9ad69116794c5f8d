"""A script that calls `fit` or `watch` itself. Its first run is examined, in a folder apart."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from stoker._forking import fork
from stoker._loop.main_loop import MainLoop
from stoker._script.examination import Examination
from stoker._watch import run as watching
from stoker._watch.patches import intercepting
from stoker._watch.sites import user_site
from stoker.extensions import Doctor, TrainingExtension


class _Progress(TrainingExtension):
    """Tells the examination of each step, and asks for the stop."""

    uses_rng = per_process_state = _logs_custom_keys = False

    def __init__(self, examination: Examination) -> None:
        super().__init__()
        self._examination = lambda: examination  # A resume check would search an attribute.

    def before_training(self) -> None:
        loop, examination = self.main_loop, self._examination()
        examination.follow(loop.log, loop.algorithm.model)
        examination.note_parts(loop.algorithm, loop.data)

    def after_batch(self, batch: Any) -> None:
        examination = self._examination()
        examination.steps += 1
        examination.note_progress()
        if examination.steps >= examination.limit:
            self.main_loop.request_stop("stoker doctor has seen enough")


class OwnRuns:
    """The script's real folder would be resumed, or be left with a stopped run.

    The script is ended with its run, as what follows may read that folder.
    """

    def __init__(self, examination: Examination, on_start: Callable[[], None]) -> None:
        self._examination, self._on_start = examination, on_start
        self._count = 0
        self._runs: list[watching.WatchedRun] = []

    @contextmanager
    def attached(self) -> Iterator[None]:
        with (
            intercepting(MainLoop, "__init__", self._make_loop),
            intercepting(MainLoop, "run", self._run_loop),
            intercepting(fork, "make_fork", lambda *_: None),  # As a resume, it starts from step 0.
            intercepting(watching, "watch", self._watch),
            intercepting(watching.WatchedRun, "step", self._step),
            intercepting(watching.WatchedRun, "__exit__", self._leave),
        ):
            yield

    def _folder_for(self, run_dir: Any) -> Any:
        if run_dir is None:
            return None
        if "://" not in str(run_dir):  # The script may put files of its own there.
            with suppress(OSError, TypeError):
                Path(run_dir).expanduser().mkdir(parents=True, exist_ok=True)
        self._count += 1
        return self._examination.folder / f"run-{self._count}"

    def _extended(self, extensions: Any) -> list[Any]:
        self._on_start()
        self._examination.sites.setdefault("loss", user_site())
        own = list(extensions)
        doctor = [] if any(isinstance(each, Doctor) for each in own) else [Doctor()]
        return [*own, *doctor, _Progress(self._examination)]

    def _make_loop(
        self,
        original: Any,
        loop: MainLoop,
        algorithm: Any,
        data: Any,
        extensions: Any = (),
        **rest: Any,
    ) -> None:
        rest["run_dir"] = self._folder_for(rest.get("run_dir"))
        original(loop, algorithm, data, self._extended(extensions), **rest)

    def _run_loop(self, original: Any, loop: MainLoop, *args: Any, **kwargs: Any) -> None:
        original(loop, *args, **kwargs)
        self._end()

    def _watch(
        self, original: Any, model: Any, optimizer: Any, run_dir: Any = None, **rest: Any
    ) -> Any:
        rest |= {"extensions": self._extended(rest.get("extensions", ())), "start_step": None}
        self._runs.append(run := original(model, optimizer, self._folder_for(run_dir), **rest))
        return run

    def _step(self, original: Any, run: Any, *args: Any, **kwargs: Any) -> None:
        original(run, *args, **kwargs)
        if run in self._runs and self._examination.steps >= self._examination.limit:
            run.__exit__(None, None, None)

    def _leave(self, original: Any, run: Any, kind: Any, error: Any, traceback: Any) -> None:
        original(run, kind, error, traceback)
        if run in self._runs and error is None:
            self._end()

    def _end(self) -> None:
        if self._examination.steps:
            is_cut = self._examination.steps >= self._examination.limit
            self._examination.end_process("stopped" if is_cut else "run ended")
