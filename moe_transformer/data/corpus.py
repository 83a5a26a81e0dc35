"""One split's documents, read in bounded memory: their fingerprint, a sample, and their tokens."""

import functools
import hashlib
import itertools
import logging
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from moe_transformer.data.cache import Cached
from moe_transformer.data.hugging_face import encode_as_release_1
from moe_transformer.data.tokenizer import Tokenizer, identity, to_utf8
from moe_transformer.errors import UserError

_log = logging.getLogger(__name__)

Document = str | Iterable[str]

_BLOCK_CHARACTERS = 4096
SAMPLE_BYTES = 4_000_000
_END = ""
"""Follows each document's blocks, none of which is empty."""


class Summary:
    """The size and digest of the blocks that were added."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._hash = hashlib.sha256()
        self.documents = 0
        self.bytes = 0
        self.words = 0
        """Each line's end is one, as in WikiText."""
        self._last = "\n"

    def add(self, block: str) -> None:
        data = to_utf8(block, f"document {self.documents + 1} of {self._name}")
        self._hash.update(data or b"\xff")  # UTF-8 never has this byte.
        self.documents += block == _END
        self.bytes += len(data)
        text = block or "\n" * (self._last != "\n")
        self.words += len((self._last + text).split()) - len(self._last.split()) + text.count("\n")
        self._last = text[-1:] or "\n"

    def __str__(self) -> str:
        documents = f"{self.documents:,} document{'s' * (self.documents != 1)}"
        return f"{self._hash.hexdigest()[:16]} ({documents}, {self.bytes:,} bytes)"


class Corpus:
    """`documents` is called once for each pass. `name` is how a message speaks of them."""

    def __init__(self, name: str, documents: Callable[[], Iterable[Document]]) -> None:
        self._name = name
        self._documents = documents

    @functools.cached_property
    def summary(self) -> Summary:
        """Reads all the text: names, sizes and dates of files would let a cache go stale."""
        summary = Summary(self._name)
        for block in self._blocks():
            summary.add(block)
        if not summary.bytes:
            raise UserError(f"{self._name} is empty. It needs at least one document with text.")
        return summary

    def sample(self) -> Iterator[str]:
        """About `SAMPLE_BYTES` of the text, spread evenly over it."""
        share, seen, taken = SAMPLE_BYTES / self.summary.bytes, 0, 0
        for block in filter(None, self._checked_blocks()):
            size = len(block.encode())
            if taken <= seen * share:
                taken += size
                yield block
            seen += size

    def tokens(self, tokenizer: Tokenizer, legacy: bool = False) -> Cached:
        """The memory-mapped stream `end doc1 end doc2 end`.

        An end token within a document is stored as `vocab_size`, so that it ends nothing.
        """
        dtype = np.dtype("<u2" if tokenizer.vocab_size < 2**16 else "<i4")
        end = np.array([tokenizer.end_id], dtype).tobytes()

        encode: Any = encode_as_release_1 if legacy else type(tokenizer).encode_blocks

        def build() -> Iterator[bytes]:
            _log.info("Tokenising %s (%s bytes).", self._name, f"{self.summary.bytes:,}")
            yield end
            for is_text, blocks in itertools.groupby(self._checked_blocks(), _END.__ne__):
                for ids in encode(tokenizer, blocks) if is_text else ():
                    escaped = np.where(ids == tokenizer.end_id, tokenizer.vocab_size, ids)
                    yield escaped.astype(dtype).tobytes()
                yield b"" if is_text else end

        key = (str(self.summary), identity(tokenizer), tokenizer.vocab_size, tokenizer.end_id)
        return Cached("tokens", (*key, dtype.str, legacy), build, dtype)

    def _checked_blocks(self) -> Iterator[str]:
        """Keeps other text from being cached under this text's fingerprint."""
        summary = Summary(self._name)
        for block in self._blocks():
            summary.add(block)
            yield block
        if str(summary) != str(self.summary):
            raise UserError(
                f"{self._name} changed between two readings, from {self.summary} to {summary}. "
                "Its documents must be the same, and in the same order, each time."
            )

    def _blocks(self) -> Iterator[str]:
        documents = self._documents()
        if isinstance(documents, str):
            raise UserError(f"{self._name} is one string, not documents. Put it in a list.")
        for document in documents:
            block = None
            for block in cut(self._pieces(document)):
                yield block
            if block:
                yield _END

    def _pieces(self, document: Document) -> Iterator[str]:
        # A row's dict is an iterable of str too, but of its keys.
        is_pieces = isinstance(document, Iterable) and not isinstance(document, str | bytes | dict)
        for piece in document if is_pieces else [document]:
            if not isinstance(piece, str):
                raise UserError(
                    f"{self._name} has a document of type {type(piece).__name__}. "
                    "A document must be a str or an iterable of str."
                )
            yield piece


def cut(pieces: Iterable[str]) -> Iterator[str]:
    """Blocks that depend on the text alone, and not on the pieces that it came in.

    A block ends before a run of spaces where it can, because no subword crosses that point.
    """
    rest = ""
    for piece in pieces:
        text, start = rest + piece, 0
        while len(text) - start > _BLOCK_CHARACTERS:
            window = text[start : start + _BLOCK_CHARACTERS]
            block = window.rpartition(" ")[0].rstrip(" ") or window
            yield block
            start += len(block)
        rest = text[start:]
    if rest:
        yield rest
