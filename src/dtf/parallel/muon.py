"""Muon (Jordan et al., 2024): torch's own on sharded matrices, and one optimizer for Muon and AdamW together."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from dtf.checkpoint.torch import names, pieces
from dtf.checkpoint.torch.weights.whole import unsplit_copy
from dtf.comm import compat
from dtf.errors import UsageError
from dtf.parallel import blocks
from dtf.parallel.ddp.grad_sync import GradSync
from dtf.parallel.mappings import DimSharding
from dtf.parallel.matrices import map_matrices, mesh_of_rows


def update_shards(
    original: Callable[..., None],
    parameters: list[Tensor],
    gradients: list[Tensor],
    momenta: list[Tensor],
    **group: Any,
) -> None:
    """In place of the `original` update of a group of torch's Muon, in which all ranks would work on every matrix.

    The arithmetic is torch's. Only the orthogonalisation needs whole matrices, and it takes and gives bf16.
    """
    cut_by_id = {key: cut for grad_sync in GradSync.live for key, cut in grad_sync.parallel_state.cuts.items()}
    cuts = [cut_by_id.get(id(parameter)) for parameter in parameters]
    if not any(cuts) and all(mesh_of_rows(parameter) is None for parameter in parameters):
        original(parameters, gradients, momenta, **group)
        return

    def direction(index: int) -> Tensor:
        momentum = momenta[index].lerp_(gradients[index], 1 - group["momentum"])
        update = gradients[index].lerp(momentum, group["momentum"]) if group["nesterov"] else momentum
        return update.to(torch.bfloat16, copy=True)

    # The ranks wait for each other after one matrix each, so matrices of like cost go together.
    order = sorted(range(len(parameters)), key=lambda index: -parameters[index].numel() * min(parameters[index].shape))
    lr = group["lr"].squeeze() if isinstance(group["lr"], Tensor) else group["lr"]
    kinds = list(zip(cuts, map(mesh_of_rows, parameters), strict=True))  # Experts have a mesh of their own.
    for cut, mesh in dict.fromkeys(kinds):
        alike = [index for index in order if kinds[index] == (cut, mesh)]
        updates = map_matrices(partial(_orthogonalise, cut, group), map(direction, alike))
        for index, update in zip(alike, updates, strict=True):
            rate = compat.muon_rate(lr, group["adjust_lr_fn"], torch.Size(pieces.whole_shape(parameters[index])))
            parameters[index].mul_(1 - lr * group["weight_decay"])
            parameters[index].add_(update, alpha=-rate)


def _orthogonalise(cut: DimSharding | None, group: dict[str, Any], matrix: Tensor) -> Tensor:
    """With a `cut`, `matrix` is a slice, and each of the tensor-parallel ranks works on the whole."""
    if cut is None:
        return compat.orthogonalise_as_muon(matrix, group)
    return cut.local_part(compat.orthogonalise_as_muon(cut.join(matrix), group))


class MuonAdamW(torch.optim.Optimizer):
    """Torch's Muon for the matrices in a model's blocks, and its AdamW for the other parameters, as one optimizer.

    `muon` and `adamw` are further arguments for each. `matrices` chooses other parameters for Muon. Muon's steps are
    scaled to the size of AdamW's (Liu et al., 2025), so that one `lr` suits both.
    """

    def __init__(
        self,
        model: nn.Module,
        lr: float = 1e-3,
        weight_decay: float = 0.1,
        *,
        muon: Mapping[str, Any] | None = None,
        adamw: Mapping[str, Any] | None = None,
        matrices: Iterable[Tensor] | None = None,
    ) -> None:
        if not hasattr(torch.optim, "Muon"):
            raise UsageError(f"MuonAdamW needs torch 2.9 or later, not {torch.__version__}.")
        if not isinstance(model, nn.Module):
            raise UsageError("MuonAdamW takes the model itself, and not its parameters, since it looks for the blocks.")
        chosen = _block_matrices(model) if matrices is None else list(matrices)
        if not chosen and (pieces.layout(model) or {}).get("pipeline", 1) == 1:  # A stage may have none.
            raise UsageError("MuonAdamW has no matrix for Muon. Give it the hidden layers' weights as matrices=[...].")
        taken = set(map(id, chosen))
        rest = [parameter for parameter in model.parameters() if id(parameter) not in taken]
        common: dict[str, Any] = {"lr": lr, "weight_decay": weight_decay}
        self._muon: dict[str, Any] = {**common, "adjust_lr_fn": "match_rms_adamw", **(muon or {})}
        self._adamw: dict[str, Any] = {**common, **(adamw or {})}
        groups: list[dict[str, Any]] = [{"params": chosen, "use_muon": True}, {"params": rest}]
        super().__init__(groups, {**common, "use_muon": False})

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_muon": self._muon, "_adamw": self._adamw}

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group for AdamW, or with `"use_muon": True` for Muon. It takes its defaults from `adamw` or `muon`."""
        # Torch's own classes check the arguments, and fill in the defaults.
        if param_group.get("use_muon"):
            super().add_param_group(torch.optim.Muon([param_group], **self._muon).param_groups[0])
        else:
            super().add_param_group(torch.optim.AdamW([param_group], **self._adamw).param_groups[0])

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update each group as torch's Muon or AdamW would."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        for group in self.param_groups:
            # Made anew, since loading a state replaces the groups and the state.
            inner = (torch.optim.Muon if group["use_muon"] else torch.optim.AdamW)([dict(group)])
            inner.state = self.state
            compat.step_without_hooks(inner)
        return loss


def _block_matrices(model: nn.Module) -> list[Tensor]:
    """This rank's 2-D parameters inside the model's repeated blocks, apart from embeddings and what is tied to one."""
    whole = unsplit_copy(names.unwrap(model))  # So that the choice is the same under every layout.
    inside = [block.module for found in blocks.block_lists(whole) for block in blocks.repeated(found)]
    wanted = {id(parameter) for block in inside for parameter in block.parameters() if parameter.dim() == 2}
    wanted -= {id(layer.weight) for layer in whole.modules() if isinstance(layer, nn.Embedding | nn.EmbeddingBag)}
    if not wanted:
        raise UsageError(
            "MuonAdamW finds no matrices in repeated blocks, such as a ModuleList of a transformer's layers. "
            "Give it the hidden layers' weights as matrices=[...]."
        )
    chosen = {name for name, parameter in whole.named_parameters() if id(parameter) in wanted}
    plain_names = [compat.uncompiled_name(name) for name, _ in names.unwrap(model).named_parameters()]
    return [parameter for name, parameter in zip(plain_names, model.parameters(), strict=True) if name in chosen]
