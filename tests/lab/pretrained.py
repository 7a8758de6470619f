"""Real weights, from the Hugging Face hub."""

import os
import subprocess
import sys

import pytest

_OUTSIDE = dict(os.environ)  # Tests themselves run with no way to the network.


def download(name):
    fetch = "from huggingface_hub import snapshot_download as get; "
    fetch += f"print(get({name!r}, allow_patterns=['model.safetensors', '*.json', 'merges.txt']))"
    done = subprocess.run([sys.executable, "-c", fetch], env=_OUTSIDE, capture_output=True, text=True)
    if done.returncode:
        pytest.skip(f"needs {name}: {done.stderr.splitlines()[-1]}")
    return done.stdout.strip()


def distilgpt2():
    return download("distilbert/distilgpt2")
