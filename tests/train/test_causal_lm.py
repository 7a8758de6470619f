"""CausalLMLoss and packed rows, against plain PyTorch on one unpacked document at a time."""

import itertools
import math
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, default_collate

import dtf
from dtf.examples.transformer import GPT, SIZES
from tests.lab.language import VOCABULARY, documents, in_float64, language_model, plain_loss
from tests.lab.ranks import alone, on_ranks, run_ranks

STEPS = 3
#: Llama's and Qwen's norms and rotations compute in float32, whatever the model's type.
BOUNDS = {"gpt2": 1e-9, "llama": 1e-6, "qwen2": 1e-6}


def with_lora(net):
    import peft

    config = peft.LoraConfig(r=2, target_modules=["c_attn", "lm_head"], init_lora_weights=False)
    return peft.get_peft_model(net, config)


def optimizer_for(net):
    return torch.optim.SGD([parameter for parameter in net.parameters() if parameter.requires_grad], 0.1, 0.9)


def trained_plainly(build):
    net, losses = build(), []
    optimizer = optimizer_for(net)
    for _ in range(STEPS):
        plain_loss(net, documents()).backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(plain_loss(net, documents()).item())
    return net.state_dict(), losses


def chunked(step, _):
    step.forward_backward(dtf.CausalLMLoss(chunk_tokens=5))


def trained_packed(build, parallelism="data", inner_loop=chunked, **options):
    """Every step has all the rows."""
    model, rows, losses = dtf.DistributedModel(build(), parallelism, **options), dtf.pack(documents(), 24), []
    optimizer = optimizer_for(model)
    run = dtf.Run(rows, model, optimizer, steps=STEPS, batch_size=len(rows), micro_batch_size=2)
    for step in run:
        inner_loop(step, model)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(run.evaluate(rows, dtf.CausalLMLoss()))
    return model.state_dict(), losses


def assert_alike(found, expected, bound):
    torch.testing.assert_close(dict(found[0]), dict(expected[0]), rtol=0, atol=bound)
    assert found[1] == pytest.approx(expected[1], abs=bound)


def error_of(ranks, fn, *args):
    errors = {end.error for end in run_ranks(ranks, fn, *args)}
    assert len(errors) == 1, errors
    return errors.pop()


@pytest.mark.slow
@pytest.mark.parametrize("parallelism", ["data", "sharded"])
@pytest.mark.parametrize("family", BOUNDS)
def test_packed_training_is_that_of_one_process_on_the_documents(family, parallelism):
    def build():
        return language_model(family)

    assert_alike(on_ranks(2, trained_packed, build, parallelism)[1], alone(trained_plainly, build), BOUNDS[family])


CHECKPOINTED = dtf.Sharded(2, activation_checkpointing=True)
SPLIT_LAYOUTS = {
    "tensor": ("tensor", 2),
    "context": ("context", 3),
    "context x tensor": ({"context": 2, "tensor": 2}, 4),
    "sharded x tensor": ([CHECKPOINTED, dtf.Tensor(2)], 4),
    "sharded x context": ([CHECKPOINTED, dtf.Context(2)], 4),
    "pipeline": ("pipeline", 2),
    "sharded x pipeline": ([CHECKPOINTED, dtf.Pipeline(2)], 4),
    "tensor x pipeline": ({"tensor": 2, "pipeline": 2}, 4),
    "data x context": ({"data": 2, "context": 2}, 4),
}
#: All other cases are long.
QUICK_CASES = {("llama", "context x tensor"), ("gpt2", "context"), ("dora", "tensor"), ("qwen2", "sharded x pipeline")}


def with_adapter(family, **options):
    import peft

    config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False, **options)
    return peft.get_peft_model(in_float64(language_model(family)), config, autocast_adapter_dtype=False)


