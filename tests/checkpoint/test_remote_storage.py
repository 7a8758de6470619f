"""Checkpoints in object storage: s3fs, against moto's S3 server on loopback."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from urllib.request import Request, urlopen

import boto3
import pytest
import safetensors.torch
import torch
from botocore.exceptions import ClientError

import dtf
from dtf.checkpoint.storage.fence import Superseded
from dtf.checkpoint.storage.local import LocalStorage
from dtf.checkpoint.storage.object_store import ObjectStore
from dtf.checkpoint.storage.remote import RemoteStorage
from dtf.errors import DtfError, UsageError
from dtf.launch.recovery import reports
from tests.checkpoint import test_steering as steering
from tests.lab import commands, services
from tests.lab.marks import long
from tests.lab.models import assert_same, metrics, mlp, points, train
from tests.lab.ranks import alone, on_ranks, run_ranks
from tests.lab.storage import newest, save

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def server():
    port = commands.free_port()
    command = [sys.executable, "-m", "moto.server", "--host", "127.0.0.1", "--port", str(port)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            commands.wait_until(lambda: is_made(f"http://127.0.0.1:{port}/lab"))
            yield f"http://127.0.0.1:{port}"
        finally:
            process.kill()


def is_made(bucket):
    try:
        return urlopen(Request(bucket, method="PUT")).status == 200
    except OSError:
        return False


@pytest.fixture
def url(server, monkeypatch):
    for name, value in services.s3_variables(server).items():
        monkeypatch.setenv(name, value)
    return f"s3://lab/{Path.cwd().name}"


def job(directory, steps, layout="data"):
    net = mlp()
    net[0].requires_grad_(False)
    model = dtf.DistributedModel(net, layout)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
    options = {"batch_size": 10, "micro_batch_size": 5, "checkpoint_every": 2, "keep": 2}
    run = dtf.Run(points(), model, optimizer, steps=steps, directory=directory, **options)
    train(run, model, optimizer)
    dtf.save(model, "model.safetensors")
    return safetensors.torch.load_file("model.safetensors"), run.directory


def test_an_upload_counts_as_progress_of_a_save(url, monkeypatch):
    notes, store, path = [], ObjectStore(url), Path("share")
    monkeypatch.setattr(reports, "note_save_progress", lambda: notes.append(True))
    path.write_bytes(bytes(100))
    assert store.create("first", path) and notes
    notes.clear()
    store.upload(path, "second")
    assert notes


def test_a_run_goes_on_from_its_bucket_alone(url):
    on_ranks(2, job, url, 6, "sharded")
    weights, local = alone(job, url, 8)
    listing = json.loads(commands.dtf("checkpoint", "verify", url, "--json").stdout)
    assert [(status["path"], status["state"]) for status in listing] == [
        (f"{url}/checkpoints/step-{n:08}", "whole") for n in (6, 8)
    ]
    assert commands.dtf("checkpoint", "export", url, "-o", "exported.safetensors").returncode == 0
    assert_same([weights, safetensors.torch.load_file("exported.safetensors")], alone(job, "unbroken", 8)[0])
    assert [record["step"] for record in metrics(local)] == list(range(8))


def test_damaged_and_unfinished_checkpoints_are_named_and_passed_over(url):
    weights, _ = alone(job, url, 4)
    bucket, name = ObjectStore(url), "checkpoints/step-00000004/model.safetensors"
    bucket.write(name, bucket.read(name)[:-1] + b"\xff")
    bucket.write("checkpoints/step-00000006/model.safetensors", b"half")
    (end,) = run_ranks(1, job, url, 4)
    assert (
        f"{url}/checkpoints/step-00000004 is damaged" in end.stderr and "step-00000006 was not finished" in end.stderr
    )
    assert "at step 2" in end.stderr and bucket.sizes("checkpoints/step-00000006") == {}
    assert_same([end.value[0]], weights, 0)


def test_storage_that_cannot_be_used_is_an_error_before_the_first_step(url):
    def refused(directory, kind, text):
        with pytest.raises(kind, match=text):
            job(directory, 1)
        assert not any(path.read_text() for path in Path().rglob("metrics.jsonl"))

    alone(refused, "s3://typo/run", DtfError, "s3://typo/run cannot be used.*bucket")
    alone(refused, "s4://user:secret@lab/run", UsageError, "s4://user@lab/run cannot be opened")
    alone(refused, Path(url), UsageError, "Give directory= a string")


@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.parametrize("is_remote", [False, True])
def test_a_job_that_is_superseded_in_a_save_leaves_the_later_one_s_alone(url, is_remote, fails):
    def storage(name):
        return RemoteStorage(url, Path(name), 1) if is_remote else LocalStorage(Path("run/checkpoints"), 1)

    def later():
        alone(lambda: save(storage("later"), 20, "later"))
        if fails:
            raise FileNotFoundError("the folder is gone")

    Path("run").mkdir()
    (earlier := storage("earlier")).claim()
    with pytest.raises(DtfError, match="is gone" if fails and is_remote else "has taken over"):
        save(earlier, 20, "earlier", meanwhile=later)
    assert newest(storage("reader")).state == "later"


def test_a_checkpoint_that_cannot_be_uploaded_stays_on_this_machine():
    def outage():
        checkpointer = dtf.Checkpointer(mlp(), directory=f"file://{Path.cwd()}/remote")
        with checkpointer:
            shutil.rmtree("remote")
            Path("remote").touch()
            checkpointer.save(7)

    copy = re.search(r"can read it in (\S+)\.", run_ranks(1, outage)[0].error)[1]
    assert commands.dtf("checkpoint", "verify", copy).returncode == 0 and copy.endswith("step-00000007")
    assert "not a URL" in commands.dtf("checkpoint", "export", copy, "-o", "s3://lab/model.safetensors").stderr


def test_of_two_jobs_in_one_bucket_the_earlier_writes_no_more(url):
    later = commands.script(f"import dtf, torch\nwith dtf.Checkpointer(torch.nn.Linear(1, 1), directory={url!r}): pass")

    def earlier():
        checkpointer = dtf.Checkpointer(torch.nn.Linear(1, 1), directory=url)
        checkpointer.save(1)
        checkpointer.wait()
        env = {name: value for name, value in os.environ.items() if name not in ("RANK", "WORLD_SIZE", "LOCAL_RANK")}
        subprocess.run([sys.executable, later], check=True, env=env)
        checkpointer.save(2)
        checkpointer.wait()

    assert "has taken over" in run_ranks(1, earlier)[0].error
    assert {name.split("/")[1] for name in ObjectStore(url).sizes("checkpoints")} == {"step-00000001"}


def before_first_put(storage, pattern, action):
    """Lets `action` happen while a request of `shelf` is on its way."""
    actions = [action]

    def hold(request, **_):
        if actions and re.search(pattern, request.url):
            actions.pop()()

    storage._store.read("connect")
    storage._store._files.s3.meta.events.register("before-send.s3.PutObject", hold)


def test_of_two_jobs_that_start_at_once_one_is_refused(url):
    storage = RemoteStorage(url, Path("first"), 1)
    before_first_put(storage, "writer", lambda: alone(lambda: RemoteStorage(url, Path("second"), 1).claim()))
    with pytest.raises(Superseded):
        storage.claim()


@pytest.mark.parametrize("file", ["weights", "manifest.json"])
def test_a_job_that_has_passed_the_check_replaces_no_file_of_a_later_one(url, file):
    storage = RemoteStorage(url, Path("earlier"), 1)
    before_first_put(storage, file, lambda: alone(lambda: save(RemoteStorage(url, Path("later"), 1), 20, "later")))
    with pytest.raises(Superseded):
        save(storage, 20, "earlier")
    assert newest(RemoteStorage(url, Path("reader"), 1)).state == "later"


@pytest.mark.parametrize("suffix", ["/", *long("_$folder$", "")])
def test_folder_markers_are_not_taken_for_files(url, server, suffix):
    alone(job, url, 2)
    client = boto3.client("s3", endpoint_url=server, region_name="us-east-1")
    for folder in ("", "/checkpoints", "/checkpoints/step-00000002", "/checkpoints/step-00000004", "/.writers"):
        client.put_object(Bucket="lab", Key=f"{Path.cwd().name}{folder}{suffix}", Body=b"")
    assert commands.dtf("checkpoint", "verify", url).returncode == 0
    (end,) = run_ranks(1, job, url, 6)
    assert end.code == 0 and "at step 2" in end.stderr and "warning" not in end.stderr, end.stderr
    assert {name.split("/")[1] for name in ObjectStore(url).sizes("checkpoints") if name.count("/") > 1} == {
        "step-00000004",
        "step-00000006",
    }


def test_a_server_without_conditional_writes_still_takes_checkpoints(url):
    def refuse(request, **_):
        if "If-None-Match" in request.headers:
            raise ClientError({"Error": {"Code": "NotImplemented"}}, "PutObject")

    storage = RemoteStorage(url, Path("run"), 1)
    storage._store.read("connect")
    storage._store._files.s3.meta.events.register("before-send.s3.PutObject", refuse)
    save(storage, 1, "saved")
    assert newest(storage).state == "saved" and not storage._store._has_conditions


def test_a_rollback_and_a_branch_in_a_bucket(url):
    alone(steering.job, 6, {"directory": url})
    rollback = {"directory": url, "resume_from": steering.checkpoint(4, url)}
    assert [alone(steering.job, steps, rollback, 0.01)[1] for steps in (5, 6)] == [[4], [5]]
    (aside,) = (name for name in ObjectStore(url).names("checkpoints") if name.startswith("rolled-back-step-00000006"))
    weights, _, _ = alone(steering.job, 8, {"directory": "branch", "resume_from": f"{url}/checkpoints/{aside}"})
    assert_same([weights], alone(steering.plain, 8))
