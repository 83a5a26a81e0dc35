"""Language modelling on the user's own files."""

import collections
import functools
import itertools
import logging
from collections.abc import Iterable, Iterator
from pathlib import Path

from moe_transformer import UserError, register
from moe_transformer.data import DataConfig, DocumentGroup, TextProblem, file_sizes, read_text

from ._split_files import data_path, is_paperwork, split_files, suffix, visible_files
from ._tables import names_its_fields, read_rows

_log = logging.getLogger(__name__)

_Document = Iterable[str]
_KINDS = (".txt", ".jsonl", ".gz", ".ndjson", ".zst", ".zstd"), (".parquet",), (".arrow",)
"""A folder is read by the kind of which it has the most bytes."""
_LAST_RESORTS = (".tokens",), (".raw",)
_TABLES = ".csv", ".tsv"


@register.problem
class TextFile(TextProblem):
    """Text, JSON Lines, Parquet or a table from --data: a file, a folder of splits, or a glob."""

    def splits(self) -> tuple[str, ...]:
        return (*self._files, "validation") if self._holds_out else tuple(self._files)

    def documents(self, split: str) -> Iterator[_Document]:
        if split == "test" or not self._holds_out:
            return self._read(self._files[split])
        cut, total = self._hold_out
        start, stop = (0, cut) if split == "train" else (cut, total)
        if self._counts_rows:
            return itertools.islice(self._read(self._files["train"]), start, stop)
        return _character_slice(self._read(self._files["train"]), start, stop)

    def files_read(self) -> list[Path]:
        return [file for files in self._files.values() for file in files]

    def document_groups(self) -> Iterator[DocumentGroup]:
        """A group for each file. Nothing is held out, which would take a pass over them all."""
        if type(self).documents is not TextFile.documents:
            yield from super().document_groups()
            return
        for split, files in self._files.items():
            for file in files:
                yield DocumentGroup(split, functools.partial(self._read, [file]), file)

    @functools.cached_property
    def _files(self) -> dict[str, list[Path]]:
        path = data_path(
            self.path, "text_file", "a text, JSON Lines or Parquet file, or a folder of them"
        )
        kinds = ", ".join(itertools.chain(*_KINDS, *_LAST_RESORTS))
        wanted = f"{kinds} files. Name yours by data.train_files, or as --data"
        if (path / "manifest.json").is_file() and (path / "tokenizer").is_dir():
            raise UserError(f"{path} holds tokens from `moe prepare`. Use --problem tokens.")
        sizes: collections.Counter[str] = collections.Counter()
        files = [f for f in visible_files(path) if not is_paperwork(f)] if path.is_dir() else []
        for file, size in zip(files, file_sizes(files), strict=True):
            sizes[file.suffix.lower()] += 1 + size
        known: tuple[str, ...] = max(_KINDS, key=lambda kind: sum(sizes[s] for s in kind))
        known = next(filter(set(sizes).intersection, (known, *_LAST_RESORTS)), sum(_KINDS, ()))
        known = _KINDS[0][:3] if self._data.legacy_reading else known
        return split_files(path, self._data, lambda file: file.suffix.lower() in known, wanted)

    @property
    def _data(self) -> DataConfig:
        return self.config[DataConfig]

    def _has_rows(self, file: Path) -> bool:
        return names_its_fields(file) or (suffix(file) in _TABLES and not self._data.legacy_reading)

    @property
    def _holds_out(self) -> bool:
        return "train" in self._files and "validation" not in self._files

    @functools.cached_property
    def _counts_rows(self) -> bool:
        return all(map(self._has_rows, self._files["train"]))

    @functools.cached_property
    def _hold_out(self) -> tuple[int, int]:
        """Where the validation split starts and ends in the training files."""
        unit, documents = (
            "row" if self._counts_rows else "character",
            self._read(self._files["train"]),
        )
        sizes = (1 if self._counts_rows else sum(map(len, pieces)) for pieces in documents)
        total = self.remembered("training size", lambda: sum(sizes))
        if total < 2:
            raise UserError(
                f"{self.path} has one {unit}, too few for a training and a validation split. "
                "Give it more text."
            )
        _log.info("The last 10%% of the %ss in %s are the validation split.", unit, self.path)
        return total * 9 // 10, total

    def _read(self, files: list[Path]) -> Iterator[_Document]:
        key, legacy = self._data.text_key, self._data.legacy_reading
        for file in files:
            if self._has_rows(file):
                rows = read_rows(file, legacy, has_header=not key.isdecimal(), wanted=[key])
                texts = (row.text(key, "data.text_key") for row in rows)
                yield from ([text] for text in _not_empty(filter(None, texts), file))
            else:
                yield _not_empty(read_text(file), file)


def _not_empty(texts: Iterator[str], file: Path) -> Iterator[str]:
    has_text = False
    for text in texts:
        has_text = has_text or not text.isspace()
        yield text
    if not has_text:
        raise UserError(f"{file} is empty: it has no text. Fill it, or leave it out.")


def _character_slice(documents: Iterable[_Document], start: int, stop: int) -> Iterator[_Document]:
    """What lies in [start, stop) of all the text. Read each document before asking for the next."""
    position = 0

    def clip(document: _Document) -> Iterator[str]:
        nonlocal position
        for piece in document:
            yield piece[max(start - position, 0) : max(stop - position, 0)]
            position += len(piece)

    return map(clip, documents)
