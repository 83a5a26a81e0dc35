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

from moe_transformer.kernels.moe.layout import count_down_columns, pad_to

_LABELS = 8  # Columns, of which five are used. Rows stay a multiple of 16 bytes.

Kernel = Callable[[Array, Array, Array, Any], Array]
"""(x_TxD, ids_TxK, gates_TxK, weights) -> y_TxD, for the experts of one device."""


class Peers(NamedTuple):
    axes: tuple[str, ...]
    experts_each: int
    slack: float
    """A receiver's buffer over the assignments that it gets if the load is even."""
    ragged: bool = True
    chunks: int = 1
    """Of a device's tokens. One travels while the experts work on another."""


def expert_parallel(
    kernel: Kernel,
    peers: Peers,
    x_TxD: Array,
    ids_TxK: Array,
    gates_TxK: Array,
    weights: Any,
    held: Any = None,
) -> tuple[Array, Any]:
    """`kernel` over all the peers' experts. It drops nothing, however uneven the load.

    It also returns `held`, which it takes when the first rows have arrived, and gives back as the
    last ones return. What makes that array and what reads it thus run under those two exchanges.
    """
    chunks = min(peers.chunks, len(x_TxD))
    parts = zip(*(jnp.array_split(a, chunks) for a in (x_TxD, ids_TxK, gates_TxK)), strict=True)
    outboxes, places, counts = zip(*(_sorted(peers, *part) for part in parts), strict=True)
    counts_CxPxP = lax.all_gather(jnp.stack(counts), peers.axes, axis=1)
    count, n = lax.axis_size(peers.axes), len(outboxes[0])
    each = min(math.ceil(peers.slack * n / count), n)
    most = counts_CxPxP.sum(1).max() if peers.ragged else counts_CxPxP.max()
    needed = -(-most // (count * each if peers.ragged else each))
    # Every device of the mesh loops equally often, so that all run the same collectives.
    rounds = lax.pmax(needed, jax.sharding.get_abstract_mesh().manual_axes)
    one_round = partial(_round, kernel, peers, each)
    results, held = _rounds(one_round, rounds, counts_CxPxP, (outboxes, weights), held)

    def unsorted(y_NxD: Array, places_N: Array) -> Array:
        y_NxD = y_NxD.at[places_N].get(mode="fill", fill_value=0, unique_indices=True)
        return y_NxD.reshape(-1, ids_TxK.shape[1], y_NxD.shape[1]).sum(1, dtype=jnp.float32)

    return jnp.concatenate([*map(unsorted, results, places)]).astype(x_TxD.dtype), held


def _sorted(peers: Peers, x_TxD: Array, ids_TxK: Array, gates_TxK: Array) -> tuple[Array, ...]:
    """The assignments' rows in their peers' order, each one's place, and each peer's count."""
    n, (peer_N, local_N) = ids_TxK.size, jnp.divmod(ids_TxK.ravel(), peers.experts_each)
    bound_NxP = peer_N[:, None] == jnp.arange(lax.axis_size(peers.axes))
    ranks_NxP, counts_P = count_down_columns(bound_NxP)
    places_N = (bound_NxP * (counts_P.cumsum() - counts_P + ranks_NxP)).sum(1)
    places_N = jnp.where(bound_NxP.any(1), places_N, n + jnp.arange(n))
    order_N = jnp.zeros(n, int).at[places_N].set(jnp.arange(n), mode="drop", unique_indices=True)
    labels_NxL = _to_labels(local_N, gates_TxK.ravel(), x_TxD.dtype)
    return jnp.hstack([x_TxD[order_N // ids_TxK.shape[1]], labels_NxL[order_N]]), places_N, counts_P


def _to_labels(ids_N: Array, gates_N: Array, dtype: Any) -> Array:
    """Further columns of the rows, so that one collective takes all. A gate keeps 16 bits.

    Ids count from 1, so that an empty row of a buffer names no expert.
    """
    gates_N = gates_N.astype(jnp.float32)
    rest_N = lax.stop_gradient(gates_N - lax.reduce_precision(gates_N, 8, 7))
    digits = [(ids_N + 1) >> shift & 255 for shift in (0, 8, 16)]
    labels_NxL = jnp.stack([gates_N - rest_N, rest_N, *digits], 1).astype(dtype)
    return pad_to(labels_NxL, None, _LABELS)


def _from_labels(labels_RxL: Array) -> tuple[Array, Array]:
    coarse, rest, *digits = jnp.split(labels_RxL[:, :5].astype(jnp.float32), 5, 1)
    ids_Rx1 = sum(digit.astype(int) << 8 * place for place, digit in enumerate(digits))
    return ids_Rx1 - 1, coarse + rest  # type: ignore[return-value]


def _round(
    kernel: Kernel,
    peers: Peers,
    each: int,
    index: Any,
    counts_CxPxP: Array,
    inputs: Any,
    held: Any = None,
) -> tuple[list[Array], Any]:
    """For each chunk, the results of the rows that this round delivers, and zeros."""
    outboxes, weights = inputs
    there, back = zip(*(_moves(peers, each, index, counts) for counts in counts_CxPxP), strict=True)

    def work(inbox_RxW: Array) -> Array:
        return kernel(inbox_RxW[:, :-_LABELS], *_from_labels(inbox_RxW[:, -_LABELS:]), weights)

    # Chunk c leaves in turn c, is worked on in the next, and then returns. Without the barrier,
    # the scheduler would send them all before any work.
    jobs = [(there[c], work, partial(back[c], len(a))) for c, a in enumerate(outboxes)]
    arrays = list(outboxes)
    for turn in range(len(arrays) + 2):
        for chunk in range(max(turn - 2, 0), min(turn + 1, len(arrays))):
            arrays[chunk] = jobs[chunk][turn - chunk](arrays[chunk])
        if turn <= len(arrays):
            arrays, held = lax.optimization_barrier((arrays, held))
    return arrays, held


def _moves(peers: Peers, each: int, index: Any, counts_PxP: Array) -> tuple[Any, Any]:
    """How a round's rows go to their experts, and back. [P, P] is [sender, receiver]."""
    axes, me, rows = peers.axes, lax.axis_index(peers.axes), len(counts_PxP) * each
    if peers.ragged:
        device: Any = jax.sharding.get_abstract_mesh().abstract_device
        is_cpu = device.device_kind == "cpu"
        all_to_all: Any = emulated_all_to_all if is_cpu else lax.ragged_all_to_all
        queued_PxP, capacity = counts_PxP.cumsum(0) - counts_PxP - index * rows, rows
        at_receiver_PxP = jnp.clip(queued_PxP, 0, rows)
    else:
        queued_PxP, capacity = jnp.full_like(counts_PxP, -index * each), each
        at_receiver_PxP = each * jnp.indices(counts_PxP.shape)[0]
    done_PxP = jnp.clip(-queued_PxP, 0, counts_PxP)
    sizes_PxP = jnp.clip(capacity - queued_PxP, 0, counts_PxP) - done_PxP
    at_sender_PxP = counts_PxP.cumsum(1) - counts_PxP + done_PxP

    def move(source: Array, sizes: Array, target: Array, length: int, a: Array) -> Array:
        zeros = jnp.zeros((length, a.shape[1]), a.dtype)
        if not peers.ragged:
            return _padded_all_to_all(each, a, zeros, source[me], target[:, me], sizes[:, me], axes)
        offsets_and_sizes = source[me], sizes[me], target[me], sizes[:, me]
        return all_to_all(a, zeros, *offsets_and_sizes, axis_name=axes)

    there = partial(move, at_sender_PxP, sizes_PxP, at_receiver_PxP, rows)
    return there, partial(move, at_receiver_PxP.T, sizes_PxP.T, at_sender_PxP.T)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _rounds(one_round: Any, count: Array, counts: Array, inputs: Any, held: Any) -> Any:
    zeros = [jnp.zeros_like(outbox_NxW[:, :-_LABELS]) for outbox_NxW in inputs[0]]
    return _add_up(0, count, lambda i: one_round(i, counts, inputs)[0], zeros), held


def _rounds_and_save(one_round: Any, count: Array, counts: Array, inputs: Any, held: Any) -> Any:
    """Only the first round saves its activations. Those of an overflow are computed again."""
    (first, held), pull_back = jax.vjp(partial(one_round, 0, counts), inputs, held)
    results = _add_up(1, count, lambda i: one_round(i, counts, inputs)[0], first)
    return (results, held), (count, counts, inputs, pull_back)


def _rounds_back(one_round: Any, saved: Any, cotangents: Any) -> tuple[Any, ...]:
    count, counts, inputs, pull_back = saved

    def of_floats(grads: Any) -> Any:
        """Packed weights have none."""
        return jax.tree.map(lambda a: None if a.dtype == jax.float0 else a, grads)

    def of_round(i: Array) -> Any:
        _, pull_back = jax.vjp(partial(one_round, i, counts), inputs)
        return of_floats(pull_back((cotangents[0], None))[0])

    d_inputs, d_held = of_floats(pull_back(cotangents))
    return None, None, _add_up(1, count, of_round, d_inputs), d_held


def _add_up(start: int, stop: Array, term: Callable[[Array], Any], total: Any) -> Any:
    return lax.fori_loop(start, stop, lambda i, sums: jax.tree.map(jnp.add, sums, term(i)), total)


_rounds.defvjp(_rounds_and_save, _rounds_back)


def _padded_all_to_all(
    most: int,
    operand: Array,
    output: Array,
    sources_P: Array,
    targets_P: Array,
    sizes_P: Array,
    axes: Any,
) -> Array:
    """Sends each peer `most` rows. Of each peer's, `sizes_P` go to `targets_P` in `output`."""
    steps_R = jnp.arange(most)
    sent = operand.at[sources_P[:, None] + steps_R].get(mode="clip")
    received = lax.all_to_all(sent, axes, 0, 0, tiled=True)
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
