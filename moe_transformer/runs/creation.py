"""Makes a run from given arrays, or from a step of another run."""

import dataclasses
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from moe_transformer.core.config import Experiment
from moe_transformer.data import Tokenizer
from moe_transformer.models import abstract_model, model_size
from moe_transformer.runs import plug_ins
from moe_transformer.runs.checkpoint_writer import CheckpointWriter
from moe_transformer.runs.deferred import Deferred
from moe_transformer.runs.folders import new_folder
from moe_transformer.runs.record import TOKENIZER_FOLDER, Record


def create_run(
    run_dir: Path, record: Record, tokenizer: Tokenizer, weights: Mapping[str, Any]
) -> None:
    """A run whose checkpoint of step 0 has `weights`, which may be `Deferred`, and no optimizer."""
    record = record.model_copy(update={"size": counted_size(record, tokenizer)})
    with new_folder(run_dir) as folder:
        write_checkpoint(folder, 0, {"weights": {p: Deferred.of(a) for p, a in weights.items()}})
        finish_run(folder, record, tokenizer)


def finish_run(folder: Path, record: Record, tokenizer: Tokenizer) -> None:
    """Writes all that goes with a checkpoint. The record, which makes it a run, goes last."""
    tokenizer.save(folder / TOKENIZER_FOLDER)
    record = plug_ins.described(record, plug_ins.model_probes(record, tokenizer.vocab_size))
    plug_ins.write_copy(folder, record)
    record.write(folder)


def write_checkpoint(folder: Path, step: int, items: Mapping[str, Any]) -> None:
    """Saves trees of `Deferred` arrays. After a signal, it reads no further one."""
    stopped = threading.Event()

    def stoppable(array: Deferred) -> Deferred:
        def read() -> np.ndarray:
            if stopped.is_set():
                raise InterruptedError
            return array.read()

        return dataclasses.replace(array, read=read)

    with CheckpointWriter(folder, keep=1) as checkpoints:
        try:
            checkpoints.save(step, jax.tree.map(stoppable, dict(items)))
            checkpoints.wait()
        finally:
            stopped.set()


def counted_size(record: Record, tokenizer: Tokenizer) -> dict[str, int]:
    config = Experiment(record.config)
    model = abstract_model(config, tokenizer.vocab_size, record.model_tasks())
    return model_size(model, config.train.seq_len)
