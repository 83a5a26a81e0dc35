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
from moe_transformer.models.replay import choices_in

MOST_STEPS = 64
"""In one call."""
_NO_JOINING = {"xla_gpu_dot_merger_threshold_mb": 0}
"""For each token, a GPU would copy the matrices that read the same vector, to join them."""


class Trail(NamedTuple):
    """What happened at each of the C positions that a row can hold."""

    log_probs_BxC: Any
    """Of the token that was drawn after it."""
    routes: dict[str, Any]
    """[B, C, K], by layer."""


class Slots(NamedTuple):
    """Every array starts with the batch."""

    logits_BxV: Array
    """Of each row's next token."""
    state: Any
    lengths_B: Array
    inputs: Array | None
    trail: Trail | None = None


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


@functools.partial(jax.jit, static_argnames=("max_length", "records"))
def prefill(
    model: Model,
    prompts: Batch,
    before: Slots | None = None,
    *,
    max_length: int,
    records: bool = False,
) -> Slots:
    """Prompts are padded on the right. They continue the rows `before`, if those are given.

    New rows that it `records` leave a `Trail`.
    """
    counts_B, done_B = prompts["segments"].sum(1), before.lengths_B if before else 0
    if before:
        prompts = prompts | {"positions": prompts["positions"] + before.lengths_B[:, None]}
    state = before.state if before else model.init_state(prompts, max_length)
    x_BxLxD, state, routes = _call(model, prompts, state, records)
    x_Bx1xD = jnp.take_along_axis(x_BxLxD, jnp.maximum(counts_B - 1, 0)[:, None, None], 1)
    logits_BxV = model.logits(x_Bx1xD, prompts["task"])[:, 0]
    room = (0, 0), (0, max_length - x_BxLxD.shape[1]), (0, 0)
    routes = {layer: jnp.pad(ids_BxLxK, room) for layer, ids_BxLxK in routes.items()}
    trail = Trail(jnp.zeros((len(counts_B), max_length)), routes) if records else None
    return Slots(logits_BxV, state, done_B + counts_B, prompts.get("inputs"), trail)


@jax.jit
def copied(rows: Slots, sources_B: Array) -> Slots:
    return jax.tree.map(lambda a: a[sources_B], rows)


@functools.partial(jax.jit, donate_argnums=0)
def insert(slots: Slots, rows: Slots, places_P: Array) -> Slots:
    """A row whose place is past the last is dropped."""
    return jax.tree.map(lambda all_B, a_P: all_B.at[places_P].set(a_P, mode="drop"), slots, rows)


@functools.partial(jax.jit, donate_argnums=2, compiler_options=_NO_JOINING)
def step(model: Model, task: Task, slots: Slots, orders: Orders) -> tuple[Slots, Array]:
    """And `[B, MOST_STEPS]`: each row's new tokens, and then -1. Its very last is not fed back."""
    keys_B, first_B = row_keys(orders.seeds_Bx4[:, :3]), orders.left_B > 0

    def once(carry: Any) -> Any:
        i, alive_B, slots, new_BxS = carry
        own_B = jax.vmap(jax.random.fold_in)(keys_B, orders.seeds_Bx4[:, 3] + i.astype(jnp.uint32))
        tokens_B = orders.sampler(own_B, slots.logits_BxV)
        if slots.trail:
            drawn_B = orders.sampler.log_probs(slots.logits_BxV, tokens_B)
            noted_BxC = _noted(slots.trail.log_probs_BxC, slots.lengths_B - 1, drawn_B, alive_B)
            slots = slots._replace(trail=slots.trail._replace(log_probs_BxC=noted_BxC))
        new_BxS = new_BxS.at[:, i].set(jnp.where(alive_B, tokens_B, -1))
        alive_B &= (tokens_B[:, None] != orders.stop_ids).all(-1) & (i + 1 < orders.left_B)
        return i + 1, alive_B, _advance(model, task, slots, tokens_B, alive_B), new_BxS

    def goes_on(carry: Any) -> Array:
        i, alive_B, *_ = carry
        return (i < orders.steps) & alive_B.any() & ~(orders.pauses & (alive_B != first_B).any())

    start = jnp.int32(0), first_B, slots, jnp.full((len(first_B), MOST_STEPS), -1, jnp.int32)
    return jax.lax.while_loop(goes_on, once, start)[2:]


@functools.partial(
    jax.jit,
    static_argnames=("size", "length_penalty", "end_id", "max_length"),
    compiler_options=_NO_JOINING,
)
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
    batch |= {"task": task, "inputs": slots.inputs}
    x_Bx1xD, state, routes = _call(model, batch, slots.state, bool(trail := slots.trail))
    if trail:
        routes = {
            layer: _noted(ids_BxCxK, slots.lengths_B, routes[layer][:, 0], alive_B)
            for layer, ids_BxCxK in trail.routes.items()
        }
        trail = trail._replace(routes=routes)
    logits_BxV = model.logits(x_Bx1xD, task)[:, 0]
    return Slots(logits_BxV, state, slots.lengths_B + alive_B, slots.inputs, trail)


def _call(model: Model, batch: Batch, state: Any, records: bool) -> tuple[Array, Any, Any]:
    model = model.with_options(trace="choices") if records else model
    x_BxLxD, state, stats = model(batch, state)
    return x_BxLxD, state, choices_in(stats, x_BxLxD.shape[:2])


def _noted(all_BxC: Array, places_B: Array, values_B: Array, alive_B: Array) -> Array:
    places_B = jnp.where(alive_B, places_B, all_BxC.shape[1])
    return all_BxC.at[jnp.arange(len(places_B)), places_B].set(values_B, mode="drop")
