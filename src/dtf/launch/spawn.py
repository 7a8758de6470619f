"""Run a function on several local ranks, from a script or a notebook."""

import marshal
import os
import signal
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any, TypeVar, cast

import cloudpickle

from dtf import rundir
from dtf.errors import DtfError, UsageError, require_int
from dtf.launch.agent.supervisor import supervise
from dtf.launch.plan import LaunchPlan, local_resources
from dtf.rpc import serialization

Result = TypeVar("Result")
#: Makes the call in the folder that is its argument, and leaves the result there.
SERVE = "from dtf.launch.spawn import _serve; _serve()"


def spawn(fn: Callable[..., Result], *args: Any, n: int = 2, oversubscribe: bool = False) -> Result:
    """Call `fn(*args)` on `n` new ranks of this machine, and return rank 0's result.

    The result may hold tensors, arrays, numbers and strings, in dicts, lists and tuples. If a rank fails,
    its error is raised as a DtfError. An interrupt stops the ranks and then raises KeyboardInterrupt.
    """
    if not callable(fn):
        raise UsageError(f"spawn takes a function, not {type(fn).__name__}. Write spawn(train, arg), not train(arg).")
    if "DTF_SPAWNED" in os.environ:
        raise UsageError("spawn was called inside a spawned rank. Put the call under `if __name__ == '__main__':`.")
    require_int("n", n)
    with tempfile.TemporaryDirectory(prefix="dtf-") as folder:
        write_call(fn, args, Path(folder))
        env = {
            **os.environ,
            "DTF_SPAWNED": "1",
            "PYTHONPATH": os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path),
        }
        command = [sys.executable, "-c", SERVE, folder]
        program = rundir.program_name(getattr(fn, "__name__", "spawn"))
        plan = LaunchPlan(command, program, int(n), oversubscribe=oversubscribe, keyboard=False, env=env)
        outcome = supervise(plan, local_resources(plan))
        if outcome.signal == signal.SIGINT:
            raise KeyboardInterrupt
        if outcome.signal is not None:
            raise SystemExit(128 + outcome.signal)
        if outcome.failure is not None:
            raise DtfError(f"{outcome.failure.summary}.\n{outcome.failure.error}".rstrip())
        result = Path(folder, "result")
        return cast(Result, serialization.unpack(result.read_bytes()) if result.exists() else None)


def write_call(fn: Callable[..., Any], args: tuple[Any, ...], folder: Path, *, to_cpu: bool = False) -> set[str]:
    """Pickle the call `fn(*args)` into `folder`, and return the names of the modules that it refers to.

    With `to_cpu`, its tensors load on a machine without their device.
    """
    modules, torch = set(), sys.modules.get("torch")

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        """Keeps file names for tracebacks, moves tensors to the CPU if asked, and notes the modules in use."""

        def reducer_override(self, value: Any) -> Any:
            if isinstance(value, CodeType):  # cloudpickle would drop the file's name, which tracebacks need.
                return marshal.loads, (marshal.dumps(value),)
            if to_cpu and torch and type(value) is torch.Tensor and value.device.type not in ("cpu", "meta"):
                return value.detach().cpu().requires_grad_(value.requires_grad).__reduce_ex__(self.proto)
            if isinstance(value, type | FunctionType | ModuleType):
                modules.add(value.__name__ if isinstance(value, ModuleType) else str(value.__module__))
            return super().reducer_override(value)

    with (folder / "call").open("wb") as file:
        try:
            Pickler(file).dump((fn, args))
        except Exception as error:
            raise UsageError(
                f"The function cannot be sent to the ranks: {error}. Create that object inside the function."
            ) from error
    return modules


def _serve() -> None:
    folder = Path(sys.argv.pop()).absolute()
    fn, args = cloudpickle.loads((folder / "call").read_bytes())
    result = fn(*args)
    if os.environ["RANK"] == "0":
        (folder / "result").write_bytes(serialization.pack(result, "the function's result"))
