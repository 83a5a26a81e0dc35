"""QK-clip and multi-token prediction."""

import jax
import numpy as np
import pytest
import scipy.special

from moe_transformer.core.sharding import make_mesh
from moe_transformer.models import build_model
from moe_transformer.training.objectives import build_objective
from moe_transformer.training.trainer import Trainer
from tests.tiny import pack, tiny

QUIET = {"model.dropout": 0, "moe.router": "top_k", "train.batch_size": 2}
BATCH = pack([range(1, 11), range(2, 7)], [[4, 2, 9]], length=16)


@pytest.mark.parametrize(
    ("layers", "name"),
    [("global[bias=qkv]*2", "global_0"), ("local[num_kv_heads=1]", "local_0"), ("mla", "mla_0")],
)
def test_qk_clip_brings_the_largest_logit_down_to_its_limit(layers, name):
    settings = {"model.layers": layers, "model.scan_repeats": 2, "attention.qk_clip": 0.5}
    settings |= {"train.learning_rate": 0, "train.accumulate": 2, "train.optimizer": "muon"}
    trainer = Trainer(tiny(QUIET | settings), 11, make_mesh("data=1"))
    state, before = trainer.step(trainer.init(), BATCH, 0)
    _, after = trainer.step(state, BATCH, 1)
    assert before.maxima[f"decoder/{name}/max_logit"].min() > 0.8
    np.testing.assert_allclose(after.maxima[f"decoder/{name}/max_logit"], 0.5, atol=5e-3)


def test_the_largest_logit_is_that_of_the_visible_pairs():
    model = build_model(tiny(QUIET | {"model.layers": "global", "attention.qk_clip": 9}), 11)
    layer, x = model.decoder.global_0, np.random.default_rng(0).standard_normal((2, 16, 16), "f")
    at, own = BATCH["positions"], BATCH["segments"]
    logits = np.einsum("blhc,bshc->hbls", layer.queries(x, at), layer.keys_and_values(x, at)[0])
    sees = (own[:, :, None] == own[:, None]) & np.tri(16, dtype=bool) & (own[:, None] > 0)
    found = layer(x, model.context(BATCH, jax.random.key(0)))[2].maxima["max_logit"]
    np.testing.assert_allclose(found, logits[:, sees].max(1) / 8**0.5, atol=3e-3)


def test_each_depth_predicts_one_token_further_within_its_document():
    config = tiny(QUIET | {"train.objective": "multi_token", "mtp": {"depth": 2, "weight": 0.5}})
    model, documents = build_model(config, 11), [range(1, 11), range(2, 7), [4, 2, 9]]

    @jax.jit
    def chained(model, batch):
        x, found = model(batch)[0], []
        for depth in range(2):
            later = model.symbols.embed(jax.numpy.roll(batch["tokens"], -depth - 1, 1))
            both = jax.numpy.concatenate([x, later], -1)
            x = getattr(model, f"mtp_{depth}")(both, model.context(batch, None))[0]
            found.append(model.logits(x)[0])
        return found

    nats = [], []
    for document in documents:
        alone = pack([document], length=16)
        for depth, logits in enumerate(chained(model, alone)):
            targets = alone["targets"][0, depth + 1 : len(document)]
            nats[depth].extend(-scipy.special.log_softmax(logits, -1)[range(len(targets)), targets])
    _, stats = jax.jit(lambda m: build_objective(config)(m, BATCH, jax.random.key(0)))(model)
    wanted = np.mean([*map(np.mean, nats)])
    assert stats.means["mtp_loss"] == pytest.approx(wanted, abs=1e-5)
    over_all_targets = np.mean([*map(np.sum, nats)]) / sum(map(len, documents))
    assert stats.losses["mtp"] == pytest.approx(over_all_targets / 2, abs=1e-5)
