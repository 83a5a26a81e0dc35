"""Block-scaled FP8 and MXFP4, as tensors that are dequantised when they are read."""

import functools
from collections.abc import Mapping
from typing import Any

import ml_dtypes
import numpy as np

from moe_transformer.core.errors import UserError
from moe_transformer.runs.deferred import Deferred

_FP8 = np.dtype(ml_dtypes.float8_e4m3fn)
_FP4_VALUES = np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn).astype(np.float32)
_FP4_PAIRS = np.stack([np.tile(_FP4_VALUES, 16), _FP4_VALUES.repeat(16)], -1)
"""What a byte holds. Its low half is first."""


def is_implemented(quantization: Any) -> bool:
    if not isinstance(quantization, dict):
        return False
    block = quantization.get("weight_block_size", [128, 128])
    is_block = isinstance(block, list) and [type(n) for n in block if n] == [int, int]
    is_dynamic = quantization.get("activation_scheme", "dynamic") == "dynamic"
    method = quantization.get("quant_method")
    return method == "mxfp4" or (method == "fp8" and is_block and is_dynamic)


def dequantized(
    tensors: Mapping[str, Deferred], quantization: Mapping[str, Any] | None, dtype: np.dtype
) -> dict[str, Deferred]:
    """With one tensor of `dtype` in place of each quantised one and its scales."""
    found, block = dict(tensors), (quantization or {}).get("weight_block_size", (128, 128))
    for name, own in tensors.items() if quantization else ():
        if own.dtype == _FP8 and (scales := found.pop(f"{name}_scale_inv", None)):
            grid = [-(-n // size) for n, size in zip(own.shape[-2:], block, strict=False)]
            _require_shape(f"{name}_scale_inv", scales, (*own.shape[:-2], *grid))
            read = functools.partial(_from_fp8, own, scales, block, dtype)
            found[name] = Deferred(own.shape, dtype, read)
        plain = name.removesuffix("_blocks")
        is_packed = plain != name and own.dtype == np.uint8 and len(own.shape) == 4
        if is_packed and (scales := found.pop(f"{plain}_scales", None)):
            _require_shape(f"{plain}_scales", scales, own.shape[:-1])
            experts, outputs, blocks, pairs = found.pop(name).shape
            read = functools.partial(_from_mxfp4, own, scales, dtype)
            found[plain] = Deferred((experts, 2 * blocks * pairs, outputs), dtype, read)
    return found


def _require_shape(name: str, scales: Deferred, shape: tuple[int, ...]) -> None:
    if scales.shape != shape:
        raise UserError(f"{name} is {scales.shape}, and its tensor's blocks need {shape}.")


def _scales(stored: Deferred) -> np.ndarray:
    """A byte is a power of 2."""
    raw = stored.read()
    return (raw.view(ml_dtypes.float8_e8m0fnu) if raw.dtype == np.uint8 else raw).astype(np.float32)


def _from_fp8(stored: Deferred, scales: Deferred, block: Any, dtype: np.dtype) -> np.ndarray:
    """The last block of a side may be short."""
    values = np.arange(256, dtype=np.uint8).view(_FP8).astype(np.float32)
    codes, grid, out = stored.read().view(np.uint8), _scales(scales), np.empty(stored.shape, dtype)
    for *matrix, row in np.ndindex(grid.shape[:-1]):
        rows = *matrix, slice(row * block[0], (row + 1) * block[0])
        out[rows] = values[codes[rows]] * grid[*matrix, row].repeat(block[1])[: out.shape[-1]]
    return out


def _from_mxfp4(stored: Deferred, scales: Deferred, dtype: np.dtype) -> np.ndarray:
    """From `[E, out, blocks, 16]` bytes to `[E, in, out]`."""
    codes, factors = stored.read(), _scales(scales)
    out = np.empty((*codes.shape, 2), dtype)
    for expert in range(len(codes)):
        out[expert] = _FP4_PAIRS[codes[expert]] * factors[expert, ..., None, None]
    return out.reshape(*codes.shape[:2], -1).mT
