"""Each memory saver gives the same gradients in less room, by the compiler's own account."""

import functools

import jax
import numpy as np
import pytest
from flax import nnx

from moe_transformer.core.parameters import arrays, with_arrays
from moe_transformer.core.sharding import make_mesh
from moe_transformer.models import Stack
from moe_transformer.training.trainer import Trainer
from tests.reference.vectors import whole
from tests.tiny import pack, tiny

close = functools.partial(np.testing.assert_allclose, rtol=1e-3, atol=1e-5)
BATCH = pack(*([np.arange(100 + n) % 11] for n in range(8)), length=125)


def compiled(settings, vocab_size=11):
    trainer = Trainer(tiny({"train.seq_len": 125} | settings), vocab_size, make_mesh("data=1"))
    program = jax.jit(trainer.pure.gradients).lower(*trainer.abstract_arguments()).compile()
    return trainer, program, program.memory_analysis().temp_size_in_bytes


@pytest.mark.parametrize(
    ("key", "hidden_size", "vocab_size"),
    [("ffn.chunks", 1024, 11), ("model.output_chunks", 16, 2048)],
)
def test_chunks(key, hidden_size, vocab_size):
    settings = {"model.layers": "ffn", "ffn.hidden_size": hidden_size, "train.z_loss": 0.1}
    trainer, plain, before = compiled(settings, vocab_size)
    _, chunked, after = compiled(settings | {key: 8}, vocab_size)
    arguments = (
        trainer.init(),
        trainer.shard_batch(BATCH) | {"task": trainer.tasks[0]},
        trainer.hyper(0),
    )
    jax.tree.map(close, chunked(*arguments), plain(*arguments))
    assert after < before / 4


@pytest.mark.parametrize(("diet", "bytes_a_parameter"), [(False, 17), (True, 12)])
def test_being_able_to_skip_a_step_costs_no_memory(diet, bytes_a_parameter):
    sizes = {"model.layers": "moe*2", "model.hidden_size": 512, "moe.hidden_sizes": 2048}
    trainer = Trainer(
        tiny(sizes | {"moe.num_experts": 64, "moe.diet": diet}), 11, make_mesh("data=1")
    )
    memory = trainer.lower().compile().memory_analysis()
    held = memory.argument_size_in_bytes + memory.temp_size_in_bytes
    assert held < bytes_a_parameter * trainer.size["params_total"]


def test_the_activations_of_a_reversible_stack_do_not_grow_with_depth():
    def growth(form):
        settings = {"ffn.hidden_size": 16, "model.scan_repeats": 2, "model.remat": "full"}
        deep, shallow = (compiled(settings | {"model.layers": form % n})[2] for n in (32, 4))
        return (deep - shallow) / 28

    weights, stream = 4 * 3 * 16 * 16, 4 * 8 * 125 * 16
    assert growth("ffn*%d") > 0.99 * stream
    assert growth("reversible(ffn*%d)") < 4 * weights < stream / 4


def test_reversible_gradients_are_those_of_the_same_two_streams_kept_in_memory():
    config = tiny({"model.scan_repeats": 2, "attention.dropout": 0.1})
    layers = "reversible((cross,moe[router=sigmoid])*2,global+ffn)"
    stack = Stack(config, 16, nnx.Rngs(0), layers)
    x, memory = np.random.default_rng(0).standard_normal((2, 2, 6, 16), np.float32)

    def loss(params, x, memory, keeps):
        module = with_arrays(stack, arrays(stack) | params)
        context = whole(x, train=True, key=jax.random.key(1), memory=memory)
        context = context.replace(memory_segments=context.segments)
        # With a decode state, the layer is a plain loop that JAX differentiates.
        state = jax.tree.map(lambda _: None, module.init_state(context, 6, x.dtype), is_leaf=tuple_)
        y, _, stats = module(x, context, state if keeps else None)
        return (y * x).sum() + 1e3 * sum(stats.losses.values()), (stats, arrays(module))

    def tuple_(node):
        return isinstance(node, tuple)

    grad = jax.jit(jax.grad(loss, (0, 1, 2), has_aux=True), static_argnums=3)
    found, wanted = (grad(arrays(stack, nnx.Param), x, memory, keeps) for keeps in (False, True))
    jax.tree.map(functools.partial(close, atol=1e-4), found, wanted)
    assert found[1][1]["reversible_0/inner/moe_1/router/bias"].any()
