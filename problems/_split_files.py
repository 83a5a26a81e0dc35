"""Finds the files of each split in a folder, by their names."""

import functools
import logging
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from moe_transformer import UserError
from moe_transformer.data import (
    DataConfig,
    file_sizes,
    list_folder,
    matching_paths,
    path_exists,
    split_pattern,
)
from moe_transformer.data.readers import is_table, uncompressed_name

from ._dataset_card import declared_splits
from ._split_names import HOW, SPLIT_OF_WORD, Named, name_splits, words

_log = logging.getLogger(__name__)

_PAPERWORK = ("readme", "license", "licence")
_LICENCE_OR_README = re.compile(
    r"(?<![A-Z])(README|LICEN[CS]E|COPYING|NOTICE)(?![A-Z])(?!.* .* )"
    r"|(?i:^readme[-_.]|^licen[cs]e([.]|[-_](mit|apache|bsd|[al]?gpl|cc)))"
)
_VOCABULARY = re.compile(r"(?<![a-z])vocab(?![a-z])|^(vocabulary|merges|dict)[.]", re.I)
_ARCHIVE = re.compile(r"\.(tar|tar\.\w+|tgz|zip|7z|rar)$", re.I)
_MAPPED = re.compile(r"cache-[0-9a-f]{16}.*\.arrow")  # What `datasets.map` leaves beside its data.
_PROCESSED = re.compile(
    r"[._-](bpe|spm?|tok|detok|lc|tc|true|lower|clean|norm)(?:[.]?\d+k?)?(?=[._-]|$)", re.I
)
IsData = Callable[[Path], bool]


def data_path(path: Path | None, problem: str, wanted: str) -> Path:
    """Returns `--data`, once it is known to be a file, a folder or a pattern in a folder."""
    if path is None:
        raise UserError(f"{problem} needs --data: {wanted}.")
    if not path_exists(root := split_pattern(path)[0]):
        raise UserError(f"--data {path} does not exist. Check the path.")
    if not (root.is_dir() or root.is_file()):
        raise UserError(f"--data {path} can be read only once. Save it to a file first.")
    return path


def relative(file: Path, folder: Path) -> str:
    return "/".join(file.parts[len(folder.parts) :]) or file.name


def table_filter(path: Path) -> IsData:
    """Returns a test for the files that hold rows, in the folder or the pattern `path`."""
    folder = split_pattern(path)[0]

    def is_data(file: Path) -> bool:
        names_a_split = not SPLIT_OF_WORD.keys().isdisjoint(words(relative(file, folder)))
        return is_table(file, names_a_split=names_a_split)

    return is_data


def is_paperwork(file: Path) -> bool:
    return bool(
        _LICENCE_OR_README.search(file.name)
        or _ARCHIVE.search(file.name)
        or _MAPPED.match(file.name)
    )


def split_files(
    path: Path, data: DataConfig, is_data: IsData, wanted: str, *, quietly: bool = False
) -> dict[str, list[Path]]:
    """Returns and reports each split's files. A single file is "train", whatever its name.

    `quietly`, it does not name the files that it skips.
    """
    if _ARCHIVE.search(path.name) and path.is_file():
        raise UserError(f"{path} is an archive. Unpack it, and give the folder as --data.")
    folder, pattern = split_pattern(path)
    if pattern:
        if any(getattr(data, f"{split}_files") for split in ("train", "validation", "test")):
            raise UserError(f"--data {path} is a pattern, and data.*_files need a folder.")
        if not (files := _matching(folder, pattern, is_data)):
            raise UserError(f"--data {path} does not exist, and as a pattern it matches no data.")
        return announced(folder, by_split(splits_named(folder, files)))
    if splits := named_files(path, data, is_data):
        return announced(path, splits)
    if not path.is_dir():
        return announced(path, {"train": [path]})

    def is_text(file: Path) -> bool:
        return is_data(file) and not is_paperwork(file)

    named = {relative(file, path): file for file in visible_files(path) if is_text(file)}
    if declared := declared_splits(path, named):
        files = declared.pop("", [])
        return announced(path, declared or by_split(splits_named(path, files)))

    # Files that are all named like a vocabulary are the data.
    has_others = any(not _VOCABULARY.search(file.name) for file in named.values())

    def is_read(file: Path) -> bool:
        return is_text(file) and not (has_others and _VOCABULARY.search(file.name))

    files = data_files(path, is_read, wanted, quietly)
    splits = by_split(splits_named(path, files))
    for files in splits.values():
        _require_one_version(files)
    return announced(path, splits)


