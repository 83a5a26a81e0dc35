"""TPU devices to compile for, on a machine that has none."""

import importlib.util
import os
from typing import Any
from unittest import mock

from moe_transformer.errors import UserError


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
