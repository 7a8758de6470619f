"""Real weights, from the Hugging Face hub."""

import os
import subprocess
import sys

import pytest

_OUTSIDE = dict(os.environ)  # Tests themselves run with no way to the network.


def distilgpt2():
    fetch = "from huggingface_hub import snapshot_download as get; "
    fetch += "print(get('distilbert/distilgpt2', allow_patterns=['model.safetensors', '*.json', 'merges.txt']))"
    done = subprocess.run([sys.executable, "-c", fetch], env=_OUTSIDE, capture_output=True, text=True)
    if done.returncode:
        pytest.skip(f"needs distilbert/distilgpt2: {done.stderr.splitlines()[-1]}")
    return done.stdout.strip()
