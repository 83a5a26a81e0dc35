"""The table of back ends, and the choice among them."""

import functools
import importlib
from collections.abc import Callable
from typing import NamedTuple

from jax import Array

from moe_transformer.errors import UserError, suggest
from moe_transformer.kernels.activations import Activation
from moe_transformer.kernels.moe import native
from moe_transformer.kernels.moe.portable import portable_ffn
from moe_transformer.kernels.moe.reference import reference_ffn
from moe_transformer.kernels.moe.spec import Shapes, Spec
from moe_transformer.kernels.moe.weights import Weights
from moe_transformer.kernels.native import ffi
from moe_transformer.sharding import Device


class Backend(NamedTuple):
    run: Callable[[Array, Array, Array, Weights, Activation, bool], Array]
    """(x_TxD, ids_TxK, gates_TxK, weights, activation, interpret) -> y_TxD"""
    obstacle: Callable[[Spec, Shapes, Device], str | None] = lambda *_: None
    """Why it cannot run, as a clause. Plain JAX runs anywhere."""
    needs_self_test: bool = False
    """Whether a layer first compares it with the reference, on the device."""
    skips_idle_experts: bool = False
    """Whether an expert that gets no token costs nothing, not even a copy of its weights."""

    def supports(self, spec: Spec, shapes: Shapes, device: Device) -> bool:
        return self.obstacle(spec, shapes, device) is None


def _pallas(platform: str, hardware: str) -> Backend:
    """Its package, which is named for its platform, loads only there: Pallas is slow to import."""
    load = functools.partial(importlib.import_module, f"{__package__}.{platform}")

    def obstacle(spec: Spec, shapes: Shapes, device: Device) -> str | None:
        is_there = spec.interpret or device.platform == platform
        return load().obstacle(spec, shapes, device) if is_there else f"it needs {hardware}"

    return Backend(lambda *a: getattr(load(), f"{platform}_ffn")(*a), obstacle, True)


PORTABLE = "cpu"
BACKENDS = {  # In the order that `auto` tries them.
    "tpu": _pallas("tpu", "a TPU"),
    "gpu": _pallas("gpu", "a Hopper GPU"),
    "native": Backend(native.native_ffn, native.obstacle, skips_idle_experts=True),
    PORTABLE: Backend(portable_ffn, skips_idle_experts=True),
    "reference": Backend(reference_ffn),
}


def known_backend(name: str) -> str:
    if name not in (names := ["auto", *BACKENDS]):
        raise UserError(f"{name!r} is not an expert back end. {suggest(name, names)}")
    return name


def choose_backend(name: str, spec: Spec, shapes: Shapes, device: Device) -> str:
    """The back end that `name` means. `auto` never means an interpreted one."""
    if known_backend(name) == "auto":
        ffi.report_failed_build()
        spec = spec._replace(interpret=False)
        return next(name for name in BACKENDS if BACKENDS[name].supports(spec, shapes, device))
    if reason := BACKENDS[name].obstacle(spec, shapes, device):
        raise UserError(f"the {name} expert back end cannot run: {reason}. Use auto or {PORTABLE}.")
    return name
