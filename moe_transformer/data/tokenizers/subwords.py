"""Byte-pair encoding by SentencePiece (Kudo and Richardson, 2018), set up to lose nothing."""

import io
import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from moe_transformer.core.errors import UserError
from moe_transformer.core.registry import register
from moe_transformer.data.tokenizers.tokenizer import REPLACEMENT, Tokenizer, spell, to_utf8

_SPACE_MARK = "\u2581"
"""How SentencePiece writes a space. A literal one goes in as bytes, so that the two stay apart."""
_RESERVED = 258
"""The unknown token, the end token and the 256 bytes."""


@register.tokenizer("sentencepiece")
class SentencePieceTokenizer(Tokenizer):
    """Subwords learned from the training split. A character that it lacks falls back to bytes."""

    learns = True

    def __init__(self, model: bytes) -> None:
        import sentencepiece

        super().__init__(model)
        self._processor = sentencepiece.SentencePieceProcessor(model_proto=model)
        self.vocab_size = self._processor.vocab_size()
        self.end_id = self._processor.eos_id()
        self._spellings = [self._spelling(i) for i in range(self.vocab_size)]
        self._mark_ids = [self._processor.piece_to_id(f"<0x{b:02X}>") for b in _SPACE_MARK.encode()]

    @classmethod
    def train(cls, sample: Iterable[str], vocab_size: int) -> bytes:
        import sentencepiece

        # Training fails with no text at all, which is what tabs and NULs alone amount to.
        sentences = ["\n ", *sample]
        # The trainer's time follows the size asked for, even one that no text could fill.
        most = _RESERVED + 2 * sum(map(len, sentences))
        model = io.BytesIO()
        try:
            sentencepiece.SentencePieceTrainer.train(
                sentence_iterator=iter(sentences),
                model_writer=model,
                model_type="bpe",
                # Below this it fails without saying how many tokens it needs.
                vocab_size=max(min(vocab_size, most), _RESERVED),
                hard_vocab_limit=False,
                byte_fallback=True,
                bos_id=-1,
                eos_id=1,
                normalization_rule_name="identity",
                add_dummy_prefix=False,
                remove_extra_whitespaces=False,
                allow_whitespace_only_pieces=True,
                max_sentencepiece_length=24,
                max_sentence_length=2**15,
                num_threads=1,
                minloglevel=2,
            )
        except (RuntimeError, ValueError) as error:
            if not (needed := re.search(r"required_chars\. \d+ vs (\d+)", str(error))):
                raise
            raise UserError(
                f"data.vocab_size={vocab_size} is too small: the bytes and this corpus's common "
                f"characters alone take {needed[1]} tokens. Raise it, or use data.tokenizer=bytes."
            ) from None
        return model.getvalue()

    def encode(self, text: str) -> np.ndarray:
        first, *rest = to_utf8(text).split(_SPACE_MARK.encode())
        ids = self._processor.encode(first)
        for part in rest:
            ids += self._mark_ids + self._processor.encode(part)
        return np.array(ids, np.int32)

    def _encode_texts(self, texts: list[str]) -> Sequence[Any]:
        if any(_SPACE_MARK in text for text in texts):
            return super()._encode_texts(texts)
        return self._processor.encode(texts, num_threads=1)

    def decode(self, ids: Iterable[int]) -> str:
        return spell(ids, self._spellings)

    def _spelling(self, token: int) -> bytes:
        piece = self._processor.id_to_piece(token)
        if self._processor.is_byte(token):
            return bytes.fromhex(piece[3:5])
        if self._processor.is_unknown(token):
            return REPLACEMENT
        return b"" if token == self.end_id else piece.replace(_SPACE_MARK, " ").encode()
