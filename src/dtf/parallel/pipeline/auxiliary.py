"""What blocks give for an auxiliary loss: scalars beside their hidden states, and Transformers' router logits.

These travel with the activation to the last stage, where the model's own code computes its loss from all of them.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor, nn

from dtf.comm import compat
from dtf.parallel import blocks

#: The tensors that travel beside the activation. The key is `block * _PLACES + the tensor's index in its output`.
Extras = dict[int, Tensor]
#: The number of keys that each block has. Its last key is for its router's logits.
_PLACES = 64
#: Transformers' option, in a call or in a config.
ROUTER_LOGITS = "output_router_logits"


def _find_routers(module: nn.Module, stack: Sequence[blocks.Block]) -> dict[int, tuple[nn.Module, int]]:
    """By the number of its block, each layer whose logits Transformers collects, and their place in its output."""
    recorders = (getattr(layer, "can_record_outputs", {}).get("router_logits") for layer in module.modules())
    recorder = next((found for found in recorders if getattr(found, "target_class", None)), None)
    if recorder is None:
        return {}
    wanted = f".{(recorder.layer_name or '').strip('.')}."
    routers = [
        (number, layer)
        for number, block in enumerate(stack)
        for name, layer in block.module.named_modules(prefix=block.name)
        if isinstance(layer, recorder.target_class) and (wanted == ".." or wanted in f".{name}.")
    ]
    has_one_each = len(dict(routers)) == len(routers)
    return {number: (layer, recorder.index) for number, layer in routers} if has_one_each else {}


class AuxiliaryOutputs:
    """Collects the extras of this rank's blocks, and hands those of skipped blocks to the model."""

    def __init__(self, module: nn.Module, stack: Sequence[blocks.Block]) -> None:
        self._routers = _find_routers(module, stack)
        self.has_routers = bool(self._routers)
        #: The extras that the running pass has received or collected so far. None outside a pass.
        self.extras: Extras | None = None
        #: Whether the running pass has `output_router_logits`.
        self.wants_router_logits = False
        self._logits: Tensor | None = None
        for number, block in enumerate(stack):
            block.module.register_forward_hook(partial(self._after_block, number))
        for router, index in self._routers.values():
            router.register_forward_hook(partial(self._after_router, index))

    def restore(self, number: int, output: Any) -> Any:
        """In place of a call of an earlier stage's block: its `output`, with the extras that were received."""
        extras, first = self.extras or {}, number * _PLACES
        if (logits := extras.get(first + _PLACES - 1)) is not None:
            router, _ = self._routers[number]
            with blocks.replacing_forwards({router: lambda: logits}):
                router()  # Transformers collects the logits in a hook.
            self._logits = None
        if isinstance(output, tuple):
            return self._with_extras(number, output)
        return output

    def _with_extras(self, number: int, output: tuple[Any, ...]) -> tuple[Any, ...]:
        """The model gets copies, since each stage would repeat a change that it makes in place."""
        extras = [(self.extras or {}).get(number * _PLACES + place) for place in range(len(output))]
        return tuple(item if extra is None else extra.clone() for item, extra in zip(output, extras, strict=True))

    def _after_router(self, index: int, _: nn.Module, __: Any, output: Any) -> None:
        # This hook may run inside a compiled block. Using the block's number here would need a graph for each block.
        if self.wants_router_logits:
            self._logits = output[index] if isinstance(output, tuple) else output

    def _after_block(self, number: int, _: nn.Module, __: Any, output: Any) -> Any:
        logits, self._logits = self._logits, None
        if self.extras is None or compat.in_backward():
            return None
        if logits is not None:
            self.extras[(number + 1) * _PLACES - 1] = logits
        if type(output) is not tuple:
            return None
        for place, item in enumerate(output):
            if place and isinstance(item, Tensor) and item.numel() == 1 and item.is_floating_point():
                self.extras[number * _PLACES + place] = item
        return self._with_extras(number, output)
