"""What the GPU tests run on every rank: python -m tests.gpu.job "CHECK [ARGUMENT ...]" ...

The name of each check that has passed is added to the file `passed`.
"""

import copy
import gc
import os
import signal
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

import torch
import torch.nn.functional as F

import dtf
from dtf.compress import kernels
from dtf.compress import reference as twins
from dtf.examples.transformer import GPT, SIZES
from dtf.wan.estimators import MicroBatchSizer
from tests.comm.test_collectives import check_collectives
from tests.compress import test_resume, test_sparse, test_sums
from tests.gpu.rehearsal import is_excused, stall_collectives
from tests.lab import codecs, language, layouts
from tests.lab.experts import build as build_experts
from tests.lab.models import in_order, metrics, mlp, noisy_net, plain_training, points, train
from tests.parallel import test_unused
from tests.train import test_causal_lm
from tests.train.test_equivalence import padded, set_up, token_loss

START = Path.cwd()


def collectives():
    check_collectives()
    assert dtf.init().backend == {"cuda": "nccl", "cpu": "gloo"}[dtf.init().device.type]


def equivalence():
    torch.set_default_dtype(torch.float64)
    batches = [torch.utils.data.default_collate(batch) for batch in in_order(padded(), 14, 2)]
    expected, losses = plain_training(mlp(), batches, lambda model, b: token_loss(model(b["x"]), b), clip_norm=0.3)
    options = {"epochs": 2, "batch_size": 14, "micro_batch_size": 2, "shuffle": False, "clip_norm": 0.3}
    run, model, optimizer = set_up(mlp(), padded(), directory="run", **options)
    for step in run:
        step.forward_backward(token_loss, inputs=lambda b: b["x"], weight=lambda b: b["mask"].sum())
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(model.state_dict(), expected, rtol=0, atol=1e-10, check_device=False)
    if dtf.init().rank == 0:
        torch.testing.assert_close([record["loss"] for record in metrics(run.directory)], losses, rtol=0, atol=1e-10)

    model = dtf.DistributedModel(mlp())
    state, _ = plain_training(model, model.shard(in_order(points(), 16)))
    expected, _ = plain_training(mlp(), in_order(points(), 16))
    torch.testing.assert_close(state, expected, rtol=0, atol=1e-10, check_device=False)


def dropout(directory, kill_at=None):
    torch.set_default_dtype(torch.float64)
    options = {"steps": 8, "batch_size": 16, "micro_batch_size": 4, "checkpoint_every": 3, "num_workers": 1}
    run, model, optimizer = set_up(noisy_net(), points(48), directory=START / directory, **options)

    def after_step(step):
        if str(step.number) == kill_at:
            run._manager.wait()
            os.kill(os.getpid(), signal.SIGKILL)

    train(run, model, optimizer, after_step)
    dtf.save(model, START / f"{directory}.safetensors")


@contextmanager
def host_must_not_wait(active):
    active = active and dtf.init().device.type == "cuda"
    if active:
        torch.cuda.set_sync_debug_mode("error")
    yield
    if active:
        torch.cuda.set_sync_debug_mode("default")


def tuned(precision, codec=None):
    model = dtf.DistributedModel(GPT(SIZES["tiny"]), "data", codec, precision, compile=dtf.init().device.type == "cuda")
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, fused=True)
    tokens = torch.arange(65).expand(64, 65)
    run = dtf.Run(
        torch.utils.data.TensorDataset(tokens[:, :-1], tokens[:, 1:]),
        model,
        optimizer,
        steps=12,
        batch_size=4,
        clip_norm=1.0,
        directory="run",
    )
    steps = iter(run)
    for number in range(12):
        with host_must_not_wait(number >= 3):
            step = next(steps)
            for x, y in step:
                step.backward(model(x, y), weight=(y >= 0).sum())
            optimizer.step()
            optimizer.zero_grad()
    assert not list(steps)
    dtf.barrier()
    losses = [record["loss"] for record in metrics(run.directory)]
    assert None not in losses and losses[-1] < 0.7 * losses[0], losses


def overflow():
    model = dtf.DistributedModel(mlp(), precision="fp16")
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    for step in dtf.Run(points(), model, optimizer, steps=3, batch_size=16, directory="run"):
        before = copy.deepcopy(model.state_dict())
        factor = 1e6 if (step.number, model.data_rank) == (1, 1) else 0.1
        for x, y in step:
            step.backward(factor * F.cross_entropy(model(x), y))
        optimizer.step()
        optimizer.zero_grad()
        assert torch.equal(before["0.weight"], model.state_dict()["0.weight"]) == (step.number == 1)


