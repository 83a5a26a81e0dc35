"""Ladders: their sweeps, their multipliers, and the forms that a paper takes."""

import csv
import json
import logging
import math
import types
from pathlib import Path

import numpy as np
import pytest

import moe_transformer as moe
from moe_transformer.experiments.comparisons import multipliers, plots, tables
from moe_transformer.experiments.comparisons.ladder import relabelled
from moe_transformer.experiments.comparisons.multipliers import Results
from moe_transformer.experiments.sweeps import pilots, worker
from moe_transformer.runs.record import read_record
from tests.tiny import TINY


def law(flops):
    return 1.2 + 2.5 * (flops / 1e12) ** -0.17


def planted(rng, gain, trend, seeds=3, rungs=4):
    """A seed moves both candidates, and each run has noise of its own."""
    flops = 1e12 * 6.0 ** np.arange(rungs)
    gains, shared = gain * trend ** np.log10(flops / flops[0]), rng.normal(0, 0.01, (rungs, seeds))
    costs = flops[:, None].repeat(seeds, 1)
    own, base = (
        Results(law(flops * g)[:, None] + shared + rng.normal(0, 0.006, shared.shape), costs)
        for g in (gains, 1)
    )
    return own, base, gains


@pytest.mark.parametrize(
    ("gain", "trend", "rungs"), [(1, 1, 4), (1.5, 1.3, 4), (3, 0.8, 4), (2, 1, 3)]
)
def test_the_intervals_cover_a_planted_multiplier_and_trend(gain, trend, rungs):
    rng, covered = np.random.default_rng(0), []
    for _ in range(200):
        own, base, gains = planted(rng, gain, trend, rungs=rungs)
        found = [*multipliers.multipliers(own, base), multipliers.trend(own, base)]
        covered.append(
            [f.low < truth < f.high for f, truth in zip(found, [*gains, trend], strict=True)]
        )
    assert 0.93 < np.mean(covered) < 0.97 and np.mean(covered, 0).min() > 0.9


@pytest.mark.parametrize(
    ("trend", "seeds", "verdict"),
    [(1.3, 5, "grows"), (0.8, 5, "shrinks"), (1, 5, "holds"), (1.3, 1, "cannot tell")],
)
def test_a_trend_gets_its_verdict(trend, seeds, verdict):
    own, base, _ = planted(np.random.default_rng(0), 2, trend, seeds)
    assert multipliers.verdict(multipliers.trend(own, base)) == verdict
    assert multipliers.verdict(multipliers.Factor(1, 0.5, 2)) == "cannot tell"


def test_two_rungs_give_no_trend():
    own, base, _ = planted(np.random.default_rng(0), 2, 1, rungs=2)
    assert multipliers.trend(own, base) is None


@pytest.fixture
def climb(tmp_path, trained, corpus, monkeypatch):
    """Stands in for training. The MoE is worth twice its FLOPs, and takes half as long again."""
    started = []

    def train(config, folder, **_):
        started.append(folder.name)
        own, width = config.train, config.model.hidden_size
        (folder / "tokenizer").mkdir(parents=True, exist_ok=True)
        for file in (trained.directory / "tokenizer").iterdir():
            (folder / "tokenizer" / file.name).write_bytes(file.read_bytes())
        record = read_record(trained.directory)
        fields = {"config": config.to_dict(), "size": {"params_active": width**2}}
        fields["fingerprint"] = record.fingerprint | {"test": "t"}
        record.model_copy(update=fields).write(folder)
        is_dense, each = config.moe.dense_twin, 1e6 * width**2 * own.batch_size
        mistuning = 0.01 * math.log(own.learning_rate / (0.04 if is_dense else 0.01)) ** 2
        loss = law(each * own.steps * (1 if is_dense else 2)) + mistuning * (width < 32)
        loss += 1e-4 * own.seed * (1 + is_dense)
        with (folder / "metrics.jsonl").open("w") as file:
            for step in (1, own.steps):
                row = {"step": step, "tokens": step, "flops": each * step, "eval/loss": loss + 1}
                row["seconds"] = row["flops"] / 1e11 * (1 if is_dense else 1.5)
                print(json.dumps(row), file=file)
        return types.SimpleNamespace(loss=loss)

    for module in (worker, pilots):
        monkeypatch.setattr(module, "train", train)
    monkeypatch.setattr(worker, "evaluate", lambda run, split: {"loss": run.loss})
    monkeypatch.setattr(pilots, "is_finished", Path.exists)
    variants = [{"moe.dense_twin": True}, {"moe.router": "top_k"}]
    parameters = {"train.seed": {"values": [0, 1]}, "variant": {"values": variants}}
    settings = {key: value for key, value in TINY.items() if key != "moe.router"}
    options = {"hparams": "attention_lm_moe_debug", "problem": "text_file", "data": corpus}

    def run(rungs, **more):
        definition = {"method": "grid", "parameters": parameters}
        return moe.sweep(
            definition, tmp_path / "out", ladder=rungs, settings=settings, **options | more
        )

    run.started = started
    return run


