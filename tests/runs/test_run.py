import json
import shutil

import numpy as np
import pytest

import moe_transformer as moe
from moe_transformer.parameters import arrays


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
