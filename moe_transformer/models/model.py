"""What training and decoding ask of a model body, and what a body asks of a config."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, Literal, Self

import jax
import numpy as np
from flax import nnx
from jax import Array

from moe_transformer.core.batch import Batch
from moe_transformer.core.config import Experiment, Section, section_name
from moe_transformer.core.context import Context
from moe_transformer.core.errors import UserError
from moe_transformer.core.parameters import weight
from moe_transformer.core.registry import register
from moe_transformer.core.tasks import Task
from moe_transformer.kernels.choice import Kernels
from moe_transformer.kernels.chunks import in_chunks
from moe_transformer.layers import Layer, State, Stats
from moe_transformer.layers.norms import NormConfig, Process
from moe_transformer.models.layer_kinds import layer_kinds, stack_sections
from moe_transformer.models.layer_string import parse
from moe_transformer.models.lora import LoRAConfig
from moe_transformer.models.settings import ModelConfig
from moe_transformer.models.stack import Stack

Wiring = Literal["separate", "prepend", "aligned"]


class Model(nnx.Module):
    """A wiring of modalities and stacks, for one or more tasks."""

    accepts: ClassVar[tuple[str, ...]] = ("nothing to text",)
    """The `Task.kinds` that it can learn."""
    sections: ClassVar[tuple[type[Section], ...]] = ()
    """The config sections that the body reads, besides `model`."""
    causal: bool = True
    """Whether an output depends only on the tokens up to its own."""
    _kernels = Kernels()
    _context_fields: Callable[[], Mapping[str, Any]] = dict  # Flax must not see its arrays.

    def __init__(self, config: Experiment, vocab_size: int, tasks: Sequence[Task], rngs: nnx.Rngs):
        self.config, self.tasks = config[ModelConfig], tuple(tasks)

    def __call__(
        self, batch: Batch, state: State = None, *, key: Array | None = None
    ) -> tuple[Array, State, Stats]:
        """The last hidden vectors `[B, L, D]`. A `key` turns on training's noise and dropout."""
        raise NotImplementedError

    def logits(self, x_BxLxD: Array, task: Task | None = None) -> Array:
        """Apart from the call, so that a prefill pays for one position's logits only."""
        raise NotImplementedError

    def from_logits(self, f: Callable[[Array, Array], Any], x_BxLxD: Array, batch: Batch) -> Any:
        """`f(logits, targets)`, which gives arrays `[B, L]`, in `model.output_chunks` pieces."""
        return in_chunks(
            lambda _, x, targets: f(self.logits(x, batch.get("task")), targets),
            self.config.output_chunks,
            x_BxLxD,
            batch["targets"],
        )

    def init_state(self, batch: Batch, max_length: int) -> State:
        """The decode state before any token. It holds whatever an encoder makes of the inputs."""
        raise NotImplementedError

    def tokens_through(self, path: str, task: Task, length: int, input_length: int) -> int:
        """How often a row with these lengths uses the layer or weight at `path`, to count FLOPs."""
        return length

    def add_stack(
        self, name: str, config: Experiment, rngs: nnx.Rngs, layers: str, *, causal: bool = True
    ) -> None:
        """Sets the attribute `name`, and `name_out` for the norm that follows."""
        width, norm = self.config.hidden_size, config[NormConfig]
        setattr(self, name, stack := Stack(config, width, rngs, layers, causal=causal))
        for path, layer in nnx.iter_graph(stack):
            if isinstance(layer, Layer) and layer.task_limit and layer.task_limit < len(self.tasks):
                raise UserError(
                    f"{name}/{path[0]} has weights for {layer.task_limit} tasks, and the problem "
                    f"has {len(self.tasks)}."
                )
        out = Process(self.config.preprocess, norm, self.config.dropout, width, rngs)
        setattr(self, f"{name}_out", out)

    def add_target_space(self, rngs: nnx.Rngs) -> None:
        """A vector for each task, by which `add_task_embedding` says what to produce."""
        shape = len(self.tasks), self.config.hidden_size
        self.target_space = weight(rngs, shape, (None, "width"), std=0.1, lookup=True)

    def add_task_embedding(self, x_BxLxD: Array, task: Task) -> Array:
        return x_BxLxD + self.target_space[...][self.tasks.index(task)].astype(x_BxLxD.dtype)

    def run_stack(
        self, name: str, x_BxLxD: Array, context: Context, state: State = None
    ) -> tuple[Array, State, Stats]:
        x_BxLxD = context.dropout(x_BxLxD, self.config.dropout, f"{name}_in")
        x_BxLxD, state, stats = getattr(self, name)(x_BxLxD, context.scope(name), state)
        x_BxLxD = getattr(self, f"{name}_out")(x_BxLxD, context.scope(f"{name}_out"))
        return x_BxLxD, state, Stats().merge(name, stats)

    def with_options(self, **fields: Any) -> Self:
        """A copy that gives each `Context` these fields too, as in `trace="routing"`."""
        model, options = nnx.clone(self), {**self._context_fields(), **fields}
        for _, part in nnx.iter_graph(model):
            if isinstance(part, Model):
                part._context_fields = lambda: options
        return model

    def context(self, batch: Batch, key: Array | None, **fields: Any) -> Context:
        """That of the batch's tokens, but for `fields`."""
        arrays: Any = batch
        names = "positions", "segments", "tokens", "sources"
        fields = {name: arrays.get(name) for name in names} | fields
        number = self.tasks.index(batch.get("task", self.tasks[0]))
        tasks_BxL = jax.numpy.full(fields["positions"].shape, number)
        fields |= {"tasks": tasks_BxL, "kernels": self._kernels, **self._context_fields()}
        return Context(train=key is not None, key=key, **fields)

    @classmethod
    def usual_task(cls, config: Experiment) -> Task:
        """What it is built for when no problem is given, as in `moe show`."""
        return Task()

    @classmethod
    def wiring(cls, config: Experiment) -> Wiring:
        """Whether inputs come apart from the tokens, before them, or in their place."""
        return "separate"

    @classmethod
    def pixel_order(cls, config: Experiment, task: Task) -> np.ndarray:
        """The order in which it generates a target image's intensities."""
        height, width, channels = task.targets.shape  # type: ignore[union-attr]
        return grid_order(config, config[ModelConfig].layers, height, width * channels)

    @classmethod
    def sections_used(cls, config: Experiment) -> Iterable[type[Section]]:
        """The sections that the body and its layers read."""
        yield from cls.sections
        for layers in filter(None, (config.model.layers, config.model.encoder_layers)):
            yield from stack_sections(config, parse(layers))


