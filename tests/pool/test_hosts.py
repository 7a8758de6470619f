"""Pools that span test hosts: TLS, tunnels, proxies and islands."""

import json
import re
import shlex
import signal
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
import safetensors.torch
import torch

from dtf.examples import mnist
from tests.lab import services
from tests.lab.commands import script, wait_until
from tests.lab.hosts import hosts, require
from tests.lab.pool import SOURCE, server

pytestmark = pytest.mark.slow

DOCS = (Path(__file__).parents[2] / "docs/pool-host.md").read_text
NO_WAY_IN = """nft 'add table inet home; add chain inet home in { type filter hook input priority 0; policy drop; }
add rule inet home in ct state established accept; add rule inet home in iif lo accept'"""

SCRIPT = """
import os, sys, time, pathlib, torch, torch.nn.functional as F, dtf
from dtf.examples import mnist

torch.set_default_dtype(torch.float64)
dtf.init()
images, labels = mnist.read(pathlib.Path("fashion"))
net = torch.nn.Sequential(torch.nn.Linear(784, 32), torch.nn.ReLU(), torch.nn.Linear(32, 10))
model = dtf.DistributedModel(net, parallelism=sys.argv[1])
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
for step in dtf.Run(torch.utils.data.TensorDataset(images, labels), model, optimizer, steps=150, batch_size=64):
    for x, y in step:
        step.backward(F.cross_entropy(model(x.double() / 255), y))
    optimizer.step()
    optimizer.zero_grad()
    time.sleep(float(os.environ.get("PAUSE_S", 0)))
dtf.save(model, "model.safetensors")
"""

ZWDX = """
import json, pathlib, sys, torch, torch.nn.functional as F
from torch import nn
from dtf.compat.zwdx import ZWDX

zwdx = ZWDX(server_url=sys.argv.pop(1))
parallelism = sys.argv.pop(1)
args, logger = zwdx.parse_args(), zwdx.get_logger()

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(784, 32).double(), nn.Linear(32, 10).double()

    def forward(self, x):
        return self.last(self.first(x.double() / 255).relu())

def find(rank, world_size):
    return pathlib.Path("fashion")

def loaders(rank, world_size, folder):
    from dtf.examples import mnist
    rows = torch.utils.data.TensorDataset(*(tensor[:3200][rank::world_size] for tensor in mnist.read(folder)))
    return torch.utils.data.DataLoader(rows, 64 // world_size)

def train(model, loader, optim, eval_func, rank, world_size, epochs=1, reporter=None):
    for epoch in range(epochs):
        for x, y in loader:
            optim.zero_grad()
            loss = F.cross_entropy(model(x), y)
            loss.backward()
            optim.step()
        if reporter:
            reporter.log_metrics(epoch=epoch, loss=loss, accuracy=eval_func(model, loader, rank, world_size))
            reporter.log(f"rank {rank} of {world_size}")
    return loss

@torch.no_grad()
def evaluate(model, loader, rank, world_size):
    return sum((model(x).argmax(1) == y).sum().item() for x, y in loader) / len(loader.dataset)

def optimizer_of(net):
    return torch.optim.AdamW([{"params": net.last.parameters(), "lr": 1e-2}, {"params": net.first.parameters()}], 2e-3)

net = Net()
result = zwdx.submit_job(
    model=net, data_loader_func=loaders, train_func=train, eval_func=evaluate, optimizer=optimizer_of(Net()),
    parallelism=parallelism, memory_required=1_000_000, data_fetch_func=find, room_token=args.room_token, epochs=2,
)
logger.info("Final loss: %.4f", result["results"]["final_loss"])
trained = zwdx.get_trained_model(result["job_id"], Net())
train(net, loaders(0, 1, find(0, 1)), optimizer_of(net), evaluate, 0, 1, epochs=2)
torch.testing.assert_close(trained.state_dict(), net.state_dict(), rtol=0, atol=1e-9)
print(json.dumps([result, zwdx.get_job_metrics(result["job_id"])]))
"""


def listed(host, room, what):
    done = host.dtf(what, "--json", *room.flags)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.fixture(scope="module")
def island():
    """A server with its own certificate on hub, and a room to which alpha and beta lend."""
    require("bwrap")
    with ExitStack() as stack:
        stack.enter_context(pytest.MonkeyPatch.context()).setenv("PYTHONPATH", SOURCE)
        hub, *lenders = stack.enter_context(hosts("hub", "alpha", "beta"))
        made = stack.enter_context(server("--host", hub.address, "--worker-timeout", 6, host=hub))
        room = made.room()
        for host in lenders:
            stack.enter_context(room.worker(host.name, "--listen", host.address, host=host))
        wait_until(lambda: [worker["neighbours"] for worker in listed(hub, room, "workers")] == [["beta"], ["alpha"]])
        yield hub, room, lenders


