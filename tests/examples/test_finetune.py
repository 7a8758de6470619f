import inspect
import json
import re
import statistics
from pathlib import Path

import pytest
import torch

from dtf.examples.documents import padded_rows, read_documents
from tests.lab.commands import dtf
from tests.lab.language import TEMPLATE, character_tokenizer, language_model
from tests.lab.marks import long
from tests.lab.pool import server
from tests.lab.pretrained import download


def chat(*contents):
    return {"messages": [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(contents)]}


def jsonl(rows, name="data.jsonl", encoding="utf-8", end="\n"):
    lines = (row if isinstance(row, str) else json.dumps(row, ensure_ascii=False) for row in rows)
    Path(name).write_bytes("".join(line + end for line in lines).encode(encoding))
    return Path(name)


def texts_and_targets(path, template=TEMPLATE):
    tokenizer = character_tokenizer(template)
    return [
        (tokenizer.decode(found["input_ids"]), tokenizer.decode([t for t in found.get("labels", []) if t != -100]))
        for found in read_documents(path, tokenizer)
    ]


@pytest.mark.parametrize(("encoding", "end"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_only_the_assistants_turns_have_labels(encoding, end):
    path = jsonl([chat("a", "b", "c", "d", "e"), "", {"text": "f\u2028g"}], encoding=encoding, end=end)
    conversation = "<user>a<end><assistant>b<end><user>c<end><assistant>d<end>"
    assert texts_and_targets(path) == [(conversation, "b<end>d<end>"), ("f<unknown>g<end>", "")]


@pytest.mark.parametrize(
    "row",
    [
        {"conversations": [{"from": "human", "value": "a\n\nb"}, {"from": "gpt", "value": "c"}]},
        {"instruction": "a", "input": "b", "output": "c", "text": "all of it"},
        {"prompt": "a\n\nb", "completion": "c"},
        {"prompt": chat("a\n\nb")["messages"], "completion": chat("", "c")["messages"][1:]},
        chat([{"type": "text", "text": "a\n"}, {"type": "text", "text": "\nb"}], "c"),
    ],
)
def test_other_forms_of_a_conversation(row):
    Path("list.json").write_text(json.dumps([row], indent=2))
    for path in (jsonl([row], "data.ndjson"), Path("list.json")):
        assert texts_and_targets(path) == [("<user>a\n\nb<end><assistant>c<end>", "c<end>")]


def test_a_table_is_not_taken_for_text():
    with pytest.raises(ValueError, match=r"data\.csv is a table"):
        texts_and_targets(jsonl(["question,answer"], "data.csv"))


def test_a_template_that_rewrites_earlier_turns_gives_a_document_for_each_version():
    template = TEMPLATE.replace("{{ message.content }}", "{{ message.content if loop.last else message.content[-1] }}")
    template = template.replace("if loop.last", "if loop.last and message.role == 'assistant'")
    assert texts_and_targets(jsonl([chat("a", "so b", "c", "so d")]), template) == [
        ("<user>a<end><assistant>so b<end>", "so b<end>"),
        ("<user>a<end><assistant>b<end><user>c<end><assistant>so d<end>", "so d<end>"),
    ]


def test_a_template_that_shows_the_system_prompt_only_before_an_answer_keeps_it():
    template = "{% if messages[-1].role == 'user' %}<system>s{% endif %}" + TEMPLATE
    assert texts_and_targets(jsonl([chat("b", "b")]), template) == [
        ("<system>s<user>b<end><assistant>b<end>", "b<end>")
    ]


def test_padded_rows_keep_every_label():
    rows = padded_rows([{"input_ids": [1, 2, 3, 4], "labels": [-100, -100, 3, 4]}, {"input_ids": [5, 6]}], 3)
    assert [row["input_ids"].tolist() for row in rows] == [[1, 2, 3], [3, 4, 0], [5, 6, 0]]
    assert [row["labels"][1:].tolist() for row in rows] == [[-100, 3], [4, -100], [6, -100]]


def test_a_folders_text_files_are_one_document_each():
    for name in ("data/b/c.txt", "data/a.md", "data/.git/config"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(Path(name).stem.encode() + b"\r\n")
    assert [text for text, _ in texts_and_targets(Path("data"))] == ["a\n<end>", "c\n<end>"]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ('{"text": ', "Write one JSON object on each line"),
        ({"prompt": "a"}, "A row must be"),
        (chat("a"), "needs a turn of the assistant"),
        (chat("a", None), "a text as its content"),
        ({"messages": [{"from": "human", "value": "a"}]}, "needs a role"),
    ],
)
def test_a_bad_row_is_named_by_its_line(row, message):
    with pytest.raises(ValueError, match=f"data.jsonl, line 3: .*{message}"):
        texts_and_targets(jsonl([chat("a", "b"), "", row]))


def tiny_job():
    language_model("llama").save_pretrained("base")
    character_tokenizer().save_pretrained("base")
    jsonl(chat(f"say {word}", word) for word in ["yes", "no", "maybe"] * 20)
    return ["-m", "dtf.examples.finetune", "base", "data.jsonl", "--length", 32, "--lr", 0.01, "--output", "tuned"]


def losses(output):
    return [float(loss) for loss in re.findall(r"held-out loss \w+: (\S+)", output)]


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [
        ["--lora", "--4bit", "--parallelism", "sharded"],
        pytest.param(["--lora"], marks=pytest.mark.long),
        pytest.param(["--no-pack"], marks=pytest.mark.long),
        *long(
            (["--lora", "--parallelism", "tensor"],), (["--parallelism", "context"],), (["--parallelism", "pipeline"],)
        ),
    ],
)
def test_it_learns_and_leaves_a_folder_that_transformers_opens(flags):
    import transformers

    done = dtf("launch", "-n", 2, *tiny_job(), "--epochs", 2, *flags)
    assert done.returncode == 0, done.stderr
    before, after = losses(done.stdout)
    assert after < before - 0.5 and done.stdout.count("sample ") == 2
    assert Path("tuned/adapter_config.json").exists() == ("--lora" in flags)
    row = read_documents(Path("data.jsonl"), transformers.AutoTokenizer.from_pretrained("tuned"))[0]
    base, tuned = (transformers.AutoModelForCausalLM.from_pretrained(folder) for folder in ("base", "tuned"))
    batch = {name: torch.tensor([values]) for name, values in row.items()}
    assert tuned(**batch).loss < base(**batch).loss - 0.5


