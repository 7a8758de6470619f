"""dtf as users get it: outside the checkout, in an environment of its own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
pytestmark = pytest.mark.long


def run(*words):
    env = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "XDG_CONFIG_HOME")}
    return subprocess.run(words, env=env, capture_output=True, text=True)


def pip(*words):
    done = run("env/bin/pip", *words, "--constraint", ROOT / "constraints.txt")
    assert done.returncode == 0, done.stderr


def test_a_wheel_is_light_says_what_is_missing_and_trains():
    run(sys.executable, "-m", "venv", "env")
    pip("wheel", "--no-deps", f"git+{ROOT.as_uri()}")
    (wheel,) = Path().glob("dtf-*.whl")
    pip("install", wheel)
    assert run("env/bin/python", "-c", "import torch").returncode == 1
    assert run("env/bin/dtf", "launch", "-n", "2", "echo", "hello").stdout.count("hello") == 2
    for words, advice in ((["server"], "pool"), (["plan", "model.py:build"], "torch"), (["test"], "torch")):
        (line,) = run("env/bin/dtf", *words).stderr.splitlines()
        assert "pip install" in line and advice in line
    pip("install", f"{wheel}[torch]")
    done = run("env/bin/dtf", "launch", "-n", "2", "-m", "dtf.examples.gpt", "--steps", "3", "--compression", "int8")
    assert done.returncode == 0 and "held-out loss" in done.stdout and "do not work" not in done.stderr, done.stderr
