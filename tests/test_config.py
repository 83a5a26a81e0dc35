import contextlib
import json
import re

import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st

from moe_transformer import Experiment, UserError, hparams
from moe_transformer.core.config import flatten, parse_assignments
from moe_transformer.models.model import resolve

BASE = resolve(hparams("attention_lm_moe_debug"))


@pytest.mark.parametrize(
    ("assignment", "expected"),
    [
        ("moe.gated=False", False),
        ("moe.gated=no", False),
        ("train.learning_rate=1e-4", 1e-4),
        ("train.steps=1e4", 10_000),
        ("train.steps = 10_000", 10_000),
        ("attention.key_size=None", None),
        ("attention.key_size=1e1", 10),
        ("moe.hidden_sizes=64,32", [64, 32]),
        ("moe.hidden_sizes=[64, 32]", [64, 32]),
        ("moe.hidden_sizes=7", [7]),
        ("moe.losses.z=0", 0),
        ("model.preprocess=none", ""),
        ("data.text_key=1e4", "1e4"),
        ("model.layers=moe[k=1]", "moe[k=1]"),
    ],
)
def test_a_value_is_read_as_meant_and_changes_nothing_else(assignment, expected):
    [key] = settings = parse_assignments([assignment])
    assert flatten(BASE.override(settings).to_dict()) == flatten(BASE.to_dict()) | {key: expected}


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("moe.num_expert=4", "Did you mean moe.num_experts?"),
        ("trian.steps=4", "Did you mean train.steps?"),
        ("moe.k.x=4", "moe.k.x is not a setting"),
        ("moe.k=9", "moe.k=9 is above moe.num_experts=8"),
        ("moe.k=0", "moe.k=0"),
        ("moe.k=1.5", "moe.k=1.5"),
        ("moe.k=True", "moe.k=True"),
        ("moe.router=topk", "Did you mean top_k?"),
        ("moe.losses.balanse=1", "Did you mean balance?"),
        ("moe.losses.z=nan", "finite"),
        ("moe.hidden_sizes=", "at least 1"),
        ("train.learning_rate=nan", "finite"),
        ("train.learning_rate=-1", "train.learning_rate=-1"),
        ("train.accumulate=3", "does not divide train.batch_size=8"),
        ("model.dropout=1", "less than 1"),
        ("model.postprocess=dxn", "letters"),
        ("moe.gated=maybe", "boolean"),
        ("moe.k", "KEY=VALUE"),
    ],
)
def test_a_mistake_is_named(assignment, message):
    with pytest.raises(UserError, match=re.escape(message)):
        BASE.override(parse_assignments([assignment]))


def test_settings_that_depend_on_each_other_change_together():
    assert BASE.override({"moe.k": 16, "moe.num_experts": 32}).moe.k == 16


def test_nested_overrides_keep_their_siblings():
    config = BASE.override({"moe.losses.z": 1}).override({"moe": {"losses": {"load": 2}}})
    assert dict(config.moe.losses) == {"z": 1, "load": 2}
    assert config.moe.hidden_sizes == BASE.moe.hidden_sizes


def test_a_config_is_frozen_and_survives_json():
    config = BASE.override({"moe.losses.z": 1})
    with pytest.raises(pydantic.ValidationError):
        config.moe.k = 1
    with pytest.raises(AttributeError):
        config.moe = None
    copy = Experiment(json.loads(json.dumps(config.to_dict())))
    assert (copy, hash(copy)) == (config, hash(config))
    assert copy != BASE


@given(
    st.sampled_from(sorted(flatten(BASE.to_dict()))), st.text("01e-.,[]()naifNoTru ", max_size=6)
)
def test_any_text_gives_a_storable_config_or_a_user_error(key, text):
    try:
        config = BASE.override({key: text})
    except UserError as error:
        assert key in str(error)
    else:
        assert Experiment(json.loads(json.dumps(config.to_dict(), allow_nan=False))) == config


@given(
    st.integers(1, 2**31 - 1),
    st.floats(0, 1e6),
    st.lists(st.integers(1, 9999), min_size=1, max_size=3),
    st.text("ab=, ", min_size=1).map(lambda text: f"x{text}y"),
    st.sampled_from(["{}={}", " {} = {} "]),
)
def test_set_gives_back_the_values_that_were_printed(steps, rate, sizes, key, form):
    values = {"train.steps": steps, "train.learning_rate": rate}
    values |= {"moe.hidden_sizes": sizes, "data.text_key": key}
    typed = ["train.steps=1", *(form.format(*item) for item in values.items())]
    found = flatten(BASE.override(parse_assignments(typed)).to_dict())
    assert {name: found[name] for name in values} == values


@given(st.text("moe.k=1 .losses", max_size=14))
def test_any_assignment_is_taken_or_is_a_user_error(text):
    with contextlib.suppress(UserError):
        assert BASE.override(parse_assignments([text])).to_dict()


def test_a_length_past_the_limit_is_refused():
    with pytest.raises(UserError, match=r"train\.seq_len.*1048576"):
        BASE.override({"train.seq_len": 2**20 + 1})


def test_an_empty_mapping_clears_a_rule_and_the_order_of_rules_counts():
    config = Experiment({"rules.freeze": {"a": True, "b": False}})
    for nothing in ({"rules.freeze": {}}, {"rules": {"freeze": {}}}):
        assert not config.override(nothing).rules.freeze
    assert config.override({"rules": {}}) == config
    turned = Experiment({"rules.freeze": {"b": False, "a": True}})
    assert config != turned
    assert config.override({k: now for k, (_, now) in config.differences(turned).items()}) == turned
