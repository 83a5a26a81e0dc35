"""The exchange on 8 simulated devices, with the offsets that an accelerator would be given."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec

from moe_transformer.core.sharding import make_mesh
from moe_transformer.kernels import expert_ffn
from moe_transformer.kernels.moe.all_to_all import (
    Peers,
    _from_labels,
    _to_labels,
    emulated_all_to_all,
    expert_parallel,
)
from tests.kernels.oracle import random_arrays

T, K, E = 48, 2, 8


def on_mesh(f, in_specs, out_specs, text):
    return jax.shard_map(
        f, mesh=make_mesh(text), in_specs=in_specs, out_specs=out_specs, check_vma=False
    )


def test_the_emulation_follows_the_documented_semantics():
    rng, peers = np.random.default_rng(0), 4
    cut = PartitionSpec("expert")
    run = jax.jit(on_mesh(partial(emulated_all_to_all, axis_name="expert"), cut, cut, "expert=4"))
    for _ in range(10):
        operand, output = rng.random((peers, 9, 2), np.float32), -np.ones((peers, 16, 2), "f4")
        sizes, sources = rng.integers(4, size=(peers, peers)), rng.integers(6, size=(peers, peers))
        targets = 4 * rng.permuted(np.indices((peers, peers))[0], axis=0)
        arguments = operand, output, sources, sizes, targets, sizes.T
        got = run(*(np.concatenate(a) for a in arguments))
        for i, j in np.ndindex(peers, peers):
            rows = np.arange(sizes[i, j])
            output[j, targets[i, j] + rows] = operand[i, sources[i, j] + rows]
        np.testing.assert_array_equal(got, np.concatenate(output))


def routings():
    rng = np.random.default_rng(0)
    yield from (rng.integers(-1, E, (T, K)) for _ in range(5))
    yield np.full((T, K), -1)
    yield np.tile([6, 7], (T, 1))  # All on one device.
    yield np.where(np.arange(T)[:, None] < T // 2, [0, 1], rng.integers(E, size=(T, K)))


@pytest.mark.parametrize(("slack", "ragged"), [(1.0, True), (1.3, True), (1.3, False)])
def test_no_load_loses_a_token_or_a_gradient(slack, ragged):
    """At 1.3 the buffer does not divide a queue. The two data groups need different rounds."""
    a = random_arrays(T, K, E, 6, (5,), True, 0)
    inputs = a.pop("x"), a.pop("gates"), a
    buffers = []

    def kernel(x, ids, gates, weights):
        buffers.append(len(x))
        return expert_ffn(x, ids, gates, **weights, backend="reference")

    def both_passes(ffn, ids):
        y, vjp = jax.vjp(lambda x, gates, w: ffn(x, ids, gates, w), *inputs)
        return y, ffn(inputs[0], ids, *inputs[1:]), vjp(jnp.cos(y))

    tokens = PartitionSpec(("data", "expert"))

    def spread(*arrays):
        return expert_parallel(kernel, Peers(("expert",), E // 4, slack, ragged), *arrays)[0]

    spread = on_mesh(spread, (tokens,) * 3 + (PartitionSpec("expert"),), tokens, "data=2,expert=4")
    ours, right = (jax.jit(partial(both_passes, f)) for f in (spread, kernel))
    for ids in routings():
        check = partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-5)
        jax.tree.map(check, ours(ids), right(ids))
    assert set(buffers) == {T, 4 * np.ceil(slack * T * K / 8 / 4)}


def test_labels_in_bfloat16_keep_any_id_and_16_bits_of_a_gate():
    ids, gates = np.int32([0, 255, 256, 70_000]), np.float32([1 / 3, -1e-9, 0, 77.77])
    found_ids, found_gates = _from_labels(_to_labels(ids, gates, jnp.bfloat16))
    np.testing.assert_array_equal(found_ids[:, 0], ids)
    np.testing.assert_allclose(found_gates[:, 0], gates, rtol=2**-16)
