"""The all-to-all of expert parallelism: assignments go to their experts' devices, and back.

It runs inside `shard_map`, among P peers. What all of them send to one peer is a queue, ordered by
sender. A round delivers as much of each queue as the receiver's buffer holds. Without a ragged
all-to-all, each sender has an equal part of that buffer instead, and sends it padded.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from moe_transformer.kernels.moe.layout import count_down_columns

Kernel = Callable[[Array, Array, Array, Any], Array]
"""(x_TxD, ids_TxK, gates_TxK, weights) -> y_TxD, for the experts of one device."""


class Peers(NamedTuple):
    axes: tuple[str, ...]
    experts_each: int
    slack: float
    """A receiver's buffer over the assignments that it gets if the load is even."""
    ragged: bool = True


def expert_parallel(
    kernel: Kernel, peers: Peers, x_TxD: Array, ids_TxK: Array, gates_TxK: Array, weights: Any
) -> Array:
    """`kernel` over all the peers' experts. It drops nothing, however uneven the load."""
    count, n = lax.axis_size(peers.axes), ids_TxK.size
    peer_N, local_N = jnp.divmod(ids_TxK.ravel(), peers.experts_each)
    bound_NxP = peer_N[:, None] == jnp.arange(count)
    ranks_NxP, counts_P = count_down_columns(bound_NxP)
    places_N = (bound_NxP * (counts_P.cumsum() - counts_P + ranks_NxP)).sum(1)
    places_N = jnp.where(bound_NxP.any(1), places_N, n + jnp.arange(n))
    order_N = jnp.zeros(n, int).at[places_N].set(jnp.arange(n), mode="drop", unique_indices=True)
    # Ids travel beside the gates, and from 1, so that an empty row of a buffer names no expert.
    labels_Nx2 = jnp.stack([gates_TxK.ravel(), local_N + 1], 1).astype(jnp.float32)
    outbox = x_TxD[order_N // ids_TxK.shape[1]], labels_Nx2[order_N]

    counts_PxP = lax.all_gather(counts_P, peers.axes)
    each = min(math.ceil(peers.slack * n / count), n)
    needed = -(-counts_PxP.sum(0) // (count * each)) if peers.ragged else -(-counts_PxP // each)
    # Every device of the mesh loops equally often, so that all run the same collectives.
    rounds = lax.pmax(needed.max(), jax.sharding.get_abstract_mesh().manual_axes)
    y_NxD = _rounds(partial(_round, kernel, peers, each), rounds, counts_PxP, (outbox, weights))
    y_NxD = y_NxD.at[places_N].get(mode="fill", fill_value=0, unique_indices=True)
    return y_NxD.reshape(*ids_TxK.shape, -1).sum(1, dtype=jnp.float32).astype(x_TxD.dtype)


def _round(
    kernel: Kernel, peers: Peers, each: int, index: Any, counts_PxP: Array, inputs: Any
) -> Array:
    """The results of the rows that this round delivers, and zeros. [P, P] is [sender, receiver]."""
    (x_NxD, labels_Nx2), weights = inputs
    axes, me, rows = peers.axes, lax.axis_index(peers.axes), len(counts_PxP) * each
    all_to_all: Any
    if peers.ragged:
        device: Any = jax.sharding.get_abstract_mesh().abstract_device
        all_to_all = emulated_all_to_all if device.device_kind == "cpu" else lax.ragged_all_to_all
        queued_PxP, capacity = counts_PxP.cumsum(0) - counts_PxP - index * rows, rows
        at_receiver_PxP = jnp.clip(queued_PxP, 0, rows)
    else:
        all_to_all = partial(_padded_all_to_all, each)
        queued_PxP, capacity = jnp.full_like(counts_PxP, -index * each), each
        at_receiver_PxP = each * jnp.indices(counts_PxP.shape)[0]
    done_PxP = jnp.clip(-queued_PxP, 0, counts_PxP)
    sizes_PxP = jnp.clip(capacity - queued_PxP, 0, counts_PxP) - done_PxP
    at_sender_PxP = counts_PxP.cumsum(1) - counts_PxP + done_PxP

    def move(a: Array, length: int, source: Array, sizes: Array, target: Array) -> Array:
        zeros = jnp.zeros((length, a.shape[1]), a.dtype)
        offsets_and_sizes = source[me], sizes[me], target[me], sizes[:, me]
        return all_to_all(a, zeros, *offsets_and_sizes, axis_name=axes)

    x_RxD, labels_Rx2 = (
        move(a, rows, at_sender_PxP, sizes_PxP, at_receiver_PxP) for a in (x_NxD, labels_Nx2)
    )
    y_RxD = kernel(x_RxD, labels_Rx2[:, 1:].astype(int) - 1, labels_Rx2[:, :1], weights)
    return move(y_RxD, len(x_NxD), at_receiver_PxP.T, sizes_PxP.T, at_sender_PxP.T)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _rounds(one_round: Callable[..., Array], count: Array, counts_PxP: Array, inputs: Any) -> Array:
    zeros_NxD = jnp.zeros_like(inputs[0][0])
    return lax.fori_loop(0, count, lambda i, y: y + one_round(i, counts_PxP, inputs), zeros_NxD)


def _rounds_and_save(one_round: Any, count: Array, counts_PxP: Array, inputs: Any) -> Any:
    """Only the first round saves its activations. Those of an overflow are computed again."""
    y_NxD, pull_back = jax.vjp(partial(one_round, 0, counts_PxP), inputs)
    y_NxD = lax.fori_loop(1, count, lambda i, y: y + one_round(i, counts_PxP, inputs), y_NxD)
    return y_NxD, (count, counts_PxP, inputs, pull_back)


def _rounds_back(one_round: Any, saved: Any, dy_NxD: Array) -> tuple[Any, ...]:
    count, counts_PxP, inputs, pull_back = saved

    def add(i: Array, grads: Any) -> Any:
        more = jax.vjp(partial(one_round, i, counts_PxP), inputs)[1](dy_NxD)
        return jax.tree.map(jnp.add, grads, more)

    return None, None, *lax.fori_loop(1, count, add, pull_back(dy_NxD))


_rounds.defvjp(_rounds_and_save, _rounds_back)


def _padded_all_to_all(
    most: int, operand: Array, output: Array, *ragged: Array, axis_name: Any
) -> Array:
    """`lax.ragged_all_to_all` for slices of at most `most` rows, each sent as that many."""
    (sources_P, _, targets_P, sizes_P), steps_R = ragged, jnp.arange(most)
    sent = operand.at[sources_P[:, None] + steps_R].get(mode="clip")
    received, targets_P = (
        lax.all_to_all(a, axis_name, 0, 0, tiled=True) for a in (sent, targets_P)
    )
    rows_PxR = jnp.where(steps_R < sizes_P[:, None], targets_P[:, None] + steps_R, len(output))
    return output.at[rows_PxR].add(received, mode="drop")


def emulated_all_to_all(
    operand: Array,
    output: Array,
    input_offsets: Array,
    send_sizes: Array,
    output_offsets: Array,
    recv_sizes: Array,
    *,
    axis_name: Any,
) -> Array:
    """`lax.ragged_all_to_all` with one slice for each peer, which XLA lacks on a CPU."""
    sources_P, sizes_P, targets_P = (
        lax.all_to_all(a, axis_name, 0, 0, tiled=True)
        for a in (input_offsets, send_sizes, output_offsets)
    )
    # Sizes on which the two sides disagree would hang an accelerator. Here they lose their rows.
    sizes_P = jnp.where(sizes_P == recv_sizes, sizes_P, 0)
    steps_RxP = jnp.arange(len(output))[:, None] - targets_P
    hits_RxP = (steps_RxP >= 0) & (steps_RxP < sizes_P)
    rows_R = (hits_RxP * (sources_P + steps_RxP)).sum(1)
    received = lax.all_gather(operand, axis_name)[hits_RxP.argmax(1), rows_R]
    return jnp.where(hits_RxP.any(1, keepdims=True), received, output)
