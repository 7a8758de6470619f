"""The checks of job.py. Those for one number of ranks share a launch, since starting takes longer than they do."""

from pathlib import Path

import pytest
import safetensors.torch
import torch

JOB = ["-m", "tests.gpu.job"]
LAUNCHES = {
    "one_rank": (1, ["equivalence", "capacity", "tuned bf16", "cuda_graphs data"]),
    "data": (3, ["collectives", "equivalence", "unused_layer"]),
    "layouts": (2, [f"layout {kind}" for kind in ("sharded", "tensor", "pipeline", "context")]),
    "layout_options": (2, ["layout sharded:offload", "layout tensor:sequence", "layout pipeline:interleaved"]),
    "two_layouts": (4, ["layout data sharded", "layout data pipeline", "layout sharded context", "layout pipeline"]),
    "three_layouts": (8, ["layout sharded tensor pipeline"]),
    "language": (
        2,
        [*(f"packed {kind}" for kind in ("sharded", "tensor", "context", "pipeline")), "generation pipeline"],
    ),
    "products": (
        4,
        ["packed context tensor", "packed sharded pipeline", "muon sharded tensor", "compiled_llama context tensor"],
    ),
    "experts": (4, ["experts index_add expert", "experts mixtral expert sharded", "experts list expert pipeline"]),
    "precision": (2, ["overflow", "tuned fp16", "tuned bf16 sparse", "tuned bf16 powersgd", "compressed"]),
    "compiled": (2, ["cuda_graphs data", "cuda_graphs sharded", "compiled_llama"]),
    "codecs": (3, ["compressed", "sparse", "tuned fp16 int8"]),
    "codecs_in_layouts": (4, ["compressed_layouts", "compressed 0 0 1 2"]),
}


@pytest.mark.parametrize("name", LAUNCHES)
def test_checks(launch, name):
    """After a failure, a new launch goes on with the next check."""
    ranks, checks = LAUNCHES[name]
    failures, passed = [], Path("passed")
    while checks:
        passed.write_text("")
        done = launch(ranks, *JOB, *checks, code=None)
        checks = checks[len(passed.read_text().splitlines()) :]
        if done.returncode:
            failures.append(f"{checks[0] if checks else 'The exit'} failed:\n{done.stderr}")
            checks = checks[1:]
    if failures:
        pytest.fail("\n".join(failures), pytrace=False)


def test_a_killed_run_resumes_to_the_same_weights(launch):
    """With dropout and BatchNorm, and on another number of ranks too."""
    launch(3, *JOB, "dropout unbroken", "dropout broken 4", code=137)
    if "at step 3" not in (resumed := launch(3, *JOB, "dropout broken").stderr):
        pytest.fail(f"It did not resume:\n{resumed}")
    launch(1, *JOB, "dropout alone")
    unbroken, broken, alone = (
        safetensors.torch.load_file(f"{name}.safetensors") for name in ("unbroken", "broken", "alone")
    )
    torch.testing.assert_close(broken, unbroken, rtol=0, atol=0)
    torch.testing.assert_close(alone, unbroken, rtol=0, atol=1e-10)


def test_a_hang_in_the_backward_pass_names_its_rank_and_the_collective(launch, device):
    said = launch(2, "--hang-timeout", 2, "--log-dir", "logs", *JOB, "hang", code=124).stderr
    collective = f"Rank 0 waits in {'nccl' if device == 'cuda' else 'gloo'}:all_reduce"
    records = sorted(path.name for path in Path().glob("logs/flight-recorder/*"))
    # No value is compared, so this must hold on the stand-in too.
    if not all(part in said for part in ("Rank 1 on", "in never_return\n", collective)) or records != [
        "rank_0",
        "rank_1",
    ]:
        pytest.fail(f"{said}\n{records}", pytrace=False)
