"""Turns one group of documents into shards, or checks that it would give those that are there."""

import collections
import hashlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
import pydantic

from moe_transformer.core.errors import UserError
from moe_transformer.core.registry import is_built_in
from moe_transformer.data.problem import DocumentGroup, Problem
from moe_transformer.data.provenance import CODE_VERSION, digest
from moe_transformer.data.readers.formats import plug_in_readers
from moe_transformer.data.shards.files import END_DTYPE, ShardBuilder
from moe_transformer.data.shards.manifest import PROGRESS_FOLDER, Manifest, Shard
from moe_transformer.data.text.corpus import Corpus
from moe_transformer.data.text.encoding import Chunk, encoded
from moe_transformer.data.text.summary import END, Facts, Summary
from moe_transformer.data.tokenizers.tokenizer import identity
from moe_transformer.storage.checksums import crc_span
from moe_transformer.storage.listings import stamps
from moe_transformer.storage.locks import locked
from moe_transformer.storage.writing import write_atomically

SHARD_TOKENS = 2**26
"""A shard ends with a document soon after this many. It is the most work that a kill loses."""

OnTokens = Callable[[int], None]
"""It is told how many tokens have just been made."""


class Written(pydantic.BaseModel):
    shards: list[Shard] = []
    is_done: bool = False
    encoder: str = ""
    """The digest of our code and the tokenizer, when the shards were last made or checked."""
    stamp: str = ""
    """That of the group's `_data_keys` at that time, if it had one."""


class ShardFolder:
    """What the writers of all groups share. It lists the folder once."""

    def __init__(self, out: Path, manifest: Manifest) -> None:
        self.path, self.manifest, self.tokenizer = out, manifest, manifest.load_tokenizer(out)
        self.encoder = digest([CODE_VERSION, identity(self.tokenizer)])
        self.partial_files = collections.defaultdict(list)
        for file in out.glob("*.partial"):
            self.partial_files[group_of(file)].append(file)

    def writers(self, source: Problem, groups: Sequence[DocumentGroup]) -> list["GroupWriter"]:
        keys = _data_keys(source, groups)
        return [
            GroupWriter(self, group, number, "" if key is None else digest([key]))
            for number, (group, key) in enumerate(zip(groups, keys, strict=True))
        ]


def group_name(group: DocumentGroup, number: int) -> str:
    return f"{group.split}-{number:05}"


def group_of(file: Path) -> str:
    """Returns the name of the group that a shard's file belongs to."""
    return file.name.rpartition("-")[0]


def _data_keys(source: Problem, groups: Sequence[DocumentGroup]) -> Sequence[object]:
    """Returns what each group's documents follow from, or None if only reading them shows it."""
    files = [group.file for group in groups if group.file]
    if len(files) < len(groups) or not is_built_in(type(source)):
        return [source._data_key()] * len(groups)
    reading = type(source).__name__, source.reading_settings()
    return [
        None if plug_in_readers([file]) else (reading, stamp)
        for file, stamp in zip(files, stamps(files), strict=True)
    ]


