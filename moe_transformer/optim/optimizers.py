"""Optimizers. A registered one turns gradients into a direction; the rest is shared."""

import functools
import re
from collections.abc import Callable, Mapping, Set
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from moe_transformer.core.config import Experiment
from moe_transformer.core.errors import UserError
from moe_transformer.core.parameters import is_matrix
from moe_transformer.core.registry import register
from moe_transformer.optim.low_memory import scale_by_factored_moments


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
    train, last_two = config.train, optax.contrib.MuonDimensionNumbers(-2, -1)

    is_hidden = functools.partial(_is_hidden, train)
    orthogonal = optax.chain(
        optax.contrib.scale_by_muon(
            beta=train.beta1, weight_dimension_numbers=lambda by: dict.fromkeys(by, last_two)
        ),
        optax.stateless(lambda u, _: jax.tree.map(lambda a: 0.2 * max(a.shape[-2:]) ** 0.5 * a, u)),
    )
    return optax.named_chain(
        ("hidden", _only(is_hidden, orthogonal)),
        ("rest", _only(lambda *item: not is_hidden(*item), adamw(config))),
    )


def _is_hidden(train: Any, path: str, array: Array) -> bool:
    return is_matrix(path, array.ndim) and bool(re.search(train.muon_matrices, path))


def build_optimizer(
    config: Experiment,
    params: Mapping[str, Any],
    diet: Set[str] = frozenset(),
    per_array: Callable[[Any], Any] = lambda stage: stage,
) -> optax.GradientTransformationExtraArgs:
    """From gradients to a direction. The stages have names, so that stored paths survive another.

    `params` are the model's, frozen or not.
    `per_array` wraps the stages that depend on where one array ends and the next begins.
    The paths in `diet` get their direction from factored moments instead.
    """
    train = config.train
    direction = per_array(register.optimizer[train.optimizer](config))
    factored = per_array(scale_by_factored_moments(train.beta2, train.epsilon))
    if train.optimizer == "muon" and not any(_is_hidden(train, *item) for item in params.items()):
        raise UserError(f"train.muon_matrices={train.muon_matrices.pattern} matches no matrix.")
    if diet and train.optimizer in ("adafactor", "sgd"):
        raise UserError(
            f"diet experts take steps of AdamW's size, and {train.optimizer}'s rate would be far "
            "too high for them. Use train.optimizer=adamw."
        )
    if config.model.parametrization != "standard" and train.optimizer != "adamw":
        raise UserError(
            f"the rates of {config.model.parametrization} are derived for train.optimizer=adamw."
        )
    clip = _clip_by_global_norm(train.clip_norm) if train.clip_norm else optax.identity()
    return optax.named_chain(
        ("clip", clip),
        ("direction", _only(lambda path, _: path not in diet, direction)),
        *([("diet", _only(lambda path, _: path in diet, factored))] if diet else []),
    )


def _clip_by_global_norm(limit: float) -> optax.GradientTransformationExtraArgs:
    """Optax's divides each gradient, which XLA then stores, and cannot be told a known norm."""

    def update(grads: Any, state: Any, params: Any = None, *, grad_norm: Any = None) -> Any:
        norm = optax.tree.norm(grads) if grad_norm is None else grad_norm
        return optax.tree.scale(limit / jnp.maximum(norm, limit), grads), state

    return optax.GradientTransformationExtraArgs(optax.identity().init, update)


def _only(
    takes: Callable[[str, Array], bool], stage: optax.GradientTransformation
) -> optax.GradientTransformation:
    """As `optax.masked`, but its state has no entry at all for the other paths."""

    def part(by_path: dict[str, Any]) -> dict[str, Any]:
        return {path: array for path, array in by_path.items() if takes(path, array)}

    def update(grads: Any, state: Any, params: Any) -> tuple[Any, Any]:
        own, state = stage.update(part(grads), state, part(params))
        return grads | own, state

    return optax.GradientTransformation(lambda params: stage.init(part(params)), update)
