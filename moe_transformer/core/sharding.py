"""The device mesh, and the one table from logical axes to mesh axes."""

import collections
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental.mesh_utils import create_device_mesh, create_hybrid_device_mesh
from jax.sharding import AbstractDevice, AbstractMesh, AxisType, Mesh, PartitionSpec

from moe_transformer.core.config import parse_assignments
from moe_transformer.core.errors import UserError, suggest

__all__ = ["constrain", "make_mesh"]

MESH_AXES = ("stage", "data", "fsdp", "expert", "tensor", "context")
_AUTO = (AxisType.Auto,) * len(MESH_AXES)
HOST_MEMORY = "pinned_host"
_log = logging.getLogger(__name__)
RULES: dict[str | None, tuple[str, ...]] = {
    None: (),
    # Activations
    "batch": ("data", "fsdp", "expert"),
    "length": ("context",),
    # Weights, and the activations that they produce
    "layers": ("stage",),  # The first axis of a repeated layer's arrays
    "width": ("fsdp",),
    "experts": ("expert",),
    "heads": ("tensor",),
    "hidden": ("tensor",),
    "vocab": ("tensor",),
}
"""Where it divides, `spec` has the stages share "vocab" too, so that none repeats the logits."""

Axes = Sequence[str | None]


class Demand(NamedTuple):
    """A size that the mesh must shard evenly along a logical axis."""

    what: str
    size: int
    axis: str | None


def make_mesh(text: str | None = None, devices: Sequence[Any] = (), *, whole: bool = False) -> Mesh:
    """The mesh for `data=2,expert=4`, where an omitted axis is 1. By default all is `data`.

    It may leave devices idle, unless `whole`, or they are a cluster's.
    """
    own, devices = not devices, devices or jax.devices()
    whole = whole or (own and jax.process_count() > 1)
    sizes = mesh_sizes(text, len(devices), whole=whole, simulate=own and not whole)
    needed = math.prod(sizes.values())
    try:
        grid = _grid(sizes, devices[:needed])
    except AssertionError:
        raise UserError(
            f"--mesh {text} takes {needed} of {len(devices)} devices, and they do not form a "
            f"block of the slice. Use them all, as in --mesh data={len(devices)}."
        ) from None
    return Mesh(grid, MESH_AXES, _AUTO)


def abstract_mesh(sizes: Mapping[str, int], device: "Device") -> AbstractMesh:
    """Programs can be traced for it, with no compiler."""
    shape, kind = (
        [sizes.get(a, 1) for a in MESH_AXES],
        AbstractDevice(device.kind, 1, device.platform),
    )
    return AbstractMesh(tuple(shape), MESH_AXES, _AUTO, abstract_device=kind)


