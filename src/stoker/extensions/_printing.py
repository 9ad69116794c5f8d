"""A table of the run, one line an epoch."""

import collections
import math
import shutil
from collections.abc import Mapping
from typing import Any, ClassVar

from stoker._loop.controls import controls_of
from stoker._loop.extension import is_watched
from stoker._loop.triggers import Condition, SimpleExtension, conditions_of
from stoker._media.base import Media
from stoker._run.folder import shown
from stoker._run.matrices import with_matrices
from stoker._text import format_count, format_duration, format_number, printable
from stoker.extensions._spacing import Spacing

# Too many for a line; `stoker show` and `stoker view` have them.
_DETAILS = ("batch/", "time/", "system/", "weights/", "grads/", "updates/", "activations/")
_OWN_STATUS = {"state", "iterations_done", "epochs_done", "epoch_started", "batches_in_epoch"}
_OWN_STATUS |= {"limit_epochs", "limit_steps", "batches_per_epoch"}
_OWN_STATUS |= {"best_scores", "stop_reason", "error", "resume_check", "profiler"}
_LONGEST_LIST, _PIPE_WIDTH = 40, 200
_MARKS = {
    "before_training": "Before training",
    "before_epoch": "Before the epoch",
    "on_resumption": "Resumed",
    "on_interrupt": "Interrupted",
    "after_training": "Finished",
    "on_error": "Failed",
}


class Printing(SimpleExtension):
    """Prints the run's status and the current row of the log.

    After an epoch or a batch, it prints one line of a table. Before the first epoch, on a resume,
    on an interrupt and at the end, it prints a short list under a heading.

    Keys that start with `_` are hidden, and columns that do not fit the terminal are left out. With
    the default triggers, epochs after the first hundred print at most one line per second.

    Args:
        **triggers: When to fire, as described under `SimpleExtension`.
    """

    stage = "show"
    main_process_only = True
    default_triggers: ClassVar[dict[str, Any]] = {
        "before_first_epoch": True,
        "on_resumption": True,
        "after_epoch": True,
        "on_interrupt": True,
        "after_training": True,
    }
    _logs_custom_keys = False

    def __init__(self, **triggers: Any) -> None:
        super().__init__(**triggers)
        self._columns: list[str] = []
        self._header = ""
        self._shown: tuple[int, dict[str, Any]] = (-1, {})
        self._resumed_at: tuple[int, dict[str, Any]] | None = None
        self._shown_status: dict[str, Any] = {}
        self._spacing = Spacing()
        self._epoch_keys: set[str] = set()

    def _condition_holds(self, condition: Condition) -> bool:
        triggers = {each.trigger for each in conditions_of(self)}
        if condition.trigger == "after_epoch" and triggers >= Printing.default_triggers.keys():
            loop, before = self.main_loop, self._epoch_keys
            self._epoch_keys = set(self._values())
            # A score that comes only now and then is shown when it does.
            if self._spacing.is_too_soon(loop.progress) and self._epoch_keys <= before:
                return False
            self._spacing.note(loop.progress)
        return super()._condition_holds(condition)

    def do(self, which_callback: str, *args: Any) -> None:
        lines = self._block(which_callback) if which_callback in _MARKS else self._table_lines()
        if lines:
            print("\n".join(printable(line, lines=True).rstrip() for line in lines), flush=True)

    def _values(self) -> dict[str, Any]:
        row = with_matrices(_visible(self.main_loop.log.current_row))
        values = {key: value for key, value in row.items() if not key.startswith(_DETAILS)}
        if "train/loss" not in row:
            batch = {k: v for k, v in row.items() if k.startswith("batch/") and k != "batch/lr"}
            values = batch | values
        ordered = sorted(values, key=lambda key: not key.startswith(("batch/", "train/")))
        return {key: values[key] for key in ordered}

    def _extra_status(self) -> dict[str, Any]:
        status = _visible(self.main_loop.log.status)
        if not status["skipped_steps"]:
            del status["skipped_steps"]
        return {name: value for name, value in status.items() if name not in _OWN_STATUS}

    def _block(self, callback: str) -> list[str]:
        loop, status = self.main_loop, self.main_loop.log.status
        steps, epochs = status["iterations_done"], status["epochs_done"]
        mark = _MARKS[callback]
        if callback == "on_resumption":
            kind = "resume" if is_watched(loop) else controls_of(loop).persistence.resumption
            if kind == "rollback":
                self._header = ""
                return [
                    f"Rolled back to the nearest saved state, at step {steps}. Any good steps "
                    "after it are repeated."
                ]
            mark = "Starting the fork" if kind == "fork" else mark
            self._resumed_at = (steps, self._values())
        elif callback == "after_training" and self._resumed_at == (steps, self._values()):
            return [f"Finished at step {steps}: there was nothing left to do."]
        heading = f"{mark} at step {steps}"
        if epochs:
            heading += f", after {format_count(epochs, 'epoch')}"
        if callback == "before_epoch" and not steps:
            heading = f"Before the first epoch: {self._plan()}"
        elif callback == "after_training":
            heading += f", in {format_duration(loop.progress.elapsed())}"
        if status["stop_reason"]:
            heading += f". Stopped: {status['stop_reason']}"
        self._shown_status = self._extra_status()
        values = self._values()
        shown = {k: _cell(v) for k, v in _distinct(values, []).items()}
        listed = set(sorted(shown, key=_rank)[:_LONGEST_LIST])
        left_out = len(shown) - len(listed)
        shown = {key: text for key, text in shown.items() if key in listed}
        shown |= {key: _cell(value) for key, value in self._shown_status.items()}
        for key, best in status.get("best_scores", {}).items():
            shown.pop(f"best/{key}", None)
            shown[f"best {key}"] = f"{_cell(best['value'])} (step {best['step']})"
        width = max(map(len, shown), default=0)
        lines = [f"{heading}.", *(f"  {key:<{width}}  {text}" for key, text in shown.items())]
        lines += _more(left_out)
        if callback == "on_resumption" and status["stop_reason"]:
            lines.append("  To continue past that stop, pass resume='override'.")
        if callback == "on_interrupt" and any(other.stage == "save" for other in loop.extensions):
            lines.append("Run the same command to resume.")
        gap, self._header = [""] if self._header else [], ""
        return gap + lines + ([""] if callback in ("before_epoch", "on_resumption") else [])

    def _plan(self) -> str:
        loop, status = self.main_loop, self.main_loop.log.status
        parts = []
        if status["limit_epochs"] is not None:
            each = status["batches_per_epoch"]
            of = f" of {format_count(each, 'step')}" if each else ""
            parts.append(f"up to {format_count(status['limit_epochs'], 'epoch')}{of}")
        if status["limit_steps"] is not None:
            parts.append(f"up to {format_count(status['limit_steps'], 'step')}")
        if device := getattr(loop.algorithm, "device", None):
            parts.append(f"on {device}")
        if loop.log.run_dir:
            parts.append(f"recorded in {_short_path(loop.log.run_dir)}")
        return ", ".join(parts) or "no limit"

    def _table_lines(self) -> list[str]:
        loop, status = self.main_loop, self.main_loop.log.status
        step, values = status["iterations_done"], self._values()
        if self._shown == (step, values):
            return []
        self._shown = (step, values)
        values = {key: value for key, value in values.items() if not isinstance(value, Media)}
        notes = {key: value for key, value in values.items() if isinstance(value, str)}
        extra = self._extra_status()
        notes |= {k: v for k, v in extra.items() if _cell(self._shown_status.get(k)) != _cell(v)}
        self._shown_status = extra
        numbers = _distinct({k: v for k, v in values.items() if k not in notes}, self._columns)
        self._columns = list(dict.fromkeys([*self._columns, *numbers]))

        epoch, most = loop.progress.epoch, loop.progress.total_steps
        digits = len(str(status["limit_epochs"] or 100))
        cells = [("", f"epoch {epoch:>{digits}}", 0), ("step", str(step), len(str(most or 10**5)))]
        titles, columns = (
            _titles(self._columns),
            shutil.get_terminal_size((_PIPE_WIDTH, 24)).columns,
        )
        room = columns - sum(max(len(title), len(text), n) + 2 for title, text, n in cells) - 7
        fitting = _fitting(titles, room)
        cells += [(titles[key], _cell(numbers.get(key, "")), 9) for key in fitting]
        cells.append(("time", format_duration(loop.progress.elapsed()), 7))
        rate = loop.log.current_row.get("batch/lr")
        taken = sum(max(len(title), len(text), least) + 2 for title, text, least in cells)
        if rate is not None and taken + 8 <= shutil.get_terminal_size((120, 24)).columns:
            cells.insert(-1, ("lr", f"{rate:.2e}", 8))
        widths = [max(len(title), least or len(text)) for title, text, least in cells]
        header = "  ".join(map(str.rjust, [title for title, _, _ in cells], widths))
        line = "  ".join(map(str.rjust, [text for _, text, _ in cells], widths))
        lines = [line]
        if header != self._header:
            lines = [*_more(len(titles) - len(fitting)), header, line]
        self._header = header
        return lines + [f"  {key}: {_cell(value)}" for key, value in notes.items()]


