"""Has Orbax read arrays into memory that the caller holds, such as a layer of a stacked array."""

import asyncio
import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp

_AT_ONCE = 3
"""So many arrays are held besides the caller's."""


@dataclasses.dataclass
class Into(ocp.RestoreArgs):
    restore_type: Any = np.ndarray
    out: Any = None


class _Filling(ocp.type_handlers.NumpyHandler):
    async def deserialize(self, infos: Sequence[Any], args: Any = None) -> list[np.ndarray]:
        read, turn = super().deserialize, asyncio.Semaphore(_AT_ONCE)

        async def fill(info: Any, into: Into) -> np.ndarray:
            async with turn:
                (array,) = await read([info], [ocp.RestoreArgs()])
                await asyncio.to_thread(_copy, array, into.out)
            return into.out

        return await asyncio.gather(*map(fill, infos, args))


def _copy(array: np.ndarray, out: np.ndarray) -> None:
    """NumPy copies its own types faster than bfloat16, and lets other threads run meanwhile."""
    if array.dtype == out.dtype:
        array, out = (a.view(f"u{a.itemsize}") for a in (array, out))
    np.copyto(out, array, "unsafe")


def filling_handler() -> Any:
    """Returns a handler of trees whose `restore_args` are `Into`."""
    usual = jax.Array, ocp.type_handlers.get_type_handler(jax.Array)  # Orbax warns without it.
    types = ocp.type_handlers.create_type_handler_registry(usual, (np.ndarray, _Filling()))
    return ocp.PyTreeCheckpointHandler(type_handler_registry=types)
