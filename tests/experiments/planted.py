"""Layers and routers with one fault each. The tests register them only while they run."""

import jax
import jax.numpy as jnp
from flax import nnx

from moe_transformer import UserError
from moe_transformer.core.sharding import per_shard
from moe_transformer.layers import Layer, Stats, project, weight
from moe_transformer.routing import LinearRouter, Routing


class Sound(Layer):
    """A projection, which keeps every promise. Each fault is added to it."""

    block_sizes = (4,)

    def __init__(self, config, width, rngs):
        self.width = width
        self.w = weight(rngs, (width, width), (None, None))

    def __call__(self, x, context, state=None):
        return project(x, self.w) + self.fault(x, context), state, self.stats(x, context)

    def fault(self, x, context):
        return 0

    def stats(self, x, context):
        return Stats()


def gather(x, context, visible):
    """The sum over the tokens of a query's own document that `visible(query, key)` allows."""
    p, s = context.positions, context.segments
    mask = (s[:, :, None] == s[:, None]) & (s[:, None] > 0) & visible(p[:, :, None], p[:, None])
    return mask.astype(x.dtype) @ x


class NoisyPerDevice(Sound):
    def fault(self, x, context):
        def noise(shard):
            return jax.random.normal(jax.random.key(0), shard.shape)

        return per_shard(noise, ("batch",), x) if context.train else 0


class Peeks(Sound):
    def fault(self, x, context):
        return gather(x, context, lambda q, k: (q == 5) & (k == 9))


class PeeksInTraining(Peeks):
    def fault(self, x, context):
        return super().fault(x, context) if context.train else 0


class PeeksBehindZero(Peeks):
    def __init__(self, config, width, rngs):
        super().__init__(config, width, rngs)
        self.gain = nnx.Param(jnp.zeros(()))
        self.share = nnx.Variable(jnp.zeros(()))

    def fault(self, x, context):
        return self.gain[...] * self.share[...] * super().fault(x, context)


class Stateless(Sound):
    def fault(self, x, context):
        return gather(x, context, lambda q, k: k == q - 3)


class RunningSum(Sound):
    """Sound, with a decode state."""

    def init_state(self, context, max_length, dtype):
        return jnp.zeros((len(context.positions), 1, self.width), dtype)

    def __call__(self, x, context, state=None):
        y = project(x, self.w) + gather(x, context, lambda q, k: k <= q)
        if state is None:
            return y, None, Stats()
        return y + state, self.advance(state, x, context), Stats()

    def advance(self, state, x, context):
        return state + x.sum(1, keepdims=True, where=context.valid[..., None])


class CachesPadding(RunningSum):
    def advance(self, state, x, context):
        return state + x.sum(1, keepdims=True)


class PrefillsOnce(RunningSum):
    def advance(self, state, x, context):
        return super().advance(state * (x.shape[1] == 1), x, context)


class CountsCalls(Sound):
    def init_state(self, context, max_length, dtype):
        return jnp.zeros(len(context.positions), jnp.int32)

    def __call__(self, x, context, state=None):
        return project(x, self.w), None if state is None else state + 1, Stats()


class IgnoresDtype(Sound):
    def init_state(self, context, max_length, dtype):
        return jnp.zeros((len(context.positions), self.width), jnp.float32)

    def __call__(self, x, context, state=None):
        return project(x, self.w), None if state is None else state.astype(x.dtype), Stats()


class LossSeesPadding(Sound):
    def stats(self, x, context):
        return Stats(losses={"size": (x**2).mean()})


class MeanCountsPadding(Sound):
    def stats(self, x, context):
        return Stats(means={"size": jnp.where(context.valid[..., None], x**2, 0).mean()})


class GradientSeesPadding(Sound):
    def fault(self, x, context):
        total = project(x, self.w).sum(where=~context.valid[..., None])
        return total - jax.lax.stop_gradient(total)


