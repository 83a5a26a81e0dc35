import json
import math

import jax
import numpy as np
import pytest

import moe_transformer as moe
from moe_transformer.core.parameters import arrays
from moe_transformer.runs.checkpoints import saved_steps
from moe_transformer.runs.record import read_record
from moe_transformer.training.post_training.reference import read_start
from tests.tiny import curve, tiny

WORDS = ["the", "cat", "sat", "on", "a", "mat", "and", "dog", "ran"]
PAIRS = [(a, " cat" * (1 + len(b) % 2), f" {b}!") for a in WORDS for b in WORDS[3:]]
DPO = {"train.objective": "dpo", "train.seq_len": 32, "train.steps": 6, "train.warmup_steps": 0}
DPO |= {"train.checkpoint_every": 2, "train.keep_checkpoints": 1, "dpo.beta": 0.5}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pairs")
    for split, pairs in (("train", PAIRS[9:]), ("validation", PAIRS[:9])):
        rows = (dict(zip(("prompt", "chosen", "rejected"), pair, strict=True)) for pair in pairs)
        (folder / f"{split}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return folder


@pytest.fixture
def train(trained, data, tmp_path):
    def run(name, settings=None, steps=None, mesh="data=1"):
        if not (folder := tmp_path / name).exists():
            moe.fork(
                trained.directory,
                folder,
                problem="preference",
                data=data,
                settings=DPO | (settings or {}),
            )
        return moe.train(moe.load(folder).config, folder, steps=steps, mesh=mesh)

    return run


def losses(run):
    return [row["train/loss"] for row in curve(run.directory) if "train/loss" in row]


@pytest.mark.parametrize("settings", [{}, {"lora.rank": 2}], ids=["all", "lora"])
def test_it_learns_against_step_0_and_resumes_and_forks_exactly(train, trained, tmp_path, settings):
    whole = train("whole", settings)
    rows = curve(whole.directory)
    assert rows[0]["train/loss"] == pytest.approx(math.log(2), abs=1e-5)
    assert rows[-1]["eval/accuracy"] == 1 and saved_steps(whole.directory) == [0, 6]

    def rewards(side):
        batch = moe.make_batch(trained, [(pair[0], pair[side]) for pair in PAIRS[:9]])
        now, before = (jax.jit(moe.log_probs)(run.model, batch) for run in (whole, trained))
        return 0.5 * np.array(now - before)

    margins = rewards(1) - rewards(2)
    wanted = {"loss": np.log1p(np.exp(-margins)).mean(), "margin": margins.mean(), "pairs": 9}
    scores = moe.evaluate(moe.load(whole.directory, mesh="data=1"))
    for name, value in wanted.items():
        assert scores[name] == pytest.approx(value, abs=1e-4) == rows[-1][f"eval/{name}"]

    moe.fork(train("cut", settings, steps=4).directory, tmp_path / "fork")
    assert losses(train("cut")) == losses(train("fork")) == losses(whole)
    start = read_start(whole.directory, whole.config, whole.model, whole.mesh)
    assert (
        sum(a.size for a in start.values()) <= 1
        if settings
        else start.keys() == arrays(whole.model).keys()
    )


def test_what_is_made_from_a_run_leaves_its_reference_out(train, tmp_path):
    run = train("run", {"train.keep_checkpoints": 2})
    moe.average(run.directory, mean := tmp_path / "mean")
    assert read_record(mean).origin["averaged"]["steps"] == [4, 6]
    assert moe.evaluate(moe.load(mean, mesh="data=1", settings={"dpo.beta": 1}))["margin"] > 1


def test_accumulation_and_a_mesh_weigh_each_pair_the_same(train):
    plain = {"train.optimizer": "sgd", "moe.losses": {"importance": 0, "load": 0}}
    whole = train("whole", plain, steps=3)
    parts = train("parts", plain | {"train.accumulate": 4}, steps=3, mesh="data=2,expert=1")
    np.testing.assert_allclose(losses(parts), losses(whole), atol=1e-5)
    assert losses(whole)[-1] < math.log(2) - 1e-3


def test_a_new_model_is_its_own_reference(data, tmp_path):
    for steps in (3, 4):
        run = moe.train(
            tiny(DPO), tmp_path, problem="preference", data=data, steps=steps, mesh="data=1"
        )
    assert losses(run)[0] == pytest.approx(math.log(2), abs=1e-5) and saved_steps(tmp_path) == [
        0,
        4,
    ]
    assert curve(tmp_path)[-2]["train/margin"] > 0.1


def test_the_objective_and_the_problem_must_agree(data, corpus, tmp_path):
    with pytest.raises(moe.UserError, match=r"Add --set train\.objective=dpo"):
        moe.train(tiny({"train.seq_len": 32}), tmp_path / "a", problem="preference", data=data)
    with pytest.raises(moe.UserError, match="Use --problem preference"):
        moe.train(tiny(DPO), tmp_path / "a", problem="text_file", data=corpus)
    assert not list(tmp_path.iterdir())
