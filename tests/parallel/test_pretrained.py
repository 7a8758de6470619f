"""Real weights, from the Hugging Face hub."""

import inspect
import json
import os
import subprocess
import sys

import pytest
import torch

import dtf
from tests.lab.ranks import on_ranks

_OUTSIDE = dict(os.environ)  # Tests themselves run with no way to the network.


@pytest.fixture(scope="module")
def folder():
    fetch = "from huggingface_hub import snapshot_download as get; "
    fetch += "print(get('distilbert/distilgpt2', allow_patterns=['model.safetensors', '*.json', 'merges.txt']))"
    done = subprocess.run([sys.executable, "-c", fetch], env=_OUTSIDE, capture_output=True, text=True)
    if done.returncode:
        pytest.skip(f"needs distilbert/distilgpt2: {done.stderr.splitlines()[-1]}")
    return done.stdout.strip()


@pytest.mark.long
@pytest.mark.parametrize("kind", ["sharded", "tensor", "pipeline", "context"])
def test_distilgpt2_is_fine_tuned_and_opens_in_transformers(folder, kind):
    import transformers

    tokens = transformers.AutoTokenizer.from_pretrained(folder)(inspect.getsource(json)[:1000])["input_ids"]
    data = torch.tensor(tokens[:128]).view(4, 32)

    def job():
        torch.set_default_dtype(torch.float32)
        with torch.device("meta"):
            module = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(folder))
        model = dtf.DistributedModel(module, kind)
        dtf.load(model, folder)
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
        run = dtf.Run(data, model, optimizer, steps=3, batch_size=4, clip_norm=1.0, keep=1)
        loss_of = {"inputs": lambda batch: {"input_ids": batch, "labels": batch}}
        before = run.evaluate(data, lambda output, _: output.loss, **loss_of)
        model.train()
        for step in run:
            step.forward_backward(lambda output, _: output.loss, **loss_of)
            optimizer.step()
            optimizer.zero_grad()
        dtf.save(model, "tuned")
        return before, run.evaluate(data, lambda output, _: output.loss, **loss_of)

    before, after = on_ranks(2, job)[0]
    losses = [
        transformers.AutoModelForCausalLM.from_pretrained(it)(data, labels=data).loss.item() for it in (folder, "tuned")
    ]
    assert [before, after] == pytest.approx(losses, abs=1e-4) and after < before - 0.5
