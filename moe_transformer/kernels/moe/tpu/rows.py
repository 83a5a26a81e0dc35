"""Moves token rows between HBM and a tile by DMA."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from moe_transformer.kernels.moe.layout import pad_to
from moe_transformer.kernels.moe.tpu.plan import Plan

Ref = Any


def pack(plan: Plan, x_TxD: Array) -> Array:
    """Adds the spare tokens. A DMA moves 32-bit rows, so bfloat16 column j joins j + D / 2."""
    x_TxD = pad_to(x_TxD, len(x_TxD) + plan.rows, plan.width)
    if x_TxD.dtype == jnp.float32:
        return x_TxD
    low, high = jnp.split(lax.bitcast_convert_type(x_TxD, jnp.uint16), 2, axis=1)
    return low.astype(jnp.uint32) | high.astype(jnp.uint32) << 16


def unpack(words_RxW: Array) -> Array:
    if words_RxW.dtype == jnp.float32:
        return words_RxW
    halves = words_RxW << 16, words_RxW & jnp.uint32(0xFFFF0000)
    floats = [lax.bitcast_convert_type(half, jnp.float32) for half in halves]
    return jnp.concatenate(floats, axis=1).astype(jnp.bfloat16)


class Rows:
    """A tile's buffer, and the array in HBM that its rows come from or go to."""

    def __init__(self, hbm: Ref, buffer: Ref, semaphore: Ref) -> None:
        self.hbm, self.buffer, self.semaphore = hbm, buffer, semaphore

    def start(self, tokens_1xR: Ref, *, store: bool = False, unroll: bool = True) -> None:
        """Unrolled, the DMAs share instruction bundles with the matmul that follows."""

        def start_row(r: Array, _: None) -> None:
            ends = self.hbm.at[pl.ds(tokens_1xR[0, r], 1)], self.buffer.at[pl.ds(r, 1)]
            pltpu.make_async_copy(*(ends[::-1] if store else ends), self.semaphore).start()

        lax.fori_loop(0, self.buffer.shape[0], start_row, None, unroll=unroll)

    def wait(self) -> None:
        """A semaphore counts bytes, so one wait the size of the tile covers all its rows."""
        pltpu.make_async_copy(self.buffer, self.buffer, self.semaphore).wait()