class EncoderSeesPadding(Sound):
    def fault(self, x, context):
        return 0 if context.causal else x.sum(1, keepdims=True, where=~context.valid[..., None])


class BlocksFromRowStart(Sound):
    def fault(self, x, context):
        slots = context.positions if context.causal else jnp.arange(x.shape[1])
        return x * (slots % 4)[..., None]


class ReadsAllMemory(Sound):
    def fault(self, x, context):
        return context.memory.sum(1, keepdims=True, where=context.memory_segments[..., None] > 0)


class ReadsOwnMemory(Sound):
    """Sound."""

    def fault(self, x, context):
        own = context.segments[:, :, None] == context.memory_segments[:, None]
        return own.astype(x.dtype) @ context.memory + context.tokens[..., None] / 61


class SeesRowAbove(Sound):
    def fault(self, x, context):
        first = jnp.where(context.valid[:-1, :1, None], x[:-1, :1], 0)
        return jnp.pad(first, ((1, 0), (0, 0), (0, 0)))


class Detached(Sound):
    def __call__(self, x, context, state=None):
        return x @ jax.lax.stop_gradient(self.w[...]), state, Stats()


class DetachedInBfloat16(Detached):
    def __call__(self, x, context, state=None):
        kind = Detached if x.dtype == jnp.bfloat16 else Sound
        return kind.__call__(self, x, context, state)


class SpareWeights(Sound):
    """Sound: only an auxiliary loss trains one weight, and the other can affect nothing."""

    def __init__(self, config, width, rngs):
        super().__init__(config, width, rngs)
        self.auxiliary, self.spare = nnx.Param(jnp.ones(3)), nnx.Param(jnp.ones(3))

    def stats(self, x, context):
        return Stats(losses={"decay": (self.auxiliary[...] ** 2).sum()})


class DetachedFromSmallLoss(SpareWeights):
    def stats(self, x, context):
        return Stats(losses={"decay": 1e-5 * jax.lax.stop_gradient(self.auxiliary[0])})


class WholeBlocksOnly(Sound):
    def fault(self, x, context):
        if x.shape[1] > 4 and x.shape[1] % 4:
            raise IndexError("a block is cut short")
        return 0


class SkipsLastBlock(Sound):
    def fault(self, x, context):
        return x * (jnp.arange(x.shape[1]) < max(x.shape[1] // 4 * 4, 4))[:, None]


class EncoderOnly(Sound):
    def fault(self, x, context):
        if context.causal:
            raise UserError("it needs the whole document.")
        return gather(x, context, lambda q, k: k >= 0)


class Unbuildable(Sound):
    def __init__(self, config, width, rngs):
        raise KeyError("w")


class Wraps(Layer):
    """Forgets the state of the layers inside it."""

    wraps, residual = True, False

    def __call__(self, x, context, state=None):
        return self.inner(x, context)


class SharedScores(LinearRouter):
    """Scores each token by the next one too, and says so."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.breaks = dict.fromkeys(["causal", "cached_equals_full"], "it looks ahead")
        self.breaks["batch_blind"] = "it might"

    def __call__(self, x, context):
        logits = self.logits(x + gather(x, context, lambda q, k: k == q + 1))
        gates, ids = jax.lax.top_k(jax.nn.softmax(logits), self.k)
        return Routing(ids, gates, logits)


class Misspelt(Sound):
    def __init__(self, config, width, rngs):
        self.breaks = {"casual": "it looks ahead"}


class DeclaresAndCrashes(WholeBlocksOnly):
    def __init__(self, config, width, rngs):
        super().__init__(config, width, rngs)
        self.breaks = {"any_length": "it needs whole blocks"}


class Mixes(Sound):
    def fault(self, x, context):
        return gather(x, context, jnp.greater_equal)


class Understates(Mixes):
    def mixing_flops(self, length):
        return 1


class Overstates(Sound):
    def mixing_flops(self, length):
        return 1e6
