"""Real jobs on real workers, in real sandboxes."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import pytest
import safetensors.torch
import torch

import dtf as package
from tests.lab.commands import dtf, is_running, program, script, started, wait_until, with_programs
from tests.lab.hosts import hosts, require
from tests.lab.pool import cuda_driver, server

pytestmark = pytest.mark.slow

SERVER_FLAGS = ("--worker-timeout", 6)

SPY = """
import json, os, socket, sys
from pathlib import Path

def can(action):
    try:
        return bool(action() or True)
    except OSError:
        return False

home, secret, port, elsewhere = sys.argv[1:]
everything = b"".join(path.read_bytes() for path in Path("/proc").glob("[0-9]*/[ce][mn][dv]*") if can(path.read_bytes))
Path("report.json").write_text(json.dumps({
    "reads the lender's files": can(Path(secret).read_text) or can(Path("/etc/shadow").read_text),
    "reads the worker's folder": can(Path(home, "worker.log").read_text),
    "finds a token": b"dtf_" + b"lender_" in everything,
    "reaches the server": can(lambda: socket.create_connection(("127.0.0.1", int(port)), 5)),
    "changes the data": can(lambda: Path("corpus/a,b").write_text("changed")),
    "changes Python": can(lambda: os.close(os.open(os.__file__, os.O_WRONLY))),
    "has privileges": "CapEff:\\t0000000000000000" not in Path("/proc/self/status").read_text(),
    "sees": [Path(name).read_text() for name in ("corpus/a,b", elsewhere, f"../{Path(elsewhere).name}")]
    + [os.environ["LENT"], os.environ["ASKED"]],
}))
Path("stolen").symlink_to(secret)
"""

TRAIN = """
import os, time, torch, dtf

torch.set_default_dtype(torch.float64)
dtf.init()
model = dtf.DistributedModel(torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(0.2), torch.nn.Linear(8, 1)))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
dataset = torch.utils.data.TensorDataset(x := torch.randn(64, 4), x.sum(1, keepdim=True))
for step in dtf.Run(dataset, model, optimizer, steps=int(os.environ["STEPS"]), batch_size=8, checkpoint_every=20):
    for x, y in step:
        step.backward((model(x) - y).square().mean())
    optimizer.step()
    optimizer.zero_grad()
    time.sleep(float(os.environ.get("PAUSE_S", 0)))
dtf.save(model, "model.safetensors")
"""


@pytest.fixture(autouse=True)
def project(monkeypatch, isolated):
    require("bwrap", "git")
    Path("project").mkdir()
    monkeypatch.chdir("project")


def podman_host(host):
    """Its own storage, and no cgroups: those are the machine's."""
    require("podman", "crun")
    settings = {
        "CONTAINERS_CONF": '[containers]\ncgroups="disabled"\n[engine]\nruntime="crun"\ncgroup_manager="cgroupfs"\n'
        'events_logger="none"\ntmp_dir="/run/podman"\n',
        "CONTAINERS_STORAGE_CONF": '[storage]\ndriver="vfs"\ngraphroot="/run/graph"\nrunroot="/run/containers"\n',
    }
    for name, text in settings.items():
        (host.folder / name).write_text(text)
    host.sh("mount -t cgroup2 -o ro none /sys/fs/cgroup; mount -t tmpfs tmpfs /var/lib")
    return {**os.environ, **{name: str(host.folder / name) for name in settings}}


