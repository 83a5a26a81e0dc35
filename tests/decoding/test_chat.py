import pytest

import moe_transformer as moe
from moe_transformer.data import ChatTemplate
from tests.decoding.scripted import SPECIAL, TEMPLATE, saying, with_spaces_in_tokens
from tests.problems.chats import byte_tokenizer

NO_SPACE = TEMPLATE.replace(": {{", ":{{")


@pytest.mark.parametrize(
    ("tokenizer", "reply"),
    [
        (lambda: with_spaces_in_tokens(TEMPLATE), "yes sir"),
        (lambda: with_spaces_in_tokens(NO_SPACE), "yes sir"),
        (lambda: byte_tokenizer(TEMPLATE, SPECIAL), "yes sir"),
        (lambda: byte_tokenizer(NO_SPACE, SPECIAL), " yes sir"),  # That space is the model's own.
    ],
)
def test_a_reply_has_no_space_from_its_tokenizer_or_template(
    trained, monkeypatch, tokenizer, reply
):
    run, parts = saying(trained, monkeypatch, tokenizer(), " yes sir<eot>more"), []
    chat = moe.Chat(run)
    assert chat.say("hi", parts.append) == "".join(parts) == chat.messages[-1]["content"] == reply
    ids = run.tokenizer.continuing.encode(" yes sir<eot>")
    assert ChatTemplate(run.tokenizer).decode(ids) == reply


def test_a_reply_ends_at_the_tokenizers_eos_token_too(trained, monkeypatch):
    tokenizer = byte_tokenizer(NO_SPACE, SPECIAL, eos_token="<eos>")
    assert moe.Chat(saying(trained, monkeypatch, tokenizer, "yes<eos>more")).say("hi") == "yes"


def test_a_system_message_that_the_template_would_drop_is_refused(trained, monkeypatch):
    tokenizer = byte_tokenizer(TEMPLATE.replace("messages", "messages if m.role != 'system'"))
    with pytest.raises(moe.UserError, match=r"leaves out the text of message 1 \(system\)"):
        moe.Chat(saying(trained, monkeypatch, tokenizer, "yes<end>"), "Be brief.").say("hi")
