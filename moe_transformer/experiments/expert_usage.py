"""Measures how often each expert is chosen and how much it adds, wherever its layer is nested."""

import dataclasses
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx
from jax import Array

from moe_transformer.core.context import Context
from moe_transformer.core.errors import UserError
from moe_transformer.core.progress import progress
from moe_transformer.core.registry import register
from moe_transformer.distributed import cluster
from moe_transformer.layers import State, Stats
from moe_transformer.layers.moe.layer import MoE
from moe_transformer.models import Batch, Model
from moe_transformer.models.by_layer import for_each, in_model_order, layer_modules, shared_modules
from moe_transformer.runs import Run
from moe_transformer.training.multi_token import MultiToken


class Usage(NamedTuple):
    choices_E: np.ndarray
    norms_E: np.ndarray
    """The norms of each expert's gated outputs, summed over those choices."""


def moe_layers(model: Model) -> dict[str, MoE]:
    """Returns them by path, in the model's order."""
    layers = {path: layer for path, layer in layer_modules(model).items() if isinstance(layer, MoE)}
    return {path: layers[path] for path in in_model_order(model, layers)}


def expert_usage(run: Run, batches: Sequence[Batch], *, norms: bool = True) -> dict[str, Usage]:
    """Runs the batches, and returns each layer's usage by its path.

    Each layer reports straight to the host, as a plug-in around it may rename or drop its
    statistics, or call it more than once. Without `norms`, the experts run once and not twice.
    """
    if run.mesh.shape["stage"] > 1:  # A stage that waits runs its layers too, and would report.
        raise UserError("experts cannot be measured on stages. Give their devices to --mesh fsdp.")
    layers = moe_layers(model := nnx.clone(run.model))
    totals = [np.zeros((2, layer.config.num_experts)) for layer in layers.values()]
    lock = threading.Lock()

    def record(number: Array, ids_BxLxK: Array, norms_BxLxK: Array) -> None:
        ids, sizes = np.asarray(ids_BxLxK), np.asarray(norms_BxLxK)
        choices_E, norms_E = totals[int(number)]
        with lock:
            np.add.at(choices_E, ids[ids >= 0], 1)
            np.add.at(norms_E, ids[ids >= 0], sizes[ids >= 0])

    for layer, paths in list(shared_modules(model)):
        if isinstance(layer, MoE):
            layer.__class__ = _reporting(type(layer), record, norms)
            layer.number = for_each(paths, lambda path: np.int32(list(layers).index(path)))  # type: ignore[attr-defined]

    @jax.jit
    def forward(model: Model, batch: Batch) -> None:
        objective = register.objective[run.config.train.objective]
        if isinstance(objective, type) and issubclass(objective, MultiToken):
            # Only it calls the predictors. With no key, they run as in evaluation.
            objective(run.config)(model, batch, None)  # type: ignore[arg-type]
        else:
            model(batch)

    with jax.set_mesh(run.mesh):
        for batch in progress("measuring the experts", "batches", batches):
            forward(model, batch)
            jax.effects_barrier()
    summed = (np.sum(cluster.gather(total.tolist()), 0) for total in totals)
    return {path: Usage(*total) for path, total in zip(layers, summed, strict=True)}


def _reporting(kind: Any, record: Callable[[Array, Array, Array], None], norms: bool) -> type[MoE]:
    """Makes a subclass that passes its `number`, its choices and their norms to `record`."""

    class Reporting(kind):
        def __call__(
            self, x_BxLxD: Array, context: Context, state: State = None
        ) -> tuple[Array, State, Stats]:
            tracing = context.replace(trace="saliency")
            y_BxLxD, state, stats = super().__call__(x_BxLxD, tracing, state)
            if "norms" in stats.traces:  # A plug-in's subclass may have a call of its own.
                ids_BxLxK = stats.traces["expert_ids"]
                norms_BxLxK = stats.traces["norms"] if norms else 0.0 * ids_BxLxK
                jax.debug.callback(record, self.number[...], ids_BxLxK, norms_BxLxK)
            return y_BxLxD, state, dataclasses.replace(stats, traces={})

    return Reporting
