"""The device mesh, and the one table from logical axes to mesh axes."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.sharding import AbstractMesh, AxisType, Mesh, PartitionSpec

from moe_transformer.config import parse_assignments
from moe_transformer.errors import UserError, suggest

__all__ = ["constrain", "make_mesh"]

MESH_AXES = ("data", "fsdp", "expert", "tensor", "context")
RULES: dict[str | None, tuple[str, ...]] = {
    None: (),
    # Activations
    "batch": ("data", "fsdp", "expert"),
    "length": ("context",),
    # Weights, and the activations that they produce
    "width": ("fsdp",),
    "experts": ("expert",),
    "heads": ("tensor",),
    "hidden": ("tensor",),
    "vocab": ("tensor",),
}

Axes = Sequence[str | None]


def make_mesh(text: str | None = None) -> Mesh:
    """The mesh for `data=2,expert=4`, where an omitted axis is 1. By default all is `data`."""
    devices = jax.devices()
    sizes = dict.fromkeys(MESH_AXES, 1)
    for axis, size in parse_assignments((text or f"data={len(devices)}").split(",")).items():
        if axis not in sizes:
            raise UserError(f"--mesh has no axis {axis}. {suggest(axis, MESH_AXES)}")
        if not (size.isdecimal() and len(size) < 10 and int(size) > 0):
            raise UserError(f"--mesh {axis}={size}: a size is a whole number from 1.")
        sizes[axis] = int(size)
    needed = math.prod(sizes.values())
    if needed > len(devices):
        raise UserError(
            f"--mesh {text} needs {needed} devices, and JAX sees {len(devices)}. "
            f"Use --mesh data={len(devices)}, or simulate them with JAX_NUM_CPU_DEVICES={needed}."
        )
    auto = (AxisType.Auto,) * len(MESH_AXES)
    return jax.make_mesh(tuple(sizes.values()), MESH_AXES, auto, devices=devices[:needed])


def shards(axis: str | None, mesh: Mesh | AbstractMesh) -> int:
    """Into how many pieces the mesh cuts a logical axis."""
    return math.prod(mesh.shape.get(name, 1) for name in RULES[axis])


def require_divisible(what: str, size: int, axis: str | None, mesh: Mesh) -> None:
    if size % (pieces := shards(axis, mesh)):
        cut = ",".join(f"{name}={mesh.shape[name]}" for name in RULES[axis] if mesh.shape[name] > 1)
        raise UserError(
            f"{what} does not divide over --mesh {cut}. "
            f"Use a multiple of {pieces}, or cut it in {math.gcd(size, pieces)}."
        )


def spec(axes: Axes, shape: Sequence[int], mesh: Mesh | AbstractMesh) -> PartitionSpec:
    """An axis that does not divide, such as the length 1 of a decoding step, is left whole."""
    return PartitionSpec(
        *(
            RULES[axis] if (pieces := shards(axis, mesh)) > 1 and size % pieces == 0 else None
            for axis, size in zip(axes, shape, strict=True)
        )
    )


def constrain(x: jax.Array, *axes: str | None) -> jax.Array:
    """Lays `x` out by its logical axes on the current mesh, if there is one."""
    mesh = jax.sharding.get_abstract_mesh()
    return x if mesh.size <= 1 else jax.lax.with_sharding_constraint(x, spec(axes, x.shape, mesh))


def per_shard(f: Callable[..., Any], axes: Axes, *arrays: Any) -> Any:
    """`f(*arrays)` on each device's share. Its inputs and outputs all start with these axes."""
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.size <= 1:
        return f(*arrays)
    cut = spec(axes, jax.tree.leaves(arrays)[0].shape[: len(axes)], mesh)
    return jax.shard_map(f, in_specs=cut, out_specs=cut, check_vma=False)(*arrays)
