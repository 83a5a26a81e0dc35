"""Accelerators: their peak rates, and TPU devices to compile for on a machine that has none."""

import importlib.util
import os
from typing import Any
from unittest import mock

from moe_transformer.errors import UserError

PEAK_FLOPS = {
    "TPU v4": 275e12,
    "TPU v5 lite": 197e12,
    "TPU v5": 459e12,
    "TPU v5p": 459e12,
    "TPU v6 lite": 918e12,
    "NVIDIA A100-SXM4-40GB": 312e12,
    "NVIDIA A100-SXM4-80GB": 312e12,
    "NVIDIA H100 PCIe": 756e12,
    "NVIDIA H100 80GB HBM3": 989e12,
    "NVIDIA H200": 989e12,
}
"""By `device_kind`: the maker's figure for dense bfloat16 matmuls, in FLOPs a second."""


def tpu_devices(topology: str) -> list[Any]:
    """The devices of a slice such as `v5e:2x4`. Programs compile for them, and cannot run."""
    if not importlib.util.find_spec("libtpu"):
        raise UserError('compiling for a TPU needs its compiler: pip install ".[tpu]".')
    from jax.experimental import topologies

    # libtpu would ask a cloud metadata server what machine this is, and take a lock on the chips.
    defaults = {
        "TPU_ACCELERATOR_TYPE": "v5litepod-4",
        "TPU_WORKER_HOSTNAMES": "localhost",
        "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
    }
    try:
        with mock.patch.dict(os.environ, {**defaults, **os.environ, "TPU_SKIP_MDS_QUERY": "1"}):
            return topologies.get_topology_desc(topology, "tpu").devices
    except (RuntimeError, ValueError) as error:
        raise UserError(
            f"{topology} is not a TPU topology ({str(error).splitlines()[0]}). "
            "Examples: v5e:2x4, v5p:4x4x4, v6e:8x8, tpu7x:2x2x1."
        ) from None
