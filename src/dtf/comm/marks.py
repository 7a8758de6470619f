"""The attributes that dtf sets on a script's own modules, tensors and optimizers.

A weak dictionary could replace none of them. Each must follow its object into a copy or a pickle, can refer back to
its object, or is on a tensor that only autograd may still hold.
"""

from typing import Any

PREFIX = "_dtf_"

#: On a wrapped module: its GradSync, which so lives exactly as long as the module.
GRAD_SYNC = "_dtf_grad_sync"
#: On a module from the meta device, or after a failed load: the names of its tensors that have no values.
UNSET = "_dtf_unset"
#: On each layer of a split model: the layout's sizes, and what wrapping did to the layer's own tensors.
LAYOUT, RECORD = "_dtf_layout", "_dtf_record"
#: On an embedding with a `max_norm`: which rows it has looked up.
ROWS = "_dtf_rows"
#: On a linear layer with a 4-bit weight: the shape of that weight before it was packed.
NF4_SHAPE = "_dtf_nf4_shape"
#: On a tensor: its ShardSpec.
PIECE = "_dtf_piece"
#: On a buffer that another pipeline stage keeps up to date. Checkpoints take it from that stage.
SPARE = "_dtf_spare"
#: On a random weight of a parity check, which no loss may reach.
PARITY_WEIGHT = "_dtf_parity_weight"
#: On an attached optimizer: its OptimizerGuard.
GUARD = "_dtf_guard"
#: On a MovingAverage: the model whose weights it averages.
AVERAGED = "_dtf_averaged"


def grad_sync_of_wrapper(module: object) -> Any:
    """A DistributedModel's GradSync, or None for another module. A public attribute would hide the wrapped module's."""
    return vars(module).get("_grad_sync")
