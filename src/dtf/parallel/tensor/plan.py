"""Which layers to split, and which way.

A *column* layer is split by its outputs and a *row* layer by its inputs. Any such choice is correct, since a layer
can always take and give whole tensors. A good one pairs them in a *region*, inside which the activations stay split.
"""

import functools
import re
from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from dtf.checkpoint.format.shard_spec import Span, chunk
from dtf.comm import compat
from dtf.comm.mesh import Axis
from dtf.errors import UsageError
from dtf.parallel import blocks
from dtf.parallel.mappings import DimSharding
from dtf.parallel.options import LayoutError, Tensor
from dtf.parallel.tensor.linear import base_of, is_linear, is_transposed, split_dims

#: Attributes by which attention knows its heads.
HEAD_COUNT = re.compile(r"((n|num)_?(attention_|q_|query_|kv_|key_value_|local_|local_kv_)?heads?|heads|kv_heads)")
#: Attributes by which a module knows the width of its activations.
WIDTH = re.compile(r"split_size|embed_dim|n_embd|all_head_size|inner_dim|d_model|hidden_size|(q|kv)_size|dim")
_HEAD_WIDTH = re.compile(r"(attention_)?head_(dim|width|size)|(d|dim)_(head|k|kv)|key_value_proj_dim")
_ROW_NAME = re.compile(r"w?o|(o|c|out|output|down)_?proj|proj|(\w+_)?out(put)?(_\w+)?|dense|fc2|linear2|w2")
_ELEMENTWISE = (nn.ReLU, nn.GELU, nn.SiLU, nn.Tanh, nn.Sigmoid, nn.LeakyReLU, nn.ELU, nn.Mish, nn.Identity, nn.Dropout)


@dataclass(frozen=True)
class LayerSplit:
    """How one layer is split over the tensor-parallel ranks."""

    #: "column", "row", "attention" for torch's MultiheadAttention, and for the vocabulary "embedding" or "logits".
    role: str
    #: The widths of the parts that are fused along the split dimension. Each rank gets a slice of each.
    parts: tuple[int, ...]

    def spans(self, rank: int, size: int) -> list[Span]:
        """The ranges of the split dimension that `rank` holds, of `size` ranks."""
        starts = [sum(self.parts[:number]) for number in range(len(self.parts))]
        runs = (chunk(width, rank, size) for width in self.parts)
        return [(at + start, at + stop) for at, (start, stop) in zip(starts, runs, strict=True)]

    @functools.cache  # noqa: B019  A model has only a few different cuts.
    def sharding(self, dim: int, axis: Axis) -> DimSharding:
        """This cut, along `dim`. Equal cuts give the very same object."""
        return DimSharding(axis, dim, [self.spans(rank, axis.size) for rank in range(axis.size)])


@dataclass
class TensorPlan:
    """Which of a model's layers tensor parallelism splits, and how they pair up."""

    cuts: dict[str, LayerSplit] = field(default_factory=dict)
    #: Each module whose own code runs between its columns and rows, with their names.
    regions: dict[str, list[str]] = field(default_factory=dict)
    #: The layers of a Sequential that are known to be a pair.
    paired: set[str] = field(default_factory=set)
    #: The layers with a matrix that every rank holds whole.
    whole: list[str] = field(default_factory=list)
    #: Whether a head that is split by the vocabulary returns its logits as a DTensor in training.
    splits_logits: bool = False

    def split_parameters(self, module: nn.Module) -> dict[str, tuple[int, LayerSplit]]:
        """By name, the dimension along which each is split."""
        found = {}
        for name, cut in self.cuts.items():
            layer, prefix = module.get_submodule(name), f"{name}." if name else ""
            if cut.role == "attention":
                found[f"{prefix}out_proj.weight"] = 1, LayerSplit("row", cut.parts[:1])
                dims = {"in_proj_weight": 0, "in_proj_bias": 0}
            else:
                dims = split_dims(layer, is_row=cut.role == "row")
            held = dict(layer.named_parameters())
            found |= {prefix + key: (dim, cut) for key, dim in dims.items() if key in held}
        return found


