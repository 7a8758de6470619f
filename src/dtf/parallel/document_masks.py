"""Keeps attention within each document of a packed row, whose `position_ids` start again at each document.

Transformers builds such a mask by itself, but only in a call with no cache and no `attention_mask`, and only for some
families. So dtf sets those arguments, and tests once that a packed document gives what it would alone.
"""

import itertools
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from dtf.comm import generators
from dtf.comm.batches import tensors_in
from dtf.comm.world import island
from dtf.errors import UsageError
from dtf.parallel import blocks
from dtf.parallel.blocks import is_transformers
from dtf.parallel.context import Documents
from dtf.parallel.sequence import DOCUMENTS
from dtf.parallel.state import ParallelState
from dtf.rpc import control

#: The test's documents. Each row has one of the first two, and then the last.
_FIRST, _OTHER, _LAST = [0, 1, 0, 1], [3, 3, 2, 2], [2, 3, 2, 3]
_TEXT_ARGUMENTS = {"input_ids", "labels", "position_ids", "attention_mask"}
_WITH_ROWS = ("input_ids", "inputs_embeds", "position_ids")


class DocumentMasks:
    """Prepares a model's calls on packed rows, and refuses a model whose documents would see each other."""

    def __init__(self, module: nn.Module, parallel_state: ParallelState, call: Callable[[Any, Any], Any]) -> None:
        """`call(args, kwargs)` runs the model, for the test."""
        self._module, self._parallel_state, self._call, self._is_checked = module, parallel_state, call, False

    def check(self, kwargs: dict[str, Any]) -> None:
        """Test the model, if these keyword arguments are the first to hold packed rows. A pipeline cannot do it now."""
        if self._parallel_state.stages is None:
            self._check_if_packed(kwargs)

    def check_for_pipeline(self, batch: Any) -> None:
        """As `check`, but before the stages' passes, while all ranks are at the same place and have only the batch."""
        if isinstance(batch, Mapping) and is_transformers(self._module):
            self._check_if_packed(dict(batch))

    def arguments(self, kwargs: dict[str, Any]) -> dict[str, Any]:
        """The keyword arguments to call the model with, in place of the script's."""
        self.check(kwargs)
        if not self._may_be_packed(kwargs) or not _is_packed(kwargs):
            return kwargs
        if not self._is_checked:
            raise UsageError(
                "A pipeline trains on packed documents only if the model is from Transformers, and the batch is a dict "
                'with the position_ids, as from dtf.pack. Else use "data" or "sharded".'
            )
        return self._for_packed(kwargs)

    def _check_if_packed(self, kwargs: dict[str, Any]) -> None:
        if not self._is_checked and self._may_be_packed(kwargs) and self._is_packed_anywhere(_is_packed(kwargs)):
            self._check(kwargs)

    def _may_be_packed(self, kwargs: dict[str, Any]) -> bool:
        """From the arguments' names and shapes. A script that gives a mask for each pair of tokens knows its model."""
        positions, mask = kwargs.get("position_ids"), kwargs.get("attention_mask")
        if not isinstance(positions, Tensor) or positions.dim() != 2 or positions.is_meta:
            return False
        if any(kwargs.get(name) is not None for name in ("past_key_values", "cache")):
            return False
        if mask is not None and getattr(mask, "shape", ())[1:] != positions.shape[1:]:
            return False
        if is_transformers(self._module):
            return bool(self._module.can_generate())  # type: ignore[operator]
        return kwargs.keys() <= _TEXT_ARGUMENTS

    def _is_packed_anywhere(self, is_packed: bool) -> bool:
        """The ranks that share a sharded model or experts must run the test together."""
        if not self._parallel_state.in_lockstep:
            return is_packed
        return bool(control.current().gather_and_broadcast("the model's call", is_packed, any))

    def _for_packed(self, kwargs: dict[str, Any]) -> dict[str, Any]:
        kwargs = dict(kwargs)
        if (mask := kwargs.pop("attention_mask", None)) is not None and not mask.all():
            raise UsageError(
                "The batch has packed documents and an attention_mask, with which they would attend to each other. "
                "Leave out the mask, and let the position_ids start again at the padding, as dtf.pack does."
            )
        if not is_transformers(self._module):
            return kwargs
        kwargs["use_cache"] = False
        rows = max(len(tensor) for tensor in tensors_in([kwargs.get(name) for name in _WITH_ROWS]))
        positions = kwargs["position_ids"].expand(rows, -1)
        if self._parallel_state.mesh.size("context") > 1:
            # With any attention_mask, Transformers builds no mask for each pair of tokens from the positions.
            kwargs |= {
                DOCUMENTS: _document_lengths(positions),
                "attention_mask": torch.ones_like(positions, dtype=torch.bool),
            }
        elif "flash" in str(getattr(self._module.config, "_attn_implementation", "")):
            kwargs = _document_offsets(positions) | kwargs
        return kwargs

    def _check(self, kwargs: dict[str, Any]) -> None:
        config = getattr(self._module, "config", None)
        # DeepSeek-V4 compresses windows of a row's tokens, which are longer than the test's documents.
        if getattr(config, "compress_rates", None) or not self._passes_test(kwargs):
            name = getattr(config, "model_type", type(self._module).__name__)
            raise UsageError(
                f"In this model ({name}), a packed document would not give what it gives alone. The model does not "
                "start anew where position_ids return to 0. Use padded batches instead of dtf.pack."
            )
        self._is_checked = True

    def _passes_test(self, given: dict[str, Any]) -> bool:
        packed, is_narrow = self._last_document([_FIRST + _LAST, _OTHER + _LAST], given)
        swapped, _ = self._last_document([_OTHER + _LAST, _FIRST + _LAST], given)
        alone, _ = self._last_document([_LAST, _LAST], given)
        # Rounding differs only if the shapes of matrix products do, as those of a layer's experts can.
        rounding = 0.1 if is_narrow else 0.01
        has_experts = any("expert" in name for name, _ in self._module.named_modules())
        leak, change, size = torch.stack([(swapped - packed).norm(), (alone - packed).norm(), packed.norm()]).tolist()
        return bool(leak <= (rounding if has_experts else 1e-5) * size and change <= rounding * size)

    def _last_document(self, rows: list[list[int]], given: dict[str, Any]) -> tuple[Tensor, bool]:
        """What the last block, or else the model, makes of each row's last document, and whether it used 16 bits."""
        tokens, device = torch.tensor(rows, device="cpu"), island().device
        outputs: list[tuple[Any, bool]] = []

        def keep(_: nn.Module, __: Any, output: Any) -> None:
            outputs.append((output, torch.is_autocast_enabled(device.type)))

        # A vision tower has blocks too, which text does not reach.
        stacks, stages = list(map(blocks.repeated, blocks.block_lists(self._module))), self._parallel_state.stages
        with ExitStack() as context:
            for layer in self._module.modules():
                context.callback(setattr, layer, "training", layer.training)
                layer.training = False
            for last in [stack[-1].module for stack in stacks if stack] or [self._module]:
                context.enter_context(last.register_forward_hook(keep))
            with generators.preserved(device), torch.no_grad(), torch.compiler.set_stance("force_eager"):
                call = partial(self._call, *self._test_arguments(tokens, given))
                if stages is None:
                    call()
                else:
                    stages.evaluate(call)
        found, is_narrow = None, False
        for output, is_autocast in outputs[-1:]:
            if fitting := [hidden for hidden in tensors_in(output) if hidden.shape[:2] == tokens.shape]:
                found, is_narrow = fitting[0][:, -len(_LAST) :].double(), is_autocast or fitting[0].element_size() < 4
        if stages is not None:
            found, label = stages.from_last(torch.empty(0) if found is None else found, is_narrow)
            is_narrow = bool(label)
        if found is not None and found.numel():
            return found, is_narrow
        raise UsageError(
            "dtf cannot test that this model keeps packed documents apart: its last block gives no tensor of the shape "
            "(rows, tokens, ...). Pass the model an attention_mask for each pair of tokens, or use padded batches."
        )

    def _test_arguments(self, tokens: Tensor, given: dict[str, Any]) -> blocks.Arguments:
        """For a call on `tokens`, in the form of the script's own call."""
        places = torch.arange(tokens.shape[1], device="cpu").repeat(len(tokens), 1)
        kwargs = {"input_ids": tokens, "position_ids": places % len(_LAST)}
        if not is_transformers(self._module):
            kwargs |= {"labels": tokens} if "labels" in given else {}
            return () if "input_ids" in given else (kwargs.pop("input_ids"),), kwargs
        if tokens.shape[1] == len(_LAST):
            return (), {"input_ids": tokens, "use_cache": False}
        # Some hybrid models' kernels find the documents from these.
        offsets = {"seq_idx": (places // len(_LAST)).int(), **_document_offsets(kwargs["position_ids"])}
        return (), self._for_packed(kwargs | {name: value for name, value in offsets.items() if name in given})


def _is_packed(kwargs: dict[str, Any]) -> bool:
    """Whether a document starts right after another, and not after padding."""
    starts = kwargs["position_ids"][:, 1:] == 0
    if (mask := kwargs.get("attention_mask")) is not None:
        is_real = mask.to(starts.device).bool()
        starts = starts & is_real[:, 1:] & is_real[:, :-1]
    return bool(starts.any())


def _document_lengths(positions: Tensor) -> Documents:
    """For each row, the lengths of its documents."""
    ends = [[*((row[1:] == 0).nonzero().flatten() + 1).tolist(), len(row)] for row in positions.cpu()]
    return tuple(tuple(stop - start for start, stop in itertools.pairwise([0, *row])) for row in ends)


def _document_offsets(positions: Tensor) -> dict[str, Any]:
    """For FlashAttention, which finds the documents by itself only in a batch of one row."""
    lengths = list(itertools.chain.from_iterable(_document_lengths(positions)))
    offsets, longest = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device="cpu"), max(lengths)
    return {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets, "max_length_q": longest, "max_length_k": longest}
