"""Loads the compiled kernels, says whether they can run, and calls one from JAX."""

import ctypes
import functools
import logging
import os
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from moe_transformer.core import native_build as build
from moe_transformer.core import sharding
from moe_transformer.core.weights import FORMATS, Slice

_log = logging.getLogger(__name__)
TARGET = "moe_native"
DTYPES = tuple(row.dtype for row in FORMATS.values() if not row.block_bytes)


def unsupported_reason(device: sharding.Device | None = None) -> str | None:
    """Why a program for `device`, by default the one being traced, cannot call the kernels."""
    return _not_wanted(device) or _load()


def report_failed_build() -> None:
    """For a caller that will take the portable path instead. It warns once."""
    if not _not_wanted() and (fault := _load()):
        _warn_once(fault)


def takes(*arrays: Any) -> bool:
    """Whether to hand these operands to a kernel, outside any `shard_map` of the caller's."""
    is_manual = bool(jax.sharding.get_abstract_mesh().manual_axes)
    if is_manual or not all(a.dtype in DTYPES and all(a.shape) for a in arrays):
        return False
    report_failed_build()
    return not unsupported_reason()


def takes_whole(*arrays: Any) -> bool:
    """As `takes`, on one device only: the compiler cannot divide a foreign call over a mesh."""
    return jax.sharding.get_abstract_mesh().size <= 1 and takes(*arrays)


def call(
    kernel: str,
    inputs: Sequence[Array | Slice],
    shapes: Sequence[Sequence[int]],
    *options: float,
    dtype: Any = jnp.float32,
) -> Sequence[Array]:
    """Its outputs, which have these shapes. Kernels write float32, and leave casting to XLA.

    A `Slice` of a first axis reaches the kernel as an ordinary array, inside the stacked one.
    """
    outputs = [jax.ShapeDtypeStruct(tuple(shape), dtype) for shape in shapes]
    slices = {i: a for i, a in enumerate(inputs) if isinstance(a, Slice)}
    arrays = [a.stacked if isinstance(a, Slice) else a for a in inputs]
    with jax.named_scope(kernel):  # For profiles.
        return jax.ffi.ffi_call(TARGET, outputs)(
            *arrays,
            *(part.layer for part in slices.values()),
            kernel=kernel,
            options=np.array(options, np.float64),
            stacked=np.array(list(slices), np.int64),
        )


def _not_wanted(device: sharding.Device | None = None) -> str | None:
    if (device or sharding.target_device()).platform != "cpu":
        return "it needs a CPU"
    return "MOE_NATIVE=0 turns it off" if os.environ.get("MOE_NATIVE") == "0" else None


@functools.cache
def _load() -> str | None:
    try:
        library = ctypes.CDLL(str(build.library()))
    except build.BuildError as error:
        return f"{error}. Install a C++17 compiler, such as g++ or clang++, or name one in CXX"
    except OSError as error:
        return f"its cache failed ({error}). Empty it, or set MOE_CACHE_DIR to a writable folder"
    library.moe_self_test.restype = ctypes.c_bool
    if not library.moe_self_test():
        return "it computes wrongly as compiled. Please report this, and name another CXX"
    jax.ffi.register_ffi_target(TARGET, jax.ffi.pycapsule(library.moe_native), platform="cpu")
    return None


@functools.cache
def _warn_once(fault: str) -> None:
    _log.warning(f"taking the slower portable path, as the native one cannot run: {fault}.")
