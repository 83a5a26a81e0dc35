"""Runs the kernels' benchmarks, the training steps and the decoding of `moe bench`."""

import logging
import math
import os
import platform
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from moe_transformer.core.config import Experiment, hparams
from moe_transformer.core.errors import UserError
from moe_transformer.core.sharding import make_mesh, mesh_text
from moe_transformer.core.tasks import Task
from moe_transformer.data import Tokenizer
from moe_transformer.decoding import generate
from moe_transformer.distributed import cluster
from moe_transformer.experiments.bench.benchmarks import collective_benchmarks, native_benchmarks
from moe_transformer.experiments.bench.report import BenchReport, KernelResult
from moe_transformer.kernels.autotuning import (
    Benchmark,
    cause,
    median_seconds,
    run_everywhere,
)
from moe_transformer.kernels.choice import Kernels, Spec
from moe_transformer.kernels.native import ffi
from moe_transformer.models import Batch
from moe_transformer.models.building import use_kernels
from moe_transformer.models.model import body, resolve
from moe_transformer.runs import Run
from moe_transformer.runs.record import environment
from moe_transformer.training.autotuning import specs_in, step_specs
from moe_transformer.training.step import TrainState
from moe_transformer.training.trainer import Trainer

_log = logging.getLogger(__name__)
DECODE_BATCHES, PROMPT_TOKENS, NEW_TOKENS = (1, 16), 16, 48
_VARIABLES = "XLA_", "JAX_", "NCCL_", "LIBTPU_INIT", "CUDA_VISIBLE", "MOE_NATIVE"


class Numbers(Tokenizer):
    """A text is its ids, and none of them ends it."""

    end_id = 0
    start_ids, stop_ids = (), (-1,)

    def encode(self, text: str) -> np.ndarray:
        return np.array(text.split(), np.int32)

    def decode(self, ids: Iterable[int]) -> str:
        return " ".join(map(str, ids))


def usual_config() -> Experiment:
    """A model that suits one of this machine's devices, with a batch for each."""
    config = hparams(f"attention_lm_moe_{'laptop' if jax.default_backend() == 'cpu' else 'gpu'}")
    return config.override({"train.batch_size": config.train.batch_size * jax.device_count()})


def bench(config: Experiment | None = None, mesh: str | None = None) -> BenchReport:
    """By default the experts are spread over up to 8 devices, and the rest are `data`."""
    config = resolve(config or usual_config())
    if body(config).usual_task(config) != Task():
        raise UserError(f"moe bench times language models, and {config.model.name} is not one.")
    spread = math.gcd(jax.device_count(), config.moe.num_experts, 8)
    devices = make_mesh(mesh or f"data={jax.device_count() // spread},expert={spread}")
    trainer = Trainer(config, config.data.expected_vocab_size(), devices, will_run=True)
    kernels = list(_kernel_results(trainer))
    _log.info("timing a training step, and decoding")
    training, decoding, failure = dict[str, Any](), dict[int, float](), ""
    try:
        state, training = _time_training(trainer)
        decoding = _time_decoding(trainer, state)
    except jax.errors.JaxRuntimeError as error:  # The report is needed most of all now.
        failure = f"{'decoding' if training else 'training'} failed ({cause(error)})"
    return BenchReport(_machine(trainer), kernels, training, decoding, failure)


def _kernel_results(trainer: Trainer) -> Iterator[KernelResult]:
    """It also gives the trainer's model the winners."""
    device, winners = trainer.device, []
    for spec, is_for_training in _specs(trainer).items():
        benchmark = spec.guarded_benchmark(spec.candidates(device))
        if not is_for_training:
            benchmark = benchmark._replace(is_differentiated=False, baseline=None)
        results = _measure(trainer, str(spec), benchmark)
        if right := [result for result in results if not result.fault]:
            winners.append((spec, min(right, key=lambda result: result.seconds).kernel))
        yield from results
    use_kernels(trainer.abstract_model, Kernels(tuple(winners)))
    others = {} if ffi.unsupported_reason(device) else native_benchmarks()
    others |= collective_benchmarks(trainer.mesh) if trainer.mesh.size > 1 else {}
    for case, benchmark in others.items():
        yield from _measure(trainer, case, benchmark)


