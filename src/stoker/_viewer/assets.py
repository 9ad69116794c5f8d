"""The files that the page is made of."""

import re
from pathlib import Path

from stoker._errors import import_extra

PAGE = Path(__file__).parent / "page" / "index.html"
_SCRIPT = re.compile(r'<script src="assets/([\w.]+)"></script>\n')


def assets() -> dict[str, Path]:
    """Every file that the page may ask for, by name. Plotly's comes from its own package."""
    plotly = import_extra("plotly", "view", "The viewer")
    own = {file.name: file for file in PAGE.parent.iterdir() if file != PAGE}
    return own | {"plotly.min.js": Path(plotly.__path__[0], "package_data", "plotly.min.js")}


def joined_page() -> tuple[str, str]:
    """The page's HTML, and its own scripts as the one file that it then names, `all.js`.

    A request for each of them would take longer than reading a hundred runs.
    """
    html = PAGE.read_text(encoding="utf-8")
    names = _SCRIPT.findall(html)
    script = "\n".join((PAGE.parent / name).read_text(encoding="utf-8") for name in names)
    return _SCRIPT.sub("", html, len(names) - 1).replace(names[-1], "all.js"), script