def grid_order(config: Experiment, layers: str, height: int, width: int) -> np.ndarray:
    """The row-by-row index at each position of a stack that reads a grid."""
    asked = (
        kind.image_order(own, height, width) for kind, own in layer_kinds(config, parse(layers))
    )
    first, *others = [order for order in asked if order is not None] or [np.arange(height * width)]
    if any((order != first).any() for order in others):
        raise UserError(
            f"the layers of {layers} read an image in different orders. Use one block shape."
        )
    return first


def reads_memory(config: Experiment, layers: str) -> bool:
    return any(kind.reads_memory for kind, _ in layer_kinds(config, parse(layers)))


def body(config: Experiment) -> type[Model]:
    return register.model[config[ModelConfig].name]


def require_fit(config: Experiment, tasks: Sequence[Task], problem: str) -> None:
    accepts = body(config).accepts
    for task in tasks:
        if task.kinds not in accepts:
            others = [name for name in register.model if task.kinds in register.model[name].accepts]
            raise UserError(
                f"the model {config.model.name} does not fit the problem {problem}, which "
                f"{f'has the part {task.name}, ' if len(tasks) > 1 else 'is '}{task.kinds}. "
                f"It learns {', '.join(accepts)}. "
                + (f"Use a set of {' or '.join(others)}." if others else "No model learns that.")
            )


def resolve(config: Experiment, sections: Iterable[type[Section]] = ()) -> Experiment:
    """`config` with every setting that it uses spelled out, so a new default cannot change it."""
    objective = register.objective[config.train.objective]
    used = {*body(config).sections_used(config), *sections}
    used.update(objective.sections_used(config) if hasattr(objective, "sections_used") else ())
    used.update([LoRAConfig] if config[LoRAConfig].rank else ())
    always = "model", "init", "moe", "data", "train"
    return config.including({*always, *map(section_name, used)})
