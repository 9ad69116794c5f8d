"""The files that the page is made of."""

import re
from pathlib import Path

from stoker._errors import import_extra

PAGE = Path(__file__).parent / "page" / "index.html"
_SCRIPT = re.compile(r'<script src="assets/([\w.]+)"></script>\n')
_PLOTLY_START = b'this, () => {\n"use strict";var Plotly=(()=>{'
_PLOTLY_END = b"return Plotly;\n}));"


def assets() -> dict[str, Path]:
    """Every file that the page may ask for, by name. Plotly's comes from its own package."""
    plotly = import_extra("plotly", "view", "The viewer")
    own = {file.name: file for file in PAGE.parent.iterdir() if file != PAGE}
    return own | {"plotly.min.js": Path(plotly.__path__[0], "package_data", "plotly.min.js")}


def content(file: Path) -> bytes:
    """An asset as the browser gets it.

    Plotly's 5 MB lie within two arrow functions, and Chromium parses them again for each, while
    the page stands still. Written as `(function`, they are parsed once, as they arrive.
    """
    source = file.read_bytes()
    if _PLOTLY_START not in source[:1000] or not source.rstrip().endswith(_PLOTLY_END):
        return source
    start = b'this, (function () {\n"use strict";var Plotly=(function(){'
    return source.replace(_PLOTLY_START, start, 1).rstrip().removesuffix(b";") + b");"


def joined_page() -> tuple[str, str]:
    """The page's HTML, and its own scripts as the one file that it then names, `all.js`.

    A request for each of them would take longer than reading a hundred runs.
    """
    html = PAGE.read_text(encoding="utf-8")
    names = _SCRIPT.findall(html)
    script = "\n".join((PAGE.parent / name).read_text(encoding="utf-8") for name in names)
    return _SCRIPT.sub("", html, len(names) - 1).replace(names[-1], "all.js"), script
