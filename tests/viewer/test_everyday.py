"""Everyday tasks on the page: many runs, groups, the filter, Back, and a server that hangs."""

import math
import signal
from itertools import pairwise

import numpy as np
import pytest
from playwright.sync_api import expect
from viewer.driving import LOSS, drag, drawn, names, settle, x_range
from viewer.written_runs import MARKUP, SPIKE, add_epoch, write_run, write_series, writing

import stoker
from stoker._run.findings import Finding
from stoker._viewer.report import write_report
from stoker.media import Matrix

LAPTOP = {"width": 1280, "height": 900}
RATES = (0.0003, 0.001, 0.003, 0.01, 0.03)
LONG = "a-very-long-name-of-an-experiment-that-fills-the-whole-column-and-more"
PART = {"name": "forward", "seconds": 0.003, "device_seconds": None}
PROFILE = {
    "first_step": 11,
    "steps": 5,
    "device": "cpu",
    "parts": [PART, PART | {"name": "backward", "seconds": 0.009}],
    "modules": [PART | {"name": MARKUP, "forward_seconds": 0.001, "backward_seconds": 0.002}],
    "operators": [PART | {"name": "aten::mm", "calls": 4.0}],
    "trace": "traces/steps-11-15.json",
}


def losses(rate, seed):
    """Of the first rate, one run stops early and one turns to NaN."""
    values = [(1 + RATES.index(rate) + seed**2 / 40) / epoch for epoch in (1, 2, 3)]
    if rate == RATES[0] and seed > 3:
        values[2:] = [math.nan] if seed == 4 else []
    return values


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("runs").resolve()
    for rate in RATES:
        for seed in range(6):
            with writing(root / f"sweep/lr{rate}-{seed}", {"lr": rate, "seed": seed}) as log:
                for loss in losses(rate, seed):
                    scores = {"valid/loss": loss, "valid/metric/accuracy": 1 - loss / 2}
                    add_epoch(log, scores | {"train/metric/accuracy": 0.99}, steps=2)
    crash = Finding("nan-loss", "error", None, 70, "NaN.", "Lower the rate.")
    layers = {"grads/first/norm": 100.0, "grads/last/norm": 0.0, "batch/lr": 0.001}
    write_run(root / "base", findings=[crash], extra=layers, profiler=PROFILE)
    stoker.annotate(root / "base", tags=["paper", MARKUP], note=f"Warm-up helps. {MARKUP}")
    with writing(root / "fork") as log:
        add_epoch(log, {"valid/loss": 0.5}, steps=50)
        log.set_entry("origin", {"run": str(root / "base"), "step": 20})
        points = {"batch/loss": [[31, 0.4], [32, 900.0], [33, math.nan]], "gone": [[31, 1]]}
        for step in (10, 40):
            log.log(step, {"batch/skipped": 1})
        log.set_entry("abandoned", [{"first": 31, "last": 33, "points": points}])
    write_series(root / "gap", [1] * 100 + [math.nan] * 50 + [5] * 100 + [50] + [5] * 200)
    for ending in ("first", "second"):
        write_series(root / f"{LONG}-{ending}", [1.0, 2.0])
    for name, values in {"dense/a": 1, "dense/b": 2, "dense/short": 6}.items():
        with writing(root / name, {"kind": "dense"}) as log:
            every, last = (3, 1500) if "short" in name else (1, 2000)
            for step in range(every, last + 1, every):
                log.log(step, {"batch/loss": values * step})
            log.progress.status["iterations_done"] = last
    return root


@pytest.fixture(scope="module")
def shared_page(root, serve, open_shared_page):
    page = open_shared_page(f"{serve(root)[0]}#run=base", has_touch=True, viewport=LAPTOP)
    page.set_default_timeout(60_000)
    return page


