"""What a directory of checkpoints deletes, what it sets aside, and what a save costs."""

import json
import os
import random
import shutil
import signal
import sys
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import pytest

from dtf.checkpoint.format.manifest import DamagedCheckpoint, Manifest
from dtf.checkpoint.storage.local import LocalStorage
from dtf.checkpoint.storage.remote import RemoteStorage
from dtf.errors import DtfError
from tests.lab import storage as lab
from tests.lab.ranks import alone, run_ranks

CHECKPOINTS = Path("run/checkpoints")


def local(keep):
    Path("run").mkdir(exist_ok=True)
    return LocalStorage(CHECKPOINTS.absolute(), keep)


def remote(keep):
    return RemoteStorage(f"file://{Path.cwd()}/run", Path("home").absolute(), keep)


both = pytest.mark.parametrize("make", [local, remote])


def save(storage, *steps):
    for step in steps:
        lab.save(storage, step, str(step))
    return storage


def folders():
    """Without the time in the name of one that is set aside."""
    return sorted(
        path.name if path.name.startswith("step") else path.name.rpartition("-")[0] for path in CHECKPOINTS.iterdir()
    )


@both
def test_folders_without_a_manifest_are_set_aside(make):
    save(make(None), 1, 2, 3, 9)
    for step in (1, 3, 9):
        (CHECKPOINTS / f"step-{step:08}/manifest.json").unlink()
    storage = make(1)
    assert lab.newest(storage).step == 2
    save(storage, 3, 4)
    assert folders() == ["step-00000004", *(f"unfinished-step-{step:08}" for step in (1, 3, 9))]
    assert sorted(map(lab.text_in, CHECKPOINTS.glob("unfinished-*"))) == ["1", "3", "9"]


@both
def test_the_user_s_files_in_an_old_checkpoint_are_kept(make):
    storage = save(make(1), 1)
    (CHECKPOINTS / "step-00000001/samples").mkdir()
    for name in ("lora.safetensors", "samples/1.txt"):
        (CHECKPOINTS / "step-00000001" / name).write_text("mine")
    save(storage, 2, 3)
    (extra,) = CHECKPOINTS.glob("extra-step-00000001-*")
    assert sorted(path.name for path in extra.rglob("*")) == ["1.txt", "lora.safetensors", "samples"]


def test_a_link_to_another_run_s_checkpoint_is_not_followed_to_delete():
    save(local(1), 1)
    Path("run").rename("other")
    CHECKPOINTS.mkdir(parents=True)
    (CHECKPOINTS / "step-00000001").symlink_to(Path("other/checkpoints/step-00000001").absolute())
    storage = local(1)
    assert lab.newest(storage).step == 1
    save(storage, 2)
    assert Manifest.read(Path("other/checkpoints/step-00000001")).step == 1


def test_a_resume_from_object_storage_leaves_the_user_s_staging_folder():
    save(remote(1), 1)
    Path("home/staging/notes.txt").touch()
    assert lab.newest(remote(1)).step == 1 and Path("home/staging/notes.txt").exists()


@pytest.mark.slow
@both
def test_a_job_that_is_killed_at_any_point_of_a_save_leaves_nothing_behind(make):
    def killed(changes, step):
        def count(event, arguments):
            nonlocal changes
            if event in ("os.mkdir", "os.rename", "os.remove", "os.rmdir") and (changes := changes - 1) < 0:
                os.kill(os.getpid(), signal.SIGKILL)

        sys.addaudithook(count)
        save(make(1), step)

    save(make(1), 1)
    for changes in range(100):
        code = run_ranks(1, killed, changes, step := 2 * changes + 2)[0].code
        assert lab.newest(make(1)).step in (step - 1, step)
        save(make(1), step + 1)
        files = sorted(str(path.relative_to(CHECKPOINTS)) for path in CHECKPOINTS.glob("*/*"))
        assert files == [f"step-{step + 1:08}/{name}" for name in ("manifest.json", lab.FILE)], changes
        if code == 0:
            break
    assert code == 0 and changes > 5


@both
def test_a_renamed_step_folder_gets_its_name_back(make):
    save(make(None), 1, 2, 3)
    (CHECKPOINTS / "step-00000003").rename(CHECKPOINTS / "step-00000007")
    shutil.copytree(CHECKPOINTS / "step-00000001", CHECKPOINTS / "step-00000009")
    storage = make(None)
    assert lab.newest(storage).step == storage.last_step() == 3
    assert lab.text_in(storage.path(3)) == "3"
    assert folders() == ["damaged-step-00000009", "step-00000001", "step-00000002", "step-00000003"]


@both
def test_a_checkpoint_under_an_older_step_s_name_is_not_rotated_away(make):
    save(make(None), 2, 5)
    (CHECKPOINTS / "step-00000005").rename(CHECKPOINTS / "step-00000001")
    save(make(1), 3)
    assert folders() == ["extra-step-00000001", "step-00000003"]


def test_no_flipped_bit_in_a_manifest_is_taken_for_a_later_format():
    save(local(None), 1, 2)
    path = CHECKPOINTS / "step-00000002/manifest.json"
    whole, manifest = path.read_bytes(), Manifest.read(path.parent)

    def flipped(bit):
        return (int.from_bytes(whole, "little") ^ 1 << bit).to_bytes(len(whole), "little")

    for bit in range(8 * len(whole)):
        try:
            assert Manifest.parse(flipped(bit), "here") == manifest
        except DamagedCheckpoint:
            continue
    version = 8 * (whole.index(b'"version": 2') + 11)
    shutil.copytree(path.parent, "whole")
    for bit in [*range(version, version + 8), *random.Random(0).sample(range(8 * len(whole)), 20)]:
        shutil.copytree("whole", path.parent, dirs_exist_ok=True)
        path.write_bytes(flipped(bit))
        assert lab.newest(local(None)).step == 1, bit


def test_no_flipped_bit_in_the_version_of_format_1_is_taken_for_another_format():
    whole = next(Path(__file__).parents[1].glob("samples/v1/**/manifest.json")).read_bytes()
    assert Manifest.parse(whole, "here").index is None
    for version in (0, 2, 3, 5, 9):
        with pytest.raises(DamagedCheckpoint):
            Manifest.parse(whole.replace(b'"version": 1', b'"version": %d' % version, 1), "here")


@pytest.mark.parametrize("version", [3, 6, 9])
def test_a_later_format_asks_for_an_upgrade(version):
    with pytest.raises(DtfError, match="Upgrade dtf"):
        Manifest.parse(json.dumps({"format": "dtf-checkpoint", "version": version, "sha256": "0"}).encode(), "here")


@contextmanager
def counting_calls():
    """Of the operating system's functions."""
    calls = Counter()

    def count(frame, event, function):
        if event == "c_call" and function.__module__ == "posix":
            calls[function.__name__] += 1

    sys.setprofile(count)
    try:
        yield calls
    finally:
        sys.setprofile(None)


@pytest.mark.slow
@both
@pytest.mark.parametrize("rotates", [False, True])
def test_a_save_does_not_slow_with_the_number_of_checkpoints(make, rotates):
    def calls_of_a_save(kept):
        shutil.rmtree("run", ignore_errors=True)
        storage = save(make(kept if rotates else None), *range(kept + 1))
        with counting_calls() as calls:
            assert storage.last_step() == kept
            save(storage, kept + 1)
        return calls

    few, many = alone(lambda: [calls_of_a_save(2), calls_of_a_save(30)])
    assert few == many and few["stat"]
