"""Gradient codecs across real ranks, against the exact gradients of plain PyTorch."""

import copy
import os
import time

import pytest
import torch
from torch import nn

import dtf
from tests.lab.codecs import SMALL_BUCKETS, Signs, assert_identical, codec_named, flat, loss_on, net, on_machines, owed
from tests.lab.commands import dtf as command
from tests.lab.commands import script
from tests.lab.models import metrics, points
from tests.lab.ranks import alone, on_ranks, run_ranks

#: How far one step's gradient may be from the exact one, as a share of its norm.
ERRORS = {"bf16": 0.005, "int8": 0.02, "int4": 0.3, "powersgd": 1.0, "signs": 1.5}
SHAPES = [(2, None), (3, None), (4, (0, 0, 1, 1)), (5, (0, 1, 0, 2, 0))]


def sums(machines):
    on_machines(machines)
    world, found = dtf.init(), {}
    for name in ERRORS:
        model, plain = dtf.DistributedModel(net(), SMALL_BUCKETS, codec_named(name)), net()
        sent, exact = [], []
        for step in range(4):
            x, y = points(step * 20 + 20)[-20:]
            loss_on(model, (x[world.rank :: world.size], y[world.rank :: world.size])).backward()
            for rank in range(world.size):
                (loss_on(plain, (x[rank :: world.size], y[rank :: world.size])) / world.size).backward()
            for module, gradients in ((model, sent), (plain, exact)):
                gradients.append(flat(p.grad for p in module.parameters()).cpu())
                module.zero_grad()
        found[name] = torch.stack(sent), torch.stack(exact), owed(model).cpu()
    return found


@pytest.mark.parametrize(("size", "machines"), SHAPES)
@pytest.mark.slow
def test_all_ranks_get_the_same_sum_and_what_it_lacks_is_owed(size, machines):
    ranks = on_ranks(size, sums, machines)
    for name, most in ERRORS.items():
        assert_identical([rank[name][0] for rank in ranks])
        sent, exact, _ = ranks[0][name]
        assert 1e-4 < (sent[0] - exact[0]).norm() / exact[0].norm() < most, name
        residuals = [rank[name][2] for rank in ranks]
        if name != "bf16":
            torch.testing.assert_close(sent.sum(0) + sum(residuals), exact.sum(0), rtol=0, atol=2e-6, msg=name)
            workers = (
                [machines.index(machine) == rank for rank, machine in enumerate(machines)]
                if machines
                else [True] * size
            )
            assert [bool(residual.any()) for residual in residuals] == workers


@pytest.mark.slow
def test_a_ranks_traffic_does_not_grow_with_the_ranks():
    def job(codec):
        model = dtf.DistributedModel(nn.Linear(1024, 240, bias=False).float(), gradient_compression=codec)
        with dtf.History(f"{codec}-{dtf.init().size}") as history:
            for step in range(2):
                model(torch.randn(2, 1024).float()).sum().backward()
                history.log(step, first=1)
                history.log(step, second=2)

    for size in (2, 3, 6):
        on_ranks(size, lambda: [job(codec) for codec in (None, "int8", "int4")])
        for codec, payload in ((None, 120 * 8192), ("int8", 120 * 2064), ("int4", 120 * 1056)):
            records = metrics(f"{codec}-{size}")
            assert [record["bytes_sent"] for record in records] == [2 * payload * (size - 1) // size] * 2
            assert all(record["wait_seconds"] > 0 for record in records)


@pytest.mark.slow
@pytest.mark.parametrize(("size", "machines"), SHAPES[:3])
def test_a_gradient_that_is_not_finite_reaches_all_and_is_then_gone(size, machines):
    def job():
        on_machines(machines)
        for name in [*ERRORS, "sparse"]:
            model = dtf.DistributedModel(net(), SMALL_BUCKETS, codec_named(name))
            optimizer = torch.optim.Adam(model.parameters())
            model.attach(optimizer)
            for poison, parameter in [(0, 0), (torch.inf, 2), (0, 0), (torch.nan, 1), (-torch.inf, 5), (0, 0), (0, 0)]:
                victim = list(model.parameters())[parameter].view(-1)[-1]
                poisoned = 1e30 * loss_on(model) + poison * victim
                (poisoned if poison and model.data_rank == size - 1 else loss_on(model)).backward()
                norm = model.clip_grad_norm_(1.0)
                assert bool(norm.isfinite()) == (poison == 0), name
                assert owed(model).abs().max() < 10, name
                if norm.isfinite():
                    optimizer.step()
                optimizer.zero_grad()
            assert flat(model.parameters()).isfinite().all()

    on_ranks(size, job)


def under_run(codec, parallelism=SMALL_BUCKETS, precision=None, steps=30, **options):
    torch.set_default_dtype(torch.float32)
    model = dtf.DistributedModel(net(), parallelism, codec_named(codec), precision)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.005, fused=True)
    for step in dtf.Run(points(), model, optimizer, steps=steps, batch_size=24, clip_norm=1.0, **options):
        for batch in step:
            step.backward(loss_on(model, batch))
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        return flat(model.state_dict().values()), loss_on(model).item()