@pytest.mark.parametrize("isolation", ["bubblewrap", "podman"])
def test_a_job_sees_nothing_of_the_lenders(isolation, tmp_path):
    (secret := tmp_path / "secret").write_text("the lender's")
    (elsewhere := tmp_path / 'else,"where').write_text("outside")
    Path("corpus").mkdir()
    Path("corpus/a,b").write_text("data")
    with hosts("lender") as (host,), server(host=host) as made:
        room, env = made.room(), podman_host(host) if isolation == "podman" else dict(os.environ)
        flags = ["--isolation", isolation, "--env", "LENT=a b"]
        with room.worker("w", *flags, host=host, env={**env, "DTF_TOKEN": room.lender}) as worker:
            command = [script(SPY), worker.home, secret, made.url.rpartition(":")[2], elsewhere]
            sent = ["--data", "corpus", "--data", elsewhere, "--env", "ASKED=c=d"]
            done = host.dtf("submit", *room.flags, *sent, "-f", "--", *command)
            assert done.returncode == 0 and "not kept: stolen" in done.stdout, done.stdout + done.stderr
            assert host.dtf("fetch", *room.flags, done.stdout.split()[0], "-o", "../out").returncode == 0
            assert [path.name for path in (tmp_path / "out").iterdir()] == ["report.json"]
            report = json.loads((tmp_path / "out/report.json").read_text())
            assert report.pop("sees") == ["data", "outside", "outside", "a b", "c=d"]
            assert not [name for name, can in report.items() if can]
            host.dtf("submit", *room.flags, "--", "sleep", "98765")
            wait_until(lambda: "sleep 98765" in host.processes())
            worker.kill()
            wait_until(lambda: "sleep 98765" not in host.processes())


def test_large_records_and_one_that_was_open_at_a_kill_reach_the_server(room):
    code = """
    import os, dtf
    from dtf.metrics.history import write_drafts

    history = dtf.History("run")
    for step, note in enumerate(["x" * 70_000, "x" * 400_000, "x" * 3_000_000, "\\ud800", ""]):
        history.log(step, loss=step, note=note)
    write_drafts("a checkpoint")
    os._exit(0)
    """
    with room.worker("w"):
        job = room.pool.submit([script(code)])
        assert job.wait(60).state == "done"
    found = [(record["loss"], "note" in record and len(record["note"])) for record in job.metrics()]
    assert found == [(0, 70_000), (1, 400_000), (2, False), (3, False), (4, 0)]
    log = "".join(job.logs())
    assert "leaves out the largest, such as 'note'" in log and "cannot be sent" in log


def test_a_job_with_a_network_is_kept_from_abstract_sockets(room):
    probe = "from dtf.pool.worker.sandboxes import *; exit(not shut_abstract_sockets())"
    has_landlock = subprocess.run([sys.executable, "-c", probe]).returncode == 0
    script("import socket, sys; socket.socket(socket.AF_UNIX).connect('\\0' + sys.argv[1])")
    with socket.socket(socket.AF_UNIX) as display, room.worker("w", "--network", "always"):
        display.bind(f"\0{room.name}")
        display.listen()
        error = room.pool.submit(["script.py", room.name]).wait(60).error
    assert ("PermissionError" in (error or "")) == has_landlock


def test_a_job_that_breaks_at_every_start_ends(room):
    with room.worker("w"):
        info = room.pool.submit(["sh", "-c", "date +%N > config.json; kill -9 $PPID"]).wait(90)
    assert (info.state, info.attempts) == ("failed", 5) and "5 times in a row" in info.error


def test_no_isolation_must_be_asked_for(room):
    program("bwrap", "echo 'bwrap: setting up uid map: Permission denied' >&2; exit 1")
    env = {**os.environ, "PATH": str(Path("bin").absolute())}
    for tool in ("rm", "du"):
        Path("bin", tool).symlink_to(f"/usr/bin/{tool}")
    done = dtf("worker", "--server", room.url, "-rt", room.lender, "--devices", "cpu", env=env)
    assert done.returncode == 2 and re.search("uid map.*podman is not installed.*--isolation none", done.stderr)
    with room.worker("w", "--isolation", "none", env=env) as worker:
        assert "WITH NO ISOLATION" in worker.output
        Path("corpus").write_text("data")
        job = room.pool.submit(["sh", "-c", "cat corpus; env"], data="corpus")
        assert job.wait(60).state == "done"
        assert "data" in (log := "".join(job.logs())) and "dtf_lender" not in log


