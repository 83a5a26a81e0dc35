"""What is compiled again, and what is not."""

import os
import subprocess
import sys
import time

import jax
import numpy as np
import pytest

import moe_transformer as moe
from moe_transformer import programs
from moe_transformer.config import flatten
from moe_transformer.programs import Program
from moe_transformer.runs.settings import RUN_TIME
from moe_transformer.sharding import make_mesh
from moe_transformer.training.trainer import Trainer
from tests.tiny import curve, tiny

PLUG_IN = """
from moe_transformer import register
from moe_transformer.layers import Layer, Stats

@register.layer
class Scaled(Layer):
    def __call__(self, x, context, state=None):
        return %d * x, state, Stats()
"""


@pytest.fixture
def compiled():
    """The names of the programs that are compiled, or fetched from JAX's cache."""
    names = []

    def note(event, seconds, **facts):
        if event.endswith("backend_compile_duration"):
            names.append(facts["fun_name"])

    jax.monitoring.register_event_duration_secs_listener(note)
    yield names
    jax.monitoring.unregister_event_duration_listener(note)


def test_trials_that_differ_in_seed_rate_schedule_decay_or_a_loss_compile_nothing(
    tmp_path, corpus, compiled
):
    def sweep(name, variants):
        definition = {"method": "grid", "parameters": {"variant": {"values": variants}}}
        settings = {"model.layers": "moe*2", "model.scan_repeats": 2, "model.hidden_size": 12}
        options = {"hparams": "attention_lm_moe_debug", "problem": "text_file", "data": corpus}
        settings |= {"train.steps": 4, "train.batch_size": 2, "train.warmup_steps": 0}
        trials = moe.sweep(definition, tmp_path / name, settings=settings, mesh="data=1", **options)
        return [trial.result for trial in trials]

    results = sweep("first", [{"train.seed": 0}])
    assert "jit(train_step)" in compiled
    compiled.clear()
    changes = {"seed": 1, "learning_rate": 0.1, "schedule": "wsd", "weight_decay": 9, "z_loss": 1}
    variants = [{f"train.{key}": value} for key, value in changes.items()]
    results += sweep("later", [*variants, {"moe.losses.balance": 0}, {"moe.losses.balance": 9}])
    assert compiled == []
    assert len(set(results) - {None}) == 8


def test_no_run_time_setting_is_written_into_a_program():
    """The cache on disk relies on it."""
    changes = {
        "train": {
            **dict.fromkeys(("seed", "steps", "warmup_steps", "patience", "max_bad_steps"), 7),
            **dict.fromkeys(("log_every", "eval_every", "checkpoint_every", "keep_checkpoints"), 7),
            **dict.fromkeys(("learning_rate", "final_fraction", "decay_fraction", "z_loss"), 0.7),
            **dict.fromkeys(("weight_decay", "label_smoothing", "milestone_fractions"), 0.7),
            **{"peak_flops": 7e12, "eval_batches": 7},
            **{"schedule": "noam", "milestones": 7, "keep_best": True, "best_metric": "accuracy"},
        },
        "moe.losses.z": 0.7,
        "expert_attention.losses.z": 0.7,
        "grouped.loss_weight": 0.7,
    }
    on = {"moe.losses.z": 0, "expert_attention.losses.z": 1, "train.label_smoothing": 0.1}
    config = tiny(on | {"model.layers": "moe,expert_attention,grouped"}).including(["grouped"])
    assert set(flatten(changes)) == set(filter(RUN_TIME.fullmatch, flatten(config.to_dict())))
    before, after = (
        Trainer(own, 11, make_mesh("data=1")).lower().as_text()
        for own in (config, config.override(changes))
    )
    assert before == after


def test_equal_text_does_not_hide_another_constant_or_callback():
    x = np.ones(999, np.float32)
    for n in (2, 3):
        table = np.where(np.arange(999) == 500, n, x)
        assert Program(lambda a, table=table: a * table)(x)[500] == n
        assert Program(lambda a, table=table: jax.pure_callback(lambda: table, a))(x)[500] == n


@pytest.fixture
def train(tmp_path, corpus):
    """Runs the command as a user does, and gives its first loss and the programs that it traced."""
    ours = ("XLA_FLAGS", "JAX_NUM_CPU", "JAX_COMPILATION", "JAX_PERSISTENT")
    env = {name: value for name, value in os.environ.items() if not name.startswith(ours)}
    env |= {"MOE_CACHE_DIR": str(tmp_path / "cache"), "MOE_NATIVE": "0", "JAX_LOG_COMPILES": "1"}

    def run(name, *arguments):
        command = [sys.executable, "-m", "moe_transformer", "train", "--steps=1", *arguments]
        command += ["--hparams=attention_lm_moe_debug", "--problem=text_file", f"--data={corpus}"]
        command += [f"--run-dir={tmp_path / name}"]
        said = subprocess.run(command, env=env, capture_output=True, text=True, check=True).stderr
        assert "Error reading" not in said
        return curve(tmp_path / name)[0]["train/loss"], "train_step" in said

    return run


@pytest.mark.slow
def test_a_second_start_traces_no_step_and_damaged_entries_are_replaced(train, tmp_path):
    loss, traces = train("first", ffn := "--set=model.layers=ffn")
    assert traces and train("second", ffn, "--set=train.learning_rate=1") == (loss, False)
    entries = [*tmp_path.glob("cache/programs/*"), *tmp_path.glob("cache/compiled/*-cache")]
    for entry in entries:
        entry.write_bytes(b"damaged")
    assert train("third", ffn) == (loss, True)
    steps = [
        *tmp_path.glob("cache/programs/*"),
        *tmp_path.glob("cache/compiled/*batch_totals*-cache"),
    ]
    assert len(steps) > 2 and b"damaged" not in map(type(tmp_path).read_bytes, steps)
    for name in ("same_program", "same_again"):  # Under other settings, which JAX's cache ignores.
        assert train(name, ffn, "--set=model.scan_repeats=9") == (loss, name == "same_program")


def test_the_disk_is_not_trusted_by_another_program_or_after_an_edit(monkeypatch):
    monkeypatch.setattr(programs, "has_plug_ins", lambda: False)
    assert not programs._runs_only_known_code()
    monkeypatch.setattr(sys.modules["__main__"], "__package__", "moe_transformer")
    monkeypatch.setattr(programs.caches, "LOADED", time.time())
    assert programs._runs_only_known_code()
    monkeypatch.setattr(programs.caches, "LOADED", 0)
    assert not programs._runs_only_known_code()


def test_an_edited_plug_in_is_never_served_a_stale_program(train, tmp_path):
    (folder := tmp_path / "mine").mkdir()
    losses = set()
    for factor in (0, -10):
        (folder / "scaled.py").write_text(PLUG_IN % factor)
        losses.add(train(f"run{factor}", f"--user-dir={folder}", "--set=model.layers=scaled")[0])
    assert len(losses) == 2
