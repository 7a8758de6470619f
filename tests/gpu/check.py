"""Everything that needs a GPU, within nine minutes, with one report: python -m tests.gpu.check

The parts run most valuable first, and go on after a failure. Tests run side by side; the timing has the GPU to itself.
"""

import argparse
import os
import platform
import re
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata, util
from pathlib import Path

import psutil

from tests.gpu.rehearsal import IS_REHEARSAL

ROOT = Path(__file__).parents[2]
LIMIT_S = 530
_SHOWN_LINES = 120
_PACKAGES = ("torch", "triton", "transformers", "jax", "redis", "fastapi")


@dataclass
class Part:
    name: str
    #: Python's arguments.
    words: list[str]
    #: So that a part which hangs leaves time for the others.
    limit_s: float = 200
    outcome: str = "not run: out of time"
    seconds: float = 0.0
    output: str = ""

    @property
    def has_failed(self):
        return not self.outcome.startswith(("passed", "skipped", "rehearsed"))


def test(name, node):
    return Part(name, ["-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", "-m", "gpu", f"tests/gpu/{node}"])


def example(ranks, layout):
    where = "one rank" if ranks == 1 else f"{ranks} ranks under {layout}"
    return test(f"The example GPT on {where}", f"test_example.py::test_it_learns[cuda-{ranks}-{layout}]")


def checks(name, launch):
    return test(name, f"test_ranks.py::test_checks[cuda-{launch}]")


def stages(is_small):
    """The parts of a stage run side by side."""
    first = [
        example(1, "data"),
        example(2, "data"),
        test("A killed run resumes", "test_ranks.py::test_a_killed_run_resumes_to_the_same_weights"),
        checks("Data parallelism against plain PyTorch", "data"),
        checks("Sharded, tensor, pipeline and context against plain PyTorch", "layouts"),
    ]
    speed = Part("Speed beside hand-written torch", ["benchmarks/gpu.py", *["--toy"] * is_small], limit_s=240)
    rest = [
        checks("CUDA graphs, and a compiled sharded Llama", "compiled"),
        checks("Packed documents and the chunked loss under each layout, and generating", "language"),
        checks("The same under two layouts at once, Muon, and compiled collectives", "products"),
        checks("Expert parallelism", "experts"),
        checks("One rank: token weights, no host sync, CUDA graphs", "one_rank"),
        checks("fp16, and codecs with no host sync", "precision"),
        test("Triton's kernels", "test_tools.py::test_the_triton_kernels_agree_with_their_references"),
        example(2, "sharded"),
        checks("Two layouts at once", "two_layouts"),
        test("Two JAX processes", "test_tools.py::test_two_jax_processes_train_the_model_of_plain_pytorch"),
        test("A hang", "test_ranks.py::test_a_hang_in_the_backward_pass_names_its_rank_and_the_collective"),
        test("Meeting through Redis", "test_tools.py::test_two_launchers_meet_through_redis"),
        test("A job on a pool's worker", "test_tools.py::test_a_job_runs_on_a_pools_worker"),
        checks("The layouts' options", "layout_options"),
        checks("Codecs", "codecs"),
        *(example(2, layout) for layout in ("tensor", "pipeline", "context", "auto")),
        checks("Codecs under sharding", "codecs_in_layouts"),
        checks("Three layouts at once", "three_layouts"),
        test("The doctor, and timing collectives", "test_tools.py::test_the_doctor_and_the_collectives_benchmark"),
    ]
    return [first, [speed], rest]


def run(part, deadline):
    started = time.monotonic()
    if started >= deadline:
        return
    path = os.pathsep.join(filter(None, [str(ROOT / "src"), os.environ.get("PYTHONPATH")]))
    # Tests that compile the same model share its kernels, and no compiler takes every core.
    env = {"TORCHINDUCTOR_COMPILE_THREADS": "4", **os.environ, "PYTHONPATH": path}
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        process = psutil.Popen([sys.executable, *part.words], cwd=ROOT, env=env, stdout=output, stderr=output)
        try:
            code = process.wait(deadline - started if IS_REHEARSAL else min(part.limit_s, deadline - started))
        except psutil.TimeoutExpired:
            code = None
            for child in [*process.children(recursive=True), process]:
                with suppress(psutil.NoSuchProcess):
                    child.kill()
        output.seek(0)
        part.output = output.read()
    part.seconds, part.outcome = time.monotonic() - started, outcome(code, part.output)


