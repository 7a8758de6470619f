"""Inductor and Triton compile real kernels for the stand-in, and CUDA graphs are recorded and replayed on it."""

import re
from pathlib import Path

import pytest
import torch

from dtf.examples.transformer import GPT, Config
from tests.lab.commands import dtf
from tests.lab.models import metrics
from tests.standin_gpu.counts import count, steady_step
from tests.standin_gpu.jobs import Job, with_dtf
from tests.standin_gpu.solo import among_stages, as_rank

pytestmark = pytest.mark.standin

WORDS, SHAPE, BLOCKS = 50_304, (8, 256), 2
GRAPHS = {"mode": "reduce-overhead"}


def gpt():
    return GPT(Config(BLOCKS, 2, 64, SHAPE[1], WORDS))


def test_the_example_trains_on_real_text_saves_and_resumes():
    words = ["launch", "-n", 2, "--oversubscribe", "-m", "dtf.examples.gpt", "--directory", "run", "--steps"]
    first, second = dtf(*words, 6, timeout=500), dtf(*words, 9, timeout=500)
    for done in (first, second):
        assert done.returncode == 0 and "2 ranks on cuda, with nccl" in done.stderr, done.stderr
        assert "held-out loss" in done.stdout and "sample:" in done.stdout
    assert "of Python's standard library" in first.stderr and re.search("Resuming .* at step 6", second.stderr)
    assert [record["step"] for record in metrics("run")] == list(range(9))
    assert all(record["bytes_sent"] for record in metrics("run")) and Path("run/model.safetensors").exists()


def test_reduce_overhead_replays_each_micro_batch():
    """Torch raises if a loss or a gradient is read after the next replay has overwritten it."""
    counts = as_rank(0, 1, lambda: steady_step(with_dtf(Job(gpt, SHAPE, 3, compile=GRAPHS), "data")))
    assert (counts.cuda_graph_launches, counts.compiled_graphs, counts.syncs) == (2 * 3, 0, 0), counts


def test_a_sharded_model_compiles_its_loss_and_keeps_the_scripts_cuda_graphs():
    def job():
        steps = with_dtf(Job(gpt, SHAPE, 3, compile=GRAPHS), "sharded")
        next(steps)
        return count(lambda: next(steps)), steady_step(steps)

    first, steady = as_rank(0, 2, job)
    assert (first.compiled_graphs, steady.compiled_graphs, steady.syncs) == (2, 0, 0), (first, steady)
    assert steady.cuda_graph_launches == 2 * 3 * (BLOCKS + 1)
    # An eager cross-entropy keeps float32 log-probabilities, and two gradients of their size.
    assert first.peak_bytes < 8 * SHAPE[0] * SHAPE[1] * WORDS


def test_a_pipeline_goes_without_cuda_graphs():
    def job():
        among_stages(2, (*SHAPE, 64), torch.float32)
        return steady_step(with_dtf(Job(gpt, SHAPE, 3, compile=GRAPHS), "pipeline"))

    counts = as_rank(0, 2, job)
    assert (counts.cuda_graph_launches, counts.syncs, len(counts.calls("send"))) == (0, 0, 3), counts
