"""MuonH, or Muon on a hyperball (Wen et al., 2025), as in Marin.

With U as Muon's direction and R the norm of W, W <- R unit(W - rate R unit(U)). So the rate is the
share of its own size by which a matrix turns, and its size needs no weight decay.
"""

from typing import Any

import jax.numpy as jnp
import optax
from jax import Array

from moe_transformer.core.config import Experiment
from moe_transformer.core.registry import register
from moe_transformer.optim.optimizers import WholeUpdate, adamw, is_muon_matrix, orthogonalized


@register.optimizer
def muonh(config: Experiment) -> WholeUpdate:
    """Muon that holds each hidden matrix, and each expert's, at its norm. AdamW takes the rest."""

    def direction(path: str, w: Array) -> optax.GradientTransformation:
        return orthogonalized(config) if is_muon_matrix(config.train, path, w) else adamw(config)

    def of_array(path: str, rate: Array, decay: Array) -> optax.GradientTransformation:
        def init(w: Array) -> Any:
            # A matrix that starts at 0, as an adapter does, could never leave it.
            is_held = {"is_held": _norm(w) > 0} if is_muon_matrix(config.train, path, w) else {}
            return {"moments": direction(path, w).init(w), **is_held}

        def update(grad: Array, state: Any, w: Any = None) -> tuple[Array, Any]:
            u, moments = direction(path, w).update(grad, state["moments"], w)
            step = -rate * (u + decay * w)
            if "is_held" in state:
                moved = w - rate * _norm(w) * _unit(u)
                step = jnp.where(state["is_held"], _norm(w) * _unit(moved) - w, step)
            return step, state | {"moments": moments}

        return optax.GradientTransformation(init, update)

    return WholeUpdate(of_array)


def _norm(w: Array) -> Array:
    return jnp.linalg.norm(w, axis=(-2, -1), keepdims=True)


def _unit(w: Array) -> Array:
    return w / _norm(w).clip(1e-30)