def parallelism_of(kinds):
    """Each of `kinds` is a name, or a name and an option, and gets two ranks, or by itself all."""
    options = {"interleaved": {"schedule": "interleaved"}, "sequence": {"sequence": True, "loss": True}}
    options["offload"] = {"offload": True, "activation_checkpointing": True}
    pairs = [kind.partition(":")[::2] for kind in kinds]
    return [getattr(dtf, name.title())(2 if kinds[1:] else None, **options.get(option, {})) for name, option in pairs]


def layout(*kinds):
    torch.set_default_dtype(torch.float64)
    parallelism, expected = parallelism_of(kinds), layouts.plainly("gpt")
    layouts.train("gpt", parallelism, 1)
    found = layouts.train("gpt", parallelism)
    torch.testing.assert_close(found["state"], dict(expected["state"]), rtol=0, atol=1e-9)
    assert abs(found["held_out"] - expected["held_out"]) < 1e-9


def packed(*kinds):
    """Packed documents with the chunked loss. Llama computes its rotary angles in float32, on the device."""
    torch.set_default_dtype(torch.float64)
    build = test_causal_lm.MODELS["llama"]
    found = test_causal_lm.trained_packed(build, parallelism_of(kinds))
    torch.testing.assert_close(found, test_causal_lm.trained_plainly(build), rtol=0, atol=1e-5, check_device=False)


def experts(name, *kinds):
    torch.set_default_dtype(torch.float64)
    found = layouts.train(name, parallelism_of(kinds), make=build_experts)
    torch.testing.assert_close(
        found["state"], dict(layouts.plainly(name, make=build_experts)["state"]), rtol=0, atol=1e-5
    )


def muon(*kinds):
    """Beside torch's own on the same device, since a GPU and a CPU round bf16 products differently."""
    torch.set_default_dtype(torch.float64)
    states = []
    for parallelism in ("data", parallelism_of(kinds)):
        model = dtf.DistributedModel(layouts.build("gpt", 2), parallelism)
        optimizer, batch = dtf.MuonAdamW(model, 0.02, adamw={"lr": 0.0}), layouts.collate(layouts.texts())
        layouts.loss_of(model(batch["tokens"]).cpu(), batch).backward()
        optimizer.step()
        states.append(dict(model.state_dict()))
    torch.testing.assert_close(*states, rtol=0, atol=1e-6, check_device=False)


def generation(*kinds):
    torch.set_default_dtype(torch.float64)
    prompt, options = torch.tensor([[3, 1, 4]]), {"max_new_tokens": 8, "do_sample": False}
    model = dtf.DistributedModel(language.language_model("llama"), parallelism_of(kinds))
    assert (
        model.generate(prompt, **options).tolist()
        == language.language_model("llama").generate(prompt, **options).tolist()
    )


def unused_layer():
    torch.set_default_dtype(torch.float64)
    for case in ("never", "late"):
        found, expected = test_unused.train(case, case), test_unused.plainly(case)
        torch.testing.assert_close(found["state"], expected, rtol=0, atol=1e-10, check_device=False)


def compiled_run(name, parallelism, **options):
    """In float32, with several micro-batches of one shape in a step: the weights are those of plain PyTorch."""
    inputs, rows = layouts.inputs_for(name), list(torch.arange(12 * 9).view(12, 9) * 7 % (layouts.WORDS - 1) + 1)
    batch = layouts.collate(rows)
    reference = layouts.build(name, layers=2)
    model = dtf.DistributedModel(torch.compile(copy.deepcopy(reference), **options), parallelism)
    optimizers = [torch.optim.SGD(net.parameters(), lr=0.1) for net in (model, reference)]
    settings = {"batch_size": 12, "micro_batch_size": 2, "collate_fn": layouts.collate, "directory": "run"}
    run, losses = dtf.Run(rows, model, optimizers[0], steps=5, **settings), []
    for step in run:
        step.forward_backward(layouts.loss_of, inputs=inputs, weight=layouts.count)
        loss = layouts.loss_of(reference(**inputs(batch)), batch)
        loss.backward()
        losses.append(loss.item())
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    held_out = run.evaluate(rows, layouts.loss_of, inputs=inputs, weight=layouts.count)
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), rtol=0, atol=1e-4, check_device=False)
    assert abs(held_out - layouts.loss_of(reference(**inputs(batch)), batch).item()) < 1e-4
    if dtf.init().rank == 0:
        torch.testing.assert_close([record["loss"] for record in metrics("run")], losses, rtol=0, atol=1e-4)


