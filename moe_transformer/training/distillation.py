"""Distillation (Hinton et al., 2015): a model learns another run's probabilities."""

import functools
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import pydantic
from jax import Array
from jax.sharding import Mesh

from moe_transformer.core.batch import Batch
from moe_transformer.core.config import Affects, Experiment, Section
from moe_transformer.core.errors import UserError
from moe_transformer.core.parameters import arrays, layout, with_arrays
from moe_transformer.core.registry import register
from moe_transformer.core.tasks import Task
from moe_transformer.data import Tokenizer
from moe_transformer.data.provenance import digest
from moe_transformer.data.tokenizers.published import encode_alike
from moe_transformer.kernels.chunks import in_chunks
from moe_transformer.layers import Stats
from moe_transformer.models import Model
from moe_transformer.runs.checkpoints import copy_checkpoint
from moe_transformer.runs.creation import finish_run
from moe_transformer.runs.folders import new_folder
from moe_transformer.runs.record import RECORD_FILE, TEACHERS_FOLDER
from moe_transformer.runs.run import read_model
from moe_transformer.runs.source import Source, read_alone
from moe_transformer.storage.paths import run_path
from moe_transformer.training.objectives import Objective, target_loss
from moe_transformer.training.warm_start import run_and_step

_log = logging.getLogger(__name__)


@register.section("distill")
class DistillConfig(Section):
    affects_by_default = Affects.NEXT_STEPS

    teacher: str | None = None
    """Its run: DIR, or DIR@STEP. The student keeps a copy of it as it was at the first start."""
    weight: Annotated[float, pydantic.Field(ge=0, le=1)] = 0.5
    """The teacher's share of the objective. The targets have the rest."""
    temperature: pydantic.PositiveFloat = 1.0
    """Divides both models' logits. The divergence is multiplied by its square."""


@register.objective("distill")
class Distillation(Objective):
    """The likelihood, and the divergence from a teacher, which is logged as `distill_kl`."""

    sections = (DistillConfig,)

    def __init__(self, config: Experiment) -> None:
        super().__init__(config)
        if not (teacher := config[DistillConfig].teacher):
            raise UserError("train.objective=distill needs distill.teacher, a run directory.")
        self._name = teacher

    def require_fit(self, tokenizer: Tokenizer, tasks: Sequence[Task]) -> None:
        source, known = self._source, self._source.record.model_tasks()
        if not encode_alike(tokenizer, source.tokenizer):
            raise UserError(
                f"the teacher {self._name} has another tokenizer. Give the student the same: "
                "its data.tokenizer and data.vocab_size on the same data, data.tokenizer=hf:NAME, "
                "or rules.warm_start.symbols."
            )
        wirings = {self._teacher.wiring(config) for config in (source.config, self.config)}
        if not {*tasks} <= {*known} or len(wirings) > 1:
            kinds = ", ".join(task.kinds for task in known)
            raise UserError(f"the teacher {self._name} reads another task: {kinds}.")

    def store(self) -> None:
        copy, source = self._copy, self._source
        assert copy
        if source.directory != copy:
            with new_folder(copy) as folder:
                copy_checkpoint(source.directory, source.step, folder, weights_only=True)
                finish_run(folder, source.record, source.tokenizer)
            del self._source
        _log.info(f"the teacher is step {source.step} of {self._name}, as it is kept in {copy}")

    def load(self, mesh: Mesh) -> Any:
        self.layout(mesh)
        return arrays(read_model(self._source, self._teacher, mesh))

    def layout(self, mesh: Mesh) -> Any:
        try:
            return layout(self._teacher, mesh)
        except UserError as error:
            raise UserError(f"in the teacher {self._name}, {error}") from None

    def __call__(self, model: Model, batch: Batch, key: Array) -> tuple[Array, Stats]:
        own, teacher = self.config[DistillConfig], with_arrays(self._teacher, self.given)

        def divergence(_: Any, x_BxLxD: Array, taught_BxLxD: Array) -> Array:
            both = (
                model.logits(x_BxLxD, batch.get("task")),
                teacher.logits(taught_BxLxD, batch.get("task")),
            )
            size = min(logits.shape[-1] for logits in both)  # A model may pad its vocabulary.
            ours, theirs = (jax.nn.log_softmax(z[..., :size] / own.temperature) for z in both)
            return (jnp.exp(theirs) * (theirs - ours)).sum(-1)

        x_BxLxD, _, stats = model(batch, key=key)
        loss, terms = target_loss(self.config, model, x_BxLxD, batch)
        kl_BxL = in_chunks(divergence, self.config.model.output_chunks, x_BxLxD, teacher(batch)[0])
        kl = (batch["weights"] * kl_BxL).sum() / batch["weights"].sum().clip(1e-30)
        change = own.weight * (own.temperature**2 * kl - loss)
        return loss, stats | terms | Stats({"distill": change}, {"distill_kl": kl})

    @property
    def _copy(self) -> Path | None:
        """Each value that `distill.teacher` has had in this run has a folder of its own."""
        return self.run_dir and self.run_dir / TEACHERS_FOLDER / digest([self._name])[:12]

    @functools.cached_property
    def _source(self) -> Source:
        if self._copy and (self._copy / RECORD_FILE).exists():
            return read_alone(self._copy, None)
        folder, step = run_and_step(self._name)
        return read_alone(run_path(folder), step)

    @functools.cached_property
    def _teacher(self) -> Model:
        return self._source.abstract_model(self._source.config)
