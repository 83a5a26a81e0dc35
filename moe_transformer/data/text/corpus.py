"""One split's documents, read in bounded memory: their fingerprint, a sample, and their tokens."""

import functools
import logging
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from moe_transformer.core.errors import UserError
from moe_transformer.core.progress import progress
from moe_transformer.data.cache import CachedShard
from moe_transformer.data.problem import Document, Remembered
from moe_transformer.data.shards.files import id_dtype
from moe_transformer.data.text.encoding import encoded, usable_cores
from moe_transformer.data.text.summary import END, Facts, Summary
from moe_transformer.data.tokenizers.tokenizer import Tokenizer, cache_key

_log = logging.getLogger(__name__)

_BLOCK_CHARACTERS = 4096
SAMPLE_BYTES = 4_000_000


class Corpus:
    """`documents` is called once for each pass. `name` is how a message speaks of them."""

    def __init__(
        self,
        name: str,
        documents: Callable[[], Iterable[Document]],
        remembered: Remembered = lambda compute: compute(),
    ) -> None:
        self._name, self._documents, self._remembered = name, documents, remembered

    @functools.cached_property
    def facts(self) -> Facts:
        def read() -> Facts:
            summary = Summary(self._name)
            with progress(f"reading {self._name}", "bytes") as bar:
                for _ in summary.adding(self.blocks()):
                    bar.update(summary.bytes - bar.n)
            if not summary.bytes:
                raise UserError(f"{self._name} is empty. It needs at least one document with text.")
            return summary.facts

        return Facts(*self._remembered(read))

    def sample(self) -> Iterator[str]:
        """Yields about `SAMPLE_BYTES` of the text, spread evenly over it."""
        share, summary = SAMPLE_BYTES / self.facts.bytes, Summary(self._name)
        seen = taken = 0
        for block in filter(None, summary.adding(self.blocks())):
            size = len(block.encode())
            if taken <= seen * share:
                taken += size
                yield block
            seen += size
        self._require_same(summary)

    def tokens(self, tokenizer: Tokenizer) -> CachedShard:
        """Returns a shard of `doc1 end doc2 end`, which it makes if the cache has none."""

        def build() -> Iterator[np.ndarray]:
            _log.info("Tokenising %s (%s bytes).", self._name, f"{self.facts.bytes:,}")
            summary = Summary(self._name)
            with progress("tokenising", "bytes", total=self.facts.bytes) as bar:
                for chunk in encoded(self.blocks(), summary, tokenizer, usable_cores()):
                    bar.update(summary.bytes - bar.n)
                    yield chunk.ids
            self._require_same(summary)

        key = cache_key(tokenizer, self.facts.fingerprint)
        return CachedShard("tokens", key, build, id_dtype(tokenizer.vocab_size))

    def _require_same(self, summary: Summary) -> None:
        """Keeps other text from being cached under this text's fingerprint."""
        if str(summary) != self.facts.fingerprint:
            raise UserError(
                f"{self._name} changed between two readings, from {self.facts.fingerprint} to "
                f"{summary}. Its documents must be the same, and in the same order, each time."
            )

    def blocks(self) -> Iterator[str]:
        """Yields the text in blocks, with `END` after each document that has any."""
        documents = self._documents()
        if isinstance(documents, str):
            raise UserError(f"{self._name} is one string, not documents. Put it in a list.")
        for document in documents:
            block = None
            for block in cut(self._pieces(document)):
                yield block
            if block:
                yield END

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
    """Yields blocks that depend on the text alone, and not on the pieces that it came in.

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
