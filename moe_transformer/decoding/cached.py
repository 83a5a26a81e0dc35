"""The compiled part of decoding: one prefill, and then a token at a time from the layers' state."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from moe_transformer.decoding.beam import Advance, beam_search
from moe_transformer.decoding.sampling import Sampler
from moe_transformer.models import Batch, Model


@functools.partial(jax.jit, static_argnames=("sampler", "end_id", "max_length"))
def extend(
    model: Model,
    prompts: Batch,
    budgets_B: Array,
    keys_B: Array,
    *,
    sampler: Sampler,
    end_id: int | tuple[int, ...],
    max_length: int,
) -> Array:
    """`[B, max_length]`: each row's new tokens, up to its budget or an `end_id`, and then -1.

    Prompts are padded on the right. A row with no budget is padding throughout.
    """
    advance, *first = _prefill(model, prompts, max_length)

    def step(carry: Any) -> Any:
        i, alive_B, logits_BxV, state, new_BxS = carry
        step_keys_B = jax.vmap(jax.random.fold_in, (0, None))(keys_B, i)
        tokens_B = jax.vmap(sampler)(step_keys_B, logits_BxV)
        new_BxS = new_BxS.at[:, i].set(jnp.where(alive_B, tokens_B, -1))
        alive_B &= (tokens_B[:, None] != jnp.array(end_id)).all(-1) & (i + 1 < budgets_B)
        return i + 1, alive_B, *advance(state, tokens_B, alive_B), new_BxS

    start = jnp.int32(0), budgets_B > 0, *first, jnp.full((len(budgets_B), max_length), -1)
    return jax.lax.while_loop(lambda carry: carry[1].any(), step, start)[-1]


@functools.partial(jax.jit, static_argnames=("size", "length_penalty", "end_id", "max_length"))
def search(
    model: Model, prompts: Batch, budgets_B: Array, *, max_length: int, **beam: Any
) -> Array:
    """As `extend`, with each row's best hypothesis under `beam_search`."""
    start = _prefill(model, prompts, max_length)
    return beam_search(*start, budgets_B, max_length=max_length, **beam).tokens_BxKxS[:, 0]


@functools.partial(jax.jit, static_argnames="sampler")
def predict(model: Model, batch: Batch, keys_B: Array, *, sampler: Sampler) -> Array:
    """`[B, L]`: an output for each slot, from one pass."""
    logits_BxLxV = model.logits(model(batch)[0], batch["task"])
    keys_BxL = jax.vmap(lambda key: jax.random.split(key, logits_BxLxV.shape[1]))(keys_B)
    return jax.vmap(jax.vmap(sampler))(keys_BxL, logits_BxLxV)


def _prefill(model: Model, prompts: Batch, max_length: int) -> tuple[Advance, Array, Any]:
    """How to go on, the first logits, and a state whose arrays all start with the batch."""
    task = prompts["task"]

    def advance(carry: Any, tokens_B: Array, alive_B: Array) -> tuple[Array, Any]:
        state, lengths_B, inputs = carry
        fields = {"tokens": tokens_B, "positions": lengths_B * alive_B, "segments": 1 * alive_B}
        batch: Any = {name: array_B[:, None] for name, array_B in fields.items()}
        x_Bx1xD, state, _ = model(batch | {"task": task, "inputs": inputs}, state)
        return model.logits(x_Bx1xD, task)[:, 0], (state, lengths_B + 1, inputs)

    lengths_B = prompts["segments"].sum(1)
    x_BxLxD, state, _ = model(prompts, model.init_state(prompts, max_length))
    x_Bx1xD = jnp.take_along_axis(x_BxLxD, jnp.maximum(lengths_B - 1, 0)[:, None, None], 1)
    return advance, model.logits(x_Bx1xD, task)[:, 0], (state, lengths_B, prompts.get("inputs"))
