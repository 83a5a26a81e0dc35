import dataclasses
import json

import numpy as np
import pytest

import moe_transformer as moe
from moe_transformer.decoding.routes import traces
from moe_transformer.evaluation.scores import open_data
from moe_transformer.experiments import report_numbers
from moe_transformer.experiments.expert_usage import expert_usage
from moe_transformer.experiments.reports.routing_analysis import first_batches
from moe_transformer.models import build_model
from tests.experiments import nesting
from tests.interop import stored
from tests.tiny import tiny


def test_a_pruned_run_is_the_masked_one_and_trains(trained, tmp_path):
    found = moe.prune(trained, tmp_path / "out", keep=2)
    (kept,) = found["kept"].values()
    masked = {"moe.masked_experts": sorted({0, 1, 2, 3} - set(kept))}
    pruned = moe.load(tmp_path / "out", mesh="data=1")
    loss = moe.evaluate(moe.load(trained.directory, settings=masked, mesh="data=1"))["loss"]
    assert moe.evaluate(pruned)["loss"] == pytest.approx(loss, abs=1e-5)
    whole, half = found["losses"]
    assert whole["frequency"] == whole["random"] == pytest.approx(moe.evaluate(trained)["loss"])
    assert (half["experts"], half["frequency"]) == (2, pytest.approx(loss, abs=1e-5))
    other = moe.prune(trained, tmp_path / "other", keep=2, by="saliency")
    assert other["losses"][-1]["random"] == half["random"]
    (numbers,) = report_numbers(trained, split="train")["layers"].values()
    assert sorted(np.argsort(numbers["load"])[2:]) == kept
    assert list(json.loads(json.dumps(numbers))["saturation"].items())[-1] == ("60", 1)
    again = moe.train(pruned.config.override({"train.steps": 2}), pruned.directory, mesh="data=1")
    assert again.step == 2
    with pytest.raises(moe.UserError, match="use 2 to 4"):
        moe.prune(trained, tmp_path / "none", keep=1)


@pytest.mark.slow
def test_saliency_drops_an_expert_with_no_output_and_the_rest_export(corpus, tmp_path):
    stored.native_run(source := tmp_path / "run", {"moe.router": "top_k"})
    run = moe.load(source, mesh="data=1")
    w_out = run.model.decoder.moe_0.w_out
    w_out[...] = w_out[...].at[2].set(0)
    found = moe.prune(
        run, tmp_path / "out", keep=3, by="saliency", problem="text_file", data=corpus
    )
    assert found["kept"] == {"decoder/moe_0": [0, 1, 3]}
    moe.export_hf(tmp_path / "out", tmp_path / "exported")
    assert json.loads((tmp_path / "exported/config.json").read_text())["num_local_experts"] == 3


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"moe.router": "sigmoid", "sigmoid.num_groups": 2, "moe.capacity_factor": 0.5},
        {"moe.router": "zero_experts", "moe.granularity": 2},
    ],
)
def test_the_printed_loss_is_that_of_the_written_run(settings, trained, corpus, tmp_path):
    config = trained.config.override(settings | {"train.steps": 3})
    run = moe.train(config, tmp_path / "run", problem="text_file", data=corpus, mesh="data=1")
    losses = moe.prune(run, tmp_path / "out", keep=(keep := run.config.moe.fine_grained()["k"]))
    printed = {row["experts"]: row["frequency"] for row in losses["losses"]}
    written = moe.evaluate(moe.load(tmp_path / "out", mesh="data=1"))["loss"]
    assert printed[keep] == pytest.approx(written, abs=1e-5)
    assert printed[max(printed)] == pytest.approx(moe.evaluate(run)["loss"], abs=1e-5)
    (numbers,) = report_numbers(run, split="train")["layers"].values()
    assert numbers["experts_per_token"] < keep


@pytest.fixture
def batch(trained):
    return first_batches(trained, open_data(trained, "train", None, None), "train")[0]


@pytest.mark.parametrize("kind", [nesting.Renames, nesting.Drops])
def test_a_moe_inside_a_plug_in_has_the_usage_that_it_has_outside(
    trained, batch, kind, monkeypatch
):
    traced = traces(trained, batch, "saliency")
    ids, norms = (traced[f"decoder/moe_0/{name}"] for name in ("expert_ids", "norms"))
    usage = expert_usage(nesting.nested(trained, kind, monkeypatch), [batch])["decoder/nest_0/held"]
    assert usage.choices_E.tolist() == [(ids == expert).sum() for expert in range(4)]
    np.testing.assert_allclose(usage.norms_E, [norms[ids == e].sum() for e in range(4)], 1e-5)


@pytest.mark.parametrize(
    ("kind", "message"), [(nesting.Skips, "no token was seen"), (nesting.Fixes, "sets the number")]
)
def test_experts_that_cannot_be_ranked_or_cut_are_refused(
    trained, tmp_path, monkeypatch, kind, message
):
    with pytest.raises(moe.UserError, match=f"decoder/nest_0/held.*{message}"):
        moe.prune(nesting.nested(trained, kind, monkeypatch), tmp_path / "out", keep=2)
    assert not (tmp_path / "out").exists()


def test_each_repeated_layer_and_each_predictor_has_its_own_usage_in_order(trained, batch):
    settings = {"model.layers": "(moe)*11", "train.objective": "multi_token", "mtp.layers": "moe"}
    config = tiny(settings)
    run = dataclasses.replace(trained, config=config, model=build_model(config, 257))
    usage, traced = expert_usage(run, [batch]), traces(run, batch, "routing")
    *layers, predictor = usage
    assert layers == [f"decoder/moe_{i}" for i in range(11)] and predictor == "mtp_0/inner/moe_0"
    for layer in layers:
        ids = traced[f"{layer}/expert_ids"]
        assert usage[layer].choices_E.tolist() == np.bincount(ids[ids >= 0], minlength=4).tolist()
    assert usage[predictor].choices_E.sum() == 2 * np.count_nonzero(batch["segments"])
