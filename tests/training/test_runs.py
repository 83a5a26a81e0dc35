"""What can be made from a run: forks, warm starts, averages, ensembles and evaluations."""

import gzip
import json
import shutil

import numpy as np
import pytest

import moe_transformer as moe
from moe_transformer.cli import main
from moe_transformer.core.parameters import arrays
from moe_transformer.evaluation import watching
from moe_transformer.runs.checkpoints import saved_steps
from moe_transformer.runs.record import read_record
from moe_transformer.training import loop, warm_start
from moe_transformer.training.logging import announcement
from tests.tiny import curve, tiny


def train(run_dir, corpus, settings, **options):
    options |= {"problem": "text_file", "data": corpus, "mesh": "data=1"}
    return moe.train(tiny(settings), run_dir, **options)


def weights(run_dir, **options):
    return arrays(moe.load(run_dir, mesh="data=1", **options).model)


@pytest.fixture
def cli(capsys):
    def run(*arguments, code=0):
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        assert stop.value.code == code, err
        return err if code else out

    return run


def test_a_fork_goes_on_as_its_source_did_until_a_setting_differs(trained, tmp_path, cli):
    same, cooled = tmp_path / "same", tmp_path / "cooled"
    cli("fork", "--run-dir", trained.directory, "--step=40", "--out", same)
    assert curve(same) == curve(trained.directory)[:40]
    cli("train", "--run-dir", same, "--mesh=data=1", "--profile")
    assert curve(same) == curve(trained.directory)
    (trace,) = (same / "profile").rglob("*.trace.json.gz")
    assert "_step" in gzip.decompress(trace.read_bytes()).decode()

    changes = {"train.steps": 44, "model.dropout": 0, "train.ema_decay": 0.5}
    moe.fork(trained.directory, cooled, step=40, settings=changes)
    cli("train", "--run-dir", cooled, "--mesh=data=1")
    rows = curve(cooled)
    assert rows[:40] == curve(same)[:40] and rows[-1]["step"] == 44
    assert rows[40]["train/learning_rate"] < curve(same)[40]["train/learning_rate"]
    assert json.loads((cooled / "config.json").read_text())["history"][-1]["step"] == 40
    # The average is what training evaluated, and what loading gives unless told otherwise.
    averaged, latest = (
        moe.evaluate(moe.load(cooled, settings=s, mesh="data=1"))["loss"]
        for s in ({}, {"train.ema_decay": 0})
    )
    assert rows[-1]["eval/loss"] == pytest.approx(averaged, abs=1e-6) != latest


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("train.batch_size=4", "train.batch_size must stay 8"),
        ("moe.num_experts=8", "does not fit these settings"),
        ("model.parametrization=unit", "must stay standard"),
        ("moe.diet=true", "does not fit these settings"),
    ],
)
def test_a_fork_that_cannot_go_on_is_refused(trained, tmp_path, cli, setting, message):
    arguments = "--run-dir", trained.directory, "--out", tmp_path / "out", "--set", setting
    assert message in cli("fork", *arguments, code=2)
    assert not list(tmp_path.iterdir())


def test_a_warm_start_loads_renames_and_reports(trained, corpus, tmp_path, monkeypatch):
    notes = []
    for level in ("info", "warning"):
        monkeypatch.setattr(warm_start._log, level, notes.append)
    rules = {
        "warm_start": {".": f"{trained.directory}@40", "w_v": "none"},
        r"rename.global_\d": "global_0",
    }
    settings = {"model.layers": "global,global,moe", "moe.hidden_sizes": 8, "rules": rules}
    settings |= {"train.learning_rate": 0, "model.parametrization": "unit"}
    run = train(tmp_path / "run", corpus, settings, steps=1)
    source, second = weights(trained.directory, step=40), run.model.decoder.global_1
    np.testing.assert_allclose(second.w_k[...], source["decoder/global_0/w_k"], rtol=1e-6)
    assert not np.allclose(second.w_v[...], source["decoder/global_0/w_v"], atol=0.1)
    loaded, refused, unused, fresh = notes
    assert "decoder/global_1/w_k (from decoder/global_0/w_k)" in loaded
    assert "decoder/moe_0/w_in (it is (4, 16, 8), and there (4, 16, 16))" in refused
    assert "global_0/w_v" in unused and "global_1/w_v" in fresh and "w_k" not in fresh
    with pytest.raises(moe.UserError, match=r"another tokenizer\. Set data\.tokenizer=bytes"):
        train(tmp_path / "other", corpus, settings | {"data.tokenizer": "sentencepiece"})


def test_an_average_of_checkpoints_is_a_run(trained, tmp_path, cli):
    cli("average", "--run-dir", trained.directory, "--last=2", "--out", tmp_path / "mean")
    a, b = (weights(trained.directory, step=step) for step in (40, 60))
    for path, found in weights(tmp_path / "mean").items():
        np.testing.assert_allclose(found, (a[path] + b[path]) / 2, rtol=1e-6)
    next(moe.watch(tmp_path / "mean", mesh="data=1"))
    (folder,) = (tmp_path / "mean/evaluations").iterdir()
    assert [row["step"] for row in moe.runs.read_metrics(folder)] == [0]
    with pytest.raises(moe.UserError, match="no checkpoint of step 30"):
        moe.average(trained.directory, tmp_path / "other", steps=[20, 30])


