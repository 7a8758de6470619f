"""The planner's memory estimates beside the stand-in's counts."""

import math
from dataclasses import dataclass, field
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import dtf
from dtf.cluster.device_specs import DEVICES
from dtf.parallel.expert import routed
from dtf.parallel.options import resolve
from dtf.parallel.planner.estimate import Cluster, estimates
from dtf.parallel.planner.workload import make_workload, token_example
from tests.standin_gpu.counts import count
from tests.standin_gpu.jobs import llama
from tests.standin_gpu.solo import among_stages, as_rank

pytestmark = pytest.mark.standin

#: How far an estimate may be from the count. One that is too low would let a job run out of memory.
MOST_BELOW, MOST_ABOVE = 0.02, 0.10


def from_config(name, **sizes):
    import transformers

    kind = getattr(transformers, name)
    return kind(kind.config_class(**sizes, use_cache=False))


def frozen_llama(**sizes):
    """Like LoRA, which needs PEFT: the backward pass goes through frozen bf16 blocks, and few weights are trained."""
    net = llama(**sizes).bfloat16().requires_grad_(False)
    for block in net.model.layers:
        block.self_attn.v_proj.requires_grad_()
    return net


MODELS = {
    "8B": llama,
    "four blocks": partial(llama, num_hidden_layers=4),
    "frozen": partial(frozen_llama, num_hidden_layers=4),
    "tied": partial(llama, num_hidden_layers=4, tie_word_embeddings=True),
    "GPT-2": partial(from_config, "GPT2LMHeadModel"),
    "T5": partial(from_config, "T5ForConditionalGeneration", decoder_start_token_id=0),
    "BART": partial(from_config, "BartForConditionalGeneration", encoder_layers=4, decoder_layers=4),
    "Mixtral": partial(from_config, "MixtralForCausalLM", num_hidden_layers=2),
    "Qwen3-MoE": partial(from_config, "Qwen3MoeForCausalLM", num_hidden_layers=4),
}


