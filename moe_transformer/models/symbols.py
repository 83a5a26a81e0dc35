"""The modality of token ids: embeddings in, logits out."""

import jax.numpy as jnp
from flax import nnx
from jax import Array

from moe_transformer.models.settings import ModelConfig
from moe_transformer.parameters import weight
from moe_transformer.sharding import constrain

VOCAB_MULTIPLE = 128
"""The tables have a multiple of this many rows, so that they divide over any usual mesh."""


class Symbols(nnx.Module):
    def __init__(self, config: ModelConfig, vocab_size: int, rngs: nnx.Rngs):
        self.config = config
        self.vocab_size = vocab_size
        shape = (-(-vocab_size // VOCAB_MULTIPLE) * VOCAB_MULTIPLE, config.hidden_size)
        axes, std = ("vocab", "width"), 0.5 * config.hidden_size**-0.5
        self.embedding = weight(rngs, shape, axes, std=std, lookup=not config.tie_embeddings)
        if not config.tie_embeddings:
            self.unembedding = weight(rngs, shape, axes, std=std)

    def embed(self, ids_BxL: Array) -> Array:
        scale = self.config.hidden_size**0.5 if self.config.scale_embeddings else 1
        # With its width cut, the compiler would gather every device's tokens and not the table.
        table_VxD = constrain(self.embedding[...], "vocab", None)
        x_BxLxD = constrain(table_VxD[ids_BxL], "batch", "length", None)
        return (x_BxLxD * scale).astype(self.config.dtype)

    def logits(self, x_BxLxD: Array) -> Array:
        """Float32 logits of the real vocabulary, without the rows that pad it."""
        w_VxD = (self.embedding if self.config.tie_embeddings else self.unembedding)[...]
        logits_BxLxV = jnp.einsum(
            "bld,vd->blv", x_BxLxD, w_VxD.astype(x_BxLxD.dtype), preferred_element_type=jnp.float32
        )
        return constrain(logits_BxLxV, "batch", "length", "vocab")[..., : self.vocab_size]
