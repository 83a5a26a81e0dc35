"""A Hugging Face model's tokenizer as ours, and ours as one that transformers can load."""

from typing import Any

from moe_transformer.data import Tokenizer
from moe_transformer.data.hugging_face import (
    END,
    SPEC_FILE,
    HuggingFaceTokenizer,
    backend,
    byte_level,
)
from moe_transformer.data.subwords import SentencePieceTokenizer
from moe_transformer.data.tokenizer import ByteTokenizer, identity
from moe_transformer.errors import UserError
from moe_transformer.interop.files import Repository
from moe_transformer.interop.hf_config import Shape

GENERATION_FILE = "generation_config.json"
_SETTINGS_FILES = "tokenizer_config.json", "special_tokens_map.json"
TOKENIZER_FILES = (SPEC_FILE, *_SETTINGS_FILES, "chat_template.jinja", GENERATION_FILE)
_SPACE_MARK = "\N{LOWER ONE EIGHTH BLOCK}"


def read_tokenizer(source: Repository, shape: Shape) -> HuggingFaceTokenizer:
    if not source.has(SPEC_FILE):
        raise UserError(
            f"{source.name} has no {SPEC_FILE}. Load its tokenizer in transformers, and call "
            "save_pretrained on that folder."
        )
    files = {name: source.read_text(name) for name in TOKENIZER_FILES if source.has(name)}
    vocabulary = backend(files[SPEC_FILE]).get_vocab()
    if (needed := max(vocabulary.values(), default=0) + 1) > shape.vocab_size:
        raise UserError(
            f"{SPEC_FILE} of {source.name} has {needed:,} ids, and the model has only "
            f"vocab_size={shape.vocab_size}."
        )

    def field(file: str, key: str) -> Any:
        return source.read_json(file).get(key) if file in files else None

    def ids(value: Any) -> list[int]:
        values = value if isinstance(value, list) else [value]
        return [i for i in values if isinstance(i, int) and 0 <= i < shape.vocab_size]

    tokens = [field(file, "eos_token") for file in _SETTINGS_FILES]
    spellings = (token.get("content") if isinstance(token, dict) else token for token in tokens)
    own = ids([vocabulary.get(str(spelling)) for spelling in spellings if spelling])[:1]
    stop_ids = ids(field(GENERATION_FILE, "eos_token_id")) or ids(shape.eos_token_id) or own
    if not stop_ids:
        raise UserError(
            f"{source.name} has no token to end a document with. Set eos_token_id in its "
            f"config.json, to an id below {shape.vocab_size}."
        )
    stop_ids.sort(key=lambda i: i not in own)
    return HuggingFaceTokenizer(HuggingFaceTokenizer.pack(files, shape.vocab_size, stop_ids))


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
