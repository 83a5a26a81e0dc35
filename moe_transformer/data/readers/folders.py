"""Which of a folder's files are data, by their suffixes. A file that is named is always read."""

import collections
from collections.abc import Callable, Sequence
from pathlib import Path

from moe_transformer.core.registry import register
from moe_transformer.data.readers.formats import has_rows, suffix
from moe_transformer.data.readers.text import uncompressed_name
from moe_transformer.storage.listings import file_sizes

_USUAL_KINDS = "txt", "parquet", "arrow"
_LAST_RESORTS = "tokens", "raw"
_DESCRIPTIONS = "dataset_info.json", "state.json"  # `save_to_disk` puts them in a split's folder.


def is_table(file: Path, *, names_a_split: bool) -> bool:
    """Whether a folder's file holds rows. Most .json files beside data only describe it."""
    if suffix(file) == "json":
        return names_a_split and file.name not in _DESCRIPTIONS
    return has_rows(file)


def document_filter(files: Sequence[Path]) -> Callable[[Path], bool]:
    """Returns a test for the files that hold a folder's documents, given all of its files.

    They are of the kind that has the most bytes, so a list of URLs beside Parquet is left out.
    """
    bytes_by_kind = collections.Counter[str]()
    for file, size in zip(files, file_sizes(files), strict=True):
        bytes_by_kind[_kind(file)] += 1 + size
    largest = max(_USUAL_KINDS, key=bytes_by_kind.__getitem__)
    present = [kind for kind in (largest, *_LAST_RESORTS) if bytes_by_kind[kind]]
    kinds = present[:1] or _USUAL_KINDS
    return lambda file: _kind(file) in kinds


def _kind(file: Path) -> str:
    """JSON Lines, compressed files and the formats that plug-ins add are read along with .txt."""
    name = suffix(file)
    is_compressed = uncompressed_name(file.name) != file.name
    is_added = name in register.reader and name not in register.reader.built_ins
    return "txt" if name in ("jsonl", "ndjson") or is_compressed or is_added else name
