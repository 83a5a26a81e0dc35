"""Optimizers. A registered one gives a direction, or is a `WholeUpdate`."""

import dataclasses
import functools
import re
from collections.abc import Callable
from typing import Any

import jax
import optax
from jax import Array

from moe_transformer.core.config import Experiment
from moe_transformer.core.parameters import is_matrix
from moe_transformer.core.registry import register


@dataclasses.dataclass(frozen=True)
class WholeUpdate:
    """What an optimizer returns if it applies the learning rate and weight decay itself."""

    of_array: Callable[[str, Array, Array], optax.GradientTransformation]
    """`(path, learning_rate, weight_decay)` to the transformation of that one array, whose update
    is added to it. The two numbers are the array's own, and are traced: do not branch on them."""


@register.optimizer
def adamw(config: Experiment) -> optax.GradientTransformation:
    train = config.train
    return optax.scale_by_adam(train.beta1, train.beta2, train.epsilon)


@register.optimizer
def adafactor(config: Experiment) -> optax.GradientTransformation:
    """Factored second moments and no momentum. Steps are relative to each array's size."""
    return optax.chain(optax.adafactor(learning_rate=None), optax.scale(-1))


@register.optimizer
def sgd(config: Experiment) -> optax.GradientTransformation:
    """With the momentum `train.beta1`."""
    return optax.trace(config.train.beta1)


@register.optimizer
def muon(config: Experiment) -> optax.GradientTransformation:
    """Orthogonalised momentum for hidden matrices, each expert's on its own, and else AdamW.

    Its steps are scaled to the size of AdamW's (Liu et al., 2025), so one rate serves both.
    """
    is_hidden = functools.partial(is_muon_matrix, config.train)
    return optax.named_chain(
        ("hidden", only(is_hidden, orthogonalized(config))),
        ("rest", only(lambda *item: not is_hidden(*item), adamw(config))),
    )


def orthogonalized(config: Experiment) -> optax.GradientTransformation:
    """Muon's direction, for any tree of matrices."""
    last_two = optax.contrib.MuonDimensionNumbers(-2, -1)
    return optax.chain(
        optax.contrib.scale_by_muon(
            beta=config.train.beta1,
            weight_dimension_numbers=lambda tree: jax.tree.map(lambda _: last_two, tree),
        ),
        optax.stateless(lambda u, _: jax.tree.map(lambda a: 0.2 * max(a.shape[-2:]) ** 0.5 * a, u)),
    )


def is_muon_matrix(train: Any, path: str, array: Array) -> bool:
    return is_matrix(path, array.ndim) and bool(re.search(train.muon_matrices, path))


def only(
    takes: Callable[[str, Array], bool], stage: optax.GradientTransformation
) -> optax.GradientTransformation:
    """As `optax.masked`, but its state has no entry at all for the other paths."""

    def part(by_path: dict[str, Any]) -> dict[str, Any]:
        return {path: array for path, array in by_path.items() if takes(path, array)}

    def update(grads: Any, state: Any, params: Any) -> tuple[Any, Any]:
        directions, state = stage.update(part(grads), state, part(params))
        return grads | directions, state

    return optax.GradientTransformation(lambda params: stage.init(part(params)), update)
