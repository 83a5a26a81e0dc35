"""Where the Hopper back end can run."""

import re

import jax

from moe_transformer.core.sharding import Device
from moe_transformer.kernels.moe.reference import Options, Shapes


def unsupported_reason(options: Options, shapes: Shapes, device: Device) -> str | None:
    if jax.__version_info__ < (0, 11):
        return "it needs JAX 0.11 or later"
    if shapes.w.hidden_ExFxF:
        return "it has no experts with several hidden layers"
    if shapes.w.biases_ExF:
        return "it has no experts with biases"
    # wgmma exists on no other generation, earlier or later. These are H100, H20, GH200 and so on.
    if not (options.interpret or re.search(r"NVIDIA G?H\d", device.kind)):
        return "it needs a Hopper GPU"
    return None
