"""Expert parallelism, against one process of plain PyTorch."""

import copy
import functools
import math
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import dtf
from dtf.comm.mesh import Mesh
from dtf.metrics.values import average
from dtf.parallel.expert.load import ExpertLoad
from dtf.train import grad_accumulator
from tests.lab import layouts
from tests.lab.experts import EXPERTS, WIDTH, Mixture, build, transformers_model
from tests.lab.language import documents, plain_loss
from tests.lab.layouts import BATCH, MICRO, adam, collate, count, inputs_for, loss_of, texts
from tests.lab.marks import long
from tests.lab.models import assert_same, metrics
from tests.lab.ranks import alone, on_ranks, run_ranks

TWO, FOUR = {"expert": 2}, {"expert": 4}
COPIED, SHARDED, STAGED = {"data": 2, "expert": 2}, {"sharded": 2, "expert": 2}, {"pipeline": 2, "expert": 2}
HYBRID, SHARDED_STAGES = {"data": 2, **SHARDED}, {"pipeline": 2, **SHARDED}
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


def on(sizes, job, *args):
    return on_ranks(math.prod(sizes.values()), job, *args)


def recomputing(sizes):
    return {**sizes, "sharded": dtf.Sharded(sizes.get("sharded", 1), activation_checkpointing=True)}


@functools.cache
def reference(name):
    return alone(layouts.plainly, name, layouts.STEPS, build)


def assert_trained(results, name):
    assert_same([result["state"] for result in results], reference(name)["state"], 1e-9)
    assert results[0]["held_out"] == pytest.approx(reference(name)["held_out"], abs=1e-9)


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("index_add", TWO),
        slow("mixtral", SHARDED),
        *long(*((name, sizes) for name in ("qwen3_moe", "index_add", "list") for sizes in (FOUR, COPIED, SHARDED))),
        *long(*((name, sizes) for name in ("mixtral", "masks") for sizes in (STAGED, HYBRID, SHARDED_STAGES))),
        *long(("masks", SHARDED), ("mixtral", {"sharded": 3, "expert": 2})),
    ],
    ids=str,
)
def test_it_trains_as_one_process_does(name, sizes):
    """Ranks have unequal numbers of micro-batches and labels. AdamW would decay an unused expert that got zeros."""
    assert_trained(on(sizes, lambda: layouts.train(name, sizes, make=build)), name)
    assert [record["grad_norm"] for record in metrics("run")[:3]] == pytest.approx(reference(name)["norms"], abs=1e-9)


@pytest.mark.parametrize(
    ("name", "sizes"),
    [("masks", TWO), *long(("index_add", SHARDED), ("mixtral", SHARDED), ("list", SHARDED), ("qwen3_moe", STAGED))],
    ids=str,
)
def test_activation_checkpointing(name, sizes):
    assert_trained(on(sizes, lambda: layouts.train(name, recomputing(sizes), make=build)), name)


@pytest.mark.parametrize(("name", "sizes"), long(("mixtral", SHARDED), ("index_add", TWO), ("list", TWO)), ids=str)
def test_compiled(name, sizes):
    """On rows of one length, since each new shape is compiled again."""
    rows = torch.randint(layouts.WORDS, (4, 5), generator=torch.Generator().manual_seed(0))

    def job(is_plain):
        model = build(name)
        if not is_plain:
            model = dtf.DistributedModel(torch.compile(model, backend="aot_eager"), recomputing(sizes))
        optimizer = adam(model)
        for batch in [rows] * 2 if is_plain else model.shard([rows] * 2):
            loss_of(model(batch), {"targets": batch}).backward()
            optimizer.step()
            optimizer.zero_grad()
        return model.state_dict()

    assert_same(on(sizes, job, False), alone(job, True), 1e-9)


