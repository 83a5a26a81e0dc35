"""`moe export-hf --adapter`. test_peers.py has peft itself load these."""

import json

import numpy as np
import pytest

import moe_transformer as moe
from moe_transformer.cli import main
from tests.interop import stored
from tests.interop.stored import MODELS

TRAINING = {"lora.rank": 2, "lora.alpha": 6, "train.learning_rate": 0.03, "train.warmup_steps": 0}
TRAINING |= {"train.batch_size": 2, "train.seq_len": 16, "train.eval_batches": 1}


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tuned")
    moe.import_hf(MODELS / "olmoe", folder / "run")
    (folder / "text.txt").write_text(stored.TEXT * 40)
    config = moe.load(folder / "run").config.override(TRAINING)
    data = {"problem": "text_file", "data": folder / "text.txt"}
    moe.train(config, folder / "run", **data, steps=2, mesh="data=1")
    return folder / "run"


def test_the_adapters_are_what_a_merged_export_adds_to_its_base(tuned, tmp_path):
    with pytest.raises(SystemExit, match=r"^0$"):
        main(["export-hf", f"--run-dir={tuned}", f"--out={tmp_path / 'peft'}", "--adapter"])
    moe.export_hf(tuned, tmp_path / "merged")
    halves, merged, base = map(
        stored.tensors, (tmp_path / "peft", tmp_path / "merged", MODELS / "olmoe")
    )
    config = json.loads((tmp_path / "peft/adapter_config.json").read_bytes())
    assert config["base_model_name_or_path"] == str(MODELS / "olmoe")
    assert config["lora_alpha"] / config["r"] == 3

    def added(*names):
        return np.concatenate(
            [
                merged[f"model.layers.1.{n}.weight"] - base[f"model.layers.1.{n}.weight"]
                for n in names
            ]
        )

    def product(module, expert=0, experts=1):
        a, b = (halves[f"base_model.model.model.layers.1.{module}.lora_{n}.weight"] for n in "AB")
        return 3 * b[:, expert::experts] @ np.split(a, experts)[expert]

    pairs = [(product("self_attn.k_proj"), added("self_attn.k_proj"))]
    for e in range(4):
        gate, up, down = (f"mlp.experts.{e}.{name}_proj" for name in ("gate", "up", "down"))
        pairs += [
            (product("mlp.experts.base_layer", e, 4), added(gate, up)),
            (product("mlp.experts", e, 4), added(down)),
        ]
    assert sum(abs(wanted).max() > 1e-3 for _, wanted in pairs) > 4
    for found, wanted in pairs:
        np.testing.assert_allclose(found, wanted, atol=1e-6)


def test_another_base_is_not_named_as_the_published_one(tuned, tmp_path):
    moe.export_hf(tuned, tmp_path, adapter=True, settings={"moe.k": 3})
    assert "base_model_name_or_path" not in (tmp_path / "adapter_config.json").read_text()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"lora.rank": 0}, "has no adapters"),
        ({"rules.freeze.router": False}, "router/w_logits trains too"),
        ({"lora.targets": "embedding"}, "no place in peft"),
    ],
)
def test_what_peft_would_lose_is_refused(tuned, tmp_path, settings, message):
    with pytest.raises(moe.UserError, match=message):
        moe.export_hf(tuned, tmp_path / "out", adapter=True, settings=settings)
    assert not list(tmp_path.iterdir())
