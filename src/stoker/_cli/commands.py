"""The commands and their arguments."""

import os
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

import stoker
from stoker._cli import annotate as annotation
from stoker._cli import script_report
from stoker._cli.code import print_code_differences, print_diffs
from stoker._cli.groups import print_groups
from stoker._cli.listing import print_comparison, print_listing
from stoker._cli.one_run import print_run
from stoker._cli.script_process import examine_script
from stoker._cli.terminal import make_console, say
from stoker._cli.weights import Source, Which, write_weights
from stoker._errors import MissingRunError, import_extra, suggest
from stoker._log.annotating import add_annotation
from stoker._remote.address import Address, locate
from stoker._remote.copies import copy_runs, following
from stoker._reports import summary
from stoker._reports.code import code_differs
from stoker._reports.examples import hardest_rows
from stoker._reports.groups import group_runs, setting_names
from stoker._run.annotated import AnnotatedReader
from stoker._run.catalog import HOW_TO_MAKE_A_RUN, find_runs, name_runs, reading
from stoker._run.folder import shown
from stoker._text import printable

app = typer.Typer(
    help="Examine a training script, or see and compare the runs that Stoker has recorded.",
    epilog="A RUN is a folder that was given to fit() as run_dir, or its name under ./runs.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

_USUAL_FOLDER = "runs"
_FORMAT_OF_SUFFIX = {".csv": "csv", ".parquet": "parquet", ".h5": "hdf5", ".hdf5": "hdf5"}

Format = StrEnum("Format", ("csv", "parquet", "hdf5"))
Folder = Annotated[
    str | None,
    typer.Argument(
        metavar="DIR",
        help="Where to look, at any depth. By default ./runs if there is one, otherwise here.",
        show_default=False,
    ),
]
Run = Annotated[str, typer.Argument(metavar="RUN", help="A run folder.")]
Runs = Annotated[list[str], typer.Argument(metavar="RUN", help="Runs, or folders of runs.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, for other programs.")]
GroupBy = Annotated[
    list[str] | None,
    typer.Option(metavar="SETTING", help="Average the runs that share it. It may be repeated."),
]
Output = Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="The file to write.")]
AsFormat = Annotated[Format | None, typer.Option(help="By default, what FILE's extension says.")]
WithTags = Annotated[
    list[str] | None,
    typer.Option("--tag", metavar="TAG", help="Only runs with this tag. If repeated, with all."),
]
AsDiff = Annotated[bool, typer.Option("--diff", help="Print only its uncommitted changes.")]
Host = Annotated[
    str, typer.Option(metavar="ADDRESS", help="Where to listen. There is no password.")
]
Port = Annotated[
    int, typer.Option(min=0, max=65535, metavar="N", help="The port; 0 takes a free one.")
]


def _print_version(asked: bool) -> None:
    if asked:
        print(f"stoker {stoker.__version__}")
        raise typer.Exit


@app.callback()
def options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    pass


@app.command()
def ls(folder: Folder = None, tags: WithTags = None, as_json: AsJson = False) -> None:
    """List runs: state, progress, last and best scores, and findings."""
    root = _readable(_root(folder))
    summaries = [summary.summarize_folder(name, path) for name, path in find_runs(root).items()]
    known = {tag for run in summaries for tag in run["tags"]}
    summaries = [run for run in summaries if set(tags or ()) <= set(run["tags"])]
    if as_json:
        print(summary.to_strict_json(summaries, indent=2))
    elif summaries:
        print_listing(summaries)
    elif tags:
        hint = next((suggest(tag, known) for tag in tags if tag not in known), "")
        say(f"No run in {shown(root)} is tagged {' and '.join(map(repr, tags))}. {hint}".strip())
    else:
        say(f"No runs in {shown(root)}. To record one, give fit() a run_dir:")
        say(f"    {HOW_TO_MAKE_A_RUN}")


@app.command()
def show(run: Run, as_json: AsJson = False, as_diff: AsDiff = False) -> None:
    """Show one run: findings, config, epochs, a plot, the time split, a profile and checkpoints."""
    if as_json and as_diff:
        raise typer.BadParameter("Choose one of --json and --diff.")
    folder = _one_run(run)
    with reading(folder) as reader:
        if as_diff:
            return print_diffs(reader)
        data = {"name": folder.name, "path": shown(folder)} | summary.summarize(reader)
        data |= summary.details(reader)
        data["epochs"] = summary.epoch_table(reader, list(data["scores"]))
        data["hardest_examples"] = hardest_rows(reader)
        if not as_json:
            print_run(data, reader)
    if as_json:
        print(summary.to_strict_json(data, indent=2))


@app.command()
def compare(runs: Runs, group_by: GroupBy = None, as_json: AsJson = False) -> None:
    """Show the settings that differ between runs, beside their scores."""
    summaries = [summary.summarize_folder(name, path) for name, path in _many_runs(runs).items()]
    differing = summary.differing_settings(summaries)
    data: dict[str, object] = {"differing": differing, "runs": summaries}
    data["code_differs"] = code_differs(summaries)
    if names := setting_names(group_by or (), summaries):
        groups = group_runs(summaries, names)
        data |= {"group_by": names, "groups": groups}
    if as_json:
        print(summary.to_strict_json(data, indent=2))
    elif names:
        print_groups(groups, names, summaries)
    else:
        print_comparison(summaries, differing)
    if not as_json:
        print_code_differences(make_console(), summaries)