def outcome(code, output):
    if code != 0:
        return "stopped: out of time" if code is None else "failed"
    if skipped := re.search(r"^SKIPPED \[\d+\] \S+ (.*)", output, re.MULTILINE):
        return f"skipped: {skipped[1]}"
    return "rehearsed" if IS_REHEARSAL else "passed"


def describe_machine():
    probe = (
        "import torch; gpu = torch.cuda.get_device_properties(0); "
        "print(f'{torch.cuda.device_count()} x {gpu.name} with {gpu.total_memory / 1e9:.0f} GB, "
        "CUDA {torch.version.cuda}, NCCL', '.'.join(map(str, torch.cuda.nccl.version())))"
    )
    done = subprocess.run([sys.executable, "-c", probe], capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"Torch in {sys.executable} can use no NVIDIA GPU: {done.stderr.strip().splitlines()[-1]}")
    versions = [f"{name} {metadata.version(name)}" for name in _PACKAGES if util.find_spec(name)]
    return f"{done.stdout.strip()}; {os.cpu_count()} cores; Python {platform.python_version()}, {', '.join(versions)}."


def report(machine, parts, seconds):
    failed = [part for part in parts if part.has_failed]
    verdict = f"{len(failed)} of {len(parts)} parts did not pass" if failed else "No part failed"
    lines = ["# dtf's GPU check", "", machine, "", f"**{verdict},** in {seconds:.0f} s.", ""]
    if IS_REHEARSAL:
        lines += ["This is a rehearsal on the stand-in GPU. No value was checked, and no time means anything.", ""]
    lines += ["| Part | Outcome | Seconds |", "| --- | --- | --- |"]
    lines += [f"| {part.name} | {part.outcome} | {part.seconds:.0f} |" for part in parts]
    for part in parts:
        if "pytest" not in part.words:
            lines += ["", f"## {part.name}", "", *(line for line in part.output.splitlines() if line.startswith("|"))]
        if part.has_failed and part.output:
            lines += ["", f"## {part.name}: {part.outcome}", "", "````text"]
            lines += [*part.output.splitlines()[-_SHOWN_LINES:], "````"]
    return "\n".join(lines) + "\n"


def main():
    parser = argparse.ArgumentParser(prog="make gpu-check ARGS=", description=__doc__)
    parser.add_argument("--report", type=Path, default=Path("gpu-check.md"), help="default: %(default)s")
    parser.add_argument("--only", default="", help="a regular expression for the names of the parts to run")
    parser.add_argument("--seconds", type=float, default=LIMIT_S, help="the time limit; default: %(default)s")
    parser.add_argument("--jobs", type=int, default=max(1, min(5, (os.cpu_count() or 1) // 3)), help="tests at a time")
    parser.add_argument("--toy", action="store_true", help="time tiny models, to try the check itself")
    args, started = parser.parse_args(), time.monotonic()
    chosen = [[part for part in stage if re.search(args.only, part.name, re.IGNORECASE)] for stage in stages(args.toy)]
    if not (parts := [part for stage in chosen for part in stage]):
        parser.error(f"No part has {args.only!r} in its name.")
    machine = describe_machine()
    print(machine, flush=True)

    def run_and_report(part):
        run(part, started + args.seconds)
        print(f"{part.name}: {part.outcome} ({part.seconds:.0f} s)", flush=True)

    try:
        for stage in chosen:
            args.report.write_text(report(machine, parts, time.monotonic() - started))  # In case this is killed.
            with ThreadPoolExecutor(args.jobs) as pool:
                list(pool.map(run_and_report, stage))
    finally:
        args.report.write_text(report(machine, parts, time.monotonic() - started))
    print(f"The report is in {args.report}.")
    return int(any(part.has_failed for part in parts))


if __name__ == "__main__":
    sys.exit(main())
