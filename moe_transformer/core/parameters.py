"""Declaring a weight, and addressing a model's arrays by path, such as `decoder/moe_2/w_in`.

A stacked array has the path of its first layer. models/by_layer.py gives each layer's own.
"""

import dataclasses
import functools
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.sharding import Mesh, NamedSharding
from jax.typing import ArrayLike

from moe_transformer.core import sharding
from moe_transformer.core.config import Experiment
from moe_transformer.core.errors import UserError
from moe_transformer.core.sharding import Axes
from moe_transformer.core.weights import PACKED, Slice, Weight, format_of, sliced

Arrays = dict[str, Array]
ADD_ON = re.compile(r"^mtp_\d+/|/lora_[ab]$")
"""The paths of arrays that a model can gain, or do without."""
STACKED = "*"
"""Starts the name of an attribute whose arrays have a first axis over layers. Paths omit it."""
_UNNAMED = "-"
"""An attribute that paths omit."""
_M = TypeVar("_M", bound=nnx.Module)


class KernelParam(nnx.Param):
    """A parameter that a kernel takes. In a loop over layers, it holds a `Slice`."""

    def get_value(self, **index: Any) -> Any:
        if isinstance(stored := self.get_raw_value(), Slice):
            return sliced(stored)[index.get("index", ...)]
        return super().get_value(**index)

    def __getattr__(self, name: str) -> Any:
        """Flax would take `w.T` or `w.astype` from the stored array."""
        is_metadata = name.startswith("_") or name in self.get_metadata()
        return super().__getattr__(name) if is_metadata else getattr(self.get_value(), name)


class WeightParam(KernelParam):
    """A matrix that `weight` declared. However it is read, it is `multiplier` times the stored."""

    def get_value(self, **index: Any) -> Any:
        if not is_packed(self):
            stored = super().get_value(**index)
        elif isinstance(self.get_raw_value(), jax.ShapeDtypeStruct):
            stored = jax.ShapeDtypeStruct(shape_of(self), jnp.float32)
        else:
            stored = stored_weight(self).base()[index.get("index", ...)]
        is_plain = self.multiplier == 1 or isinstance(stored, jax.ShapeDtypeStruct)
        return stored if is_plain else stored * self.multiplier

    def set_value(self, value: Any, **index: Any) -> None:
        if is_packed(self) and getattr(value, "dtype", None) != jnp.uint8:
            raise UserError("a quantised matrix cannot be set. Edit the run before quantising it.")
        super().set_value(value, **index)


class Adapted(nnx.Module):
    """A matrix with a low-rank adapter, or LoRA (Hu et al., 2021): it stands for w + a @ b.

    Kernels keep the two apart. Any other reading adds them up, which copies the matrix.
    """

    def __init__(self, w: WeightParam, rank: int, scale: float, rngs: nnx.Rngs) -> None:
        (*each, fan_in, fan_out), (*axes, first, last) = w.shape, w.axes
        setattr(self, _UNNAMED, w)
        self.lora_a = weight(rngs, (*each, fan_in, rank), (*axes, first, None), active=w.active)
        self.lora_b = weight(
            rngs, (*each, rank, fan_out), (*axes, None, last), std=0, active=w.active
        )
        self.lora_b.set_metadata(multiplier=scale)

    @property
    def base(self) -> WeightParam:
        return vars(self)[_UNNAMED]

    def __getitem__(self, index: Any) -> Array:
        return as_weight(self).merged()[index]

    def __rmatmul__(self, x: Array) -> Array:
        return x @ self[...]

    def __getattr__(self, name: str) -> Any:
        if name.startswith(("_", "lora_")) or _UNNAMED not in vars(self):
            raise AttributeError(name)
        is_static = name in ("shape", "ndim", "dtype") or name in self.base.get_metadata()
        if not (is_static or hasattr(np.ndarray, name)):
            raise AttributeError(name)
        return getattr(self.base if is_static else self[...], name)