MODELS = {
    "gpt2": lambda: language_model("gpt2"),
    "llama": lambda: in_float64(language_model("llama")),
    "qwen2": lambda: in_float64(language_model("qwen2")),
    "qwen3": lambda: in_float64(language_model("qwen3")),
    "window": lambda: in_float64(language_model("mistral", sliding_window=5)),
    "lora": lambda: with_adapter("gpt2"),
    "dora": lambda: with_adapter("qwen2", use_dora=True),
}


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        pytest.param(*case, marks=pytest.mark.slow if case in QUICK_CASES else pytest.mark.long)
        for case in itertools.product(MODELS, SPLIT_LAYOUTS)
    ],
)
def test_and_so_it_is_when_several_ranks_share_a_forward_pass(name, layout):
    parallelism, ranks = SPLIT_LAYOUTS[layout]
    found = on_ranks(ranks, trained_packed, MODELS[name], parallelism)
    assert_alike(found[-1], alone(trained_plainly, MODELS[name]), 1e-9)


@pytest.mark.slow
def test_under_context_no_rank_holds_a_whole_sequences_hidden_states():
    class Widest(torch.utils._python_dispatch.TorchDispatchMode):
        positions = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            if isinstance(result, torch.Tensor) and result.is_cpu and result.shape[-1:] in ((16,), (VOCABULARY,)):
                values = min(result.numel(), result.untyped_storage().nbytes() // result.element_size())
                self.positions = max(self.positions, values // result.shape[-1])
            return result

    def job():
        model, row = dtf.DistributedModel(MODELS["llama"](), "context"), dtf.pack(documents(60), 400)[0]
        batch = default_collate([row])
        dtf.CausalLMLoss()(model, batch).backward()
        with Widest() as widest:
            dtf.CausalLMLoss()(model, batch).backward()
        return widest.positions

    assert on_ranks(2, job) == [200, 200]


def by_hand(step, model):
    for batch in step:
        step.backward(dtf.CausalLMLoss()(model, batch))


def cross_entropy_of_logits(step, _):
    def loss(output, batch):
        return F.cross_entropy(output.logits[:, :-1].flatten(0, 1), batch["labels"][:, 1:].flatten())

    step.forward_backward(loss)


def own_loss_with_cache_and_mask(step, model):
    for batch in step:
        batch |= {"attention_mask": torch.ones_like(batch["labels"]), "use_cache": True}
        labels = batch.pop("labels")
        step.backward(F.cross_entropy(model(**batch).logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten()))


@pytest.mark.long
@pytest.mark.parametrize(
    ("build", "parallelism", "inner_loop"),
    [
        (lambda: language_model("gpt2"), "data", by_hand),
        (lambda: language_model("gpt2", attn_implementation="eager"), "sharded", own_loss_with_cache_and_mask),
        (lambda: with_lora(language_model("gpt2")), dtf.Sharded(activation_checkpointing=True), chunked),
        (lambda: language_model("gpt2"), "context", own_loss_with_cache_and_mask),
        (lambda: language_model("gpt2", num_hidden_layers=3), "pipeline", cross_entropy_of_logits),
    ],
    ids=["inner loop", "own loss", "lora", "own loss under context", "own loss in a pipeline"],
)
def test_other_ways_to_train_on_packed_rows(build, parallelism, inner_loop):
    assert_alike(on_ranks(3, trained_packed, build, parallelism, inner_loop)[0], alone(trained_plainly, build), 1e-9)


def test_a_plain_loop_weighs_the_ranks_by_their_labels():
    def train():
        model, rows = dtf.DistributedModel(language_model("gpt2")), dtf.pack(documents(), 24)
        optimizer = optimizer_for(model)
        for _ in range(STEPS):
            for batch in model.shard(DataLoader(rows, len(rows))):
                dtf.CausalLMLoss()(model, batch).backward()
            optimizer.step()
            optimizer.zero_grad()
        return model.state_dict(), []

    assert_alike(on_ranks(2, train)[0], (alone(trained_plainly, lambda: language_model("gpt2"))[0], []), 1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gemma2", "granite", "cohere", "mixtral"])
def test_it_is_each_familys_own_loss(family):
    def both():
        net, tokens = language_model(family), torch.randint(VOCABULARY, (3, 9))
        mask = (torch.arange(9) < torch.tensor([[9], [5], [7]])).long()
        model, results = dtf.DistributedModel(language_model(family)), []
        for trained, loss in (
            (net, net(tokens, attention_mask=mask, labels=tokens.masked_fill(mask == 0, -100)).loss),
            (model, dtf.CausalLMLoss(chunk_tokens=4)(model, {"input_ids": tokens, "attention_mask": mask})),
        ):
            loss.backward()
            results.append([loss.detach().double(), *(parameter.grad for parameter in trained.parameters())])
        return results

    torch.testing.assert_close(*alone(both), rtol=0, atol=1e-5)  # Their own loss is in float32.


def test_a_model_of_ones_own_names_its_head():
    def both():
        model, tokens = dtf.DistributedModel(GPT(SIZES["tiny"])), torch.randint(256, (2, 9))
        own = F.cross_entropy(model(tokens)[:, :-1].flatten(0, 1), tokens[:, 1:].flatten())
        with pytest.raises(dtf.DtfError, match=r"CausalLMLoss\(head=...\)"):
            dtf.CausalLMLoss()(model, tokens)
        return own.item(), dtf.CausalLMLoss(head="head")(model, tokens).item()

    own, ours = alone(both)
    assert ours == pytest.approx(own, abs=1e-12)


def test_the_head_sees_only_chunks_of_labelled_tokens():
    def sizes():
        net, seen = language_model("gpt2"), []
        net.lm_head.register_forward_hook(lambda _, __, logits: seen.append(logits[..., 0].numel()))
        model, tokens = dtf.DistributedModel(net), torch.ones(2, 30, dtype=torch.long)
        labels = tokens.masked_fill(torch.arange(30) < 10, -100)
        dtf.CausalLMLoss(chunk_tokens=16)(model, {"input_ids": tokens, "labels": labels}).backward()
        nothing = dtf.CausalLMLoss()(model, {"input_ids": tokens, "labels": torch.full_like(tokens, -100)})
        return seen, nothing.item(), model(input_ids=tokens).logits.shape

    assert alone(sizes) == ([4, 16, 16, 8, 4, 0, 60], 0.0, (2, 30, VOCABULARY))


@pytest.mark.parametrize(("precision", "bound"), [("bf16", 0.05), ("fp16", 0.01)])
def test_mixed_precision_gives_nearly_the_same_gradients(precision, bound):
    def gradients(precision):
        torch.set_default_dtype(torch.float32)
        model, rows = dtf.DistributedModel(language_model("gpt2"), precision=precision), dtf.pack(documents(), 24)
        for step in dtf.Run(rows, model, optimizer_for(model), steps=1, batch_size=len(rows), micro_batch_size=4):
            chunked(step, model)
        return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])

    narrow, wide = alone(gradients, precision), alone(gradients, None)
    assert 0 < (narrow - wide).norm() < bound * wide.norm()


@pytest.mark.long
@pytest.mark.parametrize("parallelism", ["data", "sharded"])
def test_a_compiled_model_trains_alike_and_is_not_compiled_again_and_again(parallelism):
    def train():
        from torch._dynamo.utils import counters

        graphs = []

        def inner_loop(step, model):
            chunked(step, model)
            graphs.append(counters["stats"]["unique_graphs"])

        def build():
            return torch.compile(language_model("gpt2"), backend="aot_eager")

        return trained_packed(build, parallelism, inner_loop), graphs

    found, graphs = on_ranks(2 if parallelism == "sharded" else 1, train, timeout_s=500)[0]
    assert_alike(found, alone(trained_plainly, lambda: language_model("gpt2")), 1e-9)
    assert 0 < graphs[1] == graphs[2]


def changing_output(change):
    net = language_model("gpt2")
    forward = net.forward
    net.forward = lambda **inputs: change(forward(**inputs))
    return net


def prompt_tuned():
    import peft

    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    return peft.get_peft_model(language_model("gpt2"), config)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: changing_output(lambda out: type(out)(out.loss, out.logits * 1.01)), "changes its head's logits"),
        (lambda: changing_output(lambda out: type(out)(out.loss + 0.01, out.logits)), "has a term that"),
        pytest.param(prompt_tuned, "one position for each token", marks=pytest.mark.slow),
    ],
    ids=["scale", "z-loss", "prompt tuning"],
)
def test_a_model_whose_loss_it_would_not_match_is_refused(build, message):
    assert message in error_of(1, lambda: dtf.CausalLMLoss()(dtf.DistributedModel(build()), torch.ones(2, 5).long()))


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        (default_collate([{"input_ids": [1, 2]}] * 2), "dtf.pack(documents, length), or give Run a collate_fn"),
        ({"input_ids": torch.ones(2, 5).long(), "labels": torch.ones(2, 4).long()}, "[2, 5], unshifted"),
        ({"input_ids": torch.ones(1, 2).long(), "labels": torch.tensor([[1, 37]])}, "has the label 37"),
    ],
)
def test_a_bad_batch_is_explained(batch, message):
    assert message in error_of(1, lambda: dtf.CausalLMLoss()(dtf.DistributedModel(language_model("gpt2")), batch))


