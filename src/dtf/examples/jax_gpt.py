"""A GPT on bytes in plain JAX, with Optax: dtf launch python -m dtf.examples.jax_gpt [FILE ...]"""

import argparse
import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax

import dtf.jax
from dtf.examples import text

HEAD_WIDTH = 32
#: The dimension that tensor parallelism cuts: a block's first matrices by their outputs, and its last by their inputs.
TENSOR = {"qkv": 2, "attention_out": 0, "mlp_in": 1, "mlp_out": 0}

parser = argparse.ArgumentParser(description=__doc__)
text.add_arguments(parser)
parser.add_argument("--layers", type=int, default=2)
parser.add_argument("--heads", type=int, default=4, help=f"each {HEAD_WIDTH} wide")
parser.add_argument("--context", type=int, default=64)
parser.add_argument("--steps", type=int, default=700)
parser.add_argument("--batch-size", type=int, default=32, help="on all devices together")
parser.add_argument("--lr", type=float, default=5e-3, help="the peak learning rate")
parser.add_argument("--parallelism", choices=["data", "sharded"], default="data")
parser.add_argument("--tp", type=int, default=1, metavar="N", help="cut each block over N devices too")
parser.add_argument("--compression", choices=["int8"])
parser.add_argument("--directory", help="the run's directory, which is resumed if it holds a checkpoint")
parser.add_argument("--allow-changes", action="store_true", help="resume it with other data or settings")
parser.add_argument("--profile", action="store_true", help="trace a few steps")


def make_params(layers: int, heads: int, context: int) -> Any:
    """The model's initial weights, as a tree of arrays."""
    keys, width = iter(jax.random.split(jax.random.key(0), 2 + 4 * layers)), heads * HEAD_WIDTH

    def normal(*shape: int) -> Any:
        return 0.02 * jax.random.normal(next(keys), shape)

    def block() -> Any:
        attention = {"qkv": normal(width, 3, heads, HEAD_WIDTH), "attention_out": normal(heads, HEAD_WIDTH, width)}
        return {**attention, "mlp_in": normal(width, 4 * width), "mlp_out": normal(4 * width, width)}

    return {
        "tokens": normal(256, width),
        "positions": normal(context, width),
        "blocks": [block() for _ in range(layers)],
    }


def loss_of(params: Any, rows: Any) -> Any:
    """The mean loss of predicting each byte of `rows` from those before it."""
    rows = rows.astype(jnp.int32)
    x = params["tokens"][rows[:, :-1]] + params["positions"]
    for block in params["blocks"]:
        q, k, v = jnp.einsum("btw,wnhd->nbthd", jax.nn.standardize(x), block["qkv"])
        x += jnp.einsum("bthd,hdw->btw", jax.nn.dot_product_attention(q, k, v, is_causal=True), block["attention_out"])
        x += jax.nn.gelu(jax.nn.standardize(x) @ block["mlp_in"]) @ block["mlp_out"]
    logits = jax.nn.standardize(x) @ params["tokens"].T
    return optax.softmax_cross_entropy_with_integer_labels(logits, rows[:, 1:]).mean()


def main() -> None:
    """Trains the model, saves it and prints its held-out loss."""
    args = parser.parse_args()
    try:
        train, held_out = text.rows(text.from_arguments(args), args.context)
    except (OSError, ValueError) as error:
        parser.error(str(error))

    world = dtf.jax.init()
    mesh = dtf.jax.mesh({args.parallelism: None, "tensor": args.tp})  # None takes the remaining devices.
    schedule = optax.warmup_cosine_decay_schedule(0, args.lr, args.steps // 20, max(args.steps, 1), args.lr / 10)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(schedule, b2=0.95, weight_decay=0.1))
    int8 = dtf.jax.Int8(loss_of, mesh) if args.compression else None

    def make_state() -> Any:
        params = make_params(args.layers, args.heads, args.context)
        return {"params": params, "optimizer": optimizer.init(params)}

    state = dtf.jax.shard(make_state, mesh, TENSOR)
    # What compression has rounded away so far, which is added to the next gradients.
    state["residual"] = int8.init(state["params"]) if int8 else None
    run = dtf.jax.Run(
        train,
        state,
        steps=args.steps,
        batch_size=args.batch_size,
        directory=args.directory,
        allow_changes=args.allow_changes,
        trackers="auto",
        profile=args.profile,
    )

    @partial(jax.jit, donate_argnums=0, out_shardings=(run.shardings, None))
    def update(state: Any, rows: Any) -> tuple[Any, Any]:
        params, residual = state["params"], state["residual"]
        if int8:
            loss, grads, residual = int8(params, residual, rows)
        else:
            loss, grads = jax.value_and_grad(loss_of)(params, rows)
        updates, opt_state = optimizer.update(grads, state["optimizer"], params)
        return {"params": optax.apply_updates(params, updates), "optimizer": opt_state, "residual": residual}, loss

    for step in run:
        run.state, loss = update(run.state, step.batch)
        step.log(loss=loss, tokens=step.samples * args.context)

    dtf.jax.save(run.state["params"], run.directory / "model.safetensors")
    loss = run.evaluate(held_out, partial(jax.jit(loss_of), run.state["params"]))
    if world.rank == 0:
        print(f"held-out loss: {loss:.4f} ({loss / math.log(2):.3f} bits per byte)")


if __name__ == "__main__":
    main()
