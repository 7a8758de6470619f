"""Each worker of a job uploads its own share of a checkpoint, and the server never names a part of one."""

import json
import os
import signal
import sqlite3
from contextlib import ExitStack, closing
from pathlib import Path

import pytest
import safetensors.torch
import torch

from dtf.checkpoint.format.manifest import Manifest
from dtf.pool.trees import Tree, hash_of
from tests.lab.commands import script, wait_until
from tests.lab.hosts import hosts
from tests.lab.pool import SOURCE, server

pytestmark = [pytest.mark.slow, pytest.mark.long]

#: It saves after every step and keeps one checkpoint, until the test makes the file `finish`.
SCRIPT = """
import os, pathlib, sys, time, torch, dtf

dtf.init()
signals, rank = pathlib.Path(sys.argv[1]), torch.distributed.get_rank()
net = torch.nn.Linear(1024, 512, bias=False)
net.weight.data = torch.randint(10**6, (512, 1024), generator=torch.Generator().manual_seed(0)).float()
model = dtf.DistributedModel(net, parallelism="sharded")
optimizer = torch.optim.SGD(model.parameters(), lr=1)
with dtf.Checkpointer(model, optimizer, directory="run", every=1, keep=1) as checkpointer:
    step = checkpointer.resume()
    if rank == 0:
        with (signals / "starts").open("a") as starts:
            print(step, file=starts)
    while True:
        is_over = torch.tensor(int((signals / "finish").exists()))
        torch.distributed.broadcast(is_over, 0)
        if is_over:
            break
        if rank == 1 and (signals / "crash").exists():
            (signals / "crash").unlink()
            os.kill(os.getpid(), 9)
        for parameter in model.parameters():
            parameter.grad = torch.ones_like(parameter)
        optimizer.step()
        optimizer.zero_grad()
        checkpointer.after_step(step := step + 1)
        if rank == 0:
            os.truncate(signals / "step", step)
        time.sleep(0.02)
dtf.save(model, "model.safetensors")
"""
INITIAL = torch.randint(10**6, (512, 1024), generator=torch.Generator().manual_seed(0)).float()


class Island:
    """A server, workers on hosts that reach each other, and one job."""

    def __init__(self, stack, *flags):
        self._stack, self.signals, self.workers = stack, Path("signals").absolute(), {}
        self.signals.mkdir()
        (self.signals / "step").touch()
        self.hub, *lenders = stack.enter_context(hosts("hub", "alpha", "beta"))
        self.hosts = {host.name: host for host in (self.hub, *lenders)}
        self.server = stack.enter_context(server("--host", self.hub.address, *flags, host=self.hub))
        self.room = self.server.room()
        self.query("CREATE TABLE history (tree)")
        self.query(
            "CREATE TRIGGER note AFTER UPDATE OF outputs ON jobs "
            "BEGIN INSERT INTO history VALUES (json_extract(NEW.outputs, '$[0]')); END"
        )
        for host in lenders:
            self.lend(host.name, "--listen", host.address)
        Path("project").mkdir()
        script(SCRIPT, "project/script.py")
        self.job = self.dtf("submit", "-n", 2, "--one-island", "script.py", self.signals, cwd="project").strip()

    def lend(self, name, *flags):
        worker = self.room.worker(name, "--isolation", "none", *flags, host=self.hosts[name])
        self.workers[name] = self._stack.enter_context(worker)

    def dtf(self, verb, *words, **options):
        done = self.hub.dtf(verb, *self.room.flags, *words, **options)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def query(self, text):
        with closing(sqlite3.connect(self.server.home / "pool.sqlite", timeout=60)) as database:
            return [row[0] for row in database.execute(text)]

    def name_of(self, node):
        return json.loads(self.query("SELECT workers FROM jobs")[0])[node]

    @property
    def step(self):
        return (self.signals / "step").stat().st_size

    @property
    def starts(self):
        return [int(line) for line in (self.signals / "starts").read_text().split()]

    def blob(self, name):
        return next(self.server.home.glob(f"rooms/*/blobs/{name[:2]}/{name}")).read_bytes()

    def files(self, tree):
        files = {}
        for bundle in Tree.parse(self.blob(tree)).bundles:
            data = b"".join(map(self.blob, bundle.chunks))
            for path, size, _ in bundle.files:
                files[path], data = data[:size], data[size:]
        return files

    def stored_steps(self):
        """The step of each checkpoint that the server has ever named as the job's newest. All must have been whole."""
        steps = []
        for tree in dict.fromkeys(filter(None, self.query("SELECT tree FROM history ORDER BY rowid"))):
            files = self.files(tree)
            manifests = {path: Manifest.parse(files[path], path) for path in files if path.endswith("manifest.json")}
            for path, manifest in manifests.items():
                for name, shard in manifest.shards.items():
                    assert hash_of(files[path.replace("manifest.json", name)]) == shard.sha256
            assert manifests or not steps
            steps += sorted(manifest.step for manifest in manifests.values())[-1:]
        assert steps == sorted(steps)
        return steps

    def wait_for_upload(self):
        """Wait until the server has a step that the job has not reached yet."""
        step = self.step
        wait_until(lambda: max(self.stored_steps(), default=0) > step, timeout_s=180, pause_s=0.3)

    def wait_for_steps(self, count):
        step = self.step
        wait_until(lambda: self.step >= step + count)

    def finish(self):
        """End the job, and check what `dtf fetch` gives. Returns the job's log."""
        (self.signals / "finish").touch()
        log = self.dtf("logs", "-f", self.job)
        self.dtf("fetch", self.job, "-o", "out")
        steps = [Manifest.read(folder).step for folder in sorted(Path("out/run/checkpoints").glob("step-*"))]
        assert steps[-1] == self.stored_steps()[-1]
        assert "not kept" not in log.rpartition("dtf pool: Starting")[2]  # An earlier attempt may have lost a worker.
        assert torch.equal(safetensors.torch.load_file("out/model.safetensors")["weight"], INITIAL - steps[-1])
        assert not [*Path("out").glob("machine-*/**/step-*"), *Path("out").rglob(".dtf-shares")]
        return log


