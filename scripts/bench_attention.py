"""Times each attention layer's forward + backward pass against length, and plots it.

A row is one causal document. Times are medians of interleaved runs. Memory is the compiler's
count of the program's peak: its arguments, results and temporaries.
"""

import argparse
import statistics
import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from moe_transformer import Experiment
from moe_transformer.layers import Context, Layer
from moe_transformer.layers.attention.lsh import LSH
from moe_transformer.models import Stack

WIDTH = 256
KINDS = (
    "global",
    "local[window=128]",
    "lsh[num_buckets=16,capacity=128]",
    "compressed[factor=4]",
    "lsh[num_buckets=16]",
    "expert_attention[num_experts=16,k=2]",
    "grouped[num_groups=16]",
    "mla[kv_rank=64]",
    "gated_delta",
)
LENGTHS = (1024, 2048, 3200, 8192, 16384, 32000)
LONG = 6000


def build(kind: str, dtype: str) -> Layer:
    stack = Stack(Experiment({"attention.num_heads": 4}), WIDTH, nnx.Rngs(0), kind)
    layer = getattr(stack, stack.blocks[0][0])
    layer.choose_kernel(dtype)
    return layer


def document(length: int, dtype: str, start: int = 0) -> tuple[jax.Array, Context]:
    x = jax.random.normal(jax.random.key(1), (1, length, WIDTH), dtype)
    positions = start + jnp.arange(length)[None]
    return x, Context(positions=positions, segments=jnp.ones_like(positions))


def both_passes(layer: Layer, length: int, dtype: str) -> tuple[Callable[[], Any], int]:
    """The compiled program, and its peak bytes."""

    def loss(layer: Layer, x: jax.Array, context: Context) -> jax.Array:
        y, _, stats = layer(x, context)
        return jnp.square(y).sum(dtype=jnp.float32) + sum(stats.losses.values())

    arguments = layer, *document(length, dtype)
    program: Any = jax.jit(jax.grad(loss, (0, 1))).lower(*arguments).compile()
    memory = program.memory_analysis()
    peak = memory.temp_size_in_bytes + memory.argument_size_in_bytes + memory.output_size_in_bytes
    return partial(program, *arguments), peak


def medians(programs: Mapping[Any, Callable[[], Any]], repeats: int) -> dict[Any, float]:
    """Milliseconds. The first round is a warm-up, but what takes longer than `LONG` runs once."""
    times: dict[Any, list[float]] = {name: [] for name in programs}
    for _ in range(1 + repeats):
        for name, run in programs.items():
            if times[name] and times[name][0] > LONG:
                continue
            start = time.perf_counter()
            jax.block_until_ready(run())
            times[name].append(1e3 * (time.perf_counter() - start))
    return {name: statistics.median(values[1:] or values) for name, values in times.items()}


def growth(args: argparse.Namespace) -> None:
    layers = {kind: build(kind, args.dtype) for kind in args.layer or KINDS}
    cases = {(k, n): both_passes(layers[k], n, args.dtype) for n in args.lengths for k in layers}
    ms = medians({case: run for case, (run, _) in cases.items()}, args.repeats)
    mib = {case: peak / 2**20 for case, (_, peak) in cases.items()}
    for title, values in (("ms", ms), ("peak MiB", mib)):
        print(f"\n{title:<38}" + "".join(f"{n:>9}" for n in args.lengths))
        for kind in layers:
            print(f"{kind:<38}" + "".join(f"{values[kind, n]:9.0f}" for n in args.lengths))
    if {3200, 8192, 32000} <= set(args.lengths) and "global" in layers:
        print(f"\n{'':<38}{'speed / global at 8192':>24}{'time, memory at 32000 / 3200':>32}")
        for k in layers:
            tenfold = f"{ms[k, 32000] / ms[k, 3200]:.1f}, {mib[k, 32000] / mib[k, 3200]:.1f}"
            print(f"{k:<38}{ms['global', 8192] / ms[k, 8192]:24.1f}{tenfold:>32}")
    plot(args.plot, list(layers), args.lengths, {"Milliseconds": ms, "Peak MiB": mib})


def plot(path: Path, kinds: list[str], lengths: list[int], panels: dict[str, Any]) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4), layout="constrained")
    for axes, (title, values) in zip(figure.subplots(1, 2), panels.items(), strict=True):
        for kind in kinds:
            axes.loglog(lengths, [values[kind, n] for n in lengths], marker=".", label=kind)
        axes.set(xlabel="Tokens", title=f"{title}, forward + backward")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right center")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=80)


def buckets(args: argparse.Namespace) -> None:
    """Exact LSH at 8,192 tokens, against the sum over buckets of queries * keys."""
    layers: dict[int, Any] = {n: build(f"lsh[num_buckets={n}]", args.dtype) for n in (2, 4, 8, 16)}
    runs = {n: both_passes(layer, 8192, args.dtype)[0] for n, layer in layers.items()}

    def pairs(layer: LSH) -> int:
        x, context = document(8192, args.dtype)
        heads = layer.queries(x, context.positions), layer.keys_and_values(x, context.positions)[0]
        q, k = ((layer.buckets(a) == np.arange(layer.num_groups)).sum(1) for a in heads)
        return int((q * k).sum())

    print(f"\n{'buckets':<10}{'million pairs':>14}{'ms':>9}")
    for n, ms in medians(runs, args.repeats).items():
        print(f"{n:<10}{pairs(layers[n]) / 1e6:14.1f}{ms:9.0f}")


def decoding(args: argparse.Namespace) -> None:
    """256 cached steps from each position."""

    @jax.jit
    def steps(layer: Layer, x: jax.Array, context: Context, state: Any) -> Any:
        def step(i: jax.Array, carry: Any) -> Any:
            return layer(carry[0], context.replace(positions=context.positions + i), carry[1])[:2]

        return jax.lax.fori_loop(0, 256, step, (x, state))

    runs = {}
    for kind in KINDS[:2]:
        layer = build(kind, args.dtype)
        for position in (256, 4096, 32000):
            x, context = document(1, args.dtype, position)
            state = layer.init_state(context, position + 256, args.dtype)
            runs[kind, position] = partial(steps, layer, x, context, state)
    print(f"\n{'decoding':<20}{'position':>9}{'µs a token':>12}")
    for (kind, position), ms in medians(runs, args.repeats).items():
        print(f"{kind:<20}{position:9}{1e3 * ms / 256:12.0f}")


def main() -> None:
    parts = {part.__name__: part for part in (growth, buckets, decoding)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--part", choices=parts, action="append")
    parser.add_argument("--layer", action="append", help="such as 'local[window=256]'")
    parser.add_argument("--lengths", type=int, nargs="+", default=LENGTHS)
    parser.add_argument("--dtype", choices=("float32", "bfloat16"), default="float32")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--plot", type=Path, default=Path("runs/bench_attention.png"))
    args = parser.parse_args()
    print(f"JAX {jax.__version__}, {jax.devices()[0].device_kind}, width {WIDTH}, 4 heads")
    for name in args.part or parts:
        parts[name](args)


if __name__ == "__main__":
    main()
