"""The steps and layers that are lowered for accelerators in CI, and compiled for GPUs apart."""

import jax

import moe_transformer as moe
from moe_transformer.kernels import expert_ffn

BLOCKS = 2
LAYERS = {"olmoe": (8192, 2048, 1024, 64, 8), "mixtral": (8192, 4096, 14336, 8, 2)}
"""Tokens, width, hidden, experts and k."""


def step_config(settings=None):
    small = {"model.layers": "global,moe,local,moe", "model.hidden_size": 256}
    small |= {"attention.num_heads": 2, "train.seq_len": 2048, "moe.num_experts": 16}
    return moe.hparams("attention_lm_moe_gpu").override(small | (settings or {}))


def traced_layer(name, backend, sharding=None):
    """Forward and backward, in bfloat16."""
    t, d, f, e, k = LAYERS[name]

    def both_passes(ids, dy, *inputs):
        def ffn(x, gates, w_in, w_gate, w_out):
            return expert_ffn(x, ids, gates, w_in, w_out, w_gate=w_gate, backend=backend)

        y, vjp = jax.vjp(ffn, *inputs)
        return y, vjp(dy)

    shapes = (t, k), (t, d), (t, d), (t, k), (e, d, f), (e, d, f), (e, f, d)
    dtypes = ["int32"] + ["bfloat16"] * 6
    arrays = (jax.ShapeDtypeStruct(*a, sharding=sharding) for a in zip(shapes, dtypes, strict=True))
    return jax.jit(both_passes).trace(*arrays)