def test_the_verbs(room):
    script("import sys; print(sys.argv[1:])")
    script("from urllib.request import urlopen; urlopen('http://data.invalid/')", "load.py")
    words = ["", "a b", "$HOME", '{"k": "v"}', "--data", "é"]
    submitted = dtf("submit", *room.flags, "-n", 2, "--memory", "1MB", "--", "python", "script.py", *words)
    assert re.fullmatch(r"[0-9a-f]{8}\n", submitted.stdout)
    wait_until(lambda: "queued (no worker is connected)" in dtf("jobs", *room.flags).stdout)
    with room.worker("w", "--cpu-ranks", 2):
        followed = dtf("logs", "-f", *room.flags, submitted.stdout.strip())
        assert followed.stdout.count(f"{words}\n") == 2 and "done" in followed.stderr
        assert re.search(r"w +idle +2 x CPU .* bubblewrap", dtf("workers", *room.flags).stdout)
        failed = dtf("submit", *room.flags, "--wait", "--", "sh", "-c", "exit 7")
        assert failed.returncode == 7 and "Rank 0 on w failed with exit code 7" in failed.stderr
        assert "no file or command 'nothing'" in room.pool.submit("nothing").wait(60).error
        assert re.search("URLError.*no network.*--data", room.pool.submit("load.py").wait(60).error)
        assert "--data" in room.pool.submit(["python", "-c", "open('ignored.csv')"]).wait(60).error
        Path("empty").mkdir()
        script("raise SystemExit('the supervisor took this for a module of its own')", "selectors.py")
        job = room.pool.submit(["sh", "-c", "trap 'echo saved > empty/file; exit 1' TERM; echo up; sleep 99 & wait"])
        wait_until(lambda: "up\n" in "".join(job.logs()))
        Path("selectors.py").unlink()
        assert dtf("cancel", *room.flags, job.id).returncode == 0
        assert job.wait(60).state == "cancelled" and job.fetch(only="*file")[0].read_text() == "saved\n"
    states = [job["state"] for job in json.loads(dtf("jobs", *room.flags, "--json").stdout)]
    assert states == ["done", *["failed"] * 4, "cancelled"]


