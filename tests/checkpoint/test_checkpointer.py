import json
import os
import resource
import signal
import threading
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, Subset

import dtf
from dtf.checkpoint.format import tensors
from tests.lab.models import assert_same, mlp, noisy_net
from tests.lab.ranks import alone, on_ranks, run_ranks
from tests.train.test_equivalence import Augmented


def plain_loop(directory, stop_at=None, generator=None, workers=0):
    dtf.init()
    model = dtf.DistributedModel(noisy_net())
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
    generator = generator and torch.Generator().manual_seed(generator)
    loader = model.shard(DataLoader(Subset(Augmented(), range(48)), 16, True, generator=generator, num_workers=workers))
    checkpointer = dtf.Checkpointer(model, optimizer, directory=directory, state={"loader": loader})
    done = checkpointer.resume()
    while loader.epoch < 3:
        for x, y in loader:
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
            optimizer.zero_grad()
            done += 1
            if done == stop_at:
                checkpointer.save(done)
                checkpointer.wait()
                return None
    assert done == 9
    return model.state_dict()


@pytest.mark.slow
@pytest.mark.parametrize(("stop_at", "options"), [(3, ()), (4, ()), (4, (9,)), (4, (None, 2))])
def test_a_plain_loop_resumes_bit_identical_with_dropout_and_augmentation(stop_at, options):
    on_ranks(2, plain_loop, "run", stop_at, *options)
    expected = on_ranks(2, plain_loop, "unbroken", None, *options)[0]
    assert_same(on_ranks(2, plain_loop, "run", None, *options), expected, tolerance=0)


def save_steps(steps, keep=3, net=mlp):
    """Each checkpoint's first bias holds its step."""
    model = net()
    checkpointer = dtf.Checkpointer(model, directory="run", keep=keep)
    resumed = checkpointer.resume(), model[0].bias[0].item()
    for step in steps:
        model[0].bias.data.fill_(step)
        checkpointer.save(step)
    checkpointer.wait()
    return resumed


def saved():
    return sorted(path.name for path in Path("run/checkpoints").iterdir())


def test_retention():
    on_ranks(2, save_steps, range(1, 6), 2)
    assert saved() == ["step-00000004", "step-00000005"]


def cut_short(folder):
    os.truncate(folder / "model.safetensors", 100)


def flip_a_bit(folder):
    data = bytearray((folder / "model.safetensors").read_bytes())
    data[-9] ^= 1
    (folder / "model.safetensors").write_bytes(data)


@pytest.mark.parametrize(
    ("damage", "warning"),
    [
        (cut_short, "model.safetensors has 100 bytes"),
        (flip_a_bit, "does not match its checksum"),
        (lambda folder: (folder / "model.safetensors").unlink(), "is missing"),
        (lambda folder: os.truncate(folder / "manifest.json", 50), "cut short"),
        (lambda folder: (folder / "manifest.json").unlink(), "was not finished"),
    ],
)
def test_the_last_whole_checkpoint_is_used(damage, warning):
    alone(save_steps, [1, 2])
    damage(Path("run/checkpoints/step-00000002"))
    ends = run_ranks(2, save_steps, [2, 3])
    assert [end.value for end in ends] == [(1, 1.0)] * 2
    assert warning in ends[0].stderr
    assert alone(save_steps, []) == (3, 3.0)


def test_with_none_whole_it_never_starts_again_by_itself():
    alone(save_steps, [1])
    cut_short(Path("run/checkpoints/step-00000001"))
    assert all("Every checkpoint" in end.error for end in run_ranks(2, save_steps, []))
    assert saved() == ["step-00000001"]


def test_a_newer_format_is_refused():
    alone(save_steps, [1, 2])
    path = Path("run/checkpoints/step-00000002/manifest.json")
    path.write_text(json.dumps({**json.loads(path.read_text()), "version": 3, "sha256": "0"}))
    assert "Upgrade dtf" in run_ranks(1, save_steps, [])[0].error


def test_killed_while_saving():
    def job():
        real = tensors.write_pieces
        tensors.write_pieces = lambda *args: (real(*args), os.kill(os.getpid(), signal.SIGKILL))
        save_steps([2], keep=1)

    alone(save_steps, [1], 1)
    assert run_ranks(1, job)[0].code == -9
    assert alone(save_steps, [3], 1) == (1, 1.0)
    assert saved() == ["step-00000003"]


def test_a_write_that_fails_keeps_the_old_checkpoint():
    def job():
        before = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (3000, before[1]))
        try:
            save_steps([2, 3], keep=1)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, before)  # For the file that gets the traceback.

    alone(save_steps, [1], 1)
    assert all("step 3 could not be written" in end.error for end in run_ranks(2, job))
    assert saved() == ["step-00000001"]
    assert alone(save_steps, []) == (1, 1.0)


