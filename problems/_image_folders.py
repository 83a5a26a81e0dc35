"""Finds the splits and the classes of image files, by the folders that they are in."""

import itertools
from pathlib import Path

from ._classification import class_name
from ._split_files import by_split, splits_named

_SUFFIXES = ".png", ".jpg", ".jpeg", ".jfif", ".webp", ".gif", ".bmp", ".tif", ".tiff"
_NETPBM_SUFFIXES = ".pbm", ".pgm", ".ppm"


def is_image(file: Path) -> bool:
    return file.suffix.lower() in _SUFFIXES + _NETPBM_SUFFIXES


def classes_by_split(folder: Path, files: list[Path]) -> dict[str, dict[Path, str]]:
    """Returns each file's class, or else "", from the folders in [SPLIT/][CLASS/]NAME."""
    named = splits_named(folder, files, by_folders=True)
    folders = {file: file.relative_to(folder).parts[:-1] for file in files}
    # What comes before the split is a class, as in cat/train, unless all share it.
    before = [folders[file][: max(named[file].depth, 0)] for file in files]
    shared = _in_common(before)

    def class_of(file: Path) -> str:
        names = [name for i, name in enumerate(folders[file]) if i != named[file].depth]
        return class_name("".join(names[shared : shared + 1]))

    classes = {}
    for split, split_files in by_split(named).items():
        classes[split] = {file: class_of(file) for file in split_files}
    return classes


def _in_common(paths: list[tuple[str, ...]]) -> int:
    """Returns how many of their first names the paths share."""
    levels = zip(*paths, strict=False)
    return len(list(itertools.takewhile(lambda names: len(set(names)) == 1, levels)))


def classes_of(files: list[Path]) -> dict[Path, str]:
    """Returns the classes of a split that is named outright, from where its paths first differ."""
    shared = _in_common([file.parent.parts for file in files])
    depth = min(shared, max(len(file.parent.parts) for file in files) - 1)
    return {file: class_name("".join(file.parent.parts[depth : depth + 1])) for file in files}
