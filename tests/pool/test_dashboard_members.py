"""The pages about workers, tokens and rooms, in a real browser, and the commands that show the same."""

import re

import pytest
from playwright.sync_api import expect

import dtf as package
from tests.lab.browser import sign_in, tab
from tests.lab.commands import dtf, script, wait_until
from tests.lab.pool import Talker

pytestmark = pytest.mark.long


@pytest.fixture
def admin_page(browser, room):
    with tab(browser) as made:
        sign_in(made, room.url, (room.server.home / "admin-token").read_text())
        yield made


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def section(page, heading):
    return page.locator("section").filter(has=page.get_by_role("heading", name=heading, exact=True))


def as_host(room, *words):
    return dtf(*words, "--data", room.server.home, input="")


def test_a_killed_worker_is_lost_and_returns_to_its_job(room, page):
    other = package.Pool(room.url, room.server.admin.create_token("Bo", "submitter", room.name).token)
    first = room.pool.submit(["sh", "-c", "echo started; sleep 600"], name="interrupted")
    sign_in(page, room.url, room.submitter)
    workers, running = (section(page, name).locator("tbody tr") for name in ("Workers", "Running"))
    with room.worker("attic") as worker:
        wait_until(lambda: "started\n" in "".join(first.logs()), pause_s=0.2)
        later = other.submit("true", name="later")
        expect(workers).to_contain_text("working")
        worker.kill()
        expect(workers).to_contain_text(re.compile(r"attic.*lost.*last heard .* s ago"))
        expect(running).to_contain_text("no word from attic")
        assert re.search(r"attic +lost \(last heard \d{4}-", dtf("workers", *room.flags).stdout)
        assert f"{room.name}: attic is lost" in (room.server.home / "server.log").read_text()
        for attempt in (2, 3):  # The second time, the server may not have noticed the loss.
            worker.kill()
            worker.start("Ctrl-C takes it back")
            wait_until(lambda: "".join(first.logs()).count("started\n") == attempt, pause_s=0.2)  # noqa: B023
        expect(workers).to_have_text([re.compile("attic.*working")])
        expect(running).to_have_text([re.compile("interrupted")])
        assert later.status().attempts == 0 and f"{room.name}: attic is back" in room.server.output


def test_an_expired_token_is_renewed_when_it_is_rotated(room, admin_page, page):
    guests = [room.server.admin.create_token(name, "submitter", room.name, 1) for name in ("guest", "visitor")]
    expect(row := admin_page.get_by_role("row", name=guests[0].id)).to_contain_text("expired")
    button(admin_page, "Rotate the submitter token of guest").click()
    button(admin_page, "Rotate").click()
    sign_in(page, room.url, admin_page.get_by_role("dialog").locator("code").inner_text())
    button(admin_page, "Close").click()
    expect(row).to_contain_text("valid")
    expect(row).not_to_contain_text("never")
    expect(admin_page.get_by_role("row", name=guests[1].id)).to_contain_text("expired")
    assert "--expires" in as_host(room, "token", "rotate", guests[1].id).stderr
    renewed = as_host(room, "token", "rotate", guests[1].id, "--expires", "30d").stdout.split()[5]
    assert room.ask("GET", "/me", renewed).json()["name"] == "visitor"


def test_the_only_admin_token_stays(room, admin_page):
    button(admin_page, "Revoke the admin token of host").click()
    expect(admin_page.get_by_role("dialog")).to_contain_text("--reset-admin")
    expect(button(admin_page, "Revoke")).to_have_count(0)
    refused = as_host(room, "token", "revoke", "00000000")
    assert refused.returncode == 2 and "--reset-admin" in refused.stderr


def test_each_tab_shows_the_room_that_it_names(room, page):
    other, second, third = room.server.room(), page.context.new_page(), page.context.new_page()
    page.goto(room.url), second.goto(room.url)
    expect(second.get_by_label("Token")).to_be_visible()
    for own_tab, own_room in [(page, room), (second, other)]:
        own_tab.get_by_label("Stay signed in").check()
        own_tab.get_by_label("Token").fill(own_room.submitter)
        own_tab.keyboard.press("Enter")
        expect(own_tab.get_by_role("banner")).to_contain_text(own_room.name)
    Talker(other, "theirs"), Talker(room, "ours")
    for _ in ("before a reload", "after"):
        for own_tab, own_room, worker in [(page, room, "ours"), (second, other, "theirs")]:
            expect(section(own_tab, "Workers").locator("tbody .name")).to_have_text([worker])
            expect(own_tab.get_by_role("banner")).to_contain_text(own_room.name)
            own_tab.reload()
    third.goto(room.url)
    expect(third.get_by_role("banner")).to_contain_text(other.name)
    button(second, "Sign out").click()
    expect(third.get_by_text("signed out in another tab")).to_be_visible()
    expect(page.get_by_role("banner")).to_contain_text(room.name)