def cuda_graphs(parallelism):
    compiled_run("gpt", parallelism, mode="reduce-overhead")


def compiled_llama(*kinds):
    compiled_run("llama", parallelism_of(kinds) or dtf.Sharded(activation_checkpointing=True))


def capacity():
    """Micro-batches of a pool's job grow to what it is lent of a GPU."""
    if (device := dtf.init().device).type != "cuda":
        return
    os.environ["DTF_LENT_BYTES"] = str(3 << 30)  # Of which torch gets 2 GiB.
    sizer = MicroBatchSizer(device, 1, 0)
    for _ in range(6):
        sizer.begin(largest := max(map(len, sizer.cut(range(1000)))))
        torch.empty(largest * (2 << 30) // 100, dtype=torch.uint8, device=device)
        sizer.end()
    del os.environ["DTF_LENT_BYTES"]
    assert 50 < largest < 90, largest


def hang():
    """Rank 1 stops in a gradient hook, and rank 0 waits for it in a later one. A GPU runs both on autograd's thread."""

    def never_return(_):
        threading.Event().wait()

    model = dtf.DistributedModel(mlp(), dtf.Data(bucket_mb=0.0002))
    optimizer = torch.optim.AdamW(model.parameters())
    for step in dtf.Run(points(), model, optimizer, steps=9, batch_size=16, directory="run"):
        if step.number == 6:
            stall_collectives()
            if dtf.init().rank == 1:
                model[4].bias.register_hook(never_return)
            else:
                model[0].weight.register_hook(lambda _: dtf.barrier())
        step.forward_backward(lambda output, batch: F.cross_entropy(output, batch[1]))
        optimizer.step()
        optimizer.zero_grad()


def compressed(*machines):
    """Gradient codecs, with rank i on `machines[i]`."""
    torch.set_default_dtype(torch.float64)
    for name, (sent, exact, owed) in test_sums.sums(machines).items():
        codecs.assert_identical(dtf.all_gather(sent[None]))
        assert (sent[0] - exact[0]).norm() / exact[0].norm() < test_sums.ERRORS[name]
        if name != "bf16":
            torch.testing.assert_close(sent.sum(0) + dtf.all_reduce(owed), exact.sum(0), rtol=0, atol=2e-6)


def sparse():
    torch.set_default_dtype(torch.float64)
    expected = test_sparse.simulated("adamw", [[0, 1], [2]], 3, dtf.Sparse())
    found = test_sparse.trained("adamw", (0, 0, 1), dtf.Sparse(), "run")
    codecs.assert_identical(dtf.all_gather(found[None]))
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-9)


def compressed_layouts():
    """On four ranks: each run resumes to the bits of an unbroken one."""
    hybrid = {"data": 2, "sharded": 2}
    for number, (parallelism, codec) in enumerate([("sharded", "int8"), (hybrid, "int4"), (hybrid, "sparse")]):
        runs = [(f"{number}", 2), (f"{number}", 4), (f"{number} unbroken", 4)]
        codecs.assert_identical([test_resume.train(codec, *run, parallelism).state_dict() for run in runs][1:])


def run_check(name, *arguments):
    device = dtf.init(deterministic=name in ("dropout", "compressed_layouts")).device
    globals()[name](*arguments)
    if device.type == "cuda" and name in ("compressed", "sparse"):
        assert all(kernels.choose(codec, device) is not twins for codec in (dtf.Int8(), dtf.Sparse()))


if __name__ == "__main__":
    for check in sys.argv[1:]:
        (START / check).mkdir(exist_ok=True)
        os.chdir(START / check)
        try:
            run_check(*check.split())
        except AssertionError as error:
            if not is_excused(error):
                raise
        dtf.barrier()
        if dtf.init().rank == 0:
            with (START / "passed").open("a") as passed:
                print(check, file=passed)
        torch.set_default_dtype(torch.float32)
        torch.use_deterministic_algorithms(False)
        torch.compiler.reset()
        gc.collect()
