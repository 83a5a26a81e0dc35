"""The one contract that every layer keeps, and the statistics and losses that it reports."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar, Self, TypeAlias

import jax
import numpy as np
from flax import nnx
from jax import Array

from moe_transformer.core.config import Experiment, Section
from moe_transformer.core.context import Context
from moe_transformer.core.parameters import path_of

BY_SOURCE = " by source"
"""Ends the name of a statistic whose first axis is over the sources of a blend."""
EXPERTS_PER_TOKEN = "experts_per_token"
"""The mean by which a layer says how many of its experts ran, and so what they cost."""
State: TypeAlias = Any
"""A layer's memory of earlier tokens: a pytree of arrays whose first axis is the batch."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Stats:
    """What a layer reports besides its output. Padding is left out of all of it."""

    losses: dict[str, Array] = dataclasses.field(default_factory=dict)
    """Weighted scalars, on the scale of one token's loss, that training adds to it."""
    means: dict[str, Array] = dataclasses.field(default_factory=dict)
    """Means over real tokens, which are logged."""
    counts: dict[str, Array] = dataclasses.field(default_factory=dict)
    """[E] int32 tokens per expert, logged as their load, its entropy and the dead experts."""
    traces: dict[str, Array] = dataclasses.field(default_factory=dict)
    """[B, L, ...]: what `context.trace` asks for about each token. At padding it is anything."""
    maxima: dict[str, Array] = dataclasses.field(default_factory=dict)
    """The largest values over a step's real tokens, which are logged."""

    def __or__(self, other: "Stats") -> "Stats":
        return Stats(**{kind: own | getattr(other, kind) for kind, own in vars(self).items()})

    def merge(self, name: str, other: "Stats") -> "Stats":
        """These statistics, and those of `other` under `name/`."""
        groups = vars(other).values()
        return self | Stats(*({f"{name}/{k}": v for k, v in group.items()} for group in groups))


class Layer(nnx.Module):
    """Maps `[B, L, D]` to `[B, L, D]` in the same dtype.

    Without a state, a call sees whole documents, packed or not. With one, each row is a single
    document, and the call continues it by any number of tokens: real ones first, at the next
    positions, then padding, which must leave the state as it is.
    """

    sections: ClassVar[tuple[type[Section], ...]] = ()
    """The config sections that the layer reads. `name[key=value]` looks for `key` in them."""
    residual: ClassVar[bool] = True
    """Whether the stack wraps the layer in `model.preprocess` and `model.postprocess`."""
    normalizes_input: bool = False
    """Whether it has norms of its own, in place of the one in `model.preprocess`."""
    wraps: ClassVar[bool] = False
    """Whether it is written `name(layers)`. The stack then sets `inner` to those layers."""
    keeps_grid: ClassVar[bool] = True
    """Whether the tokens that it sends through `inner` still form a grid."""
    reads_memory: ClassVar[bool] = False
    """Whether it needs `context.memory`. In decoding, only `init_state` is given that."""
    reads_coordinates: ClassVar[bool] = False
    """Whether it uses `context.coordinates`, which `moe check` then supplies."""
    block_sizes: tuple[int, ...] = ()
    """Its windows, blocks, factors, capacities and tiles, in tokens. `moe check` crosses each."""
    breaks: Mapping[str, str] = {}
    """The promises that it breaks by its nature, each with the reason. See docs/checking.md."""
    inner_share: float = 1.0
    """The share of the tokens that it sends through `inner`, for counting FLOPs. A run goes by the
    mean `share`, if the layer logs one."""
    inner_width: int | None = None
    """The width of the layers that it wraps, if its `__init__` wants another than its own."""
    task_limit: int | None = None
    """The most tasks that it has weights for."""
    inner: "Layer"

    def __init__(self, config: Experiment, width: int, rngs: nnx.Rngs):
        pass

    def __call__(
        self, x_BxLxD: Array, context: Context, state: State = None
    ) -> tuple[Array, State, Stats]:
        raise NotImplementedError

    def init_state(self, context: Context, max_length: int, dtype: Any) -> State:
        """The empty state, for the rows of `context` and positions below `max_length`."""
        return None

    def choose_kernel(self, dtype: Any) -> str | None:
        """Called before training or decoding, outside `jit`, to try a kernel of its own.

        A name that it returns is printed.
        """
        return None

    def mixing_flops(self, length: int) -> float:
        """Forward FLOPs per token in a document of `length`, other than products with weights.

        Unless a plug-in says, they are counted from a trace of its call.
        """
        return 0

    @classmethod
    def build(cls, config: Experiment, width: int, rngs: nnx.Rngs) -> "Layer":
        """What a stack calls. A setting may put another layer in this one's place."""
        return cls(config, width, rngs)

    @classmethod
    def image_order(cls, config: Experiment, height: int, width: int) -> np.ndarray | None:
        """If it needs a grid in an order of its own: the row-by-row index at each position."""
        return None

    @classmethod
    def sections_used(cls, config: Experiment) -> tuple[type[Section], ...]:
        """`sections`, and those of any part that `config` chooses."""
        return cls.sections


@dataclasses.dataclass(frozen=True)
class LossWeights:
    """The weights of a layer's auxiliary losses. A step takes them as arrays, so that a new value
    compiles nothing."""

    items: tuple[tuple[str, float], ...]
    owner: str = ""

    @classmethod
    def of(cls, weights: Mapping[str, float]) -> Self:
        return cls(tuple(weights.items()))

    def read(self, context: Context) -> Mapping[str, Any]:
        """The step's arrays or, outside a step, the layer's own weights that are not 0."""
        return (context.loss_weights or {}).get(self.owner) or {n: w for n, w in self.items if w}


def collect_loss_weights(model: nnx.Module) -> dict[str, dict[str, float]]:
    """For `Context.loss_weights`. It tells each `LossWeights` in `model` which entry is its own."""
    found = {}
    for keys, module in list(nnx.iter_modules(model)):
        for name, weights in list(vars(module).items()):
            if isinstance(weights, LossWeights):
                setattr(module, name, LossWeights(weights.items, path := path_of((*keys, name))))
                found[path] = dict(weights.items)
    return found