@pytest.fixture
def fashion():
    if not mnist.FASHION.is_dir():
        pytest.skip("needs Debian's dataset-fashion-mnist")
    Path("fashion").symlink_to(mnist.FASHION)


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    """The script's weights from one process."""
    folder = tmp_path_factory.mktemp("alone")
    (folder / "fashion").symlink_to(mnist.FASHION)
    subprocess.run([sys.executable, "-c", SCRIPT, "data"], cwd=folder, check=True, env={"PYTHONPATH": SOURCE})
    return safetensors.torch.load_file(folder / "model.safetensors")


def assert_trained(hub, room, job_id, alone):
    assert hub.dtf("fetch", *room.flags, job_id, "-o", "out").returncode == 0
    torch.testing.assert_close(safetensors.torch.load_file("out/model.safetensors"), alone, rtol=0, atol=1e-9)
    losses = [json.loads(line)["loss"] for line in next(Path("out").rglob("metrics.jsonl")).read_text().splitlines()]
    assert len(losses) == 150 and sum(losses[-10:]) < sum(losses[:10]) / 2


@pytest.mark.parametrize("parallelism", ["data", pytest.param("sharded", marks=pytest.mark.long)])
def test_a_script_trains_across_two_hosts(island, fashion, alone, parallelism):
    hub, room, _ = island
    assert room.url.startswith("https://")
    done = hub.dtf(
        "submit", *room.flags, "-n", 2, "--data", "./fashion", "-f", "--", "python", script(SCRIPT), parallelism
    )
    assert done.returncode == 0 and "2 ranks on cpu" in done.stdout, done.stdout + done.stderr
    assert sorted(listed(hub, room, "jobs")[-1]["workers"]) == ["alpha", "beta"]
    assert_trained(hub, room, done.stdout.split()[0], alone)


@pytest.mark.parametrize("parallelism", [pytest.param("DDP", marks=pytest.mark.long), "FSDP"])
@pytest.mark.long
def test_a_zwdx_program_trains_across_two_hosts(island, fashion, parallelism):
    hub, room, _ = island
    done = hub.run(sys.executable, script(ZWDX), room.url, parallelism, "-rt", room.submitter, "--data", "fashion")
    assert done.returncode == 0 and "rank 1 of 2" in done.stdout, done.stdout + done.stderr
    result, metrics = json.loads(done.stdout.splitlines()[-1])
    assert (result["status"], result["world_size"]) == ("complete", 2) and result["results"]["final_loss"] < 1
    reports = [report for report in result["progress"] if "epoch" in report]
    assert [report["epoch"] for report in reports] == [0, 1] and reports[1]["accuracy"] > 0.7
    assert sum(report.get("samples", 0) for report in result["progress"]) == 2 * 3200
    assert metrics["throughput"] > 0 and metrics["gpu_utilization"] == 0


@pytest.mark.parametrize("way", [signal.SIGINT, pytest.param(signal.SIGKILL, marks=pytest.mark.long)])
@pytest.mark.parametrize("leaver", [pytest.param(0, marks=pytest.mark.long), 1])
@pytest.mark.long
def test_an_island_that_loses_a_worker_forms_again(island, fashion, alone, way, leaver):
    hub, _, lenders = island
    room = island[1].server.room()
    with ExitStack() as stack:
        flags = ["--env", "PAUSE_S=0.3"]
        workers = {
            lender.name: stack.enter_context(room.worker(lender.name, "--listen", lender.address, *flags, host=lender))
            for lender in lenders
        }
        job_id = hub.dtf("submit", *room.flags, "-n", 2, "--data", "fashion", script(SCRIPT), "sharded").stdout.strip()
        wait_until(lambda: listed(hub, room, "jobs")[0]["steps"], pause_s=0.5)
        workers[listed(hub, room, "jobs")[0]["workers"][leaver]].itself.send_signal(way)
        wait_until(lambda: "lend only 1" in (listed(hub, room, "jobs")[0]["reason"] or ""), pause_s=0.5)
        with room.worker("other", "--cpu-ranks", 2, host=hub):
            log = hub.dtf("logs", "-f", *room.flags, job_id).stdout
        assert ("Resuming" if way == signal.SIGINT else "was lost") in log, log
    assert_trained(hub, room, job_id, alone)


