"""What the files beside a tokenizer.json say, read as transformers reads them."""

import json
from collections.abc import Mapping
from typing import Any

CONFIG_FILE, MAP_FILE = "tokenizer_config.json", "special_tokens_map.json"
TEMPLATE_FILES = {
    "default": "chat_template.jinja",
    "tool_use": "additional_chat_templates/tool_use.jinja",
}
# In the order in which transformers gives them ids.
_USUAL_NAMES = [f"{name}_token" for name in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
_FLAGS = "single_word", "lstrip", "rstrip", "normalized", "special"

Token = dict[str, Any]
"""The arguments of a `tokenizers.AddedToken`."""


def read_settings(files: Mapping[str, str]) -> dict[str, Any]:
    """Returns tokenizer_config.json. In the older layout, special_tokens_map.json overrules it."""
    settings = json.loads(files.get(CONFIG_FILE, "{}"))
    if "added_tokens_decoder" in settings:
        return settings
    return settings | json.loads(files.get(MAP_FILE, "{}"))


def named_tokens(settings: Mapping[str, Any]) -> dict[str, Token]:
    """Returns the special tokens that have a name, such as `eos_token`."""
    extra = settings.get("extra_special_tokens")
    named = {name: settings[name] for name in (*_USUAL_NAMES, *settings) if name in settings}
    named = {name: value for name, value in named.items() if name.endswith("_token")}
    named |= extra if isinstance(extra, dict) else {}
    return {
        name: _special(value)
        for name, value in named.items()
        if value and isinstance(value, str | dict)
    }


def chat_templates(files: Mapping[str, str]) -> dict[str, str]:
    """Returns the templates by name. Those in files of their own replace those in the settings."""
    if in_files := {name: files[file] for name, file in TEMPLATE_FILES.items() if files.get(file)}:
        return in_files
    templates = read_settings(files).get("chat_template") or {}
    if isinstance(templates, list):
        return {entry["name"]: entry["template"] for entry in templates}
    return {"default": templates} if isinstance(templates, str) else templates


def add_declared_tokens(
    backend: Any, settings: Mapping[str, Any], listed: Mapping[str, int]
) -> None:
    """Gives a `tokenizers.Tokenizer` the tokens that only its settings or added_tokens.json have.

    As in transformers, a new token takes the next free id, whichever id it was declared with.
    """
    from tokenizers import AddedToken

    extra = settings.get("extra_special_tokens") or settings.get("additional_special_tokens")
    special = [*named_tokens(settings).values()]
    special += map(_special, extra) if isinstance(extra, list) else ()
    spellings = {token.content for token in backend.get_added_tokens_decoder().values()}
    if "added_tokens_decoder" in settings:
        by_id = {int(i): _token(token) for i, token in settings["added_tokens_decoder"].items()}
    else:
        special_spellings = {token["content"] for token in special}
        by_id = {
            i: {"content": text, "special": text in special_spellings}
            for text, i in listed.items()
            if text not in spellings
        }
    tokens = [by_id[i] for i in sorted(by_id)]
    spellings.update(token["content"] for token in tokens)
    tokens += [token for token in special if token["content"] not in spellings]
    backend.add_tokens([AddedToken(**token) for token in tokens])


def _token(fields: Mapping[str, Any]) -> Token:
    return {"content": fields["content"]} | {key: fields[key] for key in _FLAGS if key in fields}


def _special(value: str | Mapping[str, Any]) -> Token:
    token = {"content": value} if isinstance(value, str) else _token(value)
    return token | {"special": True}
