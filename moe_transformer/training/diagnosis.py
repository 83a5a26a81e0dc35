"""Finds where a step stopped being finite."""

import math

import jax
import numpy as np
from jax import Array

from moe_transformer.core.parameters import Arrays
from moe_transformer.models import Batch
from moe_transformer.models.by_layer import layer_order
from moe_transformer.models.stack import OUTPUT_RMS
from moe_transformer.training.step import Hyper, TrainState
from moe_transformer.training.trainer import Trainer


def first_fault(trainer: Trainer, state: TrainState, batch: Batch, done: int) -> str:
    """Takes the step again, and looks at the weights, the forward pass and the backward pass."""

    @jax.jit
    def probe(state: TrainState, batch: Batch, hyper: Hyper) -> tuple[Array, Arrays, Array]:
        grads, _, stats = trainer.pure.gradients(state, batch, hyper, probe=True)
        return norms(state.weights), stats.means | stats.losses, norms(grads)

    norms, layers = trainer.pure.norms, layer_order(trainer.abstract_model)
    arguments = state, trainer.shard_batch(batch), trainer.hyper(done)
    with jax.set_mesh(trainer.mesh):
        sizes, values, grads = jax.device_get(probe(*arguments))
    suspects = [
        *((f"the weights' norm in {name}", n) for name, n in norms.named(sizes).items()),
        *((f"the output of {name}", values.get(f"{name}/{OUTPUT_RMS}", 0)) for name in layers),
        *((f"the {name}", np.sum(value)) for name, value in values.items()),
        *((f"the gradient of {name}", n) for name, n in reversed(norms.named(grads).items())),
    ]
    faults = (f"{what} is {float(value)}" for what, value in suspects if not math.isfinite(value))
    return next(faults, "no one layer shows it")
