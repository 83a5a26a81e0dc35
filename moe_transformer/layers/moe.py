"""The mixture-of-experts layer: routing decides, the kernel computes, the mesh moves."""

import functools
import itertools
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import pydantic
from flax import nnx
from jax import Array

from moe_transformer.config import METHOD, Count, Experiment, Section
from moe_transformer.context import Context
from moe_transformer.kernels import expert_ffn
from moe_transformer.kernels.backends import known_backend
from moe_transformer.kernels.trial import trusted_backend
from moe_transformer.kernels.weights import Weights
from moe_transformer.layers.expert_parallel import run_experts
from moe_transformer.layers.ffn import Activation
from moe_transformer.layers.layer import Layer, State, Stats
from moe_transformer.layers.routed import RoutedConfig, routing_stats
from moe_transformer.parameters import is_param, weight
from moe_transformer.registry import register


@register.section("moe")
class MoEConfig(RoutedConfig):
    hidden_sizes: Annotated[tuple[Count, ...], pydantic.Field(min_length=1)] = (256,)
    """The width of each hidden layer of an expert."""
    activation: Activation = "silu"
    """relu, relu2, gelu, gelu_tanh or silu."""
    gated: bool = True
    """Whether an expert's first hidden layer is act(x @ w_gate) * (x @ w_in)."""
    backend: Annotated[str, pydantic.AfterValidator(known_backend), METHOD] = "auto"
    """The expert kernel: auto, tpu, gpu, cpu (which runs on any device) or reference."""
    exchange_slack: Annotated[float, pydantic.Field(ge=1), METHOD] = 1.25
    """A device's buffer for others' tokens, over an even load. An overflow takes another round."""


@register.layer("moe")
class MoE(Layer):
    """Sends each token to k feed-forward experts, and adds their outputs by its gates."""

    sections = (MoEConfig,)

    def __init__(self, config: Experiment, width: int, rngs: nnx.Rngs):
        self.config = moe = config[MoEConfig]
        self.backend = moe.backend
        self.router = moe.build_router(config, width, rngs)

        def experts(fan_in: int, fan_out: int, *axes: str | None) -> nnx.Param:
            shape = (moe.num_experts, fan_in, fan_out)
            return weight(rngs, shape, ("experts", *axes), active=moe.k / moe.num_experts)

        sizes = moe.hidden_sizes
        # Cutting a deeper expert's hidden layers would need a sum across devices between them.
        hidden = "hidden" if len(sizes) == 1 else None
        self.w_in = experts(width, sizes[0], "width", hidden)
        self.w_out = experts(sizes[-1], width, hidden, "width")
        self.w_gate = experts(width, sizes[0], "width", hidden) if moe.gated else None
        self.w_hidden = nnx.List([experts(*s, "width", None) for s in itertools.pairwise(sizes)])

    def __call__(
        self, x_BxLxD: Array, context: Context, state: State = None
    ) -> tuple[Array, State, Stats]:
        routing = self.router(x_BxLxD.astype(jnp.float32), context)
        y_BxLxD = run_experts(
            functools.partial(expert_ffn, activation=self.config.activation, backend=self.backend),
            x_BxLxD,
            jnp.where(context.valid[..., None], routing.expert_ids, -1),
            routing.gates,
            {
                "w_in": self.w_in,
                "w_out": self.w_out,
                "w_gate": self.w_gate,
                "w_hidden": list(self.w_hidden),
            },
            self.config.exchange_slack,
        )
        return y_BxLxD, state, routing_stats(self.config, self.router, routing, context)

    def choose_kernel(self, dtype: Any) -> str:
        params: Any = Weights(self.w_in, self.w_gate, tuple(self.w_hidden), self.w_out)  # type: ignore
        w = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), params, is_leaf=is_param)
        self.backend = trusted_backend(self.config.backend, dtype, w, self.config.activation)
        return f"{self.backend} expert kernel"

    @classmethod
    def sections_used(cls, config: Experiment) -> tuple[type[Section], ...]:
        return (*cls.sections, *register.router[config[MoEConfig].router].sections)
