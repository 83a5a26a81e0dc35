"""One prefill, and then a token at a time from the layers' decode state."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from moe_transformer.decoding.sampling import Sampler
from moe_transformer.layers import State
from moe_transformer.models import Batch, Model


@functools.partial(jax.jit, static_argnames=("sampler", "end_id", "max_length"))
def extend(
    model: Model,
    prompts_BxL: Array,
    lengths_B: Array,
    budgets_B: Array,
    keys_B: Array,
    *,
    sampler: Sampler,
    end_id: int,
    max_length: int,
) -> Array:
    """`[B, max_length]`: each row's new tokens, up to its budget or an `end_id`, and then -1.

    Prompts are padded on the right. A row with no budget is padding throughout.
    """
    positions_BxL = jnp.broadcast_to(jnp.arange(prompts_BxL.shape[1]), prompts_BxL.shape)
    prompts = _batch(prompts_BxL, positions_BxL, positions_BxL < lengths_B[:, None])
    x_BxLxD, state, _ = model(prompts, model.init_state(prompts, max_length))
    x_Bx1xD = jnp.take_along_axis(x_BxLxD, jnp.maximum(lengths_B - 1, 0)[:, None, None], 1)

    def step(carry: tuple[Array, Array, Array, State, Array]) -> Any:
        i, alive_B, x_Bx1xD, state, new_BxS = carry
        step_keys_B = jax.vmap(jax.random.fold_in, (0, None))(keys_B, i)
        tokens_B = jax.vmap(sampler)(step_keys_B, model.logits(x_Bx1xD)[:, 0])
        new_BxS = new_BxS.at[:, i].set(jnp.where(alive_B, tokens_B, -1))
        alive_B &= (tokens_B != end_id) & (i + 1 < budgets_B)
        batch = _batch(tokens_B[:, None], lengths_B[:, None] + i, alive_B[:, None])
        x_Bx1xD, state, _ = model(batch, state)
        return i + 1, alive_B, x_Bx1xD, state, new_BxS

    start = jnp.int32(0), budgets_B > 0, x_Bx1xD, state, jnp.full((len(lengths_B), max_length), -1)
    return jax.lax.while_loop(lambda carry: carry[1].any(), step, start)[-1]


def _batch(tokens_BxL: Array, positions_BxL: Array, valid_BxL: Array) -> Batch:
    return {
        "tokens": tokens_BxL,
        "positions": jnp.where(valid_BxL, positions_BxL, 0),
        "segments": valid_BxL.astype(jnp.int32),
    }
