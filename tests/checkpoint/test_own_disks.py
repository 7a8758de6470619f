"""Hosts that share no file system. Each rank stands for one: it has a folder and a host name of its own."""

import errno
import itertools
import json
import os
import resource
import shutil
import signal
import socket
import sys
import time
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import safetensors.torch
import torch

import dtf
from dtf.checkpoint.format import tensors
from dtf.checkpoint.shares import located, plan, together, transport
from dtf.checkpoint.shares.located import Located
from dtf.checkpoint.storage.local import LocalStorage
from dtf.checkpoint.storage.object_store import ObjectStore
from dtf.rpc import control
from dtf.rpc.channel import ELASTIC
from tests.lab import commands
from tests.lab.models import assert_same, in_order, mlp, plain_training, points, train
from tests.lab.ranks import alone, on_ranks, run_ranks

pytestmark = pytest.mark.slow


def enter_host(hosts):
    host = hosts[int(os.environ["RANK"])]
    Path(host, "memory").mkdir(parents=True, exist_ok=True)
    os.chdir(host)
    socket.gethostname = lambda: host
    plan.SMALLEST_PART_BYTES = 256


def job(hosts, steps, layout="sharded", after_step=None, **options):
    """Returns the weights, and the steps that were taken."""
    enter_host(hosts)
    model, taken = dtf.DistributedModel(mlp(), layout), []
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
    options = {"directory": "run", "checkpoint_every": 2, "keep": 2, "shuffle": False, **options}
    run = dtf.Run(points(40), model, optimizer, steps=steps, batch_size=10, **options)
    train(run, model, optimizer, lambda step: (taken.append(step.number), after_step and after_step(run, step)))
    dtf.save(model, "model.safetensors")
    return dtf.init().rank or safetensors.torch.load_file("model.safetensors"), taken


def crash_after(number):
    def crash(run, step):
        if step.number == number:
            run._manager.wait()
            os._exit(1)

    return crash


def crashed(hosts, after, layout="sharded", **options):
    assert [
        end.code for end in run_ranks(len(hosts), lambda: job(hosts, 99, layout, crash_after(after), **options))
    ] == [1] * len(hosts)


def assert_resumes(hosts, first, steps=6, layout="sharded", **options):
    """Returns rank 0's log."""
    ends = run_ranks(len(hosts), lambda: job(hosts, steps, layout, **options))
    assert [end.code for end in ends] == [0] * len(hosts), ends
    weights, taken = ends[0].value
    assert taken == list(range(first, steps))
    assert_same([weights], alone(lambda: plain_training(mlp(), in_order(points(40), 10, 9)[:steps])[0]))
    return ends[0].stderr


def states_on(host):
    return [row["state"] for row in json.loads(commands.dtf("checkpoint", "verify", "--json", f"{host}/run").stdout)]


def copies_of(pattern, step=4):
    return sorted(Path().glob(f"*/run/checkpoints/step-{step:08}/{pattern}"))


@pytest.mark.parametrize(
    ("lost", "layout"),
    [
        ("a", "sharded"),
        *(pytest.param(*case, marks=pytest.mark.long) for case in [("b", "sharded"), ("a", "data"), ("c", "data")]),
    ],
)
def test_a_run_survives_one_host_after_another_and_ends_whole_on_the_first(lost, layout):
    crashed("abc", 4, layout)
    assert states_on("a") == ["partial", "partial"]
    assert {len(copies_of(path.name)) for path in copies_of("*.safetensors")} == {2}
    shutil.rmtree(lost)
    crashed("abc", 4, layout)  # It takes one step and saves nothing, but makes up for the lost copies.
    shutil.rmtree("c" if lost == "b" else "b")
    assert_resumes("ac" if lost != "b" else "ab", 4, layout="data" if layout == "sharded" else "sharded")
    shutil.copytree("a/run", "elsewhere/run")
    assert states_on("elsewhere")[-1] == "whole"
    assert_resumes(["elsewhere"], 6, 7)


