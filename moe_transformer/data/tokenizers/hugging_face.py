"""A tokenizer in the format of Hugging Face's `tokenizers`: an imported model's, or a new one."""

import copy
import functools
import itertools
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from moe_transformer.core.errors import UserError
from moe_transformer.core.registry import register
from moe_transformer.data.tokenizers.tokenizer import Tokenizer, to_utf8

SPEC_FILE = "tokenizer.json"
END = "<|endoftext|>"

_WINDOW_CHARACTERS, _MARGIN_CHARACTERS, _AGREEING_TOKENS = 2**16, 2**10, 16


@register.tokenizer("huggingface")
class HuggingFaceTokenizer(Tokenizer):
    """Gives the ids that its tokenizer.json does, and is lossless only if that is.

    Its `model` is made by `pack`, and keeps the files whole so that an export can write them back.
    """

    learns = True

    def __init__(self, model: bytes) -> None:
        super().__init__(model)
        stored = json.loads(model)
        self.files: dict[str, str] = stored["files"]
        self.vocab_size = stored["vocab_size"]
        self._stop_ids = tuple(stored["stop_ids"])
        self.end_id = self._stop_ids[0]
        self._backend = backend(self.files[SPEC_FILE])
        self._start_ids = _added_before(self._backend)
        falls_back = getattr(self._backend.model, "byte_fallback", True)
        byte_ids = {byte: self._backend.token_to_id(f"<0x{byte:02X}>") for byte in range(256)}
        self._byte_ids = {byte: i for byte, i in byte_ids.items() if falls_back and i is not None}
        self._bytes_by_id = {i: byte for byte, i in self._byte_ids.items()}

    @staticmethod
    def pack(files: Mapping[str, str], vocab_size: int, stop_ids: Sequence[int]) -> bytes:
        """`vocab_size` is the model's, which may be above the tokenizer's. The end id is first."""
        stored = {"files": files, "vocab_size": vocab_size, "stop_ids": stop_ids}
        return json.dumps(stored, sort_keys=True).encode()

    @classmethod
    def from_backend(cls, made: Any, end: str) -> "HuggingFaceTokenizer":
        """Wraps a `tokenizers.Tokenizer` whose token `end` both starts and ends a document."""
        from tokenizers import processors

        made.add_special_tokens([end])
        end_id = made.token_to_id(end)
        made.post_processor = processors.TemplateProcessing(
            single=f"{end} $A", special_tokens=[(end, end_id)]
        )
        settings = {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "bos_token": end,
            "eos_token": end,
            "clean_up_tokenization_spaces": False,
        }
        files = {SPEC_FILE: made.to_str(), "tokenizer_config.json": json.dumps(settings, indent=2)}
        return cls(cls.pack(files, made.get_vocab_size(), [end_id]))

    @classmethod
    def train(cls, sample: Iterable[str], vocab_size: int) -> bytes:
        from tokenizers import models, pre_tokenizers, trainers

        if vocab_size < 257:
            raise UserError(
                f"data.vocab_size={vocab_size} is too small: the bytes and the end token take 257."
            )
        sample = list(sample)
        made = byte_level(models.BPE())
        trainer = trainers.BpeTrainer(
            # The trainer allocates the size that is asked for, even one that no text could fill.
            vocab_size=min(vocab_size, 257 + sum(len(text.encode()) for text in sample)),
            special_tokens=[END],
            initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
            show_progress=False,
        )
        made.train_from_iterator(sample, trainer)
        return cls.from_backend(made, END).model

    @property
    def start_ids(self) -> tuple[int, ...]:
        return self._start_ids

    @property
    def stop_ids(self) -> tuple[int, ...]:
        return self._stop_ids

    @functools.cached_property
    def continuing(self) -> "HuggingFaceTokenizer":
        spec = json.loads(self.files[SPEC_FILE])
        parts = {key: spec.get(key) for key in ("normalizer", "pre_tokenizer", "decoder")}
        if (changed := _without_prefix(parts)) == parts:
            return self
        twin = copy.copy(self)
        twin._backend = backend(json.dumps(spec | changed))
        return twin

    def encode(self, text: str) -> np.ndarray:
        to_utf8(text)
        return np.array(self._backend.encode(text, add_special_tokens=False).ids, np.int32)

    def _encode_texts(self, texts: list[str]) -> Sequence[Any]:
        encodings = self._backend.encode_batch_fast(texts, add_special_tokens=False)
        return [encoding.ids for encoding in encodings]

    def encode_blocks(self, blocks: Iterable[str]) -> Iterator[np.ndarray]:
        """Yields the ids of the whole text, from windows that overlap.

        A window hands over to the next only where both give the same tokens.
        """
        text, done, enough = "", 0, _WINDOW_CHARACTERS
        for block in blocks:
            to_utf8(block)
            if len(text := text + block) < enough:
                continue
            whole = self._backend.encode(text, add_special_tokens=False)
            tail = self.encode(text[-2 * _MARGIN_CHARACTERS :]).tolist()
            # Later text may still change the tokens in the margin.
            unsure = sum(stop > len(text) - _MARGIN_CHARACTERS for _, stop in whole.offsets)
            ids, agreed = whole.ids, unsure + _AGREEING_TOKENS
            if len(tail) < agreed or ids[-agreed:] != tail[-agreed:]:
                enough = 2 * len(text)
                continue
            yield np.array(ids[done : len(ids) - unsure], np.int32)
            text, done = text[-2 * _MARGIN_CHARACTERS :], len(tail) - unsure
            enough = _WINDOW_CHARACTERS
        yield self.encode(text)[done:]

    def decode(self, ids: Iterable[int]) -> str:
        kept = [i for i in map(int, ids) if 0 <= i < self.vocab_size and i not in self._stop_ids]
        byte_ids, mended = self._byte_ids, list[int]()
        # The library would turn a whole run of byte tokens into U+FFFD if any of it is not UTF-8.
        for is_bytes, run in itertools.groupby(kept, self._bytes_by_id.__contains__):
            if is_bytes:
                valid = bytes(map(self._bytes_by_id.__getitem__, run)).decode(errors="replace")
                mended += (byte_ids[byte] for byte in valid.encode() if byte in byte_ids)
            else:
                mended += run
        return self._backend.decode(mended, skip_special_tokens=False)


