"""Arrays that are read or made one at a time, so that a conversion never holds a whole model."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np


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
