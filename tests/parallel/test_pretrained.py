"""Real weights, from the Hugging Face hub."""

import inspect
import json

import pytest
import torch

import dtf
from tests.lab.pretrained import distilgpt2
from tests.lab.ranks import on_ranks


@pytest.fixture(scope="module")
def folder():
    return distilgpt2()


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
        transformers.AutoModelForCausalLM.from_pretrained(path)(data, labels=data).loss.item()
        for path in (folder, "tuned")
    ]
    assert [before, after] == pytest.approx(losses, abs=1e-4) and after < before - 0.5