@pytest.fixture
def show(shared_page):
    """Goes to a view of the page that is open already."""

    def show(view):
        shared_page.mouse.move(0, 0)
        shared_page.evaluate(
            """view => new Promise(done => {
                addEventListener("hashchange", done, {once: true});
                location.hash = `${view}&unused=${history.length}${performance.now()}`;
                scrollTo(0, 0);
            })""",
            view,
        )
        return settle(shared_page)

    return show


def traces(page, meta):
    """The loss chart's traces of one kind, as `{name: [(x, y)]}`."""
    found = settle(page).eval_on_selector(
        LOSS, "(p, meta) => p.data.filter(t => t.meta == meta).map(t => [t.name, t.x, t.y])", meta
    )
    return {name: list(zip(x, y, strict=True)) for name, x, y in found}


def y_axis(page, title="loss"):
    plot = settle(page).locator(f'.chart[data-title="{title}"][aria-busy="false"] .plot')
    return plot.evaluate("plot => plot.layout.yaxis")


def point_at(page, x, y):
    box, (left, right) = page.locator(f"{LOSS} .nsewdrag").first.bounding_box(), x_range(page)
    low, high = y_axis(page)["range"]
    across, down = (x - left) / (right - left), (high - y) / (high - low)
    page.mouse.move(box["x"] + across * box["width"], box["y"] + down * box["height"])


@pytest.mark.slow
def test_back_undoes_one_change_at_a_time(show):
    page = show("run=base")
    page.get_by_role("button", name="Drag to zoom").click()
    whole = x_range(page)
    page.get_by_label("Overlay gap", exact=True).click()
    page.get_by_role("button", name="Log scale").click()
    drag(page, 0.2, 0.6)
    zoom = x_range(page)
    page.get_by_label("Filter runs").press_sequentially("gap")

    page.go_back()
    expect(page.get_by_label("Filter runs")).to_have_value("")
    assert x_range(page) == zoom
    page.go_back()
    expect(page.locator("#reset")).to_be_hidden()
    assert y_axis(page)["type"] == "log"
    page.go_back()
    expect(page.locator("#log")).to_have_attribute("aria-pressed", "false")
    page.go_back()
    expect(page.locator("#chosen")).to_be_hidden()
    assert x_range(page) == whole
    page.go_forward()
    expect(page.locator("#chosen")).to_contain_text("gap")
    page.get_by_role("button", name="Drag to zoom").click()


@pytest.mark.slow
def test_a_report_has_back_and_bands_too(root, tmp_path, open_page):
    runs = {name: root / name for name in ("gap", "dense/a", "dense/b")}
    write_report(runs, tmp_path / "report.html")
    page = open_page(
        f"{(tmp_path / 'report.html').as_uri()}#run=dense/a&smooth=0", offline=True, viewport=LAPTOP
    )
    settle(page).get_by_label("Group by").select_option("kind")
    assert drawn(page)["kind=dense batch/loss"][2000] == 3000
    page.go_back()
    expect(page.locator("#run-count")).to_have_text("3 listed, 1 drawn")
    assert drawn(page).keys() == {"dense/a batch/loss", "marks"}