def test_a_damaged_share_is_named_and_its_copy_or_the_checkpoint_before_is_used():
    crashed("abc", 4)
    own, copy = (Path(host, "run/checkpoints/step-00000004/model-00001.safetensors") for host in "bc")
    own.write_bytes((good := own.read_bytes())[:-1] + b"\x01")
    (first, *_) = run_ranks(3, job, "abc", 99, "sharded", crash_after(4))
    assert "model-00001.safetensors does not match its checksum on b" in first.stderr and "at step 4" in first.stderr
    assert [path.read_bytes() for path in copies_of(own.name)] == [good, good]
    for path in copies_of(own.name):
        path.unlink() if path != copy else path.write_bytes(b"short")
    said = assert_resumes("abc", 2)
    assert f"model-00001.safetensors has 5 bytes instead of {len(good)} on c (it was kept on b, c)" in said
    assert len(list(Path().glob("*/run/checkpoints/damaged-step-00000004-*"))) == 3


@pytest.mark.long
def test_without_enough_of_its_hosts_a_run_names_them_and_changes_nothing():
    crashed("abcd", 4)
    before = sorted(Path("a/run/checkpoints").rglob("*"))
    assert "is missing (it was kept on b, d)" in run_ranks(1, job, "a", 6)[0].error
    assert sorted(Path("a/run/checkpoints").rglob("*")) == before
    assert_resumes("dc", 4)


def test_another_host_s_leftover_of_an_earlier_run_does_not_replace_the_first_host_s():
    crashed("ab", 4)
    shutil.rmtree("a")
    crashed("a", 2)
    assert "holds one run on a, at step 2, and another on b, at step 4" in run_ranks(2, job, "ab", 6)[0].error


def test_a_restart_may_make_another_host_the_first():
    launch = {"DTF_LAUNCHED_AT": "1000.0"}

    def as_launched(hosts, *more):
        os.environ.update(launch if os.environ["RANK"] == "0" else {})  # Only the first host is told.
        return job(hosts, *more)[1]

    on_ranks(2, as_launched, "ab", 2)
    assert on_ranks(2, as_launched, "ba", 4, env={"TORCHELASTIC_RESTART_COUNT": "1"})[0] == [2, 3]


def test_of_a_module_that_differs_between_hosts_both_copies_are_rank_0_s():
    def own_module(is_saving):
        enter_host("ab")
        module = torch.nn.Linear(30, 30)
        module.weight.data.fill_(dtf.init().rank + 1 if is_saving else 0)
        checkpointer = dtf.Checkpointer(module, directory="run")
        checkpointer.resume()
        if is_saving:
            checkpointer.save(1)
            checkpointer.wait()
        return module.weight.unique().tolist()

    on_ranks(2, own_module, True)
    shutil.rmtree("a")
    assert on_ranks(2, own_module, False) == [[1], [1]]


def test_a_full_disk_on_one_host_is_named_and_the_checkpoint_before_stays():
    def fill(run, step):
        if step.number == 2:
            run._manager.wait()
            if dtf.init().rank == 1:
                resource.setrlimit(resource.RLIMIT_FSIZE, (1500, resource.RLIM_INFINITY))

    first, _ = run_ranks(2, lambda: job("ab", 4, "sharded", fill, keep=1))
    assert "step 4 could not be written" in first.error and "on b: " in first.error
    assert "b/run/checkpoints/step-00000004/" in first.error and not copies_of("*")
    assert_resumes("ab", 2)


@pytest.mark.parametrize("layout", ["sharded", pytest.param("data", marks=pytest.mark.long)])
def test_a_restart_takes_each_host_s_snapshot_from_its_own_memory(layout):
    def snapshot_and_crash(run, step):
        if step.number == 1:
            run._manager.save_policy.in_memory_at = run._manager.save_policy.on_disk_at = -1e9
        elif step.number == 2:
            run._manager.join()
            dtf.barrier()
            os._exit(1)

    def restart():
        """Returns the first step, and the bytes that this rank has fetched before it."""
        fetched, real = [], transport.Download.read_into
        transport.Download.read_into = lambda self, buffer: (fetched.append(buffer.nbytes), real(self, buffer))

        def leave(run, step):
            raise SystemError(f"{step.number} {sum(fetched)}")

        with pytest.raises(SystemError) as left:
            job("abc", 99, layout, leave, checkpoint_every=50)
        return [*map(int, str(left.value).split())]

    env = {"DTF_SNAPSHOTS": "memory"}
    run_ranks(3, lambda: job("abc", 99, layout, snapshot_and_crash, checkpoint_every=50), env=env)
    assert not list(Path().glob("*/run/checkpoints/*"))
    assert on_ranks(3, restart, env=env) == [[2, 0]] * 3
    shutil.rmtree("a")
    first, fetched = on_ranks(3, restart, env=env)[0]
    assert first == 2 and fetched > 0


