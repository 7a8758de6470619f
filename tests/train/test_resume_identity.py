"""A run is never taken for another script's, for one on other data, or for the result of other settings."""

import random
import shutil
import sys
import types
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import dtf
from dtf.data.fingerprint import is_other_data, take_fingerprint
from tests.lab import commands
from tests.lab.models import mlp, points, train
from tests.lab.ranks import alone, run_ranks
from tests.train.test_resume_changes import Script, adam, warm_up


def as_command(path, *arguments):
    """Make this process look as `python PATH ARGUMENTS` does."""
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    main.__file__, sys.argv = str(Path(path).absolute()), [path, *arguments]


def write(path, text=""):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


@pytest.mark.parametrize("loop", [Script.run, Script.plain_loop])
def test_another_script_is_refused_and_a_moved_project_is_not(loop):
    def job():
        write("old/train.py"), write("old/b/train.py")
        as_command("old/train.py")
        loop(Script(), 1, "old/run")
        as_command("old/b/train.py")
        with pytest.raises(dtf.DtfError, match=r"started by .*old/train.py, not by .*old/b/train.py.*allow_changes"):
            loop(Script(), 2, "old/run")
        shutil.copytree("old", "new")
        write("new/train.py", "# edited")
        as_command("new/train.py")
        loop(Script(), 2, "new/run")
        as_command("new/b/train.py")
        loop(Script(), 3, "new/run", allow_changes=True)
        loop(Script(), 4, "new/run")

    alone(job)


@pytest.mark.slow
@pytest.mark.parametrize("loop", [Script.run, Script.plain_loop])
def test_a_finished_run_is_not_the_result_of_other_settings(loop):
    def leaky(slope):
        return lambda: mlp().append(nn.LeakyReLU(slope))

    def job():
        first = {"build": leaky(0.1), "scheduler": warm_up(2)}
        write("train.py"), write("options.yaml")
        as_command("train.py", "--token", "hunter2", "options.yaml")
        loop(Script(**first), 2)
        loop(Script(**first), 2)
        for message, edit in {
            r"optimizer lr 0.02 \(now 0.1\)": {"optimizer": adam(0.1)},
            r"model 5.negative_slope 0.1 \(now 0.2\)": {"build": leaky(0.2)},
            "another function in the scheduler": {"scheduler": warm_up(9)},
            "other initial weights": {"build": lambda: mlp(2).append(nn.LeakyReLU(0.1))},
        }.items():
            with pytest.raises(dtf.DtfError, match=f"no step left to take.*{message}"):
                loop(Script(**first | edit), 2)
        as_command("train.py", "--token", "other", "options.yaml")
        with pytest.raises(dtf.DtfError, match=r"other command-line arguments \(--token\)"):
            loop(Script(**first), 2)
        loop(Script(**first), 2, allow_changes=True)
        as_command("train.py", "--token", "hunter2", "options.yaml")
        write("train.py", "# edited"), write("options.yaml", "a: 1")
        with pytest.raises(dtf.DtfError, match=r"other code \(train.py, options.yaml\)"):
            loop(Script(**first), 2)
        as_command("train.py", "--steps=3")
        loop(Script(**first), 3)

    (end,) = run_ranks(1, job)
    assert end.code == 0, end.stderr
    assert "The run had other command-line arguments (--steps, --token). It goes on" in end.stderr
    assert not any(b"hunter2" in path.read_bytes() for path in Path("run").rglob("*") if path.is_file())


def test_a_longer_run_is_not_the_result_of_a_shorter_one():
    def job():
        Script().run(3)
        with pytest.raises(dtf.DtfError, match=r"3 steps \(now 2\)"):
            Script().run(2)

    alone(job)