@pytest.mark.parametrize("sizes", long(TWO, SHARDED), ids=str)
def test_all_compiled_blocks_share_the_graphs_of_the_first(sizes):
    rows = torch.randint(layouts.WORDS, (4, 5), generator=torch.Generator().manual_seed(0))

    def job():
        graphs, after_each_block = [], []

        def backend(graph, _):
            graphs.append(graph.code)
            return graph.forward

        net = transformers_model("mixtral", num_hidden_layers=4)
        model = dtf.DistributedModel(torch.compile(net, backend=backend), recomputing(sizes))
        for block in net.model.layers:
            block.register_forward_hook(lambda *_: after_each_block.append(len(graphs)))
        model(next(iter(model.shard([rows])))).logits.sum().backward()
        assert after_each_block == after_each_block[:1] * 4
        assert sum("scaled_dot_product_attention" in code for code in graphs) == 1

    on(sizes, job)


@pytest.mark.parametrize(
    ("name", "sizes"),
    [("index_add", TWO), *long(("list", COPIED), ("masks", SHARDED), ("list", SHARDED_STAGES))],
    ids=str,
)
def test_a_weight_of_zero_on_the_device_drops_only_that_ranks_tokens(name, sizes):
    batch = collate(texts(6))
    batch["targets"][2:4] = -100

    def loss(output, batch):
        return F.cross_entropy(output.flatten(0, 1), batch["targets"].flatten(), reduction="sum") / count(batch)

    def nan_without_labels(output, batch):
        return loss(output, batch) + output.sum() * 0 / count(batch)

    def job(is_plain):
        grad_accumulator.stays_on_device = lambda _: True
        model = build(name) if is_plain else dtf.DistributedModel(build(name), sizes)
        optimizer = adam(model)
        if is_plain:
            loss(model(batch["tokens"]), batch).backward()
            optimizer.step()
            return model.state_dict()
        rows = [{key: batch[key][row] for key in batch} for row in range(6)]
        for step in dtf.Run(rows, model, optimizer, steps=1, batch_size=6, micro_batch_size=2, shuffle=False):
            step.forward_backward(nan_without_labels, inputs=inputs_for(name), weight=count)
            optimizer.step()
        return model.state_dict()

    assert_same(on(sizes, job, False), alone(job, True), 1e-9)


@pytest.mark.parametrize(
    ("name", "sizes", "trained"),
    [
        ("index_add", TWO, ""),
        *long(
            ("masks", COPIED, ""), ("mixtral", SHARDED, ""), ("masks", FOUR, "experts"), ("list", SHARDED, "experts")
        ),
    ],
    ids=str,
)
def test_a_plain_loop(name, sizes, trained):
    """The parts of a batch are unequal, the last leaves ranks without a sample, and gradients add up over two."""

    def job(is_plain):
        model = build(name)
        for key, parameter in model.named_parameters():
            parameter.requires_grad_(trained in key)
        batches = [collate(texts()[start:stop]) for start, stop in ((0, 7), (7, 12), (12, 15), (15, 16))]
        model = model if is_plain else dtf.DistributedModel(model, sizes)
        optimizer, norms = adam(model), {}
        for number, batch in enumerate(batches if is_plain else model.shard(batches)):
            loss_of(model(**inputs_for(name)(batch)), batch).backward()
            if number % 2:
                norms[number] = nn.utils.clip_grad_norm_(model.parameters(), 0.05)
                optimizer.step()
                optimizer.zero_grad()
        return {**model.state_dict(), **norms}

    assert_same(on(sizes, job, False), alone(job, True), 1e-9)


