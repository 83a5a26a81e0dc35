import csv
import json
import re
import shutil

import matplotlib.image
import numpy as np
import pytest
import scipy.stats

import moe_transformer as moe
from moe_transformer.core.parameters import arrays
from moe_transformer.experiments.comparisons import plots, tables
from moe_transformer.experiments.comparisons.intervals import margin
from moe_transformer.models import abstract_model, model_size
from moe_transformer.runs.task_scores import add_task_scores


@pytest.fixture
def run(trained, tmp_path):
    """Makes up a run whose loss falls by 1 every 20 steps, to `final` at step 60."""

    def make(name, seed, final, settings=(), flops=1, pace=1, **fields):
        folder = tmp_path / f"{name}{seed}"
        shutil.copytree(trained.directory / "tokenizer", folder / "tokenizer")
        record = json.loads((trained.directory / "config.json").read_text()) | fields
        config = trained.config.override({"train.seed": seed, **dict(settings)}).to_dict()
        (folder / "config.json").write_text(json.dumps(record | {"config": config}))
        with (folder / "metrics.jsonl").open("w") as file:
            for step in (20, 40, 60):
                row = {"step": step, "tokens": step, "flops": flops * step, "seconds": pace * step}
                scores = ("eval/loss", "eval/bits_per_byte", "eval/accuracy")
                print(json.dumps(row | dict.fromkeys(scores, final + 3 - step / 20)), file=file)
        return folder

    return make


def test_intervals_match_scipy():
    a, b = np.random.default_rng(0).normal(size=3), np.random.default_rng(1).normal(0, 3, 5)
    one, two = scipy.stats.ttest_1samp(a, 0), scipy.stats.ttest_ind(a, b, equal_var=False)
    for ours, test in ((margin(a), one), (margin(a, b), two)):
        assert ours == pytest.approx(np.ptp(test.confidence_interval()) / 2)
    assert margin([1.0], b) is None and margin([1, 1], [2, 2]) == 0


def test_a_gain_that_came_from_compute_is_shown_as_such(run, tmp_path):
    for seed, noise in enumerate((-0.01, 0, 0.01)):
        run("dense", seed, 3 + noise, {"moe.dense_twin": True, "train.log_every": 1 + seed})
        run("costly", seed, 2.5 + noise, {"moe.k": 4}, flops=2, pace=1.2)
        run("lucky", seed, 2.99 + 3 * noise, {"switch.jitter": 0.5})
    result = moe.compare([tmp_path])
    costly, lucky, dense = result.groups
    assert costly.settings == {"moe.dense_twin": False, "moe.k": 4}
    assert result.budgets == {"tokens": 60, "flops": 60, "seconds": 60}
    found = {
        axis: (round(e.mean, 9), e.verdict, e.is_midway) for axis, e in costly.at_equal.items()
    }
    assert found == {
        "tokens": (2.5, "better", False),
        "flops": (4, "worse", True),
        "seconds": (3, "within noise", True),
    }
    assert lucky.at_equal["tokens"].verdict == "within noise"
    assert dense.at_equal["tokens"].verdict == "baseline"
    other = moe.compare([tmp_path], metric="eval/accuracy", baseline=tmp_path / "costly1")
    assert other.groups[0].at_equal["tokens"].verdict == "better"
    assert "row 1 is within noise of row 2." in other.notes[0]


def test_a_repeated_seed_is_no_evidence(run, tmp_path):
    folders = [run("a", 0, 1), run("copy", 0, 1), run("b", 0, 2, {"moe.k": 1}), tmp_path / "a0"]
    result = moe.compare(folders)
    assert [len(group.runs) for group in result.groups] == [1, 1]
    assert result.groups[1].at_equal["tokens"].verdict == "untested"
    assert "repeats" in result.notes[-1]


def test_runs_that_started_from_other_weights_are_no_seeds_of_each_other(run):
    folders = run("a", 0, 1), run("b", 1, 1, origin={"upcycled": {"source": "dense"}})
    assert len(moe.compare(folders).groups) == 2