@pytest.mark.long
def test_a_host_that_cannot_write_leaves_its_share_to_the_others():
    Path("b").mkdir()
    Path("b/run").touch()
    crashed("abc", 4)
    shutil.rmtree("a")
    assert_resumes("abc", 4)


@pytest.mark.long
def test_a_rollback_and_the_best_checkpoint_on_hosts_of_their_own():
    crashed("abc", 4)
    assert_resumes("abc", 2, 3, resume_from="run/checkpoints/step-00000002")
    assert len(list(Path().glob("*/run/checkpoints/rolled-back-step-00000004-*"))) == 3
    assert_resumes("abc", 2, 4, directory="branch", resume_from="run/checkpoints/step-00000002")
    on_ranks(3, lambda: job("abc", 8, "sharded", lambda _, step: step.log(x=abs(step.number - 4)), keep_best="x"))
    assert states_on("a")[-3:] == ["whole", "partial", "whole"]


@pytest.mark.parametrize("has_access", [pytest.param(True, marks=pytest.mark.long), False])
def test_each_host_uploads_and_downloads_its_share_or_else_the_first_does(has_access):
    def with_store():
        rank, moved = os.environ["RANK"], Path("moved").absolute()

        def noting(real):
            def method(self, name, *more):
                if rank == "1" and not has_access:
                    raise dtf.DtfError("No credentials.")
                with moved.open("a") as file:
                    print(real.__name__, rank, name, file=file)
                return real(self, name, *more)

            return method

        ObjectStore.create, ObjectStore.download = noting(ObjectStore.create), noting(ObjectStore.download)

    url = f"file://{Path.cwd()}/bucket"
    on_ranks(2, lambda: (with_store(), job("ab", 2, directory=url)))
    _, (weights, taken) = on_ranks(2, lambda: (with_store(), job("cd", 3, directory=url)))[0]
    assert taken == [2]
    assert_same([weights], alone(lambda: plain_training(mlp(), in_order(points(40), 10)[:3])[0]))
    lines = {line for line in Path("moved").read_text().splitlines() if "00000002/model-00001" in line}
    assert {line.rpartition(" ")[0] for line in lines} == {
        f"{verb} {int(has_access)}" for verb in ("create", "download")
    }


@pytest.mark.long
@pytest.mark.parametrize("victim", [0, 1])
def test_a_host_that_is_lost_at_any_point_of_a_save_takes_no_finished_checkpoint_along(victim):
    def arm(changes):
        def count(event, arguments):
            nonlocal changes
            is_change = event in ("os.mkdir", "os.rename", "os.remove", "os.rmdir", "socket.connect")
            if is_change and (changes := changes - 1) < 0:
                os.kill(os.getpid(), signal.SIGKILL)

        def after_step(run, step):
            if step.number == 3 and dtf.init().rank == victim:
                sys.addaudithook(count)
            crash_after(4)(run, step)

        return after_step

    crashed("abc", 2, keep=1)
    for host in "abc":
        shutil.copytree(host, f"before/{host}")
    firsts, expected = [], alone(lambda: plain_training(mlp(), in_order(points(40), 10, 2)[:5])[0])
    for changes in range(200):
        for host in "abc":
            shutil.rmtree(host)
            shutil.copytree(f"before/{host}", host)
        ends = run_ranks(3, lambda changes=changes: job("abc", 99, "sharded", arm(changes), keep=1))
        shutil.rmtree("abc"[victim])
        weights, taken = on_ranks(3, job, "abc", 5)[0]
        firsts.append(taken[0])
        assert_same([weights], expected)
        if ends[victim].code == 1:
            break
    assert set(firsts) == {2, 4} and firsts[-1] == 4 and len(firsts) > 10


def test_a_damaged_manifest_on_the_first_host_is_replaced_by_another_host_s():
    crashed("ab", 4)
    (manifest := Path("a/run/checkpoints/step-00000004/manifest.json")).write_bytes(manifest.read_bytes()[:99])
    assert_resumes("ab", 4)
    assert states_on("a") == ["whole", "whole"]


