import functools

import jax
import numpy as np
import pytest

import moe_transformer as moe
from moe_transformer.core.sharding import make_mesh
from moe_transformer.experiments import plan
from moe_transformer.training.trainer import Trainer
from tests.tiny import by_layer, curve, pack, tiny

OFFLOAD = {"train.offload": "optimizer"}
STACKED = {"model.layers": "ffn,moe*4", "model.scan_repeats": 2, "train.warmup_steps": 0}
BATCH = pack(*([range(1, 1 + n)] for n in range(1, 9)), length=16)


@pytest.mark.parametrize(
    ("mesh", "settings"),
    [
        ("data=1", {"train.optimizer": "muon", "moe.diet": True}),
        pytest.param("stage=2,fsdp=2", {"train.optimizer": "muonh"}, marks=pytest.mark.slow),
    ],
)
def test_steps_are_the_same_and_a_bad_one_changes_no_moment(mesh, settings, no_cached_programs):
    def after_steps(more):
        trainer = Trainer(tiny(STACKED | settings | more), 11, make_mesh(mesh))
        state = trainer.init()
        for done, factor in enumerate((1, np.nan, 1)):
            state, _ = trainer.step(state, BATCH | {"weights": BATCH["weights"] * factor}, done)
        kinds = {a.sharding.memory_kind for a in jax.tree.leaves(state.optimizer)}
        assert ("pinned_host" in kinds) == bool(more)
        return jax.tree.map(np.float32, by_layer(trainer, state))

    close = functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-6)
    jax.tree.map(close, after_steps(OFFLOAD), after_steps({}))


def test_a_run_resumes_into_and_out_of_host_memory(tmp_path, corpus):
    options = {"problem": "text_file", "data": corpus, "mesh": "data=1"}
    for steps, more in ((2, OFFLOAD), (4, OFFLOAD), (6, {})):
        moe.train(tiny(STACKED | more), tmp_path / "moved", steps=steps, **options)
        moe.train(tiny(STACKED), tmp_path / "plain", steps=steps, **options)
    moved, plain = (
        [row.get("train/loss") for row in curve(tmp_path / n)] for n in ("moved", "plain")
    )
    assert moved == pytest.approx(plain, rel=1e-5)


def test_a_plan_counts_the_moments_on_the_host():
    config = moe.hparams("olmoe_1b_7b")
    plain, moved = (
        plan(config.override(more), "h100:8", "expert=8", quick=True) for more in ({}, OFFLOAD)
    )
    moments = plain.estimated_bytes["optimizer"]
    assert moved.host_bytes_per_device == pytest.approx(moments, rel=0.01)
    assert plain.bytes_per_device - moved.bytes_per_device == pytest.approx(moments, rel=0.01)