def make_plan(module: nn.Module, options: Tensor, size: int) -> TensorPlan:
    """Plan the split over `size` ranks: by `options.plan`, else the model's own plan, else its names and shapes."""
    layers = dict(module.named_modules())
    patterns = blocks.matching(options.plan, layers, "The tensor plan")
    requested = {name: options.plan[pattern] for name, pattern in patterns.items()}
    kept = [name for name, role in requested.items() if role == "replicate"]
    owners: dict[int, set[int]] = {}
    for _, layer, _, tensor in blocks.slots(module):
        owners.setdefault(id(tensor), set()).add(id(layer))
    splittable = {
        name: layer for name, layer in layers.items() if not any(blocks.within(name, outer) for outer in kept)
    }
    linear: dict[str, Any] = {}
    for name, layer in splittable.items():  # An adapter's own layers are split together with it.
        if not blocks.enclosing(name, linear) and is_linear(layer) and len(owners[id(base_of(layer).weight)]) == 1:
            linear[name] = layer
    splittable = {name: layer for name, layer in splittable.items() if blocks.enclosing(name, linear) in (None, name)}
    for name, role in requested.items():
        if role != "replicate" and (name not in linear or (isinstance(role, str) and role not in ("column", "row"))):
            raise UsageError(
                f'The tensor plan makes {name} {role!r}. An untied Linear layer can be "column", "row" or a tuple of '
                'widths, and any module "replicate".'
            )
    plan, stack = TensorPlan(), blocks.repeated(blocks.main_stack(module))
    plan.splits_logits = options.loss
    outer = {name: layer for name, layer in splittable.items() if not blocks.enclosing(name, dict(stack))}
    # Other models may read their embedding's weight directly, and would silently get another token's row.
    is_known = blocks.is_transformers(module) and module.can_generate() and not module.config.is_encoder_decoder  # type: ignore[operator, union-attr]
    if options.loss or is_known:
        plan.cuts |= _vocabulary_cuts({name: outer[name] for name in outer if name not in requested}, owners, size)
    if options.loss and not plan.cuts:
        raise LayoutError(
            f"Tensor(loss=True) needs an Embedding, and a last Linear layer with as many outputs: {size} or more."
        )
    for name, layer in splittable.items():
        if type(layer) is nn.MultiheadAttention and layer.in_proj_weight is not None:
            if layer.bias_k is None and not layer.add_zero_attn:
                _require_divisible(name, layer.num_heads, "heads", size)
                plan.cuts[name] = LayerSplit("attention", (layer.embed_dim,) * 3)
            linear.pop(f"{name}.out_proj", None)
    linear = {name: layer for name, layer in linear.items() if name not in plan.cuts}
    roles = {**_transformers_plan(module, linear), **requested}
    listed = [block.name for found in blocks.block_lists(module) for block in found]
    for name, layer in splittable.items():
        children = {child: linear[child] for child in linear if child and child.rpartition(".")[0] == name}
        holds_blocks = any(block != name and blocks.within(block, name) for block in listed if children)
        if isinstance(layer, nn.Sequential):
            free = {child: children[child] for child in children if child not in requested}
            _pair_in_sequence(plan, name, layer, free, size)
        elif len(children) > 1 and not isinstance(layer, nn.ModuleDict) and not holds_blocks:
            _pair_in_region(plan, name, layer, children, roles, size)
    for name, layer in linear.items():
        role = "row" if roles.get(name) == "row" else "column"
        if name not in plan.cuts and (width := _widths(layer)[0 if role == "row" else 1]) % size == 0:
            plan.cuts[name] = LayerSplit(role, (width,))
    _check_unsplit(plan, module, splittable, [block.name for block in stack], requested, size)
    return plan


def _check_unsplit(
    plan: TensorPlan, module: nn.Module, splittable: dict[str, Any], stack: list[str], requested: Any, size: int
) -> None:
    split = {name.rpartition(".")[0] for name in plan.split_parameters(module)}
    for name, layer in splittable.items():
        if name in split or not any(sum(length > 1 for length in p.shape) > 1 for p in layer.parameters(False)):
            continue
        if not plan.cuts or name in requested or any(blocks.within(name, block) for block in stack):
            pattern = _for_all_blocks(name, stack, splittable)
            raise LayoutError(
                f"Tensor parallelism cannot split {name or 'the model'}, a {type(layer).__name__}, over {size} ranks. "
                f'To keep it whole on each, use dtf.Tensor(plan={{"{pattern}": "replicate"}}).'
            )
        plan.whole.append(name)
    if not plan.cuts:
        raise LayoutError("Tensor parallelism finds no Linear layer to split.")


def _for_all_blocks(name: str, stack: list[str], layers: Container[str]) -> str:
    """A pattern for this layer in every block, if all have it; else its name."""
    if len(stack) < 2 or (block := blocks.enclosing(name, stack)) is None:
        return name
    inside = name.removeprefix(block)
    return re.sub(r"\d+$", "*", block) + inside if all(other + inside in layers for other in stack) else name


def _transformers_plan(module: nn.Module, linear: dict[str, Any]) -> dict[str, str]:
    """The roles that a Transformers model's `_tp_plan` gives its layers."""
    roles: dict[str, str] = {}
    for prefix, model in module.named_modules():
        for pattern, style in (vars(model).get("_tp_plan") or {}).items():
            if found := re.search("(col|row)wise", str(style)):
                names = (name for name in linear if blocks.fits(name, f"{prefix}.{pattern}".lstrip(".")))
                roles |= dict.fromkeys(names, "row" if found[1] == "row" else "column")
    return roles


