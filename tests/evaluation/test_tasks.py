import importlib.util
import json
import shutil

import numpy as np
import pytest

import moe_transformer as moe
from moe_transformer.runs.task_scores import read_task_scores
from tests.cli.conftest import moe as cli  # noqa: F401
from tests.evaluation.tasks import write_tasks
from tests.interop.conftest import no_network  # noqa: F401


@pytest.fixture
def folder(corpus, tmp_path, monkeypatch):
    pytest.importorskip("lm_eval", reason="scripts/test installs it")
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    return write_tasks(tmp_path / "tasks", corpus.read_text().splitlines()[:8])


def test_scores_are_those_of_score_and_go_to_the_run_and_to_compare(trained, folder, cli, tmp_path):  # noqa: F811
    run_dir = shutil.copytree(trained.directory, tmp_path / "run")
    common = "eval", "--run-dir", run_dir, "--include-path", folder, "--json", "--mesh=data=1"
    code, out, _ = cli(*common, "--tasks=choose,roll,finish", "--set=train.seq_len=128")
    scores = json.loads(out)
    assert code == 0 and "exact_match" in scores["finish"]
    run = moe.load(run_dir, settings={"train.seq_len": 128}, mesh="data=1")
    rows = [*map(json.loads, (folder / "rows.jsonl").read_text().splitlines())]
    pairs = [(row["start"], f" {choice}") for row in rows for choice in row["choices"]]
    best = np.reshape([own.log_prob for own in moe.score(run, pairs)], (-1, 4)).argmax(1)
    assert scores["choose"]["acc"] == np.mean(best == [row["label"] for row in rows])
    nats = -sum(own.log_prob for own in moe.score(run, [("", row["text"]) for row in rows]))
    bits = nats / np.log(2) / sum(len(row["text"].encode()) for row in rows)
    assert scores["roll"]["bits_per_byte"] == pytest.approx(bits)
    (group,) = moe.compare([run_dir], metric="choose/acc").groups
    assert group.curve == [scores["choose"]["acc"]] and group.spent["tokens"][0] > 0
    assert read_task_scores(run_dir)[0]["higher_is_better"] == {
        "eval/choose/acc": True,
        "eval/choose/acc_norm": True,
        "eval/finish/exact_match": True,
        "eval/roll/bits_per_byte": False,
    }

    asked = "--tasks=choose", "--watch", "--limit=2", "--num-fewshot=1", "--chat-template"
    lines = cli(*common, *asked, "--set=train.seq_len=128")[1].splitlines()
    assert [json.loads(line)["step"] for line in lines] == [20, 40, 60]
    assert [row["step"] for row in read_task_scores(run_dir)] == [60, 20, 40, 60]


@pytest.mark.slow
def test_an_unknown_task_is_named(trained, folder):
    with pytest.raises(moe.UserError, match=r"no task chose\. Did you mean choose"):
        moe.evaluate_tasks(trained, "chose", include_path=folder)


def test_a_missing_extra_is_named(trained, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda _: None)
    with pytest.raises(moe.UserError, match=r"the extra \[eval\]"):
        moe.evaluate_tasks(trained, "hellaswag")
