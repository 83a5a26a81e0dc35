"""Benchmarks of what a step uses and never chooses: a CPU's small kernels, and the collectives."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import Mesh, PartitionSpec

from moe_transformer.core.packed import round_inputs
from moe_transformer.core.sharding import MESH_AXES, mesh_text
from moe_transformer.core.weights import FORMATS, PACKED, Weight
from moe_transformer.kernels import expert_ffn, rows
from moe_transformer.kernels.autotuning import Benchmark
from moe_transformer.kernels.linear import project

_ROWS, _COLUMNS = 2048, 512
_COLLECTIVE_FLOATS = 2**22  # On each device.


def native_benchmarks() -> dict[str, Benchmark]:
    def rms_norm(x: Array, scale: Array) -> Array:
        return x / jnp.sqrt((x**2).mean(-1, keepdims=True) + 1e-6) * scale

    def rope(x: Array, angles: Array) -> Array:
        turned = (
            lax.complex(*jnp.split(x, 2, -1)) * jnp.exp(1j * lax.stop_gradient(angles))[:, :, None]
        )
        return jnp.concatenate([turned.real, turned.imag], -1)

    x, heads = (_ROWS, _COLUMNS), (8, _ROWS // 8, 8, _COLUMNS // 8)
    table: dict[str, Any] = {
        "linear": (project, jnp.matmul, x, (_COLUMNS, _COLUMNS)),
        "linear of one row": (project, jnp.matmul, (1, _COLUMNS), (_COLUMNS, _COLUMNS)),
        "experts with adapters": (
            functools.partial(_adapted_experts, "native"),
            functools.partial(_adapted_experts, "cpu"),
            (_ROWS // 8, 64),
            (4, 64, 64),
            (4, 64, 8),
            (4, 8, 64),
        ),
        "rms_norm": (functools.partial(rows.rms_norm, epsilon=1e-6), rms_norm, x, x[1:]),
        "rope": (rows.rope, rope, heads, (*heads[:2], heads[3] // 2)),
        "softmax": (rows.softmax, jax.nn.softmax, x),
        "logsumexp": (rows.logsumexp, functools.partial(jax.nn.logsumexp, axis=-1), x),
        "top_k": (lambda z: rows.top_k(z, 8)[0], lambda z: lax.top_k(z, 8)[0], (_ROWS, 64)),
    }
    floats = {
        f"{name}: float32 {list(shapes[0])}": Benchmark(
            {"native": kernel, "plain JAX": plain}, plain, functools.partial(_normal, shapes)
        )
        for name, (kernel, plain, *shapes) in table.items()
    }
    packed = {
        f"linear: {name} {[count, _COLUMNS]}": _packed_linear(name, count)
        for name in PACKED.values()
        for count in (1, _ROWS)
    }
    return floats | packed


def _packed_linear(name: str, count: int) -> Benchmark:
    def inputs(key: Array) -> tuple[Array, Array]:
        x, w = _normal([(count, _COLUMNS), (_COLUMNS, _COLUMNS)], key)
        return x, FORMATS[name].pack(w)

    def native(x: Array, stored: Array) -> Array:
        return project(x, Weight(stored, format=name))

    def plain(x: Array, stored: Array) -> Array:
        return round_inputs(x) @ FORMATS[name].unpack(stored)

    return Benchmark({"native": native, "plain JAX": plain}, plain, inputs)


def _adapted_experts(backend: str, x_TxD: Array, w_ExDxD: Array, a: Array, b: Array) -> Array:
    weight, ids_Tx1 = Weight(w_ExDxD, (a, b)), jnp.arange(len(x_TxD))[:, None] % len(w_ExDxD)
    matrix = weight if backend == "native" else weight.merged()
    return expert_ffn(x_TxD, ids_Tx1, jnp.ones(ids_Tx1.shape), matrix, matrix, backend=backend)


def collective_benchmarks(mesh: Mesh) -> dict[str, Benchmark]:
    """Over all devices. Each starts with a block [P, C], and its result is known without them."""
    count, each = mesh.size, PartitionSpec(MESH_AXES)
    shape = count, count, _COLLECTIVE_FLOATS // count

    def inputs(key: Array) -> tuple[Array]:
        return (lax.with_sharding_constraint(_values(shape), each),)

    table: dict[str, tuple[Callable[[Array], Array], Callable[[Array], Array]]] = {
        "all-reduce": (
            lambda a: lax.psum(a, MESH_AXES),
            lambda a: jnp.broadcast_to(a.sum(0), shape),
        ),
        "reduce-scatter": (
            lambda a: lax.psum_scatter(a[0], MESH_AXES, tiled=True),
            lambda a: a.sum(0),
        ),
        "all-gather": (
            lambda a: lax.all_gather(a[0, 0], MESH_AXES)[None],
            lambda a: jnp.broadcast_to(a[:, 0], shape),
        ),
    }
    return {
        f"{name}: {4 * _COLLECTIVE_FLOATS >> 20} MiB each, on {mesh_text(mesh.shape)}": Benchmark(
            {name: jax.shard_map(run, in_specs=each, out_specs=each, check_vma=False)},
            lambda _, right=right: right(_values(shape)),  # type: ignore[misc]
            inputs,
            on_mesh=True,
            is_differentiated=False,
        )
        for name, (run, right) in table.items()
    }


def _values(shape: tuple[int, ...]) -> Array:
    """A formula, so that any device can make any part."""
    return jnp.sin(sum((axis + 1.0) * i for axis, i in enumerate(jnp.indices(shape, sparse=True))))


def _normal(shapes: list[tuple[int, ...]], key: Array) -> tuple[Array, ...]:
    return tuple(map(jax.random.normal, jax.random.split(key, len(shapes)), shapes))
