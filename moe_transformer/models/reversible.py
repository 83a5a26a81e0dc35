"""Layers whose inputs the backward pass works out from their outputs (Gomez et al., 2017)."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from moe_transformer.context import Context
from moe_transformer.layers import Layer, State, Stats
from moe_transformer.models.stack import Stack, name_numbers, run_block
from moe_transformer.parameters import arrays, variables, with_arrays
from moe_transformer.registry import register

_BUFFER = nnx.Not(nnx.Param)
Pair = tuple[Array, Array]
Change = Callable[..., Any]
"""`(params, x, memory, fixed, context)` to what a block adds and its losses, and then the rest."""


@register.layer("reversible")
class Reversible(Layer):
    """Two float32 streams, of which each block reads one and adds to the other. Gives their mean.

    Training keeps only the last two, so its activations do not grow with depth.
    """

    wraps = True
    residual = False
    inner: Stack

    def __call__(
        self, x_BxLxD: Array, context: Context, state: State = None
    ) -> tuple[Array, State, Stats]:
        dtype, pair = x_BxLxD.dtype, (x_BxLxD.astype(jnp.float32),) * 2
        if state is None:
            pair, stats = self._whole(pair, context, dtype)
        else:
            state, stats = dict(state), {}
            for names in self.inner.blocks:
                x, old = pair[1].astype(dtype), [state[name] for name in names]
                y, new, more = run_block(
                    self.inner.parts(names), name_numbers(names), x, context, old
                )
                pair = pair[1], pair[0] + (y - x)
                state |= zip(names, new, strict=True)
                stats |= zip(names, more, strict=True)
        merged = functools.reduce(lambda s, item: s.merge(*item), stats.items(), Stats())
        return ((pair[0] + pair[1]) / 2).astype(dtype), state, Stats().merge("inner", merged)

    def init_state(self, context: Context, max_length: int, dtype: Any) -> State:
        return self.inner.init_state(context, max_length, dtype)

    def _whole(self, pair: Pair, context: Context, dtype: Any) -> tuple[Pair, dict[str, Stats]]:
        """Lists go by run, then by block, and an array's first axis is the repeat."""
        names = [list(zip(*run, strict=True)) for run in self.inner.repeats()]

        def each(f: Callable[[Any], Any]) -> list[list[Any]]:
            stack = functools.partial(jax.tree.map, lambda *leaves: jnp.stack(leaves))
            return [[stack(*map(f, repeats)) for repeats in run] for run in names]

        def module(block: Sequence[str]) -> nnx.Module:
            return nnx.List(self.inner.parts(block))

        changes = [[_change(module(repeats[0]), dtype) for repeats in run] for run in names]
        params = each(lambda block: arrays(module(block), nnx.Param))
        fixed = each(lambda block: (arrays(module(block), _BUFFER), name_numbers(block)))
        rest = context.replace(memory=None)
        pair, losses, others = _reversibly(changes, params, pair, context.memory, fixed, rest)

        stats: dict[str, Stats] = {}
        for run, *results in zip(names, losses, others, strict=True):
            for repeats, *stacked in zip(run, *results, strict=True):
                for i, block in enumerate(repeats):
                    own, (plain, buffers) = jax.tree.map(lambda a, i=i: a[i], stacked)
                    stats |= {n: Stats(a) | b for n, a, b in zip(block, own, plain, strict=True)}
                    for path, variable in variables(module(block), _BUFFER).items():
                        if context.train:
                            variable.set_value(buffers[path])
        return pair, stats


def _change(block: nnx.Module, dtype: Any) -> Change:
    shapes = jax.eval_shape(lambda: block)  # A custom derivative must not close over arrays.

    def change(params: Any, x: Array, memory: Any, fixed: Any, context: Context) -> Any:
        buffers, numbers = fixed
        parts: Any = with_arrays(shapes, params | buffers)
        x = x.astype(dtype)
        y, _, stats = run_block(parts, numbers, x, context.replace(memory=memory), None)
        plain = [dataclasses.replace(s, losses={}) for s in stats]
        added = (y - x).astype(jnp.float32)
        return (added, [s.losses for s in stats]), (plain, arrays(parts, _BUFFER))

    return change


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _reversibly(
    changes: Any, params: Any, pair: Pair, memory: Any, fixed: Any, context: Context
) -> Any:
    def repeat(run: list[Change], pair: Pair, inputs: Any) -> Any:
        losses, others = [], []
        for change, own, held in zip(run, *inputs, strict=True):
            (added, loss), other = change(own, pair[1], memory, held, context)
            pair = pair[1], pair[0] + added
            losses.append(loss)
            others.append(other)
        return pair, (losses, others)

    results = []
    for run, *inputs in zip(changes, params, fixed, strict=True):
        pair, result = jax.lax.scan(functools.partial(repeat, run), pair, inputs)
        results.append(result)
    return pair, [losses for losses, _ in results], [others for _, others in results]


def _forward(changes: Any, params: Any, pair: Pair, *rest: Any) -> Any:
    outputs = _reversibly(changes, params, pair, *rest)
    return outputs, (params, outputs[0], *rest)


def _backward(changes: Any, saved: Any, cotangents: Any) -> Any:
    (params, pair, memory, fixed, context), (d_pair, d_losses, _) = saved, cotangents

    def repeat(run: list[Change], carry: Any, inputs: Any) -> Any:
        (pair, d_pair, d_memory), d_params = carry, []
        for change, own, held, d_loss in reversed(list(zip(run, *inputs, strict=True))):
            f = functools.partial(change, fixed=held, context=context)
            (added, _), pull_back, _ = jax.vjp(f, own, pair[0], memory, has_aux=True)
            d_own, d_x, d_more = pull_back((d_pair[1], d_loss))
            pair, d_pair = (pair[1] - added, pair[0]), (d_pair[1], d_pair[0] + d_x)
            d_memory = jax.tree.map(jnp.add, d_memory, d_more)
            d_params.append(d_own)
        return (pair, d_pair, d_memory), d_params[::-1]

    carry, d_params = (pair, d_pair, jax.tree.map(jnp.zeros_like, memory)), []
    for run, *inputs in reversed(list(zip(changes, params, fixed, d_losses, strict=True))):
        carry, d_run = jax.lax.scan(functools.partial(repeat, run), carry, inputs, reverse=True)
        d_params.append(d_run)
    return d_params[::-1], *carry[1:], None, None


_reversibly.defvjp(_forward, _backward)
