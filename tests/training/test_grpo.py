import json
import logging
import math

import jax
import numpy as np
import pytest
import wandb

import moe_transformer as moe
from moe_transformer import register
from moe_transformer.core.parameters import arrays
from moe_transformer.runs.checkpoints import saved_steps
from moe_transformer.training.post_training.rollouts import advantages
from moe_transformer.training.stored_state import read_batches
from tests.tiny import curve, tiny
from tests.training.test_tracking import records, values

GRPO = {
    "train.objective": "grpo",
    "train.steps": 12,
    "train.warmup_steps": 0,
    "train.batch_size": 16,
}
GRPO |= {
    "grpo.reward": "letters",
    "grpo.group_size": 4,
    "grpo.max_new_tokens": 6,
    "grpo.updates": 2,
}


@pytest.fixture(autouse=True)
def reward(monkeypatch):
    """Sets the function behind the name `letters`."""

    def use(function):
        monkeypatch.setitem(register.reward.built_ins, "letters", function)

    def letters(config, completion, row):
        return completion.count(row["letter"])

    letters.__module__ = "moe_transformer"
    use(letters)
    return lambda f: (setattr(f, "__module__", "moe_transformer"), use(f))


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    prompts = [
        "the",
        "a dog",
        "cat",
        "the mat",
        "née",
        "on",
        "and",
        "ran",
        "sat on a",
        "far too long for it",
    ]
    rows = (json.dumps({"prompt": prompt, "letter": "t"}) for prompt in prompts * 3)
    (path := tmp_path_factory.mktemp("prompts") / "rows.jsonl").write_text("\n".join(rows))
    return path


@pytest.fixture
def train(trained, data, tmp_path):
    def run(name, settings=None, source=trained.directory, **options):
        if not (folder := tmp_path / name).exists():
            moe.fork(source, folder, problem="prompts", data=data, settings=GRPO | (settings or {}))
        return moe.train(moe.load(folder).config, folder, **{"mesh": "data=1"} | options)

    return run


def steps(run):
    return [row for row in curve(run.directory) if "train/loss" in row]


def test_it_learns_with_no_compiling_between_steps_and_reports_its_routes(train, caplog):
    compiled = []

    def note(row):
        compiled.append(sum("Compiling" in record.message for record in caplog.records))

    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        rows = steps(
            run := train("run", {"train.steps": 24, "train.checkpoint_every": 99}, stop_when=note)
        )
    assert compiled[2] == compiled[-2] and "leave no room" in caplog.text
    rewards = [row["train/reward"] for row in rows]
    assert rewards[::2] == rewards[1::2] and np.mean(rewards[-4:]) > 2 * np.mean(rewards[:4])
    for first, second in zip(rows[:6:2], rows[1::2], strict=False):
        assert first["train/route_changes"] == first["train/clipped"] == 0
        assert second["train/route_changes"] == second["train/decoder/moe_0/route_changes"] > 0
    scores = moe.evaluate(run)
    assert scores["reward"] == -scores["loss"] == curve(run.directory)[-1]["eval/reward"] > 2
    assert "Routing replay" in moe.report(run).read_text()
    apart = steps(train("apart", {"train.steps": 24, "grpo.replay": False}, steps=2))
    assert apart[0]["train/loss"] == pytest.approx(rows[0]["train/loss"], abs=1e-6)
    assert abs(apart[1]["train/loss"] - rows[1]["train/loss"]) > 1e-5


def test_a_run_resumes_inside_a_rollout_and_after_a_reward_fails(train, reward, tmp_path):
    settings = {"train.steps": 8, "train.log_every": 4, "train.checkpoint_every": 3}
    whole, good, calls = train("whole", settings), register.reward["letters"], []

    def fails(bad):
        def fragile(*arguments):
            calls.append(None)
            return bad() if len(calls) > 48 else good(*arguments)

        reward(fragile)

    fails(lambda: 1 / 0)
    with pytest.raises(moe.UserError, match=r'ZeroDivisionError.*row in.*"letter": "t"'):
        train("cut", settings)
    assert saved_steps(tmp_path / "cut")[-1] == 6
    fails(lambda: math.nan)
    with pytest.raises(moe.UserError, match="gave nan, not a finite number"):
        train("cut")
    reward(good)
    moe.fork(whole.directory, tmp_path / "inside", step=3)
    assert (
        curve(train("cut").directory) == curve(train("inside").directory) == curve(whole.directory)
    )


def test_a_fork_that_rewrites_its_checkpoint_keeps_the_rollout(train, tmp_path):
    train("lora", {"lora.rank": 2, "attention.qk_clip": 100}, steps=1)
    moe.fork(tmp_path / "lora", tmp_path / "merged", settings={"lora.rank": 0})
    both = [read_batches(tmp_path / name, 1)["source"] for name in ("lora", "merged")]
    jax.tree.map(np.testing.assert_array_equal, *both)