def test_thirty_runs_can_be_told_apart(show):
    page = show("run=base&filter=sweep/*&hide=batch")
    page.get_by_label("Overlay all listed runs").click()
    expect(page.locator("#run-count")).to_contain_text("30 of 38 listed, 30 drawn")
    colors = settle(page).eval_on_selector(
        LOSS, "p => p.data.filter(t => t.name).map(t => t.line.color)"
    )
    parts = np.array([list(bytes.fromhex(color[1:])) for color in colors])
    distances = np.linalg.norm(parts[:, None] - parts, axis=2)[np.triu_indices(30, 1)]
    assert len(colors) == 30
    assert distances.min() > 30

    def bright_lines():
        script = "lines => lines.map(getComputedStyle).filter(s => s.strokeOpacity == 1)"
        return page.eval_on_selector_all(f"{LOSS} .js-line", f"{script}.map(s => s.stroke)")

    assert len(bright_lines()) == 30
    row = page.locator('tr[data-name="sweep/lr0.003-5"]')
    row.hover()
    own_color = row.locator(".tick").evaluate("tick => getComputedStyle(tick).color")
    assert bright_lines() == [own_color]
    page.mouse.move(0, 0)
    assert len(bright_lines()) == 30

    point_at(page, 2, losses(0.003, 5)[0])
    expect(page.locator("#tooltip .pointed")).to_contain_text("sweep/lr0.003-5")
    assert bright_lines() == [own_color]
    values = list(map(float, page.locator("#tooltip td b").all_inner_texts()))
    assert values == sorted(values, reverse=True)
    expect(page.locator("#tooltip")).to_contain_text(f"and {30 - len(values)} more")
    expect(page.locator("#tooltip")).to_be_in_viewport(ratio=1)
    page.get_by_label("Overlay all listed runs").click()
    expect(page.locator("#none-chosen")).to_be_visible()


def test_a_band_is_the_deviation_of_the_runs_that_have_a_value(show):
    page = show("run=base&filter=sweep/*")
    page.get_by_label("Group by").select_option("lr")
    expect(page.locator("#runs tbody tr")).to_have_count(5)
    bands, name = traces(page, "band"), "lr=0.0003 valid/loss"
    assert list(bands) == [f"lr={rate} valid/loss" for rate in RATES]
    assert "lr=0.0003 batch/loss" not in drawn(page)
    page.get_by_role("button", name="batch").click()
    assert "lr=0.0003 batch/loss" in drawn(page)
    table = np.array([[*losses(RATES[0], seed), math.nan][:3] for seed in range(6)])
    mean, std = np.nanmean(table, 0), np.nanstd(table, 0, ddof=1)
    assert [y for _, y in bands[name][:6]] == pytest.approx([*mean + std, *(mean - std)[::-1]])
    assert drawn(page)[name] == pytest.approx({2: mean[0], 4: mean[1], 6: None})
    assert dict(traces(page, "fewer runs")[name])[6] == pytest.approx(mean[2])
    point_at(page, 5.9, mean[2])
    expect(page.locator("#tooltip")).to_contain_text(f"{mean[2]:.4f} ± {std[2]:.4f}4 of 6 runs")

    last = np.array([losses(RATES[0], seed)[-1] for seed in range(6)])
    row = page.locator('tr[data-group="lr=0.0003"]')
    expect(row).to_contain_text(f"5 of 6{np.nanmean(last):.4f} ± {np.nanstd(last, ddof=1):.4f}")
    row.get_by_role("button", expanded=False).click()
    expect(page.locator("#runs tr.member")).to_have_count(6)
    page.get_by_label("What the band shows").select_option("range")
    assert [y for _, y in traces(page, "band")[name][:3]] == list(np.nanmax(table, 0))

    page.get_by_label("Score against the settings").select_option("valid/loss")
    chart = page.locator('#sweep .chart[aria-busy="false"] .plot')
    chart.scroll_into_view_if_needed()
    by_setting = dict(chart.evaluate("p => p.data.filter(t => t.name).map(t => [t.name, t])"))
    assert by_setting.keys() == {"lr", "seed"}
    dots = sorted(zip(*(by_setting["lr"][axis] for axis in "xy"), strict=True))
    assert [y for x, y in dots if round(x) == 4] == [losses(0.03, n)[-1] for n in range(6)]
    assert by_setting["lr"]["marker"]["symbol"].count("x") == 1


def test_long_runs_of_other_lengths_and_logging_steps_are_averaged_at_the_same_steps(show):
    page = show("run=dense/a&run=dense/b&run=dense/short&run=gap&group=kind&smooth=0")
    whole = {x: y for x, y in drawn(page)["kind=dense batch/loss"].items() if y is not None}
    assert (min(whole), max(whole), len(whole) > 100) == (3, 1500, True)
    assert list(whole.values()) == pytest.approx([3 * x for x in whole])
    assert traces(page, "fewer runs")["kind=dense batch/loss"][-1] == (2000, 3000)
    assert "no kind batch/loss" in drawn(page)


