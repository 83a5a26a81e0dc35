"""The training loop: steps, logs, checkpoints and evaluations, in an order that survives a kill."""

import contextlib
import logging
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np

from moe_transformer.core.allocator import release_freed_memory, release_if_grown
from moe_transformer.core.caches import keep_compiled_programs
from moe_transformer.core.config import Experiment
from moe_transformer.core.errors import TrainingError, UserError
from moe_transformer.core.sharding import make_mesh
from moe_transformer.data import Dataset
from moe_transformer.distributed import cluster
from moe_transformer.distributed.signals import deferred_stop
from moe_transformer.evaluation.scores import batch_totals, validate
from moe_transformer.layers import Stats
from moe_transformer.models import Batch
from moe_transformer.runs import Run
from moe_transformer.runs.checkpoint_writer import CheckpointWriter
from moe_transformer.runs.checkpoints import saved_steps
from moe_transformer.runs.early_stopping import EarlyStopping
from moe_transformer.runs.metrics import Row
from moe_transformer.runs.record import Record
from moe_transformer.runs.run import stored_run
from moe_transformer.storage.paths import locate
from moe_transformer.training import stored_state
from moe_transformer.training.batch_sources import BatchSource
from moe_transformer.training.diagnosis import first_fault
from moe_transformer.training.logging.announcement import announce
from moe_transformer.training.logging.meter import Meter
from moe_transformer.training.logging.profiling import Profiler
from moe_transformer.training.logging.run_log import RunLog
from moe_transformer.training.logging.summary import summarise
from moe_transformer.training.logging.tracking import require_mode
from moe_transformer.training.prefetch import Prefetcher
from moe_transformer.training.run_setup import open_run
from moe_transformer.training.step import LAYER_GRAD_NORMS
from moe_transformer.training.trainer import Trainer

_log = logging.getLogger(__name__)

_FIELDS = {"tokens", "targets", "weights", "positions", "segments"}


def train(
    config: Experiment,
    run_dir: str | Path,
    *,
    problem: str | None = None,
    data: str | Path | None = None,
    steps: int | None = None,
    mesh: str | None = None,
    profile: bool = False,
    wandb: str | None = None,
    stop_when: Callable[[Row], bool] | None = None,
    batches: BatchSource | None = None,
) -> Run:
    """Trains up to step `steps`, by default `train.steps`, and resumes a run that exists.

    `problem` and `data` default to that run's, and for a new run to `python_stdlib`.
    `profile` writes a JAX trace of a few steps to the folder profile in the run.
    `wandb` is "online" or "offline". `stop_when` is given each logged step's row, with its
    evaluation, and true saves and stops. `batches` takes the place of the problem's training split,
    which then gives only the tokenizer and the validation data.
    """
    require_mode(wandb)
    keep_compiled_programs()
    if steps is not None and steps < 1:
        raise UserError(f"--steps {steps}: the first step is 1.")
    run_dir, path = stored_run(run_dir), None if data is None else locate(data)
    with open_run(run_dir, config, problem, path, make_mesh(mesh), batches) as opened:
        trainer, dataset, record = opened
        source = batches or trainer.pure.objective.batches(dataset)
        stop = steps or trainer.train.steps
        try:
            loop = _Loop(run_dir, trainer, dataset, source, record, stop, stop_when)
            loop.run(stop, profile, wandb)
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            sampling = " Sampling holds all of train.batch_size at once." * source.reads_model
            raise UserError(
                f"a step does not fit in memory ({str(error).splitlines()[0]}). Raise "
                "train.accumulate, lower train.seq_len, or use a smaller model or a larger mesh. "
                f"`moe plan` finds settings that fit.{sampling}"
            ) from None
    return loop.as_run()


def _prefetch_depth(trainer: Trainer, source: BatchSource) -> int:
    """A CPU has no idle core to make a batch on."""
    return 0 if trainer.device.platform == "cpu" or source.reads_model else 2


class _Diverged(TrainingError):
    """The weights are not fit to save."""


