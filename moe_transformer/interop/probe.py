"""Tests that an upcycled layer computes what its dense layer did, whatever it is made of."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from moe_transformer.core.config import Experiment, section_name
from moe_transformer.core.context import Context
from moe_transformer.core.errors import UserError
from moe_transformer.interop.settings import shown
from moe_transformer.layers import Layer
from moe_transformer.layers.moe.layer import MoE

TOKENS = 128
TOLERANCE = 1e-4
"""As a share of the length of a token's output."""


def require_same_outputs(dense: Layer, sparse: MoE, path: str, config: Experiment) -> None:
    """On tokens short and long, for soft and sharp choices, and on one token many times over,
    which overflows any capacity that can overflow. Both in evaluation and in training."""
    rng, length = np.random.default_rng(0), config.train.seq_len if sparse.block_sizes else TOKENS
    varied_LxD = rng.normal(size=(length, config.model.hidden_size))
    varied_LxD *= np.geomspace(0.5, 32, length)[:, None]
    varied = varied_LxD.astype(np.float32), rng.integers(0, 256, length, np.int32)
    alike = tuple(np.repeat(array[:1], length, 0) for array in varied)
    for train in (False, True):
        error = np.max([_error(dense, sparse, *tokens, train=train) for tokens in (varied, alike)])
        if not error <= TOLERANCE:
            raise UserError(
                f"with {', '.join(_choices(sparse, config))}, the upcycled run would not start "
                f"with the same loss: {'in training, ' * train}the output of {path} is off by "
                f"up to {error:.2%}. A token's gates must sum to 1, none may be dropped, and the "
                "experts must hold the dense weights exactly."
            )


@functools.partial(jax.jit, static_argnames="train")
def _error(dense: Layer, sparse: Layer, x_LxD: Array, ids_L: Array, *, train: bool) -> Array:
    ones_BxL = jnp.ones((1, len(ids_L)), jnp.int32)
    context = Context(
        positions=ones_BxL.cumsum(1) - 1, segments=ones_BxL, tokens=ids_L[None], tasks=0 * ones_BxL
    )
    with jax.default_matmul_precision("highest"):
        wanted = dense(x_LxD[None], context)[0]
        noisy = context.replace(train=True, key=jax.random.key(0))
        found = sparse(x_LxD[None], noisy if train else context)[0]
    lengths = jnp.linalg.norm(wanted, axis=-1)
    return (jnp.linalg.norm(found - wanted, axis=-1) / jnp.maximum(lengths, 1e-30)).max()


def _choices(layer: MoE, config: Experiment) -> list[str]:
    """The router, and the layer's other settings that are not defaults."""
    own = config.override({"moe": layer.config.model_dump()})
    named = [f"moe.router={layer.config.router}"]
    for section in layer.sections_used(own):
        name = section_name(section)
        changed = own[section].model_dump(exclude_defaults=True, exclude={"router", "losses"})
        named += (f"{name}.{key}={shown(value)}" for key, value in changed.items())
    return named
