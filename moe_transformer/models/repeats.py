"""Finds the repeated groups of a stack, and scans one, so that it is compiled once."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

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
    run: Callable[[Parts, Any, Array], tuple[Array, Any]],
    repeats: Sequence[Parts],
    names: Any,
    x_BxLxD: Array,
    *,
    train: bool,
) -> tuple[Array, list[Any]]:
    """`run(parts, names, x)` along the first axis of `names`, and the second result of each.

    There are parts for each repeat or, in a folded stack, one set that holds stacked arrays.
    """
    modules: list[Any] = [nnx.List([nnx.List(block) for block in parts]) for parts in repeats]
    is_folded, count = len(modules) == 1, len(jax.tree.leaves(names)[0])

    def step(x_BxLxD: Array, inputs: Any) -> tuple[Array, Any]:
        values, names = inputs
        parts = with_arrays(modules[0], values)
        x_BxLxD, stats = run(parts, names, x_BxLxD)
        return x_BxLxD, (stats, arrays(parts, nnx.Not(nnx.Param)))

    values = jax.tree.map(lambda *a: a[0] if is_folded else jnp.stack(a), *map(arrays, modules))
    x_BxLxD, (stats, buffers) = jax.lax.scan(step, x_BxLxD, (values, names))
    if train:
        for i, module in enumerate(modules):
            for path, variable in variables(module, nnx.Not(nnx.Param)).items():
                variable.set_value(buffers[path] if is_folded else buffers[path][i])
    return x_BxLxD, [jax.tree.map(lambda a, i=i: a[i], stats) for i in range(count)]
