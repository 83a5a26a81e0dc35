"""Language modelling on files of tokens, which are read in place."""

import functools
from pathlib import Path

from moe_transformer import UserError, register
from moe_transformer.data import (
    DataConfig,
    TokenFile,
    Tokenizer,
    TokenProblem,
    character_tokenizer,
)

from . import _token_formats as formats
from ._split_files import data_path, split_files, visible_files

_WANTED = "a folder from `moe prepare`, datatrove or nanoGPT, or a Megatron prefix"


@register.problem
class Tokens(TokenProblem):
    """Token ids from --data, as moe prepare, datatrove, Megatron or nanoGPT wrote them."""

    def token_files(self) -> dict[str, list[TokenFile]]:
        return {split: [*map(_open, paths)] for split, paths in self._paths.items()}

    def tokenizer_hint(self) -> str | None:
        paths = (path for paths in self._paths.values() for path in paths)
        if len(names := set(filter(None, map(formats.datatrove_tokenizer, paths)))) > 1:
            raise UserError(f"{self.name} mixes the tokenizers {' and '.join(sorted(names))}.")
        return min(names, default=None)

    def own_tokenizer(self) -> tuple[str, Tokenizer] | None:
        if (stored := super().own_tokenizer()) or not self.path:
            return stored
        meta = (self.path.parent if self.path.is_file() else self.path) / "meta.pkl"
        if not meta.is_file():
            return None
        return "huggingface", character_tokenizer(formats.nanogpt_characters(meta))

    @functools.cached_property
    def _paths(self) -> dict[str, list[Path]]:
        path = self.path
        if path and path.suffix == ".idx":
            return {"train": [path.with_suffix(".bin")]}
        if path and Path(f"{path}.idx").is_file():
            return {"train": [Path(f"{path}.bin")]}
        path = data_path(path, "tokens", _WANTED)
        if path.is_file() and path.suffix not in (".bin", ".ds"):
            raise UserError(f"{path} is not a file of tokens. Give {_WANTED}.")
        for file in visible_files(path) if path.is_dir() else ():  # An index outlives its shard.
            if file.name.endswith((".ds.index", ".idx")):
                _open(file.with_suffix(".bin" if file.suffix == ".idx" else ""))
        wanted = f"tokens. Give {_WANTED}. Text is read by --problem text_file"
        splits = split_files(path, self.config[DataConfig], _is_tokens, wanted, quietly=True)
        # A pattern matches the indices too.
        shards = {split: [*filter(_is_tokens, files)] for split, files in splits.items()}
        return {split: files for split, files in shards.items() if files}


def _is_tokens(file: Path) -> bool:
    return file.suffix in (".bin", ".ds")


def _open(path: Path) -> TokenFile:
    if path.suffix == ".ds":
        return formats.datatrove_file(path)
    has_index = path.with_suffix(".idx").exists()
    return formats.megatron_file(path) if has_index else formats.nanogpt_file(path)
