"""The page as one file, with its scripts, styles and data inside."""

import base64
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from stoker._errors import RunFolderError
from stoker._reports.atomic_write import file_path, replacing
from stoker._reports.summary import to_strict_json
from stoker._run.catalog import reading
from stoker._viewer.api import RunTable, curve_answer, layers_answer, run_answer, sample_answer
from stoker._viewer.assets import PAGE, assets
from stoker._viewer.media import saved_media


def write_report(runs: Mapping[str, Path], path: Path) -> None:
    file, files = file_path(path), assets()
    saved = {
        "runs": RunTable(path.stem).answer(runs),
        "answers": [[name, _all_answers(folder)] for name, folder in runs.items()],
    }
    # With no "<" in it, nothing in the data can end the element that holds it.
    data = to_strict_json(saved).replace("<", "\\u003c")

    def inline(tag: re.Match[str]) -> str:
        if tag["data"]:
            return f'<script type="application/json" id="saved">{data}</script>'
        if tag["icon"]:
            icon = base64.b64encode(files[tag["icon"]].read_bytes()).decode()
            return f'"data:image/svg+xml;base64,{icon}"'
        element = "script" if tag["script"] else "style"
        source = files[tag["script"] or tag["style"]].read_text(encoding="utf-8")
        return f"<{element}>{source}</{element}>"

    references = (
        r'<(?:script src|link rel="preload" as="script" href)="assets/(?P<script>[\w.]+)">'
        r"(?:</script>)?"
        r'|<link rel="stylesheet" href="assets/(?P<style>[\w.]+)">'
        r'|"assets/(?P<icon>\w+\.svg)"'
        r"|(?P<data><!-- saved data -->)"
    )
    page = re.sub(references, inline, PAGE.read_text(encoding="utf-8"))
    with replacing(file) as scratch:
        scratch.write_text(page, encoding="utf-8")


def _all_answers(folder: Path) -> dict[str, Any]:
    try:
        with reading(folder) as reader:
            run = run_answer(reader)
            keys = [line["key"] for chart in run["charts"] for line in chart["lines"]]
            return {
                "run": run,
                "curve": [[key, curve_answer(reader, key)] for key in keys],
                "sample": [[key, sample_answer(reader, key)] for key in keys],
                "layers": [[key, layers_answer(reader, key)] for key in run["maps"]],
                **saved_media(reader, run),
            }
    except RunFolderError as error:
        return {"error": str(error)}
