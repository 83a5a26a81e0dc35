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
    **dict.fromkeys(("test", "testing"), "test"),
}
_PAPERWORK = ("readme", "license", "licence")


def split_files(folder: Path, suffixes: tuple[str, ...]) -> dict[str, list[Path]]:
    """Each split's files, in name order. If no name has a split in it, all are "train"."""
    files = _data_files(folder, lambda file: file.suffix.lower() in suffixes)
    if not files:
        raise UserError(
            f"{folder} has no {', '.join(suffixes)} files. Rename yours, or name one as --data."
        )
    splits: dict[str, list[Path]] = {}
    for file in files:
        splits.setdefault(_split_of(file, folder), []).append(file)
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


def _data_files(folder: Path, is_readable: Callable[[Path], bool]) -> list[Path]:
    files: list[Path] = []
    skipped: list[Path] = []
    for file in _visible_files(folder, ()):
        is_data = is_readable(file) and file.stem.lower() not in _PAPERWORK
        (files if is_data else skipped).append(file)
    if files and skipped:
        names = ", ".join(str(file.relative_to(folder)) for file in skipped[:5])
        more = f" and {len(skipped) - 5:,} more" if len(skipped) > 5 else ""
        _log.warning("Skipping what is not named like data in %s: %s%s.", folder, names, more)
    return files


def _visible_files(folder: Path, above: tuple[Path, ...]) -> Iterator[Path]:
    if folder.resolve() in above:
        raise UserError(f"{folder} links to a folder that it is in. Remove the link.")
    try:
        paths = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    except OSError as error:
        raise UserError(f"{folder} cannot be read: {error.strerror}.") from None
    for path in paths:
        yield from _visible_files(path, (*above, folder.resolve())) if path.is_dir() else [path]


def _split_of(file: Path, folder: Path) -> str:
    """The outermost name decides, so that train/a_test_of_wills.txt is training data."""
    for name in file.relative_to(folder).parts:
        words = re.findall(r"[^\W\d_]+", name.lower())
        splits = sorted({_SPLIT_OF_WORD[word] for word in words if word in _SPLIT_OF_WORD})
        if len(splits) > 1:
            raise UserError(f"{file} is named as both {splits[0]} and {splits[1]} data. Rename it.")
        if splits:
            return splits[0]
    return ""
