"""What the adapter does with a model's output. test_peers.py holds it to the harness's back end."""

from types import SimpleNamespace

import pytest

import moe_transformer as moe
from tests.decoding.scripted import SPECIAL, TEMPLATE, saying, with_spaces_in_tokens
from tests.problems.chats import ANSWER, GO, byte_tokenizer


@pytest.fixture
def model(trained, monkeypatch):
    harness = pytest.importorskip("moe_transformer.evaluation.harness", exc_type=ImportError)

    def make(text="", tokenizer=None):
        tokenizer = tokenizer or byte_tokenizer(TEMPLATE, SPECIAL, eos_token="<eos>")
        return harness.HarnessModel(saying(trained, monkeypatch, tokenizer, text), max_length=64)

    return make


def answer(model, context, until=(), most=16):
    request = SimpleNamespace(args=(context, {"until": [*until], "max_gen_toks": most}))
    return model.generate_until([request])[0]


@pytest.mark.parametrize(
    ("text", "until", "wanted"),
    [
        ("yes<eos>more", [], "yes"),
        ("yes<eot>more<end>", [], "yesmore"),  # Outside a chat, a turn's end is not the text's.
        ("yes<sep>more", ["<sep>"], "yes"),
        ("a.<sep>.b<end>", [".."], "a"),
        ("abcd", ["abc", "b"], "a"),
        ("abcd", ["c", "bc"], "ab"),
    ],
)
def test_a_text_stops_and_is_cut_as_in_the_harness(model, text, until, wanted):
    assert answer(model(text), "Say:", until) == wanted


@pytest.mark.parametrize("tokenizer", [None, with_spaces_in_tokens(TEMPLATE)])
def test_a_reply_ends_with_its_turn_and_has_no_leading_space(model, tokenizer):
    chatting = model(" yes<eot>more", tokenizer)
    assert answer(chatting, chatting.apply_chat_template([GO])) == "yes"


def test_a_template_with_no_system_role_gets_the_other_messages(model):
    refusing = "{{ raise_exception('no') if messages[0].role == 'system' }}" + TEMPLATE
    render = model(tokenizer=byte_tokenizer(refusing)).apply_chat_template
    system = {"role": "system", "content": "Be brief."}
    assert render([system, GO]) == "user: go<eot>assistant:"
    assert render([system, GO, ANSWER | {"content": "It is "}], False).endswith("assistant: It is")


def test_a_prompt_that_does_not_fit_is_cut_aloud_and_one_with_no_room_is_refused(model, caplog):
    assert answer(model("yes<end>"), "a" * 48) == "yes" and not caplog.text
    assert answer(model("yes<end>"), "a" * 49) == "yes" and "1 requests lose the" in caplog.text
    with pytest.raises(moe.UserError, match="max_gen_toks=64 leaves no room"):
        answer(model(), "a", most=64)
