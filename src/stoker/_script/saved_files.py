"""Keeping the files that a script would overwrite, move or delete in its first epochs."""

import os
import shutil
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from stoker._probing.sandbox import in_sandbox
from stoker._watch.patches import intercepting

_MODELS = (".pt", ".pth", ".ckpt", ".safetensors", ".bin", ".tar", ".pkl")
_BESIDE_MODELS = ("trainer_state.json", "config.json")  # They belong to a Hugging Face checkpoint.


class SavedFiles:
    """An older file gets a hidden twin before it is lost. The parent process restores that.

    Args:
        projects: in these folders every file is kept. Elsewhere only saved models are.
        own: the examination's folder, which may lie within one of them.
        note_backup: it gets a file's path and its twin's.
        refuse: it gets the reason why a file cannot be kept, and ends the process.
    """

    def __init__(
        self,
        projects: Iterable[str],
        own: Path,
        note_backup: Callable[[str, str], None],
        refuse: Callable[[str], None],
    ) -> None:
        self._projects = [Path(os.path.realpath(folder)) for folder in projects]
        self._own, self._pid = own.resolve(), os.getpid()
        self._note_backup, self._refuse = note_backup, refuse
        self._met: set[Path] = set()
        self._twins: set[Path] = set()
        self._is_busy, self._started = False, time.time()

    @contextmanager
    def attached(self) -> Iterator[None]:
        sys.addaudithook(self._audit)
        with ExitStack() as stack:
            for owner in (torch, torch.jit, torch.jit.RecursiveScriptModule):  # type: ignore[attr-defined]
                if hasattr(owner, "save"):  # Torch 2.16 no longer has `torch.jit.save`.
                    stack.enter_context(intercepting(owner, "save", self._save))
            stack.enter_context(intercepting(safetensors.torch, "save_file", self._save))
            yield

    def _save(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        """These write from C++ or Rust, which no audit hook sees."""
        target = args[1] if args[1:] else kwargs.get("f", kwargs.get("filename"))
        self._keep(target, is_model=True, is_rewritten=True)
        return original(*args, **kwargs)

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and arguments[2] & (os.O_TRUNC | os.O_EXCL):
            self._keep(arguments[0], is_rewritten=True)
        elif event == "os.rename" and arguments[2:] == (-1, -1):
            self._keep(arguments[0], is_rewritten=True)  # That may happen under its new name.
            self._keep(arguments[1])
        elif event == "os.remove" and arguments[1] == -1:
            self._keep(arguments[0])
        elif event == "shutil.rmtree":
            self._check_folder(arguments[0])

    def _keep(self, target: Any, *, is_model: bool = False, is_rewritten: bool = False) -> None:
        path = self._path_of(target)
        if path is None or path in self._met or not (is_model or self._matters(path)):
            return
        self._met.add(path)
        if not os.path.isfile(path):
            return
        twin = path.with_name(f".before-doctor-{self._pid}-{len(self._twins)}")
        self._twins.add(twin)
        self._is_busy = True
        try:
            _duplicate(path, twin, may_link=not (is_rewritten or os.path.islink(target)))
            self._note_backup(str(path), str(twin))
        except OSError as error:
            with suppress(OSError):
                twin.unlink()
            if os.access(path, os.W_OK):  # Otherwise the script's own call will fail.
                self._refuse(f"{path} could not be copied before it is changed ({error.strerror})")
        finally:
            self._is_busy = False

    def _check_folder(self, target: Any) -> None:
        """The twins would go with the folder."""
        if (folder := self._path_of(target)) is None:
            return
        for path in folder.rglob("*"):
            is_older_model = path.name.endswith(_MODELS) and path not in self._met
            if path in self._twins or (is_older_model and path.lstat().st_mtime < self._started):
                self._refuse(f"it was about to delete {folder}, which holds an earlier run's files")

    def _path_of(self, target: Any) -> Path | None:
        is_path = isinstance(target, str | bytes | os.PathLike)
        if not is_path or self._is_busy or in_sandbox() or os.getpid() != self._pid:
            return None
        path = Path(os.path.realpath(os.fsdecode(target)))
        return None if path.is_relative_to(self._own) else path

    def _matters(self, path: Path) -> bool:
        if path.name.endswith(_MODELS + _BESIDE_MODELS):
            return True
        inner = (path.relative_to(x).parts for x in self._projects if path.is_relative_to(x))
        # Hidden folders hold caches and environments.
        return any(not any(part.startswith((".", "__")) for part in parts) for parts in inner)


def _duplicate(path: Path, twin: Path, *, may_link: bool) -> None:
    if may_link:
        with suppress(OSError):
            os.link(path, twin)
            return
    shutil.copy2(path, twin)
