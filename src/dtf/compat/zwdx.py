"""Programs written for zwdx, on a dtf pool: `from dtf.compat.zwdx import ZWDX`."""

import argparse
import logging
import os
import tempfile
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import safetensors.torch
import torch
from torch import nn

import dtf
from dtf.compat import zwdx_ranks
from dtf.compat.optimizer_spec import optimizer_spec_of
from dtf.errors import DtfError, UsageError
from dtf.pool.client.job import printable

Module = TypeVar("Module", bound=nn.Module)
_LAYOUTS = {"DDP": "data", "FSDP": "sharded"}


class ZWDX:
    """zwdx's client, on a dtf pool. The server and the token default to DTF_SERVER and DTF_TOKEN."""

    def __init__(self, server_url: str | None = None) -> None:
        self.server_url, self.logger = server_url, dtf.get_logger("zwdx")
        self._token: str | None = None
        self._tokens: dict[str, str | None] = {}
        self._data: list[str] = []

    def parse_args(self) -> argparse.Namespace:
        """Read `--room_token` and `--data` from the command line, as defaults for `submit_job`."""
        parser = argparse.ArgumentParser()
        parser.add_argument("-rt", "--room_token", "--room-token", help="a submitter token; default: DTF_TOKEN")
        parser.add_argument("--data", action="append", default=[], help="a file or folder to send with the job")
        args = parser.parse_args()
        self._token, self._data = args.room_token, args.data
        return args

    def get_logger(self) -> logging.Logger:
        """The logger that this client writes to."""
        return self.logger

    def submit_job(
        self,
        model: nn.Module,
        data_loader_func: Callable[..., Any],
        train_func: Callable[..., Any] | None = None,
        eval_func: Callable[..., Any] | None = None,
        optimizer: torch.optim.Optimizer | None = None,
        parallelism: str = "DDP",
        memory_required: float = 0,
        data_fetch_func: Callable[..., Any] | None = None,
        room_token: str | None = None,
        epochs: int | None = None,
        *,
        data: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | None = None,
        n: int | None = None,
    ) -> dict[str, Any]:
        """Train, show the job's output, and return how it ended.

        It takes every free device of one island, which together have `memory_required` bytes, or else `n` of them.
        """
        if (layout := _LAYOUTS.get(str(parallelism).upper())) is None:
            raise UsageError(f'parallelism is "DDP" or "FSDP", not {parallelism!r}.')
        if not isinstance(model, nn.Module) or not callable(train_func) or not callable(data_loader_func):
            raise UsageError("submit_job needs a model, a data_loader_func and a train_func.")
        program = zwdx_ranks.Program(
            layout,
            optimizer_spec_of(optimizer, model),
            data_loader_func,
            train_func,
            eval_func,
            data_fetch_func,
            epochs,
        )
        program.check()
        self._token = token = room_token or self._token
        with dtf.Pool(self.server_url, token) as pool:
            memory, sent = int(memory_required) // (n or 1), self._data if data is None else data
            job = pool.submit(
                zwdx_ranks.train, model, program, n=n, memory=memory, data=sent, name=type(model).__name__
            )
            self._tokens[job.id] = token
            self.logger.info("Submitted job %s.", job.id)
            try:
                info = job.wait(follow=True)
            except KeyboardInterrupt:
                self.logger.info("The job goes on. To end it: dtf cancel %s", job.id)
                raise
            found = {"job_id": job.id, "world_size": info.ranks, "progress": list(job.metrics())}
            if info.state == "done":
                return {**found, "status": "complete", "job_status": "complete", "results": job.result()}
        reason = info.error or f"The job was {info.state}."
        self.logger.error("Job %s did not complete. %s", job.id, printable(reason))
        return {
            **found,
            "status": "failed",
            "job_status": "failed",
            "message": reason,
            "results": {"failure_reason": reason},
        }

    def get_trained_model(self, job_id: str, model_template: Module) -> Module:
        """Load the job's weights into `model_template`, and return it."""
        with self._pool_of(job_id) as pool, tempfile.TemporaryDirectory() as folder:
            if not (found := pool.job(job_id).fetch(folder, only=zwdx_ranks.WEIGHTS)):
                raise DtfError(f"Job {job_id} ({pool.job(job_id).status().state}) has left no model.")
            model_template.load_state_dict(safetensors.torch.load_file(found[0]))
        return model_template

    def get_job_metrics(self, job_id: str) -> dict[str, Any]:
        """The job's `gpu_utilization` in percent (0 on CPUs), `throughput` in samples a second, and `progress`."""
        with self._pool_of(job_id) as pool:
            info, records = pool.job(job_id).status(), list(pool.job(job_id).metrics())
        return {
            "gpu_utilization": info.gpu_utilization or 0.0,
            "throughput": info.throughput or 0.0,
            "progress": records,
        }

    def _pool_of(self, job_id: str) -> "dtf.Pool":
        return dtf.Pool(self.server_url, self._tokens.get(job_id, self._token))