def test_an_ensemble_takes_the_mean_probability(trained, corpus, tmp_path, cli):
    settings = {"model.layers": "lstm", "model.hidden_size": 8}
    runs = [trained, train(tmp_path, corpus, settings, steps=20)]
    both, pairs = moe.ensemble(runs), [("the c", letter) for letter in "aet"]
    a, b, mean = (np.exp([s.log_prob for s in moe.score(run, pairs)]) for run in (*runs, both))
    np.testing.assert_allclose(mean, (a + b) / 2, rtol=1e-4)

    options = "--prompt=the", "--temperature=0", "--max-new-tokens=4", "--json", "--mesh=data=1"
    found = cli("decode", "--run-dir", trained.directory, "--ensemble", tmp_path, *options)
    text = json.loads(found)["text"]
    letters = sorted(set(corpus.read_text("utf-8")) - {"é"})
    for i, letter in enumerate(text):
        scores = moe.score(both, [("the" + text[:i], c) for c in letters], batch_size=len(letters))
        assert letters[np.argmax([s.log_prob for s in scores])] == letter
    assert len(text) == 4
    with pytest.raises(moe.UserError, match=r"differ in train\.seq_len"):
        moe.ensemble([trained, moe.load(tmp_path, settings={"train.seq_len": 8}, mesh="data=1")])


def test_the_best_checkpoint_stays_and_patience_runs_out_across_a_restart(
    corpus, tmp_path, monkeypatch
):
    losses = {2: 3.0, 4: 2.0, 6: 2.5, 8: 2.0, 10: 2.1, 12: 1.0, 14: 5.0, 16: 5.0}
    monkeypatch.setattr(loop, "validate", lambda run, *_: {"loss": losses[run.step]})
    own = {"eval_every": 2, "keep_best": True, "patience": 3, "keep_checkpoints": 1}
    settings = {"train": own | {"checkpoint_every": 3}}
    losses[5] = 9.0  # A stop evaluates too.
    train(tmp_path, corpus, settings, steps=5)
    for _ in range(2):
        assert train(tmp_path, corpus, settings).step == 10
        assert saved_steps(tmp_path) == [4, 10]
    assert moe.load(tmp_path, step="best", mesh="data=1").step == 4
    moe.fork(tmp_path, fork := tmp_path / "fork")  # It is judged from its own first step.
    assert moe.load(fork, step="best", mesh="data=1").step == 10
    train(tmp_path, corpus, settings | {"train.patience": 4, "rules.l2.w_q": 0}, steps=16)
    assert saved_steps(tmp_path) == [12, 16]
    record = read_record(tmp_path)
    assert record.config_at(9) == tiny(settings) != record.config_at(10)


def test_bad_batches_are_skipped_until_too_many_come_in_a_row(corpus, tmp_path, monkeypatch):
    good = loop._Loop.batch

    def batch(self, done):
        found = good(self, done)
        return found | {"weights": found["weights"] * (np.nan if done in (2, 5, 6, 7) else 1)}

    monkeypatch.setattr(loop._Loop, "batch", batch)
    with pytest.raises(moe.TrainingError, match=r"3 steps in a row .* at step 8.* step 6 is kept"):
        train(tmp_path, corpus, {"train.max_bad_steps": 3, "train.checkpoint_every": 3})
    rows = curve(tmp_path)
    assert [row["train/skipped_steps"] for row in rows] == [0, 0, 1, 1, 1, 2, 3]
    assert [row["step"] for row in rows if row["train/loss"] is None] == [3, 6, 7]
    norms = [row["train/decoder/moe_0/weight_norm"] for row in rows]
    assert norms[0] != norms[1] == norms[2] != norms[3]


def test_a_watcher_scores_each_checkpoint_once_across_restarts(trained, tmp_path, monkeypatch, cli):
    run = shutil.copytree(trained.directory, tmp_path / "run")
    (run / "checkpoints/60").rename(tmp_path / "later")
    first = moe.watch(run, mesh="data=1")
    assert next(first)["step"] == 20
    assert "another process" in cli("eval", "--run-dir", run, "--watch", code=2)
    first.close()

    monkeypatch.setattr(
        watching, "sleep", lambda _: (tmp_path / "later").rename(run / "checkpoints/60")
    )
    arguments = "eval", "--run-dir", run, "--watch", "--json", "--mesh=data=1"
    rows = [json.loads(line) for line in cli(*arguments).splitlines()]
    assert [row["step"] for row in rows] == [40, 60]
    assert rows[-1]["loss"] == pytest.approx(curve(run)[-1]["eval/loss"])
    assert cli(*arguments) == ""
    (folder,) = (run / "evaluations").iterdir()
    assert [row["step"] for row in moe.runs.read_metrics(folder)] == [20, 40, 60]


def test_a_warm_start_to_k_1_warns_that_its_routers_get_no_gradient(tmp_path, corpus, monkeypatch):
    warnings, options = [], {"problem": "text_file", "data": corpus, "steps": 1, "mesh": "data=1"}
    monkeypatch.setattr(announcement._log, "warning", lambda text, *_: warnings.append(text))
    config = tiny({"model.layers": "moe", "moe.router": "top_k"})
    moe.train(config, tmp_path / "two", **options)
    moe.train(config.override({"moe.k": 1}), tmp_path / "fresh", **options)
    assert not warnings
    warm = {"moe.k": 1, "rules.warm_start..": str(tmp_path / "two")}
    moe.train(config.override(warm), tmp_path / "warm", **options)
    assert "only the balance losses train decoder/moe_0/router" in warnings[0]
