"""What FSDP alone gets wrong, or hangs on."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import dtf
from tests.lab import layouts
from tests.lab.marks import long
from tests.lab.models import assert_same, in_order, mlp, noisy_net, plain_training, points, train
from tests.lab.ranks import alone, on_ranks, run_ranks


def fit(model, parallelism, batch_size=12, **options):
    model = dtf.DistributedModel(model, parallelism)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
    run = dtf.Run(points(), model, optimizer, epochs=1, batch_size=batch_size, shuffle=False, **options)
    return dict(train(run, model, optimizer))


def test_a_bare_linear_with_fewer_rows_than_ranks():
    def make():
        torch.manual_seed(1)
        return nn.Linear(6, 3)

    expected = alone(lambda: dict(plain_training(make(), in_order(points(), 12))[0]))
    assert_same(on_ranks(4, lambda: fit(make(), "sharded")), expected)


@pytest.mark.slow
def test_dropout_and_batch_norm_do_not_see_the_filler():
    expected = alone(lambda: fit(noisy_net(), "data", 16, micro_batch_size=4, directory="one"))
    assert_same(on_ranks(3, lambda: fit(noisy_net(), "sharded", 16, micro_batch_size=4, directory="three")), expected)


def test_a_script_may_change_a_batch_that_filler_repeats():
    def job(parallelism):
        torch.manual_seed(0)
        model = dtf.DistributedModel(nn.Linear(6, 3), parallelism)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        data = [{"input": torch.randn(6), "labels": torch.tensor(number + 1)} for number in range(3)]
        for step in dtf.Run(data, model, optimizer, steps=2, batch_size=3, micro_batch_size=1, directory=parallelism):
            for batch in step:
                labels = batch.pop("labels").sub_(1)
                step.backward(nn.functional.cross_entropy(model(**batch), labels))
            optimizer.step()
            optimizer.zero_grad()
        return model.state_dict()

    assert_same(on_ranks(2, job, "sharded"), alone(job, "data"))


class Choosy(nn.Module):
    """Each sample's label decides which blocks it goes through. Two layers are never used."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(1)
        self.blocks = nn.ModuleList(nn.Linear(6, 6) for _ in range(4))
        self.head, self.sometimes, self.never = nn.Linear(6, 3), nn.Linear(6, 3), nn.Linear(6, 3)

    def forward(self, x, y):
        for number, block in enumerate(self.blocks[:3]):
            x = x if number == y else block(x).tanh()
        return self.head(x) + (self.sometimes(x) if y == 2 else 0)


@pytest.mark.slow
@pytest.mark.parametrize(("parallelism", "ranks", "workers"), [("sharded", 3, 0), ({"data": 2, "sharded": 2}, 4, 1)])
def test_layers_and_blocks_that_some_ranks_or_steps_skip(parallelism, ranks, workers):
    def loss_of(model, batch):
        return torch.stack([F.cross_entropy(model(x[None], y), y[None]) for x, y in zip(*batch, strict=True)]).mean()

    def job():
        model = dtf.DistributedModel(Choosy(), parallelism)
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
        options = {"batch_size": 5, "micro_batch_size": 1, "shuffle": False, "num_workers": workers}
        for step in dtf.Run(points(22), model, optimizer, epochs=1, **options):
            for batch in step:
                step.backward(loss_of(model, batch))
            optimizer.step()
            optimizer.zero_grad()
        return model.state_dict()

    expected = alone(lambda: dict(plain_training(Choosy(), in_order(points(22), 5), loss_of)[0]))
    assert_same(on_ranks(ranks, job), expected)