def test_losses_on_other_tokens_or_data_are_not_ranked(run):
    first, other = run("a", 0, 1), run("b", 0, 2, {"data.vocab_size": 300})
    (other / "tokenizer/tokenizer.json").write_text('{"name": "sentencepiece", "sha256": "0"}')
    with pytest.raises(moe.UserError, match=r"different tokenizers.*bits_per_byte"):
        moe.compare([first, other])
    assert len(moe.compare([first, other], metric="eval/bits_per_byte").groups) == 2
    elsewhere = run("c", 0, 2, fingerprint={"train": "x", "validation": "y"})
    with pytest.raises(moe.UserError, match="different validation data"):
        moe.compare([first, elsewhere], metric="eval/bits_per_byte")
    with pytest.raises(moe.UserError, match="Did you mean eval/loss"):
        moe.compare([first], metric="eval/los")


def test_a_users_text_stays_text_in_tables_and_plots(run, tmp_path):
    name = "<b>|$x^$\x1b[2J\n"
    result = moe.compare([run("a", 0, 1), run("b", 0, 2, problem=name)])
    assert "\x1b" not in tables.as_text(result)
    rows = tables.as_markdown(result).split("\n\n")[0].splitlines()
    assert len(rows) == 4 and len({len(re.findall(r"(?<!\\)\|", row)) for row in rows}) == 1
    assert r"\<b\>" in rows[-1]
    plots.plot(result, tmp_path / "new/plot.png")
    assert (tmp_path / "new/plot.png").read_bytes().startswith(b"\x89PNG")


def test_long_labels_are_not_cut_off_at_the_edge_of_a_plot(run, tmp_path):
    runs = [run(name, 0, 1, problem=name * 70) for name in "MWO"]
    plots.plot(moe.compare(runs), tmp_path / "plot.png")
    assert (matplotlib.image.imread(tmp_path / "plot.png")[:, [0, -1]] == 1).all()


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"moe.router": "switch"},
        {"moe": {"shared_size": 256, "granularity": 4, "gated": False}},
        {"moe.hidden_sizes": "128,512"},
        {"model.layers": "global,moe[k=4],mod(moe)"},
    ],
)
def test_the_dense_twin_has_the_same_flops_and_no_experts(settings):
    config = moe.hparams("attention_lm_moe_laptop").override(settings)
    sparse, dense = (abstract_model(config.override({"moe.dense_twin": t}), 256) for t in (0, 1))
    flops = [model_size(model, 128)["flops_per_token"] for model in (sparse, dense)]
    assert flops[0] == pytest.approx(flops[1], rel=0.015)
    assert max(array.ndim for array in arrays(dense).values()) == 2


def test_a_run_that_was_cut_short_sets_no_budget_and_displaces_no_rerun(run, tmp_path):
    short, again, other = run("a", 0, 1), run("b", 0, 1), run("c", 0, 2, {"moe.k": 1})
    (path := short / "metrics.jsonl").write_text(path.read_text().splitlines(keepends=True)[0])
    for folders in ([tmp_path], [short, again, other]):
        result = moe.compare(folders, maximize=True)
        assert [group.runs for group in result.groups] == [[str(other)], [str(again)]]
        assert result.budgets["tokens"] == 60 and str(short) in result.notes[-1]


def test_seeds_are_paired_and_csv_keeps_text_as_text(run, tmp_path):
    base, other = [3.0, 3.3, 2.7], [2.9, 3.21, 2.59]
    for seed in range(3):
        run("base", seed, base[seed], {"moe.dense_twin": True})
        run("other", seed, other[seed], problem="=1+1")
    result = moe.compare([tmp_path])
    own, interval = result.groups[0].final, scipy.stats.ttest_rel(other, base).confidence_interval()
    assert own.difference_margin == pytest.approx(np.ptp(interval) / 2) and own.verdict == "better"
    first, _ = csv.DictReader(tables.as_csv(result).splitlines())
    assert first["run.problem"] == "'=1+1"
    assert float(first["final_difference"]) == pytest.approx(-0.1)


