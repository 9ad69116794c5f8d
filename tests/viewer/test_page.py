"""The page, driven in a real browser against a real server."""

import math
import subprocess
import sys

import pytest
from playwright.sync_api import expect
from viewer.driving import LOSS, drag, drawn, names, settle, x_range
from viewer.written_runs import (
    MARKUP,
    SPIKE,
    add_epoch,
    write_damaged,
    write_marked_up,
    write_run,
    write_series,
    writing,
)

from stoker._run.findings import withdrawal


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    layers = {"grads/first/norm": 100.0, "grads/last/norm": 0.01, "grads/lost/norm": math.nan}
    layers |= {"weights/first/std": 1.0, "weights/first/mean": -0.25}
    write_run(root / "a", config={"rate": 0.1, "depth": 2}, findings=[SPIKE], extra=layers)
    write_run(root / "b", (0.8, 0.6, 0.2), config={"rate": 0.003, "depth": 2})
    write_damaged(root / "broken")
    values = [1 + step % 7 / 100 for step in range(50_000)]
    values[31_336], values[40_000] = 9.0, math.nan
    write_series(root / "long", values)
    with writing(root / "tall") as log:
        add_epoch(log, {"train/loss": 2}, steps=200, loss=lambda step: 400 if step == 150 else 1)
    return root


@pytest.fixture(scope="module")
def address(runs, serve):
    return serve(runs)[0]


def test_one_run_shows_findings_curves_marks_layers_and_time(address, open_page):
    page = open_page(f"{address}#run=a")
    lines = drawn(page)
    assert lines["a valid/loss"] == {20: 0.9, 40: 0.5, 60: 0.3, 80: 0.4}
    assert list(lines["a batch/loss"]) == list(range(1, 81))
    marks = page.eval_on_selector(LOSS, "p => p.data.at(-1).marker.symbol")
    assert dict(zip(lines["marks"], marks, strict=True)) == {
        20: "triangle-right",
        50: "triangle-down",
        60: "star",
    }
    finding = page.locator(".finding")
    expect(finding).to_contain_text("Clip gradients.")
    assert finding.bounding_box()["y"] < page.locator(LOSS).bounding_box()["y"]
    expect(page.locator("#time")).to_contain_text("reading data 25%")

    box = page.locator(f"{LOSS} .nsewdrag").first.bounding_box()
    page.mouse.move(box["x"] + box["width"] / 2, box["y"] + 50)
    expect(page.locator("#tooltip tr", has_text="valid")).to_contain_text("0.5000")

    gradients = page.locator('.chart[data-title="grads"] .plot')
    expect(gradients.locator("g.ytick")).to_have_text(["first", "last", "lost"])
    cells, not_finite = gradients.evaluate("plot => plot.data.map(trace => trace.z)")
    assert cells == [[2] * 4, [-2] * 4, [None] * 4]
    assert not_finite[2] == [1] * 4
    page.get_by_label("Statistic of Weights").select_option("mean")
    weights = settle(page).locator('.chart[data-title="weights"] .plot')
    weights.locator(".nsewdrag").hover()
    expect(page.locator("#tooltip")).to_contain_text("-0.2500")

    page.get_by_role("button", name="step 50").click()
    assert x_range(page) == [40, 60]


@pytest.mark.slow
def test_comparing_sorting_and_filtering_are_held_by_the_address(address, open_page):
    page = settle(open_page(f"{address}#run=a"))
    assert names(page) == ["a", "b", "broken", "long", "tall"]
    expect(page.locator('tr[data-name="broken"]')).to_contain_text("damaged")
    page.get_by_label("Overlay b", exact=True).click()
    assert {"a valid/loss", "b valid/loss"} <= drawn(page).keys()

    page.get_by_title("best:valid/loss").click()
    assert names(page) == ["b", "a", "broken", "long", "tall"]
    page.get_by_title("rate", exact=True).click(click_count=2)
    assert names(page)[:2] == ["a", "b"]
    for words, left in [("damaged", ["broken"]), ("accuracy>0.7", ["b"]), ("rate<0.01", ["b"])]:
        page.get_by_label("Filter runs").fill(words)
        assert names(page) == left

    page.get_by_role("button", name="Time", exact=True).last.click()
    assert list(drawn(page)["b valid/loss"]) == [10, 20, 30]
    page.get_by_role("button", name="Epochs").click()
    page.get_by_role("button", name="Log scale").click()
    page.get_by_role("button", name="batch").click()
    page.get_by_role("button", name="Dark").click()

    page.reload()
    lines = drawn(page)
    assert lines["b valid/loss"] == {1: 0.8, 2: 0.6, 3: 0.2}
    assert lines.keys() == {"a train/loss", "a valid/loss", "b train/loss", "b valid/loss", "marks"}
    assert page.eval_on_selector(LOSS, "plot => plot.layout.yaxis.type") == "log"
    assert names(page) == ["b"]
    expect(page.locator("html")).to_have_attribute("data-theme", "dark")