@app.command()
def annotate(
    run: Run,
    tags: annotation.Tags = None,
    note: annotation.Note = None,
    values: annotation.Values = None,
    step: annotation.Step = None,
    remove_tags: annotation.OldTags = None,
    remove_values: annotation.OldValues = None,
) -> None:
    """Add tags, a note or late values, such as a test score, to a run."""
    if note is None and not (tags or values or remove_tags or remove_values):
        raise typer.BadParameter("Say what to add or remove, as in --tag paper or --note TEXT.")
    late, place = annotation.parse_values(values or ()), _root(run or ".")
    place = place if isinstance(place, Address) else _one_run(run)
    add_annotation(place, tags or (), note, late, step, remove_tags or (), remove_values or ())
    say(f"Annotated {place}")


@app.command()
def export(run: Run, output: Output, format: AsFormat = None) -> None:
    """Write a run's whole history as a table: a row for each step, a column for each key."""
    from stoker._reports.export import export_run

    chosen = format.value if format else _FORMAT_OF_SUFFIX.get(output.suffix.lower())
    if chosen is None:
        raise typer.BadParameter(
            f"FILE does not end in {', '.join(_FORMAT_OF_SUFFIX)}, so name its format.",
            param_hint="--format",
        )
    export_run(AnnotatedReader(_one_run(run)), output, chosen)
    say(f"Wrote {output}")


@app.command()
def weights(run: Run, output: Output, which: Which = "last", source: Source = None) -> None:
    """Write a checkpoint's weights as one plain safetensors file, joining any shards."""
    place = _root(run or ".")
    write_weights(place if isinstance(place, Address) else _one_run(run), output, which, source)


@app.command()
def report(runs: Runs, output: Output = Path("report.html")) -> None:
    """Write the viewer's page for some runs as one file that opens offline."""
    from stoker._viewer.report import write_report

    write_report(_many_runs(runs), output)
    say(f"Wrote {output}")


@app.command()
def view(folder: Folder = None, port: Port = 7865, host: Host = "127.0.0.1") -> None:
    """Serve a live page of curves, findings and layers, until Ctrl-C."""
    for package in ("plotly", "starlette", "uvicorn"):
        import_extra(package, "view", "stoker view")
    from stoker._viewer.server import serve

    with following(_root(folder)) as root:
        serve(root, host, port)


@app.command(context_settings={"allow_interspersed_args": False})
def doctor(
    script: Annotated[str, typer.Argument(metavar="SCRIPT", help="A training script, unchanged.")],
    arguments: Annotated[
        list[str] | None, typer.Argument(metavar="[ARGUMENTS]", help="The script's own.")
    ] = None,
    steps: Annotated[
        int, typer.Option(min=1, metavar="N", help="Stop the script after so many updates.")
    ] = script_report.DEFAULT_STEPS,
    as_json: AsJson = False,
) -> None:
    """Run a training script for some updates, and say what is wrong with it, and where.

    Options go before SCRIPT. The exit status is 1 if there is a warning or an error.
    """
    if not os.path.isfile(script):
        raise typer.BadParameter(
            f"{printable(script)} is not a file. Write: stoker doctor train.py --its-option",
            param_hint="SCRIPT",
        )
    state = examine_script([script, *(arguments or ())], steps, to_stderr=as_json)
    result = script_report.make_report(script, state)
    if as_json:
        print(summary.to_strict_json(result, indent=2))
    else:
        script_report.print_report(result)
    is_interrupted = result["ending"] == "interrupted"
    raise typer.Exit(
        128 + state["signal"] if is_interrupted else int(script_report.has_problems(result))
    )


def _absolute(path: str | Path) -> Path:
    return Path(os.path.abspath(os.path.expanduser(path)))


def _root(folder: str | None) -> Path | Address:
    place = locate(folder or (_USUAL_FOLDER if os.path.isdir(_USUAL_FOLDER) else "."))
    return _absolute(place) if isinstance(place, Path) else place


def _readable(place: Path | Address) -> Path:
    return place if isinstance(place, Path) else copy_runs(place)


def _runs_at(argument: str) -> list[Path]:
    """The runs that one argument names: at least one."""
    path, short = _readable(_root(argument or ".")), _absolute(Path(_USUAL_FOLDER, argument))
    if not os.path.exists(path) and os.path.exists(short):
        path = short
    if not os.path.exists(path):
        parent = os.path.dirname(argument) or _USUAL_FOLDER
        near = find_runs(_absolute(parent)) if os.path.isdir(parent) else {}
        prefix = argument.removesuffix(os.path.basename(argument))
        hint = suggest(argument, [prefix + name for name in near]) if near else ""
        raise MissingRunError(f"There is no run {argument!r}. {hint or '`stoker ls` lists runs.'}")
    if found := list(find_runs(path).values()):
        return found
    raise MissingRunError(f"{shown(path)} holds no run. To record one: {HOW_TO_MAKE_A_RUN}")


def _one_run(argument: str) -> Path:
    first, *others = _runs_at(argument)
    if others:
        raise MissingRunError(
            f"{argument} is a folder of {len(others) + 1} runs. Name one of them, "
            f"such as {shown(first)}."
        )
    return first


def _many_runs(arguments: list[str]) -> dict[str, Path]:
    return name_runs(path for argument in arguments for path in _runs_at(argument))
