"""Our tokenizers, as ones that transformers can load."""

from typing import Any

from moe_transformer.core.errors import UserError
from moe_transformer.data import Tokenizer
from moe_transformer.data.tokenizers.hugging_face import (
    END,
    SPEC_FILE,
    HuggingFaceTokenizer,
    byte_level,
)
from moe_transformer.data.tokenizers.subwords import SentencePieceTokenizer
from moe_transformer.data.tokenizers.tokenizer import ByteTokenizer, identity

_SPACE_MARK = "\N{LOWER ONE EIGHTH BLOCK}"


def as_hugging_face(tokenizer: Tokenizer) -> HuggingFaceTokenizer:
    """One that gives the same ids."""
    converters: dict[type, Any] = {
        HuggingFaceTokenizer: lambda same: same,
        ByteTokenizer: _from_bytes,
        SentencePieceTokenizer: _from_sentencepiece,
    }
    if type(tokenizer) not in converters:
        raise UserError(
            f"data.tokenizer={identity(tokenizer)['name']} cannot be written as a {SPEC_FILE}. "
            "bytes, sentencepiece and huggingface can."
        )
    return converters[type(tokenizer)](tokenizer)


def _from_bytes(_: Tokenizer) -> HuggingFaceTokenizer:
    from tokenizers import models, pre_tokenizers

    # A printable byte is spelled by its own code point, and the others by those from 256, in order.
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    spare = (letter for letter in alphabet if ord(letter) > 255)
    letters = [chr(byte) if chr(byte) in alphabet else next(spare) for byte in range(256)]
    vocabulary = {letter: byte for byte, letter in enumerate(letters)}
    return HuggingFaceTokenizer.from_backend(byte_level(models.BPE(vocabulary, [])), END)


def _from_sentencepiece(tokenizer: Tokenizer) -> HuggingFaceTokenizer:
    """SentencePiece joins the pair that makes the earliest piece, so each such pair is a merge."""
    import sentencepiece
    import tokenizers
    from tokenizers import decoders

    model = sentencepiece.SentencePieceProcessor(model_proto=tokenizer.model)
    pieces = [model.id_to_piece(i) for i in range(tokenizer.vocab_size)]
    vocabulary = {piece: i for i, piece in enumerate(pieces)}
    merges = [
        (piece[:cut], piece[cut:])
        for i, piece in enumerate(pieces)
        if not (model.is_byte(i) or model.is_control(i) or model.is_unknown(i))
        for cut in range(1, len(piece))
        if piece[:cut] in vocabulary and piece[cut:] in vocabulary
    ]
    made = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges, byte_fallback=True))
    made.normalizer = tokenizers.normalizers.Replace(" ", _SPACE_MARK)
    steps = [decoders.Replace(_SPACE_MARK, " "), decoders.ByteFallback(), decoders.Fuse()]
    made.decoder = decoders.Sequence(steps)
    return HuggingFaceTokenizer.from_backend(made, pieces[tokenizer.end_id])
