"""Finds the repeated groups of a stack, and scans one, so that it is compiled once."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from moe_transformer.layers import Stats
from moe_transformer.parameters import arrays, variables, with_arrays

MAX_PERIOD = 64
Parts = Sequence[Sequence[nnx.Module]]
"""For each block, its two norms and its layers."""


def find_repeats(blocks: Sequence[Any], least: int) -> Iterator[tuple[range, ...]]:
    """Cuts the blocks into runs: `least` or more equal ranges of them, or else a single block."""

    def repeats(start: int, period: int) -> tuple[range, ...]:
        stop = start + period
        while blocks[stop : stop + period] == blocks[start : start + period]:
            stop += period
        return tuple(range(i, i + period) for i in range(start, stop, period))

    start = 0
    while start < len(blocks):
        periods = range(1, min(MAX_PERIOD, (len(blocks) - start) // least) + 1)
        runs = [run for period in periods if len(run := repeats(start, period)) >= least]
        run = max(runs, key=lambda run: run[-1].stop, default=(range(start, start + 1),))
        yield run
        start = run[-1].stop


def scan(
    run: Callable[[Parts, Any, Array], tuple[Array, list[Stats]]],
    repeats: Sequence[Parts],
    keys: Sequence[Any],
    x_BxLxD: Array,
) -> tuple[Array, list[list[Stats]]]:
    """`run(parts, keys, x)` for each repeat in turn. Every layer keeps its own arrays and path."""
    modules: list[Any] = [nnx.List([nnx.List(block) for block in parts]) for parts in repeats]

    def step(x_BxLxD: Array, inputs: Any) -> tuple[Array, Any]:
        values, keys = inputs
        parts = with_arrays(modules[0], values)
        x_BxLxD, stats = run(parts, keys, x_BxLxD)
        return x_BxLxD, (stats, arrays(parts, nnx.Not(nnx.Param)))

    inputs = list(zip(map(arrays, modules), keys, strict=True))
    x_BxLxD, outputs = jax.lax.scan(step, x_BxLxD, jax.tree.map(lambda *a: jnp.stack(a), *inputs))
    results = [jax.tree.map(lambda a, i=i: a[i], outputs) for i in range(len(modules))]
    if jax.tree.leaves(keys):  # Only training has keys, and only it updates variables.
        for module, (_, buffers) in zip(modules, results, strict=True):
            for path, variable in variables(module, nnx.Not(nnx.Param)).items():
                variable.set_value(buffers[path])
    return x_BxLxD, [stats for stats, _ in results]