@pytest.mark.parametrize("style", ["index_add", "list"])
def test_a_rank_with_no_token(style):
    def job():
        torch.manual_seed(0)
        plain, tokens = Mixture(style), torch.randn(5, WIDTH)
        model = dtf.DistributedModel(copy.deepcopy(plain), "expert")
        own = tokens[: 5 * dtf.init().rank].requires_grad_()
        (2 * model(own).square().sum()).backward()
        plain(whole := tokens.clone().requires_grad_()).square().sum().backward()
        torch.testing.assert_close(own.grad, 2 * whole.grad[: len(own)])
        for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
            assert (ours.grad is None) == (theirs.grad is None)
            if ours.numel():
                torch.testing.assert_close(ours.grad, theirs.grad)
        return sum(parameter.numel() > 0 for parameter in model.experts.parameters())

    assert on_ranks(2, job) == [4 * EXPERTS // 2] * 2


def test_an_expert_list_computes_what_a_loop_does():
    looped, listed, tokens = build("index_add"), build("list"), collate(texts(3))["tokens"]
    torch.testing.assert_close(listed(tokens), looped(tokens))


@pytest.mark.parametrize(
    ("family", "sizes"), [slow("qwen3_moe", TWO), *long(("mixtral", SHARDED), ("mixtral", STAGED))], ids=str
)
def test_the_load_balancing_loss_and_the_load_are_those_of_the_same_micro_batches(family, sizes):
    """Transformers computes the router and that loss in float32, so the gradients agree to its precision."""
    rows = torch.randint(layouts.WORDS, (6, 5), generator=torch.Generator().manual_seed(0))

    def plainly():
        net, tokens = transformers_model(family), 0
        for batch in rows.split(MICRO):
            output = net(batch, labels=batch)
            (output.loss / 3).backward()
            chosen = torch.stack(output.router_logits).topk(net.config.num_experts_per_tok).indices
            tokens += F.one_hot(chosen, 4).sum((1, 2)).double()
        torch.optim.SGD(net.parameters(), 1.0).step()
        return net.state_dict(), tokens / tokens.mean(1, keepdim=True)

    def job():
        model = dtf.DistributedModel(transformers_model(family), recomputing(sizes))
        optimizer = torch.optim.SGD(model.parameters(), 1.0)
        settings = {"batch_size": 6, "micro_batch_size": MICRO, "shuffle": False, "directory": "run"}
        for step in dtf.Run(list(rows), model, optimizer, steps=1, **settings):
            step.forward_backward(dtf.CausalLMLoss())
            optimizer.step()
        return model.state_dict()

    state, load = alone(plainly)
    assert_same(on(sizes, job), state, 2e-6)
    record = metrics("run")[0]
    assert record["expert_load_max"] == pytest.approx(load.amax(1).mean().item()) and record["expert_load_max"] > 1
    assert record["expert_load_min"] == pytest.approx(load.amin(1).mean().item())


@pytest.mark.parametrize("sizes", [TWO, *long(STAGED)], ids=str)
def test_the_load_on_a_list_of_experts(sizes):
    def plainly():
        net, chosen = build("masks"), []
        for block in net.blocks:
            block.moe.router.register_forward_hook(lambda _, __, logits: chosen.append(logits.topk(2).indices))
        for start in range(0, BATCH, MICRO):
            net(collate(texts(BATCH)[start : start + MICRO])["tokens"])
        tokens = torch.stack([torch.cat(chosen[layer::2]).flatten().bincount(minlength=EXPERTS) for layer in (0, 1)])
        return tokens / tokens.double().mean(1, keepdim=True)

    load = alone(plainly)
    on(sizes, lambda: layouts.train("masks", sizes, steps=1, make=build))
    record = metrics("run")[0]
    assert record["expert_load_max"] == pytest.approx(load.amax(1).mean().item())
    assert record["experts_idle"] == pytest.approx((load == 0).double().mean().item()) and record["experts_idle"] > 0


def test_the_load_leaves_out_a_layer_without_tokens_and_allows_layers_of_different_sizes():
    def job():
        rank = dtf.init().rank
        load = ExpertLoad([2, 4, 4], Mesh(TWO).axis("expert"))
        with load.counting():
            load.add(0, 0, [1, 3])
            load.add(1, 2 * rank, [0, 4] if rank else [1, 3])
        return average(load.take_metrics()), average(load.take_metrics())

    (first, second), of_rank_1 = on_ranks(2, job)
    assert first == {"expert_load_max": (1.5 + 2) / 2, "expert_load_min": (0.5 + 0) / 2, "experts_idle": (0 + 0.25) / 2}
    assert second == dict.fromkeys(first) and of_rank_1 == ({}, {})


@pytest.mark.parametrize("sizes", long(TWO, SHARDED, STAGED), ids=str)
def test_packed_documents_and_the_chunked_loss(sizes):
    def job(is_plain):
        model = build("mixtral") if is_plain else dtf.DistributedModel(build("mixtral"), sizes)
        optimizer, rows = adam(model), dtf.pack(documents(12), 24)
        if is_plain:
            plain_loss(model, documents(12)).backward()
            optimizer.step()
            return model.state_dict()
        for step in dtf.Run(rows, model, optimizer, steps=1, batch_size=len(rows), micro_batch_size=1):
            step.forward_backward(dtf.CausalLMLoss(chunk_tokens=7))
            optimizer.step()
        return model.state_dict()

    assert_same(on(sizes, job, False), alone(job, True), 1e-9)


class Counter(nn.Module):
    """Generates by a loop of its own."""

    def __init__(self):
        super().__init__()
        self.net = build("masks")

    def generate(self, tokens, max_new_tokens, **_):
        for _ in range(max_new_tokens):
            tokens = torch.cat([tokens, self.net(tokens)[:, -1:].argmax(-1)], 1)
        return tokens


@pytest.mark.parametrize(
    ("name", "sizes"), [("own", TWO), *long(("own", HYBRID), ("mixtral", TWO), ("qwen3_moe", SHARDED))], ids=str
)
def test_each_rank_generates_its_own_length(name, sizes):
    def job():
        make, rank = Counter if name == "own" else functools.partial(build, name), dtf.init().rank
        prompt, options = (
            torch.arange(1, 3 + rank)[None],
            {"max_new_tokens": 1 + (3 * rank + 3) % 5, "do_sample": False},
        )
        model = dtf.DistributedModel(make(), sizes)
        assert model.generate(prompt, **options).tolist() == make().generate(prompt, **options).tolist()

    on(sizes, job)


@pytest.mark.parametrize(
    ("name", "order"),
    [
        slow("index_add", (TWO, {"data": 1}, TWO)),
        *long(("mixtral", (SHARDED, {"sharded": 3}, FOUR)), ("masks", ({"pipeline": 2}, SHARDED, COPIED))),
    ],
    ids=str,
)
def test_a_checkpoint_resumes_under_another_layout(name, order):
    for steps, sizes in enumerate(order, 1):
        results = on(sizes, functools.partial(layouts.train, name, sizes, steps, make=build))
    assert [record["step"] for record in metrics("run") if "loss" in record] == [0, 1, 2]
    assert_trained(results, name)


@pytest.mark.parametrize(("name", "sizes"), long(("mixtral", SHARDED), ("index_add", SHARDED), ("list", TWO)), ids=str)
def test_the_meta_device_loading_saving_and_a_moving_average(name, sizes):
    def job():
        plain = build(name)
        dtf.save(plain, "first")
        with torch.device("meta"):
            net = build(name)
        model = dtf.DistributedModel(net, sizes)
        dtf.load(model, "first")
        average = dtf.MovingAverage(model, 0.5)
        average.update()
        for parameter in model.parameters():
            parameter.detach().mul_(3)
        average.update()
        dtf.save(average, "second")
        dtf.load(loaded := build(name), "second")
        torch.testing.assert_close(loaded.state_dict(), {key: 2 * value for key, value in plain.state_dict().items()})

    on(sizes, job)


@pytest.mark.parametrize(
    ("name", "targets"), long(("mixtral", ["q_proj", "v_proj"]), ("index_add", r".*experts\.\d\.0")), ids=str
)
def test_lora(name, targets):
    def make(name):
        import peft

        return peft.get_peft_model(build(name), peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False))

    results = on(SHARDED, lambda: layouts.train(name, SHARDED, make=make))
    assert_same([result["state"] for result in results], alone(layouts.plainly, name, 3, make)["state"], 1e-9)


