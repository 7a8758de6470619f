"""The memory and the messages of a contrastive step at a global batch of 65,536."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import dtf
from tests.standin_gpu.counts import steady_step
from tests.standin_gpu.solo import as_rank

pytestmark = pytest.mark.standin

PAIRS, WIDTH = 65536, 1024
FEATURE_BYTES = 2 * PAIRS * WIDTH * 4


def clip_loss(features, rows):
    images, texts = features
    return F.cross_entropy(images[rows] @ texts.T, rows) + F.cross_entropy(texts[rows] @ images.T, rows)


def steps():
    model = dtf.DistributedModel(nn.Linear(8, WIDTH), precision="bf16")
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    pairs = torch.utils.data.TensorDataset(*torch.zeros(2, PAIRS, 8))
    for step in dtf.Run(pairs, model, optimizer, steps=99, batch_size=PAIRS, micro_batch_size=256, clip_norm=1.0):
        yield
        step.contrastive_backward(lambda batch: (model(batch[0]), model(batch[1])), clip_loss)
        optimizer.step()
        optimizer.zero_grad()


def test_no_rank_holds_the_similarities_of_all_pairs():
    counts = as_rank(1, 8, lambda: steady_step(steps()))
    print(counts)  # The figures of docs/benchmarks.md.
    assert counts.peak_bytes < 5 * FEATURE_BYTES
    assert 2 * FEATURE_BYTES <= counts.bytes_sent < 2.01 * FEATURE_BYTES
    assert counts.syncs == 0, counts