def named_files(folder: Path, data: DataConfig, is_data: IsData) -> dict[str, list[Path]]:
    """Returns the files of the splits that the settings name outright."""
    owners: dict[Path, str] = {}
    for split in ("train", "validation", "test"):
        if not (patterns := getattr(data, key := f"{split}_files")):
            continue
        if not folder.is_dir():
            raise UserError(f"data.{key} names files in a folder, and --data {folder} is a file.")
        for pattern in [patterns] if (folder / patterns).exists() else patterns.split(","):
            if not (files := _matching(folder, pattern.strip(), is_data)):
                raise UserError(f"data.{key}: {pattern.strip()} matches no data in {folder}.")
            for file in files:
                if _ARCHIVE.search(file.name):
                    raise UserError(f"data.{key}: {file} is an archive. Unpack it.")
                if (other := owners.setdefault(file, split)) != split:
                    raise UserError(f"data.{other}_files and data.{key} both name {file}.")
    splits: dict[str, list[Path]] = {}
    for file, split in owners.items():
        splits.setdefault(split, []).append(file)
    return splits


def _matching(folder: Path, pattern: str, is_data: IsData) -> list[Path]:
    """Returns each file that the pattern matches, and the data in each folder that it matches."""
    files: list[Path] = []
    for path, is_folder in matching_paths(folder, pattern).items():
        files += filter(is_data, visible_files(path)) if is_folder else [path]
    return files


def splits_named(folder: Path, files: list[Path], *, by_folders: bool = False) -> dict[Path, Named]:
    """Returns each file's split. `by_folders`, its own name says nothing, and may be in a class."""
    paths = {file: file.parts[len(folder.parts) : -1 if by_folders else None] for file in files}
    named = name_splits(dict.fromkeys(paths.values()), ends_in_class=by_folders)
    return {file: named[path] for file, path in paths.items()}


def by_split(named: Mapping[Path, Named]) -> dict[str, list[Path]]:
    """Groups the files by split. If no name has a split in it, all are "train"."""
    splits: dict[str, list[Path]] = {}
    for file, (split, _) in named.items():
        splits.setdefault(split, []).append(file)
    if "" not in splits:
        return splits
    unnamed = splits.pop("")
    if splits:
        split, (file, *_) = next(iter(splits.items()))
        raise UserError(
            f"{file} is named as {split} data, but {unnamed[0]} names no split. Put train, "
            f"valid or test in the name of every file or its subfolder, or of none. {HOW}"
        )
    return {"train": unnamed}


def announced(path: Path, splits: dict[str, list[Path]]) -> dict[str, list[Path]]:
    for split, files in splits.items():
        size = sum(file_sizes(files))
        names = _some(path if path.is_dir() else path.parent, files)
        count = f"{len(files):,} file{'s' * (len(files) > 1)}"
        _say_once(path, f"{split}: {count}, {size:,} bytes: {names}")
    return splits


@functools.cache
def _say_once(about: Path, message: str) -> None:
    """A sweep opens the same data for every run."""
    _log.info(message)


def data_files(folder: Path, is_data: IsData, wanted: str, quietly: bool = False) -> list[Path]:
    """Returns a folder's data files in name order. The others are named in a notice."""
    files: list[Path] = []
    skipped: list[Path] = []
    for file in visible_files(folder):
        (files if is_data(file) and file.stem.lower() not in _PAPERWORK else skipped).append(file)
    names = _some(folder, skipped)
    if not files:
        raise UserError(f"{folder} has no {wanted}. It has: {names or 'nothing'}.")
    if skipped and not quietly:
        _log.warning("Skipping what is not named like data in %s: %s.", folder, names)
    unpacked = {file for file in files if uncompressed_name(file.name) == file.name}
    packed = {
        file
        for file in set(files) - unpacked
        if file.with_name(uncompressed_name(file.name)) in unpacked
    }
    for file in sorted(packed, key=str):
        _log.warning("Skipping %s, and reading the unpacked file beside it.", file)
    return [file for file in files if file not in packed]


def _require_one_version(files: list[Path]) -> None:
    """Refuses files such as train.bpe.en beside train.en."""
    first: dict[Path, Path] = {}
    for file in files:
        plain = file.with_name(_PROCESSED.sub("", uncompressed_name(file.name)))
        if (other := first.setdefault(plain, file)) != file and _marks(other) != _marks(file):
            raise UserError(f"{other} and {file} look like two versions of one text. {HOW}")


def _marks(file: Path) -> list[str]:
    return _PROCESSED.findall(file.name)


def _some(folder: Path, files: list[Path]) -> str:
    names = ", ".join(relative(file, folder) for file in files[:5])
    return names + (f" and {len(files) - 5:,} more" if len(files) > 5 else "")


def visible_files(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    if folder.resolve() in above:
        raise UserError(f"{folder} links to a folder that it is in. Remove the link.")
    for path, is_folder in _listed(folder):
        yield from visible_files(path, (*above, folder.resolve())) if is_folder else [path]


def _listed(folder: Path) -> list[tuple[Path, bool]]:
    """Returns the entries that are not hidden in name order, each with whether it is a folder."""
    try:
        entries = sorted(list_folder(folder).items(), key=lambda entry: entry[0].name)
        return [(path, is_folder) for path, is_folder in entries if path.name[0] != "."]
    except OSError as error:
        raise UserError(f"{folder} cannot be read: {error.strerror or error}.") from None
