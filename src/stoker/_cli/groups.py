"""The table of `stoker compare --group-by`."""

from collections import Counter
from collections.abc import Sequence

from rich.text import Text

from stoker._cli import terminal
from stoker._cli.listing import print_damage, setting_column
from stoker._cli.terminal import Column, glyph, text
from stoker._reports.summary import Summary, all_scores, differing_settings, score_text


def print_groups(groups: Sequence[Summary], names: Sequence[str], runs: Sequence[Summary]) -> None:
    console = terminal.make_console()
    by_name = {run["name"]: run for run in runs}
    members = [[by_name[name] for name in group["runs"]] for group in groups]
    columns = [setting_column(groups, name) for name in names]
    columns.append(Column("runs", [text(len(some)) for some in members], right=True))
    keys = all_scores(runs)
    for key in keys:
        columns.append(Column(terminal.score_heading(key), _cells(groups, key, "last")))
        has_mode = any(group["scores"].get(key, {}).get("mode") for group in groups)
        if has_mode and (keys[0].startswith("train/") or not key.startswith("train/")):
            columns.append(Column("best", _cells(groups, key, "best")))
    columns.append(Column("step", [_steps(some) for some in members], right=True))
    columns.append(Column("state", [_states(some) for some in members]))
    terminal.print_table(console, columns, repeat=len(names))

    legend = f"Mean {glyph('±', '+-')} standard deviation of the runs with a finite score."
    if mixed := dict.fromkeys(name for some in members for name in differing_settings(some)):
        legend += f" Within a group, they differ in {', '.join(mixed)}."
    console.line()
    console.print(text(legend, "dim"), soft_wrap=True)
    print_damage(console, runs)


def _cells(groups: Sequence[Summary], key: str, field: str) -> list[Text]:
    scores = [group["scores"].get(key) for group in groups]
    ranked = [score for score in scores if score and score[field]["count"]]
    top = None
    if field == "best" and len(ranked) > 1:
        top = (max if ranked[0]["mode"] == "max" else min)(one[field]["mean"] for one in ranked)

    def cell(spread: Summary, size: int) -> Text:
        parts = (score_text(spread[name]) for name in ("mean", "std"))
        numbers = f" {glyph('±', '+-')} ".join(filter(None, parts)) or "-"
        shown = text(numbers, "bold green" if top is not None and spread["mean"] == top else "")
        if spread["count"] < size:
            return Text.assemble(shown, text(f" ({spread['count']} of {size})", "yellow"))
        return shown

    pairs = zip(scores, groups, strict=True)
    return [cell(score[field], len(group["runs"])) if score else Text() for score, group in pairs]


def _steps(runs: Sequence[Summary]) -> Text:
    low, high = min(run["step"] for run in runs), max(run["step"] for run in runs)
    return text(low if low == high else f"{low} to {high}")


def _states(runs: Sequence[Summary]) -> Text:
    counts = Counter(run["state"] for run in runs)
    return Text(", ").join(
        Text.assemble(f"{n} " if len(counts) > 1 else "", terminal.state_text({"state": state}))
        for state, n in counts.items()
    )
