"""XLA's settings for a GPU."""

import os
from typing import Any

import psutil


def compiler_options(platform: str, *, deterministic: bool) -> dict[str, Any]:
    """They are given to each program, so they touch no other. A flag in XLA_FLAGS stands.

    JAX's GPU guide and MaxText agree on the latency hiding scheduler, which overlaps collectives
    with compute. They differ on Triton's GEMMs, and tune the other flags for each model.
    """
    if platform != "gpu":
        return {}
    wanted, own = {"xla_gpu_enable_latency_hiding_scheduler": True}, os.environ.get("XLA_FLAGS", "")
    options = {name: value for name, value in wanted.items() if name not in own}
    return options | ({"xla_gpu_exclude_nondeterministic_ops": True} if deterministic else {})


def share_the_card() -> None:
    """Call it before any use of JAX, which would otherwise take 75% of a GPU's memory at once."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def allow_pinned_memory() -> None:
    """Call it before any use of JAX. `train.offload` may need more than XLA's limit of 64 GB."""
    gigabytes = psutil.virtual_memory().total >> 30
    os.environ.setdefault("XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB", str(max(gigabytes, 64)))