@pytest.mark.long
def test_every_codec_trains_with_accumulation_and_mixed_precision():
    def job():
        return {
            (name, precision): under_run(name, precision=precision, micro_batch_size=3)
            for name, precision in [
                (None, None),
                *zip([*ERRORS, "sparse", "sparse"], ["fp16", "bf16"] * 4, strict=False),
            ]
        }

    ranks, before = on_ranks(3, job), alone(lambda: loss_on(net()).item())
    gain = before - ranks[0][None, None][1]
    for key, (_, loss) in ranks[0].items():
        assert_identical([rank[key][0] for rank in ranks])
        assert before - loss > (0.9 if key[0] in (None, "bf16", "int8", "int4") else 0.3) * gain > 0.05, key


@pytest.mark.parametrize("machines", [None, (0, 0, 1, 2)])
@pytest.mark.slow
def test_ranks_that_launch_late_hold_nobody_up(machines):
    """One rank has no micro-batch, and so begins its exchanges only after the others' backward pass has ended."""

    def job():
        on_machines(machines)
        tiny = dtf.Data(bucket_mb=0.0001)
        return [under_run(name, tiny, steps=4, micro_batch_size=8)[0] for name in ("int8", "powersgd", "sparse")]

    assert_identical(on_ranks(4, job, timeout_s=90))


def test_buckets_leave_while_the_backward_pass_runs():
    def job():
        model = dtf.DistributedModel(net(), SMALL_BUCKETS, "int8")
        meter, sent = dtf.metrics.traffic.Meter(), []
        model.module[0].register_full_backward_hook(lambda *_: sent.append(dict(entry[:2] for entry in meter.take())))
        for _ in range(3):
            meter.take()
            loss_on(model, (points()[:][0].requires_grad_(), points()[:][1])).backward()
        return ["bytes_sent" in metrics_sent for metrics_sent in sent]

    assert on_ranks(2, job) == [[False, True, True]] * 2


def test_residuals_follow_their_parameters_when_others_are_frozen():
    def job():
        model, plain, sent, exact = dtf.DistributedModel(net(), SMALL_BUCKETS, "int4"), net(), 0, 0
        for step in range(6):
            for module in (model, plain):
                module[0].requires_grad_(step % 3 != 1)
                module.zero_grad()
                loss_on(module).backward()
            sent, exact = sent + model[2].weight.grad, exact + plain[2].weight.grad
        left = model._grad_sync.reducer.memory.residuals["2.weight"][: sent.numel()].view_as(sent)
        torch.testing.assert_close(sent + dtf.all_reduce(left), exact, rtol=0, atol=1e-6)

    on_ranks(3, job)


def test_what_a_layer_owes_waits_until_it_is_used_again():
    def job():
        pair = [nn.ModuleList([net(), net()]) for _ in range(2)]
        model, totals = dtf.DistributedModel(pair[0], gradient_compression=dtf.PowerSGD(2)), [0, 0]
        for step in range(6):
            for number, nets in enumerate(pair):
                nets.zero_grad()
                sum(loss_on(model) for model in nets[: 2 if step % 4 == 0 else 1]).backward()
                totals[number] += flat(0 * p if p.grad is None else p.grad for p in nets.parameters())
        torch.testing.assert_close(totals[0] + dtf.all_reduce(owed(model)), totals[1], rtol=0, atol=1e-6)

    on_ranks(3, job)


@pytest.mark.parametrize("codec", [None, "int8"])
def test_a_second_model_can_join_while_the_first_is_sending(codec):
    """The ranks differ in speed, and in how many of the head's buckets they send early."""

    def job():
        rank = dtf.init().rank

        def loss(body, head, rank):
            hidden = body(points()[:][0])
            hidden.register_hook(lambda _: time.sleep(0.05 * rank)) if hidden.requires_grad else None
            return (head[0](hidden) + (head[1](hidden) if rank else 0)).square().mean()

        pairs = [(net()[:4], nn.ModuleList([nn.Linear(99, 99), nn.Linear(99, 99)])) for _ in range(2)]
        for module in pairs[0]:
            dtf.DistributedModel(module, SMALL_BUCKETS, codec)
        for step in range(3):
            for (body, head), ranks in zip(pairs, ([rank], range(3)), strict=True):
                body.requires_grad_(step == 2).zero_grad(), head.zero_grad()
                vars(body)["_dtf_grad_sync"].refresh() if "_dtf_grad_sync" in vars(body) else None
                (sum(loss(body, head, rank) for rank in ranks) / len(ranks)).backward()
        found, exact = (flat(p.grad for module in pair for p in module.parameters()) for pair in pairs)
        assert (found - exact).norm() < 0.02 * exact.norm()

    on_ranks(3, job, timeout_s=90)


