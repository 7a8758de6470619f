"""Packing: whole documents, end to end, in rows of one length."""

import bisect
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from logging import Logger
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import Dataset

from dtf.comm.batches import IGNORED
from dtf.data.sources import is_indexed
from dtf.data.stream.shards import corpora_of, stream_of
from dtf.errors import UsageError, require_int
from dtf.log import get_logger

TooLong = Literal["split", "truncate", "error"]
Row = dict[str, torch.Tensor]
#: Other tools use these to choose the tokens to train on. To drop them would train on all.
_LOSS_MASKS = ("assistant_masks", "completion_mask", "loss_mask")


class Document(NamedTuple):
    """A document's tokens, and its unshifted labels."""

    tokens: NDArray[np.int64]
    labels: NDArray[np.int64]


def pack(dataset: Any, length: int, *, too_long: TooLong = "split") -> Any:
    """Rows of `length` tokens, each filled with whole documents, with `input_ids`, `labels` and `position_ids`.

    A document is a sequence of token ids, or a dict with `input_ids` and perhaps `labels`. It attends only to itself.
    One that is longer than a row is split over several, truncated, or an error, as `too_long` says.
    An iterable data set gives a `Stream`, which is packed as it is read.
    """
    require_int("length", length, 2)
    if too_long not in get_args(TooLong):
        raise UsageError(f'too_long must be "split", "truncate" or "error", not {too_long!r}.')
    if is_indexed(dataset):
        return PackedDataset(dataset, length, too_long)
    corpora = corpora_of(dataset)
    if any(corpus.packer for corpus in corpora):
        raise UsageError("This stream is packed already.")
    return stream_of([replace(corpus, packer=StreamPacker(length, too_long)) for corpus in corpora])


class PackedDataset(Dataset[Row]):
    """A map-style data set of packed rows. It keeps only each document's place, and reads the documents as needed."""

    def __init__(self, documents: Any, length: int, too_long: TooLong) -> None:
        self._documents, self._length = documents, length
        self._sizes, pieces = np.zeros(len(documents), np.int64), list[tuple[int, int, int]]()
        for index in range(len(documents)):
            labels = read(documents[index], index).labels
            self._sizes[index] = len(labels)
            pieces += [(index, span.start, span.stop) for span in cut(labels, length, too_long, index)]
        if not pieces:
            raise UsageError(
                "There is nothing to pack: no document has two tokens or more, with a label after the first."
            )
        rows = best_fit([stop - start for _, start, stop in pieces], length)
        # Arrays, since each loader worker would end up with its own copy of Python's objects.
        self._pieces = np.array([pieces[number] for row in rows for number in row])
        self._row_starts = np.cumsum([0, *map(len, rows)])
        #: The share of the rows' tokens that are not padding.
        self.fill = sum(stop - start for _, start, stop in pieces) / (len(rows) * length)
        if count := int((self._sizes > length).sum()):
            warn_of_long(f"{count:,} of {len(documents):,} documents are", length, too_long, get_logger())

    def __len__(self) -> int:
        return len(self._row_starts) - 1

    def __getitem__(self, row: int) -> Row:
        row = range(len(self))[row]
        parts = []
        for index, start, stop in self._pieces[self._row_starts[row] : self._row_starts[row + 1]].tolist():
            tokens, labels = read(self._documents[index], index)
            if len(tokens) != self._sizes[index]:
                raise UsageError(
                    f"Document {index} had {self._sizes[index]} tokens when it was packed, and has {len(tokens)} now. "
                    "dtf.pack needs documents whose length stays the same."
                )
            parts.append(Document(tokens[start:stop], labels[start:stop]))
        return make_row(parts, self._length)


@dataclass
class StreamPacker:
    """Packs the documents of a stream's shard, some rows at a time."""

    length: int
    too_long: TooLong
    _has_warned: bool = field(default=False, repr=False)

    def take(self, documents: Iterator[Any], rows: int, first: int, shard: int) -> tuple[list[Any], list[Row]]:
        """Reads documents until they would fill `rows` rows, and returns them with their rows."""
        samples, pieces, room = [], list[Document](), rows * self.length
        for number, sample in enumerate(documents, first):
            name = f"{number} of shard {shard}"
            tokens, labels = read(sample, name)
            samples.append(sample)
            spans = cut(labels, self.length, self.too_long, name)
            pieces += [Document(tokens[span], labels[span]) for span in spans]
            if len(tokens) > self.length and not self._has_warned:
                self._has_warned = True
                log = get_logger("dtf.stream", all_ranks=True)  # Rank 0 may never read this shard.
                warn_of_long(f"Document {name} and perhaps later ones are", self.length, self.too_long, log)
            room -= sum(span.stop - span.start for span in spans)
            if room <= 0:
                break
        placed = best_fit([len(piece.tokens) for piece in pieces], self.length)
        return samples, [make_row([pieces[number] for number in row], self.length) for row in placed]