def character_tokenizer(characters: Sequence[str]) -> Tokenizer:
    """Returns a tokenizer of these characters, from id 0, and an end token. It drops others."""
    import tokenizers

    made = tokenizers.Tokenizer(tokenizers.models.BPE({c: i for i, c in enumerate(characters)}, []))
    made.decoder = tokenizers.decoders.Fuse()
    return HuggingFaceTokenizer.from_backend(made, END)


def backend(spec: str) -> Any:
    """Returns the `tokenizers.Tokenizer` of this JSON, which neither pads nor truncates."""
    import tokenizers

    try:
        made = tokenizers.Tokenizer.from_str(spec)
    except Exception as error:  # It raises no narrower type.
        raise UserError(f"{SPEC_FILE} cannot be read: {error}.") from None
    made.no_padding()
    made.no_truncation()
    if getattr(made.model, "dropout", None):
        raise UserError(f"{SPEC_FILE} sets BPE dropout, which is not implemented.")
    return made


def byte_level(model: Any) -> Any:
    """Returns a `tokenizers.Tokenizer` that gives `model` a character a byte, as GPT-2's does."""
    import tokenizers

    made = tokenizers.Tokenizer(model)
    made.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    made.decoder = tokenizers.decoders.ByteLevel()
    return made


def _added_before(made: Any) -> tuple[int, ...]:
    """Returns what the post-processor puts before a text, as seen on an ordinary token."""
    texts = (made.decode([token]) for token in reversed(range(made.get_vocab_size())))
    for encoding in map(made.encode, filter(None, texts)):
        if 0 in encoding.special_tokens_mask:
            start_ids = tuple(encoding.ids[: encoding.special_tokens_mask.index(0)])
            if len(start_ids) > 1:
                raise UserError(
                    f"the post_processor of {SPEC_FILE} starts a text with {len(start_ids)} "
                    "tokens, and more than one is not implemented."
                )
            return start_ids
    raise UserError(f"{SPEC_FILE} has no token that spells text.")


def _without_prefix(part: Any) -> Any:
    """Returns these components, less each way of adding a space before a text or removing it."""
    if isinstance(part, list):
        return [_without_prefix(item) for item in part]
    if not isinstance(part, dict):
        return part
    changes: dict[str, dict[str, Any]] = {
        "Prepend": {"type": "Sequence", "normalizers": []},
        "Metaspace": {"prepend_scheme": "never", "add_prefix_space": False},
        "ByteLevel": {"add_prefix_space": False},
        "Strip": {"start": 0},
    }
    return {k: _without_prefix(v) for k, v in part.items()} | changes.get(part.get("type", ""), {})