@pytest.mark.parametrize(("name", "sizes"), long(("index_add", TWO), ("masks", SHARDED), ("mixtral", SHARDED)), ids=str)
@pytest.mark.parametrize("kind", ["muon", "fused", "foreach", "rmsprop"])
def test_optimizers(name, sizes, kind):
    def job(sizes):
        layouts.adam = {
            "muon": lambda model: dtf.MuonAdamW(model, 0.01, adamw={"eps": 1e-4}),
            "fused": lambda model: torch.optim.AdamW(model.parameters(), 0.01, eps=1e-4, fused=True),
            "foreach": lambda model: torch.optim.AdamW(model.parameters(), 0.01, eps=1e-4, foreach=True),
            "rmsprop": lambda model: torch.optim.RMSprop(model.parameters(), eps=1e-4),
        }[kind]
        return layouts.train(name, sizes, make=build)["state"] if sizes else layouts.plainly(name, make=build)["state"]

    assert_same(on(sizes, job, sizes), alone(job, None), 1e-9)


def test_what_cannot_be_divided_is_refused():
    def changed(change):
        net = build("index_add")
        change(net.blocks[0].moe.experts)
        return net

    def job():
        cases = [
            (nn.Linear(2, 2), {}, 'no module called "experts"'),
            (changed(lambda experts: experts.pop(0)), {}, "cannot share the 7 experts"),
            (changed(lambda experts: experts[0].append(nn.BatchNorm1d(WIDTH))), {}, "cannot store a buffer"),
            (changed(lambda experts: experts[0].append(experts[1][0])), {}, "is tied"),
            (nn.ModuleDict({"experts": nn.Linear(2, 2)}), {}, "cannot divide experts, a Linear"),
            (build("list"), {"precision": "fp16"}, 'Use "bf16"'),
            (build("list"), {"gradient_compression": "int8"}, "does not go with expert"),
            (build("list"), {"quantize": "nf4"}, "works only under"),
        ]
        for net, options, message in cases:
            with pytest.raises(dtf.DtfError, match=message):
                dtf.DistributedModel(net, "expert", **options)
        named = nn.ModuleDict({"ffns": build("list").blocks[0].moe.experts})
        return dtf.DistributedModel(named, dtf.Expert(modules=["ffns"])).parallelism["expert"]

    assert on_ranks(2, job) == [2, 2]


