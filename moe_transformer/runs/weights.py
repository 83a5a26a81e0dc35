"""A checkpoint's weights, as evaluation, decoding and conversions use them."""

import functools
from collections.abc import Container
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from moe_transformer.config import Experiment
from moe_transformer.runs.checkpoints import Stored, has_item
from moe_transformer.runs.deferred import Deferred


class StoredWeights:
    """The weights or, under `train.ema_decay`, their moving average if that step has one.

    An adapter that the step does not have yet is zero, and so changes nothing.
    """

    def __init__(
        self,
        run_dir: Path,
        step: int,
        config: Experiment,
        layout: Any,
        optional: Container[str] = (),
    ) -> None:
        is_averaged = config.train.ema_decay and has_item(run_dir, step, "average")
        self._stored = Stored(
            run_dir, step, "average" if is_averaged else "weights", layout, optional
        )
        self.absent = [path for path in layout if (path,) not in self._stored.forms]
        forms, self._layout = self._stored.forms, layout
        self.dtypes = {p: np.dtype(forms.get((p,), like).dtype) for p, like in layout.items()}

    def restore(self, layout: Any) -> Any:
        return {
            path: jnp.zeros(a.shape, a.dtype, device=a.sharding)
            if isinstance(a, jax.ShapeDtypeStruct)
            else a
            for path, a in self._stored.restore(layout).items()
        }

    def deferred(self) -> dict[str, Deferred]:
        """In the host's memory, and in the dtypes that they are stored in."""

        def read(path: str) -> np.ndarray:
            like = np.broadcast_to(np.zeros((), self.dtypes[path]), self._layout[path].shape)
            return np.asarray(self._stored.restore({path: like})[path])

        return {
            path: Deferred(array.shape, self.dtypes[path], functools.partial(read, path))
            for path, array in self._layout.items()
        }
