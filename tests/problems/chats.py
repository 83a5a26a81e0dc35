"""Messages and tokenizers that the tests of chats share."""

import json

import tokenizers

from moe_transformer.data import ChatTemplate
from moe_transformer.data.tokenizers.hugging_face import HuggingFaceTokenizer, byte_level

GO = {"role": "user", "content": "go"}
RESULT = {"role": "tool", "content": "dry", "tool_call_id": "call_0001"}
ANSWER = {"role": "assistant", "content": "No rain."}
_CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "Where."}}}
TOOLS = [
    {
        "type": "function",
        "function": {"name": "weather", "description": "Sky.", "parameters": _CITY},
    }
]


def calling(arguments, name="weather", **more):
    function = {"name": name, "arguments": arguments}
    call = {"id": "call_0001", "type": "function", "function": function}
    return {"role": "assistant", "content": "", "tool_calls": [call], **more}


def byte_backend(special):
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    made = byte_level(tokenizers.models.BPE({letter: i for i, letter in enumerate(letters)}, []))
    made.add_special_tokens(list(special))
    return made


def byte_tokenizer(template, special=("<end>",), **settings):
    """The first special token, whose id is 256, is the only one at which the model stops."""
    made, settings = byte_backend(special), {"chat_template": template, **settings}
    files = {"tokenizer.json": made.to_str(), "tokenizer_config.json": json.dumps(settings)}
    return HuggingFaceTokenizer(HuggingFaceTokenizer.pack(files, made.get_vocab_size(), [256]))


def spelled(tokenizer, ids):
    return tokenizer._backend.decode([*map(int, ids)], skip_special_tokens=False)


def learned_text(tokenizer, messages, tools=None):
    ids, mask = ChatTemplate(tokenizer).with_mask(messages, tools)
    return spelled(tokenizer, ids[mask])
