"""Multi-head latent attention, or MLA (DeepSeek, 2024). R counts the latent's channels."""

import dataclasses
from typing import Any, Self

import jax.numpy as jnp
from flax import nnx
from jax import Array
from pydantic import PositiveFloat

from moe_transformer.core.config import Count, Experiment, Section
from moe_transformer.core.context import Context
from moe_transformer.core.errors import UserError
from moe_transformer.core.registry import register
from moe_transformer.kernels.attention import Attended
from moe_transformer.kernels.linear import project
from moe_transformer.layers.attention.full import Global, is_dense
from moe_transformer.layers.attention.heads import Encode, Heads, Matrix, Project, affine, biases
from moe_transformer.layers.attention.kv_cache import update_kv_cache
from moe_transformer.layers.attention.settings import AttentionConfig
from moe_transformer.layers.layer import State, Stats
from moe_transformer.layers.norms import NormConfig


@register.section("mla")
class MLAConfig(Section):
    kv_rank: Count = 32
    """Channels of the latent from which all the heads' keys and values are made."""
    q_rank: Count | None = None
    """Channels of a latent from which the queries are made. By default they have none."""
    rotary_size: Count = 16
    """Channels that turn, which a head has besides `attention.key_size`. One key serves all."""
    epsilon: PositiveFloat = 1e-6
    """That of the latents' norms."""


@dataclasses.dataclass(frozen=True)
class Latent(Heads):
    """A head is its channels without a position, and then those that turn."""

    own: MLAConfig

    @classmethod
    def of(cls, config: Experiment, width: int) -> Self:
        own, usual = config[MLAConfig], Heads.of(config, width)
        if own.rotary_size % 2:
            raise UserError(f"mla.rotary_size={own.rotary_size} must be even.")
        size = usual.key_size + own.rotary_size
        return cls(usual.heads, usual.heads, size, usual.value_size, False, own.rotary_size, own)

    @property
    def plain_size(self) -> int:
        return self.key_size - self.rotary_size

    def weights(
        self, config: Experiment, width: int, matrix: Matrix, rngs: nnx.Rngs
    ) -> dict[str, Any]:
        own, norm = self.own, NormConfig(epsilon=self.own.epsilon)
        down: Any = "width", None
        up: Any = None, "heads"
        found = {
            "w_kv_down": matrix((width, own.kv_rank), down),
            "w_k_rotary": matrix((width, own.rotary_size), down),
            "kv_norm": norm.build(own.kv_rank, rngs),
            "w_k_up": matrix((own.kv_rank, self.heads * self.plain_size), up),
            "w_v_up": matrix((own.kv_rank, self.heads * self.value_size), up),
            "w_o": matrix((self.heads * self.value_size, width), ("heads", "width")),
        }
        if own.q_rank:
            found["w_q_down"] = matrix((width, own.q_rank), down)
            found["q_norm"] = norm.build(own.q_rank, rngs)
            found["w_q_up"] = matrix((own.q_rank, self.heads * self.key_size), up)
        else:
            found["w_q"] = matrix((width, self.heads * self.key_size), ("width", "heads"))
        return found | biases(config, found, "q_down", "kv_down", "k_rotary")

    def queries(self, w: Any, x_BxLxD: Array, encode: Encode, by: Project) -> Array:
        if self.own.q_rank:
            q = by(w.q_norm(affine(w, "q_down", x_BxLxD, by)).astype(x_BxLxD.dtype), w.w_q_up)
        else:
            q = by(x_BxLxD, w.w_q)
        plain, turning = jnp.split(self._by_head(q) * w.query_scale, [self.plain_size], -1)
        return jnp.concatenate([plain, encode(turning)], -1)

    def latents(self, w: Any, x_BxLxD: Array, encode: Encode, by: Project) -> tuple[Array, Array]:
        """[B, L, 1, ...]: the latent, and the key that turns."""
        latent_BxLxR = w.kv_norm(affine(w, "kv_down", x_BxLxD, by)).astype(x_BxLxD.dtype)
        return latent_BxLxR[:, :, None], encode(affine(w, "k_rotary", x_BxLxD, by)[:, :, None])

    def keys_and_values(
        self, w: Any, x_BxLxD: Array, encode: Encode, by: Project
    ) -> tuple[Array, Array]:
        latent, turning = self.latents(w, x_BxLxD, encode, by)
        plain, v = (self._by_head(by(latent[:, :, 0], up)) for up in (w.w_k_up, w.w_v_up))
        return jnp.concatenate([plain, turning.repeat(self.heads, 2)], -1), v

    def shrinking(self, factors_H: Array) -> dict[str, Array]:
        """The key that turns is shared, so there the query takes the whole factor."""
        powers_C = jnp.where(jnp.arange(self.key_size) < self.plain_size, 0.5, 1)
        queries = dict.fromkeys(("w_q", "w_q_up"), (factors_H[:, None] ** powers_C).ravel())
        return queries | {"w_k_up": (factors_H**0.5).repeat(self.plain_size)}

    def empty_kv_cache(self, rows: int, slots: int, dtype: Any) -> State:
        return jnp.zeros((rows, slots, 1, self.own.kv_rank + self.rotary_size), dtype)

    def _by_head(self, a_BxLxO: Array) -> Array:
        return a_BxLxO.reshape(*a_BxLxO.shape[:2], self.heads, -1)


@register.layer("mla")
class MLA(Global):
    """Multi-head latent attention: global attention that caches one small vector for each token."""

    sections = (MLAConfig, AttentionConfig)
    _projection_kind = Latent
    _projection: Latent
    w_k_up: nnx.Param
    w_v_up: nnx.Param

    def _mix(self, x_BxLxD: Array, context: Context, state: State) -> tuple[Attended, State, Stats]:
        """Decoding absorbs the up-projections, and so is attention with one key head: the cache."""
        if state is None:
            return super()._mix(x_BxLxD, context, state)
        own, rank, dtype = self._projection, self._projection.own.kv_rank, x_BxLxD.dtype
        w_k_RxHxC, w_v_RxHxC = (
            w[...].astype(dtype).reshape(rank, self.heads, -1) for w in (self.w_k_up, self.w_v_up)
        )
        new = own.latents(self, x_BxLxD, self._encode(context.positions), project)
        cache, span, state = update_kv_cache(jnp.concatenate(new, -1), context, state)
        plain, turning = jnp.split(self.queries(x_BxLxD, context.positions), [own.plain_size], -1)
        q = jnp.concatenate([jnp.einsum("blhc,rhc->blhr", plain, w_k_RxHxC), turning], -1)
        q *= (q.shape[-1] / self.key_size) ** 0.5
        # As the values too it is read in place, which a slice of it would not be.
        dense = is_dense(self.config, cache.shape[1])
        attended = self.attend_over(
            q, state.in_place(), state.in_place(), span, context, dense=dense
        )
        y = jnp.einsum("blhr,rhc->blhc", attended.values[..., :rank].astype(dtype), w_v_RxHxC)
        return attended._replace(values=y.astype(float)), state, Stats()