def as_weight(w: Any) -> Weight:
    """Returns a parameter or an array in the one form that kernels take."""
    if isinstance(w, Weight):
        return w
    if isinstance(w, Adapted):
        return dataclasses.replace(as_weight(w.base), adapter=(w.lora_a[...], w.lora_b[...]))
    if isinstance(w, KernelParam) and w.get_metadata().get("multiplier", 1) == 1:
        return stored_weight(w)
    stored = jnp.asarray(w[...] if isinstance(w, nnx.Variable) else w)
    return Weight(stored, format=stored.dtype.name)


def stored_weight(param: nnx.Variable, stored: Any = None) -> Weight:
    """Returns what a parameter holds, or else `stored` in its place, without any multiplier."""
    stored = param.get_raw_value() if stored is None else stored
    name = format_of(stored)
    return Weight(stored, None, name, name in PACKED.values() and is_table(param))


def is_table(param: nnx.Variable) -> bool:
    """Whether it has a row for each id. Such a matrix is packed as its transpose."""
    return param.get_metadata().get("axes", (None,))[:1] == ("vocab",)


def is_packed(variable: nnx.Variable) -> bool:
    return isinstance(variable, WeightParam) and stored_weight(variable).is_packed


def shape_of(variable: nnx.Variable) -> tuple[int, ...]:
    """Returns the shape that it is read in, whatever its format."""
    return stored_weight(variable).shape if is_packed(variable) else variable.get_raw_value().shape


def stored_axes(variable: nnx.Variable, ndim: int) -> Axes:
    """Returns the logical axes of what it holds. One that declares none is replicated."""
    axes = variable.get_metadata().get("axes", [None] * ndim)
    if not is_packed(variable):
        return axes
    *leading, inputs, outputs = axes[::-1] if is_table(variable) else axes
    return *leading, outputs, inputs, None


class _Stream(nnx.RngStream):
    """Gives Flax's keys by one cached call. Tracing its own would be most of building a model."""

    def __call__(self) -> Array:
        key, count = _next_key(self.key.get_value(), self.count.get_value())
        self.count.set_value(count)
        return key


@jax.jit
def _next_key(seed: Array, count: Array) -> tuple[Array, Array]:
    return jax.random.fold_in(seed, count), count + 1


def rngs_from(seed: int | Array) -> nnx.Rngs:
    """Returns the same as `nnx.Rngs(seed)`, and is quicker to trace."""
    rngs = nnx.Rngs()
    rngs.default = _Stream(seed, tag="default")  # type: ignore[attr-defined]
    return rngs


def weight(
    rngs: nnx.Rngs,
    shape: tuple[int, ...],
    axes: Axes,
    *,
    std: float | None = None,
    fan_in: int | None = None,
    active: float | None = None,
    lookup: int = 0,
    diet: bool = False,
) -> nnx.Param:
    """A float32 matrix `[..., in, out]`, by default with variance 1 / `fan_in`, which is `in`.

    `axes` are the logical axes that shard it. `lookup` marks a table that is read rather than
    multiplied, and says how many rows a token reads. `active` is the share of it that one token
    uses: by default those rows, or else all. Both serve `moe show`.
    A `diet` one is `[experts, in, out]`, and is stored and trained in bfloat16.
    Its values are normal. In a model, they are drawn by its path and its initialiser instead.
    """
    fan_in = fan_in or shape[-2]
    if active is None:
        active = lookup / math.prod(shape[:-1]) if lookup else 1.0
    scale: Any = {"std": fan_in**-0.5 if std is None else std, "has_own_std": std is not None}
    use: Any = {"axes": tuple(axes), "active": active, "lookup": lookup, "diet": diet}
    dtype = "bfloat16" if diet else "float32"
    value = draw(
        normal, Experiment(), rngs.params(), scale["std"], tuple(shape), tuple(axes), dtype
    )
    return WeightParam(value, fan_in=fan_in, multiplier=1, **scale, **use)


