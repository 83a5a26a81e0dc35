"""Accelerators' figures, as their makers give them."""

import re
from typing import NamedTuple

_PEAK_TERAFLOPS = {  # Dense bfloat16 matmuls that add in float32. The first match counts.
    r"MIG": 0,
    r"TPU v4$": 275,
    r"TPU v5( lite|e)": 197,
    r"TPU v5p?$": 459,
    r"TPU v6( lite|e)": 918,
    r"TPU7x": 1153,  # A device is half a chip.
    r"A(100|800)\b": 312,
    r"H(100|800) PCIe": 756,
    r"H[12]00 NVL": 835,
    r"G?H(100|200|800)": 989,
    r"H20\b": 148,
    r"GB[23]00": 2500,
    r"B[23]00": 2250,
    r"L40S": 362,
    r"L40\b": 181,
    r"L4\b": 121,
    r"A10G": 70,
    r"A10\b": 125,
    r"A30\b": 165,
    r"A40\b": 150,
    r"RTX A5000$": 111,
    r"RTX A6000": 155,
    r"RTX 6000 Ada": 364,
    r"RTX 3090$": 71,
    r"RTX 4080$": 97,
    r"RTX 4090$": 165,
    r"RTX 5090$": 210,
    r"MI300X": 1307,
}


def peak_flops(kind: str) -> float:
    """A second, for a `device_kind`. 0 if it is not known."""
    rates = (rate for name, rate in _PEAK_TERAFLOPS.items() if re.search(rf"\b{name}", kind))
    return 1e12 * next(rates, 0)


class Chip(NamedTuple):
    """One device of a kind that can be planned for. Rates are in bytes a second."""

    kind: str
    memory: int
    bandwidth: float
    link: float
    """What it sends within a host or, on a TPU, on one axis of the slice, both ways."""
    network: float = 0
    """What a GPU sends to other hosts, on the maker's own systems."""
    capability: tuple[int, int] | None = None
    """A GPU's compute capability."""
    cores: int = 1
    """A GPU's multiprocessors, or the devices in a TPU chip."""

    @property
    def platform(self) -> str:
        return "gpu" if self.capability else "tpu"


CHIPS = {
    "a100": Chip("NVIDIA A100-SXM4-80GB", 85_100_000_000, 2.039e12, 3e11, 2.5e10, (8, 0), 108),
    "a100-40gb": Chip("NVIDIA A100-SXM4-40GB", 42_400_000_000, 1.555e12, 3e11, 2.5e10, (8, 0), 108),
    "h100": Chip("NVIDIA H100 80GB HBM3", 84_940_000_000, 3.352e12, 4.5e11, 5e10, (9, 0), 132),
    "h200": Chip("NVIDIA H200", 150_000_000_000, 4.8e12, 4.5e11, 5e10, (9, 0), 132),
    "b200": Chip("NVIDIA B200", 191_500_000_000, 7.672e12, 9e11, 5e10, (10, 0), 148),
    "rtx4090": Chip("NVIDIA GeForce RTX 4090", 25_250_000_000, 1.008e12, 2e10, 1e9, (8, 9), 128),
    "v4": Chip("TPU v4", 34_400_000_000, 1.23e12, 9e10),
    "v5e": Chip("TPU v5 lite", 17_200_000_000, 8.2e11, 9e10),
    "v5p": Chip("TPU v5", 103_000_000_000, 2.46e12, 1.8e11),
    "v6e": Chip("TPU v6 lite", 34_400_000_000, 1.64e12, 1.8e11),
    "tpu7x": Chip("TPU7x", 103_000_000_000, 3.7e12, 9e10, cores=2),
}
