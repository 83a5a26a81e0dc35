"""The all-to-alls that take tokens to their experts, as `choose` sees them."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import AbstractMesh, PartitionSpec

from moe_transformer.core import sharding
from moe_transformer.kernels.autotuning import Benchmark
from moe_transformer.kernels.choice import Spec
from moe_transformer.kernels.moe.all_to_all import Peers, expert_parallel


@dataclasses.dataclass(frozen=True)
class ExchangeSpec(Spec):
    operation = "exchange"
    remedy = "Set moe.exchange=padded."
    surest = "moe.exchange=padded"

    x_BxLxD: jax.ShapeDtypeStruct
    tokens: PartitionSpec
    """How `x` is sharded."""
    k: int
    peers: Peers
    mesh: AbstractMesh
    exchange: str

    def candidates(self, device: sharding.Device) -> list[str]:
        return ["ragged", "padded"] if self.exchange == "auto" else [self.exchange]

    def fields(self) -> dict[str, Any]:
        return {
            "x": f"{self.x_BxLxD.dtype}{list(self.x_BxLxD.shape)}",
            "k": self.k,
            "experts_each": self.peers.experts_each,
            "slack": self.peers.slack,
            "mesh": sharding.mesh_text(self.mesh.shape),
        }

    def needs_measuring(self, name: str, device: sharding.Device) -> bool:
        """GPUs need peer access or symmetric memory, and v5e slices above 16 chips refuse it."""
        is_refused = device.kind in ("TPU v5 lite", "TPU v5e") and self.mesh.size > 16
        return name == "ragged" and (device.platform == "gpu" or is_refused)

    def benchmark(self, names: Sequence[str]) -> Benchmark:
        """Expert e multiplies by e + 1, so a token that goes astray shows."""
        peers, tokens, k = self.peers, self.tokens, self.k
        shape, dtype = self.x_BxLxD.shape, self.x_BxLxD.dtype
        experts = peers.experts_each * sharding.shards("experts", self.mesh)

        def inputs(key: Array) -> tuple[Any, ...]:
            keys, choices = jax.random.split(key, 3), (*shape[:2], k)
            x, gates = (
                jax.random.normal(keys[0], shape, dtype),
                jax.random.uniform(keys[1], choices),
            )
            arrays = x, jax.random.randint(keys[2], choices, 0, experts), gates
            return jax.lax.with_sharding_constraint(arrays, tokens)

        def scaled(x: Array, ids: Array, gates: Array, first: Any = 0) -> Array:
            factors = jnp.where(ids < 0, 0, gates * (first + ids + 1) / experts)
            return (x * factors.sum(-1, keepdims=True)).astype(x.dtype)

        def exchanged(ragged: bool, x: Array, ids: Array, gates: Array) -> Array:
            first = jnp.float32(jax.lax.axis_index(peers.axes) * peers.experts_each)
            flat = (a.reshape(-1, a.shape[-1]) for a in (x, ids, gates))
            y, _ = expert_parallel(scaled, peers._replace(ragged=ragged), *flat, first)  # type: ignore
            return y.reshape(x.shape)

        specs: Any = {"in_specs": tokens, "out_specs": tokens, "check_vma": False}
        runs: Any = {
            name: jax.shard_map(functools.partial(exchanged, name == "ragged"), **specs)
            for name in names
        }
        return Benchmark(runs, scaled, inputs, on_mesh=True)
