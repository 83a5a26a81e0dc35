"""Language modelling on the user's own files."""

import functools
import itertools
import logging
from collections.abc import Iterable, Iterator
from pathlib import Path

from moe_transformer import UserError, register
from moe_transformer.data import DataConfig, DocumentGroup, TextProblem
from moe_transformer.data.readers import document_filter, has_rows, read_documents

from ._split_files import data_path, is_paperwork, split_files, visible_files

_log = logging.getLogger(__name__)

_Document = Iterable[str]
_WANTED = (
    "text, JSON Lines, Parquet or Arrow files. Name yours by data.train_files or as --data, or add "
    "a reader for their suffix"
)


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
        """Yields a group for each file. It holds nothing out, which would take a pass over all."""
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
        if (path / "manifest.json").is_file() and (path / "tokenizer").is_dir():
            raise UserError(f"{path} holds tokens from `moe prepare`. Use --problem tokens.")
        files = visible_files(path) if path.is_dir() else ()
        is_data = document_filter([file for file in files if not is_paperwork(file)])
        return split_files(path, self.config[DataConfig], is_data, _WANTED)

    @property
    def _holds_out(self) -> bool:
        return "train" in self._files and "validation" not in self._files

    @functools.cached_property
    def _counts_rows(self) -> bool:
        return all(map(has_rows, self._files["train"]))

    @functools.cached_property
    def _hold_out(self) -> tuple[int, int]:
        """Where the validation split starts and ends in the training files."""
        unit = "row" if self._counts_rows else "character"
        documents = self._read(self._files["train"])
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
        for file in files:
            yield from read_documents(file, self.config[DataConfig].text_key)


def _character_slice(documents: Iterable[_Document], start: int, stop: int) -> Iterator[_Document]:
    """Returns [start, stop) of all the text. Read each document before asking for the next."""
    position = 0

    def clip(document: _Document) -> Iterator[str]:
        nonlocal position
        for piece in document:
            yield piece[max(start - position, 0) : max(stop - position, 0)]
            position += len(piece)

    return map(clip, documents)
