import re
import sys
import types
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
README = ROOT / "README.md"
DOCS = ROOT / "docs"
HOME = DOCS / "index.md"


def code_blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def own_blocks(page):
    """The home page begins with the README's quickstart, which has a test of its own."""
    return code_blocks(page)[1:] if page == HOME else code_blocks(page)


def run(blocks, monkeypatch):
    script = types.ModuleType("manual")
    monkeypatch.setitem(sys.modules, "manual", script)
    for number, block in enumerate(blocks):
        (file := Path(f"block_{number}.py").absolute()).write_text(
            block
        )  # Findings quote its lines.
        exec(compile(block, file, "exec"), vars(script))
    return script


def test_the_quickstart_is_the_demo_and_reaches_97_percent(tmp_path, monkeypatch):
    for page in (README, HOME):
        assert code_blocks(page)[0] == (ROOT / "examples" / "digits.py").read_text(), page
    monkeypatch.chdir(tmp_path)
    log = run(code_blocks(README), monkeypatch).log
    assert log.last("valid/metric/accuracy") >= 0.97
    assert [finding for finding in log.findings if finding.severity != "note"] == []


@pytest.mark.parametrize(
    "page",
    sorted(filter(own_blocks, DOCS.rglob("*.md"))),
    ids=lambda page: page.relative_to(DOCS).as_posix(),
)
def test_a_pages_code_runs_and_prints_what_the_page_shows(page, tmp_path, monkeypatch, capsys):
    quickstart, shortened = re.subn(r"epochs=\d+", "epochs=2", code_blocks(README)[0])
    assert shortened == 1
    monkeypatch.chdir(tmp_path)
    before = [] if page.read_text().startswith("<!-- standalone -->") else [quickstart]
    run([*before, *own_blocks(page)], monkeypatch)
    printed = " ".join(capsys.readouterr().out.split())
    for shown in re.findall(
        r"^```\n\n```text\n(?!\$)(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE
    ):
        # A page leaves out, as "...", what differs from run to run.
        pattern = ".*".join(map(re.escape, " ".join(shown.split()).split("...")))
        assert re.search(pattern, printed), shown


def test_the_readmes_links_lead_somewhere():
    """`make docs` checks the links of the manual's pages."""
    links = re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", README.read_text())
    assert links
    for target, anchor in links:
        file = ROOT / target if target else README
        assert file.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings], file