def _pair_in_region(
    plan: TensorPlan, name: str, region: nn.Module, children: dict[str, Any], roles: Any, size: int
) -> None:
    width = _widths(next(iter(children.values())))[0]
    pairs: list[tuple[list[str], str]] = []
    columns: list[str] = []
    for child, layer in children.items():
        inputs, outputs = _widths(layer)
        named = _ROW_NAME.fullmatch(child.rpartition(".")[2]) or child == list(children)[-1]
        looks_like_row = columns and (inputs != width or (named and outputs == width))
        if roles.get(child, "row" if looks_like_row else "column") == "row":
            pairs.append((columns, child))
            columns = []
        else:
            columns.append(child)
    if not pairs or not all(before for before, _ in pairs):
        return
    pairs[-1][0].extend(columns)
    cuts, has_heads = {}, any(HEAD_COUNT.fullmatch(key) or _HEAD_WIDTH.fullmatch(key) for key in vars(region))
    for before, row in pairs:
        inner = _widths(children[row])[0]
        cuts[row] = LayerSplit("row", (inner,))
        for column in before:
            given, outputs = roles.get(column, ""), _widths(children[column])[1]
            is_all_of_attention = has_heads and [column] == pairs[0][0]
            parts = _fused(outputs, inner, is_all_of_attention) if isinstance(given, str) else tuple(given)
            if sum(parts) != outputs:
                raise UsageError(f"The tensor plan gives {column} parts of {sum(parts)} outputs, but it has {outputs}.")
            cuts[column] = LayerSplit("column", parts)
    _check_heads(name, region, [part for column in pairs[0][0] for part in cuts[column].parts], size)
    for child, cut in cuts.items():
        for part in cut.parts:
            _require_divisible(child, part, "features", size)
    plan.cuts |= cuts
    plan.regions[name] = list(cuts)


def _pair_in_sequence(
    plan: TensorPlan, name: str, sequence: nn.Sequential, children: dict[str, Any], size: int
) -> None:
    column = None
    for key, layer in compat.child_table(sequence).items():
        child = f"{name}.{key}".lstrip(".")
        if child in children and column is not None:
            parts = (_widths(children[child])[0],)
            plan.cuts |= {column: LayerSplit("column", parts), child: LayerSplit("row", parts)}
            plan.paired |= {column, child}
            column = None
        elif child in children:
            column = child if _widths(children[child])[1] % size == 0 else None
        elif type(layer) not in _ELEMENTWISE:
            column = None


def _vocabulary_cuts(layers: dict[str, Any], owners: dict[int, set[int]], size: int) -> dict[str, LayerSplit]:
    """The cuts of a language model's head and embedding. `owners` has the layers of each tensor, all by their ids."""
    heads = [name for name, layer in layers.items() if type(base_of(layer)) is nn.Linear]
    if not heads or type(head := layers[heads[-1]]) is not nn.Linear:
        return {}
    words = head.out_features
    tables = {
        name: layer
        for name, layer in layers.items()
        if type(layer) is nn.Embedding and layer.num_embeddings == words
        if layer.max_norm is None and not layer.scale_grad_by_freq
    }
    tied = {name: table for name, table in tables.items() if table.weight is head.weight}
    chosen = tied or dict(list(tables.items())[:1])
    members = {id(layer) for layer in (head, *chosen.values())}
    is_tied_elsewhere = any(owners[id(layer.weight)] - members for layer in (head, *chosen.values()))
    if not chosen or is_tied_elsewhere or chunk(words, size - 1, size)[0] == words:
        return {}
    return {heads[-1]: LayerSplit("logits", (words,)), **dict.fromkeys(chosen, LayerSplit("embedding", (words,)))}


def _fused(outputs: int, inner: int, is_all_of_attention: bool) -> tuple[int, ...]:
    """Queries, keys and values in one layer, or equal parts such as a gate and its input."""
    if is_all_of_attention and outputs > inner and (outputs - inner) % 2 == 0:
        return inner, (outputs - inner) // 2, (outputs - inner) // 2
    return (outputs,) if outputs % inner else (inner,) * (outputs // inner)


def _check_heads(name: str, region: nn.Module, parts: Sequence[int], size: int) -> None:
    numbers = {key: value for key, value in vars(region).items() if type(value) is int and value > 0}
    counts = [value for key, value in numbers.items() if HEAD_COUNT.fullmatch(key)]
    for width in (value for key, value in numbers.items() if _HEAD_WIDTH.fullmatch(key)):
        counts += [part // width for part in parts if part % width == 0]
    for count in counts:
        _require_divisible(name, count, "heads", size)


def _require_divisible(name: str, count: int, what: str, size: int) -> None:
    if count % size:
        raise LayoutError(f"{name or 'The model'} has {count} {what}, which do not divide among {size} ranks.")


def _widths(layer: Any) -> tuple[int, int]:
    """The layer's numbers of input and output features."""
    first, second = base_of(layer).weight.shape
    return (first, second) if is_transposed(base_of(layer)) else (second, first)