def test_the_columns_and_the_choices_follow_the_listed_runs(show):
    page = show("run=base&filter=sweep/*")
    expect(page.locator("th.setting")).to_have_text(["lr", "seed"])
    expect(page.locator("#group-by option")).to_have_text(["Group by…", "lr", "seed"])
    expect(page.locator("#sweep")).to_be_hidden()
    page.get_by_label("Filter runs").fill("lr=0.01")
    expect(page.locator("th.setting")).to_have_text(["seed"])
    page.get_by_label("Filter runs").fill("dense")
    expect(page.locator("#runs th.number")).to_have_text(["step"])


@pytest.mark.slow
def test_a_sweep_with_a_diverged_seed_and_a_missing_key(tmp_path, serve, open_page):
    table = 1 + np.random.default_rng(0).random((3, 4, 4))  # By rate, seed and epoch.
    table[0, 0] = table[0, 1, 1] = table[0, 2, 3] = math.nan
    table[2, 0] = 1e6
    for rate, seed in np.ndindex(3, 4):
        with writing(tmp_path / f"{rate}-{seed}", {"lr": rate, "seed": seed}) as log:
            log.set_entry("settings", {"optimizer": {"lr": rate}})
            for loss in table[rate, seed, : 3 if (rate, seed) == (0, 2) else 4].tolist():
                scores = {"valid/loss": loss, "counts": Matrix([[1_600_000, 5]])}
                add_epoch(log, scores if rate or seed else {}, steps=1)
    write_run(tmp_path / "other", config={"lr": 7})
    runs = "".join(f"&run={rate}-{seed}" for rate, seed in np.ndindex(3, 4))
    address = f"{serve(tmp_path)[0]}#group=lr&filter=-{runs}"
    page = open_page(address, viewport={"width": 1300, "height": 3000})

    mean, std = np.nanmean(table[0], 0), np.nanstd(table[0], 0, ddof=1)
    outline = [y for _, y in traces(page, "band")["lr=0 valid/loss"][:-1]]
    assert outline == pytest.approx([*mean + std, *(mean - std)[::-1]])
    assert y_axis(page)["range"][1] < 3
    assert "250000" in page.eval_on_selector(LOSS, "p => p.data.at(-1).text")

    chart = page.locator('#sweep .chart[aria-busy="false"] .plot')
    panels = dict(chart.evaluate("p => p.data.filter(t => t.name).map(t => [t.name, t])"))
    assert list(panels) == ["lr", "seed"]
    assert panels["lr"]["marker"]["symbol"].count("triangle-up") == 1
    assert max(panels["lr"]["y"]) < 3
    shown = ["0-1", "0-2", "0-3", "1-0", "1-1", "1-2", "2-0", "2-1"]
    expect(page.locator(".gallery .owner .run-label")).to_have_text(shown)
    expect(page.locator(".gallery tbody").first.locator("td")).to_have_text(["1.6M", "5"])


def test_the_filter(show):
    page, sweep = show("run=base"), [f"sweep/lr{rate}-{n}" for rate in RATES for n in range(6)]
    assert [name for name in names(page) if "sweep" in name] == sweep
    for words, left in [
        ("accuracy>=0.83", sweep[:1]),
        ("valid/accuracy > 0.83", sweep[:1]),
        ("best:loss<=0.3", ["base"]),
        ("lr < 0.001", sweep[:6]),
        ("lr!=0.001 seed=0", [sweep[0], *sweep[12::6]]),
        ("lr=1e-3", sweep[6:12]),
        ("dense/*", ["dense/a", "dense/b", "dense/short"]),
        ("error", ["base"]),
        ("tag:paper", ["base"]),
        ("pape warm-up", ["base"]),
        ("tag:warm", []),
    ]:
        page.get_by_label("Filter runs").fill(words)
        assert names(page) == left, words
    expect(page.locator("#filter-hint")).to_contain_text("No run matches. Try")
    page.get_by_label("Filter runs").fill("rate<0.01")
    expect(page.locator("#filter-hint")).to_contain_text("No setting or score is called “rate”")
    page.get_by_label("Filter runs").fill("lr=0.01")
    expect(page.locator("tr:has(.winner) td.name")).to_have_text("sweep/lr0.01-0")