def test_training_goes_on_during_the_write_and_does_not_change_it():
    def job():
        go, real = threading.Event(), tensors.write_pieces
        tensors.write_pieces = lambda *args: go.wait() and real(*args)
        model = mlp()
        model[0].bias.data.fill_(1)
        checkpointer = dtf.Checkpointer(model, directory="run")
        checkpointer.save(1)
        model[0].bias.data.fill_(-1)
        assert not list(Path("run").rglob("manifest.json"))
        go.set()
        checkpointer.wait()

    alone(job)
    assert alone(save_steps, []) == (1, 1.0)


def test_frozen_parameters_are_written_once_unless_they_change():
    def job(steps):
        model = mlp()
        model[2].requires_grad_(False)
        checkpointer = dtf.Checkpointer(model, directory="run", keep=None)
        checkpointer.resume()
        for step in steps:
            model[2].weight.data += step == 4
            checkpointer.save(step)
        checkpointer.wait()

    alone(job, [1, 2])
    alone(job, [3, 4])
    inodes = [path.stat().st_ino for path in sorted(Path("run").rglob("frozen.safetensors"))]
    assert inodes[0] == inodes[1] == inodes[2] != inodes[3]


def test_files_are_safetensors_and_json_with_the_umasks_mode():
    def job():
        os.umask(0o027)
        plain_loop("run", 1)

    on_ranks(2, job)
    files = list(Path("run/checkpoints").glob("*/*"))
    assert {path.suffix for path in files} == {".json", ".safetensors"}
    assert {path.stat().st_mode & 0o777 for path in files} == {0o640}


def test_machines_need_no_shared_file_system():
    def job(stop_at):
        os.chdir(f"machine-{os.environ['RANK']}")
        return plain_loop("run", stop_at)

    Path("machine-0").mkdir()
    Path("machine-1").mkdir()
    on_ranks(2, job, 4)
    assert_same(on_ranks(2, job, None), on_ranks(2, plain_loop, "unbroken")[0], tolerance=0)


def test_optimizer_state_follows_names_not_order():
    def job(order):
        model = mlp()
        optimizer = torch.optim.Adam(list(model.parameters())[::order])
        checkpointer = dtf.Checkpointer(model, optimizer, directory="run")
        if not checkpointer.resume():
            model(torch.ones(6)).sum().backward()
            optimizer.step()
            checkpointer.save(1)
            checkpointer.wait()
        return {name: optimizer.state[parameter] for name, parameter in model.named_parameters()}

    torch.testing.assert_close(alone(job, 1), alone(job, -1), rtol=0, atol=0)


def test_another_model_is_refused_before_anything_is_loaded():
    def job():
        model = mlp()
        model[4] = torch.nn.Linear(16, 5)
        with pytest.raises(dtf.DtfError, match=r"4.weight has shape \[3, 16\], not \[5, 16\]"):
            dtf.Checkpointer(model, directory="run").resume()
        assert torch.equal(model[0].bias, mlp()[0].bias)

    alone(save_steps, [1])
    alone(job)


@pytest.mark.parametrize("is_run", [False, True])
def test_state_cannot_be_replaced_but_what_is_added_to_it_is_saved(is_run):
    def job(best):
        model = dtf.DistributedModel(mlp())
        optimizer = torch.optim.SGD(model.parameters())
        if is_run:
            owner = dtf.Run(None, model, optimizer, steps=1, directory="run")
        else:
            owner = dtf.Checkpointer(model, optimizer, directory="run")
        with pytest.raises(dtf.DtfError, match=r"state cannot be replaced.*state\.update"):
            owner.state = {"notes": {"best": best}}
        owner.state |= {"notes": {"best": best}}
        if is_run:
            list(owner)
        elif not owner.resume():
            owner.save(1)
            owner.wait()
        return owner.state["notes"]

    assert alone(job, 1) == alone(job, 2) == {"best": 1}


def test_saving_behind_an_earlier_run_is_refused():
    alone(save_steps, [5])
    assert "Call resume()" in run_ranks(1, lambda: dtf.Checkpointer(mlp(), directory="run").save(1))[0].error


def test_two_jobs_cannot_share_a_directory():
    def job():
        torch.distributed.init_process_group("gloo")  # Only to keep both alive until both have tried.
        from dtf import rundir

        os.environ["RANK"] = "0"
        try:
            rundir.claim("run", "checkpoints")
        finally:
            torch.distributed.barrier()

    (error,) = [end.error for end in run_ranks(2, job) if end.error]
    assert "Another job is writing to" in error
