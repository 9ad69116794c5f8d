"""A history in a notebook: its summary as HTML, and its curves as a Plotly figure."""

import math
import re
from collections.abc import Sequence
from html import escape
from typing import Any

from stoker._errors import InvalidStateError, InvalidTypeError, import_extra
from stoker._reports.downsample import downsample
from stoker._reports.summary import (
    details,
    resumes,
    score_text,
    shown_scores,
    summarize,
    unexplained,
)
from stoker._run.keys import Line, chart_rank, charts
from stoker._run.matrices import without_cells
from stoker._run.reader import RunReader
from stoker._text import format_duration

_BUCKETS = 1000
_SEVERITY_COLORS = {"error": "#e5484d", "warning": "#d98a00", "note": "#8b93a1"}
_TRAINING_COLOR = "#3b74e8"
_OTHER_COLORS = ("#ee7420", "#12a07a", "#a257e0", "#dc4a8c")


def summary_html(reader: RunReader) -> str:
    """The state, findings and scores. Colors are inherited, to suit light and dark themes."""
    summary = summarize(reader)
    facts = [summary["state"], f"{summary['step']:,} steps", f"{summary['epoch']:,} epochs"]
    if summary["seconds"] is not None:
        facts.append(format_duration(summary["seconds"]))
    name = reader.run_dir.name if reader.run_dir else "Log in memory"
    parts = [f"<p><b>{escape(name)}</b> · {escape(' · '.join(facts))}</p>"]
    findings = details(reader)["findings"]
    if error := unexplained(summary["error"], findings):
        parts.append(f"<pre>{escape(error)}</pre>")
    for found in findings:
        place = f" in {found['where']}" if found["where"] else ""
        parts.append(
            f'<p style="border-left:3px solid {_SEVERITY_COLORS[found["severity"]]};'
            f'padding-left:.7em"><b>{found["severity"]}: {escape(found["code"] + place)}</b>, '
            f"step {found['step']:,}<br>{_prose(found['message'])}<br>"
            f"<i>Fix:</i> {_prose(found['fix'])}</p>"
        )
    if summary["scores"]:
        parts.append("<table><tr><th></th><th>last</th><th>best</th><th>at step</th></tr>")
        for key, score in shown_scores(summary).items():
            texts = [score_text(score[field]) for field in ("last", "best", "best_step")]
            cells = "".join(f"<td>{escape(text)}</td>" for text in texts)
            parts.append(f'<tr><th style="text-align:left">{escape(key)}</th>{cells}</tr>')
        parts.append("</table>")
    # The classes keep MathJax from taking a user's dollar signs for formulas.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def curves_figure(reader: RunReader, keys: Sequence[str]) -> Any:
    """A chart for each group of `keys`; by default the loss and the metrics."""
    subplots = import_extra("plotly.subplots", "view", "plot()")
    chosen = _choose_charts(reader, keys)
    columns = min(2, len(chosen))
    rows = math.ceil(len(chosen) / columns)
    titles = [escape(title, quote=False) for title in chosen]
    figure = subplots.make_subplots(rows, columns, subplot_titles=titles)
    colors = dict.fromkeys(("batch", "train", ""), _TRAINING_COLOR)
    in_legend = {""}
    for place, lines in enumerate(chosen.values()):
        cell = {"row": place // columns + 1, "col": place % columns + 1}
        for key, source in lines:
            color = colors.setdefault(source, _OTHER_COLORS[(len(colors) - 3) % 4])
            points = downsample(reader, key, _BUCKETS).points
            figure.add_scatter(
                x=[step for step, _ in points],
                y=[value if math.isfinite(value) else None for _, value in points],
                name=escape(source or key, quote=False),
                legendgroup=source,
                showlegend=source not in in_legend,
                mode="lines+markers" if len(points) <= 60 else "lines",
                line={"color": color, "width": 1 if source == "batch" else 2},
                opacity=0.35 if source == "batch" and len(lines) > 1 else 1,
                **cell,
            )
            in_legend.add(source)
            if bad := [step for step, value in points if not math.isfinite(value)]:
                top = max((value for _, value in points if math.isfinite(value)), default=0)
                marker = {"symbol": "x", "color": _SEVERITY_COLORS["error"]}
                style = {"name": "NaN or inf", "mode": "markers", "showlegend": False}
                figure.add_scatter(x=bad, y=[top] * len(bad), marker=marker, **style, **cell)
    for step, text, color in _marks(reader):
        label = {"text": escape(text, quote=False), "textangle": -90, "font": {"color": color}}
        figure.add_vline(step, line={"color": color, "dash": "dot", "width": 1}, annotation=label)
    figure.update_xaxes(title_text="step", matches="x").update_layout(xaxis_matches=None)
    margin = {"l": 50, "r": 20, "t": 40, "b": 40}
    return figure.update_layout(template="plotly_white", height=60 + 300 * rows, margin=margin)


def _prose(text: str) -> str:
    return re.sub("`([^`\n]+)`", r"<code>\1</code>", escape(text))


def _choose_charts(reader: RunReader, keys: Sequence[str]) -> dict[str, list[Line]]:
    every = charts(reader.number_keys() if keys else without_cells(reader.number_keys()))
    if not keys:
        if not every:
            raise InvalidStateError("There is nothing to plot yet: the log has no values.")
        scores = {title: lines for title, lines in every.items() if chart_rank(title, every) < 2}
        return scores or every
    homes = {line.key: (title, line) for title, lines in every.items() for line in lines}
    chosen: dict[str, list[Line]] = {}
    for key in keys:
        if not isinstance(key, str):
            raise InvalidTypeError(f"plot() takes keys, as in plot('valid/loss'), not {key!r}.")
        if key in every:
            chosen[key] = list(every[key])
        elif key in reader.media_keys():
            raise InvalidTypeError(f"{key!r} holds media, which has no curve. Use media({key!r}).")
        elif isinstance(reader.last(key), str):
            raise InvalidTypeError(f"{key!r} holds text, which has no curve. Use series({key!r}).")
        else:
            title, line = homes.get(key, (key, Line(key, "")))
            if line not in chosen.setdefault(title, []):
                chosen[title].append(line)
    return chosen


def _marks(reader: RunReader) -> list[tuple[int, str, str]]:
    run, grey = details(reader), _SEVERITY_COLORS["note"]
    marks = [(f["step"], f["code"], _SEVERITY_COLORS[f["severity"]]) for f in run["findings"]]
    step = reader.status()["iterations_done"]
    marks += [(resumed, "resumed", grey) for resumed in resumes(run["starts"], step)]
    if (best := run["checkpoints"]["best"]) is not None:
        marks.append((best, "best", _OTHER_COLORS[1]))
    return marks
