"""Finds the files of each split in a folder, by their names."""

import logging
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from moe_transformer import UserError

_log = logging.getLogger(__name__)

_SPLIT_OF_WORD = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "t10k"), "test"),
}
_PAPERWORK = ("readme", "license", "licence")


def data_path(path: Path | None, problem: str, wanted: str) -> Path:
    """`--data`, once it is known to be a file or a folder."""
    if path is None:
        raise UserError(f"{problem} needs --data: {wanted}.")
    if not path.exists():
        raise UserError(f"--data {path} does not exist. Check the path.")
    if not (path.is_dir() or path.is_file()):
        raise UserError(f"--data {path} can be read only once. Save it to a file first.")
    return path


def suffix(file: Path) -> str:
    """In lower case, and the one before .gz."""
    return Path(file.name.lower().removesuffix(".gz")).suffix


def split_files(path: Path, is_data: Callable[[Path], bool], wanted: str) -> dict[str, list[Path]]:
    """Each split's files. A single file is "train", whatever its name."""
    if not path.is_dir():
        return {"train": [path]}
    return by_split(data_files(path, is_data, wanted), lambda file: split_of(file, path))


def by_split(files: list[Path], split_named: Callable[[Path], str]) -> dict[str, list[Path]]:
    """If no name has a split in it, all are "train"."""
    splits: dict[str, list[Path]] = {}
    for file in files:
        splits.setdefault(split_named(file), []).append(file)
    if "" not in splits:
        return splits
    unnamed = splits.pop("")
    if splits:
        split, named = next(iter(splits.items()))
        raise UserError(
            f"{named[0]} is named as {split} data, but {unnamed[0]} names no split. Put train, "
            "valid or test in the name of every file or its subfolder, or of none."
        )
    return {"train": unnamed}


def data_files(folder: Path, is_data: Callable[[Path], bool], wanted: str) -> list[Path]:
    """In name order. The others are named in a notice."""
    files: list[Path] = []
    skipped: list[Path] = []
    for file in visible_files(folder):
        (files if is_data(file) and file.stem.lower() not in _PAPERWORK else skipped).append(file)
    names = ", ".join(str(file.relative_to(folder)) for file in skipped[:5])
    names += f" and {len(skipped) - 5:,} more" if len(skipped) > 5 else ""
    if not files:
        raise UserError(f"{folder} has no {wanted}. It has: {names or 'nothing'}.")
    if skipped:
        _log.warning("Skipping what is not named like data in %s: %s.", folder, names)
    packed = {file.with_name(f"{file.name}.gz") for file in files}.intersection(files)
    for file in sorted(packed):
        _log.warning("Skipping %s, and reading the unpacked file beside it.", file)
    return [file for file in files if file not in packed]


def visible_files(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    if folder.resolve() in above:
        raise UserError(f"{folder} links to a folder that it is in. Remove the link.")
    try:
        paths = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    except OSError as error:
        raise UserError(f"{folder} cannot be read: {error.strerror}.") from None
    for path in paths:
        yield from visible_files(path, (*above, folder.resolve())) if path.is_dir() else [path]


def split_of(file: Path, folder: Path) -> str:
    """The outermost name decides, so that train/a_test_of_wills.txt is training data."""
    for name in file.relative_to(folder).parts:
        words = re.findall(r"t10k|[^\W\d_]+", name.lower())
        splits = sorted({_SPLIT_OF_WORD[word] for word in words if word in _SPLIT_OF_WORD})
        if len(splits) > 1:
            raise UserError(f"{file} is named as both {splits[0]} and {splits[1]} data. Rename it.")
        if splits:
            return splits[0]
    return ""
