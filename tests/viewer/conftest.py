import os
import re
import shutil
import subprocess
import sys
from contextlib import ExitStack, contextmanager

import pytest
from playwright.sync_api import sync_playwright

CHROMIUM_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
]


@pytest.fixture(scope="module")
def browser():
    names = ("chromium", "chromium-browser")
    if not (program := next(filter(None, map(shutil.which, names)), None)):
        stop = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        stop("the browser tests need chromium on PATH (on Debian: apt-get install chromium)")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=CHROMIUM_FLAGS)


@pytest.fixture
def open_page(browser):
    with opening_pages(browser) as open_page:
        yield open_page


@pytest.fixture(scope="module")
def open_shared_page(browser):
    """For a page that several tests use, as each new one takes a second to start Plotly."""
    with opening_pages(browser) as open_page:
        yield open_page


@contextmanager
def opening_pages(browser):
    """Opens an address. The test fails on a console error, a dialog or a request elsewhere."""
    problems = []

    def open_page(address, expected_errors=None, **options):
        context = browser.new_context(**{"viewport": {"width": 1300, "height": 1500}, **options})
        page, home = stack.enter_context(context).new_page(), address.partition("#")[0]

        def note_error(message):
            if message.type == "error" and not (
                expected_errors and expected_errors in message.text
            ):
                problems.append(message.text)

        def note_request(request):
            if not request.url.startswith((home, "data:", "blob:")):
                problems.append(request.url)

        page.on("console", note_error)
        page.on("request", note_request)
        page.on("pageerror", lambda error: problems.append(error.stack))
        page.on("dialog", lambda dialog: (problems.append(dialog.message), dialog.dismiss()))
        page.goto(address)
        return page

    with ExitStack() as stack:
        yield open_page
    assert not problems


@pytest.fixture(scope="module")
def serve():
    """Starts a real `stoker view` on a free port. Gives its address and its process."""

    def serve(root, *options):
        command = [sys.executable, "-m", "stoker", "view", str(root), "--port", "0", *options]
        process = subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )
        stack.enter_context(process)
        stack.callback(process.kill)
        line = process.stdout.readline()
        assert "http://" in line, line + process.stdout.read()
        return re.search(r"http://\S+", line)[0], process

    with ExitStack() as stack:
        yield serve
