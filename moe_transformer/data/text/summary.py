"""The size and the digest of a text, which comes in blocks."""

import hashlib
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from moe_transformer.data.tokenizers.tokenizer import to_utf8

END = ""
"""Follows each document's blocks, none of which is empty."""


class Facts(NamedTuple):
    fingerprint: str
    bytes: int
    words: int


class Summary:
    def __init__(self, name: str) -> None:
        self._name = name
        self._hash = hashlib.sha256()
        self.documents = 0
        self.bytes = 0
        self.words = 0
        """Each line's end is one, as in WikiText."""
        self._last = "\n"
        self.facts = Facts(str(self), 0, 0)
        """Those of the documents that have ended."""

    def add(self, block: str) -> None:
        data = to_utf8(block, f"document {self.documents + 1} of {self._name}")
        self._hash.update(data or b"\xff")  # UTF-8 never has this byte.
        self.documents += block == END
        self.bytes += len(data)
        text = block or "\n" * (self._last != "\n")
        self.words += len((self._last + text).split()) - len(self._last.split()) + text.count("\n")
        self._last = text[-1:] or "\n"
        if block == END:
            self.facts = Facts(str(self), self.bytes, self.words)

    def adding(self, blocks: Iterable[str]) -> Iterator[str]:
        for block in blocks:
            self.add(block)
            yield block

    def __str__(self) -> str:
        documents = f"{self.documents:,} document{'s' * (self.documents != 1)}"
        return f"{self._hash.hexdigest()[:16]} ({documents}, {self.bytes:,} bytes)"
