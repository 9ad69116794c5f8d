"""The sections of `stoker show`."""

from collections.abc import Iterable

from rich.console import Console
from rich.padding import Padding
from rich.text import Text

from stoker._cli import terminal
from stoker._cli.code import print_code
from stoker._cli.examples import print_examples
from stoker._cli.media import print_media
from stoker._cli.plot import Mark, Trace, plot
from stoker._cli.profile import print_profile
from stoker._cli.terminal import Column, text
from stoker._reports.downsample import downsample
from stoker._reports.examples import examples_title
from stoker._reports.summary import (
    Summary,
    resumes,
    score_text,
    setting_text,
    shown_scores,
    unexplained,
)
from stoker._run.keys import charts, visible
from stoker._run.reader import RunReader
from stoker._run.values import flatten
from stoker._text import format_duration, printable

_EPOCHS_SHOWN = 20
_TRACE_LOOKS = {"batch": ("bright_black", "."), "train": ("blue", "t"), "valid": ("magenta", "v")}
_TIME_PARTS = {"training": "training", "read_data": "reading data", "initialization": "starting"}


def print_run(run: Summary, reader: RunReader) -> None:
    console = terminal.make_console()
    with console:  # Buffer the output, so that damage found on the way leaves no half page.
        _print_heading(console, run)
        print_code(console, run)
        _print_annotations(console, run)
        _print_findings(console, run["findings"])
        _print_config(console, run)
        _print_epochs(console, run)
        _print_plot(console, run, reader)
        if media := visible(reader.media_keys()):
            _section(console, "Media")
            print_media(console, reader, media)
        if run["hardest_examples"]:
            _section(console, examples_title(reader))
            print_examples(console, run["hardest_examples"])
        _print_time(console, run["time"])
        if run["profiler"]:
            _section(console, "Profile")
            print_profile(console, run["profiler"], run["path"])
        _print_checkpoints(console, run["checkpoints"])


def _section(console: Console, title: str) -> None:
    console.print(Text("\n") + text(title, "bold underline"))


def _print_heading(console: Console, run: Summary) -> None:
    facts = [f"epoch {run['epoch']:,}", f"step {run['step']:,}"]
    if run["progress"] is not None and run["progress"] < 1:
        facts.append(f"{int(run['progress'] * 100)}% done")
    if run["seconds"] is not None:
        facts.append(format_duration(run["seconds"]))
    if steps := resumes(run["starts"], run["step"]):
        facts.append(f"resumed {'once' if len(steps) == 1 else f'{len(steps)} times'}")
    parts = [text(run["name"], "bold"), terminal.state_text(run), text(", ".join(facts))]
    console.print(Text("  ").join(parts))
    if origin := run["origin"]:
        console.print(
            text(f"Forked from {origin['run']} at step {origin['step']:,}."), soft_wrap=True
        )
    if run["state"] == "dead":
        console.print("Its process ended without notice. Run the same command again to resume.")
    if run["stop_reason"]:
        console.print(text(f"Stopped: {run['stop_reason']}"))
    if error := unexplained(run["error"], run["findings"]):
        console.print(Text(printable(error, lines=True), "red"))


def _print_annotations(console: Console, run: Summary) -> None:
    if run["tags"]:
        console.print(Text("Tags: ") + text(", ".join(run["tags"]), "magenta"))
    if run["note"]:
        console.print(Text(f"Note: {printable(run['note'], lines=True)}"))
    for key, score in run["scores"].items():
        if "late_step" in score:
            value = score_text(score["last"])
            console.print(text(f"Added for step {score['late_step']:,}: {key} = {value}"))


def _print_findings(console: Console, findings: Iterable[Summary]) -> None:
    _section(console, "Findings")
    for found in findings:
        style = terminal.SEVERITY_STYLES[found["severity"]]
        place = f" in {found['where']}" if found["where"] else ""
        when = f"at step {found['step']:,}" if found["step"] else "before training"
        title = text(f"{found['severity']}: {found['code']}", f"bold {style}")
        console.print(Text().append_text(title).append_text(text(f"{place}, {when}")))
        body = Text(printable(found["message"], lines=True)).append("\nFix: ", "bold")
        body.append(printable(found["fix"], lines=True))
        console.print(Padding(body, (0, 0, 0, 2), expand=False))
    if not findings:
        console.print(Text("None recorded.", "dim"))


