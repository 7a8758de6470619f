"""Whom a job admits when dtf does not start its machines."""

import json
import os
import sys
from contextlib import ExitStack, closing
from pathlib import Path

import pytest

from dtf.cluster.placement import find_placement
from dtf.errors import DtfError, UsageError
from dtf.launch.rendezvous.discovery import StaticDiscovery, discovery_under_launcher
from dtf.launch.rendezvous.secret import JobSecret, job_folders
from tests.lab import marks
from tests.lab.commands import script, started
from tests.lab.ranks import on_ranks
from tests.rpc.test_listener import served

REPORT = ["sh", "-c", "echo $RANK $WORLD_SIZE"]
#: Runs its arguments with this host's own home, working directory and /tmp. What is in /tmp already stays visible.
APART = """
export XDG_STATE_HOME=${SHARES_HOME:-/run/state}
[ -n "$SHARES_FOLDER" ] || { mkdir -p /run/work; cd /run/work; }
exec unshare --mount sh -ec 'mount --rbind /tmp /mnt; mount -t tmpfs tmpfs /tmp; ln -s /mnt/* /tmp; exec "$@"' sh "$@"
"""


@pytest.fixture
def apart():
    """What goes before a command on a host that shares no files with the others."""
    return ["sh", str(Path(script(APART, "apart.sh")).absolute())]


def secret_files():
    return [path for path in Path().rglob(".dtf-secret-*") if path.is_file()]


def test_the_files_are_private_ignored_and_gone_afterwards():
    with closing(JobSecret("job")) as secret, closing(secret.listen(["127.0.0.1"], [0])) as listener:
        assert [path.stat().st_mode & 0o777 for path in secret_files()] == [0o600] * 2
        assert all(path.with_name(".gitignore").read_text() == "*\n" for path in secret_files())
        _, heard = served([listener], lambda: JobSecret("job").connect(listener.endpoint, "hello", 10).close())
        assert heard == [["hello"]]
    assert not list(Path().rglob(".dtf-secret-*"))


def test_a_file_that_others_can_read_or_write_is_not_trusted_and_pods_are_told_how(monkeypatch):
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    with closing(JobSecret("job")) as secret, closing(secret.listen(["127.0.0.1"], [0])) as listener:
        name = secret_files()[0].name
        for path in (*secret_files(), Path("/tmp", name, name)):
            path.chmod(0o640)
        with pytest.raises(DtfError, match=r"its mode, 640, lets other users in.*kubectl create secret"):
            served([listener], lambda: JobSecret("job").connect(listener.endpoint, "hello", 10))


def test_a_jobs_folders_are_its_directories_and_its_scripts():
    command = [sys.executable, "-u", __file__, script("", "config.yaml")]
    assert job_folders(command, "run", None, "s3://bucket/run") == [Path("run").absolute(), Path(__file__).parent]


def test_a_pmi_socket_that_a_wrapper_has_closed_or_reused_is_left_alone():
    env = {"PMI_RANK": "1", "PMI_SIZE": "2", "MPI_LOCALRANKID": "0", "MPI_LOCALNRANKS": "1", "MASTER_ADDR": "127.0.0.1"}
    with Path("log").open("w") as file:
        for descriptor in (999, file.fileno()):
            env["PMI_FD"] = str(descriptor)
            assert isinstance(discovery_under_launcher(find_placement(env), env)[0], StaticDiscovery)


def test_a_short_secret_is_refused(monkeypatch):
    monkeypatch.setenv("DTF_JOB_SECRET", "hunter2")
    with pytest.raises(UsageError, match=r"7 characters.*openssl rand"):
        JobSecret("job")


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [
        "--nnodes 2 --master-addr alpha",
        "--nnodes 2 --rendezvous redis://gamma/secret",
        *marks.long("--nnodes 2:2 --master-addr alpha", "--nnodes 2:2 --rendezvous redis://gamma/elastic"),
    ],
)
def test_a_machine_that_shares_no_files_is_told_what_to_do_and_the_job_goes_on(cluster, apart, flags):
    def start(host, **variables):
        words = ["launch", *flags.split(), *REPORT]
        return stack.enter_context(started(*words, prefix=[*host.prefix(), *apart], env=os.environ | variables))

    with ExitStack() as stack:
        first = start(cluster[0], SHARES_FOLDER="1", SHARES_HOME=os.environ["XDG_STATE_HOME"])
        assert "Waiting on port" in first.stderr.readline()
        for key in cluster[2].sh("redis-cli --scan --pattern 'dtf:*:door'").split():
            assert json.loads(cluster[2].sh('redis-cli get "$1"', key))["secret"] == ""
        stranger = start(cluster[2])
        assert stranger.wait(60) == 1 and "export DTF_JOB_SECRET=" in stranger.stderr.read()
        assert "Turned away 10.213.0.3" in first.stderr.readline()
        shared = {"SHARES_FOLDER": "1"} if "redis" in flags else {"SHARES_HOME": os.environ["XDG_STATE_HOME"]}
        assert start(cluster[1], **shared).wait(60) == first.wait(60) == 0
    assert not secret_files()


@pytest.mark.slow
@pytest.mark.parametrize(
    "launcher",
    [
        "srun -N2 -n3 -w alpha,beta",
        "env MASTER_ADDR=alpha mpiexec.mpich -hosts alpha:2,beta -n 3",
        "mpirun.openmpi --allow-run-as-root --bind-to none -x PYTHONPATH -x MASTER_ADDR=alpha --host alpha:2,beta",
    ],
    ids=["srun", "mpich", "openmpi"],
)
def test_ranks_that_share_no_files_get_a_secret_through_their_launcher(cluster, apart, launcher):
    meet = script("""
        import os
        from dtf.cluster.placement import find_placement
        from dtf.launch.rendezvous.static import rendezvous_among_ranks
        with rendezvous_among_ranks(find_placement(os.environ), 30) as seat:
            os.write(1, f"secret {next(iter(seat.peers.values())).secret}\\n".encode())
    """)
    done = cluster[0].run(*launcher.split(), *apart, sys.executable, Path(meet).absolute())
    found = [line.removeprefix("secret ") for line in done.stdout.splitlines() if line.startswith("secret ")]
    assert found and found == found[:1] * 3, done.stderr
    assert len(found[0]) >= 32 and set(found[0]) <= set("0123456789abcdef-")
    assert not any("secret" in host.sh("ls -A /dev/shm") for host in cluster)


@pytest.mark.slow
@pytest.mark.parametrize("words", ["--run-dir {}/runs/1 true", *marks.long("--log-dir {}/logs true", "sh {}/job.sh")])
def test_machines_may_share_only_a_folder_that_the_job_names(cluster, apart, words):
    script("true", "job.sh")
    command = ["launch", "--nnodes", "2", "--master-addr", "alpha", *words.format(Path.cwd()).split()]
    with ExitStack() as stack:
        both = [stack.enter_context(started(*command, prefix=[*host.prefix(), *apart])) for host in cluster[:2]]
        assert [process.wait(60) for process in reversed(both)] == [0, 0]
    assert not secret_files()


@pytest.mark.slow
def test_the_control_plane_uses_the_secret_that_the_ranks_have():
    def job():
        import dtf
        from dtf.rpc import control

        os.environ["DTF_RANK_SECRET"] = "from the launcher"
        dtf.init()
        return [line.secret for line in control.current()._peers.values()]

    assert on_ranks(2, job) == [["from the launcher"]] * 2
