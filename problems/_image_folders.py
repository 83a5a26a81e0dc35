"""Finds the splits and the classes of image files, by the folders that they are in."""

from pathlib import Path

from ._classification import class_name
from ._split_files import by_split, split_of

_SUFFIXES = ".png", ".jpg", ".jpeg", ".jfif", ".webp", ".gif", ".bmp", ".tif", ".tiff"
_NETPBM_SUFFIXES = ".pbm", ".pgm", ".ppm"


def is_image(file: Path) -> bool:
    return file.suffix.lower() in _SUFFIXES + _NETPBM_SUFFIXES


def classes_by_split(folder: Path, files: list[Path]) -> dict[str, dict[Path, str]]:
    """Each file's class, or else "", from [SPLIT/][CLASS/]NAME. Its own name says nothing."""
    folders = {file: file.relative_to(folder).parts[:-1] for file in files}
    tops = {names[:1] for names in folders.values()}
    splits = {top: split_of(folder.joinpath(*top), folder) for top in tops}
    # A flat folder named train, beside car and ship, is a class.
    has_splits = (
        all(splits.values())
        or len(set(splits.values()) - {""}) > 1
        or any(splits[names[:1]] and names[1:] for names in folders.values())
    )
    grouped = by_split(files, lambda file: splits[folders[file][:1]] if has_splits else "")
    depth = int(has_splits)
    return {
        split: {file: class_name("".join(folders[file][depth : depth + 1])) for file in some}
        for split, some in grouped.items()
    }