def test_smoothing_leaves_gaps_and_does_not_foresee_a_spike(show):
    page = show("run=gap&smooth=1")
    smooth = drawn(page)["smoothed"]
    assert {smooth[step] for step in range(101, 151)} == {None}
    assert [smooth[step] for step in (100, 151, 250)] == pytest.approx([1, 5, 5])
    assert smooth[251] > 6

    page = show("run=gap&zoom=391&zoom=411&y=40:60:loss")
    page.locator("td.name").get_by_role("button", name="base", exact=True).click()
    assert len(drawn(page)["base batch/loss"]) == 80
    assert x_range(page)[0] <= 0


def test_axes_read_true(show):
    page = show("run=base")
    expect(page.locator('.chart[data-title="lr"] g.ytick')).to_have_text(["0.001"])
    assert y_axis(page, "lr")["range"] == [0, 0.002]
    page = show("run=base&run=dense/short&log=true")
    ticks = page.locator(f"{LOSS} g.ytick text")
    boxes = sorted((box["y"], box["height"]) for box in map(type(ticks).bounding_box, ticks.all()))
    assert len(boxes) > 3
    assert all(top + height < below for (top, height), (below, _) in pairwise(boxes))


def test_a_heat_map_tells_zero_from_small_and_answers_taps_and_keys(show):
    page = show("run=base")
    plot = page.locator('.chart[data-title="grads"] .plot')
    plot.scroll_into_view_if_needed()
    expect(page.locator('.chart[data-title="grads"] .keys')).to_have_text("zero")
    cells, zeros = plot.evaluate("plot => plot.data.map(trace => trace.z)")
    assert (cells[1], zeros[1]) == ([None] * 4, [1] * 4)
    plot.locator(".nsewdrag").tap(position={"x": 10, "y": 10})
    expect(page.locator("#tooltip")).to_be_visible()
    expect(page.locator("#tooltip")).to_contain_text("100.0000 at step 20")
    page.get_by_label("Statistic of Gradients").focus()
    for key in ("Tab", "ArrowDown", "ArrowRight"):
        page.keyboard.press(key)
    expect(page.locator("#tooltip")).to_be_visible()
    expect(page.locator("#tooltip")).to_contain_text("0.0000 at step 40")


def test_the_table_by_keyboard_and_with_long_names(show):
    page = show("run=base&run=gone")
    expect(page.locator("#notices")).to_contain_text("There is no run gone here.")
    focus_is_seen = """() => {
        const {x, y, width} = document.activeElement.getBoundingClientRect();
        return document.elementFromPoint(x + width / 2, y + 3) === document.activeElement;
    }"""
    page.get_by_label("Filter runs").focus()
    for key in ("Tab", "Tab", "End", *["ArrowUp"] * 12):
        page.keyboard.press(key)
    assert page.evaluate(focus_is_seen)
    expect(page.locator("#runs tbody tr").nth(-13).locator(":focus")).to_have_count(1)
    page.keyboard.press("Shift+Tab")
    expect(page.locator("thead :focus")).to_have_count(1)

    # The text that lies within the cell, and is not cut off.
    seen = """button => [...button.childNodes].filter(node => node.nodeType === Node.TEXT_NODE)
        .map(node => button.scrollWidth <= button.clientWidth ? node.data : "").join("")"""
    for ending in ("first", "second"):
        button = page.locator("#runs").get_by_title(f"{LONG}-{ending}")
        assert button.evaluate(seen).endswith(ending)
        assert button.bounding_box()["width"] < 320


