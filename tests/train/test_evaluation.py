import pytest
import torch
import torch.nn.functional as F

from tests.data.test_stream import Points
from tests.lab.models import assert_same, mlp, noisy_net, points, train
from tests.lab.ranks import alone, on_ranks
from tests.train.test_equivalence import padded, set_up, token_loss


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize(("count", "micro"), [(1, None), (50, None), (50, 4), ("stream", 4)])
def test_each_sample_counts_once(size, count, micro):
    def scores(logits, batch):
        return {"loss": F.cross_entropy(logits, batch[1]), "accuracy": (logits.argmax(1) == batch[1]).double().mean()}

    def job():
        run, model, _ = set_up(noisy_net(), points(), steps=1, batch_size=16, micro_batch_size=micro)
        model.module[5].eval()
        dataset = Points() if count == "stream" else points(count)
        results = run.evaluate(dataset, scores), run.predict(dataset), run.predict(dataset, lambda _, b: b[1].tolist())
        assert model.training and model.module[1].training and not model.module[5].training
        return results

    def reference():
        batch = points(50 if count == "stream" else count)[:]
        logits = noisy_net().eval()(batch[0]).detach()
        return {name: value.item() for name, value in scores(logits, batch).items()}, logits, batch[1].tolist()

    expected = alone(reference)
    for means, logits, labels in on_ranks(size, job):
        assert means == pytest.approx(expected[0], abs=1e-12)
        torch.testing.assert_close(logits, expected[1], rtol=0, atol=1e-12)
        assert labels == expected[2]


def test_weights_give_the_mean_over_tokens():
    def job():
        run, model, _ = set_up(mlp(), padded(), steps=1, batch_size=6, micro_batch_size=2)
        whole = torch.utils.data.default_collate(padded())
        mean = run.evaluate(padded(), token_loss, inputs=lambda b: b["x"], weight=lambda b: b["mask"].sum())
        return mean, token_loss(model(whole["x"]), whole).item()

    for mean, expected in on_ranks(2, job):
        assert mean == pytest.approx(expected, abs=1e-12)


def test_predict_joins_fields_and_keeps_ragged_rows_in_order():
    def collate(rows):
        return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)

    def job():
        rows = [torch.full((length, 6), float(length)) for length in range(1, 8)]
        run, _, _ = set_up(mlp(), rows, steps=1, batch_size=4, collate_fn=collate)
        return run.predict(rows, lambda output, batch: {"pair": (output, batch[:, 0, 0]), "text": ["a"] * len(batch)})

    result = on_ranks(2, job)[1]
    assert [len(row) for row in result["pair"][0]] == [2, 2, 4, 4, 6, 6, 7]
    assert result["pair"][1].tolist() == list(range(1, 8))
    assert result["text"] == ["a"] * 7


def test_evaluating_does_not_change_the_training():
    def job(evaluates):
        run, model, optimizer = set_up(noisy_net(), points(48), steps=5, batch_size=16)
        draws = []

        def after_step(_):
            if evaluates:
                run.evaluate(points(9), lambda output, _: output.mean())
            draws.append(torch.rand(()))

        return {"model": train(run, model, optimizer, after_step), "draws": draws}

    assert_same(on_ranks(2, job, True), on_ranks(2, job, False)[0], tolerance=0)


def test_evaluating_the_training_set_leaves_its_epoch():
    class Epochs(list):
        def set_epoch(self, epoch):
            self[:] = [torch.full((6,), float(epoch))] * 4

    def job():
        dataset, seen = Epochs([None] * 4), []
        run, _, _ = set_up(mlp(), dataset, epochs=2, batch_size=2)
        for step in run:
            seen += [batch[0, 0].item() for batch in step]
            run.evaluate(dataset, lambda output, _: output.mean())
        return seen

    assert alone(job) == [0, 0, 1, 1]
