"""What the kinds share in which a query sees only the keys of its own group."""

import functools
from typing import Any, Literal, Self

import jax.numpy as jnp
import pydantic
from flax import nnx
from jax import Array

from moe_transformer.core.config import Count, Experiment, Section, section_name
from moe_transformer.core.context import Context
from moe_transformer.kernels.attention import Attended, Groups, Limit, group_attention, merge
from moe_transformer.kernels.attention.groups import earlier_in_group
from moe_transformer.layers.attention.base import Attention
from moe_transformer.layers.attention.kv_cache import KVCache, update_kv_cache
from moe_transformer.layers.layer import State


class CapacityConfig(Section):
    """A group's limits within one document. They never depend on its length."""

    capacity: Count | None = None
    """The most keys that a query sees. By default all that its group has."""
    keep: Literal["latest", "earliest"] = "latest"
    """Which keys. `earliest` is the classic form: a full group takes no more keys or queries."""
    query_capacity: Count | None = None
    """With `keep=earliest`, the queries that a group takes. By default `capacity`."""

    @pydantic.model_validator(mode="after")
    def _is_used(self) -> Self:
        name = section_name(type(self))
        if self.keep == "earliest" and not self.capacity:
            raise ValueError(f"{name}.keep=earliest needs {name}.capacity.")
        if self.query_capacity and self.keep != "earliest":
            raise ValueError(f"{name}.query_capacity needs {name}.keep=earliest.")
        return self


class GroupAttention(Attention):
    """A kind sets `num_groups`, and gives `attend_in_groups` each query's and each key's."""

    num_groups: int
    memberships: int = 1
    """M, the most groups that a key is in."""
    rounds: int = 1
    """How many groups a query is in. One softmax runs over the keys of them all."""

    def __init__(self, config: Experiment, width: int, rngs: nnx.Rngs):
        super().__init__(config, width, rngs)
        self.limit = Limit()
        self.query_capacity: int | None = None

    def attend_in_groups(
        self,
        q_BxLxHxC: Array,
        k_BxLxGxC: Array,
        v_BxLxGxC: Array,
        query_groups_BxLxHxR: Array,
        key_groups_BxLxGxM: Array,
        context: Context,
        state: State,
    ) -> tuple[Attended, State]:
        """Groups are int32, and -1 is none."""
        ids = query_groups_BxLxHxR.reshape(*q_BxLxHxC.shape[:2], -1)
        new = k_BxLxGxC, v_BxLxGxC, key_groups_BxLxGxM, ids if self.query_capacity else None
        (k, v, key_ids, all_ids), span, state = update_kv_cache(new, context, state)
        if self.query_capacity:
            ids = jnp.where(earlier_in_group(all_ids, ids, span) < self.query_capacity, ids, -1)
        groups = Groups(ids, key_ids, self._group_count(k.shape[1], context))
        q = q_BxLxHxC.repeat(self.rounds, 2)
        attended = group_attention(q, k, v, span, groups, self.limit, *self._scoring(context))
        rounds = (
            Attended(*(a[:, :, r :: self.rounds] for a in attended)) for r in range(self.rounds)
        )
        return functools.reduce(merge, rounds), state

    def init_state(self, context: Context, max_length: int, dtype: Any) -> State:
        k, v = super().init_state(context, max_length, dtype)
        key_ids = jnp.zeros((*k.shape[:3], self.memberships), jnp.int32)
        ids = jnp.zeros((*k.shape[:2], self.heads * self.rounds), jnp.int32)
        return KVCache.of((k, v, key_ids, ids if self.query_capacity else None))

    def _limit_to(self, limits: CapacityConfig, *, shared_first: bool) -> None:
        latest = limits.keep == "latest"
        self.limit = Limit(shared_first, limits.capacity, latest)
        self.query_capacity = None if latest else limits.query_capacity or limits.capacity
        self.block_sizes += tuple(size for size in (limits.capacity, self.query_capacity) if size)

    def _group_count(self, slots: int, context: Context) -> int:
        return self.num_groups
