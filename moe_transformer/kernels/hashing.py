"""Bits that look random, and follow from others alone."""

import jax.numpy as jnp
from jax import Array


def mix(bits: Array) -> Array:
    """The finalizer of MurmurHash3, on uint32. Stored runs route by it, so it must not change."""
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        bits = (bits ^ bits >> shift) * jnp.uint32(factor)
    return bits ^ bits >> 16
