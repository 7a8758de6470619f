"""The pages of runs and sweeps, in a real browser. One dashboard serves a folder, in which each test has its own."""

import json
import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import safetensors.numpy
from playwright.sync_api import expect

from dtf.pool.protocol.workers import News
from dtf.rundir import LOCK
from tests.dashboard.runs import falling, make_run, make_sweep
from tests.lab.browser import chart, lines, local_dashboard, sign_in, tab
from tests.lab.commands import dtf, script, wait_until
from tests.lab.pool import SOURCE, Talker

pytestmark = pytest.mark.slow

MARKUP = "<b>&amp;<img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def dashboard(tmp_path_factory):
    """Its folder and its address. The folder does not exist when it starts."""
    folder = tmp_path_factory.mktemp("project") / "runs"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", SOURCE)
        with local_dashboard(folder) as url:
            yield folder, url


@pytest.fixture(scope="module")
def shared_page(browser, dashboard):
    with tab(browser) as page:
        page.goto(dashboard[1])
        expect(page.get_by_text("No run in this folder yet")).to_be_visible()
        assert not dashboard[0].exists()
        dashboard[0].mkdir()
        yield page


@pytest.fixture
def page(shared_page, dashboard, monkeypatch, tmp_path):
    """A signed-in page, with the dashboard's folder as the working directory. It is emptied afterwards."""
    monkeypatch.chdir(dashboard[0])
    yield shared_page
    shared_page.goto(dashboard[1].replace("#token=", "#/history?search="))
    for path in dashboard[0].iterdir():
        path.rename(tmp_path / path.name)


def until(condition):
    wait_until(condition, pause_s=0.1)


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def row(page, name):
    return page.get_by_role("row").filter(has=page.get_by_role("link", name=name, exact=True))


def cell(page, name, column):
    return row(page, name).locator(f'td[data-label="{column}"]')


def open_list(page):
    page.get_by_role("link", name="dtf").click()


def open_run(page, name):
    open_list(page)
    page.get_by_role("link", name=name, exact=True).click()
    expect(page.get_by_role("heading", level=1)).to_contain_text(name)


def compare(page, *names):
    for name in names:
        page.get_by_label(f"Compare {name}", exact=True).check()
    button(page, "Compare").click()


def python(text, name):
    head = f"import dtf, os\nhistory = dtf.History({name!r}, steps=100)\n"
    subprocess.run([sys.executable, "-c", head + text], capture_output=True, check=False)


def test_the_list_and_compare_show_settings_and_sort_by_any_metric(page):
    for name, lr, accuracy in [("a", 0.1, 0.5), ("b", 1e-4, 0.9), (MARKUP, 0.01, 0.7)]:
        records = falling(3000 if name == "a" else 50, lr)
        records[7]["val"] = {"accuracy": accuracy}
        make_run(name, records, {"data": "text", "model": {"depth": 2}, "lr": lr, "optimizer": {"lr": lr}})
    open_list(page)
    names = page.locator(".runs tbody a")
    expect(page.locator(".runs th").nth(4)).to_have_text("lr")
    expect(cell(page, "b", "lr")).to_have_text("1e-4")
    expect(cell(page, "b", "model.depth")).to_have_text("2")
    button(page, "lr").click()
    expect(names).to_have_text(["b", MARKUP, "a"])
    page.get_by_label("Sort by a metric").select_option("val/accuracy")
    button(page, "val/accuracy").click()
    expect(names).to_have_text(["a", MARKUP, "b"])
    page.reload()
    expect(names).to_have_text(["a", MARKUP, "b"])
    expect(cell(page, "a", "val/accuracy")).to_have_text("0.5")

    compare(page, "a", "b", MARKUP)
    expect(page.locator(".differences td")).to_have_text(["lr", "0.1", "1e-4", "0.01"])
    expect(page.locator(".settings dt")).to_have_text(["data", "model.depth", "seed"])
    page.get_by_label("Sort by a metric").select_option("val/accuracy")
    expect(names).to_have_text(["b", MARKUP, "a"])
    expect(chart(page).locator("..").locator(".legend > span")).to_have_text(["a", "b", MARKUP])
    page.get_by_label("To step").fill("40")
    page.keyboard.press("Enter")
    until(lambda: len(lines(chart(page))[0][0]) == 41)
    chart(page).hover()
    expect(chart(page).locator(".hoverlayer .legendtext")).to_have_text(
        [re.compile(rf"^[\d.]+ {re.escape(name)}$") for name in ("a", "b", MARKUP)]
    )
    assert page.locator("main").locator("img, b").count() == 0

    Path("b").rename("renamed")
    expect(page.get_by_role("status")).to_contain_text("1 of these 3 cannot be found")
    expect(chart(page).locator("..").locator(".legend > span")).to_have_text(["a", MARKUP])
    assert [values[0] for _, values in lines(chart(page))] == [1.1, 1.01]


