"""The table of back ends, and the choice among them."""

from collections.abc import Callable
from typing import NamedTuple

from jax import Array

from moe_transformer.errors import UserError, suggest
from moe_transformer.kernels import gpu, tpu
from moe_transformer.kernels.activations import Activation
from moe_transformer.kernels.cpu import cpu_ffn
from moe_transformer.kernels.reference import reference_ffn
from moe_transformer.kernels.weights import Weights


class Backend(NamedTuple):
    run: Callable[[Array, Array, Array, Weights, Activation, bool], Array]
    """(x_TxD, ids_TxK, gates_TxK, weights, activation, interpret) -> y_TxD"""
    unsupported: Callable[[Array, Weights, bool], str | None] | None = None
    """(x_TxD, weights, interpret) -> why it cannot run. Plain JAX runs anywhere, and has none."""


PORTABLE = "cpu"
BACKENDS = {  # In the order that `auto` tries them.
    "tpu": Backend(tpu.tpu_ffn, tpu.unsupported),
    "gpu": Backend(gpu.gpu_ffn, gpu.unsupported),
    PORTABLE: Backend(cpu_ffn),
    "reference": Backend(reference_ffn),
}


def known_backend(name: str) -> str:
    if name not in (names := ["auto", *BACKENDS]):
        raise UserError(f"{name!r} is not an expert back end. {suggest(name, names)}")
    return name


def choose_backend(name: str, x_TxD: Array, w: Weights, interpret: bool = False) -> str:
    """The back end that `name` means for these shapes, on the device that is being compiled for."""

    def obstacle(name: str, interpret: bool) -> str | None:
        unsupported = BACKENDS[name].unsupported
        return unsupported(x_TxD, w, interpret) if unsupported else None

    if known_backend(name) == "auto":
        return next(name for name in BACKENDS if not obstacle(name, False))
    if reason := obstacle(name, interpret):
        raise UserError(f"the {name} expert back end cannot run: {reason}. Use auto or {PORTABLE}.")
    return name