def test_tags_the_note_and_the_profile_show_as_text(show):
    page = show("run=base")
    for place in ("#runs", "#details"):
        expect(page.locator(f"{place} .tag")).to_have_text(["paper", MARKUP])
        expect(page.locator(place)).to_contain_text(f"Warm-up helps. {MARKUP}")
    expect(page.locator("#profile")).to_contain_text("Steps 11 to 15 on cpu")
    expect(page.locator("#profile tr:has(td)")).to_have_text(
        ["forward3.00025%", "backward9.00075%", f"{MARKUP}3.0001.0002.000", "aten::mm3.0004"]
    )
    assert page.locator("main img").count() == 0
    page.locator("#runs .tag").last.click()
    assert names(page) == ["base"]


def test_a_fork_leads_to_its_parent_and_rolled_back_steps_leave_the_axis_alone(show):
    page = show("run=fork")
    lines = drawn(page)
    marks = page.eval_on_selector(LOSS, "p => p.data.at(-1).marker.symbol")
    assert dict(zip(lines["marks"], marks, strict=True)) == {
        20: "diamond",
        31: "triangle-left",
        32: "triangle-up",
    }
    assert lines["abandoned"] == {31: 0.4, 32: 900, 33: None}
    assert y_axis(page)["range"][1] < 2.5
    skipped = page.locator('[data-title="skipped"][aria-busy="false"] .plot')
    assert skipped.evaluate("p => [p.data[0].x, p.data[0].mode]") == [[10, 40], "markers"]
    expect(page.locator("#details")).to_contain_text("forked frombase at step 20")
    page.locator("#details").get_by_role("button", name="base").click()
    assert {"base valid/loss", "fork valid/loss"} <= drawn(page).keys()


@pytest.mark.slow
def test_a_server_that_hangs_or_stops_is_not_blamed_on_the_runs(tmp_path, serve, open_page):
    write_run(tmp_path / "other", (0.7, 0.6))
    write_run(tmp_path / "third")
    with writing(tmp_path / "live", {"label": "copy me"}) as log:
        add_epoch(log, {"valid/loss": 0.75})
        log.add_finding(SPIKE)
        log.commit()
        address, server = serve(tmp_path)
        page = open_page(f"{address}#run=live", expected_errors="net::ERR_", viewport=LAPTOP)
        settle(page).locator("#details dd", has_text="copy me").select_text()
        add_epoch(log, {"valid/loss": 0.25})
    expect(page.locator("#details")).to_contain_text("40 steps")
    assert page.evaluate("getSelection().toString()") == "copy me"

    server.send_signal(signal.SIGSTOP)
    page.get_by_role("button", name="other", exact=True).click()
    expect(page.locator("#connection")).to_have_text("waiting for the server")
    expect(page.locator("#notices")).to_contain_text("other cannot be shown yet")
    for part in ("#plots", "#findings", "#details"):
        expect(page.locator(part)).to_be_hidden()
    server.send_signal(signal.SIGCONT)
    expect(page.locator("#connection")).to_have_text("live")
    expect(page.locator("#notices")).to_be_hidden()
    assert drawn(page)["other valid/loss"] == {20: 0.7, 40: 0.6}

    server.kill()
    drag(page, 0.3, 0.7)
    expect(page.locator("#connection")).to_have_text("server stopped")
    assert drawn(page)["other batch/loss"][20] == 2 / math.sqrt(20)
    page.get_by_role("button", name="third", exact=True).click()
    expect(page.locator("#notices")).to_contain_text("third cannot be shown yet")
    expect(page.locator("main")).not_to_contain_text("damaged")
