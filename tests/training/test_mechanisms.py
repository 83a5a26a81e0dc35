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
    layers = {"layers": f"({config.model.layers})*2", "residual": residual}
    config = config.override({"model": layers, "train": {"steps": 4, "accumulate": 2}})
    spread = config.override({"model": {"scan_repeats": 2, "remat": "full"}})
    data = {"problem": "text_file", "data": corpus}
    run = moe.train(config, tmp_path / "one", mesh="data=1", **data)
    moe.train(spread, tmp_path / "mesh", mesh="fsdp=2,expert=2,tensor=2", **data)
    one, mesh = (
        [row["train/loss"] for row in curve(tmp_path / name) if "train/loss" in row]
        for name in ("one", "mesh")
    )
    assert len(one) == 4 and one[-1] < one[0]
    np.testing.assert_allclose(mesh, one, rtol=2e-4)
    if residual == "hyper":
        kept = moe.prune(run, tmp_path / "pruned", keep=3, by="saliency", table=False)["kept"]
        pruned = moe.load(tmp_path / "pruned", mesh="data=1")
        w_in = run.model.decoder.moe_1.w_in[...][np.array(kept["decoder/moe_1"])]
        assert w_in.shape == (3, 8, 16) and (pruned.model.decoder.moe_1.w_in[...] == w_in).all()
