"""A run whose model says what a test tells it to, so that nothing is compiled."""

import dataclasses

import tokenizers

from moe_transformer.data.tokenizers.hugging_face import HuggingFaceTokenizer
from moe_transformer.decoding.engine import Engine
from tests.problems.chats import byte_tokenizer

SPECIAL = "<end>", "<eot>", "<eos>", "<sep>"
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content | trim }}<eot>{% endfor %}"
    "{{ 'assistant:' if add_generation_prompt }}"
)


def saying(run, monkeypatch, tokenizer, text):
    """Returns `run` with this tokenizer. To any prompt, it answers with the ids of `text`."""
    ids = tokenizer.continuing.encode(text).tolist()

    def advance(engine, *_, **__):
        for job in filter(None, engine._jobs):
            if job.left:
                job.add(ids[len(job.new) :][: min(job.left, 4)], engine._stop_ids)

    monkeypatch.setattr(Engine, "_advance", advance)
    config = run.config.override({"train.seq_len": 128})
    return dataclasses.replace(run, tokenizer=tokenizer, config=config)


def with_spaces_in_tokens(template):
    """Returns a tokenizer of Mixtral's kind, which puts a space before each part of a text."""
    letters = sorted(set("▁abcdefghijklmnopqrstuvwxyz:\n"))
    made = tokenizers.Tokenizer(tokenizers.models.BPE({c: i for i, c in enumerate(letters)}, []))
    made.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(split=False)
    made.decoder = tokenizers.decoders.Metaspace()
    made.add_special_tokens(list(SPECIAL))
    files = byte_tokenizer(template).files | {"tokenizer.json": made.to_str()}
    stop_ids = [made.token_to_id("<end>")]
    return HuggingFaceTokenizer(HuggingFaceTokenizer.pack(files, made.get_vocab_size(), stop_ids))
