"""What one expert computes, and the settings that the layers made of experts share."""

import itertools
from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Literal, Self

import jax
import pydantic
from flax import nnx
from jax import Array

from moe_transformer.core.config import Affects, Count, Experiment, Grows, Needs, Section, name_in
from moe_transformer.core.registry import register
from moe_transformer.core.weights import Weight, is_weight
from moe_transformer.kernels import expert_ffn
from moe_transformer.kernels.choice import Kernels
from moe_transformer.kernels.linear import project, project_grouped
from moe_transformer.kernels.moe.backends import known_backend
from moe_transformer.kernels.moe.ffn import expert_weights
from moe_transformer.kernels.moe.reference import Shapes, among_all_layers
from moe_transformer.kernels.moe.selection import TOKENS, ExpertsSpec
from moe_transformer.layers.ffn import UnitsConfig
from moe_transformer.layers.moe.routed import RoutedConfig

Matrix = Callable[..., nnx.Param]
"""`matrix(fan_in, fan_out, in_axis, out_axis)` declares a matrix that each expert has one of.
With `shared=True`, it is one matrix for them all."""


@register.section("moe")
class MoEConfig(UnitsConfig, RoutedConfig):
    hidden_sizes: Annotated[tuple[Count, ...], pydantic.Field(min_length=1), Grows.WITH_WIDTH] = (
        256,
    )
    """The width of each hidden layer of an expert."""
    latent_size: Annotated[Count | None, Grows.WITH_WIDTH] = None
    """LatentMoE: a narrower width in which the experts work, between two projections that they
    share. The router and a shared expert see the full width."""
    branch_norms: bool = False
    """As in Gemma 4: the router, the experts and a shared expert each normalise the stream
    themselves, and the outputs of the last two are normalised before they are added."""
    bias: bool = False
    """Whether each of an expert's matrices has a bias."""
    expert: Annotated[str, name_in(register.expert)] = "ffn"
    """The registered type of expert."""
    granularity: Count = 1
    """Fine-grained experts: splits each into this many narrower ones, and multiplies k by it."""
    shared_size: Annotated[int, pydantic.Field(ge=0, lt=2**31), Grows.WITH_WIDTH] = 0
    """The hidden width of a feed-forward expert that every token uses. 0 is none."""
    shared_gate: Annotated[bool, Needs("shared_size")] = False
    """Whether that expert's output is multiplied by a sigmoid of the token."""
    diet: Annotated[bool, Affects.RECIPE] = False
    """Whether experts have bfloat16 weights, factored moments and recomputed activations."""
    dense_twin: bool = False
    """Puts in each layer's place a dense FFN of the same FLOPs, those of the router included."""
    twin_experts: Annotated[pydantic.PositiveFloat | None, Needs("dense_twin")] = None
    """The experts a token that the twin is sized for, such as a run's `experts_per_token`."""
    capacity_factor: Annotated[float, pydantic.Field(gt=0, le=1e4)] | None = None
    """An expert's slots in a row, over an even share of `train.seq_len`. By default no limit."""
    backend: Annotated[str, pydantic.AfterValidator(known_backend), Affects.METHOD] = "auto"
    """The expert kernel: auto, tpu, gpu, ragged_dot, tokamax, native, static, cpu, direct or
    reference."""
    exchange: Annotated[Literal["auto", "ragged", "padded"], Affects.METHOD] = "auto"
    """The all-to-all that takes tokens to their experts' devices. padded works on any system."""
    exchange_slack: Annotated[float, pydantic.Field(ge=1), Affects.METHOD] = 1.25
    """A device's buffer for others' tokens, over an even load. An overflow takes another round."""
    exchange_chunks: Annotated[int, pydantic.Field(ge=1, le=64), Affects.METHOD] = 1
    """The chunks of a device's tokens, of which one travels while the experts work on another."""

    @pydantic.model_validator(mode="after")
    def _granularity_divides(self) -> Self:
        if any(size % self.granularity for size in self.hidden_sizes):
            sizes = ",".join(map(str, self.hidden_sizes))
            raise ValueError(
                f"moe.granularity={self.granularity} does not divide moe.hidden_sizes={sizes}."
            )
        return self

    @pydantic.model_validator(mode="after")
    def _options_have_what_they_need(self) -> Self:
        if self.bias and (self.expert != "ffn" or len(self.hidden_sizes) > 1):
            raise ValueError("moe.bias needs moe.expert=ffn, with one hidden layer.")
        return self

    def fine_grained(self) -> dict[str, Any]:
        """The settings that give the same layer at a granularity of 1."""
        parts = self.granularity
        return {
            "num_experts": self.num_experts * parts,
            "k": self.k * parts,
            "hidden_sizes": [size // parts for size in self.hidden_sizes],
            "granularity": 1,
        }


class Expert(nnx.Module):
    """A type of expert. The layer holds the weights, and gives each device its own experts'."""

    sections: ClassVar[tuple[type[Section], ...]] = ()
    """The config sections that it reads, besides `moe`."""

    def __init__(self, config: Experiment):
        self.config = config[MoEConfig]

    def weights(self, width: int, matrix: Matrix) -> dict[str, Any]:
        """By name. The outputs of the pieces of an axis called "hidden" must add up."""
        raise NotImplementedError

    def apply(self, x_NxD: Array, linear: Callable[..., Array], weights: dict[str, Any]) -> Array:
        """[N, D]. `linear(a, w)` multiplies each row of `a` by its own expert's matrix in `w`."""
        raise NotImplementedError

    def __call__(self, x_TxD: Array, ids_TxK: Array, gates_TxK: Array, **weights: Any) -> Array:
        """The gated sum, as from `expert_ffn`. A type with a kernel of its own replaces this."""

        def linear(a_NxI: Array, w: Array) -> Array:
            return project(a_NxI, w) if w.ndim == 2 else project_grouped(a_NxI, w, ids_TxK.ravel())

        y_NxD = self.apply(x_TxD.repeat(ids_TxK.shape[1], 0), linear, weights)
        y_TxKxD = y_NxD.reshape(*ids_TxK.shape, -1) * gates_TxK[..., None]
        return y_TxKxD.sum(1, where=ids_TxK[..., None] >= 0).astype(x_TxD.dtype)

    def _run(
        self, x_TxD: Array, ids_TxK: Array, gates_TxK: Array, weights: Any, *, kernels: Kernels
    ) -> Array:
        """What the layer calls, with a `Weight` for each matrix. It gives `__call__` arrays."""
        are_by_expert = all(w.ndim == 3 for w in jax.tree.leaves(weights, is_leaf=is_weight))
        if are_by_expert and type(self).__call__ is Expert.__call__:  # Only `linear` sees the ids.
            ids_TxK, weights = among_all_layers(ids_TxK, weights)
        arrays = jax.tree.map(Weight.merged, weights, is_leaf=is_weight)
        return self(x_TxD, ids_TxK, gates_TxK, **arrays)

    def choose_kernel(self, dtype: Any, shapes: dict[str, Any]) -> str | None:
        """As a layer's, given its weights' shapes."""
        return None


@register.expert("ffn")
class FFNExpert(Expert):
    """A feed-forward network with one or more hidden layers, on the expert kernel."""

    def weights(self, width: int, matrix: Matrix) -> dict[str, Any]:
        sizes = self.config.hidden_sizes
        # Sharding a deeper expert's hidden layers would need a sum across devices between them.
        hidden = "hidden" if len(sizes) == 1 else None
        return {
            "w_in": matrix(width, sizes[0], "width", hidden),
            "w_out": matrix(sizes[-1], width, hidden, "width"),
            "w_gate": matrix(width, sizes[0], "width", hidden) if self.config.gated else None,
            "w_hidden": [matrix(*pair, "width", None) for pair in itertools.pairwise(sizes)],
        }

    def _run(
        self, x_TxD: Array, ids_TxK: Array, gates_TxK: Array, weights: Any, *, kernels: Kernels
    ) -> Array:
        backend = kernels.of(self._spec(x_TxD, weights, ids_TxK.shape[1]))
        return expert_ffn(
            x_TxD, ids_TxK, gates_TxK, **weights, activation=self.config.units(), backend=backend
        )

    def choose_kernel(self, dtype: Any, shapes: dict[str, Any]) -> str:
        x_TxD = jax.ShapeDtypeStruct((TOKENS, shapes["w_in"].shape[1]), dtype)
        weights = jax.tree.map(Weight, shapes)
        return f"{Kernels().of(self._spec(x_TxD, weights, self.config.k))} expert kernel"

    def _spec(self, x_TxD: Any, weights: dict[str, Any], k: int) -> ExpertsSpec:
        shapes = Shapes.of(x_TxD, w := expert_weights(**weights))
        return ExpertsSpec(self.config.units(), shapes, k, self.config.backend, w.are_plain)