def models_own_loss(step, _):
    step.forward_backward(lambda output, _: output.loss)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "parallelism"), [("mamba", "data"), ("bloom", "pipeline"), ("bloom", "sharded"), ("roberta", "data")]
)
def test_a_model_whose_documents_would_see_each_other_is_refused(family, parallelism):
    def build():
        return language_model(
            family, **{"bloom": {"head_dim": None}, "roberta": {"is_decoder": True, "pad_token_id": 1}}.get(family, {})
        )

    error = error_of(2, trained_packed, build, parallelism, models_own_loss)
    assert f"({family}), a packed document would not give what it gives alone" in error


def test_a_decoding_loop_with_positions_is_left_alone():
    def decode():
        model, tokens = dtf.DistributedModel(language_model("gpt2")).eval(), torch.tensor([[0, 0, 3, 4], [1, 2, 3, 4]])
        mask = (tokens > 0).long()
        inputs = {"input_ids": tokens, "position_ids": (mask.cumsum(1) - 1).clamp(min=0)}
        prompt = model(**{name: value[:, :3] for name, value in inputs.items()}, attention_mask=mask[:, :3])
        last = {name: value[:, 3:] for name, value in inputs.items()}
        cache = {name: value for name, value in prompt.items() if name in ("cache", "past_key_values")}
        return model(**last, **cache, attention_mask=mask).logits, model(**inputs, attention_mask=mask).logits[:, 3:]

    torch.testing.assert_close(*alone(decode))


