"""The tokenizer contract, how a tokenizer is stored, and the byte tokenizer."""

import abc
import hashlib
import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from moe_transformer.core.errors import UserError
from moe_transformer.core.registry import is_built_in, register
from moe_transformer.data.provenance import Key, digest
from moe_transformer.data.tokenizers.probe import Probe
from moe_transformer.storage.writing import write_atomically

REPLACEMENT = "\N{REPLACEMENT CHARACTER}".encode()
_PROBE_FILE = "probe.json"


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
        """Returns a model of at most `vocab_size` tokens, always the same for the same sample."""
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
        """Returns int32 ids, with nothing added at the start or the end."""

    def encode_blocks(self, blocks: Iterable[str]) -> Iterator[np.ndarray]:
        """Yields the ids of one document, whose blocks end before a space if they can."""
        return map(self.encode, blocks)

    def _encode_texts(self, texts: list[str]) -> Sequence[Any]:
        """Encodes each text. Several threads call it at once, so it should release the GIL."""
        return [*map(self.encode, texts)]

    @abc.abstractmethod
    def decode(self, ids: Iterable[int]) -> str:
        """Never raises: `end_id` gives nothing, and what is not text gives U+FFFD."""

    def save(self, folder: Path) -> None:
        """Writes tokenizer.model, a plug-in's probe.json, and then tokenizer.json."""
        folder.mkdir(parents=True, exist_ok=True)
        if not is_built_in(type(self)):
            write_atomically(folder / _PROBE_FILE, [Probe.of(self).model_dump_json().encode()])
        write_atomically(folder / "tokenizer.model", [self.model])
        write_atomically(folder / "tokenizer.json", [json.dumps(identity(self)).encode()])

    @classmethod
    def load(cls, folder: Path) -> "Tokenizer":
        """Returns the tokenizer that was saved in `folder`, of whichever registered kind it is.

        A plug-in whose code now gives other ids is refused.
        """
        probe_file = folder / _PROBE_FILE
        try:
            saved = json.loads((folder / "tokenizer.json").read_bytes())
            model = (folder / "tokenizer.model").read_bytes()
            name, is_whole = saved["name"], saved["sha256"] == hashlib.sha256(model).hexdigest()
            has_probe = "probe_sha256" in saved
            probe = Probe.model_validate_json(probe_file.read_bytes()) if has_probe else None
        except (OSError, ValueError, KeyError, TypeError):
            is_whole = False
        if not is_whole:
            raise UserError(
                f"a file of the tokenizer in {folder} is missing or damaged. "
                "Restore that folder from a copy."
            )
        tokenizer = register.tokenizer[name](model)
        if probe and (difference := probe.difference(tokenizer)):
            raise UserError(
                f"the tokenizer {name} gives other ids than the one that was saved in {folder}: "
                f"{difference}. Give --user-dir the code as it was then."
            )
        return tokenizer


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
    """Returns what two tokenizers share only if they give the same ids. Compare all of it.

    It has the "name", the "sha256" of the state and, for a plug-in, the digest of its probe.
    """
    kind = type(tokenizer)
    name = next((name for name in register.tokenizer if register.tokenizer[name] is kind), None)
    if name is None:
        raise UserError(f"{kind.__name__} needs the decorator @register.tokenizer.")
    fields = {"name": name, "sha256": hashlib.sha256(tokenizer.model).hexdigest()}
    if not is_built_in(kind):
        fields["probe_sha256"] = digest([Probe.of(tokenizer).model_dump_json()])
    return fields


def cache_key(tokenizer: Tokenizer, *inputs: object) -> Key:
    """Returns the key of what `tokenizer` makes from `inputs`. A plug-in's ids are not kept."""
    return (identity(tokenizer), *inputs) if is_built_in(type(tokenizer)) else None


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
