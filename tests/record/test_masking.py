"""No secret gets into a run's record, and ordinary settings stay readable."""

import json
import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

from dtf.record.masking import mask_command, mask_text
from dtf.record.settings import plain

SECRET = "hunter2Hunter2hunter2Hunter2hunter2"


@pytest.mark.parametrize(
    "words",
    [
        *([name, SECRET] for name in ("--token", "--hf-token", "--apiKey", "--wandb.key", "--db_password", "-key")),
        ["--aws-secret-access-key", f"two words {SECRET}"],
        [f"--password=a b&{SECRET}"],
        [f"+logger.api_key={SECRET}"],
        [f"HF_TOKEN={SECRET}"],
        ["-rt", f"dtf_submitter_{SECRET}"],
        [f"hf_{SECRET}"],
        [f"redis://:{SECRET}@host:1/0"],
        [f"--data=https://{SECRET}@host/set"],
        [f"postgres://me:p@{SECRET}@host/db"],
        [f"s3://id:a/{SECRET}@bucket/run"],
        [f"https://host/set?a=1&X-Amz-Signature={SECRET}&b=2"],
        ["--header", f"Authorization: Bearer {SECRET}"],
        ["--options", json.dumps({"hub": {"token": f"a {SECRET}"}})],
        ["-c", f"login(key='{SECRET}')"],
        ["-c", f"train --lr 1 --token {SECRET}"],
    ],
)
def test_a_secret_in_a_command_is_masked(words):
    masked = mask_command(["train.py", *words, "--lr", "0.1"])
    assert SECRET not in " ".join(masked) and masked[-2:] == ["--lr", "0.1"] and len(masked) == len(words) + 3


def test_the_value_of_a_secret_variable_is_masked_under_any_name(monkeypatch):
    monkeypatch.setenv("SERVICE_API_KEY", SECRET)
    assert mask_text(f"could not use {SECRET}.") == "could not use ***."


def test_ordinary_arguments_stay():
    words = ["--max-tokens", "9", "--tokenizer", "gpt2", "--pad-token=<pad>", "--text_key", "body", "--use-token"]
    words += ["--keep", "3", "model.top_k=5", "https://host:80/a@b?page=2", "me@host:data", "--monkey", "yes"]
    assert mask_command(words) == words


def test_any_value_becomes_json_without_secrets():
    @dataclass
    class Hub:
        name: str
        access_token: str

    class Client:
        def __repr__(self):
            return SECRET

    config = {"hub": Hub("a", SECRET), "client": Client(), "secrets": [SECRET], "extra": ["--token", SECRET], 3: b"x"}
    config |= {"use_token": True, "path": Path("a"), "lr": np.float32(0.5), "clip": math.inf, "n": np.array(2)}
    assert json.loads(json.dumps(plain(config), allow_nan=False)) == {
        "hub": {"name": "a", "access_token": "***"},
        "client": "Client",
        "secrets": "***",
        "extra": ["--token", "***"],
        "3": "bytes",
        "use_token": True,
        "path": "a",
        "lr": 0.5,
        "clip": "inf",
        "n": 2,
    }
    config["itself"] = config
    assert SECRET not in json.dumps(plain(config))
