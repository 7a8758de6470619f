"""Errors that come before training, or at the first call, and say what would work."""

import copy

import pytest
import torch
from torch import nn

import dtf
from tests.lab import layouts
from tests.lab.models import mlp, points
from tests.lab.ranks import on_ranks


def refuses(message, call, *args, **kwargs):
    with pytest.raises(dtf.DtfError, match=message):
        call(*args, **kwargs)


def test_layouts_that_do_not_suit():
    def job():
        gpt, convolutions = layouts.build("gpt", 2), nn.Sequential(nn.Sequential(nn.Conv1d(3, 3, 3), nn.Linear(3, 3)))
        works = r'On 3 rank\(s\), these would work: "sharded", "data"\. Depending on .* these may: "context"\.'
        for module, parallelism, message in [
            (gpt, {"data": 2, "sharded": 2}, f"multiply to 4, but the job has 3 .*{works}"),
            (gpt, "tensor", f"blocks.0 has 4 heads, which do not divide among 3 ranks. {works}"),
            (gpt, "pipeline", f"3 stages needs as many blocks, but the model has 2. {works}"),
            (gpt, ["data", "sharded"], "Give data or sharded a size"),
            (gpt, {"tensor": 1.5}, "The size of tensor"),
            (gpt, dtf.Pipeline(cuts=["norm", "head"]), "some of blocks.0 to blocks.1"),
            (gpt, dtf.Tensor(plan={"blocks.*.qvk": "column"}), "fits no layer"),
            (convolutions, "tensor", 'cannot split 0.0, a Conv1d.*plan={"0.0": "replicate"}'),
            (nn.Sequential(*convolutions, *copy.deepcopy(convolutions)), "tensor", r'plan={"\*.0": "replicate"}'),
            (mlp(), "context", "list of attention blocks"),
        ]:
            refuses(message, dtf.DistributedModel, module, parallelism)
        refuses("rank 1 is .* as .sharded", dtf.DistributedModel, gpt, "sharded" if dtf.init().rank == 1 else "data")
        return dtf.DistributedModel(gpt, "sharded").parallelism  # None of those has changed the model.

    assert on_ranks(3, job)[0] == {"data": 1, "sharded": 3, "tensor": 1, "pipeline": 1, "context": 1, "expert": 1}


@pytest.mark.parametrize("kind", ["sharded", "tensor", "pipeline"])
def test_an_optimizer_from_before_wrapping_never_trains_nothing(kind):
    def job():
        optimizer = torch.optim.SGD((module := mlp()).parameters())
        model = dtf.DistributedModel(module, kind)
        refuses("built before", optimizer.step)
        refuses("built before", dtf.Run, points(), model, optimizer, steps=1, batch_size=4)
        refuses("cannot be copied", copy.deepcopy, model)
        refuses("split over the ranks already", dtf.DistributedModel, module, kind)
        if kind != "pipeline":
            refuses("whole matrices", torch.optim.Adafactor(model.parameters()).step)

    on_ranks(2, job)


def test_a_pipeline_shows_the_form_that_it_needs():
    def job():
        model = dtf.DistributedModel(mlp(), "pipeline")
        refuses("step.forward_backward", model, torch.ones(1, 6))
        for step in dtf.Run(points(), model, torch.optim.SGD(model.parameters()), steps=1, batch_size=4):
            refuses("step.forward_backward", list, step)

    on_ranks(2, job)


def test_ranks_that_split_a_model_need_one_batch():
    def job():
        model = dtf.DistributedModel(layouts.build("gpt2"), "tensor")
        refuses("model.data_rank", model, torch.tensor([[1, dtf.init().rank]]))
        refuses("dtf.save", model.save_pretrained, "folder")
        model = dtf.DistributedModel(layouts.build("gpt"), dtf.Tensor(sequence=True))
        refuses("Pad the sequences", model, torch.tensor([[1, 2, 3]]))

    on_ranks(2, job)


def test_a_block_that_mixes_positions_by_itself_cannot_take_a_split_sequence():
    class Summing(nn.Sequential):
        def forward(self, x):
            return x + self[0](x.cumsum(1))

    def job():
        blocks = [Summing(nn.Linear(4, 4)) for _ in range(2)]
        nn.init.zeros_(blocks[0][0].weight)
        model = dtf.DistributedModel(nn.Sequential(*blocks), "context")
        refuses("0 gives another result on a split sequence", model, torch.ones(1, 8, 4))

    on_ranks(2, job)


def test_what_would_see_only_a_part_of_a_sequence_or_of_a_weight():
    class Block(nn.Module):
        def __init__(self, shift=False, with_loss=False):
            super().__init__()
            self.up, self.down, self.shift, self.with_loss = nn.Linear(4, 8), nn.Linear(8, 4), shift, with_loss

        def forward(self, x):
            y = self.down(self.up(x.roll(int(self.shift), 1)))
            if self.with_loss == "stashed":
                self.penalty = y.square().mean()
                return y
            return (y, y.square().mean()) if self.with_loss else y

    class Prototypes(nn.Module):
        def __init__(self):
            super().__init__()
            self.block, self.table = Block(), nn.Linear(4, 6)

        def forward(self, x):
            return self.block(x) @ self.table.weight.t()

    def job():
        x, wrap = torch.ones(1, 8, 4), dtf.DistributedModel
        refuses("1 gives another result", wrap(nn.Sequential(Block(), Block(shift=True)), "context"), x)
        refuses("0 gives another result", wrap(nn.Sequential(Block(with_loss=True)), "context"), x)
        refuses("output_hidden_states", wrap(layouts.build("gpt2"), "context"), x[0].long(), output_hidden_states=True)
        refuses("looks like an auxiliary loss", wrap(nn.Sequential(Block(with_loss="stashed")), "context"), x)
        refuses("reads the weight of table", wrap(Prototypes(), "tensor")(x).sum().backward)

    on_ranks(2, job)
