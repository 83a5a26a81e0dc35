"""What `scripts/test --device` runs, each in a process of its own: `python -m ... NAME FOLDER`.

They import only what training does, and no pytest. CI runs them on the CPU.
"""

import dataclasses
import functools
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np

import moe_transformer as moe
from moe_transformer.core.sharding import make_mesh
from moe_transformer.kernels import autotuning
from moe_transformer.runs import read_metrics
from moe_transformer.runs.checkpoints import saved_steps
from moe_transformer.training.autotuning import step_specs
from moe_transformer.training.trainer import Trainer

SMALL = {
    "model": {"layers": "global,moe", "hidden_size": 128, "dropout": 0},
    "attention.num_heads": 2,
    "moe": {"num_experts": 4, "hidden_sizes": 128},
    "train": {"steps": 30, "warmup_steps": 5, "batch_size": 2, "seq_len": 128, "log_every": 1},
    "train.eval_batches": 1,
}
ATTENTION = "global local compressed lsh glocal grouped expert_attention mla gated_delta kda"
TOLERANCES = {"float32": 5e-3, "bfloat16": 3e-2}
"""Of a result's norm. TF32 keeps 10 bits of each operand, and bfloat16 7."""
PROMPTS = ["the cat", "a dog ran on the"]


def small(settings=None):
    return moe.hparams("attention_lm_moe_debug").override(SMALL).override(settings or {})


def trained(folder, settings=None, name="run", mesh="data=1", **options):
    words = np.random.default_rng(0).choice(
        ["the", "cat", "sat", "on", "a", "mat", "and", "dog", "ran"], (900, 6)
    )
    (data := folder / "corpus.txt").write_text("".join(" ".join(row) + ".\n" for row in words))
    config = small(settings)
    return moe.train(config, folder / name, problem="text_file", data=data, mesh=mesh, **options)


def losses(run_dir):
    return [row["train/loss"] for row in read_metrics(run_dir) if "train/loss" in row]


def assert_learns(run):
    found = losses(run.directory)
    assert np.isfinite(found).all() and found[-1] < 0.6 * found[0], found


def assert_decodes_as_it_trains(run, tolerance=0.02):
    """In nats a token. A prefill and cached steps must give what one whole pass gives."""
    samples = moe.sample(run, PROMPTS, max_new_tokens=12, temperature=1)
    batch = moe.make_batch(run, samples)
    with jax.set_mesh(run.mesh):
        found = np.asarray(jax.jit(moe.token_log_probs)(run.model, batch))
    gaps = abs(found - batch["log_probs"])[batch["weights"] > 0]
    assert gaps.size and gaps.mean() < tolerance, gaps


def assert_same_model(run, other, tolerance):
    batch = moe.make_batch(run, [(prompt, " mat and the dog sat") for prompt in PROMPTS])
    score = jax.jit(moe.token_log_probs)
    gaps = np.asarray(score(run.model, batch)) - np.asarray(score(other.model, batch))
    assert abs(gaps)[batch["weights"] > 0].mean() < tolerance, gaps


def kernels(dtype, folder):
    """Every candidate of every operation in a step, and in a step of decoding."""
    layers = {"model.layers": "global,local[window=64],moe,moe[bias=true]", "model.dtype": dtype}
    specs, faults = [], []
    for rows, length in ((2, 256), (4, 1)):
        config = small(layers | {"train.batch_size": rows, "train.seq_len": length})
        own = step_specs(trainer := Trainer(config, 256, make_mesh("data=1")))
        specs += [spec for spec in own if length > 1 or spec.operation == "experts"]
    specs += [dataclasses.replace(s, is_plain=False) for s in specs if s.operation == "experts"][
        ::2
    ]
    for spec in specs:
        benchmark = spec.benchmark(spec.candidates(trainer.device))
        inputs = jax.jit(benchmark.inputs)(jax.random.key(0))
        y = jax.eval_shape(benchmark.reference, *inputs)
        dy = jax.numpy.where(
            benchmark.checked, jax.random.normal(jax.random.key(1), y.shape, y.dtype), 0
        )
        with jax.default_matmul_precision("highest"):
            right = jax.jit(autotuning._passes(benchmark.reference))(inputs, dy)
        for name, f in benchmark.candidates.items():
            try:
                found = jax.jit(autotuning._passes(f))(inputs, dy)
                error, loses_rows = autotuning._errors(found, right, benchmark.checked)
                verdict, is_right = (
                    f"off by {error:.1e}",
                    error < TOLERANCES[dtype] and not loses_rows,
                )
            except Exception as failure:
                verdict, is_right = autotuning.cause(failure), False
            print(line := f"{name}, {spec}: {verdict}")
            faults += [] if is_right else [line]
    assert specs and not faults, "\n".join(faults)


