"""Tensor and context parallelism at real sizes, beside hand-written torch."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import dtf
from tests.lab.marks import long
from tests.standin_gpu.by_hand import llama_steps
from tests.standin_gpu.counts import count, steady_step
from tests.standin_gpu.jobs import llama
from tests.standin_gpu.solo import as_rank

pytestmark = pytest.mark.standin

MODELS = {
    "two blocks": partial(llama, num_hidden_layers=2),
    "small": partial(llama, num_hidden_layers=2, hidden_size=512, intermediate_size=1024, vocab_size=4096),
    "8B": llama,
    "70B": partial(llama, hidden_size=8192, intermediate_size=28_672, num_hidden_layers=80, num_attention_heads=64),
}


def own_loss(output, batch):
    return F.cross_entropy(output.logits.flatten(0, 1).float(), batch["input_ids"].flatten())


def dtf_steps(build, length, sizes, documents=1, whole_logits=False, **options):
    with torch.device("meta"):
        net = build()
    layout = {**sizes, "sharded": dtf.Sharded(sizes.get("sharded", 1), activation_checkpointing=True)}
    model = dtf.DistributedModel(net, layout, precision="bf16", **options)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    rows = dtf.pack([[1] * (length // documents)] * documents * model.data_size, length)
    for step in dtf.Run(rows, model, optimizer, steps=99, batch_size=model.data_size, clip_norm=1.0):
        yield
        if whole_logits:
            step.forward_backward(own_loss, inputs=lambda batch: batch["input_ids"])
        else:
            step.forward_backward(dtf.CausalLMLoss())
        optimizer.step()
        optimizer.zero_grad()


def first_and_steady(steps):
    next(steps)
    return count(lambda: next(steps)), steady_step(steps, warm_up=0)


@pytest.mark.parametrize(
    ("model", "length", "sizes"),
    [
        ("two blocks", 8192, {"tensor": 8}),
        ("two blocks", 32_768, {"sharded": 2, "context": 2, "tensor": 2}),
        *long(("8B", 8192, {"tensor": 8}), ("8B", 8192, {"sharded": 2, "tensor": 4})),
        *long(("8B", 131_072, {"sharded": 2, "context": 4})),
        *long(("8B", 32_768, {"sharded": 2, "context": 2, "tensor": 2})),
        *long(("70B", 8192, {"sharded": 64, "tensor": 8}), ("70B", 131_072, {"sharded": 8, "context": 8, "tensor": 8})),
    ],
    ids=str,
)
def test_it_costs_what_the_hand_written_form_does(model, length, sizes):
    build, ranks = MODELS[model], math.prod(sizes.values())
    first, ours = as_rank(1, ranks, lambda: first_and_steady(dtf_steps(build, length, sizes)))
    theirs = as_rank(1, ranks, lambda: steady_step(llama_steps(build, length, **sizes), warm_up=1))
    print(f"first: {first.peak_bytes}\ndtf: {ours}\nhand-written: {theirs}")  # The figures of docs/benchmarks.md.
    # Under context parallelism a rank keeps all token ids, and some positions and labels, which are 8 bytes each.
    indices = 2 * 8 * length if "context" in sizes else 0
    assert first.peak_bytes <= ours.peak_bytes <= theirs.peak_bytes + indices
    assert 0 < ours.bytes_sent <= 1.05 * theirs.bytes_sent
    assert ours.syncs == 1 and "transformers/masking_utils" in ours.sync_lines[0]


@pytest.mark.long
def test_a_scripts_own_loss_on_whole_logits_costs_what_the_hand_written_form_does():
    ours = as_rank(1, 8, lambda: steady_step(dtf_steps(llama, 8192, {"tensor": 8}, whole_logits=True), warm_up=2))
    theirs = as_rank(1, 8, lambda: steady_step(llama_steps(llama, 8192, tensor=8, whole_logits=True), warm_up=1))
    print(f"dtf: {ours}\nhand-written: {theirs}")
    # The last norm runs on the whole sequence, and keeps two copies of it in float32.
    assert ours.peak_bytes <= theirs.peak_bytes + 2 * 8192 * 4096 * 4
    assert 0 < ours.bytes_sent <= 1.05 * theirs.bytes_sent
    assert ours.syncs == 1 and "transformers/masking_utils" in ours.sync_lines[0]


def test_all_ranks_issue_the_same_collectives_in_the_same_order():
    def calls():
        steps = dtf_steps(MODELS["small"], 4096, {"sharded": 2, "context": 2, "tensor": 2}, documents=8)
        return [call[:4] for call in steady_step(steps, warm_up=1).collectives]

    first, last = as_rank(0, 8, calls), as_rank(7, 8, calls)
    assert first == last and len(first) > 100


@pytest.mark.long
def test_packed_documents_at_128k_tokens_need_no_more_memory_than_one():
    def step_with(documents):
        return as_rank(
            1, 8, lambda: steady_step(dtf_steps(MODELS["two blocks"], 131_072, {"context": 8}, documents), 1)
        )

    one, many = step_with(1), step_with(64)
    assert many.peak_bytes < 1.05 * one.peak_bytes and many.syncs == one.syncs, (one, many)


@pytest.mark.long
def test_inductor_compiles_a_block_with_its_collectives():
    sizes = {"sharded": 2, "context": 2, "tensor": 2}
    first, steady = as_rank(1, 8, lambda: first_and_steady(dtf_steps(MODELS["small"], 4096, sizes, compile=True)))
    assert (first.compiled_graphs, steady.compiled_graphs, steady.syncs) == (3, 0, 1), (
        first,
        steady,
    )  # Two are losses.
