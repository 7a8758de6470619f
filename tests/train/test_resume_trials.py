"""Trials that share a directory are refused, and the stages of one script are not."""

import copy
import os

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler as lr
from torch.utils.data import DataLoader, Subset, TensorDataset, default_collate

import dtf
from dtf.data.fingerprint import is_other_data, take_fingerprint
from tests.lab import commands, layouts
from tests.lab.marks import long
from tests.lab.models import assert_same, mlp, points
from tests.lab.ranks import alone, run_ranks
from tests.train.test_resume_changes import Script, adam, at, loss_at
from tests.train.test_resume_identity import Samples, as_command, write


@pytest.mark.slow
def test_a_sweep_that_resets_one_model_is_refused_each_time():
    def job():
        (script := Script()).start(dtf.DistributedModel)
        first = copy.deepcopy(script.model.state_dict())
        script.run(2, is_fresh=False)
        script.model.load_state_dict(first)
        script.optimizer = adam(0.1)(script.net)
        with pytest.raises(dtf.DtfError, match=r"no step left.*lr 0.02 \(now 0.1\)"):
            script.run(2, is_fresh=False)

    alone(job), alone(job)


def scaled_start():
    net = mlp()
    net[0].weight.detach().mul_(2)
    return net


@pytest.mark.slow
def test_trials_that_differ_in_the_model_or_the_batches_are_refused():
    def trial(build=mlp, collate_fn=None, **options):
        (script := Script(build)).start(lambda net: dtf.DistributedModel(net, **options))
        script.run(1, is_fresh=False, collate_fn=collate_fn)
        return script

    def job():
        trial().run(1, is_fresh=False), trial(collate_fn=lambda samples: default_collate(samples))
        for message, options in {
            r"model 1 Tanh \(now ReLU\)": {"build": lambda: (net := mlp()).__setitem__(1, nn.ReLU()) or net},
            r"model 5 None \(now Tanh\)": {"build": lambda: mlp().append(nn.Tanh())},
            "other initial weights": {"build": scaled_start},
            r"precision None \(now bf16\)": {"precision": "bf16"},
            r"gradient_compression None \(now Int8": {"gradient_compression": "int8"},
            "another collate_fn": {"collate_fn": lambda samples: default_collate([(3 * x, y) for x, y in samples])},
        }.items():
            with pytest.raises(dtf.DtfError, match=f"no step left.*{message}"):
                trial(**options)

    alone(job)


def stopping(rate):
    return Script(optimizer=adam(rate), change=at(1, lambda job: job.loop.stop()))


@pytest.mark.slow
def test_a_trial_does_not_go_on_from_one_that_stopped_early():
    def refused():
        with pytest.raises(dtf.DtfError, match=r"ended early.*lr 0.02 \(now 0.1\)"):
            stopping(0.1).run(8)

    def breaking(rate):
        (script := Script(optimizer=adam(rate))).start(dtf.DistributedModel)
        options = {"steps": 8, "batch_size": 8, "checkpoint_every": 1, "directory": "break"}
        for step in dtf.Run(points(), script.model, script.optimizer, **options):
            if step.number == 1:
                break

    def first_launch():
        stopping(0.02).run(8), refused(), breaking(0.02)
        with pytest.raises(dtf.DtfError, match="ended early"):
            breaking(0.1)
        (script := stopping(0.02)).run(4, "stages")
        script.optimizer.param_groups[0]["lr"] = 0.1
        script.run(4, "stages", is_fresh=False)
        assert script.rates == [[0.02], [0.02], [0.1], [0.1]]

    def second_launch():
        refused()
        assert_same([stopping(0.02).run(8)], Script().plainly())

    alone(first_launch), alone(second_launch)


STAGES = """
    import os, sys, torch, dtf
    model = dtf.DistributedModel(torch.nn.Linear(2, 1))
    for stage, rate in enumerate([0.1, float(sys.argv[1])]):
        optimizer = torch.optim.SGD(model.parameters(), rate)
        for step in dtf.Run(torch.ones(8, 2), model, optimizer, steps=4, batch_size=4, checkpoint_every=1):
            if stage and step.number == 2 and rate == 0.5:
                if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
                    print("# edited", file=open(__file__, "a"), flush=True)
                    os.kill(os.getpid(), 9)
                print("restarted")
                sys.exit(3)
    print("done")
"""


@pytest.mark.long
def test_a_finished_stage_lets_a_restart_and_a_resume_get_to_the_next():
    commands.script(STAGES, "train.py")
    assert "restarted" in commands.dtf("launch", "train.py", "0.5").stdout
    resumed = commands.dtf("launch", "--resume", "train.py", "0.2")
    assert "done" in resumed.stdout and "goes on to its next run" in resumed.stderr
    assert (
        "no step left to take, and was trained" in (last := commands.dtf("launch", "--resume", "train.py", "1")).stderr
    )
    assert last.returncode and "next run" not in last.stderr


