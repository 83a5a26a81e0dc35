import json

import pytest

import moe_transformer as moe
from moe_transformer.experiments.sweeps.recipe import as_found, recipe
from moe_transformer.models import abstract_model, model_size
from moe_transformer.models.layer_string import parse
from moe_transformer.models.switches import require_switches
from tests.cli import conftest
from tests.tiny import curve, tiny

cli = conftest.moe


def tokens_per_parameter(config):
    size = model_size(abstract_model(config, config.data.expected_vocab_size()), 16)
    return config.train.steps * config.train.batch_size / size["params_active"]


def test_width_depth_batch_steps_and_rate_follow_one_number():
    small = moe.hparams("attention_lm_moe_laptop")
    large = moe.scaled(small, 2)
    require_switches(large)
    assert (large.model.layers, large.model.hidden_size) == ("(global,moe)*6", 256)
    assert (large.attention.num_heads, large.moe.hidden_sizes, large.moe.num_experts) == (
        8,
        (256,),
        8,
    )
    assert (large.model.parametrization, large.model.base_width) == ("mup", 128)
    assert (large.train.batch_size, large.train.learning_rate) == (32, 3e-3 * 2**0.5)
    assert tokens_per_parameter(large) == pytest.approx(tokens_per_parameter(small), rel=1e-3)
    forgotten = [
        c.train.weight_decay * c.train.learning_rate * c.train.steps for c in (small, large)
    ]
    assert forgotten[0] == pytest.approx(forgotten[1], rel=1e-3)
    assert moe.scaled(small, 1).differences(small).keys() == {"model.parametrization"}


@pytest.mark.parametrize(
    ("layers", "scale", "wanted"),
    [
        ("timing,global,moe", 2, "timing,(global,moe)*2"),
        ("ngram,(global,moe)*2,ffn", 1.5, "ngram,(global,moe)*3,ffn"),
        ("local,local,global,moe", 2, "((local)*2,global,moe)*2"),
        ("(global,ffn)*4", 0.5, "(global,ffn)*2"),
        (
            "global[num_heads=4,num_kv_heads=2]+local[window=4],mod(moe[hidden_sizes=(8,24),k=1])",
            2,
            "(global[num_heads=8,num_kv_heads=4]+local[window=4],"
            "mod(moe[hidden_sizes=(16,48),k=1]))*2",
        ),
    ],
)
def test_any_layer_string_scales(layers, scale, wanted):
    found = moe.scaled(tiny({"model.layers": layers}), scale).model.layers
    assert parse(found) == parse(wanted)


@pytest.mark.parametrize("scale", [0, -1, 65, float("nan"), "two"])
def test_a_scale_out_of_range_is_refused(scale):
    with pytest.raises(moe.UserError, match="from 1/16 to 64"):
        moe.scaled(tiny(), scale)


def test_a_runs_config_repeats_it_and_can_be_scaled(trained, tmp_path, cli):
    record = trained.directory / "config.json"
    assert (
        cli("train", "--hparams", record, "--run-dir", tmp_path / "again", "--mesh=data=1")[0] == 0
    )
    assert curve(tmp_path / "again") == curve(trained.directory)
    shown = json.loads(cli("show", "--hparams", record, "--scale=3", "--json")[1])
    assert shown["config"]["model"]["hidden_size"] == 48
    code, _, error = cli("train", "--run-dir", tmp_path / "again", "--scale=2")
    assert code == 2 and "--scale needs --hparams" in error
    assert "there is no file" in cli("show", "--hparams", tmp_path / "none.json")[2]


def test_the_scales_of_a_sweep_a_variant_and_a_rung_multiply():
    values = {"hparams": "speedrun", "scale": 0.5, "variant": {"scale": 8 / 3}, "rung": 1}
    assert recipe(values).config.to_dict() == moe.scaled(moe.hparams("speedrun"), 2).to_dict()


def test_a_larger_candidate_on_the_same_budget_warms_up_and_forgets_as_much():
    own = moe.hparams("speedrun").train
    found = recipe(as_found({"hparams": "speedrun", "scale": 1.5}, {"train.steps": 300})).config
    assert found.train.warmup_steps / 300 == pytest.approx(own.warmup_steps / own.steps)
    assert found.train.weight_decay * 300 == pytest.approx(own.weight_decay * own.steps, rel=1e-3)