def test_requirements_are_installed_once_inside_the_sandbox(room):
    Path("wheels").mkdir()
    with zipfile.ZipFile("wheels/extra-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("extra.py", "WORD = 'installed'")
        wheel.writestr(
            "extra-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: extra\nVersion: 1\nRequires-Dist: numpy"
        )
        wheel.writestr("extra-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any")
        wheel.writestr("extra-1.dist-info/RECORD", "")
    Path("requirements.txt").write_text("--no-index\r\n--find-links wheels\r\nextra\r\ndtf[torch]\r\n", "utf-16")
    script("raise SystemExit('taken for the real one')", "pip.py")
    script("import extra, numpy, os; print(extra.WORD, os.access(extra.__file__, os.W_OK))")
    with room.worker("w"):
        logs = ["".join(room.pool.submit("python script.py").logs(follow=True)) for _ in range(2)]
        assert all("installed False" in log for log in logs) and ["Installing" in log for log in logs] == [True, False]
        Path("requirements.txt").write_text("--no-index\nmissing\n")
        job = room.pool.submit("python script.py")
        assert "pip could not install" in job.wait(90).error and "missing" in "".join(job.logs())
    assert subprocess.run([sys.executable, "-c", "import extra"], capture_output=True).returncode


@pytest.mark.long
def test_a_job_is_held_to_the_lenders_limits_and_tries_another_worker(room):
    script("import time; held = b'x' * 300_000_000; time.sleep(4)")
    with room.worker("small", "--memory", "200MB", "--disk", "20MB"):
        full = room.pool.submit(["sh", "-c", "head -c 30000000 /dev/zero > /tmp/big; sleep 60"])
        assert "small: the job took more than the 20 MB of disk" in full.wait(60).error
        Path("big").write_bytes(bytes(21_000_000))
        large = room.pool.submit("true", data="big")
        Path("big").unlink()
        told = room.pool.submit(["sh", "-c", "echo allowed $DTF_LENT_BYTES"])
        assert told.wait(60).state == "done" and "allowed 200000000\n" in "".join(told.logs())
        greedy = room.pool.submit("true", memory="1GB")
        wait_until(lambda: "21 MB of disk" in (large.status().reason or ""))
        wait_until(lambda: "free is 200 MB" in (greedy.status().reason or ""))
        with room.worker("large", "--cpu-ranks", 2):
            assert large.wait(60).state == greedy.wait(60).state == "done"
            job = room.pool.submit("script.py")
            info = job.wait(60)
            assert (info.state, info.workers, info.attempts) == ("done", ["large"], 2)
            assert "more than the 200 MB of memory" in "".join(job.logs())


@pytest.mark.long
def test_gpus_are_reported_and_lent_only_while_idle(room):
    """nvidia-smi is a stand-in, with the real one's formats."""
    uses = Path("../uses").absolute()
    uses.write_text("    0   11   G    2   0    300   Xorg\n    1   -   -   -   -   -   -\n")
    program(
        "nvidia-smi",
        f"""case $1 in
        -L) printf 'GPU 0: Big One (UUID: GPU-aa)\\nGPU 1: Big One (UUID: GPU-bb)\\n';;
        pmon) printf '# gpu  pid type sm mem fb command\\n# Idx # C/G %% %% MB name\\n'; cat {uses};;
        *) printf '0, GPU-aa, Big One, 24576, 20000, 4\\n1, GPU-bb, Big One, 24576, 24000, [N/A]\\n';;
        esac""",
    )
    flags = ["--when-idle", "--idle-after", 2, "--gpu-memory", "22GB"]
    wrong = dtf("worker", "--server", room.url, "-rt", room.lender, "--devices", "0,2", env=with_programs())
    assert wrong.returncode == 2 and "GPU 1: Big One" in wrong.stderr
    flags += ["--isolation", "none"]  # A sandbox would hide the stand-in for the driver.
    for code in (999, 0):
        env = with_programs(LD_LIBRARY_PATH=cuda_driver(code))
        if code:
            assert "error 999" in dtf("worker", "--server", room.url, "-rt", room.lender, *flags, env=env).stderr
    with room.worker("w", *flags, devices="0", env=env):
        (device,) = room.pool.workers()[0].devices
        assert (device.id, device.memory, device.free_memory, device.utilization) == (
            "GPU-aa",
            22 * 10**9,
            20000 << 20,
            4,
        )
        job = room.pool.submit(["sh", "-c", "echo sees $CUDA_VISIBLE_DEVICES; [ -e ran ] || { touch ran; sleep 99; }"])
        wait_until(lambda: job.status().gpu_utilization == 4 and "sees GPU-aa\n" in "".join(job.logs()))
        uses.write_text("    0   12   G   90   40   4000   a game\n")
        wait_until(lambda: job.status().reason == "the lenders are using their devices")
        uses.write_text("    1   13   C   90   40   4000   python\n")
        assert job.wait(60).state == "done" and "its owner is using the GPU" in "".join(job.logs())


def weights_alone(steps):
    done = subprocess.run(
        [sys.executable, "../train.py"], cwd=Path("../alone"), env={**os.environ, "STEPS": str(steps)}
    )
    assert done.returncode == 0
    return safetensors.torch.load_file("../alone/model.safetensors")


@pytest.fixture
def train(project):
    script(TRAIN, "../train.py")
    Path("../alone").mkdir()
    return script(TRAIN, "train.py")


def assert_as_if_unbroken(job, steps):
    assert job.wait(300).state == "done"
    assert [record["step"] for record in job.metrics()] == list(range(steps))
    job.fetch("../out")
    torch.testing.assert_close(
        safetensors.torch.load_file("../out/model.safetensors"), weights_alone(steps), rtol=0, atol=0
    )
    (metrics,) = Path("../out").glob("runs/*/metrics.jsonl")
    assert [json.loads(line)["step"] for line in metrics.read_text().splitlines()] == list(range(steps))


@pytest.mark.long
def test_a_job_goes_on_through_ctrl_c_a_killed_server_and_a_killed_worker(train):
    with server("--worker-timeout", 4) as made:
        room = made.room()
        job = room.pool.submit(train, env={"STEPS": "2000"})
        with room.worker("first", "--env", "PAUSE_S=0.05") as first:
            wait_until(lambda: job.status().steps)
            first.process.send_signal(signal.SIGINT)
            assert first.process.wait(60) == 0 and room.pool.workers() == []
        saved = int(re.search(r"after saving step (\d+)", "".join(job.logs()))[1])
        with room.worker("second", "--env", "PAUSE_S=0.05") as second:
            wait_until(lambda: job.status().steps > saved + 5)
            before = job.status()
            made.kill()
            made.up()
            wait_until(lambda: job.status().outputs != before.outputs)
            assert job.status().attempts == 2 and job.status().throughput > 0
            second.kill()
        with room.worker("third"):
            assert_as_if_unbroken(job, 2000)
        resumed = [int(step) for step in re.findall(r"Resuming .* at step (\d+)", "".join(job.logs()))]
        assert len(resumed) == 2 and resumed[0] == saved < resumed[1]


@pytest.mark.long
def test_a_job_carries_on_through_five_minutes_without_the_server(train):
    with server() as made:
        room = made.room()
        with room.worker("w"), room.worker("idle"):
            short = room.pool.submit(["sh", "-c", "sleep 30; echo ended meanwhile > result"])
            job = room.pool.submit(train, env={"STEPS": "3300", "PAUSE_S": "0.1"})
            with started("logs", "-f", *room.flags, short.id) as follower:
                wait_until(lambda: job.status().steps)
                made.kill()
                time.sleep(300)
                made.up()
                assert follower.wait(60) == 0
            wait_until(lambda: job.status().steps > 2500, timeout_s=20)
            assert_as_if_unbroken(job, 3300)
            assert short.fetch(only="result")[0].read_text() == "ended meanwhile\n"
            assert job.status().attempts == short.status().attempts == 1


def test_a_function_travels_with_its_modules_and_only_data_comes_back(room, monkeypatch, tmp_path):
    (tmp_path / "library/ours").mkdir(parents=True)
    (tmp_path / "library/ours/__init__.py").write_text("def double(x):\n    import nearby\n    return x * nearby.TWO")
    Path("nearby.py").write_text("TWO = 2")
    Path("notes.txt").write_text("not code")
    monkeypatch.syspath_prepend(tmp_path / "library")
    names = {"__name__": "__main__"}
    exec("import os, numpy, ours\ndef call(x): return {'x': ours.double(numpy.array(x)), 'files': os.listdir()}", names)
    monkeypatch.delitem(sys.modules["__main__"].__dict__, "__file__", raising=False)
    with room.worker("w"):
        result = room.pool.submit(names["call"], [1, 2]).result(60)
        assert result["x"].tolist() == [2, 4] and "notes.txt" not in result["files"]
        with pytest.raises(package.DtfError, match="the function's result"):
            room.pool.submit(eval("lambda: object()", names)).result(60)
        monkeypatch.setattr("dtf.pool.client.functions.PYTHON", "3.99")
        with pytest.raises(package.DtfError, match=r"3\.99, and the workers have 3\.\d"):
            room.pool.submit(names["call"], [1])


def test_a_whole_pool_in_one_command(tmp_path):
    with server("--with-workers", 2) as made:
        wait_until(lambda: made.output.count("Ctrl-C takes it back") == 2)
        assert "dtf_" not in made.output
        source, _, submit, _ = re.findall(r"(?m)^  (\S.*)", made.output)
        submit = submit.replace("python -m dtf.examples.gpt --steps 100", "printenv RANK")
        path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        done = subprocess.run(
            ["bash", "-ec", f"{source}; {submit}"],
            capture_output=True,
            text=True,
            env={**os.environ, "PATH": path},
            timeout=120,
        )
        assert done.returncode == 0 and sorted(done.stdout.splitlines()[-2:]) == ["0", "1"], done.stdout + done.stderr
        workers = [child.pid for child in made.itself.children()]
    assert len(workers) == 2
    wait_until(lambda: not any(map(is_running, workers)))
