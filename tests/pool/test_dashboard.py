"""The pages, in a real browser."""

import re
import zipfile
from pathlib import Path

import pytest
from playwright.sync_api import expect

from dtf.pool.protocol.workers import News
from tests.lab.browser import chart, lines, local_dashboard, sign_in, tab
from tests.lab.commands import dtf, script, wait_until
from tests.lab.pool import Talker, server
from tests.metrics.test_curves import write

pytestmark = pytest.mark.slow

MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"
ENDLESS = """
import time, torch, dtf
print("hello from", dtf.init().rank)
model = dtf.DistributedModel(torch.nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step in dtf.Run(torch.randn(64, 4), model, optimizer, steps=100_000, batch_size=8):
    for x in step:
        step.backward(model(x).square().mean())
    optimizer.step()
    optimizer.zero_grad()
    time.sleep(0.05)
"""


def until(condition):
    wait_until(condition, pause_s=0.1)


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def finished(room, talker, name, steps):
    job = room.pool.submit(script("", "train.py"), name=name)
    talker.tell(order := talker.take(), steps=range(steps))
    talker.finish(order)
    job.wait()
    return job


def test_watch_a_real_job_and_cancel_it(room, page):
    page.goto(room.url)
    page.get_by_label("Token").fill(room.submitter[:-40])
    page.keyboard.press("Enter")
    expect(page.get_by_text("not a whole token")).to_be_visible()
    sign_in(page, room.url, f"dtf submit --server {room.url} -rt {room.submitter} -- python train.py")
    expect(page.get_by_text(f"dtf submit --server {room.url}")).to_be_visible()
    job = room.pool.submit(script(ENDLESS), name="endless", n=2)
    until(lambda: job.status().reason)
    expect(page.get_by_role("row", name="endless")).to_contain_text(job.status().reason)
    with room.worker("ada", "--cpu-ranks", 2):
        expect(page.get_by_role("row", name=re.compile("^ada"))).to_contain_text(re.compile("free of .*bit/s up"))
        expect(page.get_by_role("row", name="endless")).to_contain_text(re.compile(r"of 100,000.*\d+ (h|min)"))
        page.get_by_role("link", name="endless").click()
        until(lambda: lines(chart(page)))
        seen = len(lines(chart(page))[0][0])
        until(lambda: len(lines(chart(page))[0][0]) > seen)
        steps, values = lines(chart(page))[0]
        logged = {record["step"]: record["loss"] for record in job.metrics()}
        assert values == [logged[step] for step in steps]
        expect(page.get_by_role("row", name="all ranks")).to_contain_text("ms")
        expect(log := page.get_by_role("log")).to_contain_text("hello from 0")
        page.get_by_label("Output of").select_option("Rank 1")
        expect(log).to_have_text("hello from 1\n")
        button(page, "Cancel").click()
        button(page, "Cancel the job").click()
        expect(page.get_by_role("heading", level=1)).to_contain_text("cancelled")
    button(page, "Download").click()
    with page.expect_download() as download:
        page.get_by_role("button", name="All as a zip").click()
    with zipfile.ZipFile(download.value.path()) as archive:
        got = {name: archive.read(name) for name in archive.namelist()}
    assert got == {str(path.relative_to("out")): path.read_bytes() for path in job.fetch("out")}
    assert any("checkpoints" in name for name in got)
    page.keyboard.press("Escape")
    page.get_by_role("link", name="Room").click()
    expect(page.get_by_role("row", name="ada")).to_be_visible()


