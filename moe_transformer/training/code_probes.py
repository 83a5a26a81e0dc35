"""What plug-ins do in training, as digests that a resumed run is checked against."""

import functools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from moe_transformer.core.registry import register
from moe_transformer.data import Dataset, Problem
from moe_transformer.data.blends.parts import ProblemOfParts
from moe_transformer.data.packing import NO_FIELDS
from moe_transformer.data.provenance import digest
from moe_transformer.data.readers.formats import plug_in_readers
from moe_transformer.runs.fingerprints import program_digest
from moe_transformer.runs.plug_ins import TRACING_MESH, Probes, traced_config
from moe_transformer.runs.record import Record
from moe_transformer.training.trainer import Trainer

_RATES_PROBED = 256


def training_probes(run_dir: Path, record: Record, dataset: Dataset) -> Probes:
    def batches() -> str:
        train = traced_config(record).train
        rows = range(train.batch_size)
        first = [part.train_batch(rows, train.seq_len, train.seed) for part in dataset.parts()]
        return digest(map(np.asarray, jax.tree.leaves(first)))

    step = step_probe(run_dir, record, dataset.tokenizer.vocab_size, dataset.fields)
    return {**step, "training batches": functools.cache(batches)}


def step_probe(
    run_dir: Path, record: Record, vocab_size: int, fields: Mapping[str, np.dtype] = NO_FIELDS
) -> Probes:
    def step() -> str:
        config, tasks = traced_config(record), record.model_tasks()
        trainer = Trainer(config, vocab_size, TRACING_MESH, tasks, run_dir=run_dir, fields=fields)

        def learned(*arguments: Any) -> Any:
            """What is only logged may change."""
            return trainer.pure.train_step(*arguments)[0]

        programs = [program_digest(learned, *trainer.abstract_arguments(task)) for task in tasks]
        schedule = register.schedule[config.train.schedule](config)
        steps = np.linspace(0, config.train.steps - 1, _RATES_PROBED).astype(np.int32)
        with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
            rates = np.array([schedule(done) for done in steps], np.float32)
        return digest([*programs, rates, trainer.loss_weights])

    return {"training step": functools.cache(step)}


def part_names(problem: Problem) -> Iterator[str]:
    """Yields the names of the problems in a mixture or a blend, and of plug-in readers."""
    yield from plug_in_readers(problem.files_read() or ())
    for part, _ in problem._parts.values() if isinstance(problem, ProblemOfParts) else ():
        yield from part_names(part)
        yield from (name for name in register.problem if register.problem[name] is type(part))
