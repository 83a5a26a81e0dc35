"""Turns one group of documents into shards, and can go on after a kill."""

import hashlib
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path

import filelock
import numpy as np
import pydantic

from moe_transformer.data.cache import write_atomically
from moe_transformer.data.corpus import Corpus
from moe_transformer.data.encoding import Chunk, encoded
from moe_transformer.data.manifest import PROGRESS_FOLDER, Manifest, Shard
from moe_transformer.data.problem import DocumentGroup
from moe_transformer.data.summary import END, Summary
from moe_transformer.data.token_files import BLOCK_BYTES, checksums, crc_file
from moe_transformer.data.tokenizer import Tokenizer

SHARD_TOKENS = 2**26
"""A shard ends with a document soon after this many. It is the most work that a kill loses."""


class Written(pydantic.BaseModel):
    shards: list[Shard] = []
    is_done: bool = False


class GroupWriter:
    def __init__(self, out: Path, manifest: Manifest, group: DocumentGroup, number: int) -> None:
        self._out, self._manifest, self._group = out, manifest, group
        self._name = f"{group.split}-{number:05}"
        self._record = out / PROGRESS_FOLDER / f"{self._name}.json"

    def written(self) -> Written:
        """Up to the first shard that is no longer whole."""
        if not self._record.exists():
            return Written()
        stored = Written.model_validate_json(self._record.read_bytes())
        whole = list(itertools.takewhile(self._is_whole, stored.shards))
        return stored if whole == stored.shards else Written(shards=whole)

    def write(self, tokenizer: Tokenizer, threads: int, count: Callable[[int], None]) -> None:
        """`count` is told of the tokens as they are made."""
        with filelock.FileLock(self._record.with_suffix(".lock")):
            if (written := self.written()).is_done:
                return
            for leftover in self._out.glob(f"{self._name}-*.partial"):
                leftover.unlink()
            where = str(self._group.file or f"the {self._group.split} split")
            blocks = Corpus(where, self._group.documents).blocks()
            done = sum(shard.documents for shard in written.shards)
            for _ in itertools.islice(filter(END.__eq__, blocks), done):
                pass
            escape = np.dtype(self._manifest.dtype).type(np.iinfo(self._manifest.dtype).max)
            chunks, before = encoded(blocks, Summary(where), tokenizer, escape, threads), (0, 0)
            for first in chunks:
                path = self._out / f"{self._name}-{len(written.shards):03}.tokens"
                shard = self._write_shard(path, itertools.chain([first], chunks), before, count)
                before = before[0] + shard.bytes, before[1] + shard.words
                written.shards.append(shard)
                write_atomically(self._record, [written.model_dump_json().encode()])
            written.is_done = True
            write_atomically(self._record, [written.model_dump_json().encode()])

    def _write_shard(
        self,
        path: Path,
        chunks: Iterator[Chunk],
        before: tuple[int, int],
        count: Callable[[int], None],
    ) -> Shard:
        digest, sums, ends = hashlib.sha256(), list[bytes](), list[bytes]()
        sizes = {"tokens": 0, "documents": 0}

        def content() -> Iterator[bytes]:
            rest = b""
            for ids, is_closed, size, words in chunks:
                places = np.flatnonzero(ids == self._manifest.end_id) + sizes["tokens"] + 1
                ends.append(places.astype("<u8").tobytes())
                sizes["tokens"] += len(ids)
                sizes["documents"] += len(places)
                sizes.update(bytes=size - before[0], words=words - before[1])
                digest.update(data := ids.tobytes())
                whole = len(rest := rest + data) // BLOCK_BYTES * BLOCK_BYTES
                sums.append(checksums(rest[:whole]))
                rest = rest[whole:]
                count(len(ids))
                yield data
                if is_closed and sizes["tokens"] >= SHARD_TOKENS:
                    break
            sums.append(checksums(rest))

        write_atomically(path, content())
        write_atomically(crc_file(path), sums)
        write_atomically(path.with_suffix(".ends"), ends)
        return Shard(split=self._group.split, file=path.name, sha256=digest.hexdigest(), **sizes)

    def _is_whole(self, shard: Shard) -> bool:
        path, size = self._out / shard.file, shard.tokens * np.dtype(self._manifest.dtype).itemsize
        sizes = {".tokens": size, ".crc": 4 * -(-size // BLOCK_BYTES), ".ends": 8 * shard.documents}
        files = {path.with_suffix(suffix): wanted for suffix, wanted in sizes.items()}
        return all(
            file.exists() and file.stat().st_size == wanted for file, wanted in files.items()
        )
