"""The Redis rendezvous, with a real server."""

import os
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest

from dtf.launch.rendezvous.redis_discovery import LEASE_S
from tests.lab import services
from tests.lab.commands import started, wait_until
from tests.lab.training import TRAIN, assert_trained

pytestmark = pytest.mark.slow

REPORT = ["sh", "-c", "echo $(hostname) $RANK $WORLD_SIZE"]


def meet(url, nodes=2):
    return ["launch", "--rendezvous", url, "--nnodes", nodes]


def together(*calls, **options):
    with ExitStack() as stack:
        running = [stack.enter_context(started(*words, prefix=host.prefix(), **options)) for host, words in calls]
        ends = [(process, process.communicate(timeout=180)) for process in running]
        return [subprocess.CompletedProcess([], process.returncode, *output) for process, output in ends]


def keys(cluster, job):
    """Each of the job's keys, with its time to live."""
    names = cluster[2].sh('redis-cli --scan --pattern "dtf:*:$1:*"', job).split()
    return {name.rpartition(":")[2]: int(cluster[2].sh('redis-cli ttl "$1"', name)) for name in names}


def test_training_and_no_key_is_left(cluster):
    flags = meet("redis://gamma:6379/training")
    first, second = together(*((cluster[1 - node], [*flags, "--node-rank", node, *TRAIN]) for node in (0, 1)))
    assert second.returncode == 0
    assert_trained(first, ["beta", "alpha"])
    assert keys(cluster, "training") == {}


def test_jobs_of_different_names_number_themselves_side_by_side(cluster):
    ends = together(*((host, [*meet(f"redis://gamma/{job}", 3), *REPORT]) for job in ("a", "") for host in cluster))
    for job in (ends[:3], ends[3:]):
        assert sorted(end.stdout.split()[1:] for end in job) == [[str(rank), "3"] for rank in range(3)]


@pytest.mark.parametrize("numbered", [False, True])
@pytest.mark.long
def test_the_keys_of_a_killed_run_expire_and_are_not_used(cluster, numbered):
    job = f"again{numbered}"
    flags = [[*meet(f"redis://gamma/{job}"), *["--node-rank", node] * numbered, *REPORT] for node in (0, 1)]
    with started(*flags[0], prefix=cluster[2].prefix()) as first:
        wait_until(lambda: "door" in keys(cluster, job))
        cluster[2].child(first).kill()
    left = keys(cluster, job)
    assert 0 <= left["door"] <= LEASE_S and 0 < left["seen"] <= 600 + LEASE_S
    ends = together((cluster[0], flags[0]), (cluster[1], flags[1]))
    assert sorted(end.stdout.split()[1] for end in ends) == ["0", "1"]


@pytest.mark.long
@pytest.mark.parametrize(("nodes", "missing"), [((0, 2), "machines 1, 3"), ((3, 1), "machines 0, 2")])
def test_a_time_out_says_who_never_came(cluster, nodes, missing):
    flags = [*meet(f"redis://gamma/late{nodes[0]}", 4), "--join-timeout", 5, "--node-rank"]
    for end in together(*((host, [*flags, node, "true"]) for host, node in zip(cluster, nodes, strict=False))):
        assert end.returncode == 1
        assert f"alpha ({nodes[0]}), beta ({nodes[1]}). Never came: {missing}." in end.stderr


def test_two_machines_with_one_number(cluster):
    flags = [*meet("redis://gamma/twins"), "--node-rank"]
    with started(*flags, 0, "true", prefix=cluster[0].prefix()) as first:
        first.stderr.readline()
        assert "alpha has --node-rank 0 already" in cluster[1].dtf(*flags, 0, "true").stderr
        assert cluster[1].dtf(*flags, 1, "true").returncode == first.wait(60) == 0


def test_passwords_and_tls(cluster):
    certificate = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key.pem -out ca.pem -subj /CN=x"
    subprocess.run(["openssl", *certificate.split(), "-addext", "subjectAltName=DNS:gamma"], check=True, stderr=-3)
    key, authority = Path("key.pem").absolute(), Path("ca.pem").absolute()
    tls = ["--port", 0, "--tls-port", 6380, "--tls-cert-file", authority, "--tls-key-file", key]
    services.redis(cluster[2], *tls, "--tls-auth-clients", "no", "--requirepass", "s3/cr@t", port=6380)
    url = f"rediss://gamma:6380/safe?ssl_ca_certs={authority}"
    inline = url.replace("//", "//:s3%2Fcr%40t@", 1)
    env = {**os.environ, "DTF_REDIS_PASSWORD": "s3/cr@t"}
    ends = together((cluster[0], [*meet(url), *REPORT]), (cluster[1], [*meet(inline), *REPORT]), env=env)
    assert sorted(end.stdout.split()[1] for end in ends) == ["0", "1"]
    mistakes = {
        url: "DTF_REDIS_PASSWORD",
        inline.replace("%40t", ""): "DTF_REDIS_PASSWORD",
        inline.partition("?")[0]: "ssl_ca_certs=FILE",
        inline.replace("gamma", cluster[2].address): "the name that its certificate has",
        inline.replace("rediss", "redis").partition("?")[0]: "rediss:// is used if",
        "redis://:s3@gamma:1": "Check that it runs",
    }
    ends = together(*((cluster[0], [*meet(mistake), "true"]) for mistake in mistakes))
    for end, fix in zip(ends, mistakes.values(), strict=True):
        assert end.returncode == 1 and fix in end.stderr and "s3" not in end.stderr and "Traceback" not in end.stderr
