"""A published tokenizer, from the Hugging Face Hub or a folder."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from moe_transformer.core.errors import UserError
from moe_transformer.data.tokenizers import tokenizer_config
from moe_transformer.data.tokenizers.hub import CONFIG_FILE, ModelFolder
from moe_transformer.data.tokenizers.hugging_face import SPEC_FILE, HuggingFaceTokenizer, backend
from moe_transformer.data.tokenizers.tokenizer import Tokenizer, identity

PUBLISHED = "hf:"
GENERATION_FILE = "generation_config.json"
_SETTINGS_FILES = tokenizer_config.CONFIG_FILE, tokenizer_config.MAP_FILE
_ADDED_FILE = "added_tokens.json"
KEPT_FILES = SPEC_FILE, *_SETTINGS_FILES, *tokenizer_config.TEMPLATE_FILES.values(), GENERATION_FILE
"""Those that a run keeps, and an export writes back."""
TOKENIZER_FILES = *KEPT_FILES, _ADDED_FILE
_USUAL_ENDS = "<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[SEP]"


def published_tokenizer(name: str) -> HuggingFaceTokenizer:
    """Loads `hf:` and then a name on the Hub, a folder, or its tokenizer.json."""
    place = Path(text := name.removeprefix(PUBLISHED)).expanduser()
    source = ModelFolder(place.parent if place.name == SPEC_FILE and place.is_file() else text)
    source.fetch([*TOKENIZER_FILES, CONFIG_FILE])
    config = source.read_json(CONFIG_FILE) if source.has(CONFIG_FILE) else {}
    return read_tokenizer(source, None, config.get("eos_token_id"))


def read_tokenizer(
    source: ModelFolder, vocab_size: int | None, eos_token_id: Any
) -> HuggingFaceTokenizer:
    """Reads a tokenizer, of a model's `vocab_size`. With no model, it guesses the end token."""
    if not source.has(SPEC_FILE):
        raise UserError(
            f"{source.name} has no {SPEC_FILE}. Load its tokenizer in transformers, and call "
            "save_pretrained on that folder."
        )
    files = {name: source.read_text(name) for name in KEPT_FILES if source.has(name)}
    files[SPEC_FILE] = _with_declared_tokens(source, files, vocab_size)
    vocabulary = backend(files[SPEC_FILE]).get_vocab()
    size = vocab_size or max(vocabulary.values(), default=0) + 1
    if (needed := max(vocabulary.values(), default=0) + 1) > size:
        raise UserError(
            f"the tokenizer of {source.name} has {needed:,} ids, and the model has only "
            f"vocab_size={size}."
        )

    def field(file: str, key: str) -> Any:
        return source.read_json(file).get(key) if file in files else None

    def ids(value: Any) -> list[int]:
        values = value if isinstance(value, list) else [value]
        return [i for i in values if isinstance(i, int) and 0 <= i < size]

    tokens = [field(file, "eos_token") for file in _SETTINGS_FILES]
    spellings = (token.get("content") if isinstance(token, dict) else token for token in tokens)
    named_end = ids([vocabulary.get(str(spelling)) for spelling in spellings if spelling])[:1]
    guessed = [] if vocab_size else ids([*map(vocabulary.get, _USUAL_ENDS)])[:1]
    stop_ids = (
        ids(field(GENERATION_FILE, "eos_token_id")) or ids(eos_token_id) or named_end or guessed
    )
    if not stop_ids:
        raise UserError(
            f"{source.name} has no token to end a document with. Set eos_token_id in its "
            f"{CONFIG_FILE}, to an id below {size}."
        )
    stop_ids.sort(key=lambda i: i not in named_end)
    return HuggingFaceTokenizer(HuggingFaceTokenizer.pack(files, size, stop_ids))


def encode_alike(a: Tokenizer, b: Tokenizer) -> bool:
    """Whether every text has the same ids under both, its start token included.

    Chat templates, padded sizes and the choice of an end token may differ.
    """
    if not (isinstance(a, HuggingFaceTokenizer) and isinstance(b, HuggingFaceTokenizer)):
        return identity(a) == identity(b)
    return a.start_ids == b.start_ids and _encoding_rules(a) == _encoding_rules(b)


def _encoding_rules(tokenizer: HuggingFaceTokenizer) -> list[Any]:
    # Written out again by the library, as its versions spell the same thing differently.
    spec = json.loads(backend(tokenizer.files[SPEC_FILE]).to_str())
    # Whether a token is special only matters to decoding.
    added = [token | {"special": None} for token in spec["added_tokens"]]
    return [spec["model"], spec["normalizer"], spec["pre_tokenizer"], added]


def _with_declared_tokens(
    source: ModelFolder, files: Mapping[str, str], vocab_size: int | None
) -> str:
    """Returns tokenizer.json with the tokens that the other files add. If none, it is unchanged."""
    made = backend(files[SPEC_FILE])
    before = made.get_added_tokens_decoder()
    for name in filter(source.has, _SETTINGS_FILES):
        source.read_json(name)  # It names a file that is not JSON.
    settings = tokenizer_config.read_settings(files)
    listed = source.read_json(_ADDED_FILE) if source.has(_ADDED_FILE) else {}
    try:
        tokenizer_config.add_declared_tokens(made, settings, listed)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise UserError(
            f"a token in {', '.join(_SETTINGS_FILES)} or {_ADDED_FILE} of {source.name} cannot be "
            f"read ({type(error).__name__}: {error})."
        ) from None
    if made.get_added_tokens_decoder() == before:
        return files[SPEC_FILE]
    # Many models have no row for their padding token, which is never an input here.
    padding = tokenizer_config.named_tokens(settings).get("pad_token", {}).get("content")
    added = [
        token
        for token in json.loads(made.to_str())["added_tokens"]
        if not (vocab_size and token["id"] >= vocab_size and token["content"] == padding)
    ]
    return json.dumps(json.loads(files[SPEC_FILE]) | {"added_tokens": added}, ensure_ascii=False)
