"""Distillation (Hinton et al., 2015): a model learns another run's probabilities."""

import functools
from collections.abc import Iterable, Sequence
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import pydantic
from jax import Array
from jax.sharding import Mesh

from moe_transformer.batch import Batch
from moe_transformer.config import Experiment, Section
from moe_transformer.data import Tokenizer
from moe_transformer.data.published import encode_alike
from moe_transformer.errors import UserError
from moe_transformer.kernels.chunks import in_chunks
from moe_transformer.layers import Stats
from moe_transformer.models import Model, abstract_model
from moe_transformer.models.stack import stack_repeats
from moe_transformer.parameters import arrays, layout, with_arrays
from moe_transformer.registry import register
from moe_transformer.runs import load
from moe_transformer.runs.paths import run_path
from moe_transformer.runs.run import read_run
from moe_transformer.sharding import mesh_text
from moe_transformer.tasks import Task
from moe_transformer.training.objectives import Objective, target_loss
from moe_transformer.training.warm_start import run_and_step


@register.section("distill")
class DistillConfig(Section):
    teacher: str | None = None
    """Its run: DIR, or DIR@STEP."""
    weight: Annotated[float, pydantic.Field(ge=0, le=1)] = 0.5
    """The teacher's share of the objective. The targets have the rest."""
    temperature: pydantic.PositiveFloat = 1.0
    """Divides both models' logits. The divergence is multiplied by its square."""


@register.objective("distill")
class Distillation(Objective):
    """The likelihood, and the divergence from a teacher, which is logged as `distill_kl`."""

    def __init__(self, config: Experiment) -> None:
        super().__init__(config)
        if not (teacher := config[DistillConfig].teacher):
            raise UserError("train.objective=distill needs distill.teacher, a run directory.")
        self._folder, step = run_and_step(teacher)
        record, own, self._step, self._tokenizer = read_run(run_path(self._folder), step, None)
        self.source = own, self._tokenizer.vocab_size, record.model_tasks()

    @classmethod
    def sections_used(cls, config: Experiment) -> Iterable[type[Section]]:
        return (DistillConfig,)

    def require_fit(self, tokenizer: Tokenizer, tasks: Sequence[Task]) -> None:
        own, _, known = self.source
        if not encode_alike(tokenizer, self._tokenizer):
            raise UserError(
                f"the teacher {self._folder} has another tokenizer. Give the student the same: "
                "its data.tokenizer and data.vocab_size on the same data, data.tokenizer=hf:NAME, "
                "or rules.warm_start.symbols."
            )
        if not {*tasks} <= {*known} or self._teacher.wiring(own) != self._teacher.wiring(
            self.config
        ):
            kinds = ", ".join(task.kinds for task in known)
            raise UserError(f"the teacher {self._folder} reads another task: {kinds}.")

    def load(self, mesh: Mesh) -> Any:
        return arrays(load(self._folder, step=self._step, mesh=mesh_text(mesh.shape))._model)

    def layout(self, mesh: Mesh) -> Any:
        return layout(self._teacher, mesh)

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

    @functools.cached_property
    def _teacher(self) -> Model:
        return stack_repeats(abstract_model(*self.source))