def test_workers_behind_a_firewall_lend_but_form_no_island(island):
    require("nft")
    hub, _, (alpha, beta) = island
    room = island[1].server.room()
    with ExitStack() as stack:
        stack.enter_context(beta.changed(NO_WAY_IN, "nft delete table inet home"))
        for host in (beta, alpha):
            stack.enter_context(room.worker(host.name, "--listen", host.address, host=host))
        assert hub.dtf("submit", *room.flags, "-n", 2, "--wait", "true").returncode == 0
        assert listed(hub, room, "jobs")[0]["islands"] == 2
    wrong = alpha.dtf("worker", "--server", room.url, "-rt", room.lender, "--listen", beta.address)
    assert wrong.returncode == 2 and f"It has {alpha.address}" in wrong.stderr


def test_another_server_is_never_sent_the_token(island):
    hub, room, (alpha, _) = island
    with server("--host", alpha.address, host=alpha) as impostor:
        done = hub.dtf("jobs", "--server", impostor.url, "-rt", room.submitter)
    assert done.returncode == 2 and "was not sent the token" in done.stderr
    assert "unencrypted" in hub.dtf("jobs", *room.flags, "--server", room.url.replace("https", "http")).stderr


def recipe(start):
    return re.search(rf"(?m)^{start}[^#\n]*", DOCS())[0]


def test_the_documented_tunnel():
    require("nft", "bwrap")
    with hosts("home", "relay", "friend") as (home, relay, friend):
        home.sh(NO_WAY_IN)
        services.ssh([home, relay], re.search(r"`(GatewayPorts \w+)`", DOCS())[1])
        words = shlex.split(recipe("dtf server --public-url https://relay").replace("relay.example.org", "relay"))
        with server(*words[2:], "--port", 4461, host=home) as made:
            home.serve(*shlex.split(recipe("ssh -N").replace("relay.example.org", "relay")))
            wait_until(lambda: relay.sh("ss -Hltn sport = 4461"))
            printed = home.dtf("room", "create", "friends", "--data", made.home).stdout
            lend, submit = (shlex.split(line)[1:] for line in re.findall(r"(?m)^  (dtf .*)", printed))
            assert lend[1:3] == ["--server", "https://relay:4461"]
            script("print('through the tunnel')", "train.py")
            room = made.room()
            room.url, room.lender = lend[2], lend[4]
            with room.worker("friend", host=friend):
                done = friend.dtf(submit[0], "-f", *submit[1:])
            assert done.returncode == 0 and "through the tunnel" in done.stdout, done.stderr


def certificate(name, kind="DNS"):
    command = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 -keyout key.pem -out cert.pem"
    )
    subprocess.run([*command.split(), "-subj", f"/CN={name}", "-addext", f"subjectAltName={kind}:{name}"], check=True)
    return Path("cert.pem").absolute(), Path("key.pem").absolute()


def test_the_users_own_certificate(island):
    require("openssl")
    hub, _, (alpha, _) = island
    cert, key = certificate("alpha")
    assert "cannot be used" in alpha.dtf("server", "--cert", cert).stderr
    with server("--host", "0.0.0.0", "--cert", cert, "--key", key, host=alpha) as made:
        printed = alpha.dtf("room", "create", "r", "--data", made.home).stdout
        flags = re.search(r"dtf submit (.*) -- ", printed)[1].split()
        assert alpha.address in flags[1] and hub.dtf("jobs", *flags).returncode == 0


def start_documented_proxy(host, cert, key):
    site = re.search(r"```nginx\n(.*?)```", DOCS(), re.DOTALL)[1].replace("/etc/ssl/pool.pem", str(cert))
    site = site.replace("/etc/ssl/private/pool.key", str(key))
    Path("nginx.conf").write_text(f"user root; daemon off; events {{}} http {{ access_log off; {site} }}")
    host.serve("nginx", "-e", "stderr", "-c", Path("nginx.conf").absolute(), port=443)


def test_the_documented_reverse_proxy(island, monkeypatch):
    require("openssl", "nginx")
    hub, _, (alpha, _) = island
    cert, key = certificate("alpha")
    start_documented_proxy(alpha, cert, key)
    with server("--port", 4461, "--public-url", "https://alpha", "--behind-proxy", host=alpha) as made:
        room = made.room()
        room.url = "https://alpha"
        Path("big").write_bytes(bytes(range(256)) * 20_000)
        assert "was not sent the token" in hub.dtf("jobs", *room.flags).stderr
        monkeypatch.setenv("SSL_CERT_FILE", str(cert))
        assert hub.dtf("submit", *room.flags, "true").returncode == 0
