"""Tokenises a stream of documents on several threads, in order and in bounded memory."""

import collections
import dataclasses
import itertools
import os
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from moe_transformer.core.allocator import threads_share_an_arena
from moe_transformer.data.shards.files import escape_id, id_dtype
from moe_transformer.data.text.summary import END, Facts, Summary
from moe_transformer.data.tokenizers.hugging_face import HuggingFaceTokenizer
from moe_transformer.data.tokenizers.tokenizer import Tokenizer

_JOB_CHARACTERS = 2**15
_WHOLE_CHARACTERS = 2**16  # The most of a document that is encoded in one call.


class Chunk(NamedTuple):
    ids: np.ndarray
    """As a shard stores them, with an end token after each document."""
    is_closed: bool
    """Whether it ends with a document."""
    facts: Facts
    """Those of the text up to its end, if it is closed."""


@dataclasses.dataclass
class _Job:
    """Texts for one thread to encode, or else `ids` that had to be made in order."""

    texts: list[str] = dataclasses.field(default_factory=list)
    ends_document: list[bool] = dataclasses.field(default_factory=list)
    characters: int = 0
    ids: np.ndarray | None = None

    def add(self, text: str, ends_document: bool) -> None:
        self.texts.append(text)
        self.ends_document.append(ends_document)
        self.characters += len(text)


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def encoded(
    blocks: Iterator[str], summary: Summary, tokenizer: Tokenizer, threads: int
) -> Iterator[Chunk]:
    """Yields the blocks' ids, which do not depend on `threads`, and adds them to `summary`."""
    are_blocks_independent = type(tokenizer).encode_blocks is Tokenizer.encode_blocks
    make_jobs = _jobs_of_blocks if are_blocks_independent else _jobs_of_documents
    threads = 1 if threads_share_an_arena() else threads
    pending: collections.deque[Future[Chunk]] = collections.deque()
    with ThreadPoolExecutor(threads) as pool:
        for job in make_jobs(summary.adding(blocks), tokenizer):
            if job.ends_document:
                pending.append(pool.submit(_chunk, job, tokenizer, summary.facts))
            if len(pending) > 2 * threads:  # `pool.map` would read all the text first.
                yield pending.popleft().result()
        yield from (future.result() for future in pending)


def _chunk(job: _Job, tokenizer: Tokenizer, facts: Facts) -> Chunk:
    encodings = tokenizer._encode_texts(job.texts) if job.ids is None else [job.ids]
    parts = [np.asarray(ids, np.int32) for ids in encodings]
    ids = np.concatenate(parts, dtype=id_dtype(tokenizer.vocab_size), casting="unsafe")
    ids[ids == tokenizer.end_id] = escape_id(ids.dtype)
    ends = np.cumsum([len(part) for part in parts])[job.ends_document]
    return Chunk(np.insert(ids, ends, tokenizer.end_id), job.ends_document[-1], facts)


def _jobs_of_blocks(blocks: Iterator[str], tokenizer: Tokenizer) -> Iterator[_Job]:
    """Ends each job with a document if it can, and else at twice its usual size."""
    job = _Job()
    for block in blocks:
        if block == END:
            job.ends_document[-1] = True
        if job.characters >= (_JOB_CHARACTERS if block == END else 2 * _JOB_CHARACTERS):
            yield job
            job = _Job()
        if block != END:
            job.add(block, ends_document=False)
    yield job


def _jobs_of_documents(blocks: Iterator[str], tokenizer: Tokenizer) -> Iterator[_Job]:
    """Gathers whole documents. A long one, whose ids depend on what came before, is done here."""
    most = _WHOLE_CHARACTERS if type(tokenizer) is HuggingFaceTokenizer else 0
    job, document = _Job(), ""
    for block in blocks:
        if block == END:
            job.add(document, ends_document=True)
            document = ""
            if job.characters >= _JOB_CHARACTERS:
                yield job
                job = _Job()
        elif len(document := document + block) >= most:
            yield job
            whole = itertools.chain([document], iter(blocks.__next__, END))
            for ids in tokenizer.encode_blocks(whole):
                yield _Job(ends_document=[False], ids=ids)
            yield _Job(ends_document=[True], ids=np.zeros(0, np.int32))
            job, document = _Job(), ""
    yield job