def test_search_sort_and_compare_by_keyboard(room, page):
    talker = Talker(room)
    for name, steps in {"small lr": 30, "other": 5, "large lr": 20}.items():
        finished(room, talker, name, steps)
    sign_in(page, room.url, room.submitter, "history")
    names = page.locator("tbody a")
    expect(names).to_have_text(["large lr", "other", "small lr"])
    button(page, "Loss").press("Enter")
    expect(names).to_have_text(["small lr", "large lr", "other"])
    expect(button(page, "Loss")).to_be_focused()
    page.get_by_label("Search").fill("LR")
    expect(names).to_have_text(["small lr", "large lr"])
    page.get_by_label("Compare small lr").press("Space")
    for key in ("Tab", "Tab", "Space"):
        page.keyboard.press(key)
    button(page, "Compare").press("Enter")
    until(lambda: lines(chart(page)))
    assert lines(chart(page)) == [[[*range(count)], [1 / (step + 1) for step in range(count)]] for count in (30, 20)]


@pytest.mark.long
def test_invite_rotate_and_revoke(browser):
    def shown_token():
        expect(button(page, "Close")).to_be_visible()
        text = page.get_by_role("dialog").locator("code").last.inner_text()
        button(page, "Close").click()
        return re.fullmatch(rf"dtf .* --server {made.url} -rt (\w+).*", text)[1]

    with (
        server() as made,
        tab(browser, permissions=["clipboard-read", "clipboard-write"]) as page,
        tab(browser) as theirs,
    ):
        sign_in(page, made.url, (made.home / "admin-token").read_text())
        expect(page.get_by_text("No room yet")).to_be_visible()
        button(page, "New room").click()
        page.get_by_label("Name").fill("lab")
        page.keyboard.press("Enter")
        button(page, "Copy").last.click()
        old = shown_token()
        assert old in page.evaluate("navigator.clipboard.readText()")
        sign_in(theirs, made.url, old)
        expect(theirs.get_by_role("link", name="Rooms")).to_have_count(0)

        button(page, "Rotate the submitter token of submitters").click()
        button(page, "Rotate").click()
        new = shown_token()
        expect(button(page, "Rotate the submitter token of submitters")).to_be_focused()
        expect(theirs.get_by_text("may have been rotated")).to_be_visible()
        sign_in(theirs, made.url, new)

        button(page, "Rotate the admin token of host").click()
        button(page, "Rotate").click()
        assert shown_token() == (made.home / "admin-token").read_text().strip()
        button(page, "Invite").first.click()
        page.get_by_label("Who").fill(MARKUP)
        page.keyboard.press("Enter")
        assert shown_token().startswith("dtf_lender_")
        expect(page.get_by_role("cell", name=MARKUP, exact=True)).to_be_visible()
        button(page, "Revoke the submitter token of submitters").click()
        button(page, "Revoke").click()
        expect(theirs.get_by_text("was revoked")).to_be_visible()
        assert not page.context.cookies()


def test_markup_is_text_and_fits_a_phone(room, browser):
    def check(count):
        until(lambda: page.locator("main").inner_text().count(MARKUP) >= count)
        assert page.locator("main").locator("img, b, [onerror]").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth") == 360

    talker, job = Talker(room, MARKUP), room.pool.submit(script(""), name=MARKUP)
    values = {"loss": 1, MARKUP: 2, "__proto__": 3, "_event": MARKUP, f"islands/{MARKUP}/compute_seconds": 1}
    news = News(
        number=1, log=f"{MARKUP}\n", records=[{"run": MARKUP, "step": step, "values": values} for step in (0, 1)]
    )
    talker.connection.send("POST", f"/tasks/{(order := talker.take()).id}/news", news)
    with tab(browser, viewport={"width": 360, "height": 740}, has_touch=True, color_scheme="dark") as page:
        sign_in(page, room.url, room.submitter)
        check(3)
        talker.say(order, ending={"how": "failed", "text": MARKUP})
        page.goto(f"{room.url}/#/job/{job.id}")
        expect(page.locator(".failure pre")).to_contain_text(MARKUP)
        until(lambda: lines(chart(page, MARKUP)) == [[[0, 1], [2, 2]]])
        until(lambda: lines(chart(page, "__proto__")) == [[[0, 1], [3, 3]]])
        assert "bold" not in "".join(page.locator("svg").all_text_contents())
        check(9)
        for at in ("history", f"compare/{job.id},{job.id}", "room"):
            page.goto(f"{room.url}/#/{at}")
            check(1)