@pytest.mark.long
def test_the_address_holds_the_view_for_a_colleague(page, browser, dashboard):
    make_run("long", [{"step": step, "loss": 1 + step % 2, "lr": 1} for step in range(61_000, 62_000)])
    open_run(page, "long")
    page.get_by_label("Metrics").fill("Lo")
    page.get_by_label("Smoothing").fill("0.5")
    page.get_by_label("Log scale").check()
    for label, step in {"From step": "61200", "To step": "61230"}.items():
        page.get_by_label(label).fill(step)
        page.keyboard.press("Enter")
    until(lambda: [len(steps) for steps, _ in lines(chart(page))] == [31, 31])
    with tab(browser) as theirs:
        theirs.goto(page.url)
        expect(theirs.locator("form")).to_contain_text("the address that dtf dashboard printed")
        assert not re.search("invitation|admin|pool|submitter", theirs.locator("main").inner_html())
        theirs.get_by_label("Token").fill(dashboard[1])
        theirs.keyboard.press("Enter")
        until(lambda: lines(chart(theirs)) == lines(chart(page)))
        assert chart(theirs).evaluate("plot => plot.layout.yaxis.type") == "log"
        expect(theirs.locator("figure")).to_have_count(1)
        for label, value in {"Metrics": "Lo", "Smoothing": "0.5", "From step": "61200"}.items():
            expect(theirs.get_by_label(label)).to_have_value(value)
        ticks = chart(theirs).locator(".xtick text").all_text_contents()
        assert "61,210" in ticks and len(set(ticks)) == len(ticks)


@pytest.mark.long
def test_what_has_happened_to_a_run(page):
    python("history.log(0, loss=1)\nraise ValueError('the cause\\nits second line')", "crashed")
    python("with history:\n  history.log(0, loss=1)\n  1 / 0", "inside")
    python("for step in range(0, 100, 10): history.log(step, loss=1)", "finished")
    python("for step in range(100): history.log(step, loss=float('nan'))", "nan")
    python("history.log(0, loss=1)\nraise KeyboardInterrupt", "interrupted")
    make_run("killed", falling(5), how=None)
    open_list(page)
    states = {"crashed": "failed", "inside": "failed", "finished": "done", "nan": "diverged"}
    for name, state in (states | {"interrupted": "stopped", "killed": "stopped"}).items():
        expect(cell(page, name, "State")).to_have_text(state)
    causes = {"crashed": "the cause\nits second line", "inside": "ZeroDivisionError", "nan": "last loss is NaN"}
    for name, cause in (causes | {"interrupted": "stopped by SIGINT", "killed": "it is killed"}).items():
        open_run(page, name)
        expect(page.locator(".failure, .notice")).to_contain_text(cause)

    python("history.log(1, loss=1)", "crashed")
    open_list(page)
    expect(cell(page, "crashed", "State")).to_have_text("done1 restart")
    open_run(page, "crashed")
    expect(page.locator(".restarts td").last).to_contain_text("failed: ValueError: the cause")
    expect(page.locator(".failure")).to_have_count(0)


@pytest.mark.long
def test_a_launch_shows_its_restart_and_opens_on_the_rank_that_failed(page):
    text = """
    import dtf, os, time
    rank, attempt = os.environ["RANK"], os.environ["TORCHELASTIC_RESTART_COUNT"]
    print("hello from", rank)
    if rank == "0":
        history = dtf.History()
        history.log(int(attempt), loss=1), history.log(int(attempt) + 1, loss=1)
        open(f"logged-{attempt}", "w"), time.sleep(600)
    while not os.path.exists(f"logged-{attempt}"):
        time.sleep(0.01)
    raise ValueError(f"fault {attempt}")
    """
    assert dtf("launch", "-n", 2, "--max-restarts", 1, "--run-dir", "two", script(text)).returncode == 1
    open_list(page)
    expect(cell(page, "two", "State")).to_have_text("failed1 restart")
    open_run(page, "two")
    expect(page.locator(".restarts td").last).to_contain_text(re.compile("Rank 1 .*ValueError: fault 0"))
    expect(page.locator(".failure")).to_contain_text("ValueError: fault 1")
    expect(page.get_by_role("log")).to_contain_text("hello from 1")
    page.get_by_label("Output of").select_option("Rank 0")
    page.reload()
    expect(page.locator(".failure")).to_be_visible()
    expect(page.get_by_role("log")).to_contain_text("hello from 0")