def test_equal_rewards_are_counted_and_move_nothing(train, reward, trained):
    reward(lambda *_: 0.1)
    run = train("run", {"train.weight_decay": 0}, steps=2)
    assert [row["train/equal_groups"] for row in steps(run)] == [4, 4]
    jax.tree.map(np.testing.assert_array_equal, arrays(run.model), arrays(trained.model))
    found = advantages(np.array([[0.1, 0.1, 0.1], [0, 0, 3]]))
    np.testing.assert_allclose(found, [[0, 0, 0], np.array([-1, -1, 2]) / 3**0.5], rtol=1e-4)


def test_accumulation_changes_nothing_where_some_groups_are_equal(train, reward):
    reward(lambda _, completion, row: completion.count("t") * (len(row["prompt"]) > 3))
    plain = {
        "train.optimizer": "sgd",
        "train.learning_rate": 0.5,
        "moe.losses": {"importance": 0, "load": 0},
    }
    whole, parts = (
        steps(train(f"{n}", plain | {"train.accumulate": n}, steps=2))[1] for n in (1, 4)
    )
    assert 0 < whole["train/equal_groups"] < 4 and whole["train/route_changes"] > 0
    assert parts["train/loss"] == pytest.approx(whole["train/loss"], abs=1e-5)
    assert parts["train/route_changes"] == pytest.approx(whole["train/route_changes"], rel=0.2)


def test_a_mesh_takes_the_same_steps(train):
    settings = {"train.optimizer": "sgd", "grpo.kl_weight": 0.1, "train.accumulate": 2}
    alone, spread = (
        steps(train(mesh, settings, mesh=mesh, steps=3)) for mesh in ("data=1", "data=2,expert=2")
    )
    for key in ("train/loss", "train/reward", "train/kl"):
        np.testing.assert_allclose(
            *([row[key] for row in rows] for rows in (alone, spread)), atol=1e-5
        )
    assert alone[0]["train/kl"] < 1e-9 < alone[2]["train/kl"]


def test_lora_on_a_quantised_base_logs_its_rollouts_to_wandb(train, corpus, tmp_path):
    config = tiny(
        {"model.hidden_size": 32, "moe.hidden_sizes": 32, "train.steps": 15, "model.layers": "moe"}
    )
    moe.train(config, tmp_path / "base", problem="text_file", data=corpus, mesh="data=1")
    moe.quantize(tmp_path / "base", small := tmp_path / "small", bits=8)
    run = train(
        "run", {"lora.rank": 2, "grpo.kl_weight": 0.1}, source=small, steps=3, wandb="offline"
    )
    wandb.teardown()
    assert steps(run)[0]["train/kl"] < 1e-9 < steps(run)[2]["train/kl"]
    found = records(next(run.directory.glob("wandb/offline-*/*.wandb")))
    keys = {key for record in found for key in values(record.history.item)}
    assert {"train/reward", "train/completion_length", "rollouts.nrows"} <= keys


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"grpo.group_size": 5}, "does not divide"),
        ({"train.label_smoothing": 0.1}, "no train.label_smoothing"),
        ({"grpo.reward": "exakt"}, "Did you mean exact"),
        ({"grpo.reward": "exact"}, 'no field "answer"'),
        ({"grpo.max_new_tokens": 16}, "leave no room"),
    ],
)
def test_mistakes(train, settings, message):
    with pytest.raises(moe.UserError, match=message):
        train("run", settings)


@pytest.mark.parametrize(
    ("name", "pattern", "completion", "answer", "wanted"),
    [
        ("exact", None, " 42\n", 42.0, 1),
        ("exact", None, "It is 42", "42", 0),
        ("exact", r"-?\d+", "40 + 2 = 42.", "6 * 7\n#### 42", 1),
        ("exact", r"-?\d+", "2.5", "3.5", 0),
        ("exact", r"-?\d+", "2125", "#### 2,125", 1),
        ("exact", r"-?\d+", "42", "42.0", 1),
        ("exact", None, "7", "007", 0),
        ("exact", None, "1200", "1.2E+03", 1),
        ("exact", None, "Z\u00fcrich", "Zu\u0308rich", 1),
        ("exact", r"-?\d+", "42, or 43", 42, 0),
        ("exact", r"<a>(.*?)</a>", "so <a> Rome </a>", "Rome", 1),
        ("exact", r"<a>(.*?)</a>", "Rome", "Rome", 0),
        ("pattern", r"^\d+$", "42", None, 1),
        ("pattern", r"^\d+$", "42.", None, 0),
    ],
)
def test_the_built_in_rewards(name, pattern, completion, answer, wanted):
    config = tiny({"train.objective": "grpo", "grpo.pattern": pattern})
    assert register.reward[name](config, completion, {"Answer": answer}) == wanted
