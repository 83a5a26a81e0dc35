"""Tokenises a stream of documents on several threads, in order and in bounded memory."""

import collections
import functools
import itertools
import os
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from moe_transformer.core.allocator import threads_share_an_arena
from moe_transformer.data.text.summary import END, Facts, Summary
from moe_transformer.data.tokenizers.hugging_face import HuggingFaceTokenizer
from moe_transformer.data.tokenizers.tokenizer import Tokenizer

_JOB_CHARACTERS = 2**15
_WHOLE_CHARACTERS = 2**16  # The most of a document that is encoded in one call.


class Chunk(NamedTuple):
    ids: np.ndarray
    """An end token follows each document. One within a document is stored as `escape`."""
    is_closed: bool
    """Whether it ends with a document."""
    bytes: int
    """Of the text that has been read."""
    facts: Facts
    """Of the text up to its end, if it is closed."""


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def encoded(
    blocks: Iterator[str],
    summary: Summary,
    tokenizer: Tokenizer,
    escape: np.integer,
    threads: int,
) -> Iterator[Chunk]:
    """In the dtype of `escape`. Each block is added to `summary`. No id depends on `threads`."""

    def joined(encode: Callable[[], Any], ends: list[bool], size: int, facts: Facts) -> Chunk:
        parts = [np.asarray(ids, np.int32) for ids in encode()]
        ids = np.concatenate(parts, dtype=escape.dtype, casting="unsafe")
        ids[ids == tokenizer.end_id] = escape
        stops = np.cumsum([len(part) for part in parts])[ends]
        return Chunk(np.insert(ids, stops, tokenizer.end_id), ends[-1], size, facts)

    threads = 1 if threads_share_an_arena() else threads
    pending: collections.deque[Future[Chunk]] = collections.deque()
    with ThreadPoolExecutor(threads) as pool:
        for job in _jobs(summary.adding(blocks), tokenizer):
            pending.append(pool.submit(joined, *job, summary.bytes, summary.facts))
            if len(pending) > 2 * threads:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)


def _jobs(
    blocks: Iterator[str], tokenizer: Tokenizer
) -> Iterator[tuple[Callable[[], Any], list[bool]]]:
    """What gives some pieces' ids, and which of those pieces end a document."""
    by_blocks = type(tokenizer).encode_blocks is Tokenizer.encode_blocks
    most = _WHOLE_CHARACTERS if type(tokenizer) is HuggingFaceTokenizer else 0
    texts, ends, size, document = list[str](), list[bool](), 0, ""

    def taken() -> Iterator[tuple[Callable[[], Any], list[bool]]]:
        nonlocal texts, ends, size
        if texts:
            yield functools.partial(tokenizer._encode_texts, texts), ends
        texts, ends, size = [], [], 0

    for block in blocks:
        if block == END and by_blocks:
            ends[-1] = True
        elif block == END or by_blocks:
            if block and size >= 2 * _JOB_CHARACTERS:
                yield from taken()
            texts.append(block or document)
            ends.append(not block)
            size, document = size + len(texts[-1]), ""
        elif len(document := document + block) >= most:  # Its tokens depend on what came before.
            yield from taken()
            for ids in tokenizer.encode_blocks(
                itertools.chain([document], iter(blocks.__next__, END))
            ):
                yield functools.partial(list, [ids]), [False]
            yield functools.partial(list, [[]]), [True]
            document = ""
        if block == END and size >= _JOB_CHARACTERS:
            yield from taken()
    yield from taken()
