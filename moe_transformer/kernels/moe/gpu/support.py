"""Where the Hopper back end can run."""

import re

import jax
import jax.numpy as jnp

from moe_transformer.core.sharding import Device
from moe_transformer.kernels.moe.reference import Options, Shapes

_AT_MOST_TF32 = None, "default", "high", "bfloat16", "tensorfloat32", "TF32_TF32_F32"
"""On a GPU, JAX's "high" is TF32 too."""


def unsupported_reason(options: Options, shapes: Shapes, device: Device) -> str | None:
    if jax.__version_info__ < (0, 11):
        return "it needs JAX 0.11 or later"
    if shapes.w.hidden_ExFxF:
        return "it has no experts with several hidden layers"
    precision = jax.config.values["jax_default_matmul_precision"]
    if shapes.x_TxD.dtype == jnp.float32 and precision not in _AT_MOST_TF32:
        return f"it multiplies float32 as TF32, and the matmul precision is {precision}"
    # wgmma exists on no other generation, earlier or later. These are H100, H20, GH200 and so on.
    if not (options.interpret or re.search(r"NVIDIA G?H\d", device.kind)):
        return "it needs a Hopper GPU"
    return None
