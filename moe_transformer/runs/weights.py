"""A run's weights, from a checkpoint or from memory, as some model's settings need them."""

import functools
from collections.abc import Container, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from moe_transformer.core.config import Experiment
from moe_transformer.core.errors import UserError
from moe_transformer.core.parameters import WeightParam, arrays, is_packed, stored_weight
from moe_transformer.core.weights import Weight
from moe_transformer.models import Model
from moe_transformer.models.by_layer import Keys, LayerPaths, by_keys, layer_variables, placeholders
from moe_transformer.runs.checkpoints import Stored, has_item, require_forms
from moe_transformer.runs.deferred import Deferred


def evaluated_item(run_dir: Path, step: int, config: Experiment) -> str:
    """The weights or, under `train.ema_decay`, their moving average if that step has one."""
    return "average" if config.train.ema_decay and has_item(run_dir, step, "average") else "weights"


class InMemory:
    """A model's arrays, read like a `Stored` item: by each layer's path, as copies."""

    name = "the run's model"

    def __init__(self, model: Model) -> None:
        def readers(stacked: Any) -> list[Any]:
            return [functools.partial(stacked.__getitem__, i) for i in range(len(stacked))]

        self._arrays = LayerPaths(model).unstack(arrays(model), readers)
        self.forms = by_keys(placeholders(model))

    def read(self, keys: Keys) -> np.ndarray:
        return np.array(self._array(keys))

    def restore(self, shapes: Mapping[Keys, Any]) -> dict[Keys, Any]:
        return {k: _placed(self._array(k), like) for k, like in shapes.items() if k in self.forms}

    def read_into(self, arrays: Mapping[Keys, np.ndarray]) -> None:
        for keys, out in arrays.items():
            out[...] = self._array(keys)

    def _array(self, keys: Keys) -> Any:
        array = self._arrays[keys[0]]
        return array() if callable(array) else array


class WeightReader:
    """Reads the arrays of `source` that an abstract model takes, by each layer's path.

    A trained adapter that the model has no place for, or that is listed to `merge`, is multiplied
    by `scale` and added to its matrix, in float32. One that the source lacks is `absent`.
    A packed matrix is unpacked for a model that holds it as floats.
    """

    def __init__(
        self,
        source: Stored | InMemory,
        model: Model,
        scale: float,
        optional: Container[str] = (),
        merge: Container[str] = (),
    ) -> None:
        self._source, self._scale, self._variables = source, scale, layer_variables(model)
        self._shapes = {
            path: like for path, like in placeholders(model).items() if path not in merge
        }
        self.dropped = dropped_adapters(source.forms, self._shapes)
        self._forms = {k: form for k, form in source.forms.items() if k[0] not in self.dropped}
        self.absent = {path for path in self._shapes if (path,) not in self._forms}
        adapted = {path.rpartition("/")[0] for path in self.dropped}
        self._merged = adapted & self._shapes.keys() if scale else set()
        if packed := [path for path in self._merged if is_packed(self._variables[path])]:
            raise UserError(
                f"{min(packed)} is quantised, and would round its adapter away. To merge them into "
                "floats, add --set 'rules.dtype={}'."
            )
        self.unpacked = {path for path in self._shapes.keys() - self.absent if self._unpacks(path)}
        for path in self.unpacked:
            shape = stored_weight(self._variables[path], self._forms[(path,)]).shape
            self._forms[(path,)] = jax.ShapeDtypeStruct(shape, np.float32)
        require_forms(self._forms, self._shapes, optional, source.name)
        self.dtypes = {
            path: np.dtype(self._forms.get((path,), like).dtype)
            for path, like in self._shapes.items()
        }
        self.dtypes |= dict.fromkeys(self._merged, np.dtype("float32"))

    def restore(self, shapes: Mapping[Keys, Any]) -> dict[Keys, Any]:
        """Returns all but the absent, on the devices that `shapes` name. NumPy's name the host."""
        present = {keys: like for keys, like in shapes.items() if keys[0] not in self.absent}
        merged = {
            k: _placed(self._read(k[0]), like)
            for k, like in present.items()
            if k[0] in self._merged | self.unpacked
        }
        return merged | self._source.restore({k: present[k] for k in present if k not in merged})

    def read_into(self, arrays: Mapping[Keys, np.ndarray]) -> None:
        """Fills all but the absent."""
        computed = {keys for keys in arrays if keys[0] in self._merged | self.unpacked}
        for keys in computed:
            arrays[keys][...] = self._read(keys[0])
        plain = (keys for keys in arrays if keys not in computed and keys[0] not in self.absent)
        self._source.read_into({keys: arrays[keys] for keys in plain})

    def deferred(self) -> dict[str, Deferred]:
        """Returns each array as it is stored, for the host. An absent one is zero."""
        return {
            path: Deferred(like.shape, self.dtypes[path], functools.partial(self._read, path))
            for path, like in self._shapes.items()
        }

    def _unpacks(self, path: str) -> bool:
        """Whether a matrix is packed in the source, and not in the model."""
        variable = self._variables[path]
        is_matrix = isinstance(variable, WeightParam) and not is_packed(variable)
        return is_matrix and stored_weight(variable, self._forms[(path,)]).is_packed

    def _read(self, path: str) -> np.ndarray:
        if path in self.absent:
            return np.zeros(self._shapes[path].shape, self.dtypes[path])
        w = self._source.read((path,))
        if path in self.unpacked:
            w = np.array(jax.jit(Weight.base)(stored_weight(self._variables[path], w)))
        if path in self._merged:
            w = w.astype(np.float32, copy=False)
            a, b = (self._source.read((f"{path}/lora_{n}",)).astype(np.float32) for n in "ab")
            scale = self._scale / self._variables[path].multiplier
            for index in np.ndindex(w.shape[:-2]):
                w[index] += a[index] @ (scale * b[index])
        return w


def dropped_adapters(forms: Mapping[Keys, Any], layout: Mapping[str, Any]) -> set[str]:
    """The paths of the adapters' arrays that `layout` lacks, or has at another rank."""
    return {
        path
        for (path,), form in forms.items()
        if path.endswith(("/lora_a", "/lora_b"))
        and (path not in layout or tuple(form.shape) != layout[path].shape)
    }


def differing(held: WeightReader, stored: WeightReader) -> set[str]:
    """The paths at which the weights in memory are not the stored ones, rounded as they are."""
    theirs, paths = stored.deferred(), set()
    for path, array in held.deferred().items():
        if array.read().tobytes() != theirs[path].read().astype(array.dtype).tobytes():
            paths.add(path)
    # A new adapter changes nothing while its second half is zero.
    return {p for p in paths if p not in stored.absent or p.replace("/lora_a", "/lora_b") in paths}


def _placed(array: Any, like: Any) -> Any:
    if isinstance(like, np.ndarray):
        return np.array(array, like.dtype)
    return jax.device_put(array.astype(like.dtype), like.sharding, may_alias=False)