def test_a_plain_loop_that_ends_where_the_last_one_did_is_refused():
    def loop(rate, steps):
        optimizer = torch.optim.SGD((model := mlp()).parameters(), rate)
        with dtf.Checkpointer(model, optimizer, directory="run", every=4) as checkpointer:
            for done in range(checkpointer.resume() + 1, steps + 1):
                checkpointer.after_step(done)

    def job():
        loop(0.1, 6), loop(0.1, 6)
        with pytest.raises(dtf.DtfError, match=r"lr 0.1 \(now 0.2\)"):
            loop(0.2, 6)
        loop(0.2, 7)

    alone(job)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.slow
def test_other_data_of_the_same_length_is_refused(workers):
    def run(data, steps, **options):
        optimizer = torch.optim.AdamW((model := mlp()).parameters())
        options = {"steps": steps, "batch_size": 8, "directory": "run", "num_workers": workers, **options}
        train(dtf.Run(data, model, optimizer, **options), model, optimizer)

    def plain_loop(data):
        loader = (model := dtf.DistributedModel(mlp())).shard(DataLoader(data, 8, num_workers=workers))
        checkpointer = dtf.Checkpointer(model, directory="plain", state={"loader": loader})
        checkpointer.save(checkpointer.resume() + 1)
        checkpointer.wait()

    def job():
        x, y = points().tensors
        for attempt in (lambda data: run(data, 2), plain_loop):
            attempt(points())
            attempt(TensorDataset(x.nextafter(2 * x), y))
            with pytest.raises(dtf.DtfError, match="trained on other data"):
                attempt(TensorDataset(x, y.roll(1)))
        run(TensorDataset(x.flip(0), y), 3, allow_changes=True)

    alone(job)


class Samples:
    def __init__(self, load):
        self.load, self.epoch, self.own = load, 0, np.random.default_rng(0)

    def __len__(self):
        return 100

    def __getitem__(self, index):
        return self.load(self, index)

    def set_epoch(self, epoch):
        self.epoch = epoch


def test_a_fingerprint_sees_through_augmentation_and_leaves_the_generators_alone():
    def augmented(offset, root="/here"):
        return lambda data, index: {
            "seeded": np.random.rand(3) + random.random() + data.epoch,
            "unseeded": np.random.default_rng().random(3) + data.own.random(),
            "path": f"{root}/{index}.png",
            "tokens": [index + offset, 2],
        }

    first, again = Samples(augmented(0)), Samples(augmented(0, "/there"))
    again.set_epoch(3)
    before = random.getstate()
    fingerprint = take_fingerprint(first)
    assert random.getstate() == before and first.own.random() == np.random.default_rng(0).random()
    assert not is_other_data(fingerprint, take_fingerprint(again))
    assert is_other_data(fingerprint, take_fingerprint(Samples(augmented(1))))

    images = np.random.default_rng(0).integers(0, 250, (100, 32, 32), np.uint8)
    decoded_elsewhere = images + (np.random.default_rng(1).random(images.shape) < 0.2)
    assert not is_other_data(take_fingerprint(images), take_fingerprint(decoded_elsewhere))
    assert is_other_data(take_fingerprint(images), take_fingerprint(images[:, ::-1]))


TRAINING = """
    import torch, dtf
    model = dtf.DistributedModel(torch.nn.Linear(2, 1))
    run = dtf.Run(torch.ones(8, 2), model, torch.optim.SGD(model.parameters()), steps=1, batch_size=4)
    print(len(list(run)), run.directory.name)
"""


@pytest.mark.long
def test_resume_finds_the_last_run_of_that_very_script():
    Path("old/b").mkdir(parents=True)
    commands.script(TRAINING, "old/train.py"), commands.script(TRAINING, "old/b/train.py")
    first = commands.dtf("launch", "train.py", cwd="old").stdout.split()
    assert "no run of b/train.py" in commands.dtf("launch", "--resume", "b/train.py", cwd="old").stderr
    assert commands.dtf("launch", "b/train.py", cwd="old").stdout.split()[0] == "1"
    Path("old").rename("new")
    commands.script(TRAINING + "    # edited", "new/train.py")
    assert commands.dtf("launch", "--resume", "-m", "train", cwd="new").stdout.split() == ["0", first[1]]
