"""A loss that takes something from inside the blocks is one process's, or is refused in its first step."""

import ctypes

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import dtf
from dtf.parallel.split_checks import BlockNodes
from tests.lab.language import in_float64, language_model
from tests.lab.marks import long
from tests.lab.models import assert_same
from tests.lab.ranks import alone, on_ranks, run_ranks

KEPT = []


class Block(nn.Module):
    def __init__(self, keeps):
        super().__init__()
        self.router, self.mlp = nn.Linear(4, 2), nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4))
        self.keeps = keeps

    def forward(self, x):
        logits = self.router(x)
        if self.keeps == "loss" and self.training:
            KEPT.append(logits.square().mean())
        if self.keeps == "logits" and self.training:
            KEPT.append(logits)
        return x + self.mlp(x) * logits.softmax(-1)[..., :1]


class Net(nn.Module):
    def __init__(self, keeps):
        super().__init__()
        torch.manual_seed(1)
        self.blocks, self.head = nn.ModuleList(map(Block, keeps)), nn.Linear(4, 4)

    def forward(self, x):
        KEPT.clear()
        for block in self.blocks:
            x = block(x)
        return self.head(x)


def with_auxiliary_loss(model, output, x):
    return F.mse_loss(output, x) + sum(kept.square().mean() for kept in KEPT)


def with_penalty(model, output, x):
    return F.mse_loss(output, x) + torch.stack([p.square().sum() for p in model.parameters()]).sum().sqrt()


def train(keeps, parallelism, loss_of=with_auxiliary_loss, in_a_run=True):
    model = dtf.DistributedModel(Net(keeps), parallelism) if parallelism else Net(keeps)
    optimizer, x = torch.optim.SGD(model.parameters(), lr=0.1), torch.randn(4, 8, 4, generator=torch.Generator())
    if parallelism and in_a_run:
        for step in dtf.Run(x, model, optimizer, steps=1, batch_size=4, shuffle=False):
            step.forward_backward(lambda output, batch: loss_of(model, output, batch))
            optimizer.step()
    else:
        loss_of(model, model(x), x).backward()
        optimizer.step()
    return model.state_dict()


def refusal(*args):
    ends = run_ranks(2, train, *args)
    return next((end.error for end in ends if end.error and end.error.startswith("UsageError")), str(ends))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keeps", "parallelism"),
    [
        (["loss", "loss"], "context"),
        (["logits", "logits"], "pipeline"),
        (["logits", None], "pipeline"),
        *long((["loss", None], "pipeline")),
        *long((["loss", "loss"], "pipeline"), (["logits", "logits"], "context")),
        *long((["loss", "loss"], dtf.Tensor(plan={"blocks.*.router": "replicate"}, sequence=True))),
    ],
    ids=str,
)
def test_an_auxiliary_loss_in_a_global_is_refused(keeps, parallelism):
    assert "only this rank's blocks or positions" in refusal(keeps, parallelism)


def test_the_search_for_kept_losses_passes_over_a_tensor_that_the_collector_has_emptied():
    def job():
        emptied, tp_clear = torch.ones(1), 51
        signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_int)
        address = signature(("PyType_GetSlot", ctypes.pythonapi))(torch.Tensor, tp_clear)
        ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object)(address)(emptied)
        with pytest.raises(RuntimeError, match="undefined tensor"):
            _ = emptied.grad_fn
        BlockNodes().refuse_kept_losses([], [], is_before_last=True)

    alone(job)


def test_a_plain_loop_is_checked_too():
    assert "only this rank's blocks" in refusal(["logits", "logits"], "context", with_auxiliary_loss, False)


@pytest.mark.parametrize(
    "parallelism", [dtf.Tensor(plan={"blocks.*.router": "replicate"}), *long("sharded", "tensor")], ids=str
)
def test_it_is_right_where_every_rank_runs_whole_sequences_through_all_blocks(parallelism):
    keeps = ["logits", "logits"]
    assert_same(on_ranks(2, train, keeps, parallelism), alone(train, keeps, None))


@pytest.mark.parametrize("parallelism", ["pipeline", "tensor"])
@pytest.mark.slow
def test_a_penalty_on_a_part_of_the_weights_is_refused(parallelism):
    assert "weight_decay" in refusal([None, None], parallelism, with_penalty)


@pytest.mark.slow
def test_a_penalty_is_right_where_every_rank_has_all_weights():
    keeps = [None, None]
    assert_same(on_ranks(2, train, keeps, "context", with_penalty), alone(train, keeps, None, with_penalty))


class ReturningBlock(Block):
    def forward(self, x):
        return super().forward(x), self.router(x).square().mean()


class SummingNet(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(1)
        self.blocks = nn.ModuleList(ReturningBlock(None) for _ in range(4))

    def forward(self, x):
        total, target = 0, x
        for number, block in enumerate(self.blocks):
            x, penalty = block(x)
            penalty *= number + 1
            total = total + penalty
        return F.mse_loss(x, target) + total**2


def mixtral():
    return in_float64(language_model("mixtral", num_hidden_layers=4))


def with_its_own_loss(make, parallelism, loss_fn, data):
    """The weights after two steps of three micro-batches, and the loss then."""
    model = dtf.DistributedModel(make(), parallelism)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    run = dtf.Run(data, model, optimizer, steps=2, batch_size=6, micro_batch_size=2, shuffle=False)
    for step in run:
        step.forward_backward(loss_fn)
        optimizer.step()
        optimizer.zero_grad()
    return {**model.state_dict(), "loss": torch.tensor(run.evaluate(data, loss_fn))}


CHECKPOINTED = [dtf.Sharded(2, activation_checkpointing=True), dtf.Pipeline(2)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "parallelism", "ranks"),
    [
        *[(SummingNet, dtf.Pipeline(schedule="interleaved"), 2), (mixtral, "pipeline", 3)],
        *long((SummingNet, CHECKPOINTED, 4), (mixtral, CHECKPOINTED, 4)),
    ],
)
def test_what_blocks_return_for_an_auxiliary_loss_crosses_the_stages(make, parallelism, ranks):
    if make is mixtral:
        task = dtf.CausalLMLoss(), torch.randint(37, (6, 8), generator=torch.Generator())
    else:
        task = lambda loss, _: loss, torch.randn(6, 8, 4, generator=torch.Generator(), dtype=torch.float64)
    found, expected = (
        on_ranks(ranks, with_its_own_loss, make, parallelism, *task),
        alone(with_its_own_loss, make, "data", *task),
    )
    assert_same(found, expected, 1e-7 if make is mixtral else 1e-9)  # Its router computes in float32.
