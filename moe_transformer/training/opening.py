"""Starts a run directory, or checks that a command continues the run that is in one."""

import contextlib
import logging
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from jax.sharding import Mesh

from moe_transformer.config import Experiment
from moe_transformer.data import Dataset, Tokenizer
from moe_transformer.errors import UserError
from moe_transformer.models.model import resolve
from moe_transformer.registry import register
from moe_transformer.runs.checkpoints import saved_steps
from moe_transformer.runs.lock import LOCK_FILE, locked
from moe_transformer.runs.record import RECORD_FILE, Record, environment, read_record
from moe_transformer.runs.run import TOKENIZER_FOLDER
from moe_transformer.training.step import Trainer

_log = logging.getLogger(__name__)
DEFAULT_PROBLEM = "python_stdlib"

# These decide the data order or the optimizer's state. Any other train.* may change on resuming.
_FIXED = ("train.batch_size", "train.seq_len", "train.seed", "train.optimizer")


@contextlib.contextmanager
def open_run(
    run_dir: Path, config: Experiment, problem: str | None, data: Path | None, mesh: Mesh
) -> Iterator[tuple[Trainer, Dataset]]:
    """Holds the directory's lock. A command that is refused leaves the directory as it was."""
    config = resolve(config)
    with contextlib.ExitStack() as lock:
        stored, tokenizer = None, None
        if is_run(run_dir):
            lock.enter_context(locked(run_dir))
            stored = read_record(run_dir)
            _compare_settings(run_dir, stored, config, problem or stored.problem)
            tokenizer = Tokenizer.load(run_dir / TOKENIZER_FOLDER)
            problem, data = stored.problem, data or (Path(stored.data) if stored.data else None)
        else:
            _require_unused(run_dir)
        problem = problem or DEFAULT_PROBLEM
        Trainer(config, 1, mesh)  # Any mistake in the config shows before the data is read.
        dataset = register.problem[problem](config, data).prepare(tokenizer)
        fingerprint = dataset.fingerprint()
        dataset.train_batch(range(1), config.train.seq_len, 0)  # As does one in the data.
        if stored:
            _compare_data(run_dir, stored.fingerprint, fingerprint)
        else:
            run_dir.mkdir(parents=True, exist_ok=True)
            lock.enter_context(locked(run_dir))
            _require_unused(run_dir)
            dataset.tokenizer.save(run_dir / TOKENIZER_FOLDER)
        Record(
            problem=problem,
            data=str(data.resolve()) if data else None,
            fingerprint=fingerprint,
            config=config.to_dict(),
            environments=_environments(run_dir, stored),
        ).write(run_dir)
        yield Trainer(config, dataset.tokenizer.vocab_size, mesh), dataset


def is_run(run_dir: Path) -> bool:
    return (run_dir / RECORD_FILE).exists()


def _require_unused(run_dir: Path) -> None:
    """A start that was killed before it wrote the record leaves nothing else."""
    names = {path.name for path in run_dir.glob("[!.]*")}
    leftovers = {TOKENIZER_FOLDER} if (run_dir / LOCK_FILE).exists() else set()
    if run_dir.is_file() or names - leftovers:
        raise UserError(f"{run_dir} holds files that are not this run's. Use a new --run-dir.")


def _compare_settings(run_dir: Path, stored: Record, config: Experiment, problem: str) -> None:
    changes = Experiment(stored.config).differences(config)
    if problem != stored.problem:
        changes["problem"] = (stored.problem, problem)
    fixed = {k: pair for k, pair in changes.items() if k in _FIXED or not k.startswith("train.")}
    _refuse(run_dir, "settings", fixed)
    for key, (before, now) in changes.items():
        _log.warning("%s was %s, and is %s from here on.", key, before, now)


def _compare_data(run_dir: Path, stored: Mapping[str, str], now: Mapping[str, str]) -> None:
    pairs = {split: (stored.get(split), now.get(split)) for split in ("train", "validation")}
    _refuse(run_dir, "data", {split: (a, b) for split, (a, b) in pairs.items() if a != b})


def _refuse(run_dir: Path, what: str, changes: Mapping[str, tuple[Any, Any]]) -> None:
    if changes:
        lines = "".join(f"  {key}: stored {a}, given {b}\n" for key, (a, b) in changes.items())
        raise UserError(
            f"{run_dir} was started with other {what}:\n{lines}"
            f"Resume it with the stored {what}, or use a new --run-dir."
        )


def _environments(run_dir: Path, stored: Record | None) -> list[dict[str, Any]]:
    history, now = stored.environments if stored else [], environment()
    if history and history[-1] | now == history[-1]:
        return history
    return [*history, {"step": max(saved_steps(run_dir), default=0), **now}]
