"""Multi-token prediction (DeepSeek, 2024): small stacks in a chain, each one token further on."""

from collections.abc import Iterator
from typing import Annotated, Any

import jax.numpy as jnp
import pydantic
from flax import nnx
from jax import Array

from moe_transformer.core.batch import Batch
from moe_transformer.core.config import Affects, Experiment, Section
from moe_transformer.core.context import Context
from moe_transformer.core.errors import UserError
from moe_transformer.core.parameters import weight
from moe_transformer.core.registry import register
from moe_transformer.kernels.linear import project
from moe_transformer.layers import Layer, State, Stats
from moe_transformer.layers.norms import NormConfig
from moe_transformer.models import Model
from moe_transformer.models.layer_kinds import stack_sections
from moe_transformer.models.layer_string import Blocks, parse
from moe_transformer.models.one_stack import AttentionLM
from moe_transformer.models.settings import LayerString
from moe_transformer.models.stack import Stack
from moe_transformer.training.objectives import Objective, target_loss


@register.section("mtp")
class MTPConfig(Section):
    affects_by_default = Affects.RECIPE

    depth: Annotated[int, pydantic.Field(ge=1, le=8)] = 1
    """How many tokens after the next are predicted too."""
    layers: LayerString | None = None
    """The layer string of each depth. By default the last two blocks of `model.layers`."""
    weight: Annotated[pydantic.NonNegativeFloat, Affects.NEXT_STEPS] = 0.3
    """That of the depths' mean loss."""


class Predictor(Layer):
    """From the hidden vector before it beside the next token's embedding, to one of its own."""

    def __init__(self, config: Experiment, width: int, rngs: nnx.Rngs, vocab_size: int):
        self.hidden_norm, self.token_norm, self.out_norm = (
            config[NormConfig].build(width, rngs) for _ in range(3)
        )
        self.w_merge = weight(rngs, (2 * width, width), (None, "width"))
        self.inner = Stack(config, width, rngs, _blocks(config))
        self._logit_flops = 2 * width * vocab_size

    def __call__(
        self, x_BxLx2D: Array, context: Context, state: State = None
    ) -> tuple[Array, State, Stats]:
        hidden, token = jnp.split(x_BxLx2D, 2, -1)
        both = jnp.concatenate([self.hidden_norm(hidden), self.token_norm(token)], -1)
        y, _, stats = self.inner(project(both.astype(hidden.dtype), self.w_merge), context)
        return self.out_norm(y).astype(hidden.dtype), state, Stats().merge("inner", stats)

    def mixing_flops(self, length: int) -> float:
        """It uses the model's output table a second time."""
        return self._logit_flops


@register.objective("multi_token")
class MultiToken(Objective):
    """The likelihood, and that of further tokens, which is logged as `mtp_loss`."""

    sections = (MTPConfig,)

    @classmethod
    def sections_used(cls, config: Experiment) -> Iterator[type[Section]]:
        yield from cls.sections
        yield from stack_sections(config, _blocks(config))

    @classmethod
    def extend(cls, config: Experiment, model: Model, rngs: nnx.Rngs) -> None:
        if not (isinstance(model, AttentionLM) and model.causal):
            raise UserError("train.objective=multi_token needs a causal attention_lm_moe model.")
        sizes = config.model.hidden_size, rngs, model.symbols.outputs
        for depth in range(config[MTPConfig].depth):
            setattr(model, f"mtp_{depth}", Predictor(config, *sizes))

    def __call__(self, model: Any, batch: Batch, key: Array) -> tuple[Array, Stats]:
        own, context = self.config[MTPConfig], model.context(batch, key)
        x_BxLxD, _, stats = model(batch, key=key)
        loss, terms = target_loss(self.config, model, x_BxLxD, batch)
        further, added = jnp.zeros(()), jnp.zeros(())
        for depth in range(own.depth):
            name, ahead = f"mtp_{depth}", _ahead(batch, depth + 1)
            inputs = jnp.concatenate([x_BxLxD, model.symbols.embed(ahead["tokens"])], -1)
            own_context = context.scope(name).replace(tokens=ahead["tokens"])
            x_BxLxD, _, more = getattr(model, name)(inputs, own_context)
            mean = target_loss(self.config, model, x_BxLxD, ahead)[0] / own.depth
            further += mean
            # Over all the targets, as in the paper, so that accumulation changes nothing.
            added += mean * ahead["weights"].sum() / batch["weights"].sum().clip(1e-30)
            stats = stats.merge(name, more)
        return loss, stats | terms | Stats({"mtp": own.weight * added}, {"mtp_loss": further})


def _blocks(config: Experiment) -> Blocks:
    layers = config[MTPConfig].layers
    return parse(layers) if layers else parse(config.model.layers)[-2:]


def _ahead(batch: Any, steps: int) -> Any:
    """Each slot has the token, the target and the weight so far on in its document, or zeros."""

    def shifted(a_BxL: Array) -> Array:
        return jnp.pad(a_BxL, ((0, 0), (0, steps)))[:, steps:]

    is_within_BxL = shifted(batch["segments"]) == batch["segments"]
    names = "tokens", "targets", "weights"
    return batch | {name: jnp.where(is_within_BxL, shifted(batch[name]), 0) for name in names}
