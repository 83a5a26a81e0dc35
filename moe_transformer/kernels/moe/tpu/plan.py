"""Chooses tile sizes from the problem and the chip's vector memory."""

from typing import Any, NamedTuple

from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from moe_transformer.kernels.activations import Activation
from moe_transformer.kernels.moe.reference import ExpertWeights

LANES = 128
MIN_ROWS = 16  # The rows of a bfloat16 register.
MAX_ROWS = 256
BEST_SLICE = 1024  # Wider ones hide the DMAs no better, and take longer to compile.
CLOCKS = 1024


class Slicing(NamedTuple):
    """How one pass cuts the hidden width. Each slice is run as an expert of its own."""

    size: int
    cores: int
    per_core: int
    buffers: int
    """With 2, the next expert's weights load while this one's are in use."""


class Plan(NamedTuple):
    rows: int
    width: int
    hidden: int
    forward: Slicing
    backward: Slicing
    vmem_bytes: int
    act: Activation
    interpret: Any


def make_plan(
    x_TxD: Array, assignments: int, w: ExpertWeights, act: Activation, interpret: bool
) -> Plan | None:
    """None if not even the smallest tile fits."""
    chip = _chip()
    experts, hidden, width = w.out_ExFxD.shape
    x_bytes = x_TxD.dtype.itemsize
    w_bytes = max(matrix.dtype.itemsize for matrix in (*w.first, w.out_ExFxD))
    width, hidden = _round_up(width, LANES * 4 // x_bytes), _round_up(hidden, LANES)
    vmem_bytes = chip.vmem_capacity_bytes * 15 // 16
    cores = chip.num_cores if hidden % (chip.num_cores * LANES) == 0 else 1

    def slicing(rows: int, backward: bool) -> Slicing | None:
        def fits(size: int, buffers: int) -> bool:
            per_weight = buffers * w_bytes * (1 + backward) + 4 * backward
            per_row = width * (8 + 2 * x_bytes * (1 + backward)) + size * 32
            weights = (len(w.first) + 1) * width * size
            return weights * per_weight + rows * per_row <= vmem_bytes * 0.9

        def merit(option: tuple[int, int]) -> tuple[int, ...]:
            """Every slice moves the rows again, so at first size matters more than buffers."""
            size, buffers = option
            return min(size, BEST_SLICE // 2), buffers, -abs(size - BEST_SLICE)

        sizes = [s for s in range(LANES, 2 * BEST_SLICE, LANES) if hidden % (cores * s) == 0]
        options = [(s, buffers) for s in sizes for buffers in (1, 2) if fits(s, buffers)]
        if not options:
            return None
        size, buffers = max(options, key=merit)
        return Slicing(size, cores, hidden // size // cores, buffers)

    # DMAs that share a clock seem ordered to the race detector, and by default all of them do.
    simulation = pltpu.InterpretParams(
        detect_races=True, vector_clock_size=CLOCKS, num_cores_or_threads=cores
    )
    rows = min(MAX_ROWS, max(MIN_ROWS, pl.next_power_of_2(-(-assignments // experts))))
    while rows >= MIN_ROWS:
        if (forward := slicing(rows, False)) and (backward := slicing(rows, True)):
            mode = simulation if interpret else False
            return Plan(rows, width, hidden, forward, backward, vmem_bytes, act, mode)
        rows //= 2
    return None


def _chip() -> pltpu.TpuInfo:
    """Without a TPU, the interpreter simulates a v5e."""
    if pltpu.is_tpu_device():
        return pltpu.get_tpu_info()
    return pltpu.get_tpu_info_for_chip(pltpu.ChipVersion.TPU_V5E, 1)


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
