"""The table of back ends of `expert_ffn`."""

import functools
import importlib
import importlib.util
import operator
from collections.abc import Callable
from typing import NamedTuple

from jax import Array, lax

from moe_transformer.core.errors import UserError, suggest
from moe_transformer.core.sharding import Device
from moe_transformer.kernels.activations import Activation
from moe_transformer.kernels.moe import native
from moe_transformer.kernels.moe.grouped import ragged_ffn, tokamax_ragged_dot
from moe_transformer.kernels.moe.portable import portable_ffn
from moe_transformer.kernels.moe.reference import ExpertWeights, Options, Shapes, reference_ffn
from moe_transformer.kernels.moe.static import static_ffn
from moe_transformer.kernels.native import ffi


class Backend(NamedTuple):
    run: Callable[[Array, Array, Array, ExpertWeights, Activation, bool], Array]
    """(x_TxD, ids_TxK, gates_TxK, weights, activation, interpret) -> y_TxD"""
    unsupported_reason: Callable[[Options, Shapes, Device], str | None] = lambda *_: None
    """Why it cannot run, as a clause. Plain JAX runs anywhere."""
    needs_self_test: bool = False
    """Whether a layer first compares it with the reference, on the device."""
    reads_in_place: Callable[[int, int], bool] = lambda *_: False
    """Given the assignments and the experts: whether it can be handed the experts of all stacked
    layers at no cost, which saves decoding a copy of its own layer's."""
    takes_weights: bool = False
    """Whether it takes each `Weight` as it is stored, with its adapter. Others take floats."""
    is_dependable: bool = True
    """Whether `auto` may take it without having measured it."""

    def supports(self, options: Options, shapes: Shapes, device: Device) -> bool:
        return self.unsupported_reason(options, shapes, device) is None


def _pallas(platform: str, hardware: str) -> Backend:
    """Its package, which is named for its platform, loads only there: Pallas is slow to import."""
    load = functools.partial(importlib.import_module, f"{__package__}.{platform}")

    def unsupported_reason(options: Options, shapes: Shapes, device: Device) -> str | None:
        is_there = options.interpret or device.platform == platform
        return (
            load().unsupported_reason(options, shapes, device)
            if is_there
            else f"it needs {hardware}"
        )

    return Backend(lambda *a: getattr(load(), f"{platform}_ffn")(*a), unsupported_reason, True)


def _ragged(ragged_dot: Callable[..., Array], package: str) -> Backend:
    """Where no library serves the device and the shape, it runs every expert on every row."""

    def unsupported_reason(options: Options, shapes: Shapes, device: Device) -> str | None:
        if device.platform == "cpu":
            return "it needs an accelerator"
        return None if importlib.util.find_spec(package) else f"it needs pip install {package}"

    return Backend(
        functools.partial(ragged_ffn, ragged_dot), unsupported_reason, True, is_dependable=False
    )


BACKENDS = {  # In the order that `auto` prefers them, unless it has measured them.
    "tpu": _pallas("tpu", "a TPU"),
    "gpu": _pallas("gpu", "a Hopper GPU"),
    "ragged_dot": _ragged(lax.ragged_dot, "jax"),
    "tokamax": _ragged(tokamax_ragged_dot, "tokamax"),
    "native": Backend(native.native_ffn, native.unsupported_reason, takes_weights=True),
    "static": Backend(static_ffn, reads_in_place=operator.le),
    "cpu": Backend(portable_ffn, reads_in_place=lambda *_: True),
    "reference": Backend(reference_ffn),
}


def portable_backend(device: Device) -> str:
    """The plain JAX that suits the device. The tile loop would stop a GPU at every tile."""
    return "cpu" if device.platform == "cpu" else "static"


def candidates(options: Options, shapes: Shapes, device: Device) -> list[str]:
    """Those that `auto` chooses among. The last is the portable one, and none is interpreted."""
    ffi.report_failed_build()
    options = options._replace(interpret=False)
    kernels = (name for name in BACKENDS if name not in ("static", "cpu", "reference"))
    supported = [name for name in kernels if BACKENDS[name].supports(options, shapes, device)]
    return [*supported, portable_backend(device)]


def known_backend(name: str) -> str:
    if name not in (names := ["auto", *BACKENDS]):
        raise UserError(f"{name!r} is not an expert back end. {suggest(name, names)}")
    return name


def require_supported(name: str, options: Options, shapes: Shapes, device: Device) -> None:
    if reason := BACKENDS[known_backend(name)].unsupported_reason(options, shapes, device):
        raise UserError(
            f"the {name} expert back end cannot run: {reason}. "
            f"Use auto or {portable_backend(device)}."
        )
