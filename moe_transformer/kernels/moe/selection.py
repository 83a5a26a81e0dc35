"""The back end of a layer's experts: the measured winner, or else one that has been tested."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from moe_transformer.core.errors import TrainingError
from moe_transformer.core.sharding import target_device
from moe_transformer.kernels import choices
from moe_transformer.kernels.activations import Units, activate, activation_of
from moe_transformer.kernels.contest import Contest, hold
from moe_transformer.kernels.moe.backends import (
    BACKENDS,
    candidates,
    choose_backend,
    portable_backend,
)
from moe_transformer.kernels.moe.reference import reference_ffn
from moe_transformer.kernels.moe.spec import Shapes, Spec
from moe_transformer.kernels.moe.weights import Weights
from moe_transformer.kernels.self_test import self_test, warn_once

TOKENS = 600  # Of a self-test. Enough for several full tiles, and part of one more.
MAX_HIDDEN = 2048  # Enough for several hidden slices.
_REFERENCE_SIZE = 2**25  # Of one of its arrays, which have a row for each expert and token.


def selected_backend(name: str, activation: Units, shapes: Shapes, k: int) -> str:
    """What `name` means for the target device, at these shapes."""
    (x_TxD, w), device = shapes, target_device()
    sizes = "x".join(str(m.shape[2]) for m in (w.in_ExDxF, *w.hidden_ExFxF))
    case = (
        f"experts: {x_TxD.dtype} {list(x_TxD.shape)}, {k} of {w.num_experts} "
        f"{'gated ' * (len(w.first) - 1)}{activation} {w.in_ExDxF.dtype} experts of {sizes}"
        f"{' with biases' * bool(w.biases_ExF)}, on {device.kind}"
    )
    names = (
        candidates(Spec(activation_of(activation)), shapes, device) if name == "auto" else [name]
    )
    measured = choices.chosen(case, functools.partial(expert_contest, names, activation, shapes, k))
    return measured if measured in names else tested_backend(name, activation, shapes)


def tested_backend(name: str, activation: Units, shapes: Shapes) -> str:
    """What `name` means without a measurement, once that has passed its self-test."""
    device = target_device()
    chosen = choose_backend(name, Spec(activation_of(activation)), shapes, device)
    _, hidden, width = shapes.w.out_ExFxD.shape
    case = shapes.x_TxD.dtype, width, min(hidden, MAX_HIDDEN), len(shapes.w.first), activation
    if not BACKENDS[chosen].needs_self_test:
        return chosen
    fault = choices.known_fault(chosen) * (name == "auto") or self_test(_fault, chosen, *case)
    if not fault:
        return chosen
    portable = portable_backend(device)
    if name == chosen:
        raise TrainingError(f"the {name} expert kernel {fault}. Set moe.backend={portable}.")
    warn_once(
        f"THE {chosen.upper()} EXPERT KERNEL FAILED ITS SELF-TEST: it {fault}. The portable "
        f"{portable} back end takes over, which is right but slower. Please report this."
    )
    return portable


def expert_contest(
    names: Sequence[str], activation: Units, shapes: Shapes, k: int, ids_TxK: Any = None
) -> Contest:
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

    def reference(x: Array, ids: Array, gates: Array, w: Weights) -> Array:
        y = reference_ffn(x[sample], ids[sample], gates[sample], w, act, False)
        return jnp.zeros_like(x).at[sample].set(y)

    def on(name: str, *arrays: Any) -> Array:
        return BACKENDS[name].run(*arrays, act, False)  # type: ignore[call-arg]

    checked_Tx1 = np.arange(tokens)[:, None] % sample.step == 0
    runs = {name: functools.partial(on, name) for name in names}
    return Contest(runs, reference, inputs, checked_Tx1, yardstick=_dense(activation, shapes, k))


def _dense(activation: Units, shapes: Shapes, k: int) -> Contest | None:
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

    twin = Contest({"dense FFN": ffn}, ffn, lambda key: _random_like(key, arrays))
    return None if w.hidden_ExFxF else twin


def _random_like(key: Array, shapes: Any) -> Any:
    """Matrices keep the scale of their inputs."""
    leaves, tree = jax.tree.flatten(shapes)
    scales = [a.shape[1] ** -0.5 if a.ndim == 3 else 1 for a in leaves]
    drawn = zip(jax.random.split(key, len(leaves)), leaves, scales, strict=True)
    return jax.tree.unflatten(
        tree, [s * jax.random.normal(k, a.shape, a.dtype) for k, a, s in drawn]
    )


def _fault(name: str, dtype: Any, width: int, hidden: int, first: int, activation: Units) -> str:
    w_in_ExDxF: Any = jax.ShapeDtypeStruct((3, width, hidden), jnp.float32)
    w_out_ExFxD = w_in_ExDxF.update(shape=(3, hidden, width))
    w = Weights(w_in_ExDxF, w_in_ExDxF if first == 2 else None, (), w_out_ExFxD)
    ids_TxK = np.random.default_rng(0).choice(
        np.array([-1, 0, 2], np.int32), (TOKENS, 2)
    )  # None for 1.
    ids_TxK[:2] = 0, 2
    for tokens in (TOKENS, 1):  # Decoding has its own tiles, and saves nothing.
        shapes = Shapes(jax.ShapeDtypeStruct((tokens, width), dtype), w)
        contest = expert_contest([name], activation, shapes, 2, ids_TxK[:tokens])
        if fault := hold(contest._replace(is_differentiated=tokens > 1))[name].fault:
            return fault
    return ""
