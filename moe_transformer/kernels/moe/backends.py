"""The table of back ends of `expert_ffn`."""

import functools
import importlib
import importlib.util
from collections.abc import Callable
from typing import Any, NamedTuple

from jax import Array, lax

from moe_transformer.core.errors import UserError, suggest
from moe_transformer.core.sharding import Device
from moe_transformer.kernels.activations import Activation
from moe_transformer.kernels.few_rows import MOST_ROWS
from moe_transformer.kernels.moe import direct, native
from moe_transformer.kernels.moe.grouped import ragged_ffn, tokamax_ragged_dot
from moe_transformer.kernels.moe.portable import portable_ffn
from moe_transformer.kernels.moe.reference import (
    ExpertWeights,
    Options,
    Shapes,
    among_all_layers,
    reference_ffn,
)
from moe_transformer.kernels.moe.static import static_ffn
from moe_transformer.kernels.native import ffi


class Backend(NamedTuple):
    run: Callable[[Array, Array, Array, ExpertWeights, Activation, bool], Array]
    """(x_TxD, ids_TxK, gates_TxK, weights, activation, interpret) -> y_TxD"""
    unsupported_reason: Callable[[Options, Shapes, Device], str | None] = lambda *_: None
    """Why it cannot run, as a clause. Plain JAX runs anywhere."""
    needs_self_test: bool = False
    """Whether a layer first compares it with the reference, on the device."""
    reads_in_place: Callable[[int, Shapes], bool] = lambda *_: False
    """Given the number of assignments: whether it can be handed the experts of all stacked
    layers at no cost, which saves decoding a copy of its own layer's."""
    takes_weights: bool = False
    """Whether it takes each `Weight` as it is stored, with its adapter. Others take arrays, and
    leave adapters and packed matrices to `static`."""
    is_dependable: bool = True
    """Whether `auto` may take it without having measured it."""

    def supports(self, options: Options, shapes: Shapes, device: Device) -> bool:
        return self.unsupported_reason(options, shapes, device) is None


def _pallas(platform: str, hardware: str, **abilities: Any) -> Backend:
    """Its package, which is named for its platform, loads only there: Pallas is slow to import."""
    load = functools.partial(importlib.import_module, f"{__package__}.{platform}")

    def unsupported_reason(options: Options, shapes: Shapes, device: Device) -> str | None:
        is_there = options.interpret or device.platform == platform
        return (
            load().unsupported_reason(options, shapes, device)
            if is_there
            else f"it needs {hardware}"
        )

    def run(*arguments: Any) -> Array:
        return getattr(load(), f"{platform}_ffn")(*arguments)

    return Backend(run, unsupported_reason, True, **abilities)


def _tpu_reads_in_place(assignments: int, shapes: Shapes) -> bool:
    """While its smallest tiles suffice, and if it pads no matrix."""
    experts, hidden, width = shapes.w.out_ExFxD.shape
    return assignments <= 16 * experts and not (width % 256 or hidden % 128 or shapes.w.biases_ExF)


def _ragged(ragged_dot: Callable[..., Array], package: str) -> Backend:
    """Where no library serves the device and the shape, it runs every expert on every row."""

    def unsupported_reason(options: Options, shapes: Shapes, device: Device) -> str | None:
        if device.platform == "cpu":
            return "it needs an accelerator"
        return None if importlib.util.find_spec(package) else f"it needs pip install {package}"

    run = functools.partial(ragged_ffn, ragged_dot)
    return Backend(run, unsupported_reason, True, takes_weights=True, is_dependable=False)


BACKENDS = {  # In the order that `auto` prefers them, unless it has measured them.
    "tpu": _pallas("tpu", "a TPU", reads_in_place=_tpu_reads_in_place),
    "gpu": _pallas("gpu", "a Hopper GPU", takes_weights=True),
    "ragged_dot": _ragged(lax.ragged_dot, "jax"),
    "tokamax": _ragged(tokamax_ragged_dot, "tokamax"),
    "native": Backend(native.native_ffn, native.unsupported_reason, takes_weights=True),
    "static": Backend(
        static_ffn, reads_in_place=lambda n, s: n <= s.w.num_experts, takes_weights=True
    ),
    "cpu": Backend(portable_ffn, reads_in_place=lambda *_: True),
    "direct": Backend(direct.direct_ffn, takes_weights=True),
    "reference": Backend(reference_ffn),
}


def run_backend(
    name: str, x_TxD: Array, ids_TxK: Array, gates_TxK: Array, w: ExpertWeights, options: Options
) -> Array:
    """Hands it the `Weight`s in the form that it takes."""
    backend = BACKENDS[name if w.are_plain or BACKENDS[name].takes_weights else "static"]
    if w.are_plain and backend.reads_in_place(ids_TxK.size, Shapes.of(x_TxD, w)):
        ids_TxK, w = among_all_layers(ids_TxK, w)
    w = w if backend.takes_weights else w.arrays()
    return backend.run(x_TxD, ids_TxK, gates_TxK, w, *options)


def portable_backend(device: Device) -> str:
    """The plain JAX that suits the device. The tile loop would stop a GPU at every tile."""
    return "cpu" if device.platform == "cpu" else "static"


def candidates(options: Options, shapes: Shapes, device: Device) -> list[str]:
    """Those that `auto` chooses among. The last is the portable one, and none is interpreted."""
    ffi.report_failed_build()
    if device.platform == "gpu" and shapes.x_TxD.shape[0] <= MOST_ROWS:
        return ["direct"]
    options = options._replace(interpret=False)
    kernels = (name for name in BACKENDS if name not in ("static", "cpu", "direct", "reference"))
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
