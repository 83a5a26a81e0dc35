"""The newer mechanisms all together, from training to surgery."""

import numpy as np
import pytest

import moe_transformer as moe
from tests.experiments.test_built_ins import ALL_MECHANISMS, SMALL
from tests.tiny import curve, tiny

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("residual", ["hyper", "attention"])
def test_a_mesh_with_stacking_and_remat_gives_one_devices_curve(corpus, tmp_path, residual):
    config = tiny({name: SMALL[name] for name in ("mla", "kda", "ngram")} | ALL_MECHANISMS)
    block = config.model.layers if residual == "hyper" else "mla,moe"
    layers = {"layers": f"({block})*2", "residual": residual}
    # Few steps and a large epsilon: once rounding has grown enough to tip a choice, curves part.
    train = {"steps": 3, "accumulate": 2, "epsilon": 1e-4}
    config = config.override({"model": layers, "train": train})
    spread = config.override({"model": {"scan_repeats": 2, "remat": "full"}})
    data = {"problem": "text_file", "data": corpus}
    run = moe.train(config, tmp_path / "one", mesh="data=1", **data)
    moe.train(spread, tmp_path / "mesh", mesh="fsdp=2,expert=2,tensor=2", **data)
    one, mesh = (
        [row["train/loss"] for row in curve(tmp_path / name) if "train/loss" in row]
        for name in ("one", "mesh")
    )
    assert len(one) == 3 and one[-1] < one[0]
    np.testing.assert_allclose(mesh, one, rtol=2e-5)
    if residual == "hyper":
        kept = moe.prune(run, tmp_path / "pruned", keep=3, by="saliency", table=False)["kept"]
        pruned = moe.load(tmp_path / "pruned", mesh="data=1")
        w_in = run.model.decoder.moe_1.w_in[...][np.array(kept["decoder/moe_1"])]
        assert w_in.shape == (3, 8, 16) and (pruned.model.decoder.moe_1.w_in[...] == w_in).all()
