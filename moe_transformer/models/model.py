"""What training and decoding ask of a model body, and how one is built from a config."""

from collections.abc import Iterable, Mapping
from typing import Any

import jax
from flax import nnx
from jax import Array

from moe_transformer.config import Experiment, Section, section_name
from moe_transformer.layers import Layer, State, Stats
from moe_transformer.models import layer_string
from moe_transformer.models.settings import ModelConfig
from moe_transformer.models.stack import stack_sections
from moe_transformer.registry import register

Batch = Mapping[str, Any]
"""[B, L] arrays: `tokens`, `positions` and `segments`; for a loss, `targets` and `weights` too."""


class Model(nnx.Module):
    """A wiring of modalities and stacks."""

    def __init__(self, config: Experiment, vocab_size: int, rngs: nnx.Rngs):
        pass

    def __call__(
        self, batch: Batch, state: State = None, *, key: Array | None = None
    ) -> tuple[Array, State, Stats]:
        """The last hidden vectors `[B, L, D]`. A `key` turns on training's noise and dropout."""
        raise NotImplementedError

    def logits(self, x_BxLxD: Array) -> Array:
        """Apart from the call, so that a prefill pays for one position's logits only."""
        raise NotImplementedError

    def init_state(self, batch: Batch, max_length: int) -> State:
        """The decode state before any token."""
        raise NotImplementedError

    @classmethod
    def sections_used(cls, config: Experiment) -> Iterable[type[Section]]:
        """The sections that the body and its layers read."""
        return stack_sections(config, layer_string.parse(config[ModelConfig].layers))


def build_model(config: Experiment, vocab_size: int, seed: int | Array = 0) -> Model:
    """The model of `config`, freshly initialised."""
    return register.model[config[ModelConfig].name](config, vocab_size, nnx.Rngs(seed))


def abstract_model(config: Experiment, vocab_size: int) -> Model:
    """The model with shapes in place of arrays. It allocates nothing, and checks the config."""
    return jax.eval_shape(lambda: build_model(config, vocab_size))


def choose_kernels(model: Model, dtype: str) -> list[str]:
    """Lets each layer settle on a kernel that works on this machine. Returns their names."""
    layers = (layer for _, layer in nnx.iter_graph(model) if isinstance(layer, Layer))
    return sorted({name for layer in layers if (name := layer.choose_kernel(dtype))})


def resolve(config: Experiment) -> Experiment:
    """`config` with every setting that it uses spelled out, so a new default cannot change it."""
    used = register.model[config[ModelConfig].name].sections_used(config)
    return config.including({"model", "moe", "data", "train", *map(section_name, set(used))})
