"""Real ranks that start in a moment: processes forked from one that has torch and dtf imported."""

import gc
import multiprocessing
import os
import signal
import socket
import sys
import tempfile
import time
import traceback
from dataclasses import dataclass
from pathlib import Path

import cloudpickle

_MODELS = [f"transformers.models.{name}.modeling_{name}" for name in ("gpt2", "llama")] + ["torch.distributed.fsdp"]
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["dtf.train.run", "plotext", "pytest", "cloudpickle", *_MODELS])


@dataclass
class Ended:
    value: object
    error: str | None
    code: int
    stderr: str


def run_ranks(size, fn, *args, env=None, timeout_s=180):
    """How each rank ended, after calling `fn(*args)` in float64 under torchrun's variables."""
    with tempfile.TemporaryDirectory() as folder, socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        job = {"WORLD_SIZE": str(size), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(holder.getsockname()[1])}
        job["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
        if sys.platform != "linux":
            holder.close()
        call = cloudpickle.dumps((fn, args))
        processes = []
        for rank in range(size):
            variables = {**os.environ, **job, "RANK": str(rank), "LOCAL_RANK": str(rank), **(env or {})}
            processes.append(_context.Process(target=_rank, args=(call, variables, Path(folder, str(rank)))))
            processes[-1].start()
        deadline = time.monotonic() + timeout_s
        for process in processes:
            process.join(max(0, deadline - time.monotonic()))
        hung = [process for process in processes if process.is_alive()]
        for process in hung:
            process.kill()
            process.join()
        ends = []
        for rank, process in enumerate(processes):
            result = Path(folder, str(rank))
            value, error = cloudpickle.loads(result.read_bytes()) if result.exists() else (None, None)
            ends.append(Ended(value, error, process.exitcode, result.with_suffix(".err").read_text()))
        assert not hung, f"ranks hung: {ends}"
        return ends


def on_ranks(size, fn, *args, **options):
    """Each rank's result. All must succeed."""
    ends = run_ranks(size, fn, *args, **options)
    assert all(end.code == 0 for end in ends), "\n".join(f"{end.code}: {end.stderr}" for end in ends)
    return [end.value for end in ends]


def alone(fn, *args, **options):
    return on_ranks(1, fn, *args, **options)[0]


def _rank(call, variables, result):
    import torch

    gc.freeze()  # Or each rank's first collection would copy all that it has inherited.
    os.environ.clear()
    os.environ.update(variables)
    os.dup2(os.open(result.with_suffix(".err"), os.O_WRONLY | os.O_CREAT), 2)
    multiprocessing.set_start_method("fork" if sys.platform == "linux" else "spawn", force=True)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job ignores it.
    torch.set_num_threads(1)
    torch.set_default_dtype(torch.float64)
    fn, args = cloudpickle.loads(call)
    try:
        result.write_bytes(cloudpickle.dumps((fn(*args), None)))
    except Exception as error:
        traceback.print_exc()
        result.write_bytes(cloudpickle.dumps((None, f"{type(error).__name__}: {error}")))
        sys.exit(1)
