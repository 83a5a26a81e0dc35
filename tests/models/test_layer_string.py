import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from moe_transformer import UserError
from moe_transformer.models.layer_string import LayerSpec, parse

A, B = LayerSpec("a"), LayerSpec("b")


@pytest.mark.parametrize(
    ("text", "blocks"),
    [
        (" a , (b,a) * 2 ", [(A,), (B,), (A,), (B,), (A,)]),
        ("a+b*2", [(A, B), (A, B)]),
        ("m(a,b)", [(LayerSpec("m", inner=((A,), (B,))),)]),
        ("a[x=1e-3, y.z=(1,2)]", [(LayerSpec("a", (("x", "1e-3"), ("y.z", "(1,2)"))),)]),
    ],
)
def test_parses(text, blocks):
    assert list(parse(text)) == blocks


@pytest.mark.parametrize("text", ["", "a,", "a,,b", "(a", "a)", "a*0", "a*-1", "a[x]", "a b", "()"])
def test_says_what_it_expected(text):
    with pytest.raises(UserError, match="expected"):
        parse(text)


@pytest.mark.parametrize(
    "text", ["a*999999999999", "((a*100)*100)*100", "m(a*50)*50", "(" * 999 + "a", "a," * 10**6]
)
def test_refuses_past_a_limit_without_expanding(text):
    with pytest.raises(UserError, match="at most"):
        parse(text)


STRINGS = st.recursive(
    st.sampled_from("ab").map(lambda name: (name, name)),
    lambda inner: (
        st.tuples(inner, inner).map(lambda p: (f"{p[0][0]},{p[1][0]}", p[0][1] + p[1][1]))
        | st.tuples(inner, st.integers(1, 2)).map(lambda p: (f"({p[0][0]})*{p[1]}", p[0][1] * p[1]))
    ),
    max_leaves=6,
)


@given(STRINGS)
def test_repeats_expand_as_string_arithmetic_does(example):
    text, letters = example
    assert "".join(block[0].name for block in parse(text)) == letters


@given(st.text("ab,()[]*+=12 ", max_size=12))
def test_any_text_parses_or_is_a_user_error(text):
    with contextlib.suppress(UserError):
        assert parse(text)
