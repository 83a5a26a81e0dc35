"""Trades time for memory in a function that treats each token alone."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array


def in_chunks(f: Callable[..., Any], chunks: int, *arrays_BxL: Array) -> Any:
    """`f(number, *arrays)` on a share of each row at a time, computed again in the backward pass.

    A chunk is every n-th token, so it is spread over the devices as the whole row is.
    """
    batch, length = arrays_BxL[0].shape[:2]
    if (chunks := min(chunks, length)) == 1:
        return f(0, *arrays_BxL)

    def cut(a: Array) -> Array:
        a = jnp.pad(a, [(0, 0), (0, -length % chunks), *[(0, 0)] * (a.ndim - 2)])
        return jnp.moveaxis(a.reshape(batch, -1, chunks, *a.shape[2:]), 2, 0)

    def join(a: Array) -> Array:
        return jnp.moveaxis(a, 0, 2).reshape(batch, -1, *a.shape[3:])[:, :length]

    each = jax.checkpoint(lambda inputs: f(*inputs), prevent_cse=False)
    return jax.tree.map(join, jax.lax.map(each, (jnp.arange(chunks), *map(cut, arrays_BxL))))
