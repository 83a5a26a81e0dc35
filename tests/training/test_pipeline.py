import functools
import re

import jax
import numpy as np
import pytest

import moe_transformer as moe
from moe_transformer import UserError, register
from moe_transformer.core.parameters import arrays
from moe_transformer.core.sharding import make_mesh
from moe_transformer.experiments import plan
from moe_transformer.experiments.planning.hlo import collectives
from moe_transformer.training.objectives import likelihood
from moe_transformer.training.trainer import Trainer
from tests.bodies import body_config
from tests.tiny import curve, pack, tiny
from tests.training.test_hosts import GRPO, PROMPTS, assert_same_curve

pytestmark = pytest.mark.usefixtures("no_cached_programs")
BATCH = pack(*([range(1, 1 + n % 9), range(3, 8)] for n in range(1, 17)), length=16)
MODEL = {
    "model.layers": "pos_emb,moe[k=1],(global,moe)*4,local[window=3,tile=2],moe",
    "moe.router": "sigmoid",
    "train.batch_size": 16,
    "train.accumulate": 4,
}
close = functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=3e-6)


def outcome(mesh, settings):
    """A step's gradients, buffers and statistics, by each layer's path."""
    trainer = Trainer(tiny(MODEL | settings), 11, make_mesh(mesh))
    arguments = trainer.init(), trainer.shard_batch(BATCH), trainer.hyper(0)
    with jax.set_mesh(trainer.mesh):
        grads, buffers, stats = jax.device_get(jax.jit(trainer.pure.gradients)(*arguments))
    return trainer.paths.unstack((grads, buffers), list), stats


@pytest.mark.parametrize(
    ("mesh", "settings"),
    [
        pytest.param("stage=4", {}, marks=pytest.mark.slow),
        ("stage=2,fsdp=2,expert=2", {"model.remat": "full", "moe.losses.global_balance": 0.1}),
        pytest.param(
            "stage=2,tensor=2,context=2",
            {"model.remat": "dots", "moe.router": "sinkhorn"},
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_step_is_that_of_one_device(mesh, settings):
    jax.tree.map(close, outcome(mesh, settings), outcome("data=1", settings))


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"model.layers": "reversible((global,moe)*4)"},
        {"model.layers": "(mod(global,moe),lsh)*2", "model.residual": "hyper"},
        {"model.layers": "(global,ffn)*2,(ngram,moe)*2", "rules.noise.w_in": 0.1},
        {"model.layers": "(gated_delta,moe)*2", "lora.rank": 2, "moe.router": "sinkhorn"},
        {"model.layers": "(mla,moe)*2", "train.objective": "multi_token", "moe.router": "quantile"},
    ],
    ids=["reversible", "wrapped", "two runs and noise", "lora", "multi_token"],
)
def test_so_it_is_with(settings):
    jax.tree.map(close, outcome("stage=2,expert=2", settings), outcome("data=1", settings))


def test_in_bfloat16_it_is_near():
    settings = {"model.dtype": "bfloat16", "model.layers": "(global,moe)*2", "moe.diet": True}
    settings |= {"moe.router": "hash"}
    (grads, _), _ = outcome("stage=2,expert=2,tensor=2", settings)
    for path, expected in outcome("data=1", settings)[0][0].items():
        assert np.linalg.norm(grads[path] - expected) < 0.05 * np.linalg.norm(expected), path


def test_micro_batches_stream_and_no_weight_leaves_its_stage():
    """Stages that took turns would hand the stream on 3 times for each of the 8 micro-batches."""
    settings = {"model.layers": "(global,ffn)*8", "train.accumulate": 8, "train.batch_size": 8}
    trainer = Trainer(tiny(settings | {"ffn.hidden_size": 4096}), 128, make_mesh("stage=4"))
    assert trainer.layout.weights["decoder/ffn_0/w_in"].sharding.spec[0] == "stage"
    found = list(collectives(trainer.lower().compile().as_text()))
    handed = [c.times for c in found if c.kind == "collective-permute" and c.times > 1]
    assert handed == [8 + 4 - 1] * 2
    assert max(c.size for c in found) < 16 * 4096 * 4


