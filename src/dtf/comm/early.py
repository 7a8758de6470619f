"""Starts the recording of meta tensors once both dtf and torch are imported, in either order. It does not load torch.

A script may build its model on the meta device before it first uses dtf.
"""

import functools
import sys
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any


def start_with_torch() -> None:
    """Start the recording now if torch is imported, and else as soon as it is."""
    if sys.modules.get("torch") is None:
        sys.meta_path.insert(0, _TorchFinder())
    else:
        _start_recording()


class _TorchFinder:
    """Finds torch as Python would, with a loader that starts the recording afterwards."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target) if name == "torch" else None
        if spec is not None and spec.loader is not None:
            load = spec.loader.exec_module

            def load_and_start(module: ModuleType) -> None:
                load(module)
                _start_recording()

            vars(spec.loader)["exec_module"] = load_and_start
        return spec


def _start_recording() -> None:
    """Have every later `with torch.device("meta")` block of this process recorded.

    This names torch's private DeviceContext itself, since it runs inside `import torch`, where `compat` may be only
    half imported.
    """
    torch, context = sys.modules["torch"], import_module("torch.utils._device").DeviceContext
    construct = context.__init__

    @functools.wraps(construct)
    def construct_recording(self: Any, device: Any) -> None:
        construct(self, device)
        if self.device.type == "meta" and not torch.compiler.is_compiling():
            # Only now, since torch's own import may have begun in one of the modules that this one needs.
            import_module("dtf.comm.deferred_init").record_in(self)

    context.__init__ = construct_recording
