import random
from collections import Counter
from itertools import pairwise

import datasets
import pytest
import torch

import dtf
from dtf.errors import UsageError


def documents_in(rows):
    """Each row's documents as (tokens, labels), without the padding."""
    for row in rows:
        starts = (row["position_ids"] == 0).nonzero().flatten()[1:]
        parts = zip(*(row[name].tensor_split(starts) for name in ("input_ids", "labels", "position_ids")), strict=True)
        for tokens, labels, positions in parts:
            assert positions.tolist() == list(range(len(tokens)))
            if tokens.any():
                yield tuple(tokens.tolist()), tuple(labels.tolist())
            else:
                assert (labels == -100).all()


def numbered(sizes):
    """Documents in which no token repeats, and none is 0."""
    tokens = iter(range(1, sum(sizes) + 1))
    return [[next(tokens) for _ in range(size)] for size in sizes]


@pytest.mark.parametrize("seed", range(20))
def test_every_token_but_a_documents_first_is_a_target_once_and_follows_its_own_predecessor(seed):
    draw = random.Random(seed)
    length = draw.randint(2, 40)
    documents = numbered([5, *(draw.randint(0, 2 * length) for _ in range(draw.randint(0, 60)))])
    rows = dtf.pack(documents, length)
    assert all(tensor.shape == (length,) for row in rows for tensor in row.values())
    found = list(documents_in(rows))
    assert all(labels == (-100, *tokens[1:]) for tokens, labels in found)
    pairs = Counter(pair for tokens, _ in found for pair in pairwise(tokens))
    assert pairs == Counter(pair for tokens in documents for pair in pairwise(tokens))
    assert {tuple(tokens) for tokens in documents if 2 <= len(tokens) <= length} <= {tokens for tokens, _ in found}
    assert rows.fill == sum(len(tokens) for tokens, _ in found) / (len(rows) * length)


def test_documents_of_mixed_length_fill_the_rows():
    draw = random.Random(0)
    sizes = [min(2 + int(draw.lognormvariate(5, 1)), 1024) for _ in range(500)]
    assert dtf.pack(numbered(sizes), 1024).fill > 0.99


def test_the_order_of_rows_never_changes():
    """A checkpoint stores only its place in this order."""
    rows = dtf.pack(numbered([2, 5, 3, 4, 2]), 8)
    assert [row["input_ids"].tolist() for row in rows] == [[3, 4, 5, 6, 7, 8, 9, 10], [11, 12, 13, 14, 1, 2, 15, 16]]


@pytest.mark.parametrize("form", [None, "numpy", "torch"])
def test_labels_are_kept_and_padding_is_not(form):
    columns = {"input_ids": [[9, 1, 2, 3], [4, 5]], "labels": [[9, 1, -100, 3], [4, 5]], "text": ["a", "b"]}
    data = datasets.Dataset.from_dict({**columns, "attention_mask": [[0, 1, 1, 1], [1, 1]]}).with_format(form)
    assert list(documents_in(dtf.pack(data, 6))) == [((1, 2, 3), (-100, -100, 3)), ((4, 5), (-100, 5))]


def test_a_long_document_is_never_cut_in_silence(capsys):
    documents = numbered([3, 7])
    assert sorted(tokens for tokens, _ in documents_in(dtf.pack(documents, 4)))[1:] == [(4, 5, 6, 7), (7, 8, 9, 10)]
    assert "1 of 2 documents are longer than a row of 4 tokens. Each is split" in capsys.readouterr().err
    assert len(list(documents_in(dtf.pack(documents, 4, too_long="truncate")))) == 2
    assert "The rest of each is left out" in capsys.readouterr().err
    with pytest.raises(UsageError, match="Document 1 has 7 tokens, and a row holds 4"):
        dtf.pack(documents, 4, too_long="error")


@pytest.mark.parametrize(
    ("document", "message"),
    [
        ("some text", "Document 1 is 'some text'.*Tokenize"),
        ({"text": "a"}, r"Document 1 has the keys \['text'\]"),
        ({"input_ids": torch.ones(1, 3).long()}, "without return_tensors"),
        ({"input_ids": [1, 2], "labels": 1}, "2 tokens, 1 labels"),
        ({"input_ids": [1, 2], "assistant_masks": [0, 1]}, "assistant_masks but no labels"),
    ],
)
def test_a_bad_document_is_named(document, message):
    with pytest.raises(UsageError, match=message):
        dtf.pack([[1, 2], document], 8)


def test_a_document_that_changes_its_length_is_an_error():
    documents = [[1, 2, 3]]
    rows = dtf.pack(documents, 8)
    documents[0].append(4)
    with pytest.raises(UsageError, match="had 3 tokens when it was packed, and has 4 now"):
        rows[0]


def test_a_piece_with_nothing_to_predict_takes_no_room():
    prompt_only = {"input_ids": [7, 8], "labels": [7, -100]}
    (row,) = dtf.pack([{"input_ids": [1, 2, 3, 4, 5], "labels": [-100] * 4 + [5]}, prompt_only], 3)
    assert (row["input_ids"].tolist(), row["labels"].tolist()) == ([3, 4, 5], [-100, -100, 5])
