"""Compares an accelerator's kernel with a plain reference, on the device that will run it."""

import functools
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from moe_transformer.errors import TrainingError
from moe_transformer.kernels.activations import ACTIVATIONS
from moe_transformer.kernels.moe.backends import BACKENDS, PORTABLE, choose_backend
from moe_transformer.kernels.moe.spec import Shapes, Spec
from moe_transformer.kernels.moe.weights import Weights
from moe_transformer.sharding import target_device

_log = logging.getLogger(__name__)
TOLERANCE = 0.06
"""Of each result's norm. Accelerators round even float32 operands, which flips a few ReLUs."""
ROW_TOLERANCE = 0.5
"""Of one token's result. A few lost rows would hide in the norm of the whole."""
TOKENS = 600  # Enough for several full tiles, and part of one more.
MAX_HIDDEN = 2048  # Enough for several hidden slices.


def tested_backend(name: str, activation: str, shapes: Shapes) -> str:
    """The back end that `name` means for the target device, once it has passed its self-test."""
    chosen = choose_backend(name, Spec(ACTIVATIONS[activation]), shapes, target_device())
    _, hidden, width = shapes.w.out_ExFxD.shape
    case = shapes.x_TxD.dtype, width, min(hidden, MAX_HIDDEN), len(shapes.w.first), activation
    if not (BACKENDS[chosen].needs_self_test and (fault := self_test(_fault, chosen, *case))):
        return chosen
    if name == chosen:
        raise TrainingError(f"the {name} expert kernel {fault}. Set moe.backend={PORTABLE}.")
    warn_once(
        f"THE {chosen.upper()} EXPERT KERNEL FAILED ITS SELF-TEST: it {fault}. The portable "
        f"{PORTABLE} back end takes over, which is right but slower. Please report this."
    )
    return PORTABLE


def self_test(test: Callable[..., str], *case: Any) -> str:
    """`test(*case)`, run once. A device that is only compiled for has no fault to show."""
    return (
        _run_once(test, *case) if target_device().kind == jax.local_devices()[0].device_kind else ""
    )


@functools.cache
def warn_once(message: str) -> None:
    _log.warning(message)


@functools.cache
def _run_once(test: Callable[..., str], *case: Any) -> str:
    """In a thread of its own, where the caller's trace and mesh do not apply."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(test, *case).result()


def _fault(name: str, dtype: Any, width: int, hidden: int, first: int, activation: str) -> str:
    rng = np.random.default_rng(0)

    def normal(*shape: int, fan_in: int = 1) -> Any:
        return rng.standard_normal(shape, np.float32) / fan_in**0.5

    ids_TxK: Any = rng.choice(np.array([-1, 0, 2], np.int32), (TOKENS, 2))  # Expert 1 gets nothing.
    x_TxD, dy_TxD = (jnp.asarray(normal(TOKENS, width), dtype) for _ in range(2))
    w_in, w_gate, *_ = [*(normal(3, width, hidden, fan_in=width) for _ in range(first)), None]
    inputs = x_TxD, normal(TOKENS, 2), Weights(w_in, w_gate, (), normal(3, hidden, width))

    def ffn(name: str) -> Callable[..., Array]:
        def call(x: Array, gates: Array, w: Weights) -> Array:
            return BACKENDS[name].run(
                x, ids_TxK[: len(x)], gates, w, ACTIVATIONS[activation], False
            )

        return call

    ids_TxK[:2] = 0, 2
    step = x_TxD[:1], inputs[1][:1], inputs[2]  # Decoding has its own tiles, and saves nothing.
    pair = ffn(name), ffn("reference")
    return find_fault(*pair, inputs, dy_TxD) or find_fault(*pair, step, None)


def find_fault(
    kernel: Callable[..., Array], reference: Callable[..., Array], inputs: Any, cotangent: Any
) -> str:
    """How a kernel's output or, given a cotangent, gradients fail. Empty if they do not."""

    def results(f: Callable[..., Array]) -> list[np.ndarray]:
        def both_passes(inputs: Any, cotangent: Array) -> list[Array]:
            if cotangent is None:
                return [f(*inputs).astype(jnp.float32)]
            y, vjp = jax.vjp(f, *inputs)
            return [a.astype(jnp.float32) for a in jax.tree.leaves((y, vjp(cotangent)))]

        return jax.device_get(jax.jit(both_passes)(inputs, cotangent))

    try:
        got = results(kernel)
    except Exception as error:  # Compilers and drivers raise many kinds.
        return f"did not compile or run ({type(error).__name__}: {str(error)[:300]})"
    for index, (ours, right) in enumerate(zip(got, results(reference), strict=True)):
        error_share = np.linalg.norm(ours - right) / np.linalg.norm(right)
        if not error_share <= TOLERANCE:
            return f"disagrees with the reference by {error_share:.0%}"
        errors, sizes = np.linalg.norm([ours - right, right], axis=-1)
        # The output and the first gradient have a row for each token.
        if index < 2 and (errors > ROW_TOLERANCE * np.maximum(sizes, np.median(sizes))).any():
            return "disagrees with the reference on some tokens"
    return ""
