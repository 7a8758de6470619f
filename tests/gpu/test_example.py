"""The example GPT learns real text. On a GPU it is compiled, and in bf16."""

import re

import pytest


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [(1, "data"), *((2, kind) for kind in ("data", "sharded", "tensor", "pipeline", "context", "auto"))],
)
def test_it_learns(launch, ranks, layout):
    done = launch(ranks, "-m", "dtf.examples.gpt", "--steps", 100, "--parallelism", layout)
    assert 1.0 < float(re.search(r"held-out loss: (\S+)", done.stdout)[1]) < 3.0
