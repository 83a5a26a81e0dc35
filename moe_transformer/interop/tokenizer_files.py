"""The tokenizer's files in an export, with which others read and stop as the run does."""

import json
from typing import Any

from moe_transformer.data import ChatTemplate
from moe_transformer.data.tokenizers import tokenizer_config
from moe_transformer.data.tokenizers.hugging_face import HuggingFaceTokenizer
from moe_transformer.data.tokenizers.published import GENERATION_FILE, KEPT_FILES


def is_qwen2(tokenizer: HuggingFaceTokenizer) -> bool:
    """Whether it is of the one class that `AutoTokenizer` gives any model of the type `qwen2`."""
    settings = tokenizer_config.read_settings(tokenizer.files)
    return str(settings.get("tokenizer_class")).startswith("Qwen2Tokenizer")


def original_files(tokenizer: HuggingFaceTokenizer) -> dict[str, str]:
    """Returns the text of each file that the tokenizer came with, by its path in a model."""
    return {name: text for name, text in tokenizer.files.items() if name in KEPT_FILES}


def trained_files(
    tokenizer: HuggingFaceTokenizer, keys: dict[str, Any], *, learned_chats: bool
) -> dict[str, str]:
    """Returns those files as a model that was trained here needs them. `keys` is its config.json.

    Decoding then stops at each `eos_token_id` of those keys, and tokenizer.json is run as it is.
    """
    files, template = original_files(tokenizer), ChatTemplate(tokenizer)
    if learned_chats and template.is_plain:
        files[tokenizer_config.TEMPLATE_FILES["default"]] = template.source

    generation = json.loads(files.get(GENERATION_FILE, "{}"))
    if not generation and keys.get("bos_token_id") is not None:
        generation["bos_token_id"] = keys["bos_token_id"]
    generation["eos_token_id"] = keys["eos_token_id"]
    files[GENERATION_FILE] = _json(generation)

    # Any other class, or none, has transformers rebuild the tokenizer by that of some family.
    settings = json.loads(files.get(tokenizer_config.CONFIG_FILE, "{}"))
    if not is_qwen2(tokenizer):
        settings["tokenizer_class"] = "PreTrainedTokenizerFast"
        settings.pop("auto_map", None)
        settings.setdefault("model_input_names", ["input_ids", "attention_mask"])
    if "eos_token" not in template.special_tokens:
        settings["eos_token"] = tokenizer._backend.id_to_token(tokenizer.end_id)
    files[tokenizer_config.CONFIG_FILE] = _json(settings)
    return files


def _json(fields: dict[str, Any]) -> str:
    return json.dumps(fields, indent=2, ensure_ascii=False) + "\n"
