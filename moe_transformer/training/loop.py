"""The training loop: steps, logs, checkpoints and evaluations, in an order that survives a kill."""

import contextlib
import logging
import math
import time
from pathlib import Path

import jax
import numpy as np
import optax

from moe_transformer import cluster
from moe_transformer.config import Experiment
from moe_transformer.data import Dataset
from moe_transformer.errors import TrainingError, UserError
from moe_transformer.layers import Stats
from moe_transformer.models import Batch
from moe_transformer.parameters import Arrays
from moe_transformer.runs import Run
from moe_transformer.runs.checkpoints import CheckpointWriter, restore, saved_steps
from moe_transformer.runs.metrics import open_metrics
from moe_transformer.runs.paths import run_path
from moe_transformer.runs.record import Record
from moe_transformer.sharding import make_mesh
from moe_transformer.training.evaluation import batch_totals, validate
from moe_transformer.training.opening import open_run
from moe_transformer.training.progress import Progress
from moe_transformer.training.signals import deferred_stop
from moe_transformer.training.step import Trainer, TrainState
from moe_transformer.training.summary import headline, summarise

_log = logging.getLogger(__name__)


def train(
    config: Experiment,
    run_dir: str | Path,
    *,
    problem: str | None = None,
    data: str | Path | None = None,
    steps: int | None = None,
    mesh: str | None = None,
) -> Run:
    """Trains up to step `steps`, by default `train.steps`, and resumes a run that exists.

    `problem` and `data` default to that run's, and for a new run to `python_stdlib`.
    """
    if steps is not None and steps < 1:
        raise UserError(f"--steps {steps}: the first step is 1.")
    run_dir, path = run_path(run_dir), None if data is None else Path(data)
    with open_run(run_dir, config, problem, path, make_mesh(mesh)) as (trainer, dataset, record):
        try:
            loop = _Loop(run_dir, trainer, dataset, record)
            loop.run(steps or trainer.train.steps)
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            raise UserError(
                f"a step does not fit in memory ({str(error).splitlines()[0]}). Raise "
                "train.accumulate, lower train.seq_len, or use a smaller model or a larger mesh."
            ) from None
    return loop.as_run()


def _fresh_state(trainer: Trainer, weights: Arrays) -> TrainState:
    """These weights, with an optimizer that has taken no step."""
    places = jax.tree.map(lambda leaf: leaf.sharding, trainer.layout.optimizer)
    start = jax.jit(trainer._optimizer.init, out_shardings=places)
    return TrainState(weights, start(trainer.params(weights)))


