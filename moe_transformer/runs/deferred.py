"""Arrays that are read or made one at a time, so that a conversion never holds a whole model."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from moe_transformer.core.progress import progress

_CHUNK_BYTES = 2**25


@dataclasses.dataclass(frozen=True)
class Deferred:
    shape: tuple[int, ...]
    dtype: np.dtype
    read: Callable[[], np.ndarray]

    @classmethod
    def of(cls, array: Any) -> "Deferred":
        if isinstance(array, Deferred):
            return array
        return cls(np.shape(array), np.dtype(array.dtype), lambda: np.asarray(array))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def map(self, f: Callable[[np.ndarray], np.ndarray], dtype: Any, *shape: int) -> "Deferred":
        """`f` of the array in `dtype`. It has this `shape`, or else its old one."""
        return Deferred(
            shape or self.shape, np.dtype(dtype), lambda: f(self.read().astype(dtype, copy=False))
        )


def saving(tree: Any) -> Any:
    """Orbax's arguments for a tree of arrays. It stores a `Deferred` as it would NumPy's array."""
    ocp = _registered()
    chunked, usual = ocp.SaveArgs(chunk_byte_size=_CHUNK_BYTES), ocp.SaveArgs()
    each = jax.tree.map(lambda leaf: chunked if isinstance(leaf, Deferred) else usual, tree)
    return ocp.args.PyTreeSave(tree, save_args=each)


@functools.cache
def _registered() -> Any:
    import orbax.checkpoint as ocp

    class OneAtATime(ocp.type_handlers.NumpyHandler):
        def typestr(self) -> str:
            return "np.ndarray"

        async def _background_serialize(
            self, values: Sequence[Any], infos: Sequence[Any], args: Any = None
        ) -> None:
            with progress("writing", "B", total=sum(value.nbytes for value in values)) as bar:
                for value, info, arg in zip(values, infos, args, strict=True):
                    await super()._background_serialize([Deferred.of(value).read()], [info], [arg])
                    bar.update(value.nbytes)

    handler = OneAtATime(deepcopy_host_arrays=False)
    # It then reads NumPy's arrays too, as its base class would.
    registry = ocp.PyTreeCheckpointHandler()._type_handler_registry
    registry.add(Deferred, handler, override=True, ignore_warnings=True)
    return ocp
