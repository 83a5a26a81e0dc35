"""A cluster by name, and its devices to compile for on a machine that has none."""

import importlib.metadata
import importlib.util
import math
import os
import re
from typing import Any, NamedTuple, Self

from moe_transformer.core.errors import UserError
from moe_transformer.distributed.chips import CHIPS, Chip

MAX_DEVICES = 2**17
_CARDS_IN_A_HOST = 8


class Topology(NamedTuple):
    name: str
    chip: Chip
    devices: int
    island: int
    """How many devices share the fast links: a host's GPUs, or a whole TPU slice."""

    @classmethod
    def parse(cls, name: str) -> Self:
        """GPUs as `h100:8` or, hosts by cards, `a100:4x8`. A TPU slice as `v5p:4x4x4`."""
        chip_name, _, shape = (name := name.strip().lower()).partition(":")
        if not (chip := CHIPS.get(chip_name)):
            raise UserError(
                f"--topology {name}: the chips are {', '.join(CHIPS)}, as in h100:8 or v5p:4x4x4."
            )
        is_gpu = chip.platform == "gpu"
        count, sides = "{0,1}" if is_gpu else "{1,2}", r"[1-9]\d{0,6}"
        if not re.fullmatch(rf"{sides}(x{sides}){count}", shape):
            examples = "8, or 4x8 for hosts by cards" if is_gpu else "2x4 or 4x4x4"
            raise UserError(
                f"--topology {name} needs a shape after {chip_name}:, such as {examples}."
            )
        sizes = [*map(int, shape.split("x"))]
        if (devices := math.prod(sizes) * (1 if is_gpu else chip.cores)) > MAX_DEVICES:
            raise UserError(f"--topology {name} has more than {MAX_DEVICES:,} devices.")
        if not is_gpu:
            return cls(name, chip, devices, devices)
        if len(sizes) == 1 and devices > _CARDS_IN_A_HOST and devices % _CARDS_IN_A_HOST:
            raise UserError(f"--topology {name} is not hosts of 8 cards. Write HOSTSxCARDS.")
        return cls(name, chip, devices, sizes[1] if sizes[1:] else min(devices, _CARDS_IN_A_HOST))

    def missing_compiler(self) -> str | None:
        """What to install, if programs cannot be compiled for it here."""
        if self.chip.platform == "tpu":
            return None if importlib.util.find_spec("libtpu") else 'pip install ".[tpu]"'
        plug_ins = importlib.metadata.entry_points(group="jax_plugins").names
        return None if any("cuda" in name for name in plug_ins) else 'pip install ".[gpu]"'

    def compile_only_devices(self) -> list[Any]:
        """Programs compile for them, and cannot run."""
        if missing := self.missing_compiler():
            raise UserError(f"compiling for {self.name} needs its compiler: {missing}.")
        return _gpu_devices(self) if self.chip.platform == "gpu" else _tpu_devices(self.name)


def _gpu_devices(topology: Topology) -> list[Any]:
    """From XLA's `GpuTargetConfigProto`. Each host is a partition of its own, as on a real one."""
    from jax.experimental import topologies

    chip = topology.chip
    major, minor = chip.capability or (0, 0)
    shared = {(8, 0): 164, (8, 9): 100}.get((major, minor), 228) * 1024
    limits = {
        **{f"thread_dim_limit_{a}": n for a, n in zip("xyz", (1024, 1024, 64), strict=True)},
        **{
            f"block_dim_limit_{a}": n for a, n in zip("xyz", (2**31 - 1, 65535, 65535), strict=True)
        },
        "threads_per_warp": 32,
        "threads_per_block_limit": 1024,
        "threads_per_core_limit": 1536 if minor == 9 else 2048,
        "registers_per_core_limit": 65536,
        "registers_per_block_limit": 65536,
        "shared_memory_per_block": 48 * 1024,
        "shared_memory_per_block_optin": shared - 1024,
        "shared_memory_per_core": shared,
        "core_count": chip.cores,
        "device_memory_size": chip.memory,
        "memory_bandwidth": int(chip.bandwidth),
        # These three are typical, and only steer the cost model.
        "fpus_per_core": 128,
        "clock_rate_ghz": 1.7,
        "l2_cache_size": 50 * 2**20,
    }
    features = "feature_extension: ACCELERATED_FEATURES" * (major >= 9)
    config = f"""
        gpu_device_info {{
          {" ".join(f"{name}: {value}" for name, value in limits.items())}
          cuda_compute_capability {{ major: {major} minor: {minor} {features} }}
        }}
        platform_name: "CUDA"
        device_description_str: "{chip.kind}"
        dnn_version_info {{ major: 9 minor: 12 }}
        runtime_version {{ major: 13 }}
    """
    shape = f"{topology.devices // topology.island}x1x{topology.island}"
    return topologies.get_topology_desc("", "cuda", target_config=config, topology=shape).devices


def _tpu_devices(name: str) -> list[Any]:
    from jax.experimental import topologies

    # libtpu would ask a cloud metadata server what machine this is, and take a lock on the chips.
    defaults = {
        "TPU_SKIP_MDS_QUERY": "1",
        "TPU_ACCELERATOR_TYPE": "v5litepod-4",
        "TPU_WORKER_HOSTNAMES": "localhost",
        "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
    }
    added = {variable: value for variable, value in defaults.items() if variable not in os.environ}
    os.environ.update(added)
    try:
        return topologies.get_topology_desc(name, "tpu").devices
    except (RuntimeError, ValueError) as error:
        raise UserError(
            f"{name} is not a TPU topology ({str(error).splitlines()[0]}). "
            "Examples: v5e:2x4, v5p:4x4x4, v6e:8x8, tpu7x:2x2x1."
        ) from None
    finally:
        for variable in added:
            del os.environ[variable]
