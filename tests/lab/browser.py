"""Chromium on the dashboard."""

import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.lab.commands import started

_ALONE = [
    "--disable-background-networking",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--no-proxy-server",
]
_PATIENCE_MS = 90_000


@contextmanager
def chromium():
    if not (path := shutil.which("chromium")):
        pytest.skip("needs chromium")
    expect.set_options(timeout=_PATIENCE_MS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=_ALONE)


@contextmanager
def tab(browser, **options):
    """A page that must end with no error, no breach of its policy, and no request to another host."""
    with browser.new_context(**{"viewport": {"width": 1280, "height": 900}, **options}) as context:
        context.set_default_timeout(_PATIENCE_MS)
        page, faults = context.new_page(), []
        page.on("pageerror", lambda error: faults.append(error))

        def note_error(message):
            if message.type == "error" and "Failed to load" not in message.text:
                faults.append(message.text)

        page.on("console", note_error)
        page.on("request", lambda request: request.url.startswith("http://127.0.0.1:") or faults.append(request.url))
        yield page
        assert not faults


def sign_in(page, url, token, at=""):
    page.goto(f"{url}/#/{at}")
    page.get_by_label("Token").fill(token)
    page.keyboard.press("Enter")
    expect(page.get_by_role("button", name="Sign out")).to_be_visible()


def chart(page, name="loss"):
    found = page.get_by_role("img", name=f"{name} by step", exact=True)
    found.scroll_into_view_if_needed()
    return found


def lines(plot):
    """What Plotly has drawn: for each line, its steps and its values."""
    return plot.evaluate("plot => (plot.data ?? []).map(line => [line.x, line.y])")


@contextmanager
def local_dashboard(folder):
    with started("dashboard", folder, "--port", 0) as process:
        url = process.stdout.readline().strip()
        assert url, process.stderr.read()
        yield url