def normal(config: Experiment, key: Array, shape: tuple[int, ...], std: Array) -> Array:
    # One axis gives the same values and compiles twice as fast, but could not be made in shards.
    flat = shape if jax.sharding.get_abstract_mesh().size > 1 else (math.prod(shape),)
    return std * jax.random.normal(key, flat).reshape(shape)


@functools.partial(jax.jit, static_argnums=(0, 1, 4, 5, 6))
def draw(
    initializer: Callable[..., Array],
    config: Experiment,
    key: Array,
    std: ArrayLike,
    shape: tuple[int, ...],
    axes: Axes,
    dtype: str,
) -> Array:
    """Made already sharded, and compiled once for each shape, however many layers have it."""
    return sharding.constrain(initializer(config, key, shape, std).astype(dtype), *axes)


def is_param(node: Any) -> bool:
    return isinstance(node, nnx.Param | Adapted)


def is_matrix(path: str, ndim: int) -> bool:
    """The experts' biases have two axes, and are vectors all the same."""
    return ndim > 2 or (ndim == 2 and not path.endswith(("/b_in", "/b_gate", "/b_out")))


def is_diet(_: Any, variable: nnx.Variable) -> bool:
    """An NNX filter."""
    return variable.get_metadata().get("diet", False)


def variables(model: nnx.Module, kind: Any = ...) -> dict[str, nnx.Variable]:
    return {path_of(keys): variable for keys, variable in nnx.to_flat_state(nnx.state(model, kind))}


def arrays(model: nnx.Module, kind: Any = ...) -> Arrays:
    """The stored values of the variables that pass the NNX filter `kind`, by path."""
    return {path: variable.get_raw_value() for path, variable in variables(model, kind).items()}


def active_size(param: nnx.Variable) -> float:
    """How many of its numbers one token uses."""
    return math.prod(shape_of(param)) * param.get_metadata().get("active", 1)


def matmul_flops(param: nnx.Variable) -> float:
    """What it costs one token in the forward pass. A multiply-add is 2."""
    is_multiplied = param.get_raw_value().ndim > 1 and not param.get_metadata().get("lookup")
    return 2 * active_size(param) * param.get_metadata().get("uses", 1) * is_multiplied


def with_arrays(model: _M, values: Mapping[str, Any]) -> _M:
    """A copy of a model, abstract or real, that holds `values`."""
    graph, state = nnx.split(model)
    return nnx.merge(graph, nnx.map_state(lambda keys, v: v.replace(values[path_of(keys)]), state))


def logical_axes(model: nnx.Module) -> dict[str, Axes]:
    return {path: axes for path, _, axes in _with_axes(model)}


def demands(model: nnx.Module) -> list[sharding.Demand]:
    """What a mesh has to divide."""
    packed = {path for path, variable in variables(model).items() if is_packed(variable)}
    return [
        sharding.Demand(
            f"the {axis} axis of {path} ({size}{' blocks' * (path in packed)})", size, axis
        )
        for path, array, axes in _with_axes(model)
        for axis, size in zip(axes, array.shape, strict=True)
    ]


def layout(model: nnx.Module, mesh: Mesh) -> dict[str, jax.ShapeDtypeStruct]:
    """The shape, dtype and sharding of each array."""
    sharding.require_fit(mesh, demands(model))
    result = {}
    for path, array, axes in _with_axes(model):
        placement = NamedSharding(mesh, sharding.spec(axes, array.shape, mesh))
        result[path] = jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=placement)
    return result


def path_of(keys: Iterable[Any]) -> str:
    return "/".join(name for name in map(str, keys) if not name.startswith((STACKED, _UNNAMED)))


def _with_axes(model: nnx.Module) -> Iterator[tuple[str, Any, Axes]]:
    """Each array with its path and its logical axes. One that declares none is replicated."""
    for keys, variable in nnx.to_flat_state(nnx.state(model)):
        array, first = variable.get_raw_value(), ["layers" for k in keys if str(k)[:1] == STACKED]
        yield path_of(keys), array, (*first, *stored_axes(variable, array.ndim - len(first)))
