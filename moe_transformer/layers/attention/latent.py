"""Multi-head latent attention, or MLA (DeepSeek, 2024). R counts the latent's channels."""

import dataclasses
from typing import Annotated, Any, Self

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from pydantic import NonNegativeFloat, PositiveFloat

from moe_transformer.core.config import Affects, Count, Experiment, Grows, Needs, Section
from moe_transformer.core.context import Context
from moe_transformer.core.errors import UserError
from moe_transformer.core.registry import register
from moe_transformer.kernels.attention import Attended
from moe_transformer.kernels.linear import project
from moe_transformer.layers.attention.full import Global, is_dense
from moe_transformer.layers.attention.heads import Encode, Heads, Matrix, Project, affine, biases
from moe_transformer.layers.attention.indexer import Indexer
from moe_transformer.layers.attention.kv_cache import KVCache, update_kv_cache
from moe_transformer.layers.attention.settings import AttentionConfig
from moe_transformer.layers.layer import LossWeights, State, Stats
from moe_transformer.layers.norms import NormConfig
from moe_transformer.routing.balance import token_mean

_NEEDS_INDEX = Needs("index_top_k")


@register.section("mla")
class MLAConfig(Section):
    kv_rank: Annotated[Count, Grows.WITH_WIDTH] = 32
    """Channels of the latent from which all the heads' keys and values are made."""
    q_rank: Annotated[Count | None, Grows.WITH_WIDTH] = None
    """Channels of a latent from which the queries are made. By default they have none."""
    rotary_size: Count = 16
    """Channels that turn, which a head has besides `attention.key_size`. One key serves all."""
    epsilon: PositiveFloat = 1e-6
    """That of the latents' norms."""
    index_top_k: Count | None = None
    """Sparse attention: how many keys a learned indexer chooses for each query. By default all."""
    index_heads: Annotated[Count, _NEEDS_INDEX] = 2
    """The indexer's query heads, which share one key."""
    index_size: Annotated[Count, _NEEDS_INDEX] = 16
    """The channels of each, of which the first `rotary_size` turn."""
    index_interleaved: Annotated[bool, _NEEDS_INDEX] = False
    """As `attention.rotary_interleaved`, for the indexer."""
    index_loss: Annotated[NonNegativeFloat, _NEEDS_INDEX, Affects.RECIPE] = 0.01
    """The weight of the loss that trains the indexer, and nothing else."""


@dataclasses.dataclass(frozen=True)
class Latent(Heads):
    """A head is its channels without a position, and then those that turn."""

    own: MLAConfig

    @classmethod
    def of(cls, config: Experiment, width: int) -> Self:
        own, usual = config[MLAConfig], Heads.of(config, width)
        if config[AttentionConfig].value_norm or config[AttentionConfig].keys_as_values:
            raise UserError("mla takes no attention.value_norm or attention.keys_as_values.")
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
        q = by(self.query_latent(w, x_BxLxD, by), w.w_q_up if self.own.q_rank else w.w_q)
        plain, turning = jnp.split(self._by_head(q) * w.query_scale, [self.plain_size], -1)
        return jnp.concatenate([plain, encode(turning)], -1)

    def query_latent(self, w: Any, x_BxLxD: Array, by: Project) -> Array:
        """What the queries are made from. Without `q_rank`, that is the token itself."""
        if not self.own.q_rank:
            return x_BxLxD
        return w.q_norm(affine(w, "q_down", x_BxLxD, by)).astype(x_BxLxD.dtype)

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

    def __init__(self, config: Experiment, width: int, rngs: nnx.Rngs):
        super().__init__(config, width, rngs)
        self.mla = mla = config[MLAConfig]
        if mla.index_top_k:
            self.indexer, self.can_fuse = Indexer(mla, self.config, width, rngs), False
            self.block_sizes += (mla.index_top_k,)
            self._loss_weights = LossWeights.of({"index": mla.index_loss})

    def init_state(self, context: Context, max_length: int, dtype: Any) -> State:
        cache = super().init_state(context, max_length, dtype)
        if not self.mla.index_top_k:
            return cache
        keys = jnp.zeros((len(context.positions), max_length, self.mla.index_size), dtype)
        return KVCache.of((cache.arrays, keys))

    def mixing_flops(self, length: int) -> float:
        if not (mla := self.mla).index_top_k:
            return super().mixing_flops(length)
        chosen = 4 * min(mla.index_top_k, length) * self.heads * (mla.kv_rank + mla.rotary_size)
        return chosen + 2 * length * mla.index_heads * mla.index_size

    def _mix(self, x_BxLxD: Array, context: Context, state: State) -> tuple[Attended, State, Stats]:
        """Decoding and sparse attention absorb the up-projections into the queries and the result.

        They are then attention with one key head, the latent, which is also the value.
        """
        if state is None and not self.mla.index_top_k:
            return super()._mix(x_BxLxD, context, state)
        own, rank, dtype = self._projection, self.mla.kv_rank, x_BxLxD.dtype
        w_k_RxHxC, w_v_RxHxC = (
            w[...].astype(dtype).reshape(rank, self.heads, -1) for w in (self.w_k_up, self.w_v_up)
        )
        new = jnp.concatenate(
            own.latents(self, x_BxLxD, self._encode(context.positions), project), -1
        )
        plain, turning = jnp.split(self.queries(x_BxLxD, context.positions), [own.plain_size], -1)
        q = jnp.concatenate([jnp.einsum("blhc,rhc->blhr", plain, w_k_RxHxC), turning], -1)
        q *= (q.shape[-1] / self.key_size) ** 0.5
        if self.mla.index_top_k:
            attended, state, stats = self._attend_to_some(x_BxLxD, q, new, context, state)
        else:
            cache, span, state = update_kv_cache(new, context, state)
            # As the values too it is read in place, which a slice of it would not be.
            dense, stats, both = is_dense(self.config, cache.shape[1]), Stats(), state.in_place()
            attended = self.attend_over(q, both, both, span, context, dense=dense)
        y = jnp.einsum("blhr,rhc->blhc", attended.values[..., :rank].astype(dtype), w_v_RxHxC)
        return attended._replace(values=y.astype(float)), state, stats

    def _attend_to_some(
        self, x_BxLxD: Array, q: Array, latents: Array, context: Context, state: State
    ) -> tuple[Attended, State, Stats]:
        new = latents, self.indexer.keys(x_BxLxD, context.positions)
        cache, span, state = update_kv_cache(new, context, state)
        latents, keys = state.in_place() if state else cache
        source = self._projection.query_latent(self, x_BxLxD, project)
        queries = self.indexer.queries(x_BxLxD, source, context.positions)
        selected = self.indexer.attend(q, latents, queries, keys, span)
        divergence = token_mean(selected.divergence_BxL, context)
        losses = {name: w * divergence for name, w in self._loss_weights.read(context).items()}
        stats = Stats(losses, {"index_divergence": divergence})
        if context.trace == "attention":
            marks = jax.nn.one_hot(selected.slots_BxLxK, keys.shape[1])
            stats |= Stats(traces={"attention": selected.weights_BxLxHxK @ marks})
        return selected.attended, state, stats