@pytest.mark.long
def test_it_runs_unchanged_in_a_pool():
    with server() as made, (room := made.room()).worker("w", "--cpu-ranks", 2):
        pool = ["--server", room.url, "--token", room.submitter, "--data", "base", "--data", "data.jsonl"]
        done = dtf("submit", "-f", "-n", 2, *pool, "--", "python", *tiny_job(), timeout=300)
        room.pool.job(room.pool.jobs()[0].id).fetch("fetched")
    assert done.returncode == 0, done.stderr
    before, after = losses(done.stdout)
    assert after < before and Path("fetched/tuned/model.safetensors").exists()


@pytest.mark.long
def test_a_real_model_learns_real_conversations():
    functions = [
        found for module in (statistics, inspect, json) for found in inspect.getmembers(module, inspect.isfunction)
    ]
    documented = [(name, inspect.getdoc(function)) for name, function in functions if function.__doc__]
    jsonl(chat(f"What does Python's {name} do?", text[:400]) for name, text in documented)
    sizes = ["--length", 256, "--batch-size", 2, "--steps", 12, "--lr", 1e-3]
    model = download("HuggingFaceTB/SmolLM2-135M-Instruct")
    done = dtf("launch", "-n", 2, "-m", "dtf.examples.finetune", model, "data.jsonl", "--lora", *sizes, timeout=900)
    assert done.returncode == 0, done.stderr
    before, after = losses(done.stdout)
    print(done.stdout)
    assert after < before - 0.1