def test_a_spike_survives_thinning_and_zooming_fetches_the_detail(address, open_page):
    page = open_page(f"{address}#run=long")
    lines = drawn(page)
    assert len(lines["long batch/loss"]) < 5000
    assert lines["dots"] == {31_337: 9}
    assert list(lines["marks"]) == [40_001]
    assert list(lines["smoothed"].values())[100] == pytest.approx(1.03, abs=0.005)

    drag(page, 0.6, 0.65)
    steps = list(drawn(page)["long batch/loss"])
    assert 31_337 in steps
    assert steps == list(range(steps[0], steps[-1] + 1))
    zoom = x_range(page)
    page.reload()
    assert x_range(page) == zoom
    page.locator(f"{LOSS} .nsewdrag").first.dblclick()
    expect(page.locator("#reset")).to_be_hidden()
    assert x_range(page)[1] > 50_000


def test_a_spike_too_high_for_the_other_curves_is_marked_with_its_value(address, open_page):
    page = open_page(f"{address}#run=tall")
    assert list(drawn(page)["marks"]) == [150]
    assert page.eval_on_selector(LOSS, "plot => plot.layout.yaxis.range[1]") < 3
    expect(page.locator(f"{LOSS} .textpoint")).to_have_text("400")
    drag(page, 0.6, 0.9)
    assert settle(page).eval_on_selector(LOSS, "plot => plot.layout.yaxis.range[1]") > 400


def test_it_follows_a_run_from_an_empty_folder_and_keeps_the_zoom(tmp_path, serve, open_page):
    address, server = serve(tmp_path)
    page = open_page(address, expected_errors="net::ERR_")
    expect(page.locator("#empty")).to_contain_text('run_dir="runs/first"')
    with writing(tmp_path / "live") as log:
        add_epoch(log, {"valid/loss": 0.75})
        log.commit()
        expect(page.locator(".state")).to_have_text("running")
        drag(page, 0.5, 0.9)
        zoom = x_range(page)
        add_epoch(log, {"valid/loss": 0.25})
        log.add_finding(SPIKE)
    expect(page.locator(".state")).to_have_text("finished")
    expect(page.locator(".finding")).to_contain_text("loss-spike")
    assert x_range(page) == zoom
    page.get_by_role("button", name="Reset zoom").click()
    assert drawn(page)["live valid/loss"] == {20: 0.75, 40: 0.25}

    server.kill()
    expect(page.locator("#connection")).to_have_text("server stopped")
    assert "live valid/loss" in drawn(page)


@pytest.mark.slow
def test_a_withdrawn_finding_turns_into_a_note(tmp_path, serve, open_page):
    with writing(tmp_path / "live") as log:
        add_epoch(log, {"valid/loss": 0.75}, steps=60)
        log.add_finding(SPIKE)
        log.commit()
        page = open_page(f"{serve(tmp_path)[0]}#run=live")
        expect(page.locator(".finding.warning")).to_contain_text("Clip gradients.")
        log.add_finding(withdrawal("loss-spike", 60, "the batch was sound"))
    note = page.locator(".finding.note")
    expect(note).to_contain_text("Withdrawn at step 60: the batch was sound.")
    expect(page.locator(".finding")).to_have_count(1)
    expect(note).not_to_contain_text("Clip gradients.")
    expect(page.locator(".badge.warning")).to_have_count(0)


@pytest.mark.parametrize("offline", [False, True])
def test_markup_stays_text_live_and_in_the_report(tmp_path, serve, open_page, offline):
    root, file = tmp_path / "runs", tmp_path / "report.html"
    write_marked_up(root)
    write_run(root / "__proto__", config={"constructor": 1})
    write_damaged(root / "broken")
    if offline:
        subprocess.run([sys.executable, "-m", "stoker", "report", root, "-o", file], check=True)
    page = open_page(file.as_uri() if offline else serve(root)[0], offline=offline)

    assert drawn(page)["__proto__ valid/loss"][60] == 0.3
    assert MARKUP in names(page)
    for place in ("#runs thead", "#findings", "#curves", "#maps g.ytick", "#texts", "#details"):
        expect(page.locator(place)).to_contain_text(MARKUP)
    expect(page.locator("#runs tbody")).to_contain_text("</script></style>")
    expect(page.locator(".finding", has_text="broken")).to_contain_text("is damaged")
    page.locator(f"{LOSS} .nsewdrag").first.hover()
    expect(page.locator("#tooltip")).to_contain_text(MARKUP)
    assert page.locator("main img, #tooltip img, main script").count() == 0
    drag(page, 0.4, 0.6)
    assert 10 < len(drawn(page)["__proto__ batch/loss"]) < 30


@pytest.mark.slow
def test_it_fits_a_phone_and_survives_a_mangled_address(address, open_page):
    phone = {"viewport": {"width": 375, "height": 800}, "has_touch": True, "is_mobile": True}
    mangled = "#run=a&run=b&run=gone&zoom=9&zoom=x&smooth=much&x=no&y=junk&map=grads/no&sort=what"
    page = open_page(address + mangled, color_scheme="dark", **phone)
    assert x_range(page)[1] > 80
    assert page.evaluate("document.documentElement.scrollWidth") == 375
    expect(page.locator("html")).to_have_attribute("data-theme", "dark")
    assert page.eval_on_selector(LOSS, "plot => plot.layout.dragmode") is False
    page.get_by_role("button", name="Drag to zoom").tap()
    assert settle(page).eval_on_selector(LOSS, "plot => plot.layout.dragmode") == "zoom"
