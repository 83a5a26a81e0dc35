"""The mixture-of-experts layer: routing decides, the kernel computes, the mesh moves."""

import functools
import math
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from moe_transformer.core.config import Experiment, Section
from moe_transformer.core.context import Context
from moe_transformer.core.errors import UserError
from moe_transformer.core.parameters import (
    KernelParam,
    is_param,
    matmul_flops,
    variables,
    weight,
)
from moe_transformer.core.registry import register
from moe_transformer.core.sharding import shards
from moe_transformer.kernels.choice import Kernels
from moe_transformer.kernels.linear import project
from moe_transformer.kernels.moe.ffn import add_output_bias
from moe_transformer.layers.ffn import FFN, UnitsConfig
from moe_transformer.layers.layer import EXPERTS_PER_TOKEN, Layer, State, Stats
from moe_transformer.layers.moe.expert_parallel import run_experts
from moe_transformer.layers.moe.experts import Expert, MoEConfig
from moe_transformer.layers.moe.routed import (
    chosen_ids,
    routing_stats,
    routing_traces,
    usage,
    with_replay,
)
from moe_transformer.layers.norms import NormConfig
from moe_transformer.routing.capacity import limit


class WithExperts(Layer):
    sections: ClassVar[tuple[type[Section], ...]] = (MoEConfig,)

    def __init__(self, config: Experiment, width: int, rngs: nnx.Rngs):
        self.is_fine_grained = config[MoEConfig].granularity > 1
        config = config.override({"moe": config[MoEConfig].fine_grained()})
        self.config = moe = config[MoEConfig]
        self.expert: Expert = register.expert[moe.expert](config)
        expected = self.add_routing(config, width, rngs)
        active = ((moe.dense_twin and moe.twin_experts) or expected) / moe.num_experts

        inner = moe.latent_size or width

        def matrix(fan_in: int, fan_out: int, *axes: str | None, shared: bool = False) -> nnx.Param:
            shape, axes = (moe.num_experts, fan_in, fan_out), axes or (None, None)
            if shared:
                w = weight(rngs, shape[1:], axes)
                w.set_metadata(uses=active * moe.num_experts)
                return w
            return weight(rngs, shape, ("experts", *axes), active=active, diet=moe.diet)

        def bias(size: int, axis: str | None) -> nnx.Param:
            zeros = jnp.zeros((moe.num_experts, size))
            return KernelParam(zeros, axes=("experts", axis), active=active, lookup=True)

        weights = self.expert.weights(inner, matrix)
        if moe.bias:
            names = ("b_in", "b_gate") if moe.gated else ("b_in",)
            weights |= {name: bias(moe.hidden_sizes[0], "hidden") for name in names}
            self.b_out = bias(inner, None)  # Apart, or each piece of a hidden axis would add it.
        self.weight_names = tuple(weights)
        for name, value in weights.items():
            setattr(self, name, nnx.data(value))
        if moe.latent_size:
            self.w_latent_in = weight(rngs, (width, inner), ("width", None))
            self.w_latent_out = weight(rngs, (inner, width), (None, "width"))
        if moe.branch_norms:
            self.normalizes_input = True
            shared = ("shared_in", "shared_out") if moe.shared_size else ()
            for branch in ("routing", "experts_in", "experts_out", *shared):
                setattr(self, f"{branch}_norm", config[NormConfig].build(width, rngs))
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
        return self._experts(x_BxLxD, ids_BxLxK, gates_BxLxK, context, None)[0]

    def _experts(
        self, x_BxLxD: Array, ids_BxLxK: Array, gates_BxLxK: Array, context: Context, held: Any
    ) -> tuple[Array, Any]:
        run: Any = functools.partial(run_experts, self.expert, context.kernels or Kernels())
        if self.config.diet:
            run = jax.checkpoint(run)
        if self.config.latent_size:
            x_BxLxD = project(x_BxLxD, self.w_latent_in)
        y_BxLxD, held = run(x_BxLxD, ids_BxLxK, gates_BxLxK, self._weights(), held)
        if self.config.bias:
            y_BxLxD = add_output_bias(y_BxLxD, ids_BxLxK, gates_BxLxK, self.b_out[...])
        return project(y_BxLxD, self.w_latent_out) if self.config.latent_size else y_BxLxD, held

    def _shared_units(self, x_BxLxD: Array) -> Array | None:
        """Where tokens travel, the shared expert's two halves run as they leave and return."""
        if not self.config.shared_size or shards("experts", jax.sharding.get_abstract_mesh()) == 1:
            return None
        return self.shared.hidden_units(self._normed("shared_in", x_BxLxD))

    def plus_shared(
        self, y_BxLxD: Array, x_BxLxD: Array, context: Context, units_BxLxF: Array | None = None
    ) -> Array:
        y_BxLxD = self._normed("experts_out", y_BxLxD)
        if not self.config.shared_size:
            return y_BxLxD
        x_BxLxD = self._normed("shared_in", x_BxLxD)
        if units_BxLxF is None:
            shared_BxLxD = self.shared(x_BxLxD, context)[0]
        else:
            shared_BxLxD = project(units_BxLxF, self.shared.w_out)
        shared_BxLxD = self._normed("shared_out", shared_BxLxD)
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

    def _normed(self, branch: str, x_BxLxD: Array) -> Array:
        """Under `moe.branch_norms`."""
        if not self.config.branch_norms:
            return x_BxLxD
        return getattr(self, f"{branch}_norm")(x_BxLxD).astype(x_BxLxD.dtype)

    def _weights(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.weight_names}