def test_the_host_can_tell_whom_to_revoke(room, admin_page, page):
    lender, submitter = (room.server.admin.create_token("Zoë", role, room.name) for role in ("lender", "submitter"))
    namesake = room.server.admin.create_token("Zoë", "lender", room.name)
    talker, _ = Talker(room, "attic", token=lender.token), Talker(room, "cellar", 0, namesake.token)
    job = package.Pool(room.url, submitter.token).submit("true", name="hers")
    talker.take()
    sign_in(page, room.url, room.submitter)
    expect(section(page, "Running").get_by_role("cell", name="Zoë", exact=True)).to_be_visible()
    expect(section(page, "Workers").get_by_role("row", name="attic")).to_contain_text("lent by Zoë")
    for at in ("history", f"job/{job.id}"):
        page.goto(f"{room.url}/#/{at}")
        expect(page.locator("main")).to_contain_text(re.compile("hers.*Zoë"))
    page.goto(f"{room.url}/#/room")
    expect(section(page, "Hours").locator("tbody .name")).to_have_text(["Zoë"])

    row = section(admin_page, room.name).get_by_role("row", name="attic")
    expect(row).to_contain_text(lender.id)
    expect(row.locator("[data-label=Made]")).to_contain_text(re.compile(r"\d:\d\d"))
    assert re.search(rf"{lender.id} .* Zoë +valid +\d{{4}}-.* never +attic\n", as_host(room, "token", "list").stdout)
    row.get_by_role("button", name="Revoke").click()
    expect(admin_page.get_by_role("dialog")).to_contain_text(re.compile(f"{lender.id}.*used by attic"))
    button(admin_page, "Revoke").click()
    expect(row).to_contain_text("revoked")
    assert [worker.name for worker in room.pool.workers()] == ["cellar"]


def test_a_room_is_named_renamed_and_deleted(room, admin_page, page):
    def enter(label, text):
        admin_page.get_by_role("dialog").get_by_label(label).fill(text)
        admin_page.keyboard.press("Enter")

    problem = admin_page.get_by_role("dialog").get_by_role("alert")
    button(admin_page, "New room").click()
    for name, why in [("   ", "must not be blank"), (f" {room.name} ", "already")]:
        enter("Name", name)
        expect(problem).to_contain_text(why)
    button(admin_page, "Go back").click()

    sign_in(page, room.url, room.submitter)
    button(admin_page, f"Rename {room.name}").click()
    enter("Name", "  west / wing ")
    expect(page.get_by_role("banner")).to_contain_text("west / wing · submitter")
    with room.worker("attic") as worker:
        job = room.pool.submit(["sh", "-c", "echo started; sleep 600"])
        wait_until(lambda: "started\n" in "".join(job.logs()), pause_s=0.2)
        button(admin_page, "Delete west / wing").click()
        enter("type its name", "west")
        expect(problem).to_contain_text("not the room's name")
        enter("type its name", "west / wing")
        expect(section(admin_page, "west / wing")).to_have_count(0)
        expect(page.get_by_text("rotated or deleted")).to_be_visible()
        assert worker.process.wait(60) == 2
    assert "Traceback" not in room.server.output

    spare = room.server.room()
    assert as_host(room, "room", "rename", spare.name, "spare").returncode == 0
    assert "add --yes" in as_host(room, "room", "delete", "spare").stderr and spare.pool.jobs() == []
    assert as_host(room, "room", "delete", "spare", "--yes").returncode == 0
    assert spare.ask("GET", "/me").status_code == 401


def test_a_cancelled_job_says_by_whom_and_why(room, page):
    token = room.server.admin.create_token("Zoë", "submitter", room.name)
    job, revoked = (package.Pool(room.url, token.token).submit("true") for _ in range(2))
    done = dtf("cancel", "--server", room.url, "-rt", token.token, job.id, "--reason", "the <b>wrong</b> data")
    assert "cancelled (by Zoë: the <b>wrong</b> data)" in done.stderr
    room.server.admin.revoke(token.id)
    sign_in(page, room.url, room.submitter)
    for job_id, words in [(job.id, "by Zoë.*the <b>wrong</b> data"), (revoked.id, "by host.*its token was revoked")]:
        page.goto(f"{room.url}/#/job/{job_id}")
        expect(page.get_by_text(re.compile(words)).first).to_have_class("notice")
    page.goto(f"{room.url}/#/job/{room.pool.submit('true').id}")
    button(page, "Cancel").click()
    page.get_by_role("dialog").get_by_label("Why").fill("a mistake")
    page.keyboard.press("Enter")
    expect(page.locator(".notice")).to_have_text("Cancelled by someone with the shared token: a mistake")


def test_a_job_shows_its_whole_exception(room, page):
    job = room.pool.submit(script("raise RuntimeError('Error(s) in loading:\\n\\tMissing key(s): head.weight')"))
    sign_in(page, room.url, room.submitter, f"job/{job.id}")
    with room.worker("attic"):
        expect(page.locator(".failure")).to_contain_text(re.compile(r"in loading:\n\tMissing key\(s\): head.weight"))