def test_flash_attention_is_told_where_the_documents_of_all_rows_begin():
    """Its kernels need a GPU. This function has their interface: it takes the documents' offsets, and no mask."""

    def attention(_, query, key, value, mask, *, cu_seq_lens_q=None, max_length_q=None, **__):
        if cu_seq_lens_q is None:
            return F.scaled_dot_product_attention(query, key, value, is_causal=True).transpose(1, 2), None
        assert max_length_q == cu_seq_lens_q.diff().max()
        ends = cu_seq_lens_q[1:-1].long()
        parts = (tensor.transpose(0, 1).flatten(1, 2).tensor_split(ends, 1) for tensor in (query, key, value))
        outputs = [F.scaled_dot_product_attention(*part, is_causal=True) for part in zip(*parts, strict=True)]
        return torch.cat(outputs, 1).transpose(0, 1).unflatten(0, (len(query), -1)), None

    def build():
        import transformers

        transformers.AttentionInterface.register("like_flash", attention)
        net = language_model("llama")
        net.config._attn_implementation = "like_flash"
        return net

    assert_alike(alone(trained_packed, build), alone(trained_plainly, lambda: language_model("llama")), BOUNDS["llama"])


@pytest.mark.long
@pytest.mark.parametrize("has_adapter", [False, True])
def test_the_dpo_guide_learns_the_preference_alike_on_any_number_of_ranks(has_adapter):
    code = (Path(__file__).parents[2] / "docs/dpo.md").read_text().split("```python")[1].split("```")[0]
    if has_adapter:  # As the guide's notes say.
        lora = 'peft.get_peft_model(net, peft.LoraConfig(lora_alpha=32, target_modules="all-linear"))'
        code = "import peft" + code.replace("DistributedModel(net,", f"DistributedModel({lora},")
        code = code.replace("no_grad():", "no_grad(), model.disable_adapter():").replace("(reference, *", "(model, *")

    def losses():
        exec(code, script := {"__name__": "__main__"})
        return [record["loss"] for record in script["run"].history] if dtf.init().rank == 0 else None

    one, three = alone(losses), on_ranks(3, losses)[0]
    assert one[0] == pytest.approx(math.log(2)) and one[-1] < 0.67
    assert three == pytest.approx(one, abs=1e-6)