@pytest.mark.long
def test_a_host_that_has_missed_a_rollback_does_not_undo_it():
    on_ranks(2, job, "ab", 4)
    assert_resumes("a", 2, 3, resume_from="run/checkpoints/step-00000002")
    for hosts, env in [("ab", {}), ("ba", {}), ("ba", {ELASTIC: "1"})]:
        error = run_ranks(2, job, hosts, 6, env=env)[0].error
        assert "holds one run on a, at step 3, and another on b, at step 4" in error


@pytest.mark.parametrize("is_foreseen", [pytest.param(True, marks=pytest.mark.long), False])
def test_a_first_host_with_no_room_for_all_shares_is_not_left_full(is_foreseen):
    def fill(run, step):
        real, calls = Located.copy, itertools.count()

        def write_one_file(*args, write=tensors.write_pieces):
            if next(calls):
                raise OSError(errno.EDQUOT, "Disk quota exceeded")
            return write(*args)

        def copy(*args):
            with patch.object(tensors, "write_pieces", write_one_file):
                real(*args)

        if step.number == 1 and is_foreseen:
            shutil.disk_usage = lambda _: SimpleNamespace(total=10**9, free=1000)
        elif step.number == 1:
            Located.copy = copy

    first, *_ = run_ranks(3, job, "abc", 2, "sharded", fill)
    assert first.code == 0 and "step-00000002 is not whole on a" in first.stderr
    assert {len(copies_of(path.name, 2)) for path in copies_of("*.safetensors", 2)} == {2}


@pytest.mark.long
def test_the_first_host_gathers_a_few_files_at_a_time_so_that_no_rank_times_out():
    def note_calls(run, step):
        if step.number == 1:
            located._FILES_AT_ONCE = 1
            located.in_threads = lambda actions: (counts.append(len(actions)), together.in_threads(actions))

    counts = []
    fetched_at_once = on_ranks(4, lambda: (job("abcd", 2, "sharded", note_calls), counts)[1])[0]
    assert fetched_at_once == [1] * 4 and states_on("a") == ["whole"]


@pytest.mark.long
def test_a_host_that_can_only_read_a_shared_directory_leaves_its_share_to_the_others():
    def refuse_writes(event, arguments):
        if event == "open" and arguments[2] & os.O_CREAT and "/a/run/" in os.path.realpath(str(arguments[0])):
            raise OSError(errno.EROFS, "Read-only file system")

    def on_shared_disk():
        if os.environ["RANK"] == "1":
            sys.addaudithook(refuse_writes)
        return job("aa", 2)

    on_ranks(2, on_shared_disk)
    assert states_on("a") == ["whole"]


@pytest.mark.long
def test_a_save_that_another_rank_has_given_up_waiting_for_ends_the_run_at_the_next_one():
    def slow_commit():
        enter_host("ab")
        checkpointer = dtf.Checkpointer(dtf.DistributedModel(mlp(), "sharded"), directory="run")
        retire_old, has_given_up = LocalStorage.retire_old, Path("../given up")

        def wait_for_rank_1(storage):
            while not has_given_up.exists():
                time.sleep(0.01)
            retire_old(storage)

        background = control.current().for_background()
        if background.rank == 0:
            LocalStorage.retire_old = wait_for_rank_1
        else:
            background.timeout_s = 1
        checkpointer.save(1)
        checkpointer._manager.join()
        has_given_up.touch()
        checkpointer.save(2)
        checkpointer.wait()

    assert all("raise DTF_TIMEOUT" in end.error for end in run_ranks(2, slow_commit, timeout_s=60))


@pytest.mark.long
def test_the_one_host_with_a_checkpoint_may_open_a_socket_and_a_file_for_every_rank():
    def resume():
        enter_host("ab")
        checkpointer = dtf.Checkpointer(dtf.DistributedModel(mlp(), "sharded"), directory="run")
        resource.setrlimit(resource.RLIMIT_NOFILE, (200, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
        return checkpointer.resume(), resource.getrlimit(resource.RLIMIT_NOFILE)[0]

    alone(lambda: (enter_host("b"), dtf.Checkpointer(mlp(), directory="run").save(1))[0])
    step, most_files = on_ranks(2, resume)[1]
    assert step == 1 and most_files >= 200 + 2 * 2
