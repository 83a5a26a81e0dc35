"""The real TPU compiler accepts the kernel: its layouts, and its vector and scalar memory."""

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from moe_transformer.core.sharding import MESH_AXES
from moe_transformer.distributed.topology import Topology
from moe_transformer.kernels import ACTIVATIONS, expert_ffn
from moe_transformer.training.trainer import Trainer
from tests.kernels.test_experts import with_gradients
from tests.tiny import tiny

pytest.importorskip("libtpu", reason="libtpu, the TPU compiler, is not installed")

CHIPS = ["v5e:2x2", "v5p:2x2x1", "v6e:2x2", "tpu7x:2x2x1"]
# Tokens, width, hidden, local experts, k. More tokens than fill a tile change only the grid.
SIZES = {
    "mixtral": (1024, 4096, 14336, 8, 2),
    "olmoe": (1280, 2048, 1024, 64, 8),
    "deepseek_v3": (512, 7168, 2048, 16, 8),
}


def compiled(chip, size, x_dtype="bfloat16", w_dtype="bfloat16", gated=True, activation="silu"):
    tokens, width, hidden, experts, k = size
    mesh = Mesh(np.array(Topology.parse(chip).compile_only_devices()[:1]), ("data",))

    def array(dtype, *shape):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, PartitionSpec()))

    arrays = {
        "x": array(x_dtype, tokens, width),
        "gates": array("float32", tokens, k),
        "w_in": array(w_dtype, experts, width, hidden),
        "w_gate": array(w_dtype, experts, width, hidden) if gated else None,
        "w_out": array(w_dtype, experts, hidden, width),
    }

    def both_passes(ids, arrays):
        return with_gradients(
            lambda a: expert_ffn(expert_ids=ids, **a, activation=activation), arrays
        )

    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        return jax.jit(both_passes).lower(array("int32", tokens, k), arrays).compile()


def assert_has_both_kernels(program):
    calls = [line for line in program.as_text().splitlines() if "tpu_custom_call" in line]
    for name in ("experts_forward", "experts_backward"):
        assert any(name in line for line in calls)


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.slow
def test_real_sizes(chip, size):
    assert_has_both_kernels(compiled(chip, SIZES[size]))


def test_65536_tokens_fit_scalar_memory_and_are_not_copied():
    tokens, width, _, _, k = size = (65536, 2048, 128, 64, 8)
    program = compiled("v6e:2x2", size, gated=False)
    assert_has_both_kernels(program)
    assert program.memory_analysis().temp_size_in_bytes < tokens * k * width * 2


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_one_float32_token_of_an_awkward_width(activation):
    size = (1, 100, 70, 3, 2)
    assert_has_both_kernels(compiled("v5e:2x2", size, "float32", "float32", True, activation))


def compiled_step(settings, mesh):
    return Trainer(tiny(settings), 11, mesh).lower().compile()


@pytest.mark.slow
def test_a_whole_training_step_on_four_chips():
    mesh = Mesh(
        np.array(Topology.parse("v5e:2x2").compile_only_devices()).reshape(2, 1, 2, 1, 1), MESH_AXES
    )
    assert_has_both_kernels(compiled_step({"model.dtype": "bfloat16"}, mesh))


@pytest.mark.slow
def test_a_training_step_with_fused_and_sparse_attention():
    mesh = Mesh(
        np.array(Topology.parse("v5e:2x2").compile_only_devices()).reshape(2, 1, 1, 2, 1), MESH_AXES
    )
    layers = {"model.layers": "global,local[tile=8],lsh[tile=8]", "model.dtype": "bfloat16"}
    assert "splash" in compiled_step(layers, mesh).as_text()