class _Loop:
    """A batch and the random numbers follow from the step, so a checkpoint is all the state.

    A step's row is written before its checkpoint, and resuming drops the rows after that.
    In a cluster, every process takes the same branches, and only the leader has `metrics`.
    """

    def __init__(self, run_dir: Path, trainer: Trainer, dataset: Dataset, record: Record) -> None:
        self.run_dir, self.trainer, self.dataset, self.record = run_dir, trainer, dataset, record
        self.train, self.kernels = trainer.train, trainer.choose_kernels()
        newest = max(saved_steps(run_dir), default=None)
        self.step = self.saved = newest or 0
        cluster.require_same({"the newest checkpoint": newest, "the kernel": self.kernels})
        if self.step:
            _log.info("resuming %s from step %d", run_dir, self.step)
            items = trainer.layout._asdict().items()
            self.state = TrainState(*(restore(run_dir, self.step, *item) for item in items))
        elif newest == 0:
            _log.info("starting from the weights in %s", run_dir)
            layout = trainer.layout.weights
            self.state = _fresh_state(trainer, restore(run_dir, 0, "weights", layout))
        else:
            self.state = trainer.init()
        with cluster.together():
            self.metrics = open_metrics(run_dir, self.step) if cluster.is_leader() else None
        # Along `tensor` or `context`, several processes hold the same rows.
        rows = cluster.gather(sum(map(len, trainer.local_rows)))
        self.copies = sum(rows) / self.train.batch_size

    def run(self, stop: int) -> None:
        cluster.require_same({"--steps": stop})
        self.announce(stop)
        with deferred_stop() as self.signals, contextlib.ExitStack() as at_end:
            if self.metrics:  # The rows before a divergence must reach a bucket too.
                at_end.callback(self.metrics.sync)
            with CheckpointWriter(self.run_dir, self.train.keep_checkpoints) as self.checkpoints:
                self.evaluate_if_due(stop)  # The last call may have been cut off as it evaluated.
                if self.step < stop:
                    with Progress(self.step, stop) as self.progress:
                        self.advance(stop)
                if self.step > self.saved:
                    _log.info("saving before the stop")
                    self.save()
            _log.info("step %d is saved in %s", self.step, self.run_dir)

    def as_run(self) -> Run:
        self.state = self.trainer.unfolded(self.state)
        return Run(
            directory=self.run_dir,
            step=self.step,
            config=self.trainer.config,
            tokenizer=self.dataset.tokenizer,
            model=self.trainer.model(self.state.weights),
            mesh=self.trainer.mesh,
        )

    def announce(self, stop: int) -> None:
        size = self.trainer.size()
        mesh = self.trainer.mesh
        _log.info(
            f"{size['params_total']:,} parameters, {size['params_active']:,} active, "
            f"on {mesh.size} x {mesh.devices.flat[0].device_kind}"
            + "".join(f", {kernel}" for kernel in self.kernels)
        )
        if self.step >= stop:
            _log.info("nothing to train: raise --steps or train.steps above %d.", self.step)
        elif stop > self.train.steps:
            _log.warning("--steps goes past the schedule's end, train.steps=%d.", self.train.steps)

    def advance(self, stop: int) -> None:
        first, since, tokens = self.step + 1, time.perf_counter(), 0.0
        unchecked: list[tuple[int, Stats]] = []
        latest: dict[str, Stats] = {}  # Of each part of a mixture, since the last row.
        while self.step < stop and not self.signals:
            batch = self.batch(self.step)
            self.state, stats = self.trainer.step(self.state, batch, self.step)
            self.step += 1
            tokens += float(batch["weights"].sum())
            unchecked.append((self.step, stats))
            if "task" in batch:
                latest[batch["task"].name] = stats
            logs = self.step == 1 or self.is_due(self.train.log_every, stop)
            logs |= self.is_due(self.train.eval_every, stop)
            saves = self.is_due(self.train.checkpoint_every, stop)
            # Looking one step behind lets the device work while the next batch is made.
            while len(unchecked) > (0 if logs or saves else 1):
                self.require_finite_stats(*unchecked.pop(0))
            if logs:
                tokens = sum(cluster.gather(tokens)) / self.copies
                self.log(stats, latest, tokens / (time.perf_counter() - since))
                latest = {}
                self.signals.agree()
            if logs or self.step == first:  # The first step's time is the compiler's.
                since, tokens = time.perf_counter(), 0.0
            if saves:
                self.save(batch)
            started = time.perf_counter()
            self.evaluate_if_due(stop)
            since += time.perf_counter() - started
        for step, stats in unchecked:
            self.require_finite_stats(step, stats)

    def batch(self, done: int) -> Batch:
        """This process's share. A row's place in the data does not depend on who loads it."""
        first, seq_len, seed = done * self.train.batch_size, self.train.seq_len, self.train.seed
        parts = [
            self.dataset.train_batch(range(first + rows.start, first + rows.stop), seq_len, seed)
            for rows in self.trainer.local_rows
        ]
        return jax.tree.map(lambda *arrays: np.concatenate(arrays), *parts)

    def is_due(self, every: int, stop: int) -> bool:
        return self.step in (stop, self.train.steps) or (every > 0 and self.step % every == 0)

    def log(self, stats: Stats, parts: dict[str, Stats], tokens_per_second: float) -> None:
        if not self.metrics:
            return
        row = summarise(*jax.device_get((stats, parts)))
        epochs = self.dataset.epochs(self.step * self.train.batch_size, self.train.seq_len)
        self.metrics.write(
            {"step": self.step, "epochs": epochs, "tokens_per_second": tokens_per_second, **row}
        )
        self.progress.update(self.step, row["train/loss"], tokens_per_second)

    def save(self, batch: Batch | None = None) -> None:
        # Norms turn huge activations into zeros, so the loss alone can look healthy.
        norm = float(jax.jit(optax.tree.norm)(self.trainer.params(self.state.weights)))
        if batch:
            self.require_finite_loss(batch)
        if not math.isfinite(norm):
            raise self.diverged(f"the weights' norm is {norm} after step {self.step}")
        with cluster.together():
            if self.metrics:
                self.record.write(self.run_dir)
                self.metrics.sync()
        self.state = self.trainer.unfolded(self.state)
        self.checkpoints.save(self.step, self.state._asdict())
        self.saved = self.step

    def evaluate_if_due(self, stop: int) -> None:
        is_due = self.step > 0 and self.is_due(self.train.eval_every, stop)
        if not is_due or "validation" not in self.dataset.splits:
            return
        last = self.metrics.last if self.metrics else {}
        if cluster.from_leader("eval/loss" in last and last["step"] == self.step):
            return
        scores = validate(self.as_run(), self.dataset, self.signals.agree)
        if self.metrics and not self.signals:
            self.metrics.write({"step": self.step} | {f"eval/{k}": v for k, v in scores.items()})
            _log.info(f"step {self.step}  validation {headline(scores)}")

    def require_finite_stats(self, step: int, stats: Stats) -> None:
        values = {"loss": stats.means["loss"], **stats.losses, "gradient": stats.means["grad_norm"]}
        for name, value in jax.device_get(values).items():
            if not math.isfinite(value):
                raise self.diverged(f"{name} is {value} at step {step}")

    def require_finite_loss(self, batch: Batch) -> None:
        """A step's loss vouches for the weights before its update, and a save is of those after."""
        last = jax.tree.map(lambda array: array[-1], self.trainer.spread(batch))
        model = self.as_run().model
        with jax.set_mesh(self.trainer.mesh):
            nats = float(batch_totals(model, last)[0])
        if not math.isfinite(nats):
            raise self.diverged(f"loss is {nats} after step {self.step}")

    def diverged(self, what: str) -> TrainingError:
        kept = f"The checkpoint of step {self.saved} is kept"
        kept = kept if self.saved or self.record.origin else "Nothing was saved"
        return TrainingError(
            f"training is not finite: {what}. {kept}. Try a lower train.learning_rate."
        )
