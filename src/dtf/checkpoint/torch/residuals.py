"""What compression keeps on each worker, into and out of a checkpoint.

Workers with one *place* hold the same part of the model. On another number of them, old worker i hands its residuals
to new worker i modulo their number, so that the sum of what is still owed stays the same.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from dtf.checkpoint.torch import names
from dtf.comm import compat
from dtf.compress.codec import Compressor
from dtf.compress.codec_state import CodecState
from dtf.compress.reducer import Reducer
from dtf.compress.updates import OWN_STATE
from dtf.log import get_logger

log = get_logger()


class ResidualState:
    """Saves and loads one model's error-feedback residuals, and the codec that dtf has chosen for it."""

    def __init__(self, model: nn.Module, optimizers: Sequence[torch.optim.Optimizer]) -> None:
        self._module, self._optimizers = names.unwrap(model), optimizers

    @property
    def _reducer(self) -> Reducer:
        return names.reducer_of(self._module)

    @property
    def differ_between_ranks(self) -> bool:
        return self._reducer.has_residuals

    def state(self) -> dict[str, Any] | None:
        """The state to save, with this rank's entry only. The ranks' states are merged later."""
        reducer, places = self._reducer, {}
        if self.differ_between_ranks and reducer.worker is not None:
            worker = reducer.worker
            moments = dict(self._moments()) if worker else {}  # The first's are in the optimizer's state.
            own = {"residuals": reducer.memory.residuals, "notes": reducer.memory.notes, "optimizer": moments}
            places[reducer.place] = {str(worker): own}
        return {"codec": _name(reducer.codec), "ranks": reducer.peers.size, "places": places} if reducer.tiers else None

    def unwanted(self, outline: Any) -> Iterator[Any]:
        """The nodes of the stored tensors that are for other ranks."""
        inherited, template = self._sources(outline)
        for workers in outline["places"].values() if outline else ():
            for worker in workers.values():
                if not any(worker is wanted for wanted in (*inherited, template)):
                    yield from (node for nodes in worker.values() for node in nodes.values())

    def load(self, stored: Any) -> None:
        """Take this rank's share of the stored residuals. Call it after loading the optimizers."""
        reducer, codec = self._reducer, self._codec_after(stored)
        if codec is not reducer.codec:
            log.info("As before the checkpoint, gradients travel %s.", f"as {codec}" if codec else "uncompressed")
        inherited, template = self._sources(stored)
        if stored and stored["places"] and template is None:
            log.info("The checkpoint's residuals of %s do not suit this job, and are dropped.", stored["codec"])
        reducer.codec, reducer.memory = codec, CodecState()
        for worker in inherited:
            for name, owed in worker["residuals"].items():
                reducer.memory.residuals[name] = owed + reducer.memory.residuals.get(name, 0)
        if template is not None:
            reducer.memory.notes = template["notes"]
            for name, moment in self._moments():
                moment.copy_(template["optimizer"].get(name, moment))

    def _codec_after(self, stored: Any) -> Compressor | None:
        """The codec to go on with. One that dtf has chosen stays for as long as the job keeps its size."""
        reducer = self._reducer
        choices = {_name(codec): codec for codec in (None, *reducer.candidates)} if reducer.candidates else {}
        is_kept = stored and stored["ranks"] == reducer.peers.size and stored["codec"] in choices
        return choices[stored["codec"]] if is_kept else reducer.codec

    def _sources(self, stored: Any) -> tuple[list[Any], Any]:
        """The stored workers whose residuals this rank takes, and the one from which it takes the rest."""
        reducer = self._reducer
        if not stored or not reducer.tiers or reducer.worker is None:
            return [], None
        if stored["codec"] != _name(self._codec_after(stored)):
            return [], None
        workers = stored["places"].get(reducer.place, {})
        inherited = [workers[str(number)] for number in range(reducer.worker, len(workers), reducer.tiers.workers)]
        return inherited, inherited[0] if inherited else workers.get("0")

    def _moments(self) -> Iterator[tuple[str, torch.Tensor]]:
        if not self._reducer.is_sparse:
            return
        for name, parameter in names.grad_sync_of(self._module).named_parameters():
            for state in (optimizer.state.get(parameter, {}) for optimizer in self._optimizers):
                yield from ((f"{name}/{key}", compat.local(state[key])) for key in OWN_STATE if key in state)


def _name(codec: Compressor | None) -> str | None:
    return None if codec is None else str(codec)