def test_a_run_changes_its_mesh_and_evaluates_and_decodes_on_stages(tmp_path, corpus):
    config = tiny({"model.layers": "(global,moe)*2", "train.accumulate": 2, "train.steps": 6})
    options = {"problem": "text_file", "data": corpus}
    for steps, mesh in ((2, "stage=2"), (4, "data=1"), (6, "stage=2")):
        staged = moe.train(config, tmp_path / "staged", steps=steps, mesh=mesh, **options)
    for steps in (2, 4, 6):
        alone = moe.train(config, tmp_path / "alone", steps=steps, mesh="data=1", **options)
    assert_same_curve(curve(staged.directory), curve(alone.directory))
    expected = moe.generate(alone, PROMPTS, max_new_tokens=6, temperature=0)
    loaded = moe.load(staged.directory, mesh="stage=2")
    assert arrays(loaded.model)["decoder/moe_0/w_in"].sharding.spec[0] == "stage"
    assert moe.generate(loaded, PROMPTS, max_new_tokens=6, temperature=0) == expected
    with pytest.raises(UserError, match="cannot be measured on stages"):
        moe.prune(loaded, tmp_path / "pruned", keep=2)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["an encoder", "rollouts with replay"])
def test_other_runs_keep_their_curve(kind, tmp_path, caplog):
    config, problem = tiny(GRPO | {"model.layers": "(global,moe)*2"}), "arithmetic"
    if kind == "an encoder":
        stacks = {"model.layers": "(global,cross,moe)*2", "model.encoder_layers": "(global,ffn)*2"}
        config, problem = body_config("transformer_moe").override(stacks), "shout"
    config = config.override({"train.accumulate": 2})
    for mesh in ("stage=2", "data=1"):
        moe.train(config, tmp_path / mesh, problem=problem, steps=2, mesh=mesh)
    assert_same_curve(curve(tmp_path / "stage=2")[1:], curve(tmp_path / "data=1")[1:])
    assert "take turns" not in caplog.text


@pytest.mark.parametrize(
    ("layers", "mesh", "message"),
    [
        (
            "(global,moe)*6",
            "stage=4",
            "stage=4. Use a multiple of 4, or --mesh stage=2,data=2",
        ),
        ("global,moe", "stage=2", "global,moe has none. Repeat some"),
    ],
)
def test_what_does_not_divide_is_refused_with_what_would(layers, mesh, message):
    with pytest.raises(UserError, match=re.escape(message)):
        Trainer(tiny({"model.layers": layers}), 11, make_mesh(mesh))


def traced_with(objective, monkeypatch):
    objective.__module__ = "moe_transformer"
    monkeypatch.setitem(register.objective.built_ins, "own", objective)
    return Trainer(tiny(MODEL | {"train.objective": "own"}), 11, make_mesh("stage=2")).trace()


def test_an_objective_that_moves_a_router_twice_is_refused(monkeypatch):
    def twice(config, model, batch, key):
        model(batch, key=key)
        return likelihood(config, model, batch, key)

    with pytest.raises(UserError, match=r"twice and changes decoder/moe_1/router/"):
        traced_with(twice, monkeypatch)


def test_an_objective_that_hides_the_model_is_told_that_stages_take_turns(monkeypatch, caplog):
    def hidden(config, model, batch, key):
        return jax.checkpoint(lambda: likelihood(config, model.with_options(), batch, key))()

    traced_with(hidden, monkeypatch)
    assert "stages take turns" in caplog.text


def test_a_plan_proposes_stages_across_slow_links_and_gives_the_bubble():
    config = moe.hparams("mixtral_8x7b").override({"train.batch_size": 1024})
    found = plan(config, "h100:8x8", quick=True)
    stages = int(re.match(r"stage=(\d+)", found.mesh)[1])
    assert 8 % stages == 0 and found.bubble == (stages - 1) / (found.accumulate + stages - 1)
    alone = plan(config, "b200:8", quick=True)
    assert "stage" not in alone.mesh and alone.bubble == 0
