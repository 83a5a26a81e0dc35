"""Finds the files of each split in a folder, by their names."""

import fnmatch
import logging
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from moe_transformer import UserError
from moe_transformer.data import DataConfig, file_sizes, list_folder, path_exists, split_pattern

from . import _release_1
from ._dataset_card import declared_splits
from ._split_names import HOW, Named, name_splits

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
    """`--data`, once it is known to be a file, a folder or a pattern in a folder."""
    if path is None:
        raise UserError(f"{problem} needs --data: {wanted}.")
    if not path_exists(root := split_pattern(path)[0]):
        raise UserError(f"--data {path} does not exist. Check the path.")
    if not (root.is_dir() or root.is_file()):
        raise UserError(f"--data {path} can be read only once. Save it to a file first.")
    return path


def suffix(file: Path) -> str:
    """In lower case, and the one before .gz or .zst."""
    return Path(unpacked(file.name.lower())).suffix


def unpacked(name: str) -> str:
    return re.sub(r"\.(gz|zstd?)$", "", name)


def relative(file: Path, folder: Path) -> str:
    return "/".join(file.parts[len(folder.parts) :]) or file.name


def is_paperwork(file: Path) -> bool:
    return bool(
        _LICENCE_OR_README.search(file.name)
        or _ARCHIVE.search(file.name)
        or _MAPPED.match(file.name)
    )


def split_files(
    path: Path, data: DataConfig, is_data: IsData, wanted: str, *, quietly: bool = False
) -> dict[str, list[Path]]:
    """Each split's files, which it reports. A single file is "train", whatever its name.

    `quietly`, it does not name the files that it skips.
    """
    if not data.legacy_reading and _ARCHIVE.search(path.name) and path.is_file():
        raise UserError(f"{path} is an archive. Unpack it, and give the folder as --data.")
    folder, pattern = split_pattern(path)
    if pattern:
        if any(getattr(data, f"{split}_files") for split in ("train", "validation", "test")):
            raise UserError(f"--data {path} is a pattern, and data.*_files need a folder.")
        if not (files := _matching(folder, pattern, is_data)):
            raise UserError(f"--data {path} does not exist, and as a pattern it matches no data.")
        return announced(folder, by_split(splits_named(folder, files, data)))
    if splits := named_files(path, data, is_data):
        return announced(path, splits)
    if not path.is_dir():
        return announced(path, {"train": [path]})

    def is_text(file: Path) -> bool:
        return is_data(file) and (data.legacy_reading or not is_paperwork(file))

    named = {relative(file, path): file for file in visible_files(path) if is_text(file)}
    if not data.legacy_reading and (declared := declared_splits(path, named)):
        files = declared.pop("", [])
        return announced(path, declared or by_split(splits_named(path, files, data)))

    # Files that are all named like a vocabulary are the data.
    has_others = any(not _VOCABULARY.search(file.name) for file in named.values())
    skips = has_others and not data.legacy_reading
    files = data_files(
        path, lambda f: is_text(f) and not (skips and _VOCABULARY.search(f.name)), wanted, quietly
    )
    splits = by_split(splits_named(path, files, data))
    for some in () if data.legacy_reading else splits.values():
        _require_one_version(some)
    return announced(path, splits)


def named_files(folder: Path, data: DataConfig, is_data: IsData) -> dict[str, list[Path]]:
    """Those of the splits that the settings name outright."""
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
    return {
        split: [f for f in owners if owners[f] == split] for split in dict.fromkeys(owners.values())
    }


def _matching(folder: Path, pattern: str, is_data: IsData) -> list[Path]:
    """A file that is named, or matched by a pattern, is read whatever its suffix."""
    if (folder / pattern).exists():
        found = {folder / pattern: (folder / pattern).is_dir()}
    else:
        found = dict(_glob(folder, Path(pattern).parts)) if folder.is_dir() else {}
    files: list[Path] = []
    for path, is_folder in found.items():
        files += filter(is_data, visible_files(path)) if is_folder else [path]
    return files


def _glob(folder: Path, names: tuple[str, ...]) -> Iterator[tuple[Path, bool]]:
    """Yields each match, with whether it is a folder. ** is any depth.

    It lists only the folders that can match, as a bucket may be huge.
    """
    name, rest = names[0], names[1:]
    if name == "**" and rest:
        yield from _glob(folder, rest)
        rest = names
    for path, is_folder in _listed(folder):
        if not fnmatch.fnmatchcase(path.name, name):
            continue
        if not rest:
            yield path, is_folder
        elif is_folder:
            yield from _glob(path, rest)


def splits_named(
    folder: Path, files: list[Path], data: DataConfig, *, by_folders: bool = False
) -> dict[Path, Named]:
    """`by_folders`, a file's own name says nothing, and its folder may be a class."""
    paths = {file: file.parts[len(folder.parts) : -1 if by_folders else None] for file in files}
    name = _release_1.name_splits if data.legacy_reading else name_splits
    found = name(dict.fromkeys(paths.values()), ends_in_class=by_folders)
    return {file: found[path] for file, path in paths.items()}


def by_split(named: Mapping[Path, Named]) -> dict[str, list[Path]]:
    """If no name has a split in it, all are "train"."""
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
        _log.info(f"{split}: {len(files):,} file{'s' * (len(files) > 1)}, {size:,} bytes: {names}")
    return splits


def data_files(folder: Path, is_data: IsData, wanted: str, quietly: bool = False) -> list[Path]:
    """In name order. The others are named in a notice."""
    files: list[Path] = []
    skipped: list[Path] = []
    for file in visible_files(folder):
        (files if is_data(file) and file.stem.lower() not in _PAPERWORK else skipped).append(file)
    names = _some(folder, skipped)
    if not files:
        raise UserError(f"{folder} has no {wanted}. It has: {names or 'nothing'}.")
    if skipped and not quietly:
        _log.warning("Skipping what is not named like data in %s: %s.", folder, names)
    copies = {file.with_name(file.name + end) for file in files for end in (".gz", ".zst")}
    packed = copies.intersection(files)
    for file in sorted(packed, key=str):
        _log.warning("Skipping %s, and reading the unpacked file beside it.", file)
    return [file for file in files if file not in packed]


def _require_one_version(files: list[Path]) -> None:
    """Such as train.bpe.en beside train.en."""
    first: dict[Path, Path] = {}
    for file in files:
        plain = file.with_name(_PROCESSED.sub("", unpacked(file.name)))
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
