"""ezpz's quick start and usual helpers: `import dtf.compat.ezpz as ezpz`."""

import logging
import os
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

import dtf
from dtf.errors import UsageError
from dtf.metrics import jsonl

_PRECISIONS = {"bfloat16": "bf16", "bf16": "bf16", "float16": "fp16", "fp16": "fp16", "float32": None, "fp32": None}


def setup_torch(
    port: object = None, seed: int | None = None, timeout: object = None, verbose: bool = False, **sizes: Any
) -> int:
    """Call `dtf.init()`, and return the rank. The launcher chooses the port."""
    if asked := [name for name, size in sizes.items() if name.endswith("_parallel_size") and size != 1]:
        raise UsageError(f"In place of {asked[0]}, give dtf.DistributedModel sizes, as in parallelism={{'tensor': 2}}.")
    if timeout is not None:
        os.environ["DTF_TIMEOUT"] = str(timeout)
    return dtf.init(seed=seed).rank


def get_rank() -> int:
    """This process's rank."""
    return dtf.init().rank


def get_local_rank() -> int:
    """This process's rank on its host."""
    return dtf.init().local_rank


def get_world_size(*, total: bool = False, in_use: bool = False) -> int:
    """The number of ranks."""
    return dtf.init().size


def get_torch_device_type() -> str:
    """The type of this rank's device, such as "cuda"."""
    return dtf.init().device.type


def get_torch_device(*, as_torch_device: bool | None = None) -> str | torch.device:
    """The device's type, which to torch means this rank's own device; or with `as_torch_device` the device."""
    return dtf.init().device if as_torch_device else get_torch_device_type()


def synchronize(device: object = None) -> None:
    """Wait for this rank's device."""
    if get_torch_device_type() != "cpu":
        torch.accelerator.synchronize()


def barrier() -> None:
    """Wait for all ranks."""
    dtf.barrier()


def cleanup() -> None:
    """Wait for all ranks. The process group ends with the process."""
    dtf.barrier()


def wrap_model(model: torch.nn.Module, use_fsdp: bool = True, dtype: str = "bfloat16") -> dtf.DistributedModel:
    """The model sharded and in mixed precision; or without `use_fsdp`, data-parallel and in its own precision."""
    if dtype not in _PRECISIONS:
        raise UsageError(f"dtype must be one of {', '.join(_PRECISIONS)}, not {dtype!r}.")
    if not use_fsdp:
        return dtf.DistributedModel(model)
    return dtf.DistributedModel(model, "sharded", precision=_PRECISIONS[dtype])


def init_device_mesh_safe(
    device_type: str, mesh_shape: tuple[int, ...], *, mesh_dim_names: tuple[str, ...] | None = None
) -> DeviceMesh:
    """Torch's `init_device_mesh`, after `dtf.init()`."""
    dtf.init()
    return init_device_mesh(torch.device(device_type).type, mesh_shape, mesh_dim_names=mesh_dim_names)


def get_logger(name: str | None = None, level: str | None = None, rank_zero_only: bool = True) -> logging.Logger:
    """A logger from `dtf.get_logger`."""
    logger = dtf.get_logger(name or "ezpz", all_ranks=not rank_zero_only)
    if level:
        logger.setLevel(level.upper())
    return logger


class History(dtf.History):
    """A `dtf.History` with ezpz's arguments and methods."""

    def __init__(
        self,
        keys: object = None,
        *,
        project_name: str | None = None,
        backends: str | Sequence[str] | None = None,
        config: object = None,
        outdir: str | os.PathLike[str] | None = None,
    ) -> None:
        asked = backends.split(",") if isinstance(backends, str) else backends or ["auto"]
        names = [name.strip() for name in asked]
        if "mlflow" in names:
            dtf.get_logger().warning("dtf has no tracker for MLflow. The metrics go to metrics.jsonl.")
        if project_name:
            os.environ["WANDB_PROJECT"] = project_name
        dtf.init()
        trackers = ",".join(name for name in names if name not in ("csv", "mlflow")) or "none"
        settings = config if isinstance(config, Mapping) else getattr(config, "__dict__", None)
        super().__init__(outdir, trackers=trackers, config=settings)

    def update(self, metrics: Mapping[str, Any], precision: int = 6, *, step: int | None = None, **_: Any) -> str:
        """Log a step, and return this rank's values as a line of text. That waits for the device."""
        self.log((0 if self.last_step is None else self.last_step + 1) if step is None else step, **metrics)
        values = {name: value.item() if getattr(value, "ndim", None) == 0 else value for name, value in metrics.items()}
        return " ".join(
            f"{name}={value:.{precision}f}" if isinstance(value, float) else f"{name}={value}"
            for name, value in values.items()
        )

    def finalize(self, outdir: str | os.PathLike[str] | None = None, *, save: bool = True, **_: Any) -> dict[str, Any]:
        """On rank 0: writes the metrics to `outdir`, as JSON lines and CSV, and returns their summary."""
        self.close()
        if get_rank():
            return {}
        if save and (source := self.directory / jsonl.NAME).exists():
            (folder := Path(outdir or self.directory)).mkdir(parents=True, exist_ok=True)
            self.to_csv(folder / "metrics.csv")
            if not folder.samefile(self.directory):
                shutil.copy(source, folder)
        return self.summary()
