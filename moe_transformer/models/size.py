"""Counts a model's parameters and FLOPs: from its shapes, and by the routing of a step."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from flax import nnx

from moe_transformer.core.parameters import active_size, matmul_flops, shape_of, variables
from moe_transformer.core.tasks import Task
from moe_transformer.layers import Layer
from moe_transformer.layers.layer import EXPERTS_PER_TOKEN
from moe_transformer.layers.moe.layer import MoE
from moe_transformer.models.by_layer import layer_modules, layer_variables
from moe_transformer.models.model import Model
from moe_transformer.models.pixels import ImageInput, Pixels
from moe_transformer.models.stack import Stack
from moe_transformer.models.traced_flops import Shape, counted_flops


def model_size(model: Model, length: int) -> dict[str, int]:
    """`params_total`; `params_active`, with the embeddings; and forward `flops_per_token`.

    A multiply-add is 2 FLOPs. Only matmuls count, and a training step costs three times as many.
    `length` is that of a text. An image that is generated has its own.
    """
    length, count = getattr(model.tasks[0].targets, "size", length), FlopCount(model)
    params = layer_variables(model, nnx.Param)
    return {
        "params_total": sum(math.prod(shape_of(param)) for param in params.values()),
        "params_active": round(sum(count.share(p) * active_size(w) for p, w in params.items())),
        "flops_per_token": round(sum(count.share(c.path) * c.flops for c in count.costs(length))),
    }


def declared_flops(layer: Layer, length: int) -> float:
    """Of a token, in a layer that wraps no others and in the layers that it is made of."""
    parts = (part for part in layer_modules(layer).values() if isinstance(part, Layer))
    weights = sum(map(matmul_flops, layer_variables(layer, nnx.Param).values()))
    return weights + sum(part.mixing_flops(length) for part in parts)


def undeclared_flops(layer: Layer, width: int, length: int, image_shape: Shape = None) -> float:
    """What the trace of a plug-in that has no `mixing_flops` shows, beyond its weights'."""
    if not _is_traced(layer):
        return 0
    experts = 0.0  # The trace leaves out their kernel.
    for part in (part for part in layer_modules(layer).values() if isinstance(part, MoE)):
        params = variables(part, nnx.Param).items()
        experts += sum(matmul_flops(w) for path, w in params if _is_routed(part, f"/{path}", w))
    traced = counted_flops(layer, width, length, image_shape)
    return max(traced + experts - declared_flops(layer, length), 0)


def _is_traced(layer: Layer) -> bool:
    """Whether it is a plug-in that does not declare its FLOPs. Its router may be the plug-in."""
    is_silent = type(layer).mixing_flops is Layer.mixing_flops and not layer.wraps
    parts = layer, getattr(layer, "router", layer)
    is_ours = all(type(part).__module__.startswith("moe_transformer.") for part in parts)
    return is_silent and not is_ours


def _is_routed(layer: Layer | None, path: str, param: nnx.Variable) -> bool:
    return hasattr(layer, "router") and len(shape_of(param)) == 3 and "/router/" not in path


class Cost(NamedTuple):
    path: str
    flops: float
    """For a token that gets this far."""
    routed_by: str = ""
    """If it is that of experts, their layer."""
    expected: float = 1
    """The number of those that it is for."""


class FlopCount:
    """The cost of each layer and of each weight."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._layers = {path: m for path, m in layer_modules(model).items() if isinstance(m, Layer)}
        self._wrappers = {path: m.inner_share for path, m in self._layers.items() if m.wraps}
        self._rows: dict[Any, list[Cost]] = {}

    def share(self, path: str, means: Mapping[str, Any] = {}) -> Any:
        """Of the tokens, those that get this far."""
        around = (item for item in self._wrappers.items() if path.startswith(f"{item[0]}/inner/"))
        return math.prod(means.get(f"{p}/share", own) if own < 1 else 1 for p, own in around)

    def costs(self, length: int, input_length: int = 0) -> Iterator[Cost]:
        traced = tuple(f"{path}/" for path, layer in self._layers.items() if _is_traced(layer))
        for path, layer in self._layers.items():
            whole = input_length if input_length and path.startswith("encoder") else length
            own = math.ceil(self.share(path) * whole)
            flops = layer.mixing_flops(own)
            # The trace of a layer covers those inside it.
            if f"{path}/" in traced and not path.startswith(traced):
                flops += undeclared_flops(layer, self._width(path), own, self._image_shape(own))
            yield Cost(path, flops)
        for path, param in layer_variables(self._model, nnx.Param).items():
            owner, shape = path, shape_of(param)
            while owner and owner not in self._layers:
                owner = owner.rpartition("/")[0]
            if _is_routed(self._layers.get(owner), path, param):
                yield Cost(
                    path, matmul_flops(param), owner, active_size(param) / math.prod(shape[1:])
                )
            else:
                yield Cost(path, matmul_flops(param))

    def _width(self, path: str) -> int:
        """Returns that of the stack which holds this layer."""
        stack = self._layers.get(path.rpartition("/")[0])
        return stack.width if isinstance(stack, Stack) else self._model.config.hidden_size

    def _image_shape(self, length: int) -> Shape:
        """Returns that of the model's grid which is nearest to this length, if it has a grid."""
        modules = (module for _, module in nnx.iter_modules(self._model))
        shapes = [m.grid.shape for m in modules if isinstance(m, Pixels | ImageInput)]
        return min(shapes, key=lambda shape: abs(math.prod(shape) - length), default=None)

    def of_row(self, task: Task, length: int, input_length: int) -> float:
        """Forward, if each router takes the experts that it expects to."""
        return sum(self.share(c.path) * c.flops for c in self._row(task, length, input_length))

    def change(self, task: Task, length: int, input_length: int, means: Mapping[str, Any]) -> Any:
        """What the routing that a step's `means` describe adds to that. For `top_k` it is 0."""
        total: Any = 0.0
        for cost in self._row(task, length, input_length):
            used = means.get(f"{cost.routed_by}/{EXPERTS_PER_TOKEN}", cost.expected)
            ratio = used / round(cost.expected, 6) if cost.routed_by else 1
            total += cost.flops * (self.share(cost.path, means) * ratio - self.share(cost.path))
        return total

    def _row(self, task: Task, length: int, input_length: int) -> list[Cost]:
        if (key := (task, length, input_length)) not in self._rows:
            sizes = task, length, input_length
            seen = self._model.tokens_through("encoder", *sizes)
            self._rows[key] = [
                cost._replace(flops=cost.flops * self._model.tokens_through(cost.path, *sizes))
                for cost in self.costs(length, seen)
                if cost.flops
            ]
        return self._rows[key]