def _dense(config: Experiment, width: int, hidden: int, rngs: nnx.Rngs) -> FFN:
    """Of the form of an expert."""
    moe = config[MoEConfig]
    form = moe.model_dump(include={*UnitsConfig.model_fields})
    form |= {"dropout": 0, "blocks": 1, "tasks": 1}
    return FFN(config.override({"ffn": form | {"hidden_size": hidden}}), width, rngs)


@register.layer("moe")
class MoE(WithExperts):
    """Sends each token to k experts, and adds their outputs by its gates."""

    capacity: int | None = None

    def add_routing(self, config: Experiment, width: int, rngs: nnx.Rngs) -> float:
        moe = self.config
        self.router = moe.build_router(config, width, rngs)
        self._loss_weights = moe.loss_weights(self.router)
        if self.is_fine_grained and self.router.k != moe.k:
            raise UserError(f"moe.granularity multiplies k, and the router {moe.router} fixes it.")
        if moe.capacity_factor:
            if not self.router.tokens_choose:
                raise UserError(f"the router {moe.router} takes no moe.capacity_factor.")
            # Of the configured length and not the array's, so that decoding drops the same tokens.
            tokens = moe.capacity_factor * config.train.seq_len
            self._slots = tokens * self.router.k
            self._share_slots(moe.num_experts)
            self.block_sizes = (math.ceil(tokens),)
            self.breaks = {"packing_blind": "the documents of a row share an expert's slots"}
        return self.router.expected_experts()

    def _share_slots(self, experts: int) -> None:
        self.capacity = max(math.ceil(round(self._slots / experts, 6)), 1)

    def __call__(
        self, x_BxLxD: Array, context: Context, state: State = None
    ) -> tuple[Array, State, Stats]:
        scored_BxLxD = self._normed("routing", x_BxLxD.astype(jnp.float32))
        if self.config.branch_norms:  # A vector of length 1, before its learned scale.
            scored_BxLxD *= x_BxLxD.shape[-1] ** -0.5
        routing, own_BxLxD = self.router(scored_BxLxD, context), self._normed("experts_in", x_BxLxD)
        routing, stats = with_replay(self, routing, context)
        stats |= routing_stats(self, routing, context)
        if self.capacity:
            asked = stats.counts["experts"].sum()
            routing, taken_BxE = limit(routing, context, self.capacity, state)
            dropped = asked - routing.counts(context.valid).sum()
            stats |= Stats(means={"drop_rate": dropped / jnp.maximum(asked, 1)})
            state = None if state is None else taken_BxE
        ids_BxLxK, gates_BxLxK = chosen_ids(self.router, routing, context), routing.gates
        stats |= routing_traces(ids_BxLxK, gates_BxLxK, routing.logits, context)
        is_zero_BxLxK = ids_BxLxK >= self.config.num_experts
        ids_BxLxK = jnp.where(is_zero_BxLxK, -1, ids_BxLxK)
        units = self._shared_units(x_BxLxD)
        y_BxLxD, units = self._experts(own_BxLxD, ids_BxLxK, gates_BxLxK, context, units)
        if routing.logits.shape[-1] > self.config.num_experts:
            passed_BxLx1 = gates_BxLxK.sum(-1, where=is_zero_BxLxK, keepdims=True)
            y_BxLxD += (passed_BxLx1 * own_BxLxD).astype(y_BxLxD.dtype)
        if context.trace == "routing":
            stats |= Stats(traces={EXPERTS_PER_TOKEN: (ids_BxLxK >= 0).sum(-1, dtype=jnp.float32)})
        if context.trace == "saliency":
            stats |= self._saliency(own_BxLxD, ids_BxLxK, gates_BxLxK, context)
        y_BxLxD = self.plus_shared(y_BxLxD, x_BxLxD, context, units)
        return y_BxLxD, state, stats | usage(ids_BxLxK, context)

    def _saliency(
        self, x_BxLxD: Array, ids_BxLxK: Array, gates_BxLxK: Array, context: Context
    ) -> Stats:
        """The norm of each choice's gated output."""

        def norms(choice: Any) -> Array:
            ids_BxL, gates_BxL = choice
            y_BxLxD = self.experts(x_BxLxD, ids_BxL[..., None], gates_BxL[..., None], context)
            return jnp.linalg.norm(y_BxLxD.astype(jnp.float32), axis=-1)

        norms_KxBxL = jax.lax.map(norms, [jnp.moveaxis(a, -1, 0) for a in (ids_BxLxK, gates_BxLxK)])
        return Stats(traces={"expert_ids": ids_BxLxK, "norms": jnp.moveaxis(norms_KxBxL, 0, -1)})

    def init_state(self, context: Context, max_length: int, dtype: Any) -> State:
        """Each expert's slots in use."""
        shape = len(context.positions), max(self.config.num_experts, self.router.num_experts)
        return jnp.zeros(shape, jnp.int32) if self.capacity else None

    @classmethod
    def sections_used(cls, config: Experiment) -> tuple[type[Section], ...]:
        return (*super().sections_used(config), *register.router[config[MoEConfig].router].sections)
