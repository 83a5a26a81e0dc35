"""The splits that a Hugging Face data set declares, at the top of its README.md."""

import fnmatch
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pydantic
import yaml

from moe_transformer import UserError
from moe_transformer.data import read_text

from ._split_names import HOW, SPLIT_OF_WORD, words


class _Files(pydantic.BaseModel):
    split: str = "train"
    path: str | list[str]


class _Config(pydantic.BaseModel, coerce_numbers_to_str=True):
    config_name: str
    data_files: str | list[str] | list[_Files] = []
    data_dir: str = ""
    default: bool = False

    def splits(self, files: Mapping[str, Path]) -> dict[str, list[Path]]:
        """Returns the files under the card's names for splits, or under "" if it names none."""
        entries: Any = self.data_files or ("*" if self.data_dir else [])
        if not (entries and isinstance(entries[0], _Files)):
            entries = [_Files(split="", path=entries)]
        splits = {entry.split: self._matching(entry.path, files) for entry in entries}
        return {split: matches for split, matches in splits.items() if matches}

    def _matching(self, paths: str | list[str], files: Mapping[str, Path]) -> list[Path]:
        names: set[str] = set()
        for path in [paths] if isinstance(paths, str) else paths:
            pattern = Path(self.data_dir, path).as_posix().replace("**/", "*")
            names.update(fnmatch.filter(files, pattern))
        return [file for name, file in files.items() if name in names]


def declared_splits(folder: Path, files: Mapping[str, Path]) -> dict[str, list[Path]]:
    """Returns the splits of the card's default config, or of the only one whose files are here.

    `files` has the folder's files by their names in it.
    """
    present = [config for config in _configs(folder) if config.splits(files)]
    defaults = [config for config in present if config.default or config.config_name == "default"]
    if not (chosen := defaults or present):
        return {}
    if len({repr(config.splits(files)) for config in chosen}) > 1:
        names = ", ".join(config.config_name for config in chosen[:8])
        raise UserError(
            f"{folder} has several configs: {names}. Give one's folder as --data. {HOW}"
        )
    splits: dict[str, list[Path]] = {}
    for name, split_files in chosen[0].splits(files).items():
        named = [SPLIT_OF_WORD[word] for word in words(name) if word in SPLIT_OF_WORD]
        if name and not named:  # One such as `unsupervised` is no split of ours.
            continue
        split = named[0] if named else ""
        if split in splits:
            raise UserError(f"the README.md of {folder} has several {split} splits. {HOW}")
        splits[split] = split_files
    return splits


def _configs(folder: Path) -> list[_Config]:
    """A README is prose, so one that is no card declares nothing."""
    try:
        before, matter, _ = "".join(read_text(folder / "README.md")).split("---\n", 2)
        fields = {} if before.strip() else yaml.safe_load(matter)
        return pydantic.TypeAdapter(list[_Config]).validate_python(fields["configs"])
    except (ValueError, yaml.YAMLError, KeyError, TypeError):
        return []