def _rank(key: str) -> tuple[bool, bool]:
    """Each set's loss matters most, and then what was not measured on the training data."""
    return key.partition("/")[2] != "loss", key.startswith(("batch/", "train/"))


def _fitting(titles: dict[str, str], room: int) -> list[str]:
    chosen = set()
    for key in sorted(titles, key=_rank):
        if (width := max(len(titles[key]), 9) + 2) <= room:
            chosen.add(key)
            room -= width
    return [key for key in titles if key in chosen]


def _more(count: int) -> list[str]:
    return [f"  Not shown: {format_count(count, 'more key')} of the log."] if count else []


def _visible(values: Mapping[str, Any]) -> dict[str, Any]:
    return {str(k): v for k, v in values.items() if str(k)[:1] != "_" and "/_" not in str(k)}


def _distinct(values: dict[str, Any], kept: list[str]) -> dict[str, Any]:
    """Without a `<set>/loss/<name>` that only repeats `<set>/loss`."""

    parents = (key[:end] for key in values for end, letter in enumerate(key) if letter == "/")
    children, columns = collections.Counter(parents), set(kept)

    def repeats(key: str) -> bool:
        whole = key.rpartition("/")[0]
        pair: tuple[Any, Any] = (values[key], values.get(whole))
        alone = children[whole] == 1
        numbers = all(isinstance(value, float) for value in pair)
        return whole.endswith("/loss") and alone and numbers and math.isclose(*pair, rel_tol=1e-6)

    return {key: value for key, value in values.items() if key in columns or not repeats(key)}


def _titles(keys: list[str]) -> dict[str, str]:
    """`train/accuracy` for `train/metric/accuracy`, where that is not ambiguous."""
    short = [key.replace("/metric/", "/", 1).replace("/loss/", "/", 1) for key in keys]
    counts = collections.Counter(short)
    return {k: s if counts[s] == 1 else k for k, s in zip(keys, short, strict=True)}


def _cell(value: Any) -> str:
    return format_number(value) if isinstance(value, float) else str(value).replace("\n", "\n    ")


def _short_path(path: Any) -> str:
    is_near = path.is_relative_to(path.cwd()) and shown(path) == str(path)
    return str(path.relative_to(path.cwd()) if is_near else shown(path))
