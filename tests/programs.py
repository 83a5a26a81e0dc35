"""Reads traced programs."""

import math
import re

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


RUN_TIME = re.compile(
    r"train\.(seed|steps|schedule|learning_rate|warmup_steps|(final|decay)_fraction|milestone\w+"
    r"|weight_decay|z_loss|label_smoothing|\w+_every|keep_\w+|patience|best_metric|max_bad_steps)"
    r"|train\.(peak_flops|eval_batches)|(moe|expert_attention)\.losses\..*|grouped\.loss_weight"
)
"""The settings that no built-in part writes into a step's program."""
