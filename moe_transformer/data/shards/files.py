"""Flat files of token ids, read in place as one stream."""

import bisect
import itertools
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from moe_transformer.core.errors import UserError
from moe_transformer.data.tokenizers.tokenizer import Tokenizer

BLOCK_BYTES = 2**13
"""Each has its own CRC-32, so that a row is checked without reading much else."""


class TokenFile(NamedTuple):
    path: Path
    dtype: str
    """Such as "<u2"."""
    tokens: int
    offset: int = 0
    """The bytes of its header."""
    document_ends: Sequence[int] = ()
    """The places just after some of its documents, by which a wrong tokenizer is noticed."""
    sha256: str = ""
    """If `moe prepare` wrote it. It then has CRCs, and the dtype's largest value stands for an end
    token within a document."""

    def require_whole(self, named_by: Path | None = None) -> None:
        if not self.path.is_file():
            raise UserError(f"{self.path} is missing, though {named_by} names it. {self._remedy}")
        wanted = self.offset + self.tokens * np.dtype(self.dtype).itemsize
        if (size := self.path.stat().st_size) != wanted:
            raise UserError(f"{self.path} has {size:,} bytes, and not {wanted:,}. {self._remedy}")

    def read(self, start: int, stop: int) -> np.ndarray:
        each = np.dtype(self.dtype).itemsize
        if not self.sha256:
            return np.frombuffer(
                self._bytes(self.path, self.offset + start * each, (stop - start) * each),
                self.dtype,
            )
        first, last = start * each // BLOCK_BYTES, -(-stop * each // BLOCK_BYTES)
        size = min(last * BLOCK_BYTES, self.tokens * each) - first * BLOCK_BYTES
        data = self._bytes(self.path, first * BLOCK_BYTES, size)
        if checksums(data) != self._bytes(crc_file(self.path), 4 * first, 4 * (last - first)):
            raise UserError(f"{self.path} is damaged near token {start:,}. {self._remedy}")
        return np.frombuffer(data, self.dtype, stop - start, start * each - first * BLOCK_BYTES)

    @property
    def _remedy(self) -> str:
        again = "Delete it if it is there, and run the same `moe prepare` again."
        return again if self.sha256 else "Copy it again."

    def _bytes(self, path: Path, start: int, size: int) -> bytes:
        """Not by a memory map, whose pages would count as this process's memory."""
        try:
            with path.open("rb", buffering=0) as file:
                file.seek(start)
                data = file.read(size)
        except OSError as error:
            raise UserError(f"{path} cannot be read: {error.strerror}. {self._remedy}") from None
        if len(data) < size:
            raise UserError(f"{path} is cut short. {self._remedy}")
        return data


def crc_file(path: Path) -> Path:
    return path.with_suffix(".crc")


def checksums(data: bytes) -> bytes:
    blocks = (memoryview(data)[i : i + BLOCK_BYTES] for i in range(0, len(data), BLOCK_BYTES))
    return np.fromiter(map(zlib.crc32, blocks), "<u4").tobytes()


class Tokens:
    """The places `span` of these files, end to end."""

    def __init__(self, files: Sequence[TokenFile], span: range | None = None) -> None:
        self.files = files
        self._starts = [0, *itertools.accumulate(file.tokens for file in files)]
        self.span = range(self._starts[-1]) if span is None else span

    def __len__(self) -> int:
        return len(self.span)

    def pieces(self, start: int, stop: int) -> Iterator[tuple[TokenFile, int, np.ndarray]]:
        """Each with its file, and its place in that."""
        start, stop = (self.span.start + min(place, len(self)) for place in (start, stop))
        while start < stop:
            index = bisect.bisect_right(self._starts, start) - 1
            file, first, end = (
                self.files[index],
                self._starts[index],
                min(stop, self._starts[index + 1]),
            )
            yield file, start - first, file.read(start - first, end - first)
            start = end

    def probes(self, count: int, size: int) -> list[tuple[int, int]]:
        """Spans that are spread evenly, and cover all if they can."""
        step = max(len(self) // count, size)
        return [(start, start + size) for start in range(0, len(self), step)]


class TokenStream:
    """An end token, and then these tokens, each checked against the vocabulary as it is read."""

    def __init__(self, tokens: Tokens, tokenizer: Tokenizer, tokenizer_name: str) -> None:
        self._tokens, self._tokenizer, self._name = tokens, tokenizer, tokenizer_name

    def __len__(self) -> int:
        return 1 + len(self._tokens)

    def __getitem__(self, span: slice) -> np.ndarray:
        size = self._tokenizer.vocab_size
        parts = [np.array([self._tokenizer.end_id] * (span.start == 0), np.int32)]
        for file, first, ids in self._tokens.pieces(max(span.start - 1, 0), span.stop - 1):
            if ids.min() < 0 or ids.max() >= size:
                is_escape = (ids == np.iinfo(ids.dtype).max) & bool(file.sha256)
                if len(bad := np.flatnonzero(((ids < 0) | (ids >= size)) & ~is_escape)):
                    raise UserError(
                        f"{file.path} has the id {ids[bad[0]]:,} at token {first + bad[0]:,}, and "
                        f"the vocabulary of {self._name} has only {size:,}. Name the tokenizer "
                        "that made it, as in --set data.tokenizer=hf:openai-community/gpt2."
                    )
                ids = np.where(is_escape, size, ids.astype(np.int64))
            parts.append(ids.astype(np.int32))
        return np.concatenate(parts)