@pytest.mark.parametrize("kind", ["tensor", "context"])
def test_it_does_not_combine_with(kind):
    from dtf.parallel.options import resolve

    with pytest.raises(dtf.DtfError, match="not with tensor or context"):
        resolve({"expert": 2, kind: 2}, 4)


def test_a_job_in_rounds_refuses_it():
    from dtf.wan.coordinator import WanCoordinator

    with pytest.raises(dtf.DtfError, match='"expert" parallelism cannot work over rounds'):
        WanCoordinator.local_parallelism(SimpleNamespace(_island=SimpleNamespace(size=2)), "expert")


def test_calls_that_cannot_be_right_are_refused():
    class Layer(Mixture):
        def forward(self, x, call):
            return call(self.experts[0], x)

    def job():
        model, x = dtf.DistributedModel(Layer("masks"), "expert"), torch.ones(2, WIDTH, requires_grad=True)
        cases = [
            (lambda: model(x, lambda expert, x: expert(x, x)), "one floating-point tensor"),
            (lambda: model(x, lambda expert, x: expert[0](x)), "Call a whole expert"),
            (lambda: model.experts[0](x), "Call a whole expert"),
            (lambda: sum(p.square().sum() for p in model.parameters()).backward(), "use weight_decay"),
            (lambda: torch.autograd.grad(model(x, nn.Module.__call__).sum(), x, create_graph=True), "create_graph"),
        ]
        for action, message in cases:
            with pytest.raises(dtf.DtfError, match=message):
                action()
        with pytest.raises(dtf.DtfError, match="Put the whole layer in the checkpoint"):
            model(x, lambda expert, x: checkpoint(lambda x: expert(x).sin(), x, use_reentrant=False)).sum().backward()

    on_ranks(2, job)


