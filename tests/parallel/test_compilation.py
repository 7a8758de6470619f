"""What `compile=True` compiles of a split model, and with which options."""

import copy
import re

import pytest
import torch

import dtf
from dtf.comm import compat
from tests.lab import layouts
from tests.lab.marks import long
from tests.lab.models import mlp
from tests.lab.ranks import alone, on_ranks


def own_loss(name, tokens):
    return {"tokens": tokens, "targets": tokens} if name == "gpt" else {"input_ids": tokens, "labels": tokens}


def train(name, parallelism):
    """With the model's own loss. Returns the weights, and the code of each graph with the options that it got."""
    graphs = []

    def backend(graph, _, **options):
        graphs.append((graph.code, options))
        return graph

    net, tokens = layouts.build(name), torch.arange(32).view(4, 8)
    compiled = torch.compile(net, backend=backend, options={"mine": 1}, dynamic=False, fullgraph=True)
    model = dtf.DistributedModel(net if parallelism is None else compiled, parallelism or "data")
    optimizer = layouts.adam(model)
    for step in dtf.Run(tokens, model, optimizer, steps=3, batch_size=4, micro_batch_size=2):
        if step.number == 2:
            graphs_before = len(graphs)
        step.forward_backward(lambda output, _: getattr(output, "loss", output), inputs=lambda x: own_loss(name, x))
        optimizer.step()
        optimizer.zero_grad()
    assert len(graphs) == graphs_before
    return dict(model.state_dict()), graphs


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "kind"),
    [
        *[("gpt", "pipeline"), ("llama-64", "sharded")],
        *long(("gpt", "sharded"), ("gpt", "tensor"), ("gpt", "context"), ("gpt2", "sharded")),
        *long(*(("llama-64", kind) for kind in ("tensor", "pipeline", "context"))),
    ],
)
def test_the_blocks_and_the_loss_are_compiled_with_the_scripts_options(name, kind):
    state, graphs = on_ranks(2, train, name, kind)[-1]
    # Transformers computes its loss in float32.
    torch.testing.assert_close(state, alone(train, name, None)[0], rtol=0, atol=1e-9 if name == "gpt" else 1e-5)
    assert all(options == {"options": {"mine": 1}} for _, options in graphs)
    (loss,) = [code for code, _ in graphs if "cross_entropy" in code]
    if name == "gpt2":  # Transformers logs a warning between its head and its loss, which ends a graph.
        assert any("lm_head" in code for code, _ in graphs)
    elif name != "gpt":
        assert ("lm_head" in loss) == (kind != "context")  # There the head may get a split sequence.
    assert any("linear" in code or "addmm" in code for code, _ in graphs if code is not loss)
    assert not any("cumsum" in code for code, _ in graphs)  # Compiled, Transformers builds a mask and loses flash.


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "parallelism"),
    [
        ("qwen3-64", {"context": 2, "tensor": 2}),
        *long(("llama-64", {"tensor": 2}), ("llama-64", {"context": 2}), ("gpt2", {"tensor": 2})),
        *long(("gpt", {"tensor": 2}), ("llama-64", {"tensor": dtf.Tensor(2, sequence=False)})),
    ],
    ids=str,
)
def test_one_graph_serves_all_blocks_with_their_collectives(name, parallelism):
    state, graphs = on_ranks(2 ** len(parallelism), train, name, parallelism)[0]
    torch.testing.assert_close(state, alone(train, name, None)[0], rtol=0, atol=1e-9 if name == "gpt" else 1e-5)
    (block,) = [code for code, _ in graphs if "scaled_dot_product_attention" in code]
    assert len(re.findall(r"= torch\._C\._nn\.linear\(", block)) == (4 if "gpt" in name else 7), block


@pytest.mark.slow
def test_options_are_read_back_from_a_compiled_module_and_a_copy_keeps_them():
    def job():
        model = dtf.DistributedModel(torch.compile(mlp(), mode="reduce-overhead", dynamic=True))
        return [compat.compile_options(wrapper._call) for wrapper in (model, copy.deepcopy(model))]

    assert alone(job) == [{"options": {"triton.cudagraphs": True}, "dynamic": True}] * 2


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "parallelism"),
    [
        ("llama-64", dtf.Tensor(sequence=True, loss=True)),
        ("gpt", dtf.Tensor(loss=True)),
        ("llama-64", [dtf.Data(), dtf.Sharded(1, activation_checkpointing=True)]),
        ("llama-64", [dtf.Context(), dtf.Sharded(1, activation_checkpointing=True)]),
        ("lora", dtf.Sharded(activation_checkpointing=True)),
    ],
    ids=str,
)
def test_the_layouts_options_give_the_same_model_when_compiled(name, parallelism):
    def job(parallelism):
        from tests.parallel.test_sharded import with_lora

        net, tokens = with_lora("llama-64") if name == "lora" else layouts.build(name), torch.arange(32).view(4, 8)
        model = dtf.DistributedModel(
            torch.compile(net, backend="aot_eager") if parallelism else net, parallelism or "data"
        )
        optimizer = layouts.adam(model)
        for step in dtf.Run(tokens, model, optimizer, steps=2, batch_size=4, micro_batch_size=2):
            step.forward_backward(lambda output, _: getattr(output, "loss", output), inputs=lambda x: own_loss(name, x))
            optimizer.step()
            optimizer.zero_grad()
        return dict(model.state_dict())

    torch.testing.assert_close(on_ranks(2, job, parallelism, timeout_s=600)[0], alone(job, None), rtol=0, atol=1e-5)
