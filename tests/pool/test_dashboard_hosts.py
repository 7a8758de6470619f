"""The pages as a member reaches them: the browser, the server and a sandboxed worker each have a test host."""

import re
import zipfile
from contextlib import ExitStack
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.lab.browser import chart, chromium, lines, sign_in, tab
from tests.lab.commands import script, wait_until
from tests.lab.hosts import hosts, require
from tests.lab.pool import server
from tests.pool.test_hosts import certificate, start_documented_proxy

pytestmark = pytest.mark.long

JOB = """
import os, pathlib, socket, dtf
print("on", socket.gethostname(), "in", os.getcwd(), "with", [name for _, name in socket.if_nameindex()])
with dtf.History("run") as history:
    for step in range(3):
        history.log(step, loss=3 - step)
pathlib.Path("result.txt").write_text("a result")
"""


@pytest.mark.parametrize("way", ["own certificate", "nginx"])
def test_a_job_and_its_worker_are_followed_from_another_host(way, monkeypatch):
    require("bwrap", "openssl", "nginx")
    with ExitStack() as stack:
        hub, lender, laptop = stack.enter_context(hosts("hub", "lender", "laptop"))
        flags = ["--host", hub.address]
        if way == "nginx":
            cert, key = certificate(hub.address, "IP")
            start_documented_proxy(hub, cert, key)
            monkeypatch.setenv("SSL_CERT_FILE", str(cert))
            flags = ["--port", 4461, "--behind-proxy", "--public-url", f"https://{hub.address}"]
        # With this timeout, only its closed connection can show that a worker is lost.
        made = stack.enter_context(server(*flags, "--worker-timeout", 3600, host=hub))
        room = made.room()
        url = room.url = f"https://{hub.address}" if way == "nginx" else made.url
        browser = stack.enter_context(chromium(laptop, reaches=hub.address))
        page = stack.enter_context(tab(browser, within=f"{url}/", ignore_https_errors=True))
        assert page.goto(url).security_details()["protocol"].startswith("TLS")

        sign_in(page, url, (made.home / "admin-token").read_text())
        page.get_by_role("button", name="Invite").first.click()
        page.get_by_label("Who").fill("Zoë")
        page.keyboard.press("Enter")
        invitation = page.get_by_role("dialog").locator("code").inner_text()
        room.lender = re.fullmatch(rf"dtf worker --server {url} -rt (\w+)", invitation)[1]
        page.get_by_role("button", name="Close").click()
        page.get_by_role("button", name="Sign out").click()

        sign_in(page, url, room.submitter, "overview")
        worker = stack.enter_context(room.worker("attic", "--isolation", "bubblewrap", host=lender))
        expect(row := page.get_by_role("row", name=re.compile("^attic"))).to_contain_text("lent by Zoë")
        Path("project").mkdir()
        done = laptop.dtf("submit", *room.flags, Path(script(JOB, "project/train.py")).name, cwd="project")
        page.goto(f"{url}/#/job/{done.stdout.strip()}")
        expect(page.get_by_role("heading", level=1)).to_contain_text("done")
        expect(page.get_by_role("log")).to_contain_text("on attic in /dtf/job with ['lo'")
        wait_until(lambda: lines(chart(page)) == [[[0, 1, 2], [3, 2, 1]]], pause_s=0.1)
        page.get_by_role("button", name="Download").click()
        with page.expect_download() as download:
            page.get_by_role("button", name="All as a zip").click()
        with zipfile.ZipFile(download.value.path()) as archive:
            assert archive.read("result.txt") == b"a result"
        page.keyboard.press("Escape")

        page.get_by_role("link", name="Overview").click()
        worker.kill()
        expect(row).to_contain_text("lost")
        made.kill()
        expect(banner := page.get_by_text("The connection is lost")).to_be_visible()
        made.up()
        expect(banner).to_have_count(0)
        expect(row).to_contain_text(re.compile("lost.*last heard"))
