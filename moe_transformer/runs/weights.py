"""A run's weights, from a checkpoint or from memory, as some model's settings need them."""

import functools
from collections.abc import Container, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from moe_transformer.core.config import Experiment
from moe_transformer.core.parameters import arrays
from moe_transformer.models import Model
from moe_transformer.models.layer_paths import LayerPaths
from moe_transformer.runs.checkpoints import Keys, Stored, has_item, require_forms
from moe_transformer.runs.deferred import Deferred


def evaluated_item(run_dir: Path, step: int, config: Experiment) -> str:
    """The weights or, under `train.ema_decay`, their moving average if that step has one."""
    return "average" if config.train.ema_decay and has_item(run_dir, step, "average") else "weights"


class Held:
    """A model's arrays in memory, read like a `Stored` item: by each layer's path, as copies."""

    name = "the run's model"

    def __init__(self, model: Model) -> None:
        self._arrays = arrays(model)
        self._places: dict[str, tuple[str, Any]] = {path: (path, ...) for path in self._arrays}
        for first, paths in LayerPaths(model).repeats.items():
            self._places |= {path: (first, index) for index, path in enumerate(paths)}
        self.forms: dict[Keys, Any] = {}
        for path, (home, index) in self._places.items():
            array = self._arrays[home]
            shape = array.shape if index is ... else array.shape[1:]
            self.forms[(path,)] = jax.ShapeDtypeStruct(shape, array.dtype)

    def read(self, keys: Keys) -> np.ndarray:
        return np.array(self._array(keys[0]))

    def restore(self, layout: Mapping[str, Any]) -> dict[str, Any]:
        held = {path: like for path, like in layout.items() if path in self._places}
        return {**layout, **{path: _placed(self._array(path), like) for path, like in held.items()}}

    def _array(self, path: str) -> Any:
        home, index = self._places[path]
        return self._arrays[home][index]


class Weights:
    """The arrays of `source` that a model of this `layout` takes.

    A trained adapter that the layout has no place for is multiplied by `scale` and merged into its
    matrix, in float32. An adapter that the source does not have is zero, and so changes nothing.
    """

    def __init__(
        self,
        source: Stored | Held,
        layout: Mapping[str, Any],
        scale: float,
        optional: Container[str] = (),
    ) -> None:
        self._source, self._layout, self._scale = source, layout, scale
        self.dropped = dropped_adapters(source.forms, layout)
        self._forms = {k: form for k, form in source.forms.items() if k[0] not in self.dropped}
        require_forms(self._forms, layout, optional, source.name)
        self.merged = {path.rpartition("/")[0] for path in self.dropped if scale} & layout.keys()
        self.absent = [path for path in layout if (path,) not in self._forms]
        self.dtypes = {
            path: np.dtype(
                "float32" if path in self.merged else self._forms.get((path,), like).dtype
            )
            for path, like in layout.items()
        }

    def restore(self, layout: Mapping[str, Any]) -> dict[str, Any]:
        """On the devices that `layout` names or, for its NumPy arrays, on the host."""
        absent = set(self.absent)
        as_stored = {p: like for p, like in layout.items() if p not in absent | self.merged}
        weights = self._source.restore(as_stored)
        for path, like in layout.items():
            if path in absent:
                weights[path] = _placed(np.zeros(like.shape, like.dtype), like)
            elif path in self.merged:
                weights[path] = _placed(self._read(path), like)
        return weights

    def deferred(self) -> dict[str, Deferred]:
        """In the host's memory, and in the dtypes that they are stored in."""
        return {
            path: Deferred(like.shape, self.dtypes[path], functools.partial(self._read, path))
            for path, like in self._layout.items()
        }

    def _read(self, path: str) -> np.ndarray:
        if (path,) not in self._forms:
            return np.zeros(self._layout[path].shape, self.dtypes[path])
        w = self._source.read((path,))
        if path in self.merged:
            w = w.astype(np.float32, copy=False)
            a, b = (self._source.read((f"{path}/lora_{n}",)).astype(np.float32) for n in "ab")
            for index in np.ndindex(w.shape[:-2]):
                w[index] += a[index] @ (self._scale * b[index])
        return w


def dropped_adapters(forms: Mapping[Keys, Any], layout: Mapping[str, Any]) -> set[str]:
    """The paths of the adapters' arrays that `layout` lacks, or has at another rank."""
    return {
        path
        for (path,), form in forms.items()
        if path.endswith(("/lora_a", "/lora_b"))
        and (path not in layout or tuple(form.shape) != layout[path].shape)
    }


def differing(held: Weights, stored: Weights) -> set[str]:
    """The paths at which the weights in memory are not the stored ones, rounded as they are."""
    theirs, found = stored.deferred(), set()
    for path, array in held.deferred().items():
        if array.read().tobytes() != theirs[path].read().astype(array.dtype).tobytes():
            found.add(path)
    return found


def _placed(array: Any, like: Any) -> Any:
    if isinstance(like, np.ndarray):
        return np.array(array, like.dtype)
    return jax.device_put(array.astype(like.dtype), like.sharding, may_alias=False)