@pytest.mark.long
def test_a_stalled_run_has_no_time_left(page):
    make_run("slow", falling(10, _steps=1000, samples=4), how=None)
    with Path("slow", LOCK).open("ab") as lock:
        os.lockf(lock.fileno(), os.F_LOCK, 0)
        open_run(page, "slow")
        expect(page.get_by_role("heading", level=1)).to_contain_text("stalled")
        expect(page.get_by_role("status")).to_contain_text("no step for 1 h")
        expect(page.get_by_text("Time left")).to_have_count(0)
        os.utime("slow/metrics.jsonl")
        expect(page.locator(".figures")).to_contain_text("Time left16 min 30 s")


def test_the_time_taken_and_a_loss_that_is_rare_or_has_another_name(page):
    resumed = make_run("resumed", falling(90), age_s=86_400)
    (resumed / ".lock").touch()
    os.utime(resumed / ".lock", (1e9, 1e9))
    make_run("rare", [{"step": 0, "loss": 2.5}, *falling(5000, name="other")[1:]])
    make_run("slash", falling(4, name="train/loss", val_loss=7, loss_scale=1024))
    open_list(page)
    expect(cell(page, "resumed", "Took")).to_have_text("1 min 30 s")
    expect(cell(page, "rare", "Loss")).to_have_text("2.5")
    expect(cell(page, "slash", "Loss")).to_have_text("0.25")
    open_run(page, "slash")
    expect(page.locator("figcaption").first).to_have_text("train/loss0.25")


@pytest.mark.long
def test_download_offers_the_model_first_and_back_closes_it(page):
    shutil.copytree(Path(__file__).parents[1] / "samples/v2/run", "old")
    for name in ("checkpoints/.writer", "tuned/adapter_config.json", "tuned/adapter_model.safetensors", "a.txt"):
        Path("old", name).parent.mkdir(exist_ok=True)
        Path("old", name).write_text("{}")
    open_run(page, "old")
    button(page, "Download").click()
    offers = ["model.safetensors", "tuned/", "model-step-4.safetensors", "a.txt", "metrics.jsonl"]
    expect(page.locator("dialog li button")).to_have_text(offers)

    def download(name):
        with page.expect_download() as started:
            page.get_by_role("button", name=name).first.click()
        return started.value.path()

    got, saved = (safetensors.numpy.load_file(path) for path in (download("model-step-4"), "old/model.safetensors"))
    assert got.keys() == saved.keys() and all((got[name] == saved[name]).all() for name in saved)
    assert sorted(zipfile.ZipFile(download("tuned/")).namelist()) == [
        "adapter_config.json",
        "adapter_model.safetensors",
    ]
    everything = zipfile.ZipFile(download("All as a zip")).namelist()
    assert "checkpoints/step-00000004/manifest.json" in everything and "checkpoints/.writer" not in everything
    page.go_back()
    expect(row(page, "old")).to_contain_text("done")
    expect(page.locator("dialog")).to_have_count(0)