def _print_config(console: Console, run: Summary) -> None:
    if config := flatten(run["config"]):
        _section(console, "Config")
        values = [text(setting_text(value), "cyan", limit=200) for value in config.values()]
        names = [text(name) for name in config]
        terminal.print_table(console, [Column("", names), Column("", values)])


def _print_epochs(console: Console, run: Summary) -> None:
    rows, scores = run["epochs"], shown_scores(run)
    if not rows:
        return
    _section(console, "Epochs")
    best_steps = {score["best_step"] for score in scores.values()}
    shown = [
        row
        for place, row in enumerate(rows)
        if place < 5 or place >= len(rows) - (_EPOCHS_SHOWN - 5) or row["step"] in best_steps
    ]
    columns = [
        Column(name, [text(score_text(row[name])) for row in shown], right=True)
        for name in ("epoch", "step")
    ]
    for key, score in scores.items():
        cells = [
            text(score_text(row["scores"].get(key)), limit=24) + Text(" ")
            if row["step"] != score["best_step"]
            else text(f"{score_text(score['best'])}*", "bold green")
            for row in shown
        ]
        heading = terminal.score_heading(key).replace("\n", " \n") + " "
        columns.append(Column(heading, cells, right=True))
    times = [terminal.duration_text(row["seconds"]) for row in shown]
    columns.append(Column("time", times, right=True))
    terminal.print_table(console, columns, repeat=2)
    footnote = "* best"
    if left_out := len(rows) - len(shown):
        footnote += f"; {left_out:,} rows left out, which --json has"
    console.print(Text(footnote, "dim"))


def _print_plot(console: Console, run: Summary, reader: RunReader) -> None:
    if not (lines := charts(reader.number_keys()).get("loss")):
        return
    _section(console, "Loss")
    width = min(console.width, 100)
    traces = [
        Trace(source or key, *_TRACE_LOOKS.get(source, ("cyan", "o")), points)
        for key, source in lines
        if (points := downsample(reader, key, 4 * width).points)
    ]
    marks = [Mark(step, "r", "cyan", "resumed") for step in resumes(run["starts"], run["step"])]
    if run["origin"]:
        marks.append(Mark(run["origin"]["step"], "f", "cyan", "forked"))
    if (best := run["checkpoints"]["best"]) is not None:
        marks.append(Mark(best, "*", "green", "best"))
    for found in reversed(run["findings"]):
        style = terminal.SEVERITY_STYLES[found["severity"]]
        marks.append(Mark(found["step"], "!", style, "finding"))
    console.print(Text("\n").join(plot(traces, marks, width)), soft_wrap=True)


def _print_time(console: Console, time: Summary) -> None:
    parts = [(label, time[part]) for part, label in _TIME_PARTS.items()]
    parts += time["extensions"].items()
    total = sum(seconds for _, seconds in parts)
    if total <= 0:
        return
    _section(console, "Time")
    rest = sum(seconds for _, seconds in parts[2:] if seconds < total / 100)
    parts = parts[:2] + [part for part in parts[2:] if part[1] >= total / 100]
    parts.sort(key=lambda part: -part[1])
    if rest > 0:
        parts.append(("the rest", rest))
    bar = terminal.glyph("━", "#")
    bars = [Text(bar * round(30 * seconds / total), "blue") for _, seconds in parts]
    columns = [
        Column("", [text(label) for label, _ in parts]),
        Column("", [text(format_duration(seconds)) for _, seconds in parts], right=True),
        Column("", [text(f"{seconds / total:.0%}") for _, seconds in parts], right=True),
        Column("", bars),
    ]
    terminal.print_table(console, columns)


def _print_checkpoints(console: Console, checkpoints: Summary) -> None:
    _section(console, "Checkpoints")
    for step in checkpoints["steps"]:
        best = f"  best {checkpoints['best_key']}" if step == checkpoints["best"] else ""
        console.print(Text(f"step {step:,}") + text(best, "green"))
    if not checkpoints["steps"]:
        console.print(Text("None.", "dim"))
