import pytest
import torch

import dtf
from tests.lab.ranks import on_ranks, run_ranks


class Numbers(torch.utils.data.IterableDataset):
    def __init__(self, count):
        self.count = count

    def __iter__(self):
        return iter(torch.arange(float(self.count))[:, None])


def steps_of(kind, count=10, drop_last=True, stop_at=None):
    """This rank's samples in each step, and what `predict` saw."""
    data = Numbers(count) if kind == "stream" else torch.arange(float(count))[:, None]
    model, seen = torch.nn.Linear(1, 1), []
    optimizer = torch.optim.SGD(model.parameters())
    options = {"epochs": 2, "batch_size": 4, "shuffle": False, "drop_last": drop_last, "directory": "run"}
    for step in (run := dtf.Run(data, model, optimizer, **options)):
        for batch in step:
            step.backward(model(batch).mean())
            seen.append(batch.flatten().tolist())
        optimizer.step()
        optimizer.zero_grad()
        if step.number == stop_at:
            run.stop()
    assert run.steps in (None, 4)
    return seen, run.predict(data, lambda _, batch: batch.flatten()).tolist()


@pytest.mark.parametrize("kind", ["indexed", "stream"])
@pytest.mark.slow
def test_short_steps_are_left_out_across_a_resume_but_not_of_predictions(kind):
    (first, _), (second, _) = on_ranks(2, steps_of, kind, 10, True, 1)
    assert (first, second) == ([[0, 1], [4, 5]], [[2, 3], [6, 7]])
    assert "drop_last True (now False)" in run_ranks(1, steps_of, kind, 10, False)[0].error
    assert on_ranks(1, steps_of, kind) == [([[0, 1, 2, 3], [4, 5, 6, 7]], list(range(10)))]


@pytest.mark.parametrize(("kind", "error"), [("indexed", "leaves no step of 4"), ("stream", "no full batch")])
def test_data_that_fills_no_step_is_refused(kind, error):
    assert error in run_ranks(1, steps_of, kind, 3)[0].error