def _specs(trainer: Trainer) -> dict[Spec, bool]:
    """Returns a step's, and those of the experts for one token on each device, which takes other
    tiles. Each has whether it is a step's."""
    batch = _random_batch(trainer, trainer.mesh.size, 1)
    one_token = specs_in(
        lambda: jax.eval_shape(lambda m: m(batch), trainer.abstract_model), trainer
    )
    decoding = [spec for spec in one_token if spec.operation == "experts"]
    return dict.fromkeys(step_specs(trainer), True) | dict.fromkeys(decoding, False)


def _measure(trainer: Trainer, case: str, benchmark: Benchmark) -> list[KernelResult]:
    _log.info(f"checking {case}")
    outcomes, dense = run_everywhere(benchmark, trainer.mesh, trainer.compiler_options), None
    if benchmark.baseline:
        [twin] = run_everywhere(benchmark.baseline, trainer.mesh, trainer.compiler_options).values()
        dense = twin.seconds or None
    return [
        KernelResult(case, name, fault, is_wrong, seconds, temporary_bytes, dense)
        for name, (fault, is_wrong, temporary_bytes, seconds) in outcomes.items()
    ]


def _random_batch(trainer: Trainer, rows: int, length: int) -> Batch:
    ids = np.random.default_rng(0).integers(trainer.vocab_size, size=(rows, length + 1), dtype="i4")
    ones_BxL = np.ones((rows, length), np.int32)
    return {
        "tokens": ids[:, :-1],
        "targets": ids[:, 1:],
        "weights": ones_BxL.astype(np.float32),
        "positions": ones_BxL.cumsum(1, np.int32) - 1,
        "segments": ones_BxL,
    }


def _time_training(trainer: Trainer) -> tuple[TrainState, dict[str, Any]]:
    train, state, losses = trainer.train, trainer.init(), list[Any]()
    batch = trainer.shard_batch(
        _random_batch(trainer, sum(map(len, trainer.local_rows())), train.seq_len)
    )

    def step() -> TrainState:
        nonlocal state
        state, stats = trainer.sharded_step(state, batch, len(losses))
        losses.append(stats.means["loss"])
        return state

    jax.block_until_ready(step())
    rate = train.batch_size * train.seq_len / (seconds := median_seconds(step))
    figures = {"seconds": seconds, "tokens_per_second": rate, "loss": float(losses[-1])}
    if trainer.peak_flops:
        figures["mfu"] = 3 * trainer.size["flops_per_token"] * rate / trainer.peak_flops
    return state, figures


def _time_decoding(trainer: Trainer, state: TrainState) -> dict[int, float]:
    fields: Any = {"directory": Path(), "step": 0, "mesh": trainer.mesh, "tokenizer": Numbers()}
    run = Run(config=trainer.config, model=trainer.model(state.weights), **fields)
    given = max(min(PROMPT_TOKENS, trainer.train.seq_len // 4), 1)
    new = max(min(NEW_TOKENS, trainer.train.seq_len - given), 1)

    def rate(rows: int) -> float:
        prompts = [*map(run.tokenizer.decode, _random_batch(trainer, rows, given)["tokens"])]
        options = {"temperature": 0, "max_new_tokens": new, "batch_size": rows}
        generate(run, prompts, **options)
        return rows * new / median_seconds(lambda: generate(run, prompts, **options))

    return {rows: rate(rows) for rows in DECODE_BATCHES}


def _machine(trainer: Trainer) -> dict[str, Any]:
    found, train, size = environment(), trainer.train, trainer.size
    runtime = " ".join(trainer.mesh.devices.flat[0].client.platform_version.split())
    variables = (f"{k}={v}" for k, v in sorted(os.environ.items()) if k.startswith(_VARIABLES))
    return {
        "devices": f"{trainer.mesh.size} x {trainer.device.kind} ({runtime})",
        "mesh": mesh_text(trainer.mesh.shape),
        "hosts": f"{cluster.size()} x {platform.platform()}, {os.cpu_count()} CPUs",
        "versions": ", ".join(f"{name} {version}" for name, version in found["versions"].items()),
        "commit": found["commit"],
        "environment": " ".join(v for v in variables if "CACHE" not in v),
        "model": f"{trainer.config.model.layers}, {size['params_total']:,} parameters, "
        f"{train.batch_size} x {train.seq_len} tokens in {trainer.config.model.dtype}",
    }
