"""What is compiled again, and what is not."""

import json
import os
import subprocess
import sys

import jax
import pytest
from jax.experimental.compilation_cache import compilation_cache

import moe_transformer as moe
from moe_transformer.core.config import flatten
from moe_transformer.core.sharding import make_mesh
from moe_transformer.training.trainer import Trainer
from tests.programs import RUN_TIME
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
def compiled(tmp_path):
    """The programs that are compiled, rather than found in JAX's cache, which starts empty."""
    folder = tmp_path / "compiled"
    options = {"jax_compilation_cache_dir": str(folder)}
    options["jax_persistent_cache_min_compile_time_secs"] = 0
    before = {name: jax.config.values[name] for name in options}

    def configure(values):
        for name, value in values.items():
            jax.config.update(name, value)
        compilation_cache.reset_cache()

    configure(options)
    yield lambda: sorted(path.name for path in folder.glob("*-cache"))
    configure(before)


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
    first = compiled()
    assert sum(name.startswith("jit_train_step") for name in first) == 1
    changes = {"seed": 1, "learning_rate": 0.1, "schedule": "wsd", "weight_decay": 9, "z_loss": 1}
    variants = [{f"train.{key}": value} for key, value in changes.items()]
    results += sweep("later", [*variants, {"moe.losses.balance": 0}, {"moe.losses.balance": 9}])
    assert compiled() == first
    assert len(set(results) - {None}) == 8


def test_no_run_time_setting_is_written_into_a_program():
    """So a sweep over them finds its programs in JAX's cache."""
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


def test_one_process_trains_on_blends_of_two_sizes(tmp_path, corpus):
    config = tiny({"model.layers": "moe", "train.steps": 1, "train.eval_batches": 1})
    for size in (2, 3):
        parts = {f"s{i}": {"problem": "text_file", "data": str(corpus)} for i in range(size)}
        (blend := tmp_path / f"{size}.yaml").write_text(json.dumps(parts))
        moe.train(config, tmp_path / str(size), problem="blend", data=blend, mesh="data=1")
        assert f"train/s{size - 1}/loss" in curve(tmp_path / str(size))[0]


@pytest.fixture
def train(tmp_path, corpus):
    """Runs the command as a user does, and gives its first loss."""
    ours = ("XLA_FLAGS", "JAX_NUM_CPU", "JAX_COMPILATION", "JAX_PERSISTENT")
    env = {name: value for name, value in os.environ.items() if not name.startswith(ours)}
    env |= {"MOE_CACHE_DIR": str(tmp_path / "cache"), "MOE_NATIVE": "0"}

    def run(name, *arguments):
        command = [sys.executable, "-m", "moe_transformer", "train", "--steps=1", *arguments]
        command += ["--hparams=attention_lm_moe_debug", "--problem=text_file", f"--data={corpus}"]
        command += [f"--run-dir={tmp_path / name}"]
        subprocess.run(command, env=env, capture_output=True, check=True)
        return curve(tmp_path / name)[0]["train/loss"]

    return run


@pytest.mark.slow
def test_a_second_start_compiles_nothing_and_damaged_entries_change_no_result(train, tmp_path):
    """An orthogonal matrix needs LAPACK, which a program from the disk must find loaded."""
    settings = "--set=model.layers=ffn", "--set=init.kind=orthogonal"
    loss = train("first", *settings)
    entries = set(tmp_path.glob("cache/compiled/*-cache"))
    assert train("second", *settings, "--set=train.learning_rate=1") == loss
    assert set(tmp_path.glob("cache/compiled/*-cache")) == entries
    for entry in entries:
        entry.write_bytes(b"damaged")
    assert train("third", *settings) == loss


def test_an_edited_plug_in_is_never_served_a_stale_program(train, tmp_path):
    (folder := tmp_path / "mine").mkdir()
    losses = set()
    for factor in (0, -10):
        (folder / "scaled.py").write_text(PLUG_IN % factor)
        losses.add(train(f"run{factor}", f"--user-dir={folder}", "--set=model.layers=scaled"))
    assert len(losses) == 2
