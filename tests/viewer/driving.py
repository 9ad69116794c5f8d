"""Reading and working the page in a browser."""

from playwright.sync_api import expect

expect.set_options(timeout=30_000)
LOSS = '.chart[data-title="loss"] .plot'


def settle(page):
    page.wait_for_selector('main[aria-busy="false"]')
    page.wait_for_selector('.chart[data-title="loss"][aria-busy="false"]')
    return page


def drawn(page):
    """The loss chart's lines as `{name: {x: y}}`; other traces go by what they are."""
    traces = settle(page).eval_on_selector(
        LOSS, "p => p.data.map(t => [t.meta ?? t.name, t.x, t.y])"
    )
    return {name: dict(zip(x, y, strict=True)) for name, x, y in traces}


def x_range(page):
    return settle(page).eval_on_selector(LOSS, "plot => plot.layout.xaxis.range")


def drag(page, start, stop):
    """Drag across the loss chart, between two shares of its width."""
    box = settle(page).locator(f"{LOSS} .nsewdrag").first.bounding_box()
    middle = box["y"] + box["height"] / 2
    page.mouse.move(box["x"] + start * box["width"], middle)
    page.mouse.down()
    page.mouse.move(box["x"] + stop * box["width"], middle, steps=3)
    page.mouse.up()
    expect(page.locator("#reset")).to_be_visible()


def names(page):
    return page.locator("#runs td.name").all_inner_texts()
