"""Finds where a step stopped being finite."""

import math

import jax
import numpy as np
from jax import Array

from moe_transformer.models import Batch
from moe_transformer.models.stack import SIZE, layer_paths
from moe_transformer.parameters import Arrays
from moe_transformer.training.step import Trainer, TrainState


def first_fault(trainer: Trainer, state: TrainState, batch: Batch, done: int) -> str:
    """Takes the step again, and looks at the weights, the forward pass and the backward pass."""

    @jax.jit
    def probe(weights: Arrays, batches: Batch) -> tuple[Array, Arrays, Array]:
        grads, _, stats = trainer.gradients(weights, batches, done, probe=True)
        norms = trainer.norms
        return norms(trainer.params(weights)), stats.means | stats.losses, norms(grads)

    with jax.set_mesh(trainer.mesh):
        weights = trainer.folded(state).weights
        sizes, values, grads = jax.device_get(probe(weights, trainer.spread(batch)))
    layers = layer_paths(trainer.model(trainer.layout.weights))
    suspects = [
        *((f"the weights' norm in {name}", n) for name, n in trainer.norms.named(sizes).items()),
        *((f"the output of {name}", values.get(f"{name}/{SIZE}", 0)) for name in layers),
        *((f"the {name}", np.sum(value)) for name, value in values.items()),
        *(
            (f"the gradient of {name}", n)
            for name, n in reversed(trainer.norms.named(grads).items())
        ),
    ]
    faults = (f"{what} is {float(value)}" for what, value in suspects if not math.isfinite(value))
    return next(faults, "no one layer shows it")