class GroupWriter:
    """Writes or checks one group's shards. `stamp` changes if its documents may have."""

    def __init__(self, folder: ShardFolder, group: DocumentGroup, number: int, stamp: str) -> None:
        self._folder, self._group, self.stamp = folder, group, stamp
        self._out, self._manifest = folder.path, folder.manifest
        self._name = group_name(group, number)
        self._where = str(group.file or f"the {group.split} split")
        self._record = self._out / PROGRESS_FOLDER / f"{self._name}.json"

    def written(self) -> Written:
        """Returns the record of its shards, up to the first that is no longer whole."""
        stored = self._stored()
        whole = list(itertools.takewhile(self._is_whole, stored.shards))
        if whole == stored.shards:
            return stored
        return stored.model_copy(update={"shards": whole, "is_done": False})

    def needs_check(self, retokenise: bool = False) -> bool:
        """Whether it has written something that its stamp does not vouch for."""
        stored = self._stored()
        is_current = (stored.stamp, stored.encoder) == (self.stamp, self._folder.encoder)
        is_vouched_for = bool(self.stamp) and is_current and not retokenise
        return bool(stored.shards or stored.is_done) and not is_vouched_for

    def check(self, threads: int, count: OnTokens, retokenise: bool = False) -> None:
        """Refuses shards that differ from those that it would write now. It changes none."""
        with locked(self._record.with_suffix(".lock")):
            if not self.needs_check(retokenise):  # Another task has just checked it.
                return
            stored, blocks = self._stored(), self._blocks()
            self._read_past(stored, blocks, threads, count, retokenise)
            if stored.is_done and next(blocks, None) is not None:
                if stored.shards:
                    raise self._changed()
                stored.is_done = False
            self._store(stored)

    def write(self, threads: int, count: OnTokens) -> None:
        with locked(self._record.with_suffix(".lock")):
            if (written := self.written()).is_done:
                return
            for leftover in self._folder.partial_files[self._name]:
                leftover.unlink(missing_ok=True)
            blocks = self._blocks()
            summary = self._read_past(written, blocks, threads, count)
            before, chunks = summary.facts, self._encoded(blocks, summary, threads)
            for first in chunks:
                path = self._out / f"{self._name}-{len(written.shards):03}.tokens"
                shard_chunks = itertools.chain([first], chunks)
                shard, before = self._write_shard(path, shard_chunks, before, count)
                written.shards.append(shard)
                self._store(written)
            written.is_done = True
            self._store(written)

    def _stored(self) -> Written:
        """Reads its record. A group whose shards have all been deleted starts afresh."""
        if not self._record.exists():
            return Written()
        stored = Written.model_validate_json(self._record.read_bytes())
        files = (self._out / shard.file for shard in stored.shards)
        return stored if not stored.shards or any(map(Path.exists, files)) else Written()

    def _store(self, written: Written) -> None:
        written.encoder, written.stamp = self._folder.encoder, self.stamp
        write_atomically(self._record, [written.model_dump_json().encode()])

    def _blocks(self) -> Iterator[str]:
        return Corpus(self._where, self._group.documents).blocks()

    def _encoded(self, blocks: Iterator[str], summary: Summary, threads: int) -> Iterator[Chunk]:
        return encoded(blocks, summary, self._folder.tokenizer, threads)

    def _read_past(
        self,
        written: Written,
        blocks: Iterator[str],
        threads: int,
        count: OnTokens,
        retokenise: bool = False,
    ) -> Summary:
        """Reads the documents that the shards hold, and refuses them if they are not the same."""
        summary = Summary(self._where)
        for shard in written.shards:
            shard_blocks = _first_documents(blocks, shard.documents)
            if retokenise or written.encoder != self._folder.encoder:
                ids_hash = hashlib.sha256()
                for chunk in self._encoded(shard_blocks, summary, threads):
                    ids_hash.update(chunk.ids.tobytes())
                    count(len(chunk.ids))
                if ids_hash.hexdigest() != shard.sha256:
                    raise self._changed()
                shard.text = shard.text or str(summary)
            else:
                for block in shard_blocks:
                    summary.add(block)
            if shard.text != str(summary):
                raise self._changed()
        return summary

    def _changed(self) -> UserError:
        return UserError(
            f"{self._where} now gives other tokens than {self._out / self._name}-* hold: the text, "
            "--data, a setting or the code has changed. Use a new --out, or delete those files to "
            "make them again."
        )

    def _write_shard(
        self, path: Path, chunks: Iterator[Chunk], before: Facts, count: OnTokens
    ) -> tuple[Shard, Facts]:
        """Writes a shard, and returns it with the facts of the group's text up to its end."""
        builder, ids_hash, after = ShardBuilder(), hashlib.sha256(), before

        def content() -> Iterator[bytes]:
            nonlocal after
            for chunk in chunks:
                ends = np.flatnonzero(chunk.ids == self._manifest.end_id) + 1
                ids_hash.update(data := builder.add(chunk.ids, ends.tolist()))
                after = chunk.facts
                count(len(chunk.ids))
                yield data
                if chunk.is_closed and builder.values >= SHARD_TOKENS:
                    break

        write_atomically(path, content())
        write_atomically(path.with_suffix(".crc"), [builder.crcs()])
        write_atomically(path.with_suffix(".ends"), [builder.ends()])
        shard = Shard(
            split=self._group.split,
            file=path.name,
            tokens=builder.values,
            documents=builder.records,
            bytes=after.bytes - before.bytes,
            words=after.words - before.words,
            sha256=ids_hash.hexdigest(),
            text=after.fingerprint,
        )
        return shard, after

    def _is_whole(self, shard: Shard) -> bool:
        size = shard.tokens * np.dtype(self._manifest.dtype).itemsize
        sizes = {
            ".tokens": size,
            ".crc": crc_span(0, size).stop,
            ".ends": shard.documents * END_DTYPE.itemsize,
        }
        for suffix, wanted in sizes.items():
            file = (self._out / shard.file).with_suffix(suffix)
            if not file.exists() or file.stat().st_size != wanted:
                return False
        return True


def _first_documents(blocks: Iterator[str], count: int) -> Iterator[str]:
    for block in blocks:
        yield block
        count -= block == END
        if not count:
            return
