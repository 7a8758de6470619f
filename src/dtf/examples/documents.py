"""Reads text files and JSONL conversations as tokenized documents, for `dtf.pack`."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dtf.textfiles import decode

Document = dict[str, list[int]]
_ROLES = {"human": "user", "gpt": "assistant"}


def read_documents(path: Path, tokenizer: Any) -> list[Document]:
    """The documents of a file, or of a folder's files. A text file is one document, and a .jsonl has one a line."""
    files = sorted(path.rglob("*")) if path.is_dir() else [path]
    documents = []
    for file in files:
        if file.is_dir() or any(part.startswith(".") for part in file.relative_to(path).parts):
            continue
        try:
            text = decode(file.read_bytes()).replace("\r\n", "\n")
        except UnicodeError as error:
            raise ValueError(f"{file} is not text: {error}. Save it as UTF-8, or move it away.") from None
        if file.suffix.lower() in (".csv", ".tsv"):
            raise ValueError(f"{file} is a table. Save its rows as .jsonl, or to train on it as it is, as .txt.")
        if file.suffix.lower() not in (".jsonl", ".ndjson", ".json"):
            documents.append(from_text(text, tokenizer))
            continue
        is_list, place = text.lstrip().startswith("["), str(file)
        try:
            for number, row in enumerate(json.loads(text) if is_list else text.split("\n"), 1):
                place = f"{file}, {'item' if is_list else 'line'} {number}"
                if is_list or row.strip():
                    documents += from_row(row if is_list else json.loads(row), tokenizer)
        except json.JSONDecodeError as error:
            detail = str(error) if is_list else f"{error.msg}. Write one JSON object on each line"
            raise ValueError(f"{place}: {detail}.") from None
        except Exception as error:  # A chat template raises what it likes.
            raise ValueError(f"{place}: {error}") from None
    return documents


def from_row(row: Any, tokenizer: Any) -> list[Document]:
    """The documents of one row of a JSON file."""
    match row:
        case {"messages": list(messages)}:
            pass
        case {"conversations": list(turns)}:  # ShareGPT's form.
            messages = [
                {"role": _ROLES.get(turn.get("from"), turn.get("from")), "content": turn.get("value")} for turn in turns
            ]
        case {"prompt": list(prompt), "completion": list(completion)}:
            messages = prompt + completion
        case {"prompt": str(question), "completion": str(answer)} | {
            "instruction": str(question),
            "output": str(answer),
        }:
            question = f"{question}\n\n{row['input']}" if row.get("input") else question  # As in Alpaca.
            messages = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
        case {"text": str(text)}:
            return [from_text(text, tokenizer)]
        case _:
            raise ValueError(
                'A row must be {"text": "..."} or {"messages": [{"role": "user", "content": "..."}, ...]}.'
            )
    return list(from_conversation(list(map(_with_plain_text, messages)), tokenizer, row.get("tools")))


def _with_plain_text(message: Any) -> Any:
    """Joins a content that is a list of text parts, as OpenAI's API allows."""
    match message:
        case {"content": list(parts)} if all(isinstance(part, dict) and part.get("type") == "text" for part in parts):
            return message | {"content": "".join(part["text"] for part in parts)}
    return message


def from_text(text: str, tokenizer: Any) -> Document:
    """A document whose every token is trained on, and that ends with the end-of-text token."""
    tokens = tokenizer(text, verbose=False)["input_ids"]
    is_ended = tokenizer.eos_token_id is None or tokens[-1:] == [tokenizer.eos_token_id]
    return {"input_ids": tokens if is_ended else [*tokens, tokenizer.eos_token_id]}


def from_conversation(messages: list[Any], tokenizer: Any, tools: Any = None) -> Iterator[Document]:
    """The conversation in the model's chat template, with labels on the assistant's turns.

    It is one document, unless the template rewrites earlier turns, as Qwen3's does. Each version is then a document.
    """
    for message in messages:
        match message:
            case {"role": "system" | "developer" | "user" | "assistant" | "tool", "content": str()}:
                continue
            case {"role": "assistant", "tool_calls": list()}:
                continue
        raise ValueError(f"{message!r:.80} needs a role (system, user, assistant or tool) and a text as its content.")
    answers = [turn for turn, message in enumerate(messages) if message["role"] == "assistant"]
    if not answers or answers[0] == 0:
        raise ValueError("A conversation needs a turn of the assistant, after one of the user or the system.")
    if tokenizer.chat_template is None:
        raise ValueError("This model has no chat template. Tune an instruct model, or give the rows as text.")
    text, spans = "", list[range]()
    for turn in answers:
        answered, start = _render_answer(messages[: turn + 1], tokenizer, tools)
        if not answered.startswith(text):
            yield _labelled(text, spans, tokenizer)
            spans = []
        text = answered
        spans.append(range(start, len(text)))
    yield _labelled(text, spans, tokenizer)


def _render_answer(messages: list[Any], tokenizer: Any, tools: Any) -> tuple[str, int]:
    """The conversation as text, and where its last turn's answer starts."""
    history = tokenizer.apply_chat_template(messages[:-1], tools, tokenize=False)
    prompt = tokenizer.apply_chat_template(messages[:-1], tools, tokenize=False, add_generation_prompt=True)
    answered = tokenizer.apply_chat_template(messages, tools, tokenize=False)
    # The prompt may end with more than the finished turn begins with, such as an opening <think>.
    if (start := _shared_length(prompt, answered)) >= _shared_length(prompt, history):
        return answered, start
    # The template shows the earlier turns differently once there is an answer, as Mistral Nemo's does.
    answer = (messages[-1].get("content") or "").strip()
    if not answer or answer not in answered[start:]:
        raise ValueError("The assistant's turn cannot be found in what the chat template makes of this conversation.")
    return prompt + answered[answered.rindex(answer) :], len(prompt)


def _shared_length(text: str, other: str) -> int:
    return next((at for at, char in enumerate(text) if other[at : at + 1] != char), len(text))


def padded_rows(documents: list[Document], length: int) -> list[dict[str, Tensor]]:
    """One row for each document, for a model that cannot be packed. A longer one is split, as `dtf.pack` does."""
    rows = []
    for document in documents:
        tokens, labels = (
            torch.tensor(document["input_ids"]),
            torch.tensor(document.get("labels", document["input_ids"])),
        )
        for start in range(0, len(tokens) - 1, length - 1):
            piece, padding = slice(start, start + length), (0, max(start + length - len(tokens), 0))
            rows.append(
                {"input_ids": F.pad(tokens[piece], padding), "labels": F.pad(labels[piece], padding, value=-100)}
            )
    return [row for row in rows if (row["labels"][1:] != -100).any()]


def _labelled(text: str, spans: list[range], tokenizer: Any) -> Document:
    """The tokens of `text`, with labels on those whose last character is in one of the spans."""
    encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    labels = [
        token if any(end - 1 in span for span in spans) else -100
        for token, (_, end) in zip(encoded["input_ids"], encoded["offset_mapping"], strict=True)
    ]
    return {"input_ids": encoded["input_ids"], "labels": labels}
