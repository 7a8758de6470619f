"""A job's work survives its own size and a worker's faults, and its processes do not survive the job."""

import os
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from tests.lab.commands import is_running, program, script, wait_until, with_programs
from tests.lab.hosts import hosts, require
from tests.lab.pool import server

pytestmark = pytest.mark.slow

BARE = ("--isolation", "none")


@pytest.fixture(autouse=True)
def project(monkeypatch, isolated):
    Path("project").mkdir()
    monkeypatch.chdir("project")


@pytest.mark.long
def test_more_files_than_fit_a_page_all_come_back(room):
    script("import os\nos.mkdir('many')\nfor at in range(100_050):\n    open(f'many/{at}', 'w').write(str(at))")
    with room.worker("w"):
        job = room.pool.submit("script.py")
        assert job.wait(600).state == "done"
    assert len(job.fetch("../out")) >= 100_050 == len(list(Path("../out/many").iterdir()))
    assert Path("../out/many/99999").read_text() == "99999"


def test_a_job_goes_on_once_its_workers_disk_has_room_again(tmp_path):
    (disk := tmp_path / "disk").mkdir()
    fill = f"cat /dev/zero > {disk}/filler"
    Path("job.sh").write_text(
        f"[ -e saved ] && exec touch resumed\ntouch saved; echo up\nuntil [ -e {tmp_path}/full ]; do sleep 0.1; done\n"
        "head -c 100000 /dev/zero > model"
    )
    with hosts("lender") as (host,), server(host=host) as made:
        host.sh(f"mount -t tmpfs -o size=8m tmpfs {disk}")
        room, home = made.room(), tmp_path / "worker"
        home.symlink_to(disk)

        def dtf(verb, *words):
            return host.dtf(verb, *room.flags, *words)

        with room.worker("w", *BARE, host=host, home=home):
            job = dtf("submit", "--", "sh", "job.sh").stdout.strip()
            wait_until(lambda: "up\n" in dtf("logs", job).stdout)
            host.run("sh", "-c", f"{fill}; touch {tmp_path}/full")
            wait_until(lambda: "it will be tried again" in dtf("jobs").stdout, timeout_s=30)
            host.sh(f"rm {disk}/filler")
            assert "done" in dtf("logs", "-f", job).stderr
            assert dtf("fetch", job, "-o", "../out", "--only", "resumed").returncode == 0


def test_a_job_waits_out_a_worker_that_cannot_prepare_it(room):
    with room.worker("w", *BARE) as worker:
        (worker.home / "tasks").rmdir()
        (worker.home / "tasks").touch()
        job = room.pool.submit("true")
        wait_until(lambda: job.status().reason == "w: Not a directory; it will be tried again", timeout_s=20)
        (worker.home / "tasks").unlink()
        assert job.wait(30).state == "done"


def test_a_job_waits_out_a_sandbox_that_cannot_start(room, monkeypatch, tmp_path):
    require("bwrap")
    monkeypatch.chdir(tmp_path)
    program("bwrap", f'[ -e {tmp_path}/broken ] && exit 1; exec /usr/bin/bwrap "$@"')
    with room.worker("w", env=with_programs()):
        monkeypatch.chdir("project")
        (tmp_path / "broken").touch()
        job = room.pool.submit("true")
        wait_until(lambda: "it will be tried again" in (job.status().reason or ""), timeout_s=20)
        (tmp_path / "broken").unlink()
        assert job.wait(30).state == "done"


def test_the_workers_own_copies_do_not_count_against_a_job(room):
    Path("weights").write_bytes(os.urandom(15_000_000))
    with room.worker("w", *BARE, "--disk", "50MB") as worker:
        wait = f"until [ -e {worker.home}/go ]; do sleep 0.1; done; sleep 2"
        job = room.pool.submit(["sh", "-c", f"head -c 30000000 /dev/urandom > model; {wait}"])
        wait_until(lambda: any(job.status().outputs) or job.status().ended)
        (worker.home / "go").touch()
        info = job.wait(60)
        assert (info.state, info.attempts) == ("done", 1), info.error


def test_files_that_a_job_has_locked_come_back(room):
    require("setpriv")
    drop = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"] if os.getuid() == 0 else []
    as_user = SimpleNamespace(prefix=lambda _: drop, child=lambda process: psutil.Process(process.pid))
    with room.worker("w", *BARE, host=as_user):
        job = room.pool.submit(["sh", "-c", "mkdir a; echo kept > a/b; chmod 0 a/b a"])
        assert job.wait(60).state == "done" and job.fetch("../out", only="a/b")[0].read_text() == "kept\n"


def test_no_process_outlives_its_job_without_a_sandbox(room, tmp_path):
    def start(then):
        (pid := tmp_path / "pid").write_text("")
        daemon = f"(env -i setsid sh -c 'trap \"\" TERM; echo $$ > {pid}; exec sleep 60' > /dev/null 2>&1 &)"
        job = room.pool.submit(["sh", "-c", f"{daemon}; until [ -s {pid} ]; do sleep 0.1; done; {then}"])
        wait_until(pid.read_text)
        return job, int(pid.read_text())

    with room.worker("w", *BARE, "--disk", "1MB") as worker:
        for then, state in [("true", "done"), ("head -c 2000000 /dev/zero > ~/large; sleep 60", "failed")]:
            job, pid = start(then)
            wait_until(lambda: job.status().state != "running")  # noqa: B023
            assert not is_running(pid) and job.status().state in (state, "queued")
            job.cancel()
        _, pid = start("sleep 60")
        worker.kill()
        wait_until(lambda: not is_running(pid), timeout_s=20)
