"""`sample`, `make_batch`, `log_probs`, `save`, and stages."""

import re
from pathlib import Path

import jax
import numpy as np
import pytest

import moe_transformer as moe
from moe_transformer.core.parameters import arrays
from moe_transformer.runs import read_metrics
from moe_transformer.runs.checkpoints import saved_steps
from moe_transformer.runs.record import read_record
from tests.cli.conftest import moe as cli  # noqa: F401

token_log_probs = jax.jit(moe.token_log_probs)


def assert_same_weights(a, b):
    jax.tree.map(np.testing.assert_array_equal, arrays(a.model), arrays(b.model))


@pytest.mark.parametrize("count", [1, 3])
def test_samples_are_those_of_generate_with_a_full_passs_probabilities_and_routes(trained, count):
    prompts, options = (
        ["the cat", "a", "née", "dog sat on"],
        {"max_new_tokens": 6, "temperature": 0.7},
    )
    samples = moe.sample(trained, prompts, count=count, batch_size=count * 3, **options)
    assert [s.text for s in samples] == moe.generate(
        trained, np.repeat(prompts, count).tolist(), **options
    )
    batch = moe.make_batch(trained, samples)
    plain = {name: array for name, array in batch.items() if name != "routes"}
    for each in (batch, plain):
        found = token_log_probs(trained.model, each, temperature=0.7)
        np.testing.assert_allclose(found, batch["log_probs"], atol=1e-4)
    ids = [*samples[0].prompt_ids, *samples[0].token_ids[:-1]]
    routed = moe.route(trained, trained.tokenizer.decode(ids))["decoder/moe_0"]
    assert (samples[0].routes["decoder/moe_0"][1:8] == routed.expert_ids[:7]).all()
    batch["routes"] = jax.tree.map(
        lambda ids: np.where(ids < 0, ids, (ids + 1) % 4), batch["routes"]
    )
    assert np.abs(token_log_probs(trained.model, batch, temperature=0.7) - found).max() > 0.01


def test_a_sample_ends_with_its_row_and_a_pair_scores_as_in_score(trained):
    long, none = moe.sample(
        trained, ["the cat sat", moe.Request("a", max_new_tokens=0)], temperature=0
    )
    assert len(long.prompt_ids) + len(long.token_ids) == 17 and not long.has_stopped
    assert (none.text, len(none.token_ids), len(none.log_probs)) == ("", 0, 0)
    batch = moe.make_batch(trained, [("the", " cat"), ("", "a dog")])
    assert batch["weights"].sum(1).tolist() == [5, 6]
    batch["weights"][batch["targets"] == trained.tokenizer.end_id] = 0
    wanted = [score.log_prob for score in moe.score(trained, [("the", " cat"), ("", "a dog")])]
    np.testing.assert_allclose(jax.jit(moe.log_probs)(trained.model, batch), wanted, atol=1e-4)
    for mistake, message in (([("the", [])], "no pair of texts"), ([("a" * 20, "b")], "seq_len")):
        with pytest.raises(moe.UserError, match=message):
            moe.make_batch(trained, mistake)


def test_the_manuals_loop_learns_and_saves(trained, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    moe.save(trained, "runs/base")
    page = (Path(__file__).parents[2] / "docs/post_training.md").read_text("utf-8")
    exec(re.findall(r"```python\n(.*?)```", page, re.S)[-1], scope := {})
    rewards = [float(line.split()[1]) for line in capsys.readouterr().out.splitlines()]
    assert np.mean(rewards[-5:]) > 2 * np.mean(rewards[:2]) > 0
    assert_same_weights(saved := moe.load("runs/mine", mesh="data=1"), scope["run"])
    assert saved.step == 0 and moe.evaluate(saved)["loss"] > moe.evaluate(trained)["loss"]
    with pytest.raises(moe.UserError, match="not empty"):
        moe.save(trained, "runs/mine")


def test_adapters_that_a_loaded_run_gains_can_learn_and_be_saved(trained, tmp_path):
    run = moe.load(trained.directory, settings={"lora.rank": 2}, mesh="data=1")
    adapted = run.model.decoder.moe_0.w_in
    assert np.abs(adapted.lora_a[...]).min() > 0 and moe.runs.run.stored_run(run)
    adapted.lora_b[...] += 0.1
    moe.save(run, tmp_path / "saved")
    assert_same_weights(moe.load(tmp_path / "saved", mesh="data=1"), run)


def test_a_stage_starts_afresh_from_the_weights_and_keeps_its_lineage(cli, trained, tmp_path):  # noqa: F811
    (chats := tmp_path / "chats.jsonl").write_text('{"prompt": "Hi", "completion": "Ho"}\n' * 20)
    first, second, options = (
        tmp_path / "first",
        tmp_path / "second",
        ("--problem", "chat", "--data", chats),
    )
    changes = [
        "train.seq_len=32",
        "train.batch_size=4",
        "train.steps=3",
        "train.optimizer=sgd",
        "train.ema_decay=0.5",
    ]
    sets = [word for change in changes for word in ("--set", change)]
    assert cli("fork", "--run-dir", trained.directory, "--out", first, *options, *sets)[0] == 0
    assert saved_steps(first) == [0] and not list(read_metrics(first))
    assert_same_weights(moe.load(first, mesh="data=1"), trained)
    assert cli("train", "--run-dir", first, "--mesh", "data=1")[0] == 0
    assert [row["step"] for row in read_metrics(first)] == [1, 2, 3]

    moe.fork(first, second, problem="python_stdlib")
    assert_same_weights(moe.load(second, mesh="data=1"), moe.load(first, mesh="data=1"))  # The EMA.
    record = read_record(second)
    lineage = record.origin["staged"]
    assert (record.problem, record.data) == ("python_stdlib", None)
    assert (lineage["source"], lineage["step"], lineage["data"]) == (str(first), 3, str(chats))
    assert (lineage["earlier"]["step"], lineage["earlier"]["problem"]) == (60, "text_file")


def test_a_stage_keeps_what_adapters_compute_at_another_scale(trained, tmp_path):
    run = moe.load(trained.directory, settings={"lora.rank": 2}, mesh="data=1")
    run.model.decoder.moe_0.w_in.lora_b[...] += 0.3
    moe.fork(run, tmp_path / "stage", problem="text_file", settings={"lora.alpha": 16})
    stage, batch = (
        moe.load(tmp_path / "stage", mesh="data=1"),
        moe.make_batch(run, [("the", " cat")]),
    )
    found, wanted, base = (token_log_probs(each.model, batch) for each in (stage, run, trained))
    np.testing.assert_allclose(found, wanted, atol=1e-4)
    assert np.abs(found - base).max() > 0.01


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": "absent.txt"}, "absent.txt"),
        (
            {"problem": "text_file", "settings": {"data.tokenizer": "sentencepiece"}},
            "must stay bytes",
        ),
        ({"problem": "text_file", "settings": {"model.hidden_size": 32}}, "does not fit"),
    ],
)
def test_a_stage_that_cannot_be_leaves_nothing(trained, tmp_path, options, message):
    with pytest.raises(moe.UserError, match=message):
        moe.fork(trained.directory, tmp_path / "stage", **options)
    assert not list(tmp_path.iterdir())
