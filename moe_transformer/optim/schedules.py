"""Learning-rate schedules. Each maps the number of finished steps to the next step's rate.

They run on the host, outside the step. These use NumPy, unless they are given a JAX array.
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from moe_transformer.core.config import Experiment
from moe_transformer.core.registry import register

Schedule = Callable[[Any], Any]


@register.schedule
def cosine(config: Experiment) -> Schedule:
    train = config.train
    warmup, final = _warmup(train), train.final_fraction

    def share(xp: Any, step: Any) -> Any:
        done = xp.minimum((step - warmup) / (train.steps - warmup), 1)
        return final + (1 - final) * (1 + xp.cos(np.pi * done)) / 2

    return _after_warmup(train, share)


@register.schedule
def wsd(config: Experiment) -> Schedule:
    """Warm-up, a stable rate, and a linear decay at the end."""
    train = config.train
    steps = min(round(train.decay_fraction * train.steps), train.steps - _warmup(train))

    def share(xp: Any, step: Any) -> Any:
        left = xp.clip((train.steps - step) / steps, 0, 1) if steps else 1
        return train.final_fraction + (1 - train.final_fraction) * left

    return _after_warmup(train, share)


@register.schedule
def noam(config: Experiment) -> Schedule:
    """Inverse square-root decay, on Tensor2Tensor's scale.

    The peak comes from the warm-up that was asked for, so shrinking that does not raise it.
    """
    train = config.train
    peak = 10 * (config.model.hidden_size * max(train.warmup_steps, 1)) ** -0.5
    warmup = max(_warmup(train), 1)
    return _after_warmup(train, lambda _, step: (warmup / (step + 1)) ** 0.5, peak)


@register.schedule
def piecewise(config: Experiment) -> Schedule:
    """Warm-up, and then a constant rate between one of `train.milestones` and the next."""
    train = config.train

    def share(xp: Any, step: Any) -> Any:
        passed = xp.searchsorted(xp.array(train.milestones, int), step, side="right")
        return xp.array([1, *train.milestone_fractions])[passed]

    return _after_warmup(train, share)


def _warmup(train: Any) -> int:
    return min(train.warmup_steps, train.steps // 2)


def _after_warmup(train: Any, share: Callable[[Any, Any], Any], peak: float = 1) -> Any:
    """The ramp starts above 0, so that the first step learns too."""
    warmup = _warmup(train)

    def rate(step: Any) -> Any:
        xp: Any = jax.numpy if isinstance(step, jax.Array) else np
        ramp = (step + 1) / max(warmup, 1)
        return peak * train.learning_rate * xp.where(step < warmup, ramp, share(xp, step))

    return rate
