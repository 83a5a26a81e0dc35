"""Optimizers. A registered one turns gradients into a direction; the rest is shared."""

from collections.abc import Callable, Set
from typing import Any

import optax

from moe_transformer.config import Experiment
from moe_transformer.errors import UserError
from moe_transformer.registry import register
from moe_transformer.training.diet import scale_by_factored_moments
from moe_transformer.training.schedules import Schedule
from moe_transformer.training.settings import TrainConfig


@register.optimizer
def adamw(config: Experiment) -> optax.GradientTransformation:
    train = config[TrainConfig]
    return optax.scale_by_adam(train.beta1, train.beta2, train.epsilon)


@register.optimizer
def adafactor(config: Experiment) -> optax.GradientTransformation:
    """Factored second moments and no momentum. Steps are relative to each array's size."""
    return optax.chain(optax.adafactor(learning_rate=None), optax.scale(-1))


def build_optimizer(
    config: Experiment,
    schedule: Schedule,
    per_array: Callable[[Any], Any] = lambda stage: stage,
    diet: Set[str] = frozenset(),
) -> optax.GradientTransformation:
    """The stages have names, so a checkpoint's paths survive the addition of another.

    `per_array` wraps the stages that depend on where one array ends and the next begins.
    The paths in `diet` get their direction from factored moments instead.
    """
    train = config[TrainConfig]

    def matrices(params: dict[str, Any]) -> dict[str, bool]:
        return {path: array.ndim > 1 for path, array in params.items()}

    direction = per_array(register.optimizer[train.optimizer](config))
    factored = per_array(scale_by_factored_moments(train.beta2, train.epsilon))
    if diet and train.optimizer == "adafactor":
        raise UserError(
            "diet experts take steps of AdamW's size, and adafactor's rate would be far too high "
            "for them. Use train.optimizer=adamw."
        )
    return optax.named_chain(
        (
            "clip",
            optax.clip_by_global_norm(train.clip_norm) if train.clip_norm else optax.identity(),
        ),
        ("direction", _only(lambda path: path not in diet, direction)),
        *([("diet", _only(diet.__contains__, factored))] if diet else []),
        ("decay", per_array(optax.add_decayed_weights(train.weight_decay, matrices))),
        ("rate", optax.scale_by_learning_rate(schedule)),
    )


def _only(
    takes: Callable[[str], bool], stage: optax.GradientTransformation
) -> optax.GradientTransformation:
    """As `optax.masked`, but its state has no entry at all for the other paths."""

    def part(by_path: dict[str, Any]) -> dict[str, Any]:
        return {path: array for path, array in by_path.items() if takes(path)}

    def update(grads: Any, state: Any, params: Any) -> tuple[Any, Any]:
        own, state = stage.update(part(grads), state, part(params))
        return grads | own, state

    return optax.GradientTransformation(lambda params: stage.init(part(params)), update)
