"""The experts' kernels, as `choose` sees them."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from moe_transformer.core.sharding import Device
from moe_transformer.core.weights import Weight
from moe_transformer.kernels.activations import Units, activate, activation_of
from moe_transformer.kernels.autotuning import Benchmark
from moe_transformer.kernels.choice import Spec
from moe_transformer.kernels.moe.backends import (
    BACKENDS,
    candidates,
    require_supported,
    run_backend,
)
from moe_transformer.kernels.moe.reference import ExpertWeights, Options, Shapes, reference_ffn

TOKENS = 600  # Of a self-test. Enough for several full tiles, and part of one more.
MAX_HIDDEN = 2048  # Enough for several hidden slices.
_RANK = 8
_REFERENCE_SIZE = 2**25  # Of one of its arrays, which have a row for each expert and token.


@dataclasses.dataclass(frozen=True)
class ExpertsSpec(Spec):
    operation = "experts"
    remedy = "Set moe.backend=auto."
    surest = "moe.backend=static"

    activation: Units
    shapes: Shapes
    k: int
    backend: str = "auto"
    is_plain: bool = True
    """If matrices are packed or have adapters, a kernel is tried with adapters."""

    def candidates(self, device: Device) -> list[str]:
        options = Options(activation_of(self.activation))
        if self.backend == "auto":
            return candidates(options, self.shapes, device)
        require_supported(self.backend, options, self.shapes, device)
        return [self.backend]

    def benchmark(self, names: Sequence[str]) -> Benchmark:
        return expert_benchmark(names, self.activation, self.shapes, self.k, self.is_plain)

    def fields(self) -> dict[str, Any]:
        x_TxD, w = self.shapes
        return {
            "x": f"{x_TxD.dtype}{list(x_TxD.shape)}",
            "k": self.k,
            "experts": w.num_experts,
            "hidden": [matrix.shape[2] for matrix in (w.in_ExDxF, *w.hidden_ExFxF)],
            "weights": str(w.in_ExDxF.dtype),
            "activation": str(self.activation),
            "gated": w.gate_ExDxF is not None,
            "bias": bool(w.biases_ExF),
        } | ({} if self.is_plain else {"plain": False})

    def needs_measuring(self, name: str, device: Device) -> bool:
        return not BACKENDS[name].is_dependable

    def test_cases(self, name: str) -> Iterator[Spec]:
        if not BACKENDS[name].needs_self_test:
            return
        x_TxD, w = self.shapes
        _, hidden, width = w.out_ExFxD.shape
        w_in = jax.ShapeDtypeStruct((3, width, min(hidden, MAX_HIDDEN)), jnp.float32)
        w_out = w_in.update(shape=(3, min(hidden, MAX_HIDDEN), width))
        biases = (w_in.update(shape=(3, w_in.shape[2])),) * len(w.biases_ExF)
        small = ExpertWeights(w_in, None if w.gate_ExDxF is None else w_in, (), w_out, biases)
        for tokens in (TOKENS, 1):  # Decoding has its own tiles, and saves nothing.
            shapes = Shapes(x_TxD.update(shape=(tokens, width)), small)
            yield _TestCase(self.activation, shapes, 2, is_plain=self.is_plain)


class _TestCase(ExpertsSpec):
    """Some tokens have no expert, and the second of the three experts has no token."""

    def benchmark(self, names: Sequence[str]) -> Benchmark:
        tokens = self.shapes.x_TxD.shape[0]
        ids_TxK = np.random.default_rng(0).choice(np.array([-1, 0, 2], np.int32), (tokens, 2))
        ids_TxK[:2] = 0, 2
        benchmark = expert_benchmark(names, self.activation, self.shapes, 2, self.is_plain, ids_TxK)
        return benchmark._replace(is_differentiated=tokens > 1)


def expert_benchmark(
    names: Sequence[str],
    activation: Units,
    shapes: Shapes,
    k: int,
    is_plain: bool,
    ids_TxK: Any = None,
) -> Benchmark:
    """By default each token has k experts at random. The reference runs a sample of the tokens."""
    act, (tokens, width), experts = (
        activation_of(activation),
        shapes.x_TxD.shape,
        shapes.w.num_experts,
    )
    most = max(_REFERENCE_SIZE // (experts * max(width, shapes.w.in_ExDxF.shape[2])), 16)
    sample = slice(None, None, -(-tokens // most))

    def inputs(key: Array) -> tuple[Any, ...]:
        first, second, third = jax.random.split(key, 3)
        x_TxD, w = _random_like(first, shapes)
        drawn_TxK = jax.random.randint(second, (tokens, 1), 0, experts) + jnp.arange(k)
        ids = drawn_TxK % experts if ids_TxK is None else jnp.asarray(ids_TxK)
        return x_TxD, ids, jax.random.normal(third, (tokens, k)), w

    def weight(array: Array) -> Weight:
        """Unless it is plain, a matrix has an adapter of its own scale, made from its edges."""
        if is_plain or array.ndim < 3:
            return Weight(array, format=array.dtype.name)
        rank = min(_RANK, *array.shape[1:])
        adapter = array[..., :rank], array[:, :rank] * (array.shape[1] / rank) ** 0.5
        return Weight(array, adapter, array.dtype.name)

    def reference(x: Array, ids: Array, gates: Array, w: ExpertWeights) -> Array:
        w = jax.tree.map(lambda array: weight(array).merged(), w)
        y = reference_ffn(x[sample], ids[sample], gates[sample], w, act, False)
        return jnp.zeros_like(x).at[sample].set(y)

    def on(name: str, x: Array, ids: Array, gates: Array, w: ExpertWeights) -> Array:
        return run_backend(name, x, ids, gates, jax.tree.map(weight, w), Options(act))

    checked_Tx1 = np.arange(tokens)[:, None] % sample.step == 0
    runs = {name: functools.partial(on, name) for name in names}
    return Benchmark(runs, reference, inputs, checked_Tx1, baseline=_dense(activation, shapes, k))


def _dense(activation: Units, shapes: Shapes, k: int) -> Benchmark | None:
    """The FFN of k experts side by side, which has the same FLOPs."""
    x_TxD, w = shapes
    _, width, hidden = w.in_ExDxF.shape
    w_in_DxF = jax.ShapeDtypeStruct((1, width, k * hidden), w.in_ExDxF.dtype)
    arrays = x_TxD, [w_in_DxF] * len(w.first), w_in_DxF.update(shape=(1, k * hidden, width))

    def ffn(x_TxD: Array, first: list[Array], w_out: Array) -> Array:
        h_TxF = activate(
            activation_of(activation), [x_TxD @ m[0].astype(x_TxD.dtype) for m in first]
        )
        return h_TxF @ w_out[0].astype(x_TxD.dtype)

    twin = Benchmark({"dense FFN": ffn}, ffn, lambda key: _random_like(key, arrays))
    return None if w.hidden_ExFxF else twin


def _random_like(key: Array, shapes: Any) -> Any:
    """Matrices keep the scale of their inputs."""
    leaves, tree = jax.tree.flatten(shapes)
    scales = [a.shape[1] ** -0.5 if a.ndim == 3 else 1 for a in leaves]
    drawn = zip(jax.random.split(key, len(leaves)), leaves, scales, strict=True)
    return jax.tree.unflatten(
        tree, [s * jax.random.normal(k, a.shape, a.dtype) for k, a, s in drawn]
    )
