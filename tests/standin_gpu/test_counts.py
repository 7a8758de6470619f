"""A steady step of real-size models under dtf, beside hand-written torch."""

from functools import partial

import pytest
import torch

import dtf
from dtf.benchmarks import models
from dtf.comm import compat
from tests.lab.marks import long
from tests.parallel.test_double_backward import critic, with_gradient_penalty
from tests.standin_gpu import jobs
from tests.standin_gpu.counts import steady_step
from tests.standin_gpu.jobs import Job, llama, with_ddp, with_dtf, with_fsdp2
from tests.standin_gpu.solo import among_stages, as_rank

pytestmark = pytest.mark.standin

CHECKPOINTING = partial(dtf.Sharded, activation_checkpointing=True)


def step_of(rank, size, loop, *args):
    return as_rank(rank, size, lambda: steady_step(loop(*args)))


def assert_costs_no_more(ours, theirs):
    print(f"dtf: {ours}\nhand-written: {theirs}")  # The figures of docs/benchmarks.md.
    assert ours.peak_bytes <= theirs.peak_bytes
    assert 0 < ours.bytes_sent <= theirs.bytes_sent
    assert ours.launches <= 1.02 * theirs.launches


@pytest.mark.parametrize("micro_batches", [1, 4])
def test_gpt2_under_data(micro_batches):
    job = Job(models.gpt2, (16, 1024), micro_batches)
    ours = step_of(1, 8, with_dtf, job, "data")
    assert_costs_no_more(ours, step_of(1, 8, with_ddp, job))
    assert ours.syncs == 0, ours


def test_an_inferred_weight_stays_on_the_device():
    job = Job(models.gpt2, (16, 1024), 2)
    inferred, by_samples = (step_of(1, 8, with_dtf, job, "data", False, weight) for weight in (None, len))
    assert inferred.syncs == 0 and inferred.launches <= 1.02 * by_samples.launches, (inferred, by_samples)
    assert len(inferred.calls("all_reduce")) == len(by_samples.calls("all_reduce")) + 1


def test_a_gradient_penalty_and_a_checked_optimizer_run_on_shards():
    def loop():
        model = dtf.DistributedModel(critic(), "sharded")
        optimizer = torch.optim.RMSprop(model.parameters())
        for step in dtf.Run(torch.zeros(64, 8, 3), model, optimizer, steps=9, batch_size=64):
            yield
            for x in step:
                step.backward(with_gradient_penalty(model, x))
            optimizer.step()
            optimizer.zero_grad()

    counts = step_of(1, 8, loop)
    assert counts.syncs == 0 and len(counts.calls("reduce_scatter")) == 4, counts


@pytest.mark.parametrize(
    ("replicas", "rank", "size", "micro_batches", "has_own_loss"),
    [(1, 0, 8, 2, False), (64, 511, 512, 2, True), *long((1, 1, 8, 1, True), (2, 0, 16, 1, True))],
)
def test_llama_3_8b_under_sharded_and_data_x_sharded(replicas, rank, size, micro_batches, has_own_loss):
    job = Job(llama, (1, 8192), micro_batches, has_own_loss)
    ours = step_of(rank, size, with_dtf, job, [dtf.Data(replicas), CHECKPOINTING(8)])
    theirs = step_of(rank, size, with_fsdp2, job, replicas, True)
    assert_costs_no_more(ours, theirs)
    assert ours.syncs == micro_batches and all("transformers/masking_utils" in line for line in ours.sync_lines), ours
    large = [[call[:4] for call in counts.collectives if call.bytes > 1e6] for counts in (ours, theirs)]
    assert large[0] == large[1] and len(large[0]) > 90


def test_a_script_that_keeps_the_models_output_keeps_no_float32_logits():
    job = Job(partial(llama, num_hidden_layers=2), (1, 8192))
    kept, dropped = (step_of(1, 8, with_dtf, job, "sharded", inner_loop) for inner_loop in (True, False))
    assert kept.peak_bytes - dropped.peak_bytes <= 1.01 * 8192 * jobs.LLAMA_3_8B["vocab_size"] * 2


@pytest.mark.parametrize(("codec", "is_fsdps_own"), [(None, True), ("bf16", False)])
def test_only_a_codec_replaces_fsdps_reduce_scatter(codec, is_fsdps_own):
    def job():
        with torch.device("meta"):
            net = llama(num_hidden_layers=1)
        dtf.DistributedModel(net, "sharded", codec)
        return type(compat.fsdp_reduce_scatter(compat.fsdp_group(net))).__module__

    assert as_rank(0, 8, job).startswith("torch.") == is_fsdps_own


def test_berts_unused_pooler_leaves_the_buckets_overlapping():
    def loop():
        import transformers

        model = dtf.DistributedModel(transformers.BertModel(transformers.BertConfig()), precision="bf16")
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        for step in dtf.Run(torch.zeros(64, 128, dtype=torch.long), model, optimizer, steps=9, batch_size=64):
            yield
            step.forward_backward(lambda output, _: output.last_hidden_state.mean())
            optimizer.step()
            optimizer.zero_grad()

    starts = [call.after_launches for call in step_of(1, 8, loop).calls("all_reduce")]
    assert len(starts) == 14 and len(set(starts)) >= 13, starts  # Kernels of the backward pass lie between them.


@pytest.mark.parametrize(
    "other",
    [dtf.Data(2), dtf.Tensor(2), dtf.Tensor(2, sequence=True), dtf.Context(2), dtf.Pipeline(2)],
    ids=["data", "tensor", "sequence", "context", "pipeline"],
)
def test_activation_checkpointing_saves_memory_beside(other):
    sizes = {"num_hidden_layers": 8, "vocab_size": 1024, "hidden_size": 1024, "intermediate_size": 2048}
    job = Job(partial(llama, **sizes), (8, 2048))

    def loop(sharded):
        if isinstance(other, dtf.Pipeline):
            among_stages(2, (*job.shape, sizes["hidden_size"]), torch.bfloat16)
        return with_dtf(job, [other, sharded])

    plain, checkpointed = (step_of(7, 8, loop, sharded) for sharded in (dtf.Sharded(4), CHECKPOINTING(4)))
    assert checkpointed.peak_bytes < 0.6 * plain.peak_bytes, (plain, checkpointed)


@pytest.mark.parametrize("parallelism", ["data", "sharded"])
def test_checking_each_step_costs_one_wait_and_at_most_one_small_collective(parallelism):
    def loop(on_bad_step):
        model = dtf.DistributedModel(critic(), parallelism)
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        options = {"steps": 9, "batch_size": 64, "clip_norm": 1.0, "on_bad_step": on_bad_step}
        for step in dtf.Run(torch.zeros(64, 8, 3), model, optimizer, **options):
            yield
            step.forward_backward(lambda output, _: output.mean())
            optimizer.step()
            optimizer.zero_grad()

    default, checked = (step_of(0, 8, loop, on_bad_step) for on_bad_step in ("warn", "replay"))
    assert (default.syncs, checked.syncs) == (0, 1), (default, checked)
    assert checked.bytes_sent - default.bytes_sent == (4 if parallelism == "sharded" else 0)
