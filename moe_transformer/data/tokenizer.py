"""The tokenizer contract, how a tokenizer is stored, and the byte tokenizer."""

import abc
import hashlib
import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from moe_transformer.data.cache import write_atomically
from moe_transformer.errors import UserError
from moe_transformer.registry import register

REPLACEMENT = "\N{REPLACEMENT CHARACTER}".encode()


class Tokenizer(abc.ABC):
    """Lossless text to ids and back, named by `@register.tokenizer`.

    All of its state is `model`, the bytes that `train` gave. No id means padding.
    """

    learns: ClassVar[bool] = False
    """Whether `train` must make a model first."""
    vocab_size: int
    end_id: int
    """Ends a document. If `encode` gives it, there it is a token like any other."""

    def __init__(self, model: bytes = b"") -> None:
        self.model = model

    @classmethod
    def train(cls, sample: Iterable[str], vocab_size: int) -> bytes:
        """A model of at most `vocab_size` tokens, always the same for the same sample."""
        raise NotImplementedError

    @property
    def start_ids(self) -> tuple[int, ...]:
        """What a document's first token follows: one id, or none."""
        return (self.end_id,)

    @property
    def stop_ids(self) -> tuple[int, ...]:
        """Those at which decoding stops, `end_id` first."""
        return (self.end_id,)

    @property
    def continuing(self) -> "Tokenizer":
        """For text that follows other text. It differs if this one puts a space before a text."""
        return self

    @abc.abstractmethod
    def encode(self, text: str) -> np.ndarray:
        """int32 ids, with nothing added at the start or the end."""

    def encode_blocks(self, blocks: Iterable[str]) -> Iterator[np.ndarray]:
        """The ids of one document, which comes in blocks that end before a space if they can."""
        return map(self.encode, blocks)

    def _encode_texts(self, texts: list[str]) -> Sequence[Any]:
        """`encode` for each. Several threads call it at once, so it should release the GIL."""
        return [*map(self.encode, texts)]

    @abc.abstractmethod
    def decode(self, ids: Iterable[int]) -> str:
        """Never raises: `end_id` gives nothing, and what is not text gives U+FFFD."""

    def save(self, folder: Path) -> None:
        """Writes tokenizer.model and then tokenizer.json, each atomically."""
        folder.mkdir(parents=True, exist_ok=True)
        write_atomically(folder / "tokenizer.model", [self.model])
        write_atomically(folder / "tokenizer.json", [json.dumps(identity(self)).encode()])

    @classmethod
    def load(cls, folder: Path) -> "Tokenizer":
        """The tokenizer that was saved in `folder`, of whichever registered kind it is."""
        try:
            saved = json.loads((folder / "tokenizer.json").read_bytes())
            model = (folder / "tokenizer.model").read_bytes()
            name, is_whole = saved["name"], saved["sha256"] == hashlib.sha256(model).hexdigest()
        except (OSError, ValueError, KeyError, TypeError):
            is_whole = False
        if not is_whole:
            raise UserError(
                f"tokenizer.json or tokenizer.model in {folder} is missing or damaged. "
                "Restore both from a copy of the run."
            )
        return register.tokenizer[name](model)


@register.tokenizer("bytes")
class ByteTokenizer(Tokenizer):
    """A token for each byte of UTF-8, and one for the end of a document."""

    vocab_size = 257
    end_id = 256
    _spellings = (*(bytes([byte]) for byte in range(256)), b"")

    def encode(self, text: str) -> np.ndarray:
        return np.frombuffer(to_utf8(text), np.uint8).astype(np.int32)

    def decode(self, ids: Iterable[int]) -> str:
        return spell(ids, self._spellings)


def identity(tokenizer: Tokenizer) -> dict[str, str]:
    """What two tokenizers share only if they give the same ids."""
    for name in register.tokenizer:
        if register.tokenizer[name] is type(tokenizer):
            return {"name": name, "sha256": hashlib.sha256(tokenizer.model).hexdigest()}
    raise UserError(f"{type(tokenizer).__name__} needs the decorator @register.tokenizer.")


def spell(ids: Iterable[int], spellings: Sequence[bytes]) -> str:
    """A model's vocabulary is padded, so it can sample an id that has no spelling."""
    parts = (spellings[i] if 0 <= i < len(spellings) else REPLACEMENT for i in map(int, ids))
    return b"".join(parts).decode(errors="replace")


def to_utf8(text: str, where: str = "the text") -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        raise UserError(
            f"{where} has a lone surrogate, U+{ord(text[error.start]):X}, which UTF-8 cannot hold. "
            "Remove it, or decode its source with the right encoding."
        ) from None
