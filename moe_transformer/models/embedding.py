"""The modality of token ids and of class labels: embeddings in, logits out."""

import jax.numpy as jnp
from flax import nnx
from jax import Array

from moe_transformer.core.parameters import as_weight, weight
from moe_transformer.core.sharding import constrain
from moe_transformer.kernels.linear import project
from moe_transformer.kernels.rows import take_rows
from moe_transformer.models.settings import ModelConfig

VOCAB_MULTIPLE = 128
"""The tables have a multiple of this many rows, so that they divide over any usual mesh."""


class Embedding(nnx.Module):
    """Reads `size` ids and scores them or, if that is given, a separate set of `outputs`."""

    def __init__(self, config: ModelConfig, size: int, rngs: nnx.Rngs, outputs: int | None = None):
        self.config = config
        self.is_tied = config.tie_embeddings and outputs is None
        self.outputs = size if outputs is None else outputs

        def table(rows: int, lookup: bool) -> nnx.Param:
            shape = (-(-rows // VOCAB_MULTIPLE) * VOCAB_MULTIPLE, config.hidden_size)
            return weight(
                rngs, shape, ("vocab", "width"), std=0.5 * shape[1] ** -0.5, lookup=lookup, active=1
            )

        if size:
            self.embedding = table(size, lookup=not self.is_tied)
        if self.outputs and not self.is_tied:
            self.unembedding = table(self.outputs, lookup=False)

    def embed(self, ids_BxL: Array) -> Array:
        scale = self.config.hidden_size**0.5 if self.config.scale_embeddings else 1
        scale *= self.config.embedding_multiplier
        if (table := as_weight(self.embedding)).is_packed:
            x_BxLxD = table.rows(ids_BxL)
        else:  # With its width sharded, the compiler would gather all tokens and not the table.
            x_BxLxD = take_rows(constrain(table.merged(), "vocab", None), ids_BxL)
        x_BxLxD = constrain(x_BxLxD, "batch", "length", None)
        return (x_BxLxD.astype(float) * scale).astype(self.config.dtype)

    def logits(self, x_BxLxD: Array) -> Array:
        """Float32 logits of the real vocabulary, without the rows that pad it."""
        w_VxD = self.embedding if self.is_tied else self.unembedding
        logits_BxLxV = project(x_BxLxD, w_VxD, transposed=True, dtype=jnp.float32)
        logits_BxLxV *= self.config.table_scale * self.config.logit_multiplier
        if cap := self.config.softcap:
            logits_BxLxV = cap * jnp.tanh(logits_BxLxV / cap)
        return constrain(logits_BxLxV, "batch", "length", "vocab")[..., : self.outputs]
