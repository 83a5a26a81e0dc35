"""Group-limited routing (DeepSeek, 2024): a token chooses among its best groups of experts."""

import dataclasses

import jax.numpy as jnp
from jax import Array

from moe_transformer.core.errors import UserError
from moe_transformer.kernels import rows
from moe_transformer.routing.router import _MASKED


@dataclasses.dataclass(frozen=True)
class Groups:
    count: int
    per_token: int
    judged_by: int
    """A group's score is the sum of this many of its best experts'."""

    def require_fit(self, section: str, num_experts: int, k: int) -> None:
        if num_experts % self.count:
            raise UserError(
                f"{section}.num_groups={self.count} does not divide {num_experts} experts."
            )
        least = -(-k * self.count // num_experts)
        if not least <= self.per_token <= self.count:
            raise UserError(
                f"{section}.groups_per_token is {self.per_token}. To choose {k} of "
                f"{num_experts} experts in {self.count} groups, use {least} to {self.count}."
            )

    def limited(self, scores_BxLxE: Array) -> Array:
        """With -inf outside the best groups."""
        if self.per_token == self.count:
            return scores_BxLxE
        grouped = scores_BxLxE.reshape(*scores_BxLxE.shape[:2], self.count, -1)
        top = rows.top_k(grouped, min(self.judged_by, grouped.shape[-1]))[0]
        totals = top[..., 0] + top[..., 1:].sum(-1, where=top[..., 1:] > _MASKED)
        _, best = rows.top_k(totals, self.per_token)
        is_best = (best[..., None] == jnp.arange(self.count)).any(-2)
        return jnp.where(is_best[..., None], grouped, -jnp.inf).reshape(scores_BxLxE.shape)
