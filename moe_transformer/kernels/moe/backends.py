"""The table of back ends, and the choice among them."""

from collections.abc import Callable, Container
from typing import NamedTuple

from jax import Array

from moe_transformer.errors import UserError, suggest
from moe_transformer.kernels.activations import Activation
from moe_transformer.kernels.moe import gpu, tpu
from moe_transformer.kernels.moe.native import NATIVE_ACTIVATIONS, native_ffn
from moe_transformer.kernels.moe.portable import portable_ffn
from moe_transformer.kernels.moe.reference import reference_ffn
from moe_transformer.kernels.moe.weights import Weights
from moe_transformer.kernels.native import ffi


class Backend(NamedTuple):
    run: Callable[[Array, Array, Array, Weights, Activation, bool], Array]
    """(x_TxD, ids_TxK, gates_TxK, weights, activation, interpret) -> y_TxD"""
    unsupported: Callable[[Array, Weights, bool], str | None] | None = None
    """(x_TxD, weights, interpret) -> why it cannot run. Plain JAX runs anywhere, and has none."""
    activations: Container[Activation] | None = None
    """Those that it has compiled in, if it cannot trace any function."""
    tests_itself: bool = False
    """Whether it needs no trial before a run."""


PORTABLE = "cpu"
BACKENDS = {  # In the order that `auto` tries them.
    "tpu": Backend(tpu.tpu_ffn, tpu.unsupported),
    "gpu": Backend(gpu.gpu_ffn, gpu.unsupported),
    "native": Backend(native_ffn, lambda *_: ffi.obstacle(), NATIVE_ACTIVATIONS, tests_itself=True),
    PORTABLE: Backend(portable_ffn),
    "reference": Backend(reference_ffn),
}


def known_backend(name: str) -> str:
    if name not in (names := ["auto", *BACKENDS]):
        raise UserError(f"{name!r} is not an expert back end. {suggest(name, names)}")
    return name


def choose_backend(
    name: str, x_TxD: Array, w: Weights, interpret: bool = False, act: Activation | None = None
) -> str:
    """The back end that `name` means for these shapes, on the device that is being compiled for."""

    def obstacle(name: str, interpret: bool) -> str | None:
        backend = BACKENDS[name]
        if act and backend.activations is not None and act not in backend.activations:
            return "it has only the built-in activations"
        return backend.unsupported(x_TxD, w, interpret) if backend.unsupported else None

    if known_backend(name) == "auto":
        ffi.report_failed_build()
        return next(name for name in BACKENDS if not obstacle(name, False))
    if reason := obstacle(name, interpret):
        raise UserError(f"the {name} expert back end cannot run: {reason}. Use auto or {PORTABLE}.")
    return name
