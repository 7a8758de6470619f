"""What an inner loop changes apart from its models' gradients, saved so that the loop can be undone."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from dtf.compress.codec_state import CodecState
from dtf.parallel.ddp.grad_sync import GradSync
from dtf.parallel.graph import edges_behind, leaves_of


class SavedState:
    """Copies of the models' buffers and of their codecs' state, and the gradients of tensors that are in no model."""

    def __init__(self, grad_syncs: Sequence[GradSync]) -> None:
        self._grad_syncs = grad_syncs
        self._buffers = [grad_sync.buffers.copies() for grad_sync in grad_syncs]
        # Sparse updates change their state only in the optimizer's step.
        reducers = [grad_sync.reducer for grad_sync in grad_syncs if not grad_sync.reducer.is_sparse]
        self._codecs = [_SavedCodecState(reducer.memory) for reducer in reducers]
        # Weak, since a pipeline's activations are such tensors too.
        self._other_gradients: Any = WeakIdKeyDictionary()

    def before_backward(self, outputs: list[Tensor]) -> None:
        """Save the gradients that the backward pass of `outputs` will add to outside the models."""
        for leaf in leaves_of(edges_behind(outputs)):
            if leaf not in self._other_gradients and not any(sync.has_hooks_on(leaf) for sync in self._grad_syncs):
                self._other_gradients[leaf] = None if leaf.grad is None else leaf.grad.clone()

    def restore(self) -> None:
        """Put everything back. This can be done more than once."""
        for grad_sync, copies in zip(self._grad_syncs, self._buffers, strict=True):
            grad_sync.buffers.restore(copies)
        for codec in self._codecs:
            codec.restore()
        for leaf, gradient in self._other_gradients.items():
            leaf.grad = None if gradient is None else gradient.clone()


class _SavedCodecState:
    """A copy of a codec's residuals and notes."""

    def __init__(self, state: CodecState) -> None:
        self._state, self._residuals, self._notes = state, _cloned(state.residuals), _cloned(state.notes)

    def restore(self) -> None:
        for name, residual in self._state.residuals.items():  # In place, since they are views of flat tensors.
            if name in self._residuals and self._residuals[name].shape == residual.shape:
                residual.copy_(self._residuals[name])
            else:
                residual.zero_()
        self._state.notes.clear()
        self._state.notes.update(_cloned(self._notes))


def _cloned(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor.clone() for name, tensor in tensors.items()}
