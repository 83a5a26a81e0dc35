import json
import shutil

import numpy as np
import pytest

import moe_transformer as moe
from moe_transformer.core.parameters import arrays
from moe_transformer.runs.checkpoints import Stored
from tests.interop import stored


def test_a_run_loads_the_weights_that_it_saved_on_any_mesh(trained):
    loaded = arrays(moe.load(trained.directory, mesh="fsdp=2,expert=4").model)
    for path, array in arrays(trained.model).items():
        np.testing.assert_array_equal(loaded[path], array)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"step": 7}, "It has: 20, 40, 60"),
        ({"settings": {"moe.num_experts": 8}}, r"w_logits: stored \(16, 4\), needed \(16, 8\)"),
        ({"settings": {"data.tokenizer": "sentencepiece"}}, "keeps the tokenizer"),
    ],
)
def test_an_impossible_load_says_why(trained, options, message):
    with pytest.raises(moe.UserError, match=message):
        moe.load(trained.directory, **options)


def test_damage_is_named_and_older_checkpoints_still_open(trained, tmp_path):
    run = shutil.copytree(trained.directory, tmp_path / "run")
    for path in (run / "checkpoints/60/weights").rglob("d/*"):
        path.write_bytes(b"")
    with pytest.raises(moe.UserError, match="checkpoints/60 cannot be read"):
        moe.load(run, step=60)
    assert moe.load(run, step=40).step == 40

    record = json.loads((run / "config.json").read_text())
    for text, message in (
        (json.dumps(record | {"format_version": 99}), "Upgrade"),
        ("{", "damaged"),
    ):
        (run / "config.json").write_text(text)
        with pytest.raises(moe.UserError, match=message):
            moe.load(run)


def test_each_function_takes_a_path_or_a_run(trained, tmp_path):
    path = str(trained.directory)
    assert moe.evaluate(path)["loss"] == pytest.approx(moe.evaluate(trained)["loss"], rel=1e-5)
    assert moe.generate(path, ["the"], temperature=0, max_new_tokens=2) == moe.generate(
        trained, ["the"], temperature=0, max_new_tokens=2
    )
    assert moe.ensemble([path]).step == 60 and moe.route(path, "the")
    assert next(moe.score(path, [("a", "b")])).tokens == 1
    assert moe.report(path, tmp_path / "report.html").exists()
    moe.fork(earlier := moe.load(path, step=40, settings={"moe.k": 1}), tmp_path / "fork")
    assert moe.load(tmp_path / "fork").step == 40 and moe.load(earlier).config.moe.k == 1
    assert list(moe.runs.read_metrics(earlier))[-1]["step"] == 60


def test_each_function_that_is_given_a_run_uses_its_weights(imported, corpus, tmp_path):
    run, ids = moe.load(imported("llama"), mesh="data=1"), np.arange(3, 12)
    before = stored.logits(run, ids)
    run.model.decoder.ffn_0.w_out[...] *= -3
    wanted = stored.logits(run, ids)
    assert np.abs(wanted - before).max() > 0.1
    moe.fork(run, tmp_path / "fork")
    moe.upcycle(run, tmp_path / "upcycled", settings={"moe.num_experts": 4})
    moe.export_hf(run, tmp_path / "exported")
    moe.import_hf(tmp_path / "exported", tmp_path / "back")
    for made in (run, tmp_path / "fork", tmp_path / "upcycled", tmp_path / "back"):
        found = stored.logits(moe.load(made, mesh="data=1"), ids)
        np.testing.assert_allclose(found, wanted, atol=1e-4)
    for call in (
        lambda: moe.train(run.config, run, problem="text_file", data=corpus),
        lambda: moe.average(run, tmp_path / "mean"),
    ):
        with pytest.raises(moe.UserError, match="ffn_0/w_out of this run was edited in memory"):
            call()


def test_a_fork_of_an_edited_run_keeps_its_optimizer_and_its_other_weights(trained, tmp_path):
    run = moe.load(trained.directory, mesh="data=1", settings={"train.steps": 61})
    run.model.decoder.moe_0.w_in[...] *= 0
    moe.fork(run, fork := tmp_path / "fork")
    for item in ("weights", "optimizer"):
        old, new = (Stored(folder, 60, item) for folder in (trained.directory, fork))
        changed = [keys for keys in old.forms if (old.read(keys) != new.read(keys)).any()]
        assert changed == [("decoder/moe_0/w_in",)] * (item == "weights")
    assert moe.train(run.config, fork, mesh="data=1").step == 61
    assert moe.prune(run, tmp_path / "pruned", keep=2)
    assert not arrays(moe.load(tmp_path / "pruned").model)["decoder/moe_0/w_in"].any()