@pytest.mark.slow
def test_a_requeued_script_gets_past_its_first_stage_in_the_same_directory():
    def job(count, steps):
        os.environ.update(SLURM_JOB_ID="7", SLURM_RESTART_COUNT=count)
        write("train.py", f"# {count}"), as_command("train.py", f"--start={count}")
        (script := Script()).run(1)
        script.run(steps, is_fresh=False)
        return len(script.rates)

    assert (alone(job, "0", 2), alone(job, "1", 3)) == (2, 1)


@pytest.mark.slow
@pytest.mark.parametrize("style", ["top", "top and wait", "block for each epoch"])
def test_a_plain_loop_is_not_taken_for_finished_before_its_first_step(style):
    def train(rate, steps):
        optimizer = torch.optim.SGD((model := mlp()).parameters(), rate)
        checkpointer = dtf.Checkpointer(model, optimizer, directory="run", every=2)
        start = checkpointer.resume()
        for number in range(0 if "block" in style else start, steps):
            if "block" not in style:
                checkpointer.save(number)
                "wait" in style and checkpointer.wait()
                loss_at(model, number).backward(), optimizer.step()
                continue
            with checkpointer:
                if number >= start:
                    checkpointer.after_step(number + 1)
        checkpointer.wait()
        return start

    assert alone(lambda: (train(0.1, 3), train(0.2, 5))) == (0, 2)


def test_changed_labels_are_noticed_in_tensors_and_in_other_data_sets():
    x, y = points(1000).tensors
    kinds = [
        lambda labels: TensorDataset(x, labels),
        lambda labels: Subset(TensorDataset(x, labels), range(900)),
        lambda labels: labels.numpy(),
        lambda labels: labels,
    ]
    for count, kind in [(100, torch.Tensor.tolist), *((10, kind) for kind in kinds)]:
        first = take_fingerprint(kind(y))
        for seed in range(5):
            other = y.clone()
            other[np.random.default_rng(seed).choice(1000, count, replace=False)] += 1
            assert is_other_data(first, take_fingerprint(kind(other)))
        assert not is_other_data(first, take_fingerprint(kind(y.clone()))[:16])


class Shuffled(Samples):
    def __init__(self):
        super().__init__(lambda data, index: data.order[index] + data.inner.epoch + data.shared.item())
        self.order, self.inner, self.shared = list(range(100)), Samples(None), torch.tensor(0)

    def set_epoch(self, epoch):
        self.epoch = epoch
        self.inner.set_epoch(epoch), self.shared.fill_(epoch), self.own.shuffle(self.order)


def test_a_save_leaves_the_data_set_in_its_epoch():
    def job():
        data, model = Shuffled(), dtf.DistributedModel(mlp())
        loader = model.shard(DataLoader(data, 10))
        with dtf.Checkpointer(model, directory="run", state={"loader": loader}) as checkpointer:
            data.set_epoch(3)
            before = [data[index] for index in range(100)]
            checkpointer.save(1)
            assert data.epoch == 3 and [data[index] for index in range(100)] == before

    alone(job)


def test_an_unseeded_split_is_named_as_a_cause():
    def job():
        def run(seed):
            data, _ = torch.utils.data.random_split(points(), [40, 10], torch.Generator().manual_seed(seed))
            model = dtf.DistributedModel(mlp())
            list(dtf.Run(data, model, adam()(model), steps=1, batch_size=8, directory="run"))

        run(0)
        with pytest.raises(dtf.DtfError, match=r"other data.*random_split.*seed"):
            run(1)

    alone(job)


@pytest.mark.slow
def test_a_cosine_is_extended_on_a_checkpoint_without_a_record():
    def job():
        from dtf.checkpoint.torch import snapshot

        take = snapshot.take
        newer = ("start", "changes", "gradients", "zero_gradients")
        snapshot.take = lambda state, *more, **options: take(
            {key: value for key, value in state.items() if key not in newer}, *more, **options
        )
        Script(scheduler=lambda optimizer: lr.CosineAnnealingLR(optimizer, 4)).run(4)
        (script := Script(scheduler=lambda optimizer: lr.CosineAnnealingLR(optimizer, 8))).run(8)
        rates, _ = script.rates, script.plainly()
        assert rates == script.rates[4:]

    alone(job)


@pytest.mark.parametrize("first", long("tensor", "sharded", "pipeline", "context"))
def test_what_libraries_and_layouts_do_to_a_model_is_no_change(first):
    def with_adapters(name):
        from peft import LoraConfig, get_peft_model

        net = layouts.build(name)
        net.gradient_checkpointing_enable({"use_reentrant": False})
        return get_peft_model(net, LoraConfig(target_modules=["q_proj", "v_proj"]))

    def job():
        for directory, make in (("whole", layouts.build), ("adapters", with_adapters)):
            for parallelism, steps in ((first, 1), (first, 2), (first, 2), ("data", 2)):
                layouts.train("llama", parallelism, steps, directory, make)

    for end in run_ranks(2, job):
        assert end.code == 0, end.stderr
        assert "has changed" not in end.stderr and "The run had" not in end.stderr