@pytest.mark.parametrize(
    ("style", "sizes", "skipped"),
    [("list", TWO, 1), *long(("list", TWO, 0), ("masks", TWO, 0), ("masks", TWO, 1), ("list", SHARDED, 0))],
    ids=str,
)
def test_a_rank_that_skips_a_layer_gets_an_error(style, sizes, skipped):
    def job():
        model = dtf.DistributedModel(build(style), sizes)
        if dtf.init().rank:
            blocks = [model.blocks[1 - skipped]]
            vars(model.module)["blocks"] = blocks
        model(collate(texts(2))["tokens"]).sum().backward()

    errors = [end.error or "" for end in run_ranks(math.prod(sizes.values()), job)]
    assert any("the same layers of experts" in error or "must run all such blocks" in error for error in errors), errors


@pytest.mark.long
def test_what_transformers_models_cannot_have_is_refused():
    def job():
        import peft

        config = peft.LoraConfig(target_modules=[], target_parameters=["mlp.experts.down_proj"])
        with pytest.raises(dtf.DtfError, match="Put the adapter on other layers"):
            dtf.DistributedModel(peft.get_peft_model(build("mixtral"), config), FOUR)
        model = dtf.DistributedModel(build("mixtral"), FOUR)
        with pytest.raises(dtf.DtfError, match="Adafactor needs whole matrices"):
            model.attach(torch.optim.Adafactor(model.parameters()))
        with pytest.raises(dtf.DtfError, match="cannot generate"):
            dtf.DistributedModel(build("mixtral"), STAGED).generate(torch.ones(1, 2, dtype=torch.long))

    on_ranks(4, job)


@pytest.mark.parametrize(("family", "sizes"), long(("gpt_oss", TWO), ("qwen2_moe", SHARDED)), ids=str)
def test_other_forms_of_stacked_experts(family, sizes):
    """The first has transposed matrices, biases and its own gate. The second has a shared expert beside the others."""
    rows = torch.randint(layouts.WORDS, (4, 5), generator=torch.Generator().manual_seed(0))

    def job(is_plain):
        settings = {"num_local_experts": 4, "num_experts_per_tok": 2, "output_router_logits": False}
        if family == "qwen2_moe":
            settings |= {"num_experts": 4, "moe_intermediate_size": 6, "shared_expert_intermediate_size": 6}
        model = transformers_model(family, **settings)
        for parameter in model.parameters():
            parameter.data += 0.1 * torch.randn_like(parameter)  # Biases begin as zeros.
        model = model if is_plain else dtf.DistributedModel(model, recomputing(sizes))
        for batch in [rows] if is_plain else model.shard([rows]):
            loss_of(model(batch), {"targets": batch}).backward()
        torch.optim.SGD(model.parameters(), 1.0).step()
        return model.state_dict()

    assert_same(on(sizes, job, False), alone(job, True), 2e-6)


@pytest.mark.slow
def test_an_expert_whose_result_does_not_depend_on_its_tokens():
    class Zero(nn.Module):
        def forward(self, x):
            return x.new_zeros(x.shape)

    class Layer(nn.Module):
        def __init__(self):
            super().__init__()
            torch.manual_seed(1)
            self.before, self.experts = nn.Linear(3, 3), dtf.ExpertList([nn.Linear(3, 3), Zero()])

        def forward(self, x):
            return self.experts(self.before(x), torch.arange(len(x))[:, None] % 2, torch.ones(len(x), 1))

    def job(is_plain):
        model = Layer() if is_plain else dtf.DistributedModel(Layer(), "expert")
        model(torch.arange(12.0).view(4, 3)).square().mean().backward()
        torch.optim.SGD(model.parameters(), lr=0.1).step()
        return model.state_dict()

    assert_same(on_ranks(2, job, False), alone(job, True), 1e-9)
