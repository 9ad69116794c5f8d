"""Tables of several runs, for `stoker ls` and `stoker compare`."""

import math
from collections import Counter
from collections.abc import Sequence
from pathlib import PurePath

from rich.console import Console
from rich.text import Text

from stoker._cli import terminal
from stoker._cli.code import code_columns
from stoker._cli.terminal import Column, text
from stoker._reports.summary import Summary, all_scores, score_text, setting_text
from stoker._text import printable

_SCORES_LISTED, _LATE_VALUES_LISTED = 2, 4


def print_listing(runs: Sequence[Summary]) -> None:
    console = terminal.make_console()
    lead = [
        Column("run", [text(run["name"], "bold") for run in runs]),
        Column("state", [terminal.state_text(run) for run in runs]),
        Column("done", [text(_percentage(run["progress"])) for run in runs], right=True),
    ]
    counts = [
        Column("epoch", [text(score_text(run["epoch"])) for run in runs], right=True),
        Column("step", [text(score_text(run["step"])) for run in runs], right=True),
        Column("time", [terminal.duration_text(run["seconds"]) for run in runs], right=True),
    ]
    scores = [_score_columns(runs, key) for key in _leading_scores(runs)]
    findings = [Column("findings", [_findings(run) for run in runs]), *_tags(runs)]
    notes = [text(run["note"].partition("\n")[0], limit=40) for run in runs]
    remarks = [Column("note", notes)] if any(notes) else []

    origins = [text(_origin(run, runs), limit=40) for run in runs]
    forks = [Column("forked from", origins)] if any(run["origin"] for run in runs) else []

    def columns() -> list[Column]:
        return [*lead, *counts, *(column for pair in scores for column in pair), *findings, *forks]

    # A narrow terminal loses the least telling columns first.
    for spare, least in ((remarks, 0), (counts, 2), (counts, 1), (scores, 1), (counts, 0)):
        if console.is_terminal and terminal.table_width(columns() + remarks) > console.width:
            del spare[least:]
    terminal.print_table(console, columns() + remarks)
    print_damage(console, runs)


def print_comparison(runs: Sequence[Summary], differing: Sequence[str]) -> None:
    console = terminal.make_console()
    columns = [Column("run", [text(run["name"], "bold") for run in runs])]
    columns += [setting_column(runs, name) for name in differing]
    columns += code_columns(runs)
    keys = all_scores(runs)
    for key in keys:
        last_only = key.startswith("train/") and not keys[0].startswith("train/")
        columns += _score_columns(runs, key)[: 1 if last_only else 2]
    columns.append(Column("step", [text(score_text(run["step"])) for run in runs], right=True))
    columns.append(Column("state", [terminal.state_text(run) for run in runs]))
    terminal.print_table(console, columns + _tags(runs))
    if not differing and len(runs) > 1:
        console.print(Text("\nNo recorded setting differs. fit(config=...) records more.", "dim"))
    print_damage(console, runs)


def setting_column(rows: Sequence[Summary], name: str) -> Column:
    values = [setting_text(r["settings"][name]) if name in r["settings"] else "-" for r in rows]
    heading = "\n".join(part for part in printable(name).rpartition(".")[::2] if part)
    return Column(heading, [text(value, "cyan", limit=40) for value in values])


def _leading_scores(runs: Sequence[Summary]) -> list[str]:
    """The scores that most runs have; those of a validation set come before training's."""
    shared = Counter(key for run in runs for key in run["scores"])
    keys = sorted(all_scores(runs), key=lambda key: -shared[key])
    late = [key for key in keys if any("late_step" in run["scores"].get(key, ()) for run in runs)]
    keys = [key for key in keys if key not in late]
    held_out = [key for key in keys if not key.startswith("train/")]
    # Training's loss is added if some run would show nothing otherwise.
    chosen = held_out[:_SCORES_LISTED] or keys[:_SCORES_LISTED]
    blank = [run for run in runs if not set(chosen) & set(run["scores"])]
    if any("train/loss" in run["scores"] for run in blank):
        chosen.append("train/loss")
    return chosen + late[:_LATE_VALUES_LISTED]


def _score_columns(runs: Sequence[Summary], key: str) -> list[Column]:
    """The last value and, if it is known which way is better, the best; the winner stands out."""
    scores = [run["scores"].get(key, {}) for run in runs]
    newest = [text(score_text(score.get("last"))) for score in scores]
    last = Column(terminal.score_heading(key), newest, right=True)
    ranked = [score for score in scores if score.get("best") is not None]
    if not ranked:
        return [last]
    top = (max if ranked[0]["mode"] == "max" else min)(score["best"] for score in ranked)
    cells = [
        text(score_text(best), "bold green" if best == top and len(ranked) > 1 else "")
        for best in (score.get("best") for score in scores)
    ]
    if all("late_step" in score and score["last"] == score["best"] for score in scores if score):
        return [Column(last.heading, cells, right=True)]
    return [last, Column("best", cells, right=True)]


def _tags(runs: Sequence[Summary]) -> list[Column]:
    cells = [text(", ".join(run["tags"]), "magenta", limit=40) for run in runs]
    return [Column("tags", cells)] if any(cells) else []


def _findings(run: Summary) -> Text:
    return Text(", ").join(
        Text(f"{n} {severity}{'s' if n > 1 else ''}", terminal.SEVERITY_STYLES[severity])
        for severity, n in run["finding_counts"].items()
        if n
    )


def _origin(run: Summary, runs: Sequence[Summary]) -> str:
    """A parent that is listed too goes by its name there, and another by its folder's."""
    if not (origin := run["origin"]):
        return ""
    names = (other["name"] for other in runs if other["path"] == origin["run"])
    return f"{next(names, PurePath(origin['run']).name)} at {origin['step']:,}"


def _percentage(fraction: float | None) -> str:
    return "" if fraction is None else f"{math.floor(fraction * 100 + 1e-9)}%"


def print_damage(console: Console, runs: Sequence[Summary]) -> None:
    for run in runs:
        if run["state"] == "damaged":
            line = Text("\n") + text(f"{run['name']}: ", "red") + text(run["error"])
            console.print(line, soft_wrap=True)
