"""step.loss and step.grad_norm, and predictions that generate."""

import math

import pytest
import torch

import dtf
from dtf.train import grad_accumulator
from tests.lab.language import language_model
from tests.lab.marks import long
from tests.lab.models import in_order, mlp, points
from tests.lab.ranks import alone, on_ranks, run_ranks
from tests.train.test_equivalence import padded, set_up, token_loss


@pytest.mark.parametrize(
    ("ranks", "layout", "clip_norm", "on_device"),
    [
        *[(3, "data", None, False), (2, "sharded", None, True)],
        *long(
            (2, "pipeline", math.inf, False),
            (1, "data", 0.2, True),
            (2, "sharded", 0.2, False),
            (2, "tensor", None, True),
        ),
        *long((4, {"data": 2, "pipeline": 2}, None, True)),
    ],
    ids=str,
)
@pytest.mark.slow
def test_the_values_are_those_of_plain_pytorch(ranks, layout, clip_norm, on_device):
    def job():
        if on_device:
            grad_accumulator.stays_on_device = lambda _: True
        model, seen = dtf.DistributedModel(mlp(), layout), []
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
        options = {"epochs": 1, "batch_size": 14, "micro_batch_size": 2, "shuffle": False, "clip_norm": clip_norm}
        for step in dtf.Run(padded(), model, optimizer, **options):
            step.forward_backward(token_loss, inputs=lambda b: b["x"], weight=lambda b: b["mask"].sum())
            optimizer.step()
            norm = step.grad_norm
            optimizer.zero_grad()
            assert step.grad_norm is norm
            seen.append(torch.stack([step.loss, norm]))
        return torch.stack(seen)

    def reference():
        net, seen = mlp(), []
        optimizer = torch.optim.AdamW(net.parameters(), lr=0.02)
        for batch in map(torch.utils.data.default_collate, in_order(padded(), 14)):
            (loss := token_loss(net(batch["x"]), batch)).backward()
            seen.append([loss.item(), torch.nn.utils.clip_grad_norm_(net.parameters(), clip_norm or math.inf).item()])
            optimizer.step()
            optimizer.zero_grad()
        return torch.tensor(seen)

    expected = alone(reference)
    for seen in on_ranks(ranks, job):
        torch.testing.assert_close(seen, expected, rtol=0, atol=1e-10)


def test_reading_too_early_too_late_or_on_one_rank_is_an_error_and_not_a_hang():
    def job():
        grad_accumulator.stays_on_device = lambda _: True
        run, _, optimizer = set_up(mlp(), points(), steps=3, batch_size=16)
        for step in run:
            with pytest.raises(dtf.DtfError, match="only after the step's inner loop"):
                print(step.loss)
            step.forward_backward(lambda output, _: output.mean())
            optimizer.zero_grad(set_to_none=step.number == 0)
            with pytest.raises(dtf.DtfError, match="changed or cleared"):
                print(step.grad_norm)
            if step.number == 1 and dtf.init().rank == 0:
                print(step.loss)

    for end in run_ranks(2, job):
        assert "out of step: rank 0 is in step.loss" in (end.error or ""), end.stderr


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["sharded", *long("data")])
def test_predict_generates_with_no_forward_pass_and_no_labels(layout):
    # Five prompts leave the second rank with none in the last batch. Each prompt has its own number of new tokens.
    prompts = [{"input_ids": torch.tensor([3 + count, 5, 7])} for count in range(5)]

    def answer(model, batch):
        count = int(batch["input_ids"][0, 0])
        return model.generate(**batch, max_new_tokens=count, min_new_tokens=count, do_sample=False)

    def job():
        model = dtf.DistributedModel(language_model("llama"), layout)
        run = dtf.Run(prompts, model, torch.optim.SGD(model.parameters()), steps=1, batch_size=2, micro_batch_size=1)
        logits = run.predict(prompts)["logits"]
        model.register_forward_pre_hook(lambda *_: pytest.fail("The model was called before generate."))
        return run.predict(prompts, lambda tokens, _: tokens.tolist(), forward=lambda b: answer(model, b)), logits

    def reference():
        net, batches = language_model("llama").eval(), [{"input_ids": row["input_ids"][None]} for row in prompts]
        logits = torch.cat([net(**batch).logits.detach() for batch in batches])
        return [answer(net, batch)[0].tolist() for batch in batches], logits

    expected = alone(reference)
    for tokens, logits in on_ranks(2, job):
        assert tokens == expected[0]
        torch.testing.assert_close(logits, expected[1], rtol=0, atol=1e-10)
