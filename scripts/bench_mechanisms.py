"""What each mechanism costs, as a ratio to the model without it, from one run.

Usage: python scripts/bench_mechanisms.py [--repeats N] [--only training|kda|sparse]
"""

import argparse
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from benchmarking import Run, time_interleaved
from flax import nnx

import moe_transformer as moe
from moe_transformer.core.sharding import make_mesh
from moe_transformer.layers import Context
from moe_transformer.training.trainer import Trainer

LATENT = {"moe.latent_size": 64}
VARIANTS: dict[str, dict[str, Any]] = {
    "the set": {},
    "latent_size=64": LATENT,
    "residual=attention": {"model.residual": "attention"},
    "residual=attention, latent": {"model.residual": "attention", **LATENT},
    "residual=hyper": {"model.residual": "hyper"},
    "residual=hyper, latent": {"model.residual": "hyper", **LATENT},
    "residual=hyper, 2 streams, latent": {"model.residual": "hyper", "hyper.streams": 2, **LATENT},
    "router=quantile": {"moe.router": "quantile"},
}
KEYS, BUDGET, DECODED = 8192, 256, 16


def training_step(settings: dict[str, Any]) -> Run:
    config = moe.hparams("attention_lm_moe_laptop").override(settings)
    trainer = Trainer(config, config.data.vocab_size, make_mesh("data=1"), will_run=True)
    shape = config.train.batch_size, config.train.seq_len
    tokens, targets = np.random.default_rng(0).integers(2048, size=(2, *shape), dtype=np.int32)
    batch: Any = {"tokens": tokens, "targets": targets, "weights": np.ones(shape, np.float32)}
    batch |= {"positions": np.indices(shape, np.int32)[1], "segments": np.ones(shape, np.int32)}
    state, placed = trainer.init(), trainer.shard_batch(batch)

    def run() -> Any:
        nonlocal state
        for _ in range(4):
            state, stats = trainer.sharded_step(state, placed, 100)
        return stats

    return run


def both_passes(name: str, width: int, heads: int, rows: int, length: int) -> Run:
    layer = moe.register.layer[name](
        moe.Experiment({f"{name}.num_heads": heads}), width, nnx.Rngs(0)
    )
    x = jax.random.normal(jax.random.key(0), (rows, length, width))
    positions = jnp.indices((rows, length))[1]
    context = Context(positions=positions, segments=jnp.ones_like(positions))
    gradients = jax.jit(jax.grad(lambda layer, x: (layer(x, context)[0] ** 2).sum(), (0, 1)))
    return functools.partial(gradients, layer, x)


def decoding(budget: int | None, width: int, heads: int, rank: int, index: tuple[int, int]) -> Run:
    """Steps of one layer and one row, at the end of a full cache."""
    mla = {"kv_rank": rank, "rotary_size": 32}
    if budget:
        mla |= {"index_top_k": budget, "index_heads": index[0], "index_size": index[1]}
    config = moe.Experiment({"mla": mla, "attention.num_heads": heads})
    layer, ones = moe.register.layer["mla"](config, width, nnx.Rngs(0)), jnp.ones((1, 1), int)
    state = layer.init_state(Context(positions=ones, segments=ones), KEYS, jnp.float32)
    noise = functools.partial(jax.random.normal, jax.random.key(0))
    state = jax.tree.map(lambda a: noise(a.shape) if a.dtype == jnp.float32 else a, state)

    @functools.partial(jax.jit, donate_argnums=1)
    def steps(layer: Any, state: Any) -> Any:
        def step(position: jax.Array, carry: Any) -> Any:
            y, state, _ = layer(
                carry[0], Context(positions=position * ones, segments=ones), carry[1]
            )
            return y + carry[0], state

        return jax.lax.fori_loop(KEYS - DECODED, KEYS, step, (noise((1, 1, width)), state))

    def run() -> Any:
        nonlocal state
        y, state = steps(layer, state)
        return y

    return run


def report(title: str, runs: dict[str, Run], repeats: int, calls: int = 1) -> None:
    times = time_interleaved(runs, repeats)
    print(title)
    for name, time in times.items():
        print(f"  {name:36}{time / calls:9.2f} ms{time / next(iter(times.values())):7.2f}x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=9)
    parser.add_argument("--only", choices=["training", "kda", "sparse"])
    options = parser.parse_args()
    if options.only in (None, "training"):
        runs = {name: training_step(settings) for name, settings in VARIANTS.items()}
        report("A step of attention_lm_moe_laptop", runs, options.repeats, calls=4)
    if options.only in (None, "kda"):
        for sizes in (128, 4, 16, 128), (512, 4, 2, 1024), (384, 6, 5, 300):
            runs = {name: both_passes(name, *sizes) for name in ("gated_delta", "kda")}
            title = "Both passes at width {}, {} heads, {} x {} tokens".format(*sizes)
            report(title, runs, options.repeats)
    if options.only in (None, "sparse"):
        for shape in (256, 8, 128, (4, 32)), (1024, 16, 512, (8, 64)):
            runs = {"dense": decoding(None, *shape), "sparse": decoding(BUDGET, *shape)}
            title = "Decoding mla of width {}, {} heads, rank {}, indexer {}".format(*shape)
            report(f"{title}, {BUDGET} of {KEYS:,} keys", runs, options.repeats, calls=DECODED)


if __name__ == "__main__":
    main()