def test_without_zero_grad_gradients_add_up_as_in_plain_pytorch():
    def job():
        model, plain = dtf.DistributedModel(net(), SMALL_BUCKETS, "int8"), net()
        for _ in range(5):
            loss_on(model, points(48)[model.data_rank :: 3]).backward()
            loss_on(plain, points(48)[:]).backward()
        found, exact = (flat(p.grad for p in module.parameters()) for module in (model, plain))
        torch.testing.assert_close(found + dtf.all_reduce(owed(model)), exact, rtol=0, atol=1e-6)

    on_ranks(3, job)


def test_a_machines_sum_does_not_overflow_a_narrow_type():
    def job():
        on_machines((0, 0, 1))
        model = dtf.DistributedModel(nn.ParameterList([torch.zeros(9).half()]), gradient_compression="int8")
        (model[0] * 40_000).sum().backward()
        return model[0].grad[0].item()

    assert on_ranks(3, job) == [pytest.approx(40_000, rel=0.01)] * 3


def test_a_copy_of_the_model_has_residuals_of_its_own():
    def job():
        model = dtf.DistributedModel(net(), gradient_compression="int8")
        twin = copy.deepcopy(model)
        loss_on(twin).backward()
        assert str(twin.gradient_compression) == "int8" and owed(twin).any() and not owed(model).any()

    on_ranks(2, job)


def test_narrow_and_complex_gradients_travel_whole_where_a_codec_would_not_shrink_them():
    def job():
        values = {"narrow": torch.ones(5000).bfloat16(), "complex": torch.ones(70, dtype=torch.complex64)}
        model = dtf.DistributedModel(nn.ParameterDict(values), gradient_compression="bf16")
        (1.001 * (model.data_rank + 1) * (model["narrow"].sum() + model["complex"].real.sum())).backward()
        return model["narrow"].grad[0].item(), model["complex"].grad[0].real.item()

    assert on_ranks(2, job) == [(1.5, pytest.approx(1.5015))] * 2


@pytest.mark.slow
def test_the_shortest_program():
    program = script("""
        import torch, dtf

        class Net(torch.nn.Linear):
            def forward(self, batch):
                return super().forward(batch).square().mean()

        dtf.init(backend="gloo", world_size=2)
        model = dtf.DistributedModel(Net(8, 2), parallelism="data", gradient_compression=True)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        plain = Net(8, 2)
        plain.load_state_dict(model.state_dict())
        batches = torch.randn(5, 2, 4, 8)

        for batch in batches[:, model.data_rank]:
            loss = model(batch)
            loss.backward()
            optimizer.step()

        optimizer = torch.optim.SGD(plain.parameters(), lr=0.01)
        for batch in batches:
            plain(batch).backward()
            optimizer.step()
        torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=1e-3)
    """)
    done = command("launch", "-n", 2, program)
    assert done.returncode == 0, done.stderr
    assert "Gradients travel" in done.stderr


def test_wrong_codecs():
    class Silent(dtf.Codec):
        pass

    class Floats(dtf.Codec):
        def encode(self, rows):
            return rows.half()

    class Short(dtf.Codec):
        def encode(self, rows):
            return rows.to(torch.uint8)

        def decode(self, records):
            return records[:, 1:].float()

    def job():
        for make, message in [
            (lambda: "topk", "must be True, 'bf16', 'int8', 'int4', 'powersgd', 'sparse' or a dtf.Codec"),
            (lambda: dtf.Int8, r"Call it: Int8\(\)"),
            (lambda: 8, "not 8"),
            (Silent, "has no encode method"),
            (Floats, r"gave float16 of shape \[3, 2048\]"),
            (Short, r"not float32 of shape \[3, 2047\]"),
            (lambda: dtf.Sparse(density=0), "density must be a number from 1/4096 to 0.25"),
            (lambda: dtf.Sparse(decay="0.9"), "decay must be"),
            (lambda: dtf.Sparse(scale=float("nan")), "scale must be"),
            (lambda: dtf.PowerSGD(rank=0), "rank"),
            (lambda: type("Mine", (dtf.Int8,), {"encode": None}), "Derive it from dtf.Codec"),
        ]:
            with pytest.raises(dtf.DtfError, match=message):
                dtf.DistributedModel(net(), gradient_compression=make())

    alone(job)


def test_a_users_codec_may_have_members_of_any_other_name():
    class Crowded(Signs):
        prepare = compress = add_up = all_reduce = original = _compress = None

    def job():
        codecs = Signs(), Crowded()
        plain, crowded = (dtf.DistributedModel(net(), gradient_compression=codec) for codec in codecs)
        assert crowded.gradient_compression is codecs[1]
        for model in plain, crowded:
            loss_on(model).backward()
        assert owed(crowded).any() and torch.equal(owed(crowded), owed(plain))

    on_ranks(2, job)


def test_ranks_with_different_codecs_are_told_so():
    def job():
        dtf.DistributedModel(net(), gradient_compression=dtf.PowerSGD(1 + int(os.environ["RANK"])))

    assert all("rank 1 is given PowerSGD(rank=2)" in end.error for end in run_ranks(2, job))