class _Loop:
    """A batch and the random numbers follow from the step, so a checkpoint is all the state.

    A step's row is written before its checkpoint, and resuming drops the rows after that.
    In a cluster, every process takes the same branches.
    """

    def __init__(
        self,
        run_dir: Path,
        trainer: Trainer,
        dataset: Dataset,
        source: BatchSource,
        record: Record,
        stop: int,
        stop_when: Callable[[Row], bool] | None,
    ) -> None:
        self.source, self.stop_when = source, stop_when
        self.run_dir, self.trainer, self.dataset, self.record = run_dir, trainer, dataset, record
        self.train = trainer.train
        cluster.require_same({"the kernel": trainer.kernel_names})
        pool = ThreadPoolExecutor(1)  # An error in it is met again by the first step.
        saved = saved_steps(run_dir)
        done, self.is_unsaved = max(saved, default=0), not saved
        self.keeps_start = trainer.pure.objective.keeps_start
        if done < stop and cluster.size() == 1 and not (source.reads_model or self.keeps_start):
            pool.submit(trainer.compile_step, self.batch(done))
        self.step, self.state = stored_state.starting_state(trainer, run_dir)
        pool.shutdown()
        release_freed_memory()
        self.saved, self.saver = self.step, stored_state.Saver(trainer, run_dir, self.step)
        for entry in record.history:  # It may have gone back past a damaged checkpoint.
            entry["step"] = min(entry["step"], self.step)
        with cluster.together():
            if cluster.is_leader() and self.step < stop:
                record.write(run_dir)  # After a kill, the run resumes as what was asked now.
        self.bad_steps = 0
        """How many of the latest steps were skipped."""
        self.latest_batch: Batch = {}

    def run(self, stop: int, profile: bool, wandb: str | None) -> None:
        cluster.require_same({"--steps": stop, "--wandb": wandb})
        announce(self.trainer, self.state, self.step, stop)
        with (
            deferred_stop() as self.signals,
            RunLog(self.run_dir, self.record, self.step, stop, wandb) as self.run_log,
            CheckpointWriter(
                self.run_dir, self.train.keep_checkpoints, keeps_start=self.keeps_start
            ) as self.checkpoints,
            Prefetcher(
                self.placed_batch, stop, _prefetch_depth(self.trainer, self.source)
            ) as self.batches,
        ):
            self.recall_earlier_rows()
            if self.keeps_start and self.is_unsaved:
                self.save(checked=True)
                self.checkpoints.wait()
            self.evaluate_if_due(stop)  # The last call may have been cut off as it evaluated.
            if self.step < stop:
                profiler = Profiler(self.run_dir, self.step, stop if profile else 0)
                with self.run_log.progress, profiler:
                    try:
                        self.advance(stop, profiler)
                    except Exception as error:
                        self.rescue(error)
                        raise
            if self.early_stopping.is_out_of_patience():
                _log.info(
                    f"stopped early: none of the last {self.train.patience} evaluations beat "
                    f"that of step {self.early_stopping.best()}. Raise train.patience to go on."
                )
            if self.step > self.saved:
                _log.info("saving before the stop")
                self.save(checked=not self.bad_steps)
            self.checkpoints.wait()
            _log.info("step %d is saved in %s", self.step, self.run_dir)

    def rescue(self, error: Exception) -> None:
        """Saves the good steps after an error in the data, an evaluation or the logging.

        In a cluster every process must have met the error, or the save would wait for ever.
        """
        is_shared = cluster.size() == 1 or cluster.is_shared(error)
        is_lost = any(array.is_deleted() for array in jax.tree.leaves(self.state))
        if self.step == self.saved or is_lost or not is_shared or isinstance(error, _Diverged):
            return
        try:
            # Unless the error is about the weights, a check would need data that may be gone.
            self.save(checked=not isinstance(error, TrainingError), logs=False)
            self.checkpoints.wait()
        except (UserError, TrainingError, OSError) as second:
            _log.warning("the steps since %d could not be saved: %s", self.saved, second)
        else:
            _log.warning("step %d is saved in %s, before this error:", self.step, self.run_dir)

    def recall_earlier_rows(self) -> None:
        with cluster.together():
            reads = cluster.is_leader()
            costs = EarlyStopping.read(self.run_dir, self.train, self.step).costs if reads else []
        self.early_stopping = EarlyStopping(self.train, cluster.from_leader(costs))
        self.meter = Meter(self.trainer, last := self.run_log.last_counted)
        unlogged = range(last.get("step", self.step), self.step)
        if not self.source.reads_model:
            for done in unlogged:
                self.meter.count(self.batch(done))
        elif stored := stored_state.read_batches(self.run_dir, self.step):
            self.meter.restore(stored["unlogged"], len(unlogged))
            self.source.restore(stored.get("source", {}))

    def as_run(self, *, averaged: bool = True) -> Run:
        """Returns the model with its moving average, if it has one and that is wanted."""
        ema = self.state.ema if averaged else {}
        ema = {path: array.astype(self.state.params[path].dtype) for path, array in ema.items()}
        return Run(
            directory=self.run_dir,
            step=self.step,
            config=Experiment(self.record.config),
            tokenizer=self.dataset.tokenizer,
            model=self.trainer.model(self.state.weights | ema),
            mesh=self.trainer.mesh,
        )

    def advance(self, stop: int, profiler: Profiler) -> None:
        compiled = set()  # The tasks and the sizes that have had a step.
        self.meter.start()
        unchecked: list[tuple[int, Stats]] = []
        latest: dict[str, Stats] = {}  # Of each part of a mixture, since the last row.
        while self.step < stop and not (self.signals or self.early_stopping.is_out_of_patience()):
            profiler.before(self.step, self.state)
            batch, placed = self.batches.take(self.step)
            if is_first := (form := (batch.get("task"), len(batch["tokens"]))) not in compiled:
                compiled.add(form)
                self.meter.cool()
            self.state, stats = self.trainer.sharded_step(self.state, placed, self.step)
            self.step, self.latest_batch = self.step + 1, batch
            self.meter.count(batch)
            unchecked.append((self.step, stats))
            if "task" in batch:
                latest[batch["task"].name] = stats
            logs = self.step == 1 or self.is_due(self.train.log_every, stop)
            logs |= self.is_due(self.train.eval_every, stop)
            saves = self.is_due(self.train.checkpoint_every, stop)
            # Looking one step behind lets the device work while the next batch is made.
            while len(unchecked) > (0 if logs or saves else 1):
                self.note_ended(*unchecked.pop(0))
            release_if_grown()
            if logs:
                self.log(stats, latest)
                latest = {}
                self.signals.agree()
            if is_first:
                self.weight_norms()  # It is compiled too.
                release_freed_memory()  # Compiling has split it, so no step could reuse it.
                self.meter.warm()
            with self.meter.paused():
                if saves:
                    self.save()
                self.evaluate_if_due(stop)
            if logs and self.is_told_to_stop():
                break
        profiler.before(stop, self.state)
        for step, stats in unchecked:
            self.note_ended(step, stats)

    def batch(self, done: int) -> Batch:
        """This process's share. A row's place in the data does not depend on who loads it."""
        rows, local = self.trainer.ramp.rows(done), self.trainer.local_rows(done)
        if self.source.reads_model:  # Decoding needs every process.
            whole = self.source.batch(rows, self.as_run(averaged=False))
            self.require_whole(whole, len(rows))
            return jax.tree.map(lambda array: np.asarray(array)[np.concatenate(local)], whole)
        parts = [self.source.batch(rows[own.start : own.stop], None) for own in local]
        self.require_whole(parts[0], len(local[0]))
        return jax.tree.map(lambda *arrays: np.concatenate(arrays), *parts)

    def earlier_batch(self, done: int) -> Batch:
        """One that depends on the weights cannot be made again, so the latest stands for it."""
        self.batches.rest()
        return self.latest_batch if self.source.reads_model else self.batch(done)

    def require_whole(self, batch: Batch, rows: int) -> None:
        """Refuses a source's batch that lacks a field, or has other rows than were asked for."""
        name = type(self.source).__name__
        if missing := _FIELDS - batch.keys():
            raise UserError(f"the batches of {name} have no {min(missing)}.")
        if any(len(array) != rows for array in jax.tree.leaves(batch)):
            raise UserError(
                f"each array in a batch of {name} must have the rows that it is asked for."
            )

    def placed_batch(self, done: int) -> tuple[Batch, Batch]:
        """On the host, and on the devices."""
        return (batch := self.batch(done)), self.trainer.shard_batch(batch)

    def is_due(self, every: int, stop: int) -> bool:
        return self.step in (stop, self.train.steps) or (every > 0 and self.step % every == 0)

    def is_told_to_stop(self) -> bool:
        if not self.stop_when:
            return False
        return cluster.from_leader(cluster.is_leader() and bool(self.stop_when(self.run_log.last)))

    def weight_norms(self) -> np.ndarray:
        return np.asarray(self.trainer.weight_norms(self.state.params | self.state.frozen))

    def log(self, stats: Stats, parts: dict[str, Stats]) -> None:
        spent, owners = self.meter.read(), self.trainer.loss_weights.values()
        unweighted = {name for weights in owners for name, weight in weights.items() if not weight}
        stats, parts = jax.device_get((stats, parts))
        self.batches.rest()
        rows = self.trainer.ramp.rows(self.step - 1)
        row = summarise(stats, parts, self.source._by_source(rows), unweighted)
        for kind, each in (
            ("weight", self.weight_norms()),
            ("grad", stats.means[LAYER_GRAD_NORMS]),
        ):
            named = self.trainer.pure.norms.named(each)
            row |= {f"train/{layer}/{kind}_norm": norm for layer, norm in named.items()}
        self.run_log.write({"step": self.step, **self.source.metrics(rows), **spent, **row})
        self.run_log.tracker.log_table(self.step, "rollouts", self.source.samples())

    def save(self, checked: bool = False, logs: bool = True) -> None:
        """Unless they are `checked`, the weights must first give a finite loss."""
        if not checked:
            self.require_finite_loss()
        # Norms turn huge activations into zeros, so the loss alone can look healthy.
        if not math.isfinite(norm := math.hypot(*self.weight_norms())):
            raise self.diverged(f"the weights' norm is {norm} after step {self.step}")
        with cluster.together():
            if cluster.is_leader():
                self.record.write(self.run_dir)
            with contextlib.suppress(*() if logs else (OSError,)):
                self.run_log.sync()
        best = self.early_stopping.best() if self.train.keep_best else None
        batches = {}
        if self.source.reads_model:
            batches = {"unlogged": self.meter.unlogged(), "source": self.source.state(self.step)}
        self.saver.save(self.checkpoints, self.step, self.state, best, batches)
        self.saved = self.step

    def evaluate_if_due(self, stop: int) -> None:
        is_due = self.step > 0 and self.is_due(self.train.eval_every, stop)
        if not is_due or "validation" not in self.dataset.splits:
            return
        last = self.run_log.last
        if cluster.from_leader("eval/loss" in last and last["step"] == self.step):
            return
        self.batches.rest()
        objective = self.trainer.loaded_objective()
        scores = validate(self.as_run(), self.dataset, self.signals.agree, objective)
        if self.signals:
            return
        row = {"step": self.step} | {f"eval/{k}": v for k, v in scores.items()}
        self.early_stopping.add(row)
        self.run_log.write(row)
        self.run_log.tracker.log_samples(self.as_run(), self.dataset)
        if self.train.keep_best and self.early_stopping.best() == self.step > self.saved:
            self.save(checked=True)

    def note_ended(self, step: int, stats: Stats) -> None:
        self.bad_steps = int(stats.means["skipped_in_a_row"])
        self.meter.count_routing(stats, len(self.trainer.ramp.rows(step - 1)))
        if self.bad_steps >= self.train.max_bad_steps:
            fault = first_fault(self.trainer, self.state, self.earlier_batch(step - 1), step - 1)
            raise self.diverged(
                f"{self.bad_steps} steps in a row were skipped, and at step {step}, {fault}"
            )
        if self.bad_steps and cluster.is_leader():
            _log.warning("step %d is not finite, and was skipped.", step)

    def require_finite_loss(self) -> None:
        """A step's loss speaks for the weights before its update, and a save is of those after.

        The batch is the last that was not skipped, so a fault is the weights' own.
        """
        batch = self.earlier_batch(max(self.step - self.bad_steps - 1, 0))
        last = jax.tree.map(lambda array: array[-1], self.trainer.shard_batch(batch))
        model = self.trainer.model(self.state.weights)
        with jax.set_mesh(self.trainer.mesh):
            nats = float(batch_totals(model, last)[0])
        if not math.isfinite(nats):
            fault = first_fault(self.trainer, self.state, batch, self.step)
            raise self.diverged(f"the loss is {nats} after step {self.step}, where {fault}")

    def diverged(self, what: str) -> TrainingError:
        kept = f"The checkpoint of step {self.saved} is kept"
        kept = kept if self.saved or self.record.origin else "Nothing was saved"
        return _Diverged(
            f"training is not finite: {what}. {kept}. Try a lower train.learning_rate."
        )
