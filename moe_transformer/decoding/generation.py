"""Continues text: tokenising, batching, and going on past the context length."""

import dataclasses
import itertools
import logging
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np
from jax.experimental.multihost_utils import process_allgather

from moe_transformer import cluster, sharding
from moe_transformer.decoding.cached import extend
from moe_transformer.decoding.sampling import Sampler
from moe_transformer.errors import UserError
from moe_transformer.runs import Run

_log = logging.getLogger(__name__)


def generate(run: Run, prompts: Iterable[str], **options: Any) -> list[str]:
    """The continuation of each prompt. The options are those of `stream`."""
    return [text for _, text in stream(run, prompts, **options)]


def stream(
    run: Run,
    prompts: Iterable[str],
    *,
    max_new_tokens: int = 128,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int = 0,
    batch_size: int = 16,
) -> Iterator[tuple[str, str]]:
    """Each prompt with its continuation, in order, reading `batch_size` prompts at a time.

    A prompt begins a document, and its continuation stops early if the model ends that document.
    The random draws follow from `seed` and the prompt's index, whatever the batch size.
    """
    if isinstance(prompts, str):
        raise UserError("prompts is a list of strings: put a single one in brackets.")
    for name, value, least in (
        ("max-new-tokens", max_new_tokens, 0),
        ("batch-size", batch_size, 1),
        ("seed", seed, 0),
    ):
        if not least <= value < 2**32:
            raise UserError(f"{name} is {value}: use {least} or more, below 2**32.")
    sampler = Sampler(temperature, top_k, top_p)
    options = {"max_new_tokens": max_new_tokens, "seed": seed, "batch_size": batch_size}
    cluster.require_same(options | dataclasses.asdict(sampler))
    numbered = enumerate(prompts)
    while chunk := list(itertools.islice(numbered, batch_size)):
        rows = [_start(run, index, prompt, max_new_tokens) for index, prompt in chunk]
        while any(row.left for row in rows):
            _extend(run, rows, sampler, seed)
        for (_, prompt), row in zip(chunk, rows, strict=True):
            yield prompt, run.tokenizer.decode(row.new)


@dataclasses.dataclass
class _Row:
    index: int
    context: list[int]
    left: int
    new: list[int] = dataclasses.field(default_factory=list)


def _start(run: Run, index: int, prompt: str, max_new_tokens: int) -> _Row:
    tokens, window = run.tokenizer.encode(prompt), run.config.train.seq_len
    if len(tokens) > window:
        _log.warning(
            f"prompt {index + 1} has {len(tokens):,} tokens, and the model sees the last "
            f"{window:,} (train.seq_len)."
        )
    return _Row(index, [run.tokenizer.end_id, *tokens[-window:].tolist()][-window:], max_new_tokens)


def _extend(run: Run, rows: list[_Row], sampler: Sampler, seed: int) -> None:
    """Fills each row's context up to the training length, and then keeps its later half.

    A model is only good at the positions that it was trained on.
    """
    window, end_id = run.config.train.seq_len, run.tokenizer.end_id
    pieces = sharding.shards("batch", run.mesh)
    lengths_B, budgets_B, indices_B, done_B = np.zeros((4, -(-len(rows) // pieces) * pieces), int)
    for b, row in enumerate(rows):
        if row.left:
            lengths_B[b], indices_B[b], done_B[b] = len(row.context), row.index, len(row.new)
            budgets_B[b] = min(row.left, window - len(row.context) + 1)
    prompts_BxL = np.zeros((len(lengths_B), _bucket(lengths_B.max(), window)), np.int32)
    for b, row in enumerate(rows):
        prompts_BxL[b, : lengths_B[b]] = row.context[: lengths_B[b]]
    fold = jax.random.fold_in
    keys_B = jax.vmap(lambda i, n: fold(fold(jax.random.key(seed), i), n))(indices_B, done_B)
    with jax.set_mesh(run.mesh):
        new_BxS = extend(
            run.model,
            prompts_BxL,
            lengths_B,
            budgets_B,
            keys_B,
            sampler=sampler,
            end_id=end_id,
            max_length=_bucket((lengths_B + budgets_B).max(), window),
        )
    for row, new_S in zip(rows, process_allgather(new_BxS, tiled=True), strict=False):
        new = new_S[new_S >= 0].tolist()
        row.left = 0 if end_id in new else row.left - len(new)
        row.new += new
        row.context = (row.context + new)[-max(window // 2, 1) :]


def _bucket(length: int, window: int) -> int:
    """Each shape is compiled anew, so lengths are rounded up to a power of two from 128."""
    return min(window, max(128, 1 << int(length - 1).bit_length()))