@dataclass
class Case:
    model: str
    sizes: dict = field(default_factory=dict)
    length: int = 8192
    rows: int = 1
    micro_batches: int = 1
    checkpointing: bool = False
    chunked_loss: bool = False
    packed: bool = False

    def __str__(self):
        options = [name for name in ("checkpointing", "chunked_loss", "packed") if getattr(self, name)]
        sizes = " ".join(f"{kind}={size}" for kind, size in self.sizes.items())
        return ", ".join([self.model, sizes, f"{self.micro_batches}x{self.rows}x{self.length}", *options])

    @property
    def parallelism(self):
        sharded = dtf.Sharded(self.sizes.get("sharded", 1), activation_checkpointing=self.checkpointing)
        return {**self.sizes, "sharded": sharded}

    @property
    def ranks(self):
        return math.prod(self.sizes.values())

    def find_documents(self, monkeypatch):
        """The stand-in has Transformers take every row for one document. Under context, dtf finds them itself."""
        if self.packed and "context" not in self.sizes:
            name = "transformers.masking_utils.find_packed_sequence_indices"
            monkeypatch.setattr(name, lambda positions: (positions == 0).cumsum(-1))

    def build(self):
        """The model on the meta device, and its arguments for a micro-batch."""
        with torch.device("meta"):
            net = MODELS[self.model]()
        example = token_example(net, self.rows, self.length)
        example = example if isinstance(example, dict) else {"input_ids": example}
        if self.packed:
            example["position_ids"] = (torch.arange(self.length) % (self.length // 4)).expand(self.rows, -1)
        return net, example


class GroupedProduct(torch.autograd.Function):
    """Allocates what `F.grouped_mm` does, whose kernel cannot be launched on the stand-in."""

    @staticmethod
    def forward(ctx, rows, weights):
        ctx.save_for_backward(rows, weights)
        return rows.new_empty(len(rows), weights.shape[-1])

    @staticmethod
    def backward(ctx, _):
        return tuple(map(torch.empty_like, ctx.saved_tensors))


def route_evenly(config, tokens):
    """Put equal counts of tokens in place of the zeros that the ranks read from each other."""
    experts = config.num_local_experts
    counts = [tokens * config.num_experts_per_tok // experts] * experts

    def find_routes(self, top_k_index):
        return routed._Routes(top_k_index.flatten().argsort(stable=True), [counts] * self._axis.size)

    routed.RoutedExperts._find_routes = find_routes


def loss_of(output, batch):
    return F.cross_entropy(output.logits.flatten(0, 1), batch["input_ids"].flatten())


def estimate(case):
    net, example = case.build()
    cluster = Cluster(DEVICES["h100"], case.ranks, 8, 12.5)
    data_size = case.ranks // math.prod(case.sizes.get(kind, 1) for kind in ("tensor", "pipeline", "context"))
    batch_size = case.rows * case.micro_batches * data_size
    options = dtf.Auto(example=example, batch_size=batch_size, chunked_loss=case.chunked_loss)
    work = make_workload(net, options, torch.bfloat16, cluster)
    found = list(estimates(resolve(case.sizes, case.ranks), work, cluster))[case.checkpointing]
    return found.peak_in_passes, found.peak


def peaks(case):
    """Of the second step: the peak of its passes, and that with the step of torch's default AdamW."""
    net, example = case.build()
    case.find_documents(pytest.MonkeyPatch())
    F.grouped_mm = lambda rows, weights, offs: GroupedProduct.apply(rows, weights)
    if "expert" in case.sizes:
        route_evenly(net.config, case.rows * case.length)
    if is_pipeline := "pipeline" in case.sizes:
        dtype = torch.bfloat16 if "sharded" in case.sizes else torch.float32
        among_stages(case.sizes["pipeline"], (case.rows, case.length, net.config.hidden_size), dtype)
    model = dtf.DistributedModel(net, case.parallelism, precision="bf16")
    model._document_masks._is_checked = True  # That check needs values.
    optimizer = torch.optim.AdamW(model.parameters())
    batch_size = case.rows * case.micro_batches * model.data_size
    data = [{name: tensor[0] for name, tensor in example.items()}] * batch_size

    def passes(step):
        if case.chunked_loss:
            step.forward_backward(dtf.CausalLMLoss())
        elif is_pipeline:
            step.forward_backward(loss_of, inputs=dict, weight=lambda _: 1)
        else:
            for batch in step:
                output = model(**batch)
                step.backward(loss_of(output, batch), 1)
                del output

    for step in dtf.Run(data, model, optimizer, steps=3, batch_size=batch_size, micro_batch_size=case.rows):
        in_passes, in_update = count(partial(passes, step)).peak_bytes, count(optimizer.step).peak_bytes
        optimizer.zero_grad()
        if step.number == 1:
            break
    return in_passes, max(in_passes, in_update)


def long(*cases):
    return [pytest.param(case, marks=pytest.mark.long) for case in cases]


SHORT, CHUNKED = partial(Case, "four blocks"), {"checkpointing": True, "chunked_loss": True}
CASES = [
    SHORT({"sharded": 8}),
    SHORT({"sharded": 2, "context": 2, "tensor": 2}, 32_768, chunked_loss=True, packed=True),
    SHORT({"pipeline": 2, "sharded": 4}, micro_batches=4),
    *long(
        SHORT({"data": 8}),
        SHORT({"data": 8}, **CHUNKED),
        SHORT({"sharded": 8}, micro_batches=2, chunked_loss=True, packed=True),
        SHORT({"data": 8, "sharded": 8}, micro_batches=2, checkpointing=True),
        SHORT({"tensor": 8}),
        SHORT({"tensor": 8}, 8190, chunked_loss=True),
        SHORT({"context": 8}),
        SHORT({"context": 16}, 65_536, chunked_loss=True),
        SHORT({"pipeline": 2}, micro_batches=4),
        SHORT({"pipeline": 2, "sharded": 2, "tensor": 2}, micro_batches=3, **CHUNKED),
        Case("frozen", {"data": 8}, chunked_loss=True),
        Case("frozen", {"sharded": 8}, **CHUNKED),
        Case("tied", {"sharded": 8}, **CHUNKED),
        Case("GPT-2", {"sharded": 8}, 1024, rows=8),
        Case("T5", {"data": 8}, 512, rows=16),
        Case("BART", {"sharded": 8}, 1024, rows=8, checkpointing=True),
        Case("BART", {"tensor": 4}, 1024, rows=8),
        Case("Mixtral", {"sharded": 8}, 4096),
        Case("Qwen3-MoE", {"sharded": 8}, 4096, **CHUNKED),
        Case("Mixtral", {"expert": 8}, 4096),
        Case("Mixtral", {"sharded": 2, "expert": 8}, 4096, **CHUNKED),
        Case("Qwen3-MoE", {"sharded": 2, "expert": 16}, 4096),
        Case("8B", {"sharded": 8}, 4096),
        Case("8B", {"sharded": 8}, **CHUNKED),
        Case("8B", {"tensor": 8}),
        Case("8B", {"sharded": 2, "context": 4}, 131_072, packed=True, **CHUNKED),
        Case("8B", {"sharded": 2, "tensor": 4}, chunked_loss=True),
        Case("8B", {"sharded": 2, "context": 2, "tensor": 2}, 32_768, **CHUNKED),
        Case("8B", {"pipeline": 2, "sharded": 4}, micro_batches=3, **CHUNKED),
    ),
]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_estimate_is_near_the_count(case, monkeypatch):
    case.find_documents(monkeypatch)
    first_and_last = (0, case.ranks - 1) if "pipeline" in case.sizes else (0,)
    counted = torch.tensor([as_rank(rank, case.ranks, peaks, case) for rank in first_and_last]).amax(0).tolist()
    pairs = list(zip(estimate(case), counted, strict=True))
    # The figures of docs/benchmarks.md.
    print(
        f"\n| {case} |", *(f"{size / 1e9:.1f} | {guess / 1e9:.1f} | {guess / size - 1:+.1%} |" for guess, size in pairs)
    )
    assert all(-MOST_BELOW <= guess / size - 1 <= MOST_ABOVE for guess, size in pairs)
