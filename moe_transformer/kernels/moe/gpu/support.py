"""Where the Hopper back end can run."""

import jax
from jax import Array

from moe_transformer.kernels.moe.weights import Weights


def unsupported(x_TxD: Array, w: Weights, interpret: bool) -> str | None:
    """Why `gpu_ffn` cannot run, as a clause, or None if it can."""
    if jax.__version_info__ < (0, 11):
        return "it needs JAX 0.11 or later"
    if w.hidden_ExFxF:
        return "it has no experts with several hidden layers"
    # wgmma exists on no other generation, earlier or later.
    if not interpret and getattr(jax.devices()[0], "compute_capability", None) != "9.0":
        return "it needs a Hopper GPU"
    return None
