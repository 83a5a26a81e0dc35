"""Initialisers. Each gives float32 values for a matrix `[..., in, out]` that declares `std`."""

import math
from typing import Annotated, Literal

import jax
from jax import Array
from pydantic import PositiveFloat

from moe_transformer.core.config import Affects, Experiment, Needs, Section, name_in
from moe_transformer.core.parameters import normal
from moe_transformer.core.registry import register

Shape = tuple[int, ...]

_NEEDS_SCALING = Needs("kind", ("variance_scaling",), unless=lambda config: config.rules.init)


@register.section("init")
class InitConfig(Section):
    affects_by_default = Affects.RECIPE

    kind: Annotated[str, name_in(register.initializer)] = "normal"
    """For each matrix that asks for no scale of its own, as embeddings and routers do."""
    scale: Annotated[PositiveFloat, _NEEDS_SCALING] = 1.0
    """The variance of `variance_scaling`, times the fan."""
    mode: Annotated[Literal["fan_in", "fan_out", "fan_avg"], _NEEDS_SCALING] = "fan_in"
    """The fan of `variance_scaling`."""
    distribution: Annotated[Literal["normal", "truncated", "uniform"], _NEEDS_SCALING] = "truncated"
    """That of `variance_scaling`."""


register.initializer(normal)


@register.initializer
def truncated(config: Experiment, key: Array, shape: Shape, std: Array) -> Array:
    """Cut at two deviations, and widened to make up for it."""
    return std / 0.87962566 * jax.random.truncated_normal(key, -2, 2, shape)


@register.initializer
def uniform(config: Experiment, key: Array, shape: Shape, std: Array) -> Array:
    return std * 3**0.5 * jax.random.uniform(key, shape, minval=-1)


@register.initializer
def orthogonal(config: Experiment, key: Array, shape: Shape, std: Array) -> Array:
    """Each expert's matrix on its own."""
    matrices = jax.random.orthogonal(key, shape[-2], shape[:-2], m=shape[-1])
    return std * math.sqrt(max(shape[-2:])) * matrices


@register.initializer
def variance_scaling(config: Experiment, key: Array, shape: Shape, std: Array) -> Array:
    """The declared deviation is that of a variance of 1 / fan_in."""
    init, (fan_in, fan_out) = config[InitConfig], shape[-2:]
    fan = {"fan_in": fan_in, "fan_out": fan_out, "fan_avg": (fan_in + fan_out) / 2}[init.mode]
    std *= (init.scale * fan_in / fan) ** 0.5
    return register.initializer[init.distribution](config, key, shape, std)


@register.initializer
def xavier(config: Experiment, key: Array, shape: Shape, std: Array) -> Array:
    return uniform(config, key, shape, std * (2 * shape[-2] / sum(shape[-2:])) ** 0.5)


@register.initializer
def he(config: Experiment, key: Array, shape: Shape, std: Array) -> Array:
    return normal(config, key, shape, std * 2**0.5)
