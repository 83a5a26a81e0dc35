"""Reads shards end to end, as one stream of tokens."""

import bisect
import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from moe_transformer.core.errors import UserError
from moe_transformer.data.cache import CachedShard
from moe_transformer.data.shards.files import TokenFile, escape_id
from moe_transformer.data.tokenizers.tokenizer import Tokenizer

TokenShard = TokenFile | CachedShard


class Tokens:
    """The places `span` of these shards, end to end."""

    def __init__(self, shards: Sequence[TokenShard], span: range | None = None) -> None:
        self._shards = shards
        self._starts = [0, *itertools.accumulate(shard.tokens for shard in shards)]
        self.span = range(self._starts[-1]) if span is None else span

    def __len__(self) -> int:
        return len(self.span)

    def pieces(self, start: int, stop: int) -> Iterator[tuple[TokenShard, int, np.ndarray]]:
        """Yields each shard that has some of these ids, their place in it, and the ids."""
        span = self.span[start:stop]
        start, stop = span.start, span.stop
        while start < stop:
            index = bisect.bisect_right(self._starts, start) - 1
            shard, first = self._shards[index], self._starts[index]
            end = min(stop, self._starts[index + 1])
            yield shard, start - first, shard.read(start - first, end - first)
            start = end

    def probes(self, count: int, size: int) -> list[tuple[int, int]]:
        """Returns spans that are spread evenly, and cover all if they can."""
        step = max(len(self) // count, size)
        return [(start, start + size) for start in range(0, len(self), step)]


class TokenStream:
    """An end token, and then these tokens, each checked against the vocabulary as it is read.

    An end token within a document is given as `vocab_size`, so that it ends nothing.
    """

    def __init__(self, tokens: Tokens, tokenizer: Tokenizer, tokenizer_name: str) -> None:
        self._tokens, self._tokenizer, self._name = tokens, tokenizer, tokenizer_name

    def __len__(self) -> int:
        return 1 + len(self._tokens)

    def __getitem__(self, span: slice) -> np.ndarray:
        size = self._tokenizer.vocab_size
        parts = [] if span.start else [np.array([self._tokenizer.end_id], np.int32)]
        for shard, first, ids in self._tokens.pieces(max(span.start - 1, 0), span.stop - 1):
            if ids.max() >= size or (ids.dtype.kind == "i" and ids.min() < 0):
                is_ours = isinstance(shard, CachedShard) or bool(shard.sha256)
                is_escape = (ids == escape_id(ids.dtype)) & is_ours
                if len(bad := np.flatnonzero(((ids < 0) | (ids >= size)) & ~is_escape)):
                    raise UserError(
                        f"{shard.path} has the id {ids[bad[0]]:,} at token {first + bad[0]:,}, and "
                        f"the vocabulary of {self._name} has only {size:,}. Name the tokenizer "
                        "that made it, as in --set data.tokenizer=hf:openai-community/gpt2."
                    )
                ids = np.where(is_escape, size, ids.astype(np.int64))
            parts.append(ids)
        return np.concatenate(parts, dtype=np.int32, casting="unsafe")
