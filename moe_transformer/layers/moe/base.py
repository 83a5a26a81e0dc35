"""The part of a layer that holds experts and runs them on the mesh, however they are chosen."""

import functools
from typing import Any, ClassVar

import jax
from flax import nnx
from jax import Array

from moe_transformer.config import Experiment, Section
from moe_transformer.context import Context
from moe_transformer.layers.ffn import FFN
from moe_transformer.layers.layer import Layer
from moe_transformer.layers.moe.expert_parallel import run_experts
from moe_transformer.layers.moe.experts import Expert, MoEConfig
from moe_transformer.parameters import is_param, matmul_flops, variables, weight
from moe_transformer.registry import register


class WithExperts(Layer):
    sections: ClassVar[tuple[type[Section], ...]] = (MoEConfig,)

    def __init__(self, config: Experiment, width: int, rngs: nnx.Rngs):
        self.is_fine_grained = config[MoEConfig].granularity > 1
        config = config.override({"moe": config[MoEConfig].fine_grained()})
        self.config = moe = config[MoEConfig]
        self.expert: Expert = register.expert[moe.expert](config)
        active = self.add_routing(config, width, rngs) / moe.num_experts

        def matrix(fan_in: int, fan_out: int, *axes: str | None) -> nnx.Param:
            shape, axes = (moe.num_experts, fan_in, fan_out), axes or (None, None)
            return weight(rngs, shape, ("experts", *axes), active=active, diet=moe.diet)

        weights = self.expert.weights(width, matrix)
        self.weight_names = tuple(weights)
        for name, value in weights.items():
            setattr(self, name, nnx.data(value))
        if moe.shared_size:
            self.shared = _dense(config, width, moe.shared_size, rngs)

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

    def experts(self, x_BxLxD: Array, ids_BxLxK: Array, gates_BxLxK: Array) -> Array:
        slack, exchange = self.config.exchange_slack, self.config.exchange
        run = functools.partial(run_experts, self.expert, slack=slack, exchange=exchange)
        inputs = x_BxLxD, ids_BxLxK, gates_BxLxK, self._weights()
        return (jax.checkpoint(run) if self.config.diet else run)(*inputs)

    def plus_shared(self, y_BxLxD: Array, x_BxLxD: Array, context: Context) -> Array:
        return y_BxLxD + self.shared(x_BxLxD, context)[0] if self.config.shared_size else y_BxLxD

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
    form = {"activation": moe.activation, "gated": moe.gated, "dropout": 0, "blocks": 1, "tasks": 1}
    return FFN(config.override({"ffn": form | {"hidden_size": hidden}}), width, rngs)
