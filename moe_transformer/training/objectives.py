"""What a step minimises. An objective sees the model and one micro-batch."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, ClassVar

from flax import nnx
from jax import Array
from jax.sharding import Mesh

from moe_transformer.core.batch import Batch
from moe_transformer.core.config import Experiment, Section
from moe_transformer.core.errors import UserError
from moe_transformer.core.registry import is_built_in, register
from moe_transformer.core.tasks import Task
from moe_transformer.data import Dataset, Tokenizer
from moe_transformer.evaluation.losses import softmax, token_losses
from moe_transformer.evaluation.scores import Limits
from moe_transformer.layers import Stats
from moe_transformer.layers.layer import BY_SOURCE, LossWeights
from moe_transformer.models import Model
from moe_transformer.runs import Run
from moe_transformer.training.batch_sources import BatchSource, DatasetBatches


class Objective:
    """For an objective that needs more than a function `(config, model, batch, key)` can say."""

    sections: ClassVar[tuple[type[Section], ...]] = ()
    """The config sections that it reads."""
    run_dir: Path | None = None
    """The directory of the run that it serves, if there is one."""
    abstract_model: Any = None
    """The model that it serves, for its shapes."""
    given: Any = None
    """In a step, what `load` gave."""

    def __init__(self, config: Experiment) -> None:
        self.config = config

    def load(self, mesh: Mesh) -> Any:
        """Arrays that each step reads and no checkpoint holds, such as another model's."""
        return None

    def layout(self, mesh: Mesh) -> Any:
        """Their shapes and shardings."""
        return None

    def require_data(self, part: Dataset) -> None:
        """Refuses data that is meant for another objective. A plug-in may train on any."""
        name = self.config.train.objective
        if part.objective not in (None, name) and is_built_in(register.objective[name]):
            raise UserError(
                f"train.objective={name} cannot learn from {part.name}. "
                f"Add --set train.objective={part.objective}."
            )

    def require_fit(self, tokenizer: Tokenizer, tasks: Sequence[Task]) -> None:
        """Refuses a run that it cannot serve."""

    @property
    def keeps_start(self) -> bool:
        """Whether the run saves its checkpoint of step 0, and keeps it for ever."""
        return False

    def store(self) -> None:
        """Copies into `run_dir` what it reads from elsewhere, so that a resumed run finds the same.

        The leader calls it at each start, before the first step.
        """

    def batches(self, dataset: Dataset) -> BatchSource:
        """Returns what a run trains on: by default the data set's rows, in their order."""
        return DatasetBatches(self.config, dataset)

    def with_fields(self, batch: Batch) -> Batch:
        """Adds zeros for any further fields that it reads, so a step can be traced with no data."""
        return batch

    def size(self, batch: Batch) -> Array:
        """How many things its loss is the mean of. Accumulation weighs micro-batches by that."""
        return batch["weights"].sum()

    def scores(self, run: Run, part: Dataset, split: str, limits: Limits) -> dict[str, float]:
        """Evaluates a problem that names this as its `objective`. One score must be `loss`."""
        raise NotImplementedError

    def __call__(self, model: Model, batch: Batch, key: Array) -> tuple[Array, Stats]:
        """The loss that is logged, and the statistics, whose `losses` are added to it."""
        raise NotImplementedError

    @classmethod
    def sections_used(cls, config: Experiment) -> Iterable[type[Section]]:
        return cls.sections

    @classmethod
    def extend(cls, config: Experiment, model: Model, rngs: nnx.Rngs) -> None:
        """Gives the model any modules that only this objective uses."""


class _Function(Objective):
    def __call__(self, model: Model, batch: Batch, key: Array) -> tuple[Array, Stats]:
        return register.objective[self.config.train.objective](self.config, model, batch, key)


def build_objective(
    config: Experiment, run_dir: Path | None = None, model: Model | None = None
) -> Objective:
    entry = register.objective[config.train.objective]
    is_class = isinstance(entry, type) and issubclass(entry, Objective)
    objective = entry(config) if is_class else _Function(config)
    objective.run_dir, objective.abstract_model = run_dir, model
    return objective


@register.objective
def likelihood(config: Experiment, model: Model, batch: Batch, key: Array) -> tuple[Array, Stats]:
    """The targets' mean cross-entropy. What another `train.loss` adds is an auxiliary loss."""
    x_BxLxD, _, stats = model(batch, key=key)
    loss, terms = target_loss(config, model, x_BxLxD, batch)
    return loss, stats | terms


def target_loss(
    config: Experiment, model: Model, x_BxLxD: Array, batch: Batch
) -> tuple[Array, Stats]:
    weights = output_loss_weights(config).read(model.context(batch, None))

    def each(logits_BxLxV: Array, targets_BxL: Array) -> tuple[Array, dict[str, Array]]:
        nats_BxL, terms = token_losses(logits_BxLxV, targets_BxL, **weights)
        if (loss := register.loss[config.train.loss]) is not softmax:
            terms[config.train.loss] = loss(config, logits_BxLxV, targets_BxL) - nats_BxL
        return nats_BxL, terms

    nats_BxL, terms = model.from_logits(each, x_BxLxD, batch)
    shares_BxL = batch["weights"] / batch["weights"].sum().clip(1e-30)
    losses = {name: (shares_BxL * term_BxL).sum() for name, term_BxL in terms.items()}
    sums = {"nats": shares_BxL * nats_BxL, "targets": shares_BxL} if "sources" in batch else {}
    means = {n + BY_SOURCE: (a.sum(1)[:, None] * batch["sources"]).sum(0) for n, a in sums.items()}
    return (shares_BxL * nats_BxL).sum(), Stats(losses, means)


def output_loss_weights(config: Experiment) -> LossWeights:
    """Label smoothing takes another pass over the logits, so at 0 it is left out of the program."""
    train = config.train
    smoothing = (("label_smoothing", train.label_smoothing),) if train.label_smoothing else ()
    return LossWeights((("z_loss", train.z_loss), *smoothing), owner="train")
