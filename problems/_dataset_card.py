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
        """By the card's own names. "" has those of a config that names no split."""
        given: Any = self.data_files or ("*" if self.data_dir else [])
        is_named = given and isinstance(given[0], _Files)
        found: dict[str, list[Path]] = {}
        for entry in given if is_named else [_Files(split="", path=given)]:
            patterns = [entry.path] if isinstance(entry.path, str) else entry.path
            patterns = [Path(self.data_dir, p).as_posix().replace("**/", "*") for p in patterns]
            own = [f for n, f in files.items() if any(fnmatch.fnmatchcase(n, p) for p in patterns)]
            found |= {entry.split: own} if own else {}
        return found


def declared_splits(folder: Path, files: Mapping[str, Path]) -> dict[str, list[Path]]:
    """Of `files`, by their names in `folder`, those of the default config or the only one here."""
    configs = [(config, own) for config in _configs(folder) if (own := config.splits(files))]
    chosen = [(c, own) for c, own in configs if c.default or c.config_name == "default"] or configs
    if len({repr(own) for _, own in chosen}) > 1:
        names = ", ".join(config.config_name for config, _ in chosen[:8])
        raise UserError(
            f"{folder} has several configs: {names}. Give one's folder as --data. {HOW}"
        )
    splits: dict[str, list[Path]] = {}
    for name, some in chosen[0][1].items() if chosen else ():
        # One of another name, such as unsupervised, is no split of ours.
        named = (SPLIT_OF_WORD[word] for word in words(name) if word in SPLIT_OF_WORD)
        split = next(named, None) if name else ""
        if split in splits:
            raise UserError(f"the README.md of {folder} has several {split} splits. {HOW}")
        splits |= {} if split is None else {split: some}
    return splits


def _configs(folder: Path) -> list[_Config]:
    """A README is prose, so one that is no card declares nothing."""
    try:
        before, matter, _ = "".join(read_text(folder / "README.md")).split("---\n", 2)
        fields = {} if before.strip() else yaml.safe_load(matter)
        return pydantic.TypeAdapter(list[_Config]).validate_python(fields["configs"])
    except (ValueError, yaml.YAMLError, KeyError, TypeError):
        return []
