"""The part of a layer that holds experts and runs them on the mesh, however they are chosen."""

import functools
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from moe_transformer.core.config import Experiment, Section
from moe_transformer.core.context import Context
from moe_transformer.core.parameters import (
    KernelParam,
    is_param,
    matmul_flops,
    variables,
    weight,
)
from moe_transformer.core.registry import register
from moe_transformer.kernels.choice import Kernels
from moe_transformer.kernels.linear import project
from moe_transformer.kernels.moe.ffn import add_output_bias
from moe_transformer.layers.ffn import FFN, UnitsConfig
from moe_transformer.layers.layer import Layer
from moe_transformer.layers.moe.expert_parallel import run_experts
from moe_transformer.layers.moe.experts import Expert, MoEConfig


class WithExperts(Layer):
    sections: ClassVar[tuple[type[Section], ...]] = (MoEConfig,)

    def __init__(self, config: Experiment, width: int, rngs: nnx.Rngs):
        self.is_fine_grained = config[MoEConfig].granularity > 1
        config = config.override({"moe": config[MoEConfig].fine_grained()})
        self.config = moe = config[MoEConfig]
        self.expert: Expert = register.expert[moe.expert](config)
        expected = self.add_routing(config, width, rngs)
        active = ((moe.dense_twin and moe.twin_experts) or expected) / moe.num_experts

        def matrix(fan_in: int, fan_out: int, *axes: str | None) -> nnx.Param:
            shape, axes = (moe.num_experts, fan_in, fan_out), axes or (None, None)
            return weight(rngs, shape, ("experts", *axes), active=active, diet=moe.diet)

        def bias(size: int, axis: str | None) -> nnx.Param:
            zeros = jnp.zeros((moe.num_experts, size))
            return KernelParam(zeros, axes=("experts", axis), active=active, lookup=True)

        weights = self.expert.weights(width, matrix)
        if moe.bias:
            names = ("b_in", "b_gate") if moe.gated else ("b_in",)
            weights |= {name: bias(moe.hidden_sizes[0], "hidden") for name in names}
            self.b_out = bias(width, None)  # Apart, or each piece of a hidden axis would add it.
        self.weight_names = tuple(weights)
        for name, value in weights.items():
            setattr(self, name, nnx.data(value))
        if moe.shared_size:
            self.shared = _dense(config, width, moe.shared_size, rngs)
            if moe.shared_gate:
                self.w_shared_gate = weight(rngs, (width, 1), (None, None))

    @classmethod
    def build(cls, config: Experiment, width: int, rngs: nnx.Rngs) -> Layer:
        if not (moe := config[MoEConfig]).dense_twin:
            return cls(config, width, rngs)
        sparse = jax.eval_shape(lambda: cls(config, width, nnx.Rngs(0)))
        flops = sum(map(matmul_flops, variables(sparse, nnx.Param).values()))
        flops += sparse.mixing_flops(config.train.seq_len)
        hidden = flops / (2 * width * (3 if moe.gated else 2))
        # A multiple of 8 is fair to the twin's matmuls, and lets a mesh shard them.
        return _dense(config, width, max(8 * round(hidden / 8), 8), rngs)

    def add_routing(self, config: Experiment, width: int, rngs: nnx.Rngs) -> float:
        """Makes what chooses the experts, and returns how many of them run for each token."""
        raise NotImplementedError

    def experts(
        self, x_BxLxD: Array, ids_BxLxK: Array, gates_BxLxK: Array, context: Context
    ) -> Array:
        """Returns the sum of the chosen experts' outputs, each times its gate."""
        run: Any = functools.partial(run_experts, self.expert, context.kernels or Kernels())
        if self.config.diet:
            run = jax.checkpoint(run)
        y_BxLxD = run(x_BxLxD, ids_BxLxK, gates_BxLxK, self._weights())
        if not self.config.bias:
            return y_BxLxD
        return add_output_bias(y_BxLxD, ids_BxLxK, gates_BxLxK, self.b_out[...])

    def plus_shared(self, y_BxLxD: Array, x_BxLxD: Array, context: Context) -> Array:
        if not self.config.shared_size:
            return y_BxLxD
        shared_BxLxD = self.shared(x_BxLxD, context)[0]
        if self.config.shared_gate:
            shared_BxLxD *= jax.nn.sigmoid(project(x_BxLxD, self.w_shared_gate))
        return y_BxLxD + shared_BxLxD

    def choose_kernel(self, dtype: Any) -> str | None:
        shapes = jax.tree.map(
            lambda w: jax.ShapeDtypeStruct(w.shape, w.dtype), self._weights(), is_leaf=is_param
        )
        return self.expert.choose_kernel(dtype, shapes)

    @classmethod
    def sections_used(cls, config: Experiment) -> tuple[type[Section], ...]:
        return (*cls.sections, *register.expert[config[MoEConfig].expert].sections)

    def _weights(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.weight_names}


def _dense(config: Experiment, width: int, hidden: int, rngs: nnx.Rngs) -> FFN:
    """Of the form of an expert."""
    moe = config[MoEConfig]
    form = moe.model_dump(include={*UnitsConfig.model_fields})
    form |= {"dropout": 0, "blocks": 1, "tasks": 1}
    return FFN(config.override({"ffn": form | {"hidden_size": hidden}}), width, rngs)
