"""What the problems have in common that read rows from a file, a folder or a pattern."""

import functools
from pathlib import Path

from moe_transformer.data import DataConfig, Problem

from ._split_files import data_path, split_files, table_filter

TABLES = "files of rows, such as .jsonl, .csv or .parquet (`moe list readers` has all)"


class TableProblem(Problem):
    """A problem that reads the rows of each split's `_files`."""

    _registered_as: str

    def splits(self) -> tuple[str, ...]:
        return tuple(self._files)

    def files_read(self) -> list[Path]:
        return [file for files in self._files.values() for file in files]

    @functools.cached_property
    def _files(self) -> dict[str, list[Path]]:
        path = data_path(self.path, self._registered_as, f"{TABLES}, or a folder of them")
        return split_files(path, self.config[DataConfig], table_filter(path), TABLES)
