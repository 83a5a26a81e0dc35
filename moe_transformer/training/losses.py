"""The loss of each target token."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import entr


def token_losses(
    logits_BxLxV: Array, targets_BxL: Array, *, label_smoothing: float = 0.0, z_loss: float = 0.0
) -> tuple[Array, dict[str, Array]]:
    """Cross-entropy in nats, and by name the auxiliary terms that training adds to it."""
    log_z_BxL = jax.nn.logsumexp(logits_BxLxV, -1)
    nats_BxL = log_z_BxL - jnp.take_along_axis(logits_BxLxV, targets_BxL[..., None], -1)[..., 0]
    terms = {}
    if label_smoothing:
        # The sum is KL(smoothed target ‖ softmax), which a perfect model brings to 0.
        others = logits_BxLxV.shape[-1] - 1
        mean_other_BxL = ((log_z_BxL[..., None] - logits_BxLxV).sum(-1) - nats_BxL) / others
        entropy = entr(1 - label_smoothing) + others * entr(label_smoothing / others)
        terms["label_smoothing"] = label_smoothing * (mean_other_BxL - nats_BxL) - entropy
    if z_loss:
        terms["z_loss"] = z_loss * log_z_BxL**2
    return nats_BxL, terms