def test_the_policy_holds_and_another_site_changes_nothing(room, browser):
    job = room.pool.submit(script(""))
    with browser.new_context() as context, local_dashboard(".") as elsewhere:
        sign_in(page := context.new_page(), room.url, room.submitter)
        with pytest.raises(Exception, match="Content Security Policy"):
            page.add_script_tag(content="document.title = 'ran'")
        assert page.title() != "ran"
        url = f"{room.url}/api/v1/jobs/{job.id}/cancel"
        page.goto(elsewhere.replace("#", "api/v1/me#"))  # A page of another origin that has no policy of its own.
        with page.expect_response(url) as answer:
            page.evaluate("url => fetch(url, { method: 'POST', mode: 'no-cors', credentials: 'include' })", url)
        assert answer.value.status == 401
        asking = "([url, headers]) => fetch(url, { method: 'POST', headers }).then(() => 'sent', () => 'blocked')"
        assert page.evaluate(asking, [url, {"Authorization": f"Bearer {room.submitter}"}]) == "blocked"
    assert job.status().state == "queued"


@pytest.mark.long
def test_a_lost_connection_is_shown_until_it_returns(page):
    with server() as made:
        sign_in(page, made.url, (room := made.room()).lender)
        expect(page.get_by_text("No machine is lent")).to_be_visible()
        made.kill()
        expect(banner := page.get_by_text("The connection is lost")).to_be_visible()
        made.up()
        Talker(room, "back")
        expect(page.get_by_role("cell", name="back")).to_be_visible()
        expect(banner).to_have_count(0)


def test_runs_in_a_folder(page):
    Path("runs").mkdir()
    with local_dashboard("runs") as url:
        page.goto(url)
        expect(page.get_by_text("No run in this folder yet")).to_be_visible()
        assert "token" not in page.url
        records = [{"step": step, "loss": 1.0 + step % 2, "_steps": 20_000} for step in range(20_000)]
        records[7777]["loss"], records[9000]["_event"] = 50.0, "Resumed on 3 rank(s)"
        write(Path("runs/long/metrics.jsonl"), records)
        assert (
            dtf("launch", "-n", 2, script("import os\nassert os.environ['RANK'] == '0', 'the cause'")).returncode == 1
        )
        expect(page.get_by_role("row", name="long")).to_contain_text("done")
        page.get_by_role("row", name="failed").get_by_role("link").click()
        expect(page.locator(".failure")).to_contain_text(re.compile("Rank 1 .*the cause", re.DOTALL))
        page.go_back()
        page.get_by_role("link", name="long").click()
        until(lambda: lines(chart(page)))
        (steps, values), plot = lines(chart(page))[0], chart(page)
        assert len(steps) < 1000 and values[steps.index(7777)] == 50
        assert plot.evaluate("plot => plot.layout.shapes.map(shape => shape.x0)") == [9000]
        expect(page.get_by_role("listitem")).to_have_text("Step 9,000: Resumed on 3 rank(s)")

        box = plot.bounding_box()
        page.mouse.move(box["x"] + 300, box["y"] + 100)
        page.mouse.down()
        page.mouse.move(box["x"] + 330, box["y"] + 100, steps=3)
        page.mouse.up()
        expect(page.get_by_label("From step")).not_to_have_value("")
        first, last = (int(page.get_by_label(label).input_value()) for label in ("From step", "To step"))
        until(lambda: lines(plot)[0][0] == [*range(first, last + 1)])
        page.get_by_label("Smoothing").fill("1")
        page.get_by_label("Log scale").check()
        until(lambda: plot.evaluate("plot => plot.layout.yaxis.type") == "log")
        assert lines(plot)[1][1][-1] == pytest.approx(1.5, abs=0.01)
        button(page, "Reset zoom").click()
        until(lambda: lines(plot)[0][0] == steps)