def mesh_sizes(
    text: str | None, devices: int, *, whole: bool = False, simulate: bool = False
) -> dict[str, int]:
    sizes = dict.fromkeys(MESH_AXES, 1)
    parts = (text or f"data={devices}").split(",")
    if len(given := parse_assignments(parts)) < len(parts):
        raise UserError(f"--mesh {text} names an axis twice.")
    for axis, size in given.items():
        if axis not in sizes:
            raise UserError(f"--mesh has no axis {axis}. {suggest(axis, MESH_AXES)}")
        if not (size.isdecimal() and len(size) < 10 and int(size) > 0):
            raise UserError(f"--mesh {axis}={size}: a size is a whole number from 1.")
        sizes[axis] = int(size)
    needed = math.prod(sizes.values())
    if needed > devices or (whole and needed < devices):
        rest = needed // sizes["data"]
        fit = {"data": devices} if devices % rest else sizes | {"data": devices // rest}
        raise UserError(
            f"--mesh {text} needs {needed} devices, and {'JAX sees' if simulate else 'there are'} "
            f"{devices}. "
            f"Use --mesh {mesh_text(fit)}"
            + (f", or simulate them with JAX_NUM_CPU_DEVICES={needed}." if simulate else ".")
        )
    return sizes


def across_islands(sizes: Mapping[str, int], islands: int) -> dict[str, int]:
    """The factor of each axis that lies on the slow links, between GPU hosts or TPU slices."""
    factors = {}
    for axis in ("stage", "data", "fsdp", "context", "expert", "tensor"):  # By their traffic.
        factors[axis] = math.gcd(sizes[axis], islands)
        islands //= factors[axis]
    return {axis: factors[axis] for axis in MESH_AXES}


def _grid(sizes: Mapping[str, int], devices: Sequence[Any]) -> Any:
    """JAX's `slice_index` numbers the TPU slices, or the sets of GPUs that NVLink or PCIe joins."""
    islands = collections.Counter(getattr(device, "slice_index", 0) for device in devices)
    split: Any = {"allow_split_physical_axes": True}  # 8 on a 4x4x4 torus takes half of a side.
    if len(islands) == 1 or len(set(islands.values())) > 1:
        return create_device_mesh(tuple(sizes.values()), devices, **split)
    slow = across_islands(sizes, len(islands))
    if crossing := [axis for axis in ("expert", "tensor") if slow[axis] > 1]:
        _log.warning(
            f"--mesh {crossing[0]}={sizes[crossing[0]]} crosses the slow links between "
            f"{len(islands)} hosts or slices. To avoid that, give data or fsdp that factor."
        )
    fast = [sizes[axis] // slow[axis] for axis in MESH_AXES]
    return create_hybrid_device_mesh(fast, list(slow.values()), devices, **split)


def shards(axis: str | None, mesh: Mesh | AbstractMesh) -> int:
    """Into how many shards the mesh splits a logical axis."""
    return math.prod(mesh.shape.get(name, 1) for name in RULES[axis])


def mesh_text(sizes: Mapping[str, int]) -> str:
    """As `--mesh` reads it."""
    return ",".join(f"{a}={sizes[a]}" for a in MESH_AXES if sizes.get(a, 1) > 1) or "data=1"


def fitting(sizes: Mapping[str, int], demands: Sequence[Demand]) -> dict[str, int]:
    """These sizes, each shrunk to a divisor until every demand is met."""
    sizes = dict.fromkeys(MESH_AXES, 1) | dict(sizes)
    for _, left, axis in demands:
        for name in reversed(RULES[axis]):
            sizes[name] = math.gcd(sizes[name], left)
            left //= sizes[name]
    return sizes


def require_fit(mesh: Mesh, demands: Sequence[Demand]) -> None:
    for what, size, axis in demands:
        if size % (pieces := shards(axis, mesh)):
            fit = fitting(mesh.shape, demands)
            for name in ("data", "tensor", "context"):  # They take the devices that were freed.
                spare = mesh.size // math.prod(fit.values())
                fit = fitting(fit | {name: fit[name] * spare}, demands)
            over = mesh_text({name: mesh.shape[name] for name in RULES[axis]})
            raise UserError(
                f"{what} does not divide over --mesh {over}. "
                f"Use a multiple of {pieces}"
                + (
                    f", or --mesh {mesh_text(fit)}."
                    if math.prod(fit.values()) == mesh.size
                    else "."
                )
            )


def spec(axes: Axes, shape: Sequence[int], mesh: Mesh | AbstractMesh) -> PartitionSpec:
    """An axis that does not divide, such as the length 1 of a decoding step, is replicated."""
    stages = shards("layers", mesh)
    has_free_stages = stages > 1 and "layers" not in axes and "stage" not in mesh.manual_axes

    def mesh_axes(axis: str | None, size: int) -> tuple[str, ...] | None:
        pieces = shards(axis, mesh)
        if axis == "vocab" and has_free_stages and size % (pieces * stages) == 0:
            return (*RULES[axis], "stage")
        return RULES[axis] if pieces > 1 and size % pieces == 0 else None

    return PartitionSpec(*(mesh_axes(*pair) for pair in zip(axes, shape, strict=True)))


def constrain(x: jax.Array, *axes: str | None) -> jax.Array:
    """Lays `x` out by its logical axes on the current mesh, if there is one."""
    mesh = jax.sharding.get_abstract_mesh()
    return x if mesh.size <= 1 else jax.lax.with_sharding_constraint(x, spec(axes, x.shape, mesh))


def in_memory_of(like: Any, x: jax.Array) -> jax.Array:
    """Under `jit`, moves `x` to the host's memory if `like` is there, and else to the device's."""
    space = jax.typeof(like).memory_space
    return x if jax.typeof(x).memory_space == space else jax.device_put(x, space)


def per_shard(
    f: Callable[..., Any], axes: Axes, *arrays: Any, replicated: Sequence[Any] = ()
) -> Any:
    """`f(*arrays, *replicated)` on each device's shard. `arrays` and outputs start with `axes`."""
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.size <= 1 or mesh.are_all_axes_manual:
        return f(*arrays, *replicated)
    own = spec(axes, jax.tree.leaves(arrays)[0].shape[: len(axes)], mesh)
    specs = (own,) * len(arrays) + (PartitionSpec(),) * len(replicated)
    return on_each_device(f, specs, own)(*arrays, *replicated)


def on_each_device(f: Callable[..., Any], in_specs: Any, out_specs: Any) -> Callable[..., Any]:
    """`shard_map` over the current mesh or, inside a pipeline, over the devices of one stage."""
    mesh = jax.sharding.get_abstract_mesh()
    axes = set(mesh.axis_names) - set(mesh.manual_axes)
    return jax.shard_map(
        f, in_specs=in_specs, out_specs=out_specs, axis_names=axes, check_vma=False
    )


def with_halos(a: jax.Array, axis: int, mesh_axes: Any, behind: int, ahead: int) -> jax.Array:
    """Inside `shard_map`: a device's piece, between the edges of the pieces before and after it.

    `mesh_axes` shard `axis`, or are None. Beyond the first and last pieces there are zeros.
    """
    size, pieces = a.shape[axis], jax.lax.axis_size(mesh_axes) if mesh_axes else 1

    def borrowed(hops: int, start: int, stop: int) -> jax.Array:
        edge = jax.lax.slice_in_dim(a, start, stop, axis=axis)
        pairs = [(i + hops, i) for i in range(pieces) if 0 <= i + hops < pieces]
        return jax.lax.ppermute(edge, mesh_axes, pairs)

    left, right = (min(halo, (pieces - 1) * size) for halo in (behind, ahead))
    before = [borrowed(-1 - n // size, max(size + n - left, 0), size) for n in range(0, left, size)]
    after = [borrowed(1 + n // size, 0, min(right - n, size)) for n in range(0, right, size)]
    zeros = [(behind - left, ahead - right) if i == axis else (0, 0) for i in range(a.ndim)]
    return jnp.pad(jnp.concatenate([*reversed(before), a, *after], axis), zeros)


class Device(NamedTuple):
    platform: str
    """cpu, gpu or tpu."""
    kind: str

    @property
    def is_attached(self) -> bool:
        """Whether this machine has one, and is not only compiling for it."""
        return self.kind == jax.local_devices()[0].device_kind


def target_device() -> Device:
    """The device that the program being traced is for. A plan's is not this machine's."""
    device = jax.sharding.get_abstract_mesh().abstract_device or jax.local_devices()[0]
    return Device(device.platform, device.device_kind)


def on_cpu() -> bool:
    return target_device().platform == "cpu"
