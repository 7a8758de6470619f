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
    """Returns the rank. The launcher chooses the port."""
    if asked := [name for name, size in sizes.items() if name.endswith("_parallel_size") and size != 1]:
        raise UsageError(f"In place of {asked[0]}, give dtf.DistributedModel sizes, as in parallelism={{'tensor': 2}}.")
    if timeout is not None:
        os.environ["DTF_TIMEOUT"] = str(timeout)
    return dtf.init(seed=seed).rank


def get_rank() -> int:
    return dtf.init().rank


def get_local_rank() -> int:
    return dtf.init().local_rank


def get_world_size(*, total: bool = False, in_use: bool = False) -> int:
    return dtf.init().size


def get_torch_device_type() -> str:
    return dtf.init().device.type


def get_torch_device(*, as_torch_device: bool | None = None) -> str | torch.device:
    """The kind alone, which to torch means this rank's own."""
    return dtf.init().device if as_torch_device else get_torch_device_type()


def synchronize(device: object = None) -> None:
    if get_torch_device_type() != "cpu":
        torch.accelerator.synchronize()


def barrier() -> None:
    dtf.barrier()


def cleanup() -> None:
    """The process group ends with the process, so this only waits for the others."""
    dtf.barrier()


def wrap_model(model: torch.nn.Module, use_fsdp: bool = True, dtype: str = "bfloat16") -> dtf.DistributedModel:
    """Sharded, in mixed precision; or else data-parallel, in the model's own."""
    if dtype not in _PRECISIONS:
        raise UsageError(f"dtype must be one of {', '.join(_PRECISIONS)}, not {dtype!r}.")
    if not use_fsdp:
        return dtf.DistributedModel(model)
    return dtf.DistributedModel(model, "sharded", precision=_PRECISIONS[dtype])


def init_device_mesh_safe(
    device_type: str, mesh_shape: tuple[int, ...], *, mesh_dim_names: tuple[str, ...] | None = None
) -> DeviceMesh:
    dtf.init()
    return init_device_mesh(torch.device(device_type).type, mesh_shape, mesh_dim_names=mesh_dim_names)


def get_logger(name: str | None = None, level: str | None = None, rank_zero_only: bool = True) -> logging.Logger:
    logger = dtf.get_logger(name or "ezpz", all_ranks=not rank_zero_only)
    if level:
        logger.setLevel(level.upper())
    return logger


class History(dtf.History):
    def __init__(
        self,
        keys: object = None,
        *,
        project_name: str | None = None,
        backends: str | Sequence[str] | None = None,
        config: object = None,
        outdir: str | os.PathLike[str] | None = None,
    ) -> None:
        names = [it.strip() for it in (backends.split(",") if isinstance(backends, str) else backends or ["auto"])]
        if "mlflow" in names:
            dtf.get_logger().warning("dtf has no tracker for MLflow. The metrics go to metrics.jsonl.")
        if project_name:
            os.environ["WANDB_PROJECT"] = project_name
        dtf.init()
        super().__init__(outdir, trackers=",".join(it for it in names if it not in ("csv", "mlflow")) or "none")

    def update(self, metrics: Mapping[str, Any], precision: int = 6, *, step: int | None = None, **_: Any) -> str:
        """Returns this rank's values as a line of text, for which it waits for the device."""
        self.log((0 if self._step is None else self._step + 1) if step is None else step, **metrics)
        values = {name: it.item() if getattr(it, "ndim", None) == 0 else it for name, it in metrics.items()}
        return " ".join(
            f"{name}={it:.{precision}f}" if isinstance(it, float) else f"{name}={it}" for name, it in values.items()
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
