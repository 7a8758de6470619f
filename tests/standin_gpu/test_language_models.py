"""The memory of language models at their real sizes."""

from functools import partial

import pytest
import torch

import dtf
from tests.standin_gpu.counts import steady_step
from tests.standin_gpu.jobs import llama
from tests.standin_gpu.solo import as_rank

pytestmark = pytest.mark.standin

LLAMA_3_2_1B = partial(llama, hidden_size=2048, intermediate_size=8192, num_hidden_layers=16, tie_word_embeddings=True)


def own_loss(output, _):
    return output.loss


def packed_steps(build, parallelism, length, loss_fn, **options):
    with torch.device("meta"):
        net = build()
    model = dtf.DistributedModel(net, parallelism, precision="bf16", **options)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    rows = dtf.pack([[1] * length] * model.data_size, length)
    for step in dtf.Run(rows, model, optimizer, steps=99, batch_size=model.data_size, clip_norm=1.0):
        yield
        step.forward_backward(loss_fn)
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize("checkpointing", [False, True])
def test_the_chunked_loss_takes_30_percent_off_the_peak_under_sharded(checkpointing):
    def step_with(loss_fn):
        layout = dtf.Sharded(activation_checkpointing=checkpointing)
        return as_rank(1, 8, lambda: steady_step(packed_steps(LLAMA_3_2_1B, layout, 8192, loss_fn)))

    chunked, whole = step_with(dtf.CausalLMLoss()), step_with(own_loss)
    print(f"chunked: {chunked}\nwhole: {whole}")  # The figures of docs/benchmarks.md.
    assert chunked.peak_bytes < 0.7 * whole.peak_bytes
    assert chunked.bytes_sent <= whole.bytes_sent
    assert all("transformers/masking_utils" in line for line in chunked.sync_lines), chunked


@pytest.mark.long
def test_the_chunked_loss_is_compiled_once():
    small = partial(llama, hidden_size=256, intermediate_size=512, num_hidden_layers=2, vocab_size=4096)
    steps = partial(packed_steps, small, "sharded", 2500, dtf.CausalLMLoss(), compile=True)
    counts = as_rank(1, 8, lambda: steady_step(steps()))
    assert counts.compiled_graphs == 0 and counts.launches > 0, counts