def as_sweep(folder, runs, definition, steps=None):
    """Writes the ledger of a sweep whose trials are these runs."""
    trials = []
    for number, path in enumerate(runs):
        values = {"variant": path.name[:-1], "train.seed": int(path.name[-1])}
        found = {"train.steps": steps[number]} if steps else {}
        trials.append({"name": path.name, "values": values, "state": "finished", "found": found})
    fields = {"method": "grid", "parameters": {"train.seed": {"values": [0, 1]}}} | definition
    (folder / "sweep.json").write_text(json.dumps({"definition": fields, "trials": trials}))


@pytest.mark.parametrize(
    ("name", "higher_is_better"), [("ifeval/prompt_level_strict_acc", True), ("t/accuracy", False)]
)
def test_a_tasks_score_is_ranked_as_the_harness_says(run, name, higher_is_better):
    low, high, key = run("a", 0, 1), run("b", 0, 1, {"moe.k": 1}), f"eval/{name}"
    for folder, score in ((low, 0.2), (high, 0.6)):  # As release 2 stored them.
        (folder / "evaluations").mkdir()
        row = {"step": 60, "options": {}, key: score}
        (folder / "evaluations/tasks.jsonl").write_text(json.dumps(row) + "\n")

    def best(**direction):
        return moe.compare([low, high], metric=name, **direction).groups[0].final.mean

    with pytest.raises(moe.UserError, match="Give --maximize or --minimize"):
        best()
    assert (best(maximize=True), best(minimize=True)) == (0.6, 0.2)
    add_task_scores(low, 60, {}, {key: 0.2}, {key: higher_is_better})
    assert best() == (0.6 if higher_is_better else 0.2)
    add_task_scores(high, 60, {}, {key: 0.6}, {key: not higher_is_better})
    with pytest.raises(moe.UserError, match="disagree"):
        best()


def test_a_layers_own_statistic_has_no_direction_until_a_sweep_gives_one(run, tmp_path):
    runs, name = [run("a", 0, 1), run("b", 0, 2, {"moe.k": 1})], "train/decoder/x_0/accepted"
    for path in (folder / "metrics.jsonl" for folder in runs):
        path.write_text(path.read_text().replace("eval/accuracy", name))
    with pytest.raises(moe.UserError, match="Give --maximize or --minimize"):
        moe.compare(runs, metric=name)
    for goal, best in (("maximize", 2), ("minimize", 1)):
        as_sweep(tmp_path, runs, {"metric": {"name": name, "goal": goal}})
        assert moe.compare([tmp_path], metric=name).groups[0].final.mean == best
    with pytest.raises(moe.UserError, match="the law is of a loss"):
        as_sweep(tmp_path, runs, {"metric": {"name": name, "goal": "maximize"}})
        moe.scaling(runs, metric=name)


@pytest.mark.parametrize(("axis", "cost"), [("flops", "flops"), ("seconds", "pace")])
def test_a_sweep_is_ranked_and_judged_at_the_budget_that_it_made_equal(run, tmp_path, axis, cost):
    """`costly` leads at equal tokens. The routing of each seed bought it other steps."""
    runs = []
    for seed, noise in enumerate((-0.1, 0.1)):
        runs.append(
            run("costly", seed, 2.5 + noise, {"moe.k": 4, "train.steps": 59 + seed}, **{cost: 2})
        )
        runs.append(run("cheap", seed, 3 + noise))
        runs.append(run("close", seed, 3.01 - noise, {"moe.k": 1}))
    as_sweep(tmp_path, runs, {"equal": axis}, steps=[59, 60, 60, 60, 60, 60])
    for folders in ([tmp_path], runs):
        result = moe.compare(folders)
        assert [group.settings["moe.k"] for group in result.groups] == [2, 1, 4]
        assert result.groups[0].at_equal[axis].verdict == "baseline"
        assert result.notes[0].lower() == f"at equal {axis}, row 1 is within noise of row 2."
    assert moe.compare([tmp_path], equal="tokens").groups[0].settings["moe.k"] == 4
