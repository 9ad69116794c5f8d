"""Media on the page and in a report, in a real browser; and what the server gives out."""

import io
import json
import shutil
import sqlite3
from contextlib import closing

import numpy as np
import PIL.Image
import pytest
from playwright.sync_api import expect
from starlette.testclient import TestClient
from viewer.written_runs import MARKUP, add_epoch, writing

import stoker
from stoker._viewer import media
from stoker._viewer.report import write_report
from stoker._viewer.server import make_app
from stoker.media import Audio, Histogram, Image, Matrix, Table

expect.set_options(timeout=30_000)
SHADES = """images => images.map(image => {
    const context = new OffscreenCanvas(1, 1).getContext("2d");
    context.drawImage(image, 0, 0);
    return context.getImageData(0, 0, 1, 1).data[0];
})"""


def shade(value):
    return Image(np.full((5, 5), value, np.uint8), f"{MARKUP} {value}")


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    for name, epochs, offset in (("a", 3, 0), ("b", 2, 100)):
        with writing(root / name) as writer:
            for epoch in range(1, epochs + 1):
                row = {f"valid/metric/confusion/{n // 2}/{n % 2}": n * epoch for n in range(4)}
                row |= {
                    "samples": shade(offset + epoch),
                    "sound": Audio(np.zeros(4000), 8000),
                    MARKUP: Table([[MARKUP, 2**63 - 1]], MARKUP, columns=[MARKUP, "seed"]),
                    "named": Matrix([[1, np.nan]], labels=[MARKUP]),
                    "large": Matrix(np.eye(30)),
                    "weights/first/histogram": Histogram(np.linspace(0, epoch, 1000)),
                    f"weights/{MARKUP}/histogram": Histogram([7.0]),
                }
                add_epoch(writer, row)
            writer.set_entry("examples", {"step": 20, "seen": 9, "worst": [[41, 2.5, 3, 8]]})
    return root


@pytest.mark.parametrize("form", ["server", pytest.param("report", marks=pytest.mark.slow)])
def test_runs_stand_side_by_side_under_one_slider(form, runs, serve, open_page, tmp_path):
    address = serve(runs)[0] if form == "server" else (tmp_path / "report.html").as_uri()
    if form == "report":
        write_report({name: runs / name for name in "ab"}, tmp_path / "report.html")
    page = open_page(f"{address}#run=a&run=b", viewport={"width": 1300, "height": 3600})
    card = page.locator('[data-key="samples"]')

    def shows(*values):
        expect(card.locator("figcaption")).to_have_text([f"{MARKUP} {x}" for x in values])
        assert card.locator("img").evaluate_all(SHADES) == list(values)

    shows(3, 102)
    expect(card.locator(".owner")).to_have_text(["a", "bstep 40"])
    card.locator("input").press("Home")
    shows(1, 101)
    page.go_back()
    shows(3, 102)
    card.locator(".picture").first.click()
    expect(page.locator("dialog")).to_contain_text(MARKUP)
    page.keyboard.press("Escape")

    confusion = page.locator('[data-key="valid/metric/confusion"] figure').first
    expect(confusion.locator("tbody td")).to_have_text(["0", "3", "6", "9"])
    confusion.locator("tbody td").nth(2).hover()
    expect(page.locator("#tooltip")).to_have_text("row 1, column 06 · 40.0% of the row")
    page.locator("canvas.pixels").first.hover(position={"x": 20, "y": 20})
    expect(page.locator("#tooltip")).to_contain_text("row 1, column 11")
    expect(page.locator("#curves .chart")).to_have_count(1)
    expect(page.locator("#texts")).to_be_hidden()
    expect(page.locator('[data-key="named"] tbody').first).to_have_text(f"{MARKUP}1NaN")
    expect(page.locator('[data-kind="table"] tbody').first).to_have_text(f"{MARKUP}{2**63 - 1}")
    expect(page.locator("audio").first).to_have_js_property("duration", 0.5)
    expect(page.locator("#hardest tbody tr").first).to_have_text("41382.5000")
    expect(page.locator("#hardest .bar .muted").first).to_have_text("the worst 1, up to step 20")

    def medians():
        page.wait_for_selector('main[aria-busy="false"]')
        plot = page.locator('#histograms [aria-busy="false"] .plot').first
        return plot.evaluate("plot => plot.data[2].y")

    assert medians() == pytest.approx([0.5, 1, 1.5], abs=0.01)
    page.select_option("#parameter", MARKUP)
    assert medians() == [7, 7, 7]


@pytest.mark.slow
def test_a_gallery_follows_a_live_run_until_it_is_moved(serve, open_page, tmp_path):
    with writing(tmp_path / "a") as writer:

        def add(value):
            add_epoch(writer, {"samples": shade(value)})
            writer.commit()

        add(1)
        card = open_page(serve(tmp_path)[0]).locator(".gallery")
        expect(card.locator("output")).to_have_text("step 20")
        add(2)
        expect(card.locator("output")).to_have_text("step 40")
        card.locator("input").press("ArrowLeft")
        add(3)
        expect(card.locator("input")).to_have_attribute("max", "2")
        assert card.locator("img").evaluate_all(SHADES) == [1]


@pytest.mark.parametrize(
    "damage",
    ["../b/{}", "{root}/b/{}", "media/../../b/{}", "history.db", "link", "folder", "other"],
)
def test_only_a_run_s_own_media_is_given_out(damage, runs, tmp_path):
    root = shutil.copytree(runs, tmp_path / "runs")
    client = TestClient(make_app(root), "http://localhost")
    question = {"run": "a", "key": "samples", "first": 20}
    source = client.get("/data/item", params=question).json()["source"]
    with closing(sqlite3.connect(root / "a/history.db")) as db, db:
        [(text,)] = db.execute("SELECT value FROM metrics WHERE key = 'samples' AND step = 20")
        name = json.loads(text)["file"]
        shutil.copy(root / "a" / name, root / "b" / name)
        if damage == "link":
            (root / "a" / name).unlink()
            (root / "a" / name).symlink_to(root / "b" / name)
        elif damage == "folder":
            shutil.rmtree(root / "a/media")
            (root / "a/media").symlink_to(root / "b/media")
        elif damage == "other":
            PIL.Image.new("L", (5, 5)).save(file := io.BytesIO(), "PNG")
            (root / "a" / name).write_bytes(file.getvalue())
        else:
            other = text.replace(name, damage.format(name, root=root))
            db.execute("UPDATE points SET value = ? WHERE value = ?", (other, text))
    answer = client.get("/data/item", params=question)
    assert (answer.status_code, list(answer.json())) == (409, ["error"])
    assert client.get(f"/a/{name}").status_code == 404
    write_report({"a": root / "a"}, tmp_path / "report.html")
    report = (tmp_path / "report.html").read_text()
    assert source not in report
    assert '"step":60,"kind":"matrix"' in report


@pytest.mark.parametrize(("room", "kept"), [(10**6, [20, 40, 60]), (700, [20, 60]), (1, [60])])
def test_a_report_thins_a_key_to_its_room(room, kept, runs, monkeypatch):
    monkeypatch.setattr(media, "_BYTES_SAVED", room)
    reader = stoker.open_run(runs / "a")._reader
    [(_, saved)] = media.saved_media(reader, {"media": ["samples"], "histograms": []})["steps"]
    assert ([item["step"] for item in saved["items"]], saved["total"]) == (kept, 3)
