"""Reads traced programs."""

import math

import jax


def equations(jaxpr, times=1):
    """Each with how often it runs. A loop of unknown length counts as one turn."""
    for eqn in jaxpr.eqns:
        yield eqn, times
        if eqn.primitive.name not in ("pallas_call", "mpmd_map", "core_map"):
            for inner in jax.extend.core.jaxprs_in_params(eqn.params):
                yield from equations(inner, times * eqn.params.get("length", 1))


def matmul_flops(jaxpr):
    total = 0
    for eqn, times in equations(jaxpr):
        if eqn.primitive.name == "dot_general":
            (inner, _), _ = eqn.params["dimension_numbers"]
            depth = math.prod(eqn.invars[0].aval.shape[axis] for axis in inner)
            total += 2 * times * depth * eqn.outvars[0].aval.size
    return total
