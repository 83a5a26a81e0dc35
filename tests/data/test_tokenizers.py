import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from moe_transformer import UserError, register
from moe_transformer.data import Tokenizer

CODE = [f"def f{i}(x):\n    if x:\n        return {i * i}  # <unk> é\n\n" for i in range(100)]
AWKWARD = ["\u2581", "\u2585", "<unk>", "</s>", "<0x41>", " ", "\t", "\r\n", "\0", "\ufeff", "ﬁ語"]
TEXT = st.lists(st.sampled_from(AWKWARD) | st.text(max_size=5), max_size=8).map("".join)
quick = settings(max_examples=60, derandomize=True, deadline=None, database=None)


def learn(sample, vocab_size=400):
    kind = register.tokenizer["sentencepiece"]
    return kind(kind.train(sample, vocab_size))


@pytest.fixture(scope="module", params=["bytes", "sentencepiece"])
def tokenizer(request):
    return register.tokenizer["bytes"]() if request.param == "bytes" else learn(CODE + AWKWARD * 9)


@quick
@given(a=TEXT, b=TEXT)
@example(a="".join(AWKWARD), b="  x ")
def test_text_survives_and_decoding_concatenates(tokenizer, a, b):
    ids = [*tokenizer.encode(a), *tokenizer.encode(b)]
    assert tokenizer.decode(tokenizer.encode(a)) == a
    assert tokenizer.decode(ids) == a + b
    assert tokenizer.end_id not in ids


def test_any_id_decodes(tokenizer):
    assert tokenizer.decode([tokenizer.end_id]) == ""
    assert tokenizer.decode([-1, tokenizer.vocab_size]) == "\ufffd\ufffd"
    assert tokenizer.decode(tokenizer.encode("\U0001f600")[:2]) == "\ufffd"
    assert "A" in tokenizer.decode(range(tokenizer.vocab_size))


def test_a_lone_surrogate_is_refused(tokenizer):
    with pytest.raises(UserError, match=r"lone surrogate, U\+D83D"):
        tokenizer.encode("a\ud83d")


def test_a_saved_tokenizer_loads_unless_it_is_damaged(tokenizer, tmp_path):
    tokenizer.save(tmp_path)
    assert Tokenizer.load(tmp_path).encode(CODE[3]).tolist() == tokenizer.encode(CODE[3]).tolist()
    (tmp_path / "tokenizer.model").write_bytes(b"other")
    with pytest.raises(UserError, match="missing or damaged"):
        Tokenizer.load(tmp_path)


def test_training_is_repeatable_and_silent_and_learns_indentation(capfd):
    tokenizer = learn(CODE)
    assert tokenizer.model == learn(CODE).model
    assert capfd.readouterr() == ("", "")
    pieces = [tokenizer.decode([i]) for i in tokenizer.encode(":\n        return")]
    assert pieces[0] == ":\n"
    assert len(pieces) <= 3


@pytest.mark.parametrize("vocab_size", [1, 258, 270])
def test_too_small_a_vocabulary_says_what_is_needed(vocab_size):
    with pytest.raises(UserError, match=rf"vocab_size={vocab_size} is too small.* 2\d\d tokens"):
        learn(CODE, vocab_size)


@pytest.mark.parametrize(
    "text", ["a", "\t\0", "語" * 4096], ids=["letter", "controls", "no spaces"]
)
def test_odd_corpora_train(text):
    tokenizer = learn([text], 2**31 - 1)
    assert tokenizer.decode(tokenizer.encode(text)) == text
