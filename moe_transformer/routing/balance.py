"""Load balancing losses on one layer's routing. Each sees all the micro-batch's real tokens."""

import dataclasses

import jax.numpy as jnp
from jax import Array

from moe_transformer.core.context import Context
from moe_transformer.core.registry import register
from moe_transformer.kernels import rows
from moe_transformer.routing.documents import document_sum
from moe_transformer.routing.router import Routing


@register.balance_loss
def balance(routing: Routing, context: Context) -> Array:
    """E · Σ (share of choices) · (mean probability), 1 when even (Fedus et al., 2021)."""
    return _balance(routing.counts(context.valid), routing, context)


@register.balance_loss
def global_balance(routing: Routing, context: Context) -> Array:
    """`balance` with the shares of the whole step, over its micro-batches (Qiu et al., 2025)."""
    if routing.step_counts is None:
        return balance(routing, context)
    return _balance(routing.step_counts, routing, context)


@register.balance_loss
def sequence_balance(routing: Routing, context: Context) -> Array:
    """`balance` within each document, which counts by its length (DeepSeek, 2024)."""
    counts_BxLxE = document_sum(routing.chosen(context.valid).sum(2, dtype=jnp.int32), context)
    shares_BxLxE = counts_BxLxE / jnp.maximum(counts_BxLxE.sum(-1, keepdims=True), 1)
    products_BxL = (shares_BxLxE * routing.probabilities).sum(-1)
    return shares_BxLxE.shape[-1] * token_mean(products_BxL, context)


@register.balance_loss
def first_choice(routing: Routing, context: Context) -> Array:
    """`sequence_balance` of each token's first expert alone (Lepikhin et al., 2020)."""
    first = dataclasses.replace(routing, expert_ids=routing.expert_ids[..., :1])
    return sequence_balance(first, context)


@register.balance_loss
def z(routing: Routing, context: Context) -> Array:
    """The mean squared log-partition, which keeps logits small (Zoph et al., 2022)."""
    return token_mean(rows.logsumexp(routing.logits) ** 2, context)


@register.balance_loss
def importance(routing: Routing, context: Context) -> Array:
    """How unevenly the experts' summed gates fall (Shazeer et al., 2017)."""
    gates_BxLxKxE = jnp.where(routing.chosen(context.valid), routing.gates[..., None], 0)
    return _squared_variation(gates_BxLxKxE.sum((0, 1, 2)))


@register.balance_loss
def load(routing: Routing, context: Context) -> Array:
    """How unevenly tokens fall. It has a gradient only if the router estimates `load`."""
    if routing.load is None:
        return _squared_variation(routing.counts(context.valid).astype(jnp.float32))
    return _squared_variation(routing.load.sum((0, 1), where=context.valid[..., None]))


def token_mean(x: Array, context: Context) -> Array:
    """The mean of `[B, L, ...]` over real tokens, and 0 if there are none."""
    valid = jnp.expand_dims(context.valid, range(2, x.ndim))
    return x.sum((0, 1), where=valid) / jnp.maximum(valid.sum(), 1)


def _balance(counts_E: Array, routing: Routing, context: Context) -> Array:
    shares_E = counts_E / jnp.maximum(counts_E.sum(), 1)
    return len(counts_E) * jnp.sum(shares_E * token_mean(routing.probabilities, context))


def _squared_variation(x_E: Array) -> Array:
    return x_E.var() / (x_E.mean() ** 2 + 1e-10)