def attention(kind, folder):
    window = {"local.window": 32} if "local" in kind else {}
    run = trained(folder, {"model.layers": f"{kind},moe", "model.dtype": "bfloat16", **window})
    assert_learns(run)
    assert_decodes_as_it_trains(run, 0.05)


def killable(folder):
    settings = {"train.deterministic": True, "train.checkpoint_every": 10, "model.dropout": 0.1}
    return functools.partial(trained, folder, settings)


def train_until_killed(folder):
    def wait(row):
        if row["step"] == 15:
            (folder / "waiting").touch()
            time.sleep(600)

    killable(folder)("cut", stop_when=wait)


def kill_and_resume(folder):
    command = [sys.executable, "-m", "tests.device.checks", "train_until_killed", folder]
    with subprocess.Popen(command, cwd=Path(__file__).parents[2]) as process:
        while not ((folder / "waiting").exists() and saved_steps(folder / "cut")):
            assert process.poll() is None, "it ended before it was killed"
            time.sleep(0.1)
        process.kill()
    assert saved_steps(folder / "cut") == [10]
    resumed, whole = (killable(folder)(name) for name in ("cut", "whole"))
    assert losses(resumed.directory) == losses(whole.directory)


def quantised_decoding(folder):
    run = trained(folder, {"model.layers": "(global,moe)*2", "model.scan_repeats": 2})
    assert_decodes_as_it_trains(run)
    for bits, tolerance in ((8, 0.03), (4, 0.3)):
        moe.quantize(run.directory, folder / str(bits), bits=bits)
        assert_same_model(run, packed := moe.load(folder / str(bits), mesh="data=1"), tolerance)
        assert_decodes_as_it_trains(packed, 0.05)


def upcycling_and_lora(folder):
    dense = trained(folder, {"model.layers": "global,ffn", "train.steps": 6})
    moe.upcycle(dense.directory, folder / "sparse", settings={"moe.num_experts": 4})
    assert_same_model(dense, moe.load(folder / "sparse", mesh="data=1"), 0.02)
    settings = {"lora.rank": 8, "train.steps": 30, "train.learning_rate": 0.01}
    moe.fork(folder / "sparse", folder / "tuned", settings=settings)
    tuned = moe.train(moe.load(folder / "tuned").config, folder / "tuned", mesh="data=1")
    found = losses(tuned.directory)
    assert np.mean(found[-5:]) < 0.9 * found[0], found
    assert_decodes_as_it_trains(tuned)


def offload_and_stages(folder):
    """With one device, there is one stage."""
    settings = {"model.layers": "moe*2", "model.scan_repeats": 2, "train.steps": 4}
    settings |= {"train.accumulate": 2}
    plain, mesh = trained(folder, settings), f"stage={min(jax.device_count(), 2)}"
    for steps in (2, 4):
        moved = trained(
            folder, settings | {"train.offload": "optimizer"}, "moved", mesh, steps=steps
        )
    np.testing.assert_allclose(losses(moved.directory), losses(plain.directory), rtol=5e-3)


CHECKS = {
    **{f"kernels_in_{dtype}": functools.partial(kernels, dtype) for dtype in TOLERANCES},
    **{
        check.__name__: check
        for check in (kill_and_resume, quantised_decoding, upcycling_and_lora, offload_and_stages)
    },
    **{f"{kind}_attention": functools.partial(attention, kind) for kind in ATTENTION.split()},
}


def bench(folder):
    from moe_transformer.experiments.bench import measuring

    print(report := measuring.bench())
    assert report.ok


if __name__ == "__main__":
    name, folder = sys.argv[1:]
    (CHECKS | {"bench": bench, "train_until_killed": train_until_killed})[name](Path(folder))