def read(sample: Any, number: int | str) -> Document:
    """The data set's sample `number` as a document, without any padding that its `attention_mask` marks."""
    fields = sample if isinstance(sample, Mapping) else {"input_ids": sample}
    tokens = np.asarray(fields.get("input_ids"))
    if tokens.ndim != 1 or (tokens.size and tokens.dtype.kind not in "iu"):
        found = f"has the keys {list(fields)}" if "input_ids" not in fields else f"is {fields['input_ids']!r:.60}"
        raise UsageError(
            f"Document {number} {found}, but dtf.pack needs one sequence of token ids, alone or as input_ids. "
            "Tokenize the text first, without return_tensors."
        )
    if "labels" not in fields and (mask := next((name for name in _LOSS_MASKS if name in fields), None)):
        raise UsageError(f"Document {number} has {mask} but no labels. Add labels, with {IGNORED} where the mask is 0.")
    labels = np.asarray(fields.get("labels", tokens))
    is_real = np.asarray(fields.get("attention_mask", np.ones(len(tokens))), bool)
    if labels.shape != tokens.shape or is_real.shape != tokens.shape:
        raise UsageError(
            f"Document {number} has {len(tokens)} tokens, {labels.size} labels and a mask of {is_real.size}. "
            f"Give one label for each token, unshifted, with {IGNORED} for those that are not to be predicted."
        )
    return Document(tokens[is_real].astype(np.int64), labels[is_real].astype(np.int64))


def cut(labels: NDArray[np.int64], length: int, too_long: TooLong, number: int | str) -> list[slice]:
    """The pieces of document `number` that have a target. They overlap by a token, as the first of each is none."""
    size = len(labels)
    if size > length and too_long == "error":
        raise UsageError(
            f"Document {number} has {size:,} tokens, and a row holds {length:,}. "
            'Use longer rows, or too_long="split" or "truncate".'
        )
    pieces = [slice(start, min(start + length, size)) for start in range(0, size - 1, length - 1)]
    kept = pieces[:1] if too_long == "truncate" else pieces
    return [piece for piece in kept if (labels[piece][1:] != IGNORED).any()]


def warn_of_long(which: str, length: int, too_long: TooLong, log: Logger) -> None:
    """Say what happens to documents that are longer than a row. `which` names them, with the verb."""
    fate = "The rest of each is left out" if too_long == "truncate" else "Each is split into several documents"
    log.warning("%s longer than a row of %s tokens. %s.", which, f"{length:,}", fate)


def best_fit(sizes: Sequence[int], length: int) -> list[list[int]]:
    """Best-fit decreasing: longest first, each item goes to the fullest row that holds it. Returns each row's items."""
    rows: list[list[int]] = []
    rows_with_room: defaultdict[int, list[list[int]]] = defaultdict(list)
    rooms: list[int] = []  # The keys that have a row, in order.
    for item in sorted(range(len(sizes)), key=lambda item: -sizes[item]):
        place = bisect.bisect_left(rooms, sizes[item])
        if place == len(rooms):
            rows.append([])
            row, room = rows[-1], length
        else:
            room = rooms[place]
            row = rows_with_room[room].pop()
            if not rows_with_room[room]:
                del rooms[place]
        row.append(item)
        room -= sizes[item]
        if not rows_with_room[room]:
            bisect.insort(rooms, room)
        rows_with_room[room].append(row)
    return rows


def make_row(documents: Sequence[Document], length: int) -> Row:
    """The documents end to end. Positions start at 0 in each, and in the padding, which is one more document."""
    padding = length - sum(len(document.tokens) for document in documents)
    parts = [*documents, Document(np.zeros(padding, np.int64), np.full(padding, IGNORED, np.int64))]
    tokens, labels = (torch.from_numpy(np.concatenate(column)) for column in zip(*parts, strict=True))
    positions = torch.from_numpy(np.concatenate([np.arange(len(part.tokens)) for part in parts]))
    return {"input_ids": tokens, "labels": labels.masked_fill(positions == 0, IGNORED), "position_ids": positions}
