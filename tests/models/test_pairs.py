"""Every layer and router, in every body that can hold it, on a mesh and under each decoder.

The programs are traced and not run: `moe check` has the numbers of each layer, mesh and cache.
"""

import functools

import jax
import jax.numpy as jnp
import pytest

from moe_transformer import register
from moe_transformer.core.sharding import make_mesh
from moe_transformer.core.tasks import Label
from moe_transformer.decoding.cached import search
from moe_transformer.models.model import resolve
from moe_transformer.training.trainer import Trainer
from tests.bodies import BODIES, body_config, decoded
from tests.experiments.test_built_ins import SMALL, built_in

LAYERS = [
    *(f"{n}(ffn)" if register.layer[n].wraps else n for n in built_in(register.layer)),
    *(f"moe[router={name}]" for name in built_in(register.router)),
]
READ_AN_ENCODER = {"cross", "attention_lstm"}
NOT_CAUSAL = {"soft_moe", "moe[router=expert_choice]"}
NEED_A_VOLUME = {"conv3d", "pool3d", "coarse3d(ffn)"}
HASH_IDS = {"moe[router=hash]", "ngram"}


def string(without):
    return ",".join(layer for layer in LAYERS if layer not in without)


STACKS = {
    "attention_lm_moe": {"model.layers": string(READ_AN_ENCODER | NOT_CAUSAL)},
    "aligned": {"model.layers": string(READ_AN_ENCODER)},
    "transformer_moe": {"model.layers": string(NOT_CAUSAL)},
    # Its decoder is that of transformer_moe. An image's patches have no ids to hash.
    "multimodel": {"model.encoder_layers": string(READ_AN_ENCODER | NEED_A_VOLUME | HASH_IDS)},
    # local_2d orders an image by blocks, and conv2d by rows. tests/bodies.py trains the former.
    "image_transformer": {
        "model.layers": string(READ_AN_ENCODER | NOT_CAUSAL | NEED_A_VOLUME | {"local_2d"})
    },
}


@pytest.mark.parametrize("body", built_in(register.model))
@pytest.mark.slow
def test_a_body_takes_every_layer_and_router(body):
    config = resolve(body_config(body).override(SMALL | STACKS[body]))
    tasks = register.problem[BODIES[body][0]](config).tasks()
    trainer = Trainer(config, 257, make_mesh("data=2,expert=2,tensor=2"), tasks)
    task, model = tasks[-1], trainer.model(trainer.layout.weights)
    _, batches, _ = arguments = trainer.abstract_arguments(task)
    with jax.set_mesh(trainer.mesh):
        state, stats = jax.eval_shape(trainer.pure.train_step, *arguments)
        assert state.weights.keys() == trainer.layout.weights.keys() and len(stats.counts) >= 8
        if body == "aligned" or isinstance(task.targets, Label):
            return
        batch = jax.tree.map(lambda a: jnp.zeros(a.shape[1:], a.dtype), batches)
        budgets, limits = jnp.ones(8, int), {"end_id": 256, "max_length": 16}
        assert len(jax.eval_shape(lambda *a: decoded(*a, 16), model, batch)) == 8
        beam = functools.partial(search.eval_shape, size=2, length_penalty=0.6, **limits)
        assert beam(model, batch, budgets).shape == (8, 16)
