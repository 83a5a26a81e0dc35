"""A model as a policy: batches of prompts with completions, and how likely it finds those."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from moe_transformer.core.batch import Batch
from moe_transformer.core.errors import UserError
from moe_transformer.data import encode_completions
from moe_transformer.data.packing import MASK, NOTHING, Piece
from moe_transformer.decoding.engine import bucket
from moe_transformer.decoding.framing import Frame
from moe_transformer.decoding.samples import Sample, text_frame
from moe_transformer.evaluation.losses import token_losses
from moe_transformer.models import Model
from moe_transformer.models.replay import replaying
from moe_transformer.routing.replay import NOT_ROUTED
from moe_transformer.runs import Run


def make_batch(
    run: Run,
    examples: Sequence[Sample | tuple[Any, Any]],
    *,
    length: int | None = None,
    task: str | None = None,
) -> Batch:
    """Returns a row for each `Sample` or `(prompt, completion)`, whose targets are the completion.

    A pair is two texts, to which an end token is added, or two lists of messages. Rows have
    `length` tokens: by default the longest's, rounded up so that few shapes are compiled.
    A batch of samples also has their `log_probs`, `[B, L]`, and their `routes`.
    """
    if not examples:
        raise UserError("a batch needs at least one example.")
    frame = text_frame(run, task)
    pieces = [_piece(frame, each, f"example {n:,}") for n, each in enumerate(examples, 1)]
    longest = max(len(piece.tokens) for piece in pieces)
    if longest > (length := length or bucket(longest, frame.rows.length)):
        raise UserError(f"an example has {longest:,} tokens, and the length is {length:,}.")
    batch: Any = frame.rows.collate([[piece] for piece in pieces], length)
    samples = [each for each in examples if isinstance(each, Sample) and len(each.token_ids)]
    if len(samples) == len(examples):
        batch["log_probs"] = np.zeros_like(batch["weights"])
        batch["log_probs"][batch["weights"] > 0] = np.concatenate([s.log_probs for s in samples])
        batch["routes"] = {}
        for layer, ids_TxK in samples[0].routes.items():
            ids_BxLxK = np.full((len(samples), length, ids_TxK.shape[1]), NOT_ROUTED, np.int32)
            ids_BxLxK[batch["segments"] > 0] = np.concatenate([s.routes[layer] for s in samples])
            batch["routes"][layer] = ids_BxLxK
    return batch | ({"task": frame.task} if len(run.model.tasks) > 1 else {})


def log_probs(model: Model, batch: Batch, *, temperature: float = 1.0) -> Array:
    """[B]: the log-probability of each row's targets, which is the sum of `token_log_probs`."""
    return token_log_probs(model, batch, temperature=temperature).sum(1)


def token_log_probs(model: Model, batch: Batch, *, temperature: float = 1.0) -> Array:
    """[B, L]: that of each target, and 0 elsewhere. It may be compiled and differentiated.

    The model runs as in decoding, with no dropout or noise. It replays the batch's `routes`.
    """
    model = replaying(model, batch["routes"]) if "routes" in batch else model
    return target_log_probs(model, model(batch)[0], batch, temperature)


def target_log_probs(model: Model, x_BxLxD: Array, batch: Any, temperature: float = 1.0) -> Array:
    def nats(logits_BxLxV: Array, targets_BxL: Array) -> Array:
        return token_losses(logits_BxLxV / temperature, targets_BxL)[0]

    return jnp.where(batch["weights"] > 0, -model.from_logits(nats, x_BxLxD, batch), 0)


def _piece(frame: Frame, example: Any, where: str) -> Piece:
    if isinstance(example, Sample):
        tokens = np.concatenate([example.prompt_ids, example.token_ids[:-1]])
        return Piece(example.input_ids, tokens, example.token_ids)
    is_pair = isinstance(example, tuple | list) and len(example) == 2
    if is_pair and frame.task.inputs:
        sides = zip(example, (frame.task.inputs, frame.task.targets), strict=True)
        return frame.fitted(frame.rows.piece(*(frame.ids(*side, where) for side in sides)), where)
    if not (is_pair and {*map(type, example)} in ({str}, {list})):
        raise UserError(
            f"{where} is no Sample, no pair of texts, and no pair of lists of messages."
        )
    [(ids, mask)] = encode_completions(frame.run.tokenizer, example[0], [example[1]])
    return frame.fitted(Piece(NOTHING, ids[:-1], ids[1:], {MASK: mask[1:]}), where)
