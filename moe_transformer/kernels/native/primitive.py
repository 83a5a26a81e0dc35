"""Makes a native kernel stand in for a plain JAX function, under every transformation.

A foreign call has no derivative and no batching rule, and `custom_vjp` would only add reverse mode.
Here the kernel runs for a plain call and for a first gradient on a CPU. Whatever else is asked,
such as `vmap`, `jvp`, a second derivative, `jax.export` or another platform, is asked of the plain
function.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from moe_transformer.core.weights import Slice, sliced

Function = Callable[..., Sequence[Array]]


@dataclasses.dataclass(frozen=True, eq=False)
class Kernel:
    """Each function takes arrays and returns a sequence of them.

    An input may be a `Slice`. `forward` and `backward` then get it as one, to read it in place.
    """

    plain: Function
    forward: Callable[..., tuple[Sequence[Array], Sequence[Array]]]
    """(*inputs, save) -> (outputs, what `backward` needs besides the inputs)"""
    backward: Callable[[Sequence[Any], Sequence[Array], Sequence[Array], Sequence[int]], Any]
    """(inputs, saved, cotangents, the inputs that need one) -> a gradient or None for each input"""
    is_matmul: bool = False

    def __call__(self, *inputs: Array | Slice) -> Sequence[Array]:
        arrays = [sliced(a) for a in inputs]
        # Under `shard_map(check_vma=True)`, JAX finds where to add devices' gradients from the
        # operations themselves, and cannot see into a kernel.
        if any(jax.typeof(a).manual_axis_type.varying for a in arrays):
            return self.plain(*arrays)
        slices = {i: a for i, a in enumerate(inputs) if isinstance(a, Slice)}
        count, flat = len(inputs), self._on_arrays(len(inputs), {i: slices[i].axis for i in slices})

        def native(*arrays: Array) -> Sequence[Array]:
            return flat.forward(*arrays, save=False)[0]

        def jvp(arrays: Sequence[Array], tangents: dict[int, Array]) -> tuple[Any, Any]:
            return flat._jvp(arrays, {i: t for i, t in tangents.items() if i < count})

        stacked = [array for part in slices.values() for array in (part.stacked, part.layer)]
        return _Op(native, flat.plain, self.is_matmul, jvp=jvp).bind(*arrays, *stacked)

    def _on_arrays(self, count: int, axes: dict[int, int]) -> "Kernel":
        """Returns the kernel of the inputs, and after them each slice's stacked array and layer.

        Its result follows from the inputs alone. But native code reads only the stacked arrays, so
        XLA never cuts the slices.
        """

        def with_slices(arrays: Sequence[Array]) -> list[Any]:
            inputs: list[Any] = list(arrays[:count])
            for i, stacked, layer in zip(
                axes, arrays[count::2], arrays[count + 1 :: 2], strict=True
            ):
                inputs[i] = Slice(stacked, layer, axes[i], part=inputs[i])
            return inputs

        return Kernel(
            lambda *arrays: self.plain(*arrays[:count]),
            lambda *arrays, save: self.forward(*with_slices(arrays), save=save),
            lambda arrays, *rest: self.backward(with_slices(arrays), *rest),
            self.is_matmul,
        )

    def _jvp(self, inputs: Sequence[Array], tangents: dict[int, Array]) -> tuple[Any, Any]:
        """The tangent is an operation of its own, whose transpose is the backward kernel."""
        count, moving = len(inputs), list(tangents)

        def saving(*inputs: Array) -> list[Array]:
            return jax.tree.leaves(self.forward(*inputs, save=True))

        shapes = jax.eval_shape(lambda *inputs: self.forward(*inputs, save=True), *inputs)
        known = count + len(shapes[1])

        def saving_plainly(*inputs: Array) -> list[Array]:
            """`pull_plainly` follows it, and reads nothing that was saved."""
            return [*self.plain(*inputs), *(jnp.full(s.shape, jnp.nan, s.dtype) for s in shapes[1])]

        def push(*arrays: Array) -> Sequence[Array]:
            given = dict(zip(moving, arrays[known:], strict=True))
            return _plain_jvp(self.plain, arrays[:count], given)[1]

        def pull(*arrays: Array) -> list[Array]:
            grads = self.backward(arrays[:count], arrays[count:known], arrays[known:], moving)
            return [grads[i].astype(arrays[i].dtype) for i in moving]

        def pull_plainly(*arrays: Array) -> Sequence[Array]:
            f = _of_some(self.plain, arrays[:count], moving)
            return jax.vjp(f, *(arrays[i] for i in moving))[1](list(arrays[known:]))

        def transpose(cotangents: Sequence[Any], arrays: Sequence[Any]) -> list[Any]:
            grads = _Op(pull, pull_plainly).bind(*arrays[:known], *cotangents)
            pairs = zip([*[None] * known, *grads], arrays, strict=True)
            return [grad if ad.is_undefined_primal(a) else None for grad, a in pairs]

        results = _Op(saving, saving_plainly, self.is_matmul).bind(*inputs)
        outputs, saved = results[: len(shapes[0])], results[len(shapes[0]) :]
        tangent = _Op(push, push, transpose=transpose)
        return outputs, tangent.bind(*inputs, *saved, *tangents.values(), like=outputs)


def run_kernel(
    plain: Callable[..., Array],
    forward: Any,
    backward: Any,
    *inputs: Array | Slice,
    is_matmul: bool = False,
) -> Array:
    """A `Kernel` whose plain function returns one array."""
    return Kernel(lambda *inputs: [plain(*inputs)], forward, backward, is_matmul)(*inputs)[0]


def is_matmul(primitive: Primitive, *_: Any, **params: Any) -> bool:
    """A policy for `jax.checkpoint`: what `dots_saveable` cannot see."""
    return primitive is _native_p and params["op"].is_matmul


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class _Op:
    """Two ways to compute the same thing."""

    native: Function
    plain: Function
    is_matmul: bool = False
    jvp: Callable[..., Any] | None = None
    transpose: Callable[..., Any] | None = None

    def bind(self, *arrays: Array, like: Sequence[Array] = ()) -> Sequence[Array]:
        types = map(jax.typeof, like) if like else jax.make_jaxpr(self.native)(*arrays).out_avals
        return _native_p.bind(*arrays, op=self, types=tuple(types))


def _of_some(f: Function, arrays: Sequence[Array], which: Sequence[int]) -> Function:
    def partial(*some: Array) -> list[Array]:
        given = dict(zip(which, some, strict=True))
        return list(f(*(given.get(i, a) for i, a in enumerate(arrays))))

    return partial


def _plain_jvp(f: Function, arrays: Sequence[Array], tangents: dict[int, Array]) -> Any:
    def through_vjp(*some: Array) -> Sequence[Array]:
        """A `custom_vjp` refuses forward mode, but its forward rule does not."""
        return jax.vjp(_of_some(f, arrays, list(tangents)), *some)[0]

    return jax.jvp(through_vjp, [arrays[i] for i in tangents], list(tangents.values()))


def _jvp(arrays: Sequence[Array], tangents: Sequence[Any], *, op: _Op, types: Any) -> Any:
    moving = {i: t for i, t in enumerate(tangents) if not isinstance(t, ad.Zero)}
    return op.jvp(arrays, moving) if op.jvp else _plain_jvp(op.plain, arrays, moving)


def _transpose(cotangents: Sequence[Any], *arrays: Any, op: _Op, types: Any) -> list[Any]:
    cotangents = [ad.instantiate_zeros(c) for c in cotangents]
    if op.transpose:
        return op.transpose(cotangents, arrays)
    wanted = {i: a.aval for i, a in enumerate(arrays) if ad.is_undefined_primal(a)}
    transposed = jax.linear_transpose(_of_some(op.plain, arrays, list(wanted)), *wanted.values())
    grads = dict(zip(wanted, transposed(cotangents), strict=True))
    return [grads.get(i) for i in range(len(arrays))]


def _batched(arrays: Sequence[Array], axes: Sequence[Any], *, op: _Op, types: Any) -> Any:
    return jax.vmap(op.plain, tuple(axes))(*arrays), [0] * len(types)


def _native(*arrays: Array, op: _Op, types: Any) -> Sequence[Array]:
    return op.native(*arrays)


def _plain(*arrays: Array, op: _Op, types: Any) -> Sequence[Array]:
    return op.plain(*arrays)


def _lower_for_cpu(context: Any, *arrays: Any, **params: Any) -> Any:
    """An exported program must run where the library is not loaded."""
    is_exported = context.module_context.lowering_parameters.for_export
    return mlir.lower_fun(_plain if is_exported else _native)(context, *arrays, **params)


_native_p = Primitive("native_kernel")
_native_p.multiple_results = True
_native_p.def_impl(_native)
_native_p.def_abstract_eval(lambda *_, op, types: types)
mlir.register_lowering(_native_p, mlir.lower_fun(_plain))
mlir.register_lowering(_native_p, _lower_for_cpu, platform="cpu")
ad.primitive_jvps[_native_p] = _jvp
ad.primitive_transposes[_native_p] = _transpose
batching.primitive_batchers[_native_p] = _batched
