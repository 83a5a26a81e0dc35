"""The decoder-only language model."""

from flax import nnx
from jax import Array

from moe_transformer.config import Experiment
from moe_transformer.context import Context
from moe_transformer.layers import State, Stats
from moe_transformer.layers.norms import NormConfig, Process
from moe_transformer.models.model import Batch, Model
from moe_transformer.models.settings import ModelConfig
from moe_transformer.models.stack import Stack
from moe_transformer.models.symbols import Symbols
from moe_transformer.registry import register


@register.model("attention_lm_moe")
class AttentionLM(Model):
    """A language model: embeddings, one causal stack, and logits for the next token."""

    def __init__(self, config: Experiment, vocab_size: int, rngs: nnx.Rngs):
        self.config = model = config[ModelConfig]
        self.symbols = Symbols(model, vocab_size, rngs)
        self.decoder = Stack(config, model.hidden_size, rngs, model.layers)
        self.decoder_out = Process(
            model.preprocess, config[NormConfig], model.dropout, model.hidden_size, rngs
        )

    def __call__(
        self, batch: Batch, state: State = None, *, key: Array | None = None
    ) -> tuple[Array, State, Stats]:
        context = _context(batch, key)
        x_BxLxD = context.dropout(self.symbols.embed(batch["tokens"]), self.config.dropout)
        x_BxLxD, state, stats = self.decoder(x_BxLxD, context.scope("decoder"), state)
        x_BxLxD = self.decoder_out(x_BxLxD, x_BxLxD, context.scope("decoder_out"))
        return x_BxLxD, state, Stats().merge("decoder", stats)

    def logits(self, x_BxLxD: Array) -> Array:
        return self.symbols.logits(x_BxLxD)

    def init_state(self, batch: Batch, max_length: int) -> State:
        return self.decoder.init_state(_context(batch, None), max_length, self.config.dtype)


def _context(batch: Batch, key: Array | None) -> Context:
    return Context(
        positions=batch["positions"],
        segments=batch["segments"],
        tokens=batch["tokens"],
        train=key is not None,
        key=key,
    )