def test_a_ladder_tunes_low_takes_a_further_rung_and_finds_the_planted_gain(
    climb, tmp_path, caplog
):
    with caplog.at_level(logging.INFO):
        assert len(climb(2, tune_rate=True)) == 8
    assert (
        "rung 1, at scale 1.5: 10 runs of" in caplog.text and "would read its data" in caplog.text
    )
    del climb.started[:]
    trials = climb(3, tune_rate=True)
    assert [n for n in climb.started if "trial" in n] == [trial.name for trial in trials[8:]]
    assert len(climb.started) == 4 + 2  # Each candidate's step is timed, and no rate is tuned.
    rates = [trial.found["train.learning_rate"] for trial in trials[::4] + trials[1::4]]
    assert rates == pytest.approx([0.04, 0.04, 0.04 * 2**0.5, 0.01, 0.01, 0.01 * 2**0.5])
    with pytest.raises(moe.UserError, match="has begun 3 rungs"):
        climb(2, tune_rate=True)

    found = moe.compare_ladder(tmp_path / "out")
    assert (found.split, [rung.scale for rung in found.rungs]) == ("test", [1, 1.5, 2])
    for rung in found.rungs:
        best, dense = rung.entries
        assert (best.candidate, rung.baseline, best.result.verdict) == (2, 1, "better")
        assert best.spent["flops"] == pytest.approx(dense.spent["flops"], rel=0.01)
        assert best.validation == pytest.approx(best.result.mean + 1) and best.result.is_paired
        gains = [best.multipliers[axis].value for axis in ("flops", "seconds")]
        assert gains == pytest.approx([2, 2 / 1.5], rel=0.03)
        assert best.is_extrapolated == (rung is found.rungs[-1])
    assert found.candidates[1].trend.value == pytest.approx(1, abs=0.02)

    nasty = r"_a & $b$ 5% \input{x} ^^M=1"
    named = relabelled(found, {"2": nasty, "metric": "Nats"})
    latex = tables.as_latex(named)
    assert r"\_a \& \$b\$ 5\% \textbackslash{}input\{x\}" in latex and "^^" not in latex
    assert {line.count(" & ") for line in latex.splitlines() if line.endswith(r"\\")} == {9}
    rows = list(csv.DictReader(tables.as_csv(named).splitlines()))
    assert (len(rows), rows[0]["candidate"]) == (6, nasty)
    plots.plot(named, tmp_path / "figure.svg")
    assert "input{x}" in (svg := (tmp_path / "figure.svg").read_text()) and "Nats (test)" in svg
    with pytest.raises(moe.UserError, match="--label 3"):
        relabelled(found, {"3": "none"})


def test_an_unfinished_ladder_leaves_out_what_lacks_a_seed(climb, tmp_path):
    climb(2, trials=7)
    found = moe.compare_ladder(tmp_path / "out")
    assert [len(rung.entries) for rung in found.rungs] == [2, 1]
    assert found.candidates[1].verdict == "cannot tell" and "lacks a seed" in found.notes[0]
    assert "cannot tell" in tables.as_text(found)


def test_rungs_that_never_began_can_be_given_up(climb):
    climb(4, trials=1)
    assert len(climb(2)) == 8


def test_a_test_split_without_labels_or_that_changed_gives_way_to_validation(
    climb, tmp_path, monkeypatch
):
    first, *_ = climb(2)
    record = read_record(folder := tmp_path / "out" / first.name)
    record.model_copy(update={"fingerprint": record.fingerprint | {"test": "u"}}).write(folder)
    assert moe.compare_ladder(tmp_path / "out").split == "validation"

    def refuse(run, split):
        raise moe.UserError("it has no labels.")

    monkeypatch.setattr(worker, "evaluate", refuse)
    assert {trial.state for trial in climb(3)} == {"finished"}
