"""The compiled part of decoding: prefill some rows, put them in slots, and step all the slots.

No setting of a row is part of a program.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from moe_transformer.core.tasks import Task
from moe_transformer.decoding.beam import beam_search
from moe_transformer.decoding.sampling import Sampler, row_keys
from moe_transformer.models import Batch, Model

MOST_STEPS = 64
"""In one call."""


class Slots(NamedTuple):
    """Every array starts with the batch."""

    logits_BxV: Array
    """Of each row's next token."""
    state: Any
    lengths_B: Array
    inputs: Array | None


class Orders(NamedTuple):
    """What one call of `step` is to do."""

    left_B: Any
    """The tokens that each row may still add. A free slot has 0."""
    sampler: Sampler
    seeds_Bx4: Any
    """The last is how many tokens the row has drawn since its prefill."""
    stop_ids: Any
    steps: Any
    pauses: Any
    """Whether it returns as soon as a row ends."""


@functools.partial(jax.jit, static_argnames="max_length")
def prefill(model: Model, prompts: Batch, before: Slots | None = None, *, max_length: int) -> Slots:
    """Prompts are padded on the right. They continue the rows `before`, if those are given."""
    counts_B, done_B = prompts["segments"].sum(1), before.lengths_B if before else 0
    if before:
        prompts = prompts | {"positions": prompts["positions"] + before.lengths_B[:, None]}
    state = before.state if before else model.init_state(prompts, max_length)
    x_BxLxD, state, _ = model(prompts, state)
    x_Bx1xD = jnp.take_along_axis(x_BxLxD, jnp.maximum(counts_B - 1, 0)[:, None, None], 1)
    logits_BxV = model.logits(x_Bx1xD, prompts["task"])[:, 0]
    return Slots(logits_BxV, state, done_B + counts_B, prompts.get("inputs"))


@functools.partial(jax.jit, donate_argnums=0)
def insert(slots: Slots, rows: Slots, places_P: Array) -> Slots:
    """A row whose place is past the last is dropped."""
    return jax.tree.map(lambda all_B, a_P: all_B.at[places_P].set(a_P, mode="drop"), slots, rows)


@functools.partial(jax.jit, donate_argnums=2)
def step(model: Model, task: Task, slots: Slots, orders: Orders) -> tuple[Slots, Array]:
    """And `[B, MOST_STEPS]`: each row's new tokens, and then -1. Its very last is not fed back."""
    keys_B, first_B = row_keys(orders.seeds_Bx4[:, :3]), orders.left_B > 0

    def once(carry: Any) -> Any:
        i, alive_B, slots, new_BxS = carry
        own_B = jax.vmap(jax.random.fold_in)(keys_B, orders.seeds_Bx4[:, 3] + i.astype(jnp.uint32))
        tokens_B = orders.sampler(own_B, slots.logits_BxV)
        new_BxS = new_BxS.at[:, i].set(jnp.where(alive_B, tokens_B, -1))
        alive_B &= (tokens_B[:, None] != orders.stop_ids).all(-1) & (i + 1 < orders.left_B)
        return i + 1, alive_B, _advance(model, task, slots, tokens_B, alive_B), new_BxS

    def goes_on(carry: Any) -> Array:
        i, alive_B, *_ = carry
        return (i < orders.steps) & alive_B.any() & ~(orders.pauses & (alive_B != first_B).any())

    start = jnp.int32(0), first_B, slots, jnp.full((len(first_B), MOST_STEPS), -1, jnp.int32)
    return jax.lax.while_loop(goes_on, once, start)[2:]


@functools.partial(jax.jit, static_argnames=("size", "length_penalty", "end_id", "max_length"))
def search(
    model: Model, prompts: Batch, budgets_B: Array, *, max_length: int, **beam: Any
) -> Array:
    """`[B, max_length]`: each row's best hypothesis under `beam_search`, and then -1."""

    def advance(rest: Any, tokens_B: Array, alive_B: Array) -> tuple[Array, Any]:
        slots = _advance(model, prompts["task"], Slots(tokens_B, *rest), tokens_B, alive_B)
        return slots[0], slots[1:]

    logits_BxV, *rest = prefill(model, prompts, max_length=max_length)
    found = beam_search(advance, logits_BxV, tuple(rest), budgets_B, max_length=max_length, **beam)
    return found.tokens_BxKxS[:, 0]


@jax.jit
def predict(model: Model, batch: Batch, seeds_Bx3: Array, sampler: Sampler) -> Array:
    """`[B, L]`: an output for each slot, from one pass."""
    logits_BxLxV = model.logits(model(batch)[0], batch["task"])
    rows, length, _ = logits_BxLxV.shape
    keys_BxL = jax.vmap(lambda key: jax.random.split(key, length))(row_keys(seeds_Bx3))
    each = Sampler(*(a_B.repeat(length) for a_B in sampler))
    return each(keys_BxL.ravel(), logits_BxLxV.reshape(rows * length, -1)).reshape(rows, length)


def _advance(model: Model, task: Task, slots: Slots, tokens_B: Array, alive_B: Array) -> Slots:
    fields = {"tokens": tokens_B, "positions": slots.lengths_B * alive_B, "segments": 1 * alive_B}
    batch: Any = {name: array_B[:, None] for name, array_B in fields.items()}
    x_Bx1xD, state, _ = model(batch | {"task": task, "inputs": slots.inputs}, slots.state)
    return Slots(model.logits(x_Bx1xD, task)[:, 0], state, slots.lengths_B + alive_B, slots.inputs)