def test_blocks_in_another_order_on_one_rank_are_an_error():
    class Crossed(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Sequential(nn.Linear(6, 6)), nn.Sequential(nn.Linear(6, 6))

        def forward(self, x):
            return self.first(self.second(x)) if dtf.init().rank else self.second(self.first(x))

    assert "Sharded(blocks=" in run_ranks(2, lambda: fit(Crossed(), "sharded"))[0].error
    on_ranks(2, lambda: fit(Crossed(), dtf.Sharded(blocks=[])))


def test_an_activation_in_place_after_a_block():
    def make():
        torch.manual_seed(1)
        layers = [nn.Linear(3, 4), nn.ReLU(inplace=True), nn.Linear(4, 4), nn.ReLU(inplace=True), nn.Flatten()]
        return nn.Sequential(nn.Unflatten(1, (2, 3)), *layers, nn.Linear(8, 3))

    expected = alone(lambda: dict(plain_training(make(), in_order(points(), 12))[0]))
    assert_same(on_ranks(2, lambda: fit(make(), "sharded")), expected)


@pytest.mark.parametrize(("parallelism", "ranks"), [("sharded", 3), ({"sharded": 2, "tensor": 2}, 4), ("tensor", 2)])
@pytest.mark.slow
def test_a_plain_loop_with_accumulation_clipping_and_a_look_before_the_step(parallelism, ranks):
    def job():
        model = dtf.DistributedModel(mlp(), parallelism)
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
        for x, y in model.shard(DataLoader(points(), 12)):
            with model.no_sync():
                (F.cross_entropy(model(x), y) / 4).backward()
            (F.cross_entropy(model(x), y) * 3 / 4).backward()
            model(x)  # This leaves FSDP's root gathered, and so stale after the step.
            model.clip_grad_norm_(0.1)
            optimizer.step()
            model.zero_grad()
        return model.state_dict()

    expected = alone(lambda: dict(plain_training(mlp(), in_order(points(), 12), clip_norm=0.1)[0]))
    assert_same(on_ranks(ranks, job), expected)


@pytest.mark.parametrize("parallelism", ["sharded", "pipeline"])
def test_a_weight_of_zero_wipes_out_a_nan(parallelism):
    def job():
        model = dtf.DistributedModel(mlp(), parallelism)
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
        data = points(12)
        data.tensors[0][8:] = torch.nan
        for step in dtf.Run(data, model, optimizer, steps=1, batch_size=12, micro_batch_size=4, shuffle=False):
            step.forward_backward(
                lambda out, batch: F.cross_entropy(out, batch[1]), weight=lambda batch: batch[0].isfinite().sum()
            )
            optimizer.step()
        return model.state_dict()

    assert_same(on_ranks(2, job), alone(lambda: dict(plain_training(mlp(), [points(12)[:8]])[0])))


def with_lora(name):
    import peft

    config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM", init_lora_weights=False)
    return peft.get_peft_model(layouts.build(name), config).double()


@pytest.mark.slow
@pytest.mark.parametrize(
    "parallelism", [*long("data"), dtf.Sharded(activation_checkpointing=True)], ids=["data", "sharded"]
)
def test_lora(parallelism):
    expected = alone(lambda: layouts.plainly("llama-64", make=with_lora))
    results = on_ranks(2, lambda: layouts.train("llama-64", parallelism, make=with_lora))
    assert_same([dict(result["state"]) for result in results], dict(expected["state"]), 1e-9)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "parallelism"),
    [
        *((name, "sharded") for name in ("gpt", "gpt2", "lora")),
        ("lora", "data"),
        ("gpt2", "tensor"),
        ("gpt2", "context"),
    ],
)
def test_ranks_generate_texts_of_different_lengths_and_train_on(name, parallelism):
    def generate(model, number):
        if name == "gpt":
            return list(model.generate(bytes([1, 2]), 5 * number, temperature=1e-9))
        return model.generate(
            input_ids=torch.tensor([[3, 4, 5, 6, 7 + number]]), max_new_tokens=2 + 4 * number
        ).tolist()

    def job():
        plain = with_lora("llama-64") if name == "lora" else layouts.build(name)
        model = dtf.DistributedModel(copy.deepcopy(plain), parallelism)
        found = [generate(model.eval(), model.data_rank)]
        output = model.train()(torch.tensor([[1, 2, 3, 4]]))
        getattr(output, "logits", output).sum().backward()
        found.append(generate(model.eval(), model.data_rank))
        return found == [generate(plain.eval(), model.data_rank)] * 2

    assert on_ranks(2, job) == [True, True]


def test_generating_on_one_rank_alone_is_an_error():
    def job():
        model = dtf.DistributedModel(layouts.build("gpt"), "sharded")
        if dtf.init().rank == 0:
            model.generate(b"\1", 2)
        dtf.barrier()

    assert "rank 0 is in model.generate" in run_ranks(2, job)[0].error
