import itertools
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import moe_transformer as moe
from moe_transformer import UserError
from moe_transformer.core.ramp import Ramp
from moe_transformer.data.order import ShuffledRows
from moe_transformer.experiments import plan
from moe_transformer.experiments.dial import scaled_settings
from moe_transformer.training.post_training.prompts import Prompts
from tests.bodies import Several, body_config
from tests.tiny import TINY, curve, tiny
from tests.training.test_hosts import GRPO

RAMP = {"train.batch_size": 4, "train.accumulate": 2, "train.batch_ramp": {2: 6, 4: 12}}
RAMP |= {"model.layers": "ffn", "train.steps": 6}


@given(st.lists(st.integers(1, 20), unique=True, max_size=4))
def test_steps_take_all_rows_in_order(steps):
    sizes = {step: 8 * (2 + n) for n, step in enumerate(sorted(steps))}
    ramp, size, taken = Ramp(tiny({"train.batch_ramp": sizes}).train), 8, 0
    for done in range(24):
        size = sizes.get(done, size)
        assert ramp.rows(done) == range(taken, taken := taken + size)
        assert {ramp.step_of(row) for row in ramp.rows(done)} == {done}


def test_a_resumed_run_neither_skips_nor_repeats_a_row(tmp_path, corpus, monkeypatch):
    read, rows = [], ShuffledRows.rows
    monkeypatch.setattr(ShuffledRows, "rows", lambda s, r, *a: read.append(r) or rows(s, r, *a))
    options = {"problem": "text_file", "data": corpus, "mesh": "data=1"}
    moe.train(tiny(RAMP | {"train.batch_ramp": {2: 6}}), tmp_path / "cut", steps=3, **options)
    with pytest.raises(UserError, match=re.escape('must stay {"2": 6} for the 3 steps')):
        moe.train(tiny(RAMP | {"train.batch_ramp": {1: 6}}), tmp_path / "cut", **options)
    with pytest.raises(UserError, match="must stay"):
        moe.fork(tmp_path / "cut", tmp_path / "fork", settings={"train.batch_ramp": "{}"})
    moe.train(tiny(RAMP), tmp_path / "cut", **options)
    steps = [r for r in dict.fromkeys(read) if len(r) > 1]  # A check of the data reads one row.
    assert steps == [range(*pair) for pair in itertools.pairwise([0, 4, 8, 14, 20, 32, 44])]

    for stop in (3, 6):
        moe.train(tiny(RAMP), tmp_path / "planned", steps=stop, **options)
    assert curve(tmp_path / "cut") == curve(tmp_path / "planned")
    assert [row["tokens"] for row in curve(tmp_path / "cut")][-1] == 44 * 16


def test_each_part_of_a_mixture_is_read_in_order_too():
    config = body_config("multimodel").override(RAMP)
    mixture, ramp, read = Several(config).prepare(), Ramp(config.train), {}
    for part in mixture.parts():
        own = read[part] = []
        part.train_batch = lambda rows, *_, own=own: own.extend(rows) or {}
    for done in range(12):
        mixture.train_batch(ramp.rows(done), 16, 0)
    assert all(own == list(range(len(own))) and own for own in read.values())
    assert sum(map(len, read.values())) == ramp.before(12)


@pytest.mark.slow
def test_rollouts_grow_and_take_each_prompt_once(tmp_path, monkeypatch):
    places, at = [], Prompts.at
    monkeypatch.setattr(Prompts, "at", lambda s, n, seed: places.append(n) or at(s, n, seed))
    config = tiny(GRPO | {"train.batch_ramp.2": 16, "train.eval_batches": 1, "train.steps": 4})
    with pytest.raises(UserError, match=r"multiple of grpo\.updates=2"):
        moe.train(config.override({"train.batch_ramp.3": 24}), tmp_path, problem="arithmetic")
    moe.train(config, tmp_path, problem="arithmetic", mesh="data=1")
    assert places[:6] == list(range(2 + 4))


@pytest.mark.parametrize("sizes", [{2: 7}, {2: 4}, {2: 12, 4: 6}])
def test_a_size_that_shrinks_or_splits_a_micro_batch_is_refused(sizes):
    with pytest.raises(UserError, match=r"must be above the \d+ before it, and a multiple of"):
        tiny(RAMP | {"train.batch_ramp": sizes})


def test_a_scale_and_a_plan_follow_the_ramp():
    config = moe.hparams("olmoe_1b_7b").override(
        {"train.batch_ramp.1000": 384, "train.accumulate": 2}
    )
    found = plan(config, "h100:8", quick=True)
    final = plan(
        moe.hparams("olmoe_1b_7b").override({"train.batch_size": 384}), "h100:8", quick=True
    )
    assert found.flops_per_step == final.flops_per_step and 128 % (256 // found.accumulate) == 0

    scaled = config.override(scaled_settings(config, 2)).train
    [(step, size)] = scaled.batch_ramp.items()
    np.testing.assert_allclose([step / scaled.steps, size / scaled.batch_size], [0.01, 1.5], 0.01)


@pytest.mark.slow
def test_a_sweep_at_equal_flops_counts_a_late_ramp(tmp_path, corpus):
    variants = [{"train.beta1": 0.9}, {"train.batch_ramp.50": 32}]
    parameters = {"hparams": {"value": "attention_lm_moe_debug"}, "variant": {"values": variants}}
    settings = TINY | {"model.layers": "ffn", "train.steps": 100, "train.log_every": 10}
    options = {"problem": "text_file", "data": corpus, "equal": "flops", "mesh": "data=1"}
    moe.sweep({"method": "grid", "parameters": parameters}, tmp_path, settings=settings, **options)
    runs = [file.parent for file in tmp_path.glob("[!.]*/metrics.jsonl")]
    first, second = (curve(run)[-1]["flops"] for run in runs)
    assert first == pytest.approx(second, rel=0.03)
