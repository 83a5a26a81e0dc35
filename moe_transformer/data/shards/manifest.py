"""manifest.json, which makes a folder of shards whole. docs/corpora.md has the format."""

from pathlib import Path
from typing import Self

import pydantic

from moe_transformer.core.errors import UserError
from moe_transformer.data.shards.files import TokenFile
from moe_transformer.data.tokenizers.tokenizer import Tokenizer, identity

MANIFEST_FILE, TOKENIZER_FOLDER, PROGRESS_FOLDER = "manifest.json", "tokenizer", ".progress"
FORMAT_VERSION = 1


class Shard(pydantic.BaseModel):
    split: str
    file: str = pydantic.Field(pattern=r"^[\w-]+\.tokens$")
    tokens: pydantic.PositiveInt
    """With an end token after each document."""
    documents: int
    bytes: int
    words: int
    sha256: str
    text: str = ""
    """The fingerprint of its group's documents, from the first to the last of this shard."""


class Manifest(pydantic.BaseModel):
    format_version: int = FORMAT_VERSION
    tokenizer: str
    """As `data.tokenizer` named it."""
    tokenizer_sha256: str
    vocab_size: int
    end_id: int
    dtype: str = pydantic.Field(pattern=r"^<u[24]$")
    tokens: dict[str, int] = {}
    documents: dict[str, int] = {}
    """By split."""
    shards: list[Shard] = []

    @classmethod
    def read(cls, folder: Path) -> Self:
        path = folder / MANIFEST_FILE
        if not path.exists():
            raise UserError(
                f"`moe prepare` has not finished {folder}. Run it again, for each --shard."
            )
        try:
            manifest = cls.model_validate_json(path.read_bytes())
        except pydantic.ValidationError as error:
            first = error.errors()[0]
            cause = f"{'.'.join(map(str, first['loc']))} {first['msg']}".strip()
            raise UserError(f"{path} is damaged ({cause}). Run `moe prepare` again.") from None
        if manifest.format_version != FORMAT_VERSION:
            raise UserError(f"{path} is of a later format. Upgrade moe-transformer.")
        return manifest

    def load_tokenizer(self, folder: Path) -> Tokenizer:
        tokenizer = Tokenizer.load(folder / TOKENIZER_FOLDER)
        stored = identity(tokenizer)["sha256"], tokenizer.vocab_size, tokenizer.end_id
        if stored != (self.tokenizer_sha256, self.vocab_size, self.end_id):
            raise UserError(
                f"{folder / TOKENIZER_FOLDER} is not the tokenizer that made its shards."
            )
        return tokenizer

    def token_file(self, folder: Path, shard: Shard) -> TokenFile:
        return TokenFile(folder / shard.file, self.dtype, shard.tokens, sha256=shard.sha256)
