import itertools
import json
import shutil

import numpy as np
import pytest
import scipy.optimize

import moe_transformer as moe

PLANTED = {"floor": 1.7, "alpha": 0.34, "beta": 0.28, "gamma": 0.1}
SIZES, TOKENS = (1e5, 1e6, 1e7, 1e8), (1e7, 1e8, 1e9, 1e10)


def law(params, tokens, experts):
    return 1.7 + 80 / (params**0.34 * experts**0.1) + 120 / tokens**0.28


@pytest.fixture
def ladder(trained, tmp_path):
    def make(rungs, noise=1e-3):
        rng = np.random.default_rng(0)
        record = json.loads((trained.directory / "config.json").read_text())
        for i, (params, tokens, experts) in enumerate(rungs):
            shutil.copytree(trained.directory / "tokenizer", tmp_path / f"{i}/tokenizer")
            own = {"moe.num_experts": experts} if experts > 1 else {"moe.dense_twin": True}
            fields = {"config": trained.config.override(own).to_dict()}
            fields["size"] = {"params_active": round(params)}
            (tmp_path / f"{i}/config.json").write_text(json.dumps(record | fields))
            row = {"step": 60, "tokens": tokens, "flops": 6 * params * tokens, "seconds": 1}
            row["eval/loss"] = law(params, tokens, experts) * np.exp(rng.normal(0, noise))
            (tmp_path / f"{i}/metrics.jsonl").write_text(json.dumps(row) + "\n")
        return [tmp_path]

    return make


def test_it_recovers_a_planted_law_and_its_consequences(ladder, tmp_path):
    runs = ladder(itertools.product(SIZES, TOKENS, (1, 8, 64)))
    found = moe.scaling(runs, budget=1e17, plot=tmp_path / "law.svg")
    for name, own in found["coefficients"].items():
        assert abs(own["value"] - PLANTED[name]) < own["high"] - own["low"] < 0.1 * PLANTED[name]

    def best(flops, experts):
        return scipy.optimize.minimize_scalar(
            lambda n: law(np.exp(n), flops / 6 / np.exp(n), experts), bounds=(5, 30)
        )

    sparse, wanted = found["methods"]["noisy_top_k"], best(1e17, 64)
    more = scipy.optimize.brentq(lambda m: best(m * 1e17, 1).fun - wanted.fun, 1, 100)
    assert sparse["params_active"]["value"] == pytest.approx(np.exp(wanted.x), 0.1)
    assert sparse["compute_multiplier"]["low"] < more < sparse["compute_multiplier"]["high"]
    assert found["methods"]["dense"]["compute_multiplier"]["value"] == pytest.approx(1)
    assert abs(found["held_out"]["error"]) < 0.01 and (tmp_path / "law.svg").exists()


@pytest.mark.parametrize(
    ("rungs", "cause"),
    [
        ([(n, d, 1) for n in SIZES[:2] for d in TOKENS], "3 sizes or more"),
        ([(n, 20 * n, 1) for n in np.geomspace(1e5, 1e8, 8)], "grow together"),
        ([(n, d, 1) for n, d in zip(SIZES, TOKENS[::-1], strict=True)], "5 unknowns"),
        (
            [(n * 1e8, d * 1e10, 1) for n in (1, 1.2, 1.4) for d in (1, 1.2, 1.4)],
            "do not determine",
        ),
    ],
)
@pytest.mark.slow
def test_it_refuses_what_the_runs_cannot_determine(ladder, rungs, cause):
    with pytest.raises(moe.UserError, match=cause):
        moe.scaling(ladder(rungs, noise=0.01))
