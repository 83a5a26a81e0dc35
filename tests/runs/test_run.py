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