@pytest.fixture
def start(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", SOURCE)
    with ExitStack() as stack:
        yield lambda timeout_s=600: Island(stack, "--worker-timeout", timeout_s)


def shares_on(worker):
    """By `os.walk`, which passes over a folder that the job has just deleted."""
    folders = os.walk(next(worker.home.glob("tasks/*/job/run/checkpoints")))
    return {name for _, _, names in folders for name in names if name.startswith("model-")}


def test_each_worker_keeps_and_uploads_only_its_share_though_uploads_are_slower_than_saves(start):
    island = start()
    island.wait_for_upload()
    first, second = (island.name_of(node) for node in (0, 1))
    island.hosts[second].shape(mbit=4)
    island.wait_for_upload()
    for node, name in enumerate((first, second)):
        wait_until(lambda: shares_on(island.workers[name]) == {f"model-{node:05}.safetensors"})  # noqa: B023
    island.finish()


def test_a_job_on_two_workers_ends_with_whole_checkpoints(start):
    island = start()
    wait_until(island.stored_steps, timeout_s=180, pause_s=0.3)
    for node in (0, 1):
        worker = island.workers[island.name_of(node)]
        wait_until(lambda: shares_on(worker) == {f"model-{node:05}.safetensors"})  # noqa: B023
    assert "Gathering" not in island.finish()


def test_the_ranks_restart_on_the_same_workers(start):
    island = start()
    wait_until(lambda: island.step > 5, timeout_s=180)
    (island.signals / "crash").touch()
    wait_until(lambda: len(island.starts) == 2, timeout_s=180)
    island.wait_for_upload()
    log = island.finish()
    assert island.starts[1] >= 4 and "back to the queue" not in log and "only one copy" not in log


def test_the_server_dies_while_a_worker_owes_its_share(start):
    island = start()
    island.wait_for_upload()
    second = island.workers[island.name_of(1)]
    second.itself.suspend()  # Its rank goes on, and deletes the checkpoint that it is asked for.
    island.wait_for_steps(200)
    island.server.kill()
    second.itself.resume()
    second.process.send_signal(signal.SIGCONT)  # nsenter stops itself when its child is stopped.
    island.wait_for_steps(5)
    island.server.up()
    island.wait_for_upload()
    island.finish()
    assert island.starts == [0]


@pytest.mark.parametrize("node", [0, 1])
def test_a_worker_dies_and_the_job_resumes_on_one(start, node):
    island = start(timeout_s=15)
    island.wait_for_upload()
    island.wait_for_steps(5)
    stored = island.stored_steps()[-1]
    island.workers[island.name_of(node)].kill()
    island.lend("hub", "--cpu-ranks", 2)
    wait_until(lambda: island.name_of(0) == "hub" and len(island.starts) == 2, timeout_s=240, pause_s=0.3)
    assert island.starts[1] >= stored
    island.wait_for_steps(2)
    island.finish()


@pytest.mark.parametrize("node", [0, 1])
def test_a_worker_is_taken_back_and_each_of_the_next_two_downloads_its_share(start, node):
    island = start()
    wait_until(lambda: island.step > 5, timeout_s=180)
    leaver, stayer = island.name_of(node), island.name_of(1 - node)
    island.workers[leaver].itself.send_signal(signal.SIGINT)
    wait_until(lambda: island.query("SELECT state FROM jobs") == ["queued"], timeout_s=180, pause_s=0.3)
    assert island.stored_steps()[-1] >= island.step  # The save that the signal has caused.
    files = island.files(json.loads(island.query("SELECT outputs FROM jobs")[0])[0])
    (island.signals / "finish").touch()  # So the last upload is of the checkpoint of which each has only a part.
    island.lend("hub", "--listen", island.hub.address)
    island.finish()
    assert island.starts == [0, island.stored_steps()[-1]]
    shares = {hash_of(data): Path(path).name for path, data in files.items() if path.endswith(".safetensors")}
    for name in ("hub", stayer):
        cached = {hash_of(path.read_bytes()) for path in island.workers[name].home.glob("cache/*")}
        own = ["model-00000", "ranks"] if island.name_of(0) == name else ["model-00001"]
        assert sorted(Path(shares[digest]).stem for digest in cached & shares.keys()) == own
