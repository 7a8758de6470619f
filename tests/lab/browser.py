"""Chromium on the dashboard."""

import shlex
import shutil
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.lab.commands import started

_ALONE = ["--disable-background-networking", "--no-proxy-server"]
_PATIENCE_MS = 90_000


@contextmanager
def chromium(host=None, reaches="127.0.0.1"):
    """A browser, here or in the network of a test host, that can reach one address."""
    if not (path := shutil.which("chromium")):
        pytest.skip("needs chromium")
    expect.set_options(timeout=_PATIENCE_MS)
    with sync_playwright() as playwright, tempfile.TemporaryDirectory() as folder:
        if host:
            command = shlex.join(["nsenter", f"--target={host.pid}", "--net", path])
            (path := Path(folder, "chromium")).write_text(f'#!/bin/sh\nexec {command} "$@"\n')
            path.chmod(0o755)
        rules = f"--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE {reaches}"
        yield playwright.chromium.launch(executable_path=path, args=[*_ALONE, rules])


@contextmanager
def tab(browser, within="http://127.0.0.1:", **options):
    """A page that must end with no error, no breach of its policy, and no request to another host."""
    with browser.new_context(**{"viewport": {"width": 1280, "height": 900}, **options}) as context:
        context.set_default_timeout(_PATIENCE_MS)
        page, faults = context.new_page(), []
        page.on("pageerror", lambda error: faults.append(error))

        def note_error(message):
            if message.type == "error" and "Failed to load" not in message.text:
                faults.append(message.text)

        page.on("console", note_error)
        page.on("request", lambda request: request.url.startswith(within) or faults.append(request.url))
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
