"""Learning-rate schedules. Each maps the number of finished steps to the next step's rate."""

from collections.abc import Callable

import jax.numpy as jnp
import optax
from jax import Array

from moe_transformer.config import Experiment
from moe_transformer.registry import register
from moe_transformer.runs.settings import TrainConfig

Schedule = Callable[[Array], Array]


@register.schedule
def cosine(config: Experiment) -> Schedule:
    train = config[TrainConfig]
    steps = train.steps - _warmup(train)
    decay = optax.cosine_decay_schedule(train.learning_rate, steps, train.final_fraction)
    return _after_warmup(train, decay)


@register.schedule
def wsd(config: Experiment) -> Schedule:
    """Warm-up, a stable rate, and a linear decay at the end."""
    train = config[TrainConfig]
    rest = train.steps - _warmup(train)
    steps = min(round(train.decay_fraction * train.steps), rest)
    final = train.final_fraction * train.learning_rate
    decay = optax.linear_schedule(train.learning_rate, final, steps, transition_begin=rest - steps)
    return _after_warmup(train, decay)


@register.schedule
def noam(config: Experiment) -> Schedule:
    """Inverse square-root decay, on Tensor2Tensor's scale.

    The peak comes from the warm-up that was asked for, so shrinking that does not raise it.
    """
    train = config[TrainConfig]
    peak = (
        10 * train.learning_rate * (config.model.hidden_size * max(train.warmup_steps, 1)) ** -0.5
    )
    warmup = max(_warmup(train), 1)
    return lambda step: peak * jnp.minimum((step + 1) / warmup, (warmup / (step + 1)) ** 0.5)


@register.schedule
def piecewise(config: Experiment) -> Schedule:
    """Warm-up, and then a constant rate between one of `train.milestones` and the next."""
    train = config[TrainConfig]
    rates = [train.learning_rate * share for share in (1, *train.milestone_fractions)]
    ends = [step - _warmup(train) for step in train.milestones]
    return _after_warmup(train, optax.join_schedules([*map(optax.constant_schedule, rates)], ends))


def _warmup(train: TrainConfig) -> int:
    return min(train.warmup_steps, train.steps // 2)


def _after_warmup(train: TrainConfig, schedule: Schedule) -> Schedule:
    """The ramp starts above 0, so that the first step learns too."""
    warmup = _warmup(train)
    ramp = train.learning_rate / max(warmup, 1)
    return lambda step: jnp.where(step < warmup, ramp * (step + 1), schedule(step - warmup))
