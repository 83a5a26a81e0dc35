"""Loads a trained model from its run directory alone."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jax.sharding import Mesh

from moe_transformer import cluster
from moe_transformer.config import Experiment, flatten
from moe_transformer.data import Tokenizer
from moe_transformer.errors import UserError
from moe_transformer.models import Model, abstract_model
from moe_transformer.models.model import choose_kernels
from moe_transformer.parameters import layout, with_arrays
from moe_transformer.runs.checkpoints import restore, saved_steps
from moe_transformer.runs.paths import run_path
from moe_transformer.runs.record import Record, read_record
from moe_transformer.sharding import make_mesh

TOKENIZER_FOLDER = "tokenizer"
TOKENIZER_SETTINGS = frozenset({"data.tokenizer", "data.vocab_size"})


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Run:
    """A model at one step of its training, ready to evaluate or decode."""

    directory: Path
    step: int
    config: Experiment = dataclasses.field(repr=False)
    tokenizer: Tokenizer = dataclasses.field(repr=False)
    model: Model = dataclasses.field(repr=False)
    mesh: Mesh = dataclasses.field(repr=False)


def read_run(
    run_dir: Path, step: int | None, settings: Mapping[str, Any] | None
) -> tuple[Record, Experiment, int, Tokenizer]:
    """All that `load` needs but the weights."""
    with cluster.together():
        record = read_record(run_dir)
        stored = Experiment(record.config)
    config = stored.override(settings or {})
    if changed := TOKENIZER_SETTINGS.intersection(stored.differences(config)):
        raise UserError(f"{min(changed)} cannot change: a run keeps the tokenizer that it learned.")
    steps = cluster.from_leader(saved_steps(run_dir))  # A live run may save between two looks.
    if not steps:
        raise UserError(f"{run_dir} has no checkpoint yet.")
    if step is not None and step not in steps:
        raise UserError(f"{run_dir} has no checkpoint of step {step}. It has: {str(steps)[1:-1]}.")
    step = steps[-1] if step is None else step
    with cluster.together():
        tokenizer = Tokenizer.load(run_dir / TOKENIZER_FOLDER)
    return record, config, step, tokenizer


def load(
    run_dir: str | Path,
    *,
    step: int | None = None,
    settings: Mapping[str, Any] | None = None,
    mesh: str | None = None,
) -> Run:
    """The run at `step`, by default its newest. `settings` may change what no weight depends on."""
    run_dir = run_path(run_dir)
    record, config, step, tokenizer = read_run(run_dir, step, settings)
    devices = make_mesh(mesh)
    cluster.require_same(
        {"--step": step, "--mesh": dict(devices.shape), **flatten(config.to_dict())}
    )
    model = abstract_model(config, tokenizer.vocab_size, record.model_tasks())
    choose_kernels(model, config.model.dtype)
    model = with_arrays(model, restore(run_dir, step, "weights", layout(model, devices)))
    return Run(
        directory=run_dir, step=step, config=config, tokenizer=tokenizer, model=model, mesh=devices
    )
