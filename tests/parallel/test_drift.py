"""Copies of a model stay equal, or the run stops and says why."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import dtf
from tests.lab.models import assert_same, in_order, mlp, plain_training, points, train
from tests.lab.ranks import alone, on_ranks, run_ranks


def in_a_run(make, parallelism="data", steps=3, data=points, after_step=None):
    model = dtf.DistributedModel(make(), parallelism)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
    run = dtf.Run(data(), model, optimizer, steps=steps, batch_size=10, shuffle=False, directory="run")
    return train(run, model, optimizer, after_step and (lambda step: after_step(step, model)))


class Centring(nn.Linear):
    """Moves its own bias, or a buffer, by the samples that it sees."""

    def __init__(self, target):
        super().__init__(6, 3)
        self.register_buffer("centre", torch.zeros(3))
        self.target = target

    def forward(self, x):
        y = super().forward(x) - self.centre
        getattr(self, self.target).data -= 0.1 * y.detach().mean(0)
        return y


@pytest.mark.parametrize(
    ("target", "parallelism", "message"),
    [
        ("bias", "data", "0.bias differs between the ranks' copies"),
        ("bias", "sharded", "changes 0.bias in its forward pass"),
        ("centre", "data", "changes the buffer 0.centre"),
    ],
)
def test_a_layer_that_changes_itself_is_refused_in_the_first_step(target, parallelism, message):
    ends = run_ranks(2, in_a_run, lambda: nn.Sequential(Centring(target)), parallelism, 1)
    assert all(message in end.error for end in ends)


def test_rank_0s_buffers_can_be_asked_for():
    states = on_ranks(2, in_a_run, lambda: Centring("centre"), dtf.Data(broadcast_buffers=True))
    assert_same(states, states[0])


def test_spectral_norm_is_no_drift():
    def make():
        torch.manual_seed(1)
        return nn.Sequential(nn.utils.parametrizations.spectral_norm(nn.Linear(6, 3)))

    expected = alone(lambda: plain_training(make(), in_order(points(), 10)[:3])[0])
    assert_same(on_ranks(2, in_a_run, make), expected)


def test_a_later_drift_is_never_saved():
    def nudge(step, model):
        if step.number == 3:
            model[0].weight.data += 0.01 * dtf.init().rank

    assert all("0.weight differs" in end.error for end in run_ranks(2, in_a_run, mlp, "data", 6, points, nudge))
    assert dtf.Checkpointer(mlp(), directory="run").resume() == 0


def test_rows_that_max_norm_shrinks_are_shrunk_on_every_rank():
    def make():
        torch.manual_seed(1)
        return nn.Sequential(nn.Embedding(40, 5, max_norm=1.0), nn.Linear(5, 3))

    def words():
        return torch.utils.data.TensorDataset(torch.arange(30) * 7 % 23, torch.arange(30) % 3)

    expected = alone(lambda: plain_training(make(), in_order(words(), 10))[0])
    assert_same(on_ranks(3, in_a_run, make, "data", 3, words), expected)
    assert 'would work: "data".' in run_ranks(2, in_a_run, make, "sharded", 3, words)[0].error


@pytest.mark.parametrize("parallelism", ["sharded", dtf.Sharded(reshard_after_forward=False)], ids=["plain", "kept"])
def test_a_sharded_teacher_follows_the_changes_to_its_shards(parallelism):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks, self.head = mlp(), nn.Linear(3, 3)

        def forward(self, x):
            return self.head(self.blocks(x))

    def distil(wrap):
        student, teachers = wrap(Net()), [wrap(Net().requires_grad_(False)), wrap(Net())]
        optimizer = torch.optim.SGD(student.parameters(), lr=0.5)
        for x, y in in_order(points(30), 10):
            output = student(x)
            (F.cross_entropy(output, y) + sum(F.mse_loss(output, net(x).detach()) for net in teachers)).backward()
            optimizer.step()
            optimizer.zero_grad()
            for teacher in teachers:
                for slow, fast in zip(teacher.parameters(), student.parameters(), strict=True):
                    slow.data.lerp_(fast.data, 0.5)
        return student.state_dict()

    states = on_ranks(2, distil, lambda net: dtf.DistributedModel(net, parallelism))
    assert_same(states, alone(distil, lambda net: net))


def test_a_plain_loops_drift_is_noticed_when_the_model_is_saved():
    def job():
        model = dtf.DistributedModel(mlp())
        model[0].weight.data += dtf.init().rank
        dtf.save(model, "model.safetensors")

    assert all("0.weight differs" in end.error for end in run_ranks(2, job))
