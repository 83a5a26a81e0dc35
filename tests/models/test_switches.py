"""A setting that nothing would read is refused, with its switch."""

import re

import pytest

import moe_transformer as moe
from moe_transformer.core.config import Needs
from moe_transformer.experiments.sweeps.definition import parse_definition
from moe_transformer.experiments.sweeps.validation import validate
from moe_transformer.layers import Layer
from moe_transformer.layers.moe.layer import MoE
from moe_transformer.models import abstract_model
from moe_transformer.models.switches import idle_settings, require_dense
from tests.tiny import tiny

DENSE = moe.Experiment(tiny({"model.layers": "global,ffn"}).to_dict())
CASES = [
    ({"distill.teacher": "a"}, "train.objective=distill", {"train.objective": "distill"}),
    ({"mtp.depth": 2}, "train.objective=multi_token", {"train.objective": "multi_token"}),
    ({"lora.targets": "w_q"}, "lora.rank", {"lora.rank": 2}),
    ({"lora.alpha": 8}, "lora.rank", {"lora.rank": 2}),
    ({"moe.k": 1}, "the layer moe", {"model.layers": "moe"}),
    ({"moe.dense_twin": True}, "the layer moe", {"model.layers": "moe"}),
    ({"local.window": 7}, "the layer local", {"model.layers": "reversible(local,ffn)"}),
    ({"top_p.p": 0.7}, "moe.router=top_p", {"model.layers": "moe[router=top_p]"}),
    ({"train.focal_gamma": 1}, "train.loss=focal", {"train.loss": "focal"}),
    ({"train.decay_fraction": 0.5}, "train.schedule=wsd", {"train.schedule": "wsd"}),
    ({"data.vocab_size": 300}, "data.tokenizer=", {"data.tokenizer": "sentencepiece"}),
    ({"init.scale": 2}, "init.kind=variance", {"rules.init.w_q": "variance_scaling"}),
    (
        {"attention.qk_norm_scope": "all_heads"},
        "attention.qk_norm",
        {"model.layers": "global,global[qk_norm=true]"},
    ),
]


@pytest.mark.parametrize(("setting", "switch", "on"), CASES)
def test_a_setting_needs_its_switch(setting, switch, on, tmp_path, corpus):
    (key,) = setting
    with pytest.raises(moe.UserError, match=re.escape(f"{key} has no effect without {switch}")):
        moe.train(DENSE.override(setting), tmp_path / "run", problem="text_file", data=corpus)
    assert not list(tmp_path.iterdir())
    assert not idle_settings(DENSE.override(setting | on))
    assert not idle_settings(DENSE.override(setting).override(on))


def test_a_setting_may_stay_when_its_switch_is_turned_off_for_a_baseline():
    lora = DENSE.override({"lora.rank": 2, "lora.targets": "w_q"})
    assert not idle_settings(lora.override({"lora.rank": 0}))
    assert not idle_settings(tiny({"model.layers": "ffn"}))
    stored = moe.Experiment(DENSE.override({"mtp.depth": 2}).to_dict())
    assert not idle_settings(stored.override({"train.steps": 5}))
    assert not idle_settings(DENSE.override({"mtp.depth": 2}), inherited=stored)


def test_brackets_and_problems_have_switches_too():
    own = DENSE.override({"model.layers": "global[rotary_length=9]"})
    assert list(idle_settings(own)) == ["attention.rotary_length"]
    sized = DENSE.override({"generated.max_length": 3})
    assert idle_settings(sized, "text_file")["generated.max_length"].startswith("--problem")
    assert not idle_settings(sized, "copy") and not idle_settings(sized, "mixture")


def test_loading_and_forking_refuse_them_too(trained, tmp_path):
    for call in (moe.load, lambda run, **options: moe.fork(run, tmp_path / "fork", **options)):
        with pytest.raises(moe.UserError, match=r"without lora\.rank"):
            call(trained.directory, settings={"lora.targets": "w_q"})


def test_each_switch_is_a_setting_that_can_take_its_choices():
    sections = {name: moe.register.section[name] for name in moe.register.section}
    marks = [
        (name, mark)
        for name, section in sections.items()
        for field in section.model_fields.values()
        for mark in field.metadata
        if isinstance(mark, Needs)
    ]
    assert len(marks) > 30
    for name, mark in marks:
        assert mark.field in sections[name].model_fields
        for choice in mark.choices:
            moe.Experiment({f"{name}.{mark.field}": choice})


def test_a_dense_twin_has_no_experts_left_in_a_plug_in(monkeypatch):
    class Holder(Layer):
        make = MoE

        def __init__(self, config, width, rngs):
            self.held = self.make(config, width, rngs)

    monkeypatch.setitem(moe.register.layer.plug_ins, "holder", Holder)
    config = tiny({"model.layers": "holder,moe,moe[dense_twin=false]", "moe.dense_twin": True})
    with pytest.raises(moe.UserError, match="experts of decoder/holder_0/held"):
        require_dense(config, abstract_model(config, 11))
    Holder.make = MoE.build
    require_dense(config, abstract_model(config, 11))


def test_a_sweep_needs_only_one_trial_to_read_a_setting(corpus):
    def check(routers):
        fixed = {"hparams": "attention_lm_moe_debug", "problem": "text_file", "top_p.p": 0.7}
        parameters = {key: {"value": value} for key, value in fixed.items()}
        parameters |= {"data_path": {"value": str(corpus)}, "moe.router": {"values": routers}}
        validate(parse_definition({"method": "grid", "parameters": parameters}, "the test"))

    check(["hash", "top_p"])
    with pytest.raises(moe.UserError, match=r"top_p\.p has no effect"):
        check(["hash", "switch"])