def test_a_sweep_has_its_trials_best_first_and_its_metric_against_each_setting(page):
    trials = [
        ({"lr": "1e-4", "kind": MARKUP}, "paused", 0.5, 10),
        ({"lr": "1e-3", "kind": "b"}, "done", 2.0, 40),
        ({"lr": "1e-1", "kind": "b"}, "failed", None, 3),
        ({"lr": "1e-2", "kind": MARKUP}, "done", 1.0, 40),
        ({"lr": "1", "kind": "b"}, "waiting", None, None),
    ]
    make_sweep("search", trials)
    Path("damaged").mkdir()
    Path("damaged/sweep.json").write_text(json.dumps({"format": "dtf-sweep", "trials": 3}))
    open_list(page)
    expect(row(page, "search")).to_contain_text(f"1 losslr=0.01  kind={MARKUP}")
    expect(cell(page, "search/trial-0", "lr")).to_have_text("1e-4")
    open_run(page, "search")
    names = page.locator("td:first-child")
    expect(names).to_have_text([f"trial-{number}" for number in (3, 1, 0, 4, 2)])
    by_lr, by_kind = (page.get_by_role("img", name=f"loss by {name}") for name in ("lr", "kind"))
    until(lambda: lines(by_lr) == [[[0.01, 0.001, 0.0001], [1, 2, 0.5]]])
    assert by_lr.evaluate("plot => plot.layout.xaxis.type") == "log"
    expect(by_kind.locator(".xtick text")).to_have_text([MARKUP[:24], "b"])
    until(lambda: len(lines(chart(page))) == 4)
    assert "hunter2" not in page.content()
    make_sweep("search", trials, "max")
    expect(names.first).to_have_text("trial-1")
    page.get_by_role("link", name="trial-0").click()
    expect(page.get_by_role("heading", level=1)).to_contain_text("paused")
    expect(page.locator(".settings")).to_contain_text(f"lr1e-4kind{MARKUP}")
    expect(page.get_by_role("link", name="search")).to_be_visible()


@pytest.mark.long
def test_a_pool_s_jobs_show_settings_restarts_and_causes(room, browser):
    def tell(order, number, lr, restart=None):
        run = {"setup": {"config": {"lr": lr}}, "restart": restart}
        records = [{"run": "r", "step": number, "values": {"train/loss": lr, 'a "b"': -lr, "_run": run}}]
        talker.connection.send("POST", f"/tasks/{order.id}/news", News(number=number, records=records))

    talker = Talker(room, "attic")
    first = room.pool.submit([script(""), "--token", "hunter2"], name="first")
    tell(order := talker.take(), 1, 0.5)
    tell(order, 2, 0.5, {"cause": "Rank 1 was killed by SIGKILL"})
    talker.say(order, ending={"how": "left", "text": "its lender took it back"})
    wait_until(lambda: first.status().attempts == 2)
    tell(order := talker.take(), 3, 0.5)
    talker.say(order, ending={"how": "failed", "text": "ValueError: one\ntwo"})
    room.pool.submit(script(""), name="second")
    wait_until(lambda: first.status().state == "failed")
    tell(talker.take(), 1, 0.25)
    assert all("_run" not in record for record in first.metrics())
    with tab(browser) as page:
        sign_in(page, room.url, room.submitter, "history")
        expect(cell(page, "first", "State")).to_have_text("failed2 restarts")
        expect(cell(page, "first", "Loss")).to_have_text("0.5")
        page.get_by_label("Sort by a metric").select_option('a "b"')
        expect(names := page.locator("tbody a")).to_have_text(["first", "second"])
        button(page, "lr").click()
        expect(names).to_have_text(["second", "first"])
        page.get_by_role("link", name="first").click()
        causes = ["2", "Rank 1 was killed by SIGKILL", "3", "attic: its lender took it back"]
        expect(page.locator(".restarts td:not(:first-child)")).to_have_text(causes)
        assert page.locator(".failure pre").inner_text() == "ValueError: one\ntwo"
        expect(page.locator(".settings")).to_have_text("lr0.5")
        assert "hunter2" not in page.content()
        page.go_back()
        page.get_by_role("link", name="second").click()
        button(page, "Cancel").click()
        page.get_by_label("Why").fill("a wrong rate")
        button(page, "Cancel the job").click()
        expect(page.get_by_text(re.compile("^Cancelled by .+: a wrong rate$"))).to_be_visible()


@pytest.mark.long
def test_a_real_job_sends_its_record_to_the_pool(room):
    text = """
    import dtf, os
    with dtf.History(config={"depth": 2, "api_key": "hunter2"}) as history:
        history.log(attempt := int(os.environ["TORCHELASTIC_RESTART_COUNT"]), loss=1)
        assert attempt, "the first start"
    """
    job = room.pool.submit([script(text), "--lr", "1e-3"], max_restarts=1)
    with room.worker("attic"):
        info = job.wait()
    assert [*info.settings.items()][:3] == [("depth", 2), ("api_key", "***"), ("--lr", 0.001)]
    ((step, cause),) = ((restart.step, restart.cause) for restart in info.restarts)
    assert step == 1 and "AssertionError: the first start" in cause
    assert 0 < info.took_s == pytest.approx(info.ended - info.started)
