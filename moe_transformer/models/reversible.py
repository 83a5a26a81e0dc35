"""Layers whose inputs the backward pass works out from their outputs (Gomez et al., 2017)."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from moe_transformer.core.config import Experiment
from moe_transformer.core.context import Context
from moe_transformer.core.errors import UserError
from moe_transformer.core.parameters import arrays, variables, with_arrays
from moe_transformer.core.registry import register
from moe_transformer.layers import Layer, State, Stats
from moe_transformer.models.stack import Stack, run_block

_BUFFER = nnx.Not(nnx.Param)
Pair = tuple[Array, Array]


@register.layer("reversible")
class Reversible(Layer):
    """Two float32 streams, of which each block reads one and adds to the other. Gives their mean.

    Training keeps only the last two, so its activations do not grow with depth. Beside the pair
    of streams runs an `echo` of zeros, whose cotangent carries the streams back to each block.
    """

    wraps = True
    residual = False
    inner: Stack

    def __init__(self, config: Experiment, width: int, rngs: nnx.Rngs):
        if config.model.residual != "add":
            raise UserError("reversible has two streams of its own, and needs model.residual=add.")

    def __call__(
        self, x_BxLxD: Array, context: Context, state: State = None
    ) -> tuple[Array, State, Stats]:
        dtype, pair = x_BxLxD.dtype, (x_BxLxD.astype(jnp.float32),) * 2
        if state is None:
            block, start = functools.partial(_recomputed, dtype), (pair, _blank(pair))
            (pair, echo), _, stats = self.inner._run(block, start, context, None)
            pair, losses = _keep_last(pair, echo, stats.losses)
            stats = dataclasses.replace(stats, losses=losses)
        else:
            block = functools.partial(_stored, dtype)
            pair, state, stats = self.inner._run(block, pair, context, state)
        return ((pair[0] + pair[1]) / 2).astype(dtype), state, Stats().merge("inner", stats)

    def init_state(self, context: Context, max_length: int, dtype: Any) -> State:
        return self.inner.init_state(context, max_length, dtype)


def _stored(dtype: Any, parts: Any, numbers: Any, pair: Pair, *rest: Any) -> Any:
    y, states, stats = run_block(parts, numbers, x := pair[1].astype(dtype), *rest)
    return (pair[1], pair[0] + (y - x)), states, stats


def _recomputed(dtype: Any, parts: Any, numbers: Any, carry: Any, context: Context, _: None) -> Any:
    block = nnx.List(parts)
    shapes = jax.eval_shape(lambda: block)  # A custom derivative must not close over arrays.

    def change(params: Any, x: Array, memory: Any, fixed: Any) -> Any:
        """What the block adds and its losses, and then what has no gradient."""
        (buffers, numbers, context), x = fixed, x.astype(dtype)
        own: Any = with_arrays(shapes, params | buffers)
        y, _, stats = run_block(own, numbers, x, context.replace(memory=memory), None)
        plain = [dataclasses.replace(s, losses={}) for s in stats]
        added = (y - x).astype(jnp.float32)
        return (added, [s.losses for s in stats]), (plain, arrays(own, _BUFFER))

    fixed = arrays(block, _BUFFER), numbers, context.replace(memory=None)
    carry, losses, (plain, buffers) = _couple(
        change, arrays(block, nnx.Param), carry, context.memory, fixed
    )
    for path, variable in variables(block, _BUFFER).items() if context.train else ():
        variable.set_value(buffers[path])
    return carry, [None] * len(plain), [Stats(a) | b for a, b in zip(losses, plain, strict=True)]


def _blank(pair: Pair) -> Pair:
    return jax.tree.map(jnp.zeros_like, pair)


def _forward(change: Any, params: Any, carry: Any, memory: Any, fixed: Any) -> Any:
    pair, _ = carry
    (added, losses), rest = change(params, pair[1], memory, fixed)
    return (((pair[1], pair[0] + added), _blank(pair)), losses, rest), (params, memory, fixed)


def _backward(change: Any, saved: Any, cotangents: Any) -> Any:
    (params, memory, fixed), ((d_pair, pair), d_losses, _) = saved, cotangents
    f = functools.partial(change, fixed=fixed)
    (added, _), pull_back, _ = jax.vjp(f, params, pair[0], memory, has_aux=True)
    d_params, d_x, d_memory = pull_back((d_pair[1], d_losses))
    return d_params, ((d_pair[1], d_pair[0] + d_x), (pair[1] - added, pair[0])), d_memory, None


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _couple(change: Any, params: Any, carry: Any, memory: Any, fixed: Any) -> Any:
    """One block. It saves no activation: its outputs come back as the cotangent of the `echo`."""
    return _forward(change, params, carry, memory, fixed)[0]


@jax.custom_vjp
def _keep_last(pair: Pair, echo: Pair, losses: Any) -> Any:
    """Starts the echo. The losses pass through it, so that no gradient can go round it."""
    return pair, losses


_couple.defvjp(_forward, _backward)
_keep_last.defvjp(
    lambda pair, _, losses: ((pair, losses), pair), lambda pair, d: (d[0], pair, d[1])
)
