"""A run at one step, as a command takes it: everything but its weights, and a way to read those."""

import dataclasses
import functools
from collections.abc import Container, Mapping
from pathlib import Path
from typing import Any

from moe_transformer.core.config import Affects, Experiment, affecting
from moe_transformer.core.errors import UserError
from moe_transformer.data import Tokenizer
from moe_transformer.distributed import cluster
from moe_transformer.models import Model, abstract_model
from moe_transformer.models.lora import LoRAConfig, without_adapters
from moe_transformer.models.rules import unquantized
from moe_transformer.models.switches import require_switches
from moe_transformer.runs import plug_ins
from moe_transformer.runs.checkpoints import Stored, base_step, saved_steps
from moe_transformer.runs.deferred import Deferred
from moe_transformer.runs.early_stopping import EarlyStopping
from moe_transformer.runs.record import TOKENIZER_FOLDER, Record, read_record
from moe_transformer.runs.weights import InMemory, WeightReader, evaluated_item

CheckpointStep = int | str | None
"""A checkpoint's step, "best" for that of the best evaluation, or None for the newest."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Source:
    directory: Path
    step: int
    record: Record
    tokenizer: Tokenizer
    own_config: Experiment
    """The settings that the weights belong to."""
    config: Experiment
    """Those, with the caller's changes."""
    model: Model | None = None
    """The weights in memory, if a `Run` was given. They take the checkpoint's place."""

    def with_settings(self, settings: Mapping[str, Any] | None) -> "Source":
        config = self.config.override(settings or {})
        if changed := affecting(Affects.TOKENIZER, self.config.differences(config)):
            raise UserError(
                f"{min(changed)} cannot change: a run keeps the tokenizer that it learned."
            )
        if settings:
            require_switches(config, inherited=self.config)
        return dataclasses.replace(self, config=config)

    def abstract_model(self, config: Experiment, stages: int = 1) -> Model:
        return abstract_model(config, self.tokenizer.vocab_size, self.record.model_tasks(), stages)

    def weights(
        self, model: Model, optional: Container[str] = (), merge: Container[str] = ()
    ) -> WeightReader:
        """Those that it evaluates with. `lora.rank=0` on a LoRA run asks for the base model's."""
        trained, asked = self.own_config[LoRAConfig], self.config[LoRAConfig]
        scale = asked.scale if asked.rank in (0, trained.rank) else trained.scale
        arrays = self.stored if self.model is None else InMemory(self.model)
        return WeightReader(arrays, model, scale, optional, merge)

    @functools.cached_property
    def stored(self) -> Stored:
        """The checkpoint's item that it evaluates with, once its checksums are checked."""
        wants_base = self.own_config[LoRAConfig].rank and not self.config[LoRAConfig].rank
        step = base_step(self.directory, self.step) if wants_base else self.step
        return Stored(self.directory, step, evaluated_item(self.directory, step, self.config))

    def merged(self, *, keeps_packed: bool = False) -> tuple[Experiment, dict[str, Deferred]]:
        """The settings and the weights of the same model without adapters, and in floats.

        With `keeps_packed`, quantised matrices stay so, unless the run has adapters.
        """
        config = without_adapters(self.config)
        if config is not self.config or not keeps_packed:
            config = unquantized(config)
        return config, self.weights(self.abstract_model(config)).deferred()


def read_source(
    run_dir: Path, step: CheckpointStep, settings: Mapping[str, Any] | None = None
) -> Source:
    """In a cluster, every process must call it."""
    found = None
    with cluster.together():
        if cluster.is_leader():
            found = read_alone(run_dir, step, settings)
    # A live run may save between two looks.
    number = cluster.from_leader(found.step if found else None)
    with cluster.together():
        return found or read_alone(run_dir, number, settings)


def read_alone(
    run_dir: Path, step: CheckpointStep, settings: Mapping[str, Any] | None = None
) -> Source:
    """As `read_source`, but it waits for no other process."""
    record = read_record(run_dir)
    with plug_ins.naming_missing(run_dir, record):
        config = Experiment(record.config)
        step = _find_step(run_dir, step, config.override(settings or {}))
        tokenizer = Tokenizer.load(run_dir / TOKENIZER_FOLDER)
    if cluster.is_leader():
        probes = plug_ins.model_probes(record, tokenizer.vocab_size)
        record = plug_ins.require_same_code(run_dir, record, probes)
    source = Source(
        directory=run_dir,
        step=step,
        record=record,
        tokenizer=tokenizer,
        own_config=config,
        config=config,
    )
    return source.with_settings(settings)


def saved_step(run_dir: Path, step: int | str, steps: list[int], hint: str = "") -> int:
    """`step` as a number, if it is one of the saved `steps`."""
    if str(step) not in map(str, steps):
        raise UserError(
            f"{run_dir} has no checkpoint of step {step}. It has: {str(steps)[1:-1]}.{hint}"
        )
    return int(step)


def _find_step(run_dir: Path, step: CheckpointStep, config: Experiment) -> int:
    if not (steps := saved_steps(run_dir)):
        raise UserError(f"{run_dir} has no checkpoint yet.")
    if step != "best":
        return steps[-1] if step is None else saved_step(run_dir, step, steps)
    if (best := EarlyStopping.read(run_dir, config.train, steps[-1]).best()) is None:
        raise UserError(f"{run_dir} has no evaluation yet, so no step is the best.")
    hint = " That step was the best: train.keep_best=true would have kept it."
    return saved_step(run_dir, best, steps, hint)
