import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import moe_transformer as moe
from moe_transformer import UserError, register
from moe_transformer.data.blends.blend import _apportioned
from tests.problems.files import write
from tests.tiny import curve, tiny

TEXTS = {"a.txt": "abc " * 200, "x.txt": "xyz;" * 100}
YAML = """
letters: {problem: text_file, data: a.txt, weight: {0: 3, 4: 1}}
others: {problem: text_file, data: x.txt, weight: %s}
"""
BLOCK = "a:\n  problem: text_file\n  data: a.txt\n  weight: %s\n"


def blend(folder, yaml):
    return write(folder, TEXTS | {"blend.yaml": yaml}) / "blend.yaml"


@settings(max_examples=50)
@given(st.lists(st.integers(0, 2**20), min_size=1, max_size=12).filter(any), st.integers(0, 2**40))
def test_each_row_has_one_source_and_every_share_is_kept(units, first):
    rows = first + np.arange(300)
    counts = _apportioned(rows, units)
    assert (np.sort(np.diff(counts, axis=0)) == np.eye(len(units))[-1]).all()
    assert abs(counts - np.outer(rows, units) / sum(units)).max() < 3


def test_a_batch_mixes_each_sources_own_stream_on_any_number_of_hosts(tmp_path):
    dataset = register.problem["blend"](tiny(), blend(tmp_path, YAML % 1)).prepare()
    whole = dataset.train_batch(range(64), 16, 5)
    shares = whole["sources"].reshape(8, 8, 2).sum(1)
    assert shares.tolist() == [[6, 2]] * 4 + [[4, 4]] * 4
    for index, name in enumerate(TEXTS):
        alone = register.problem["text_file"](tiny(), tmp_path / name).prepare()
        own = whole["tokens"][whole["sources"][:, index] > 0]
        np.testing.assert_array_equal(own, alone.train_batch(range(len(own)), 16, 5)["tokens"])
    hosts = [dataset.train_batch(range(row, row + 2), 16, 5) for row in range(0, 64, 2)]
    np.testing.assert_equal({k: np.concatenate([h[k] for h in hosts]) for k in whole}, whole)


def test_each_source_has_its_own_figures_and_only_future_weights_may_change(tmp_path):
    config = tiny({"train.steps": 8, "train.accumulate": 2, "model.layers": "moe"})
    config = config.override({"train.eval_batches": 1, "train.seq_len": 8})

    def train(weight, steps):
        data = blend(tmp_path, YAML % weight)
        return moe.train(
            config, tmp_path / "run", problem="blend", data=data, steps=steps, mesh="data=1"
        )

    train(1, 5)
    with pytest.raises(UserError, match="started with other data"):
        train("{0: 1, 4: 2}", 8)
    run = train("{0: 1, 5: 0}", 8)
    assert not hasattr(run.model, "target_space")
    rows = curve(run.directory)
    assert [row["train/others/share"] for row in rows] == [0.25] * 4 + [0.5] + [0] * 3
    assert rows[-1]["train/others/epochs"] == 12 / 46 and "train/others/loss" not in rows[-1]
    for key in ("loss", "decoder/moe_0/experts/load"):
        parts = [np.array(rows[4][f"train/{name}/{key}"]) for name in ("letters", "others")]
        np.testing.assert_allclose(np.mean(parts, 0), rows[4][f"train/{key}"], rtol=0.02)
        assert not np.allclose(*parts)
    assert rows[-1]["eval/letters/loss"] != rows[-1]["eval/others/loss"]
    assert rows[-1]["eval/letters/tokens"] == 32  # Of 81, and each is a byte.
    assert rows[-1]["eval/letters/bits_per_byte"] * np.log(2) == pytest.approx(
        rows[-1]["eval/letters/loss"]
    )
    page = moe.report(run).read_text("utf-8")
    assert "Experts by domain" in page and "<tr><td>others</td>" in page


@pytest.mark.parametrize(
    ("yaml", "message"),
    [
        (YAML % -1, "others.weight.0: Input should be greater than or equal to 0"),
        (YAML % "{soon: 1}", "line 3: others.weight: soon is no step"),
        (YAML % "0,9", 'blend.yaml, line 3: "9" has no value'),
        (YAML % "{0: 0,9}", 'line 3: "9" has no value'),
        (YAML % "{0: 1, 8,000: 2}", 'line 3: "8" has no value'),
        (YAML % "{0: 1, 8.000: 2}", "8.000 is no step"),
        (YAML % "{0: 1, 8: 2, 08: 3}", "step 8 is given twice"),
        (YAML % "{}", "weight of others is empty"),
        *((YAML % blank, "line 3: others.weight.*valid number") for blank in ("", "~", "null")),
        *((BLOCK % bad, "line 4: a.weight.*valid number") for bad in ("", "0,9", "90%")),
        (BLOCK % "1\n  wieght:", "line 5: a.wieght"),
        ("a: {problem: text_file, data: a.txt, weight:0.9}", '"weight:0.9" has no value'),
        ("a: {problem: text_file, data: a.txt,x.txt}", '"x.txt" has no value'),
        (YAML % 1 + "b: {problem: txt_file}", "line 4: txt_file is not a registered problem"),
        ("# nothing yet", "names no parts"),
        ("a: {problem: text_file, data: a.txt, weight: {5: 1}}", "after 0 steps, every weight"),
        (YAML % 1 + "copies: {problem: copy}", "Use --problem mixture"),
    ],
)
def test_a_bad_blend_is_refused(tmp_path, yaml, message):
    with pytest.raises(UserError, match=message):
        register.problem["blend"](tiny(), blend(tmp_path, yaml)).prepare()
