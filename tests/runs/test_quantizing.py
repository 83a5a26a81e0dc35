"""A quantised run is the model that its integers stand for, in every command."""

import json
import re
import shutil

import numpy as np
import pytest

import moe_transformer as moe
from moe_transformer.cli import main
from moe_transformer.core.parameters import is_packed, variables
from moe_transformer.runs.record import read_record
from tests.interop.stored import native_run
from tests.tiny import curve

SHAPE = {
    "model": {"layers": "(global,moe)*2", "hidden_size": 64, "scan_repeats": 2, "dropout": 0},
    "model.scale_embeddings": False,
    "moe": {"hidden_sizes": 64, "router": "top_k"},
    "train.eval_batches": 1,
}
PAIRS = ("the", " cat sat on"), ("a", " dog ran and sat")


def scores(run_dir, mesh="data=1"):
    return [score.log_prob for score in moe.score(moe.load(run_dir, mesh=mesh), PAIRS)]


@pytest.fixture(scope="module")
def floats(tmp_path_factory, corpus):
    folder = native_run(tmp_path_factory.mktemp("floats") / "run", SHAPE)
    config = moe.load(folder).config.override({"train.warmup_steps": 0})
    moe.train(config, folder, problem="text_file", data=corpus, steps=20, mesh="data=1")
    return folder


@pytest.fixture(scope="module")
def quantized(floats):
    with pytest.raises(SystemExit, match=r"^0$"):
        main(["quantize", f"--run-dir={floats}", f"--out={floats.parent / '4'}", "--bits=4"])
    return floats.parent / "4"


def test_eight_bits_stay_close_and_leave_routers_and_norms_alone(floats, tmp_path):
    moe.quantize(floats, tmp_path / "8", bits=8)
    np.testing.assert_allclose(scores(tmp_path / "8"), scores(floats), rtol=0.05)
    before, after = (variables(moe.load(run).model) for run in (floats, tmp_path / "8"))
    for path, variable in after.items():
        assert is_packed(variable) == (
            path.endswith("embedding") or bool(re.search(r"_\d/w_", path))
        )
        if not is_packed(variable):
            np.testing.assert_array_equal(variable[...], before[path][...])
    assert read_record(tmp_path / "8").size == read_record(floats).size


def test_plain_jax_on_a_mesh_and_the_cache_give_the_same(quantized):
    np.testing.assert_allclose(
        scores(quantized, "expert=2,tensor=2,fsdp=2"), scores(quantized), rtol=0.01
    )
    stacked, apart = (
        moe.load(quantized, mesh="data=1", settings={"model.scan_repeats": n}) for n in (2, 9)
    )
    texts = (
        moe.generate(run, ["the"], temperature=0, max_new_tokens=6) for run in (stacked, apart)
    )
    assert len(set(map(tuple, texts))) == 1


def test_an_export_and_a_fork_have_the_floats_that_it_stands_for(quantized, tmp_path):
    moe.export_hf(quantized, tmp_path / "exported")
    moe.import_hf(tmp_path / "exported", tmp_path / "again")
    moe.fork(quantized, tmp_path / "fork", settings={"rules.dtype": "{}"})
    moe.fork(quantized, tmp_path / "copy")
    packed = moe.load(tmp_path / "copy").model
    assert is_packed(packed.symbols.embedding)
    for name in ("again", "fork"):
        model = moe.load(tmp_path / name).model
        np.testing.assert_array_equal(
            model.decoder.moe_1.w_out[...], packed.decoder.moe_1.w_out[...]
        )
        np.testing.assert_array_equal(
            model.symbols.embedding[...][:257], packed.symbols.embedding[...][:257]
        )


@pytest.mark.slow
def test_it_prunes_and_trains_adapters_and_stays_packed(quantized, tmp_path):
    found = moe.prune(
        moe.load(quantized, mesh="data=1"), pruned := tmp_path / "pruned", keep=3, table=False
    )
    origin = json.loads((pruned / "config.json").read_text())["origin"]["pruned"]
    assert (
        origin["kept"] == found["kept"] and origin["calibration"]["tokens"] and not found["losses"]
    )
    run, whole = moe.load(pruned, mesh="data=1"), moe.load(quantized).model.decoder.moe_1.w_in[...]
    kept = np.asarray(whole)[found["kept"]["decoder/moe_1"]]
    np.testing.assert_array_equal(run.model.decoder.moe_1.w_in[...], kept)
    tuned = moe.train(run.config.override({"lora.rank": 4}), pruned, steps=20, mesh="data=1")
    assert is_packed(tuned.model.decoder.moe_1.w_in.base)
    np.testing.assert_array_equal(tuned.model.decoder.moe_1.w_in.base[...], kept)
    losses = [row["train/loss"] for row in curve(pruned)]
    assert np.mean(losses[-5:]) < np.mean(losses[:5])
    with pytest.raises(moe.UserError, match=r"rules\.dtype=\{\}"):
        moe.fork(pruned, tmp_path / "merged", settings={"lora.rank": 0})


def test_what_cannot_be_done_is_refused_with_what_to_do(quantized, trained, tmp_path):
    with pytest.raises(moe.UserError, match="quantised already"):
        moe.quantize(quantized, tmp_path / "twice", bits=8)
    with pytest.raises(moe.UserError, match=r"cannot train.*lora\.rank"):
        moe.train(moe.load(quantized).config, quantized, mesh="data=1")
    with pytest.raises(moe.UserError, match="multiple of 32 inputs"):
        moe.quantize(trained, tmp_path / "narrow", bits=8)
    with pytest.raises(moe.UserError, match="use 8 or 4"):
        moe.quantize(trained, tmp_path / "odd", bits=3)
    assert not list(tmp_path.iterdir())


def test_a_warm_start_and_an_average_of_adapters_give_floats(quantized, tmp_path):
    run, options = moe.load(quantized, mesh="data=1"), {"mesh": "data=1", "steps": 1}
    settings = {"rules.dtype": "{}", "rules.warm_start..": str(quantized), "train.learning_rate": 0}
    data = {"problem": "text_file", "data": read_record(quantized).data}
    warm = moe.train(run.config.override(settings), tmp_path / "warm", **data, **options)
    wanted = run.model.decoder.moe_1.w_in[...]
    np.testing.assert_array_equal(warm.model.decoder.moe_1.w_in[...], wanted, strict=True)

    folder = shutil.copytree(quantized, tmp_path / "lora")
    config = run.config.override({"lora.rank": 2, "rules.l2.w_in$": 1})
    with pytest.raises(moe.UserError, match="is quantised, and takes no rules"):
        moe.train(config.override({"rules.noise.w_in$": 0.1}), folder, **options)
    adapted = [
        moe.train(config, folder, mesh="data=1", steps=n).model.decoder.moe_1.w_in[...]
        for n in (1, 2)
    ]
    assert "train/aux/l2" not in curve(folder)[0]
    moe.average(folder, tmp_path / "mean")
    mean = moe.load(tmp_path / "mean", mesh="data=1").model.decoder.moe_1.w_in
    assert not is_packed(mean) and abs(adapted[1] - wanted).max() > 1e-5
    np.testing.assert_allclose(mean[...], np.mean(adapted, 0), atol=1e-6)
