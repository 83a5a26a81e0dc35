"""What a router is, and what it returns."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from moe_transformer.core.config import Experiment, Section
from moe_transformer.core.context import Context
from moe_transformer.core.parameters import weight
from moe_transformer.core.sharding import on_cpu
from moe_transformer.kernels import rows
from moe_transformer.kernels.linear import project

_MASKED = -1e9


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Routing:
    """A router's decision. It may hold anything at padding, which the layer masks."""

    expert_ids: Array
    """[B, L, K] int32. -1 is no expert, so a token may use any number up to K."""
    gates: Array
    """[B, L, K] float32: the weight of each chosen expert's output."""
    logits: Array
    """[B, L, E] float32: every expert's score. Any columns beyond the layer's experts are
    zero-computation experts, which return their input."""
    load: Array | None = None
    """[B, L, E]: a differentiable chance that each expert is chosen, if the router has one."""
    shares: Array | None = None
    """[B, L, E]: the scores as shares of 1, if they are not the logits' softmax."""
    losses: Mapping[str, Array] = dataclasses.field(default_factory=dict)
    """The router's own weighted scalars, which training adds. `token_mean` leaves out padding."""
    metrics: Mapping[str, Array] = dataclasses.field(default_factory=dict)
    """Means over real tokens, which are logged."""
    step_counts: Array | None = None
    """[E]: for `global_balance`, the layer adds the tokens per expert of all the micro-batches."""

    @property
    def probabilities(self) -> Array:
        """[B, L, E]: what the balance losses take for them."""
        return rows.softmax(self.logits) if self.shares is None else self.shares

    def chosen(self, valid_BxL: Array) -> Array:
        """[B, L, K, E]: true where a real token's k-th choice is expert e."""
        experts_E = jnp.arange(self.logits.shape[-1])
        return (self.expert_ids[..., None] == experts_E) & valid_BxL[..., None, None]

    def counts(self, valid_BxL: Array) -> Array:
        """[E]: real tokens per expert. Counts are int32: bfloat16 stops counting at 256."""
        if not on_cpu():  # An accelerator is slow to scatter, and a CPU to sum one-hot vectors.
            return self.chosen(valid_BxL).sum((0, 1, 2), dtype=jnp.int32)
        ids_BxLxK = jnp.where(valid_BxL[..., None], self.expert_ids, -1)
        zeros_E = jnp.zeros(self.logits.shape[-1], jnp.int32)
        return zeros_E.at[ids_BxLxK].add(1, mode="drop", wrap_negative_indices=False)


class Router(nnx.Module):
    """Maps float32 tokens `[B, L, D]` to a `Routing`."""

    sections: ClassVar[tuple[type[Section], ...]] = ()
    """The config sections that the router reads."""
    losses: ClassVar[Mapping[str, float]] = {}
    """The balance losses that suit it, with their weights. `moe.losses` overrides them."""
    tokens_choose: ClassVar[bool] = True
    """Whether the choices are the tokens' own, so that a capacity can apply to them."""
    breaks: Mapping[str, str] = {}
    """The promises that it breaks by its nature, each with the reason. See docs/checking.md."""
    masked: Any = ()
    """The experts that it must not choose: their ids, or a variable with a flag for each."""

    def __init__(self, config: Experiment, width: int, num_experts: int, k: int, rngs: nnx.Rngs):
        self.num_experts = num_experts
        self.k = k

    def __call__(self, x_BxLxD: Array, context: Context) -> Routing:
        raise NotImplementedError

    def gates_for(self, routing: Routing, ids_BxLxK: Array) -> Array:
        """For routing replay: the gates of these experts, had they been chosen in `routing`.

        Where the router's own gates are its probabilities, so are these. Elsewhere they share
        the sum of its own by their probabilities. A router with another rule overrides this.
        """
        own_BxLxK, new_BxLxK = (
            of_experts(routing.probabilities, ids) for ids in (routing.expert_ids, ids_BxLxK)
        )
        total_BxLx1 = routing.gates.sum(-1, where=routing.expert_ids >= 0, keepdims=True)
        is_raw_BxLx1 = jnp.isclose(total_BxLx1, own_BxLxK.sum(-1, keepdims=True), rtol=1e-6)
        shared_BxLxK = total_BxLx1 * new_BxLxK / new_BxLxK.sum(-1, keepdims=True).clip(1e-12)
        return jnp.where(is_raw_BxLx1, new_BxLxK, shared_BxLxK)

    def expected_experts(self) -> float:
        """For a token, on average. It sizes the dense twin and `moe show`; a run counts its own."""
        return self.k

    def without_masked(self, scores_BxLxE: Array) -> Array:
        """So low for a masked expert that a softmax gives it nothing."""
        if isinstance(self.masked, tuple) and not self.masked:
            return scores_BxLxE
        return jnp.where(self.is_masked(jnp.arange(scores_BxLxE.shape[-1])), _MASKED, scores_BxLxE)

    def is_masked(self, ids: Array) -> Array:
        if isinstance(self.masked, tuple):
            return (ids[..., None] == jnp.array(self.masked, int)).any(-1)
        return self.masked[...].at[ids].get(mode="fill", fill_value=False)


class LinearRouter(Router):
    """A router whose scores are a learned projection of the token."""

    def __init__(self, config: Experiment, width: int, num_experts: int, k: int, rngs: nnx.Rngs):
        super().__init__(config, width, num_experts, k, rngs)
        # Small, so that routing starts nearly even. Zeros would tie, and pick the first k experts.
        self.w_logits = weight(rngs, (width, num_experts), (None, None), std=0.3 * width**-0.5)

    def logits(self, x_BxLxD: Array) -> Array:
        """[B, L, E], in float32."""
        logits_BxLxE = project(x_BxLxD.astype(jnp.float32), self.w_logits, precision="highest")
        return self.without_masked(logits_BxLxE)


def of_experts(scores_BxLxE: Array, ids_BxLxK: Array) -> Array:
    """[B, L, K]: these experts' scores, and 0 for no expert."""
    return jnp.where(ids_BxLxK >= 0, jnp.take_along_axis(scores_BxLxE, ids_BxLxK, -1), 0)
