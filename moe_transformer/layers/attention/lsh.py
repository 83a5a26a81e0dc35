"""Attention within the buckets of a locality-sensitive hash (Kitaev et al., 2020)."""

from typing import Annotated

import jax
import jax.numpy as jnp
import pydantic
from flax import nnx
from jax import Array

from moe_transformer.core.config import Experiment
from moe_transformer.core.context import Context
from moe_transformer.core.registry import register
from moe_transformer.kernels.attention import Attended
from moe_transformer.layers.attention.by_group import CapacityConfig, GroupAttention
from moe_transformer.layers.attention.settings import AttentionConfig
from moe_transformer.layers.layer import State


def _power_of_two(number: int) -> int:
    if number & (number - 1):
        raise ValueError("should be a power of two, as each hyperplane doubles the buckets.")
    return number


@register.section("lsh")
class LSHConfig(CapacityConfig):
    num_buckets: Annotated[
        int, pydantic.Field(ge=2, le=4096), pydantic.AfterValidator(_power_of_two)
    ] = 8
    """A power of two."""
    rounds: Annotated[int, pydantic.Field(ge=1, le=32)] = 1
    """Independent hashes. A key counts once for each round in which the query finds it."""


@register.layer("lsh")
class LSH(GroupAttention):
    """Each query attends to the keys on its own side of some random hyperplanes.

    With a capacity, a document's first key is in every bucket.
    """

    sections = (LSHConfig, AttentionConfig)

    def __init__(self, config: Experiment, width: int, rngs: nnx.Rngs):
        super().__init__(config, width, rngs)
        self.lsh = lsh = config[LSHConfig]
        self.rounds = self.memberships = lsh.rounds
        self.num_groups = lsh.rounds * lsh.num_buckets
        self._limit_to(lsh, shared_first=bool(lsh.capacity))
        shape = (lsh.rounds, self.key_size, lsh.num_buckets.bit_length() - 1)
        self.hash_vectors = nnx.Variable(jax.random.normal(rngs.params(), shape))

    def buckets(self, u: Array) -> Array:
        """[..., rounds] for vectors [..., C]. No two rounds share a bucket."""
        vectors = self.hash_vectors[...]
        sides = jnp.einsum("...c,rci->...ri", u, vectors, precision="highest") > 0
        ids = (sides * 2 ** jnp.arange(vectors.shape[-1])[::-1]).sum(-1)
        return ids + self.lsh.num_buckets * jnp.arange(self.rounds)

    def attend(
        self, q_BxLxHxC: Array, k_BxLxGxC: Array, v_BxLxGxC: Array, context: Context, state: State
    ) -> tuple[Attended, State]:
        groups = self.buckets(q_BxLxHxC), self.buckets(k_BxLxGxC)
        return self.attend_in_groups(q_BxLxHxC, k_BxLxGxC, v_BxLxGxC, *groups, context, state)

    def keys_seen(self, length: int) -> float:
        return self.rounds * min(length / self.lsh.num_buckets, self.lsh.capacity or length)
